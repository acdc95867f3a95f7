//! Reductions that are no contractions: pooling, depthwise convolution and statistics.

use tilery_base::Target;
use tilery_ir::te::{Range, Tensor};

use super::LoweredStage;
use super::layout::pack_constants;
use super::split_reduction::lower_chunked_reduction;
use crate::analysis::{Access, Domain, LoopAxis, Stage, classify_reduction, has_contiguous_reduction};

pub fn lower_reduction(mut domain: Domain, target: &Target) -> LoweredStage {
    let is_all_constant = Access::collect_loads(&domain.body).iter().all(Access::is_constant);
    let is_data = |load: &Access| is_all_constant || !load.is_constant();
    domain.order_by_main_load(&is_data);
    domain.fuse_reduction_axes(&|_| true);
    let [spatial_axes, reduction_axes] = list_ranges(&domain);
    let is_inner_axis = domain
        .find_main_load(&is_data)
        .is_some_and(|load| has_contiguous_reduction(&load, &spatial_axes, &reduction_axes, target));
    lower_chunked_reduction(&domain, is_inner_axis, target)
        .unwrap_or_else(|| store_reduction(if is_inner_axis { domain } else { pack_constants(domain) }, target))
}

/// The spatial axes and the reduction axes.
pub fn list_ranges(domain: &Domain) -> [Vec<Range>; 2] {
    [&domain.spatial_axes, &domain.reduction_axes].map(|axes| axes.iter().map(LoopAxis::to_range).collect())
}

/// The reduction over the present axes of `domain`, and an epilogue that stores it.
pub fn store_reduction(domain: Domain, target: &Target) -> LoweredStage {
    let accumulator = describe_reduction(&domain.to_tensor("sums"), target);
    LoweredStage::new(&domain, Tensor::compute("reduced", accumulator.shape(), |indices| accumulator.at(indices)))
}

pub fn describe_reduction(accumulator: &Tensor, target: &Target) -> Tensor {
    let stage = Stage::from_tensor(accumulator).filter(Stage::is_reduction);
    accumulator.with_descriptor(stage.map(|stage| classify_reduction(&stage, target)).unwrap_or_default())
}
