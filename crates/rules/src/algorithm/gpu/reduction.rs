//! Reductions that are no GEMMs. One with few outputs takes two passes, so that all multiprocessors take part.

use tilery_base::Target;
use tilery_base::gpu::Gpu;
use tilery_ir::te::Reducer;

use crate::algorithm::LoweredStage;
use crate::algorithm::layout::pack_constants;
use crate::algorithm::reduction::{list_ranges, store_reduction};
use crate::algorithm::split_reduction::{has_unbounded_reduction, split_into_chunks};
use crate::analysis::{Domain, count_iterations, is_warp_reducible};
use crate::cost::estimate_gpu_extent;
use crate::cost::gpu::{
    INNER_AXIS_THREAD_COUNT, MAX_CHUNK_LENGTH, MIN_CHUNK_COUNT, MIN_CHUNK_LENGTH, MIN_PACKED_DOT_EXTENT,
    OUTER_AXIS_THREAD_COUNT, VECTOR_BYTES, get_saturating_thread_count,
};

pub fn lower_reduction(mut domain: Domain, target: &Target, gpu: &Gpu) -> LoweredStage {
    domain.order_by_main_load(&|load| !load.is_constant());
    domain.fuse_reduction_axes(&|_| true);
    if domain.find_main_load(&|_| true).is_some_and(|load| load.is_constant())
        && domain.reduction_axes.last().is_some_and(|axis| estimate_gpu_extent(&axis.extent) >= MIN_PACKED_DOT_EXTENT)
    {
        // Constants are packed along the last spatial axis, so this packs them along the last reduction axis.
        domain = swap_axis_kinds(pack_constants(swap_axis_kinds(domain)));
    }
    let has_builtin_reducer = !matches!(domain.reducer, Some(Reducer::Custom { .. }));
    let [spatial_axes, reduction_axes] = list_ranges(&domain);
    let is_inner_axis = has_builtin_reducer
        && is_warp_reducible(domain.find_main_load(&|_| true).as_ref(), &spatial_axes, &reduction_axes);
    let total = has_builtin_reducer.then(|| split_among_blocks(&domain, is_inner_axis, target, gpu)).flatten();
    store_reduction(total.unwrap_or_else(|| if is_inner_axis { domain } else { pack_constants(domain) }), target)
}

/// The second pass of a reduction that has too few outputs, or is too long, for one.
fn split_among_blocks(domain: &Domain, is_inner_axis: bool, target: &Target, gpu: &Gpu) -> Option<Domain> {
    let [output_count, reduction_extent] =
        [&domain.spatial_axes, &domain.reduction_axes].map(|axes| estimate_gpu_extent(&count_iterations(axes)));
    let thread_count = if is_inner_axis { INNER_AXIS_THREAD_COUNT } else { OUTER_AXIS_THREAD_COUNT };
    let saturating_count = get_saturating_thread_count(gpu) / output_count.saturating_mul(thread_count);
    let outer_extent = &domain.reduction_axes[0].extent;
    let has_static_output = domain.spatial_axes.iter().all(|axis| axis.extent.as_const().is_some());
    let chunk_count = match outer_extent.as_const() {
        Some(extent) => saturating_count
            .min(reduction_extent / (thread_count * MIN_CHUNK_LENGTH))
            .max(reduction_extent / (thread_count * MAX_CHUNK_LENGTH))
            .min(extent),
        // A dynamic extent is assumed to be long only where there is nothing else for the threads to do.
        None if has_unbounded_reduction(domain) && has_static_output => saturating_count,
        None => 1,
    };
    if chunk_count < MIN_CHUNK_COUNT {
        return None;
    }
    // Whole float32 vectors keep each chunk aligned.
    let alignment = if is_inner_axis && domain.reduction_axes.len() == 1 { VECTOR_BYTES / 4 } else { 1 };
    let chunk_length = outer_extent.div_ceil(chunk_count * alignment) * alignment;
    let chunk_count = chunk_length.as_const().map_or(chunk_count.into(), |length| outer_extent.div_ceil(length));
    split_into_chunks(domain, chunk_count, chunk_length.clamp_min(1), is_inner_axis, target)
}

fn swap_axis_kinds(domain: Domain) -> Domain {
    Domain { spatial_axes: domain.reduction_axes, reduction_axes: domain.spatial_axes, ..domain }
}
