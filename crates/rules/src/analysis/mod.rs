//! Matches the structure of a stage as it was written: a contraction, a stencil, another reduction, a small linear
//! transform, or an elementwise stage. Later passes read descriptors, and do not match again.

mod access;
mod contraction;
mod domain;
mod reduction;
mod stage;
mod stencil;
mod transform;

pub use access::Access;
pub use contraction::{Contraction, is_contraction};
pub use domain::{Domain, LoopAxis, count_iterations, list_extents, list_indices, simplify_stage, substitute_axes};
pub use reduction::{classify_reduction, has_contiguous_reduction, is_warp_reducible};
pub use stage::Stage;
pub use stencil::StencilAxis;
use tilery_base::Target;
use tilery_ir::te::{Descriptor, Tensor};
use tilery_ir::{Expr, Func, Index, Var};
pub use transform::match_transform;

pub enum Structure {
    Elementwise,
    /// A matmul or a dense convolution. [`StencilAxis`] finds the stencil of the latter.
    Contraction(Box<Contraction>),
    Reduction,
}

pub fn classify_domain(domain: &Domain) -> Structure {
    match domain.reducer {
        None => Structure::Elementwise,
        Some(_) => Contraction::from_domain(domain).map_or(Structure::Reduction, |x| Structure::Contraction(x.into())),
    }
}

/// The descriptor of each statement of a user's function to which no algorithm can be applied.
pub fn describe_statements(func: &Func, target: &Target) -> Vec<Descriptor> {
    let stages = func.body.iter().map(|stmt| Stage::from_statement(stmt).filter(|(_, stage)| stage.is_reduction()));
    stages.map(|stage| stage.map(|(_, stage)| classify_reduction(&stage, target)).unwrap_or_default()).collect()
}

pub fn is_reduction(tensor: &Tensor) -> bool {
    tensor.as_compute().is_some_and(|compute| compute.reduction.is_some())
}

/// Whether `expr` loads a reduction. It is then that reduction's epilogue, and must stay its only consumer.
pub fn is_epilogue(expr: &Expr) -> bool {
    expr.collect_loads().iter().any(|(input, _)| is_reduction(&Tensor::from_buffer(input)))
}

/// The indices of each load of `producer` in `consumer`.
pub fn list_load_indices<'a>(producer: &Tensor, consumer: &'a Tensor) -> Vec<&'a [Index]> {
    let loads = consumer.as_compute().map(|compute| compute.body.collect_loads()).unwrap_or_default();
    loads.into_iter().filter(|(buffer, _)| **buffer == **producer).map(|(_, indices)| indices).collect()
}

/// How many leading axes of `producer` are indexed by the leading axes of `consumer`, in every load.
pub fn count_shared_axes(producer: &Tensor, consumer: &Tensor) -> usize {
    let axes = consumer.as_compute().map_or(&[][..], |compute| &compute.axes);
    let loads = list_load_indices(producer, consumer);
    loads.into_iter().map(|indices| count_leading_vars(indices, axes)).min().unwrap_or(0)
}

/// The length of the common prefix of `indices` and `vars`.
pub fn count_leading_vars<'a>(indices: &[Index], vars: impl IntoIterator<Item = &'a Var>) -> usize {
    indices.iter().zip(vars).take_while(|(index, var)| index.as_var() == Some(*var)).count()
}
