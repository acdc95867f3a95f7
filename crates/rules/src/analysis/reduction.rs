//! Classifies a reduction that is no contraction by how its loads can be vectorized.

use tilery_base::Target;
use tilery_ir::te::descriptor::{Gemm, Vectorization, WeightFormat};
use tilery_ir::te::{Descriptor, Range};
use tilery_ir::{BinaryOp, Constraints, Index, Var};

use super::{Access, Stage};
use crate::cost::cpu::{MAX_UNROLLED_STENCIL_EXTENT, get_max_panel_vector_count, get_min_inner_axis_extent};
use crate::cost::gpu::MIN_ROW_EXTENT;
use crate::cost::register_tile::fit_tile_to_panel;
use crate::cost::{estimate_extent, estimate_gpu_extent};

/// `stage` has its axes in their final order.
pub fn classify_reduction(stage: &Stage, target: &Target) -> Descriptor {
    let Stage { spatial_axes, reduction_axes, .. } = stage;
    let main_load = stage.find_main_load();
    let is_inner_axis = match target.as_gpu() {
        Some(_) => stage.has_builtin_reducer() && is_warp_reducible(main_load, spatial_axes, reduction_axes),
        None if let Some(gemm) = match_in_place_gemm(stage, target) => return Descriptor::Gemm(gemm),
        None => {
            let is_contiguous = |load| has_contiguous_reduction(load, spatial_axes, reduction_axes, target);
            spatial_axes.is_empty() || main_load.is_some_and(is_contiguous)
        }
    };
    Descriptor::Reduction(match is_inner_axis {
        true => Vectorization::InnerAxis,
        false if has_stencil(stage) => Vectorization::Stencil,
        false => Vectorization::OuterAxis,
    })
}

/// Whether `load` favours inner-axis vectorization on a CPU.
pub fn has_contiguous_reduction(
    load: &Access,
    spatial_axes: &[Range],
    reduction_axes: &[Range],
    target: &Target,
) -> bool {
    reduction_axes.last().is_some_and(|inner| {
        let fills_vector = estimate_extent(&inner.extent) >= get_min_inner_axis_extent(load.buffer.dtype(), target);
        let is_faster = |outer: &Range| load.is_contiguous(&inner.var) && !load.is_contiguous(&outer.var);
        spatial_axes.last().is_none_or(|outer| fills_vector && is_faster(outer))
    })
}

/// Whether `load` favours inner-axis vectorization on a GPU, where the lanes of a warp then share one output.
pub fn is_warp_reducible(load: Option<&Access>, spatial_axes: &[Range], reduction_axes: &[Range]) -> bool {
    let is_long = estimate_gpu_extent(&reduction_axes.iter().map(|axis| &axis.extent).product()) >= MIN_ROW_EXTENT;
    let (Some(load), Some(outer), Some(inner)) = (load, spatial_axes.last(), reduction_axes.last()) else {
        return is_long;
    };
    let [outer_stride, inner_stride] = [outer, inner].map(|axis| load.estimate_stride(&axis.var, &axis.extent));
    is_long && inner_stride < outer_stride.max(1.5) && !load.is_contiguous(&outer.var)
}

/// Whether the last reduction axis is a stencil along the last spatial axis but one.
fn has_stencil(stage: &Stage) -> bool {
    let ([.., row, _], Some(tap), Some(load)) =
        (&stage.spatial_axes[..], stage.reduction_axes.last(), stage.find_main_load())
    else {
        return false;
    };
    load.indices.iter().any(|index| {
        let stride = index.decompose_linear(&row.var).and_then(|(stride, _)| stride.as_const());
        index.uses_var(&tap.var) && stride.is_some_and(|stride| (1..=MAX_UNROLLED_STENCIL_EXTENT).contains(&stride))
    })
}

/// A sum that can use a GEMM's register tile with no packing, because the rows of one operand are a panel wide. Two
/// query heads that share their values in decoding are an example.
fn match_in_place_gemm(stage: &Stage, target: &Target) -> Option<Gemm> {
    let ([.., row, column], Some(_)) = (&stage.spatial_axes[..], stage.value.as_binary(BinaryOp::Add)) else {
        return None;
    };
    let weights =
        stage.loads.iter().position(|load| load.offset.uses_var(&column.var) && !load.offset.uses_var(&row.var))?;
    let (panels, dtype) = (&stage.loads[weights], stage.output.dtype());
    let lane_axis = panels.indices.iter().rposition(|index| index.uses_var(&column.var))?;
    let (width, lane_count) = (panels.buffer.shape()[lane_axis].as_const()?, target.get_lane_count(dtype) as i64);
    let is_panel = width > 0
        && width % lane_count == 0
        && width <= lane_count * get_max_panel_vector_count(target)
        && lane_axis >= stage.reduction_axes.len()
        && [Index::from(&column.var), &column.var % width].contains(&panels.indices[lane_axis]);
    let is_broadcast = |load: &Access| {
        let (lane, mut constraints) = (Var::new("lane"), Constraints::default());
        constraints.bind_var(&lane, &width.into());
        !constraints
            .simplify_index(&load.offset.replace_var(&column.var, &(&column.var * width + &lane)))
            .uses_var(&lane)
    };
    let data = (0..stage.loads.len()).find(|load| is_panel && *load != weights && is_broadcast(&stage.loads[*load]))?;
    Some(Gemm {
        data,
        weights,
        weight_format: WeightFormat::InPlace,
        tile: fit_tile_to_panel(width, &row.extent, dtype, target),
        has_prologue: false,
        is_attention_candidate: false,
    })
}
