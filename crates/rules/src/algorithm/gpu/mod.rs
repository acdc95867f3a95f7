//! The algorithms and layouts of a GPU.

mod gemm;
mod reduction;
mod winograd;

use tilery_base::Target;
use tilery_base::gpu::Gpu;
use tilery_ir::te::Tensor;
use tilery_ir::{DType, Expr, ExprKind};
pub use winograd::build_winograd;

use super::elementwise::{fuse_or_reorder, store_elementwise};
use super::{LoweredStage, lower_cpu_domain};
use crate::Knobs;
use crate::analysis::Domain;

pub fn lower_domain(domain: Domain, fusable: &[Tensor], target: &Target, gpu: &Gpu, knobs: &Knobs) -> LoweredStage {
    if let Some((source, _)) = strip_widening(&domain.body).and_then(Expr::as_load).filter(|_| domain.reducer.is_none())
    {
        return LoweredStage { stored: Tensor::from_buffer(source), view: domain.source };
    }
    // The host computes constants.
    if domain.source.is_constant() {
        return lower_cpu_domain(domain, fusable, &Target::detect_native(), knobs);
    }
    if domain.reducer.is_some() {
        return gemm::lower_contraction(&domain, target, gpu, knobs)
            .unwrap_or_else(|| reduction::lower_reduction(domain, target, gpu));
    }
    let (mut domain, inlined_producer) = fuse_or_reorder(domain, fusable, target);
    // A value that is only widened is stored in 16 bits, and its consumers widen it.
    let dtype = domain.body.dtype();
    domain.body = strip_widening(&domain.body).unwrap_or(&domain.body).clone();
    let LoweredStage { view, stored } = store_elementwise(domain, inlined_producer);
    let load_widened = |indices: &[_]| view.inline_element(indices).expect("a view is elementwise").cast(dtype);
    LoweredStage { view: Tensor::compute("view", view.shape(), load_widened), stored }
}

/// The 16-bit float that `value` converts to float32, if it is such a cast.
fn strip_widening(value: &Expr) -> Option<&Expr> {
    match value.kind() {
        ExprKind::Cast(x) if matches!(x.dtype(), DType::F16 | DType::BF16) && value.dtype() == DType::F32 => Some(x),
        _ => None,
    }
}
