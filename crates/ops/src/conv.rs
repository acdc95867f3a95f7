//! Convolutions of any spatial rank, on batch, channel and spatial axes. See [`apply_in_layout`](crate::in_layout) for others.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Cond, Expr, Index};

use crate::shape::{ensure_numeric, ensure_same_type, unpack_shape};
use crate::stencil::{compute_padded_indices, get_output_extents, get_spatial_extents, pad_input};
use crate::{
    Result, SizeAnalyzer, StencilAxis, StencilOptions, StrictAnalyzer, TransposedExtents, bail, cast,
    cast_to_accumulator, ensure, expand_along_axis, require, reshape, zip,
};

/// Convolves `x` with `weights` of shape `[filters, channels / groups, kernel...]`, and adds a bias to each filter.
pub fn conv(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    stencil: &StencilOptions,
    groups: i64,
) -> Result<Tensor> {
    check_operands(x, weights, bias, groups)?;
    let (filters, channels_per_group) = (&weights.shape()[0], &weights.shape()[1]);
    let fits = x.shape()[1].equals(channels_per_group * groups) & (filters % groups).equals(0);
    require!(sizes, fits, "{}", format_shape_mismatch(x, weights, groups));
    let kernel_axes = stencil.resolve_axes(sizes, get_spatial_extents(x)?, &weights.shape()[2..])?;
    let accumulator =
        cross_correlate(sizes, &cast_to_accumulator(x), &cast_to_accumulator(weights), &kernel_axes, groups);
    Ok(cast(&add_bias(sizes, accumulator, bias)?, x.dtype()))
}

/// Convolves each channel separately. `weights` is `[channels, multiplier, kernel...]`, and filter `m` of channel `c`
/// produces channel `c * multiplier + m`.
pub fn depthwise_conv(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    stencil: &StencilOptions,
) -> Result<Tensor> {
    check_operands(x, weights, bias, 1)?;
    let [channels, multiplier, kernel @ ..] = weights.shape() else {
        bail!("{}", format_shape_mismatch(x, weights, 1))
    };
    let Some(groups) = channels.as_const() else { bail!("the number of channels must be static, but is {channels}") };
    let filters = reshape(&StrictAnalyzer, weights, &[&[channels * multiplier, Index::ONE], kernel].concat())?;
    conv(sizes, x, &filters, bias, stencil, groups)
}

fn check_operands(x: &Tensor, weights: &Tensor, bias: Option<&Tensor>, groups: i64) -> Result<()> {
    ensure_same_type([x, weights].into_iter().chain(bias))?;
    ensure_numeric(x)?;
    get_spatial_extents(x)?;
    ensure!(groups > 0 && weights.rank() == x.rank(), "{}", format_shape_mismatch(x, weights, groups));
    Ok(())
}

fn format_shape_mismatch(x: &Tensor, weights: &Tensor, groups: i64) -> String {
    format!("weights of shape {:?} in {groups} group(s) do not fit an input of shape {:?}", weights.shape(), x.shape())
}

fn cross_correlate(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    kernel_axes: &[StencilAxis],
    groups: i64,
) -> Tensor {
    let image = pad_input(sizes, x, kernel_axes, Expr::number(x.dtype(), 0.0));
    let (batch, filters, reduction_extents) = (&x.shape()[0], &weights.shape()[0], &weights.shape()[1..]);
    let multiply = |batch_index: &Index, first_channel: Index, filter: Index, output_indices: &[Index], k: &[Index]| {
        let pixel = compute_padded_indices(kernel_axes, output_indices, &k[1..]);
        image.at([&[batch_index.clone(), first_channel + &k[0]], &pixel[..]].concat())
            * weights.at([&[filter], k].concat())
    };
    let shape = [vec![batch.clone(), filters.clone()], get_output_extents(kernel_axes)].concat();
    if groups == 1 {
        return Tensor::reduce("conv", &shape, Reducer::Sum, reduction_extents, |indices, k| {
            multiply(&indices[0], Index::ZERO, indices[1].clone(), &indices[2..], k)
        });
    }
    let per_group = [Index::from(groups), filters / groups];
    let grouped_shape = [&shape[..1], &per_group, &shape[2..]].concat();
    let grouped = Tensor::reduce("conv", &grouped_shape, Reducer::Sum, reduction_extents, |indices, k| {
        multiply(
            &indices[0],
            &indices[1] * &reduction_extents[0],
            Index::flatten(&indices[1..3], &per_group),
            &indices[3..],
            k,
        )
    });
    Tensor::compute("merge_groups", &shape, |indices| {
        grouped.at([&indices[..1], &indices[1].unflatten(&per_group), &indices[2..]].concat())
    })
}

pub(crate) fn add_bias(sizes: &dyn SizeAnalyzer, accumulator: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let Some(bias) = bias else { return Ok(accumulator) };
    let bias = expand_along_axis(sizes, "bias", &cast_to_accumulator(bias), &accumulator, 1)?;
    zip(sizes, "add_bias", [&accumulator, &bias], |[sum, bias]| sum + bias)
}

/// The gradient of [`conv`] by its input. `weights` is `[channels, filters / groups, kernel...]`.
pub fn conv_transpose(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    stencil: &StencilOptions,
    groups: i64,
    extents: &TransposedExtents,
) -> Result<Tensor> {
    check_operands(x, weights, bias, groups)?;
    let (channels, per_group) = (&weights.shape()[0], &weights.shape()[1]);
    require!(
        sizes,
        x.shape()[1].equals(channels) & (channels % groups).equals(0),
        "{}",
        format_shape_mismatch(x, weights, groups)
    );
    let axes = stencil.resolve_transposed_axes(sizes, get_spatial_extents(x)?, &weights.shape()[2..], extents)?;
    let shape = [vec![x.shape()[0].clone(), per_group * groups], get_output_extents(&axes)].concat();
    // Phases of unequal length would need zero taps, which turn an infinity outside the window into NaN.
    let has_equal_phases =
        |axis: &StencilAxis| axis.stride == 1 || axis.dilation == 1 && (&axis.taps % axis.stride).is_const(0);
    let accumulator = match axes.iter().all(has_equal_phases) {
        true => build_polyphase_conv_transpose(
            sizes,
            &cast_to_accumulator(x),
            &cast_to_accumulator(weights),
            &axes,
            groups,
            &shape,
        ),
        false => {
            build_col2im_conv_transpose(&cast_to_accumulator(x), &cast_to_accumulator(weights), &axes, groups, &shape)
        }
    };
    Ok(cast(&add_bias(sizes, accumulator, bias)?, x.dtype()))
}

/// The outputs whose indices are congruent modulo the stride use only every stride-th tap. So this is a direct
/// convolution with a small filter for each such phase, and the phases interleaved.
fn build_polyphase_conv_transpose(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    axes: &[StencilAxis],
    groups: i64,
    shape: &[Index],
) -> Tensor {
    let first_step = |axis: &StencilAxis| &axis.margins[0] / axis.stride;
    let build_phase_axis = |axis: &StencilAxis| {
        let taps = &axis.taps / axis.stride;
        let count = (&axis.margins[0] + &axis.output_extent).div_ceil(axis.stride) - first_step(axis);
        let before = (&taps - 1) * axis.dilation - first_step(axis);
        let after = &count + first_step(axis) - &axis.extent;
        let (extent, margins) = (axis.extent.clone(), [before, after]);
        StencilAxis { extent, taps, stride: 1, dilation: axis.dilation, margins, output_extent: count }
    };
    let phase_axes: Vec<StencilAxis> = axes.iter().map(build_phase_axis).collect();
    let (per_group, strides) = (&weights.shape()[1], axes.iter().map(|axis| Index::from(axis.stride)));
    let filter_parts: Vec<Index> = [groups.into()].into_iter().chain(strides).chain([per_group.clone()]).collect();
    let phases =
        cross_correlate(sizes, x, &build_phase_filters(weights, axes, &phase_axes, &filter_parts), &phase_axes, groups);
    Tensor::compute("interleave", shape, |indices| {
        let uncropped = || axes.iter().zip(&indices[2..]).map(|(axis, index)| (axis, index + &axis.margins[0]));
        let mut filter = indices[1].unflatten(&[groups.into(), per_group.clone()]);
        filter.splice(1..1, uncropped().map(|(axis, uncropped_index)| uncropped_index % axis.stride));
        let steps = uncropped().map(|(axis, uncropped_index)| uncropped_index / axis.stride - first_step(axis));
        phases.at([indices[0].clone(), Index::flatten(&filter, &filter_parts)].into_iter().chain(steps))
    })
}

/// Filters for [`cross_correlate`], indexed by `filter_parts`: group, the phase on each axis, and filter within the
/// group.
fn build_phase_filters(
    weights: &Tensor,
    axes: &[StencilAxis],
    phase_axes: &[StencilAxis],
    filter_parts: &[Index],
) -> Tensor {
    let channels_per_group = &weights.shape()[0] / &filter_parts[0];
    let taps = phase_axes.iter().map(|axis| axis.taps.clone());
    let shape: Vec<Index> =
        [filter_parts.iter().product(), channels_per_group.clone()].into_iter().chain(taps).collect();
    Tensor::compute("phase_filters", &shape, |indices| {
        let filter = indices[0].unflatten(filter_parts);
        let tap =
            |axis: usize| (&phase_axes[axis].taps - 1 - &indices[2 + axis]) * axes[axis].stride + &filter[1 + axis];
        let channel_and_filter = [&filter[0] * &channels_per_group + &indices[1], filter[axes.len() + 1].clone()];
        weights.at(channel_and_filter.into_iter().chain((0..axes.len()).map(tap)))
    })
}

/// A matmul of each pixel with all taps, and then for each output the sum of the results that fall on it (col2im).
fn build_col2im_conv_transpose(
    x: &Tensor,
    weights: &Tensor,
    axes: &[StencilAxis],
    groups: i64,
    shape: &[Index],
) -> Tensor {
    let (rank, group_channels) = (axes.len(), &weights.shape()[0] / groups);
    let filter_parts = [groups.into(), weights.shape()[1].clone()];
    let column_shape =
        [&x.shape()[..1], &x.shape()[2..], &filter_parts[..1], &weights.shape()[2..], &filter_parts[1..]].concat();
    let reduced = std::slice::from_ref(&group_channels);
    let columns = Tensor::reduce("columns", &column_shape, Reducer::Sum, reduced, |indices, k| {
        let (input_indices, rest) = indices[1..].split_at(rank);
        let [group, tap @ .., filter] = rest else { unreachable!("the shape has both axes") };
        let channel = group * &group_channels + &k[0];
        x.at([&[indices[0].clone(), channel.clone()], input_indices].concat())
            * weights.at([&[channel, filter.clone()], tap].concat())
    });
    let step_counts: Vec<Index> = axes.iter().map(|axis| axis.get_dilated_extent().div_ceil(axis.stride)).collect();
    Tensor::reduce("image", shape, Reducer::Sum, &step_counts, |indices, steps| {
        let (mut input_indices, mut tap, mut is_covered) = (Vec::new(), Vec::new(), Cond::TRUE);
        for ((axis, index), step) in axes.iter().zip(&indices[2..]).zip(steps) {
            let uncropped = index + &axis.margins[0];
            let (source, offset) = (&uncropped / axis.stride - step, step * axis.stride + uncropped % axis.stride);
            let is_tap = offset.less_than(axis.get_dilated_extent()) & (&offset % axis.dilation).equals(0);
            is_covered = is_covered & is_tap & source.is_in_range(&axis.extent);
            input_indices.push(source);
            tap.push(offset / axis.dilation);
        }
        let filter = indices[1].unflatten(&filter_parts);
        let column = columns.at([&indices[..1], &input_indices, &filter[..1], &tap, &filter[1..]].concat());
        Expr::if_then_else(is_covered, column, Expr::number(x.dtype(), 0.0))
    })
}

/// Accumulates `columns`, of shape `[batch, channels * taps, output pixels]`, into an image with spatial `extents`.
/// Each element is added to the input pixel that its kernel tap reads.
pub fn col2im(
    sizes: &dyn SizeAnalyzer,
    columns: &Tensor,
    extents: &[Index],
    kernel: &[Index],
    stencil: &StencilOptions,
) -> Result<Tensor> {
    ensure_numeric(columns)?;
    let [batch, row_count, column_count] = unpack_shape("the columns", columns)?;
    let kernel_axes = stencil.resolve_axes(sizes, extents, kernel)?;
    let (taps, grid) = (kernel.iter().product::<Index>(), get_output_extents(&kernel_axes));
    let fits = (&row_count % &taps).equals(0) & column_count.equals(grid.iter().product::<Index>());
    require!(sizes, fits, "columns of shape {:?} do not fit {grid:?} windows of {kernel:?}", columns.shape());
    let wide = cast_to_accumulator(columns);
    let image = Tensor::reduce(
        "image",
        &[&[batch, row_count / &taps], extents].concat(),
        Reducer::Sum,
        kernel,
        |indices, tap| {
            let (mut output_indices, mut is_covered) = (Vec::new(), Cond::TRUE);
            for (index, axis) in kernel_axes.iter().enumerate() {
                let start = &indices[2 + index] - axis.compute_input_index(&Index::ZERO, &tap[index]);
                output_indices.push(&start / axis.stride);
                is_covered = is_covered
                    & (start % axis.stride).equals(0)
                    & output_indices[index].is_in_range(&axis.output_extent);
            }
            let source = [
                indices[0].clone(),
                &indices[1] * &taps + Index::flatten(tap, kernel),
                Index::flatten(&output_indices, &grid),
            ];
            Expr::if_then_else(is_covered, wide.at(source), Expr::number(wide.dtype(), 0.0))
        },
    );
    Ok(cast(&image, columns.dtype()))
}
