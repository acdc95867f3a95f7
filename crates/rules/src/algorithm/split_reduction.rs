//! Splits long reductions into partial results, for accuracy and for parallelism.

use tilery_base::Target;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Expr, Index};

use super::layout::pack_constants;
use super::reduction::store_reduction;
use super::{LoweredStage, lower_cpu_domain, lower_stage};
use crate::Knobs;
use crate::analysis::{Domain, LoopAxis, count_iterations, list_extents, list_indices, substitute_axes};
use crate::cost::cpu::{
    MAX_CHUNK_LENGTH, MAX_UNSPLIT_CHUNKS, MIN_CHUNK_LENGTH, MIN_PARALLEL_REDUCTION_ELEMENTS, SPLIT_K_SLICE_LENGTH,
    get_accumulator_count, get_ample_task_count, get_chunk_bytes,
};
use crate::cost::{MAX_ACCUMULATION_LENGTH, div_ceil, estimate_element_count, estimate_extent};

/// A float contraction with a very long K as a batch of short ones and their sum, which bounds the rounding error.
pub fn lower_split_k(domain: &Domain, target: &Target) -> Option<LoweredStage> {
    let (outer_axis, inner_axes) = domain.reduction_axes.split_first().filter(|_| domain.body.dtype().is_float())?;
    let k_extent = count_iterations(&domain.reduction_axes).as_const().filter(|k| *k > MAX_ACCUMULATION_LENGTH)?;
    let outer_extent = outer_axis.extent.as_const()?;
    let slice_length = (outer_extent * SPLIT_K_SLICE_LENGTH / k_extent).max(1);
    let lower_slices = |start: i64, slice_count: i64, length: i64| {
        let shape = [vec![slice_count.into()], list_extents(&domain.spatial_axes)].concat();
        let k_extents = [vec![length.into()], list_extents(inner_axes)].concat();
        let slices = Tensor::reduce("sums", &shape, Reducer::Sum, &k_extents, |indices, k| {
            let values = [&indices[1..], &[&indices[0] * length + &k[0] + start], &k[1..]].concat();
            substitute_axes(&domain.body, &[&domain.spatial_axes[..], &domain.reduction_axes].concat(), &values)
        });
        lower_stage(&slices, &[], target, &Knobs::default()).view
    };
    let (slice_count, remainder) = (outer_extent / slice_length, outer_extent % slice_length);
    let (slices, slice_axis) = (lower_slices(0, slice_count, slice_length), LoopAxis::from_extent(slice_count));
    let load_slice = |slices: &Tensor, slice: Index| {
        slices.inline_element(&[vec![slice], list_indices(&domain.spatial_axes)].concat())
    };
    let mut body = load_slice(&slices, (&slice_axis.var).into())?;
    if remainder > 0 {
        let last_slice = load_slice(&lower_slices(outer_extent - remainder, 1, remainder), Index::ZERO)?;
        body = &body + Expr::if_then_else(Index::from(&slice_axis.var).equals(0), last_slice, body.make_const(0.0));
    }
    let total = Domain { reduction_axes: vec![slice_axis], body, ..domain.clone() };
    Some(lower_cpu_domain(total, &[], target, &Knobs::default()))
}

/// The reduction as partial results over chunks of its outermost axis, and then a reduction of those.
pub fn lower_chunked_reduction(domain: &Domain, is_inner_axis: bool, target: &Target) -> Option<LoweredStage> {
    let (outer_axis, inner_axes) = domain.reduction_axes.split_first()?;
    let lane_count = if is_inner_axis {
        get_accumulator_count(target) * target.get_lane_count(domain.body.dtype()) as i64
    } else {
        1
    };
    // Under outer-axis vectorization each tile of outputs goes down all the rows of a chunk.
    // A dynamic row may be longer than the cache.
    let get_row_bytes = |axis: &LoopAxis| axis.extent.as_const().map_or(i64::MAX, |extent| extent.max(1) * 4);
    let row_bytes = domain.spatial_axes.last().filter(|_| !is_inner_axis).map_or(1, get_row_bytes);
    let lane_length = (get_chunk_bytes(target) / row_bytes).clamp(MIN_CHUNK_LENGTH, MAX_CHUNK_LENGTH);
    let max_length = (lane_length * lane_count / estimate_element_count(&list_extents(inner_axes)) as i64).max(1);
    let is_long = estimate_element_count(&list_extents(&domain.reduction_axes))
        > (MAX_UNSPLIT_CHUNKS * MAX_CHUNK_LENGTH * lane_count) as f64;
    // With one row of outputs, threads would otherwise share by columns what they have just produced by rows.
    let is_parallel = target.threads > 1
        && !is_inner_axis
        && domain.spatial_axes.len() == 1
        && estimate_element_count(domain.iterate_axes().map(|axis| &axis.extent)) >= MIN_PARALLEL_REDUCTION_ELEMENTS
        && estimate_extent(&outer_axis.extent) >= get_ample_task_count(target);
    let (chunk_count, chunk_length) = match outer_axis.extent.as_const() {
        Some(extent) if extent > 1 && (is_parallel || is_long) => {
            let min_count = div_ceil(extent, max_length).max(if is_parallel { target.threads as i64 } else { 1 });
            let even_count = (min_count..=2 * min_count).find(|count| count % 2 == 0 && extent % count == 0);
            let length = outer_axis.extent.div_ceil(even_count.unwrap_or(min_count));
            (outer_axis.extent.div_ceil(&length), length)
        }
        None if has_unbounded_reduction(domain) => {
            let count = &outer_axis.extent / max_length + 1;
            (count.clone(), outer_axis.extent.div_ceil(count).clamp_min(1))
        }
        _ => return None,
    };
    let is_static = chunk_count.as_const().is_some();
    let total = split_into_chunks(domain, chunk_count, chunk_length, is_inner_axis, target)?;
    Some(match is_static {
        true => lower_cpu_domain(total, &[], target, &Knobs::default()),
        false => store_reduction(total, target),
    })
}

/// Whether the outermost reduction axis may have any extent. A dimension that the output has too, as in attention,
/// cannot be very large.
pub fn has_unbounded_reduction(domain: &Domain) -> bool {
    let is_output_dimension = |size: &_| domain.spatial_axes.iter().any(|axis| axis.extent.uses_var(size));
    domain.reduction_axes[0].extent.has_var_where(&mut |size| !is_output_dimension(size))
}

/// Stores the reduction of each chunk of the outermost reduction axis, and returns the reduction of those.
pub fn split_into_chunks(
    domain: &Domain,
    chunk_count: Index,
    chunk_length: Index,
    is_inner_axis: bool,
    target: &Target,
) -> Option<Domain> {
    let (chunk_axis, offset_axis) = (LoopAxis::from_extent(chunk_count), LoopAxis::from_extent(chunk_length));
    let (outer_axis, index) = (&domain.reduction_axes[0], &chunk_axis.var * &offset_axis.extent + &offset_axis.var);
    let identity = domain.reducer.as_ref()?.get_identity(domain.body.dtype()).into();
    let mut partial = domain.clone();
    // Chunks go after the axes that are outer in memory, so that threads keep to their own rows.
    let axis = domain.spatial_axes.len() - usize::from(!is_inner_axis && !domain.spatial_axes.is_empty());
    partial.spatial_axes.insert(axis, chunk_axis.clone());
    partial.reduction_axes[0] = offset_axis;
    partial.body = Expr::if_then_else(
        index.less_than(&outer_axis.extent),
        domain.body.replace_var(&outer_axis.var, &index),
        identity,
    );
    partial.simplify_body();
    partial.reduction_axes.retain(|axis| !axis.extent.is_const(1));
    let indices = list_indices(&partial.spatial_axes);
    let partial = store_reduction(if is_inner_axis { partial } else { pack_constants(partial) }, target);
    Some(Domain { reduction_axes: vec![chunk_axis], body: partial.stored.at(indices), ..domain.clone() })
}
