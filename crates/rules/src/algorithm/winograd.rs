//! Winograd's algorithm for a contraction with stencil axes, where the cost model favours it.

use tilery_base::Target;
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Constraints, DType, Expr, ExprKind, Index};
use tilery_ops::winograd::{Correlation, MAX_INPUT_TILE, TiledAxis};
use tilery_ops::winograd_guard::{DirectForm, FilterAxis};

use super::layout::inline_weights;
use super::{LoweredStage, gpu, lower_stage};
use crate::Knobs;
use crate::analysis::{
    Access, Contraction, Domain, LoopAxis, StencilAxis, count_iterations, is_epilogue, list_extents, list_indices,
    simplify_stage, substitute_axes,
};
use crate::cost::cpu::{MAX_PIXEL_OPERATIONS, get_float_lane_count};
use crate::cost::register_tile::{fit_tile_to_panel, select_panel_width};
use crate::cost::winograd::{
    CANDIDATE_COUNT, ConvolutionProblem, MAX_GROUP_VECTOR_COUNT, MIN_CHANNEL_COUNT, MIN_SPEEDUP,
};
use crate::cost::{count_operations, div_ceil, estimate_extent};

/// A strided stencil as one of stride one, with fewer taps, over `stride` times the channels.
struct PolyphaseAxis {
    stencil: StencilAxis,
    /// The new channel axis, whose extent is the stride.
    phase: LoopAxis,
    /// In each phase.
    tap_count: i64,
}

pub fn lower_winograd(contraction: &Contraction, target: &Target, knobs: &Knobs) -> Option<LoweredStage> {
    let Contraction { domain, batch_axes: group_axes, row_axes, column_axes, weights, .. } = contraction;
    let (group_count, filter_count) = (count_iterations(group_axes).as_const()?, count_iterations(column_axes));
    // A group is one panel of weights.
    let lane_count = get_float_lane_count(target);
    let is_panel_width = |width: &i64| width % lane_count == 0 && *width <= MAX_GROUP_VECTOR_COUNT * lane_count;
    let group_width = filter_count.as_const().filter(|width| group_count > 1 && is_panel_width(width));
    let supports_groups = group_axes.is_empty() || group_width.is_some() && target.as_gpu().is_none();
    if !supports_groups || contraction.get_dtype() != DType::F32 || !weights.is_constant() {
        return None;
    }
    let stencils = row_axes.iter().filter_map(|axis| StencilAxis::from_row_axis(contraction, axis));
    let mut axes: Vec<PolyphaseAxis> = stencils.filter_map(PolyphaseAxis::from_stencil).collect();
    axes.drain(..axes.len().saturating_sub(2));
    let (output_axes, tap_axes): (Vec<LoopAxis>, Vec<LoopAxis>) =
        axes.iter().map(|axis| (axis.stencil.output.clone(), axis.stencil.tap.clone())).unzip();
    let is_untiled = |axis: &&LoopAxis| !output_axes.iter().chain(&tap_axes).any(|tiled| tiled.var == axis.var);
    let batch_axes: Vec<LoopAxis> = row_axes.iter().filter(is_untiled).cloned().collect();
    let phase_axes = axes.iter().map(|axis| &axis.phase).filter(|phase| !phase.extent.is_const(1));
    let mut channel_axes: Vec<LoopAxis> =
        phase_axes.chain(domain.reduction_axes.iter().filter(is_untiled)).cloned().collect();
    channel_axes.sort_by_key(|axis| estimate_extent(&axis.extent));
    let (batch_size, channel_count) = (count_iterations(&batch_axes), count_iterations(&channel_axes));
    if axes.is_empty() || estimate_extent(&channel_count) < MIN_CHANNEL_COUNT {
        return None;
    }
    let problem = ConvolutionProblem { batch_size, channel_count, filter_count };
    let tiled_axes = select_tiling(&problem, &axes, target, knobs)?;
    let tile_count = problem.count_tiles(&tiled_axes);

    let filter_axes = [&group_axes[..], column_axes].concat();
    let grouped_channel_axes = [&group_axes[..], &channel_axes].concat();
    let load_pixel = build_pixel_loader(contraction, &batch_axes, &axes, &grouped_channel_axes);
    let direct_weight = inline_weights(contraction);
    let weight = axes.iter().fold(direct_weight.clone(), |weight, axis| axis.split_weight_taps(&weight));
    let evaluate_weight = |weight: &Expr, channel_axes: &[LoopAxis], filter: &Index, tap: &[Index], channel: &Index| {
        let (filter, channel) =
            (filter.unflatten(&list_extents(&filter_axes)), channel.unflatten(&list_extents(channel_axes)));
        substitute_axes(
            weight,
            &[&filter_axes[..], &tap_axes, channel_axes].concat(),
            &[&filter, tap, &channel].concat(),
        )
    };
    // The locality guard sums some outputs directly, over the strided stencil and the channels without phases.
    let find_phase = |channel: &LoopAxis| axes.iter().position(|axis| axis.phase.var == channel.var);
    let direct_channel_axes: Vec<LoopAxis> = channel_axes.iter().filter(|x| find_phase(x).is_none()).cloned().collect();
    let to_filter_axis =
        |axis: &PolyphaseAxis| FilterAxis { taps: axis.stencil.tap_count, stride: axis.stencil.stride };
    let direct = DirectForm {
        axes: axes.iter().map(to_filter_axis).collect(),
        channels: count_iterations(&direct_channel_axes),
        pixel: &|batch, pixel, channel| {
            let mut channel =
                channel.unflatten(&list_extents(&[&group_axes[..], &direct_channel_axes].concat())).into_iter();
            let strided_pixel = axes.iter().zip(pixel).map(|(axis, index)| index / &axis.phase.extent);
            let channels = grouped_channel_axes.iter().filter_map(|channel_axis| match find_phase(channel_axis) {
                Some(axis) => Some(&pixel[axis] % &channel_axis.extent),
                None => channel.next(),
            });
            load_pixel(&batch.iter().cloned().chain(strided_pixel).chain(channels).collect::<Vec<_>>())
        },
        weight: &|filter, tap, channel| evaluate_weight(&direct_weight, &direct_channel_axes, filter, tap, channel),
    };
    let correlation = Correlation {
        direct,
        batch_shape: list_extents(&batch_axes),
        axes: tiled_axes,
        channels: problem.channel_count,
        filters: problem.filter_count * group_count,
        groups: group_count,
        load_input: &|batch, pixel, channel| {
            load_pixel(&[batch, pixel, &channel.unflatten(&list_extents(&grouped_channel_axes))].concat())
        },
        load_weight: &|filter, tap, channel| evaluate_weight(&weight, &channel_axes, filter, tap, channel),
    };
    let spatial_axes = [batch_axes.clone(), output_axes.clone(), vec![LoopAxis::from_fused(&filter_axes)]].concat();
    let lower_guard_stage =
        |stage: &Tensor, fusable: &[Tensor]| lower_stage(stage, fusable, target, &Knobs::default()).view;
    let stored = match target.as_gpu() {
        Some(_) => gpu::build_winograd(&correlation, target, &lower_guard_stage)?,
        None => {
            let panel_width = group_width
                .unwrap_or_else(|| select_panel_width(&tile_count, &correlation.filters, DType::F32, target, knobs));
            correlation
                .build_output(fit_tile_to_panel(panel_width, &tile_count, DType::F32, target), &lower_guard_stage)
        }
    };
    Some(LoweredStage::new(&Domain { spatial_axes, ..domain.clone() }, stored))
}

impl PolyphaseAxis {
    /// `None` if the tap count is too large for a tile of two outputs.
    fn from_stencil(stencil: StencilAxis) -> Option<PolyphaseAxis> {
        let (phase, tap_count) = (LoopAxis::from_extent(stencil.stride), div_ceil(stencil.tap_count, stencil.stride));
        (tap_count < MAX_INPUT_TILE).then_some(PolyphaseAxis { stencil, phase, tap_count })
    }

    /// The strided stencil's index for `index` in the present phase.
    fn to_strided_index(&self, index: Index) -> Index {
        if self.stencil.stride == 1 { index } else { index * self.stencil.stride + &self.phase.var }
    }

    /// `weight` in terms of the phase and the tap within it, and zero past the last tap.
    fn split_weight_taps(&self, weight: &Expr) -> Expr {
        let StencilAxis { tap, tap_count, stride, .. } = &self.stencil;
        let strided_tap = self.to_strided_index((&tap.var).into());
        let is_in_range = if tap_count % stride == 0 { Cond::TRUE } else { strided_tap.less_than(*tap_count) };
        Expr::if_then_else(is_in_range, weight.replace_var(&tap.var, &strided_tap), weight.make_const(0.0))
    }

    /// Whether some output's stencil covers the pixel at the first tap of the output axis.
    fn build_bounds_check(&self) -> Cond {
        let StencilAxis { output, tap_count, stride, dilation, .. } = &self.stencil;
        let last_pixel = (&output.extent - 1) * *stride + (tap_count - 1) * dilation;
        self.to_strided_index((&output.var).into()).less_equal(last_pixel)
    }
}

/// Loads the data at `[batch.., pixel.., channel..]`, and zero past the last stencil.
fn build_pixel_loader(
    contraction: &Contraction,
    batch_axes: &[LoopAxis],
    axes: &[PolyphaseAxis],
    channel_axes: &[LoopAxis],
) -> impl Fn(&[Index]) -> Expr + use<> {
    let to_pixel_axis = |PolyphaseAxis { stencil, tap_count, .. }: &PolyphaseAxis| LoopAxis {
        extent: &stencil.output.extent + (tap_count - 1) * stencil.dilation,
        ..stencil.output.clone()
    };
    let pixel_axes: Vec<LoopAxis> = axes.iter().map(to_pixel_axis).collect();
    let image_axes = [batch_axes, &pixel_axes, channel_axes].concat();
    let get_first_tap =
        |var: &_| axes.iter().find(|axis| axis.stencil.tap.var == *var).map(|axis| axis.to_strided_index(Index::ZERO));
    let load = contraction.data.to_expr().substitute(&get_first_tap);
    // Padding, and a cheap activation before it, are computed as the pixels are loaded.
    let is_cheap =
        |x: &Expr| x.collect_loads().len() == 1 && !is_epilogue(x) && count_operations(x) <= MAX_PIXEL_OPERATIONS;
    let inlined =
        load.map_loads(&mut |buffer, indices| Tensor::from_buffer(buffer).inline_element(indices).filter(is_cheap));
    let (zero, is_in_bounds) = (load.make_const(0.0), Cond::all(axes.iter().map(PolyphaseAxis::build_bounds_check)));
    let pixel = match inlined.kind() {
        ExprKind::IfThenElse([cond, value, fill])
            if *fill == zero
                && let Some(is_unpadded) = cond.as_cond() =>
        {
            let is_in_bounds = Constraints::default().with_assumption(&is_unpadded).simplify_cond(&is_in_bounds);
            Expr::if_then_else(is_in_bounds & is_unpadded, value.clone(), zero.clone())
        }
        _ => Expr::if_then_else(is_in_bounds, inlined, zero.clone()),
    };
    let is_contiguous = |axis: &LoopAxis| Access::collect_loads(&pixel).iter().all(|x| x.is_contiguous(&axis.var));
    let pixel = if channel_axes.last().is_none_or(is_contiguous) {
        pixel
    } else {
        let copy = simplify_stage(Tensor::compute("channels_last", &list_extents(&image_axes), |indices| {
            substitute_axes(&pixel, &image_axes, indices)
        }));
        let is_copied = Cond::all(pixel_axes.iter().map(|axis| Index::from(&axis.var).less_than(&axis.extent)));
        Expr::if_then_else(is_copied, copy.at(list_indices(&image_axes)), zero)
    };
    move |indices| substitute_axes(&pixel, &image_axes, indices)
}

/// The tile size along each axis, or `None` for the direct algorithm.
fn select_tiling(
    problem: &ConvolutionProblem,
    axes: &[PolyphaseAxis],
    target: &Target,
    knobs: &Knobs,
) -> Option<Vec<TiledAxis>> {
    let mut tilings = vec![Vec::new()];
    for PolyphaseAxis { stencil, tap_count, .. } in axes {
        let extend_tilings = |tile| {
            let (outputs, dilation) = (stencil.output.extent.clone(), stencil.dilation);
            let axis = TiledAxis { output_extent: outputs, taps: *tap_count, dilation, tile };
            tilings.iter().map(move |tiling| [&tiling[..], std::slice::from_ref(&axis)].concat())
        };
        tilings = (2..=MAX_INPUT_TILE + 1 - tap_count).flat_map(extend_tilings).collect();
    }
    let tap_count: f64 = axes.iter().map(|axis| axis.stencil.tap_count as f64 / axis.stencil.stride as f64).product();
    let output_count: Index = axes.iter().map(|axis| &axis.stencil.output.extent).product();
    let direct_cycles = problem.estimate_direct_cycles(&output_count, tap_count, target);
    let tilings = tilings.into_iter().map(|tiling| (problem.estimate_winograd_cycles(&tiling, target), tiling));
    let mut ranked: Vec<(f64, Vec<TiledAxis>)> = tilings.chain([(direct_cycles / MIN_SPEEDUP, Vec::new())]).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    // One decimal digit for the tile size of each axis, and zero for the direct algorithm.
    let encode_tiling = |tiling: &[TiledAxis]| tiling.iter().fold(0, |value, axis| value * 10 + axis.tile);
    let candidates = ranked.iter().take(CANDIDATE_COUNT).map(|(_, tiling)| encode_tiling(tiling)).chain([0]);
    let value = knobs.select_value("winograd_tile", encode_tiling(&ranked[0].1), candidates);
    ranked.into_iter().map(|(_, tiling)| tiling).find(|tiling| value != 0 && encode_tiling(tiling) == value)
}
