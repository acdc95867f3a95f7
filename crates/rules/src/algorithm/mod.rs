//! Selects how each stage is computed and how its result is laid out in memory.
//!
//! An algorithm replaces a stage by others, and gives each a [descriptor](tilery_ir::te::descriptor) that says how to
//! fuse and schedule it. Tuned traces find blocks by the names of these stages, so the names must stay.

mod elementwise;
mod gemm;
mod gpu;
mod integer_gemm;
mod layout;
mod low_bit_gemm;
mod reduction;
mod split_reduction;
mod winograd;

pub use layout::LoweredStage;
use tilery_base::Target;
use tilery_ir::te::Tensor;

use crate::Knobs;
use crate::analysis::{Domain, Structure, classify_domain};

/// `stage` loads only stored tensors. It is the only consumer of those in `fusable`, so it may inline one.
pub fn lower_stage(stage: &Tensor, fusable: &[Tensor], target: &Target, knobs: &Knobs) -> LoweredStage {
    let is_empty = stage.shape().iter().any(|extent| extent.is_const(0));
    let Some(domain) = Domain::from_stage(stage).filter(|_| !is_empty) else {
        let view = Tensor::compute("view", stage.shape(), |indices| stage.at(indices));
        return LoweredStage { view, stored: stage.clone() };
    };
    match target.as_gpu() {
        Some(gpu) => gpu::lower_domain(domain, fusable, target, gpu, knobs),
        None => lower_cpu_domain(domain, fusable, target, knobs),
    }
}

/// The algorithms for each structure on a CPU. The first that applies is taken.
fn lower_cpu_domain(domain: Domain, fusable: &[Tensor], target: &Target, knobs: &Knobs) -> LoweredStage {
    match classify_domain(&domain) {
        Structure::Elementwise => {
            let (domain, producer) = elementwise::fuse_or_reorder(domain, fusable, target);
            elementwise::store_elementwise(domain, producer)
        }
        Structure::Contraction(contraction) => split_reduction::lower_split_k(&domain, target)
            .or_else(|| low_bit_gemm::lower_low_bit_gemm(&contraction, target))
            .or_else(|| winograd::lower_winograd(&contraction, target, knobs))
            .unwrap_or_else(|| gemm::lower_gemm(*contraction, fusable, target, knobs)),
        Structure::Reduction => reduction::lower_reduction(domain, target),
    }
}
