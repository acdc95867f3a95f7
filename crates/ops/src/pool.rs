//! Pooling of any spatial rank, on batch, channel and spatial axes. See [`apply_in_layout`](crate::in_layout) for others.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Cond, DType, Expr, Index};

use crate::shape::{ensure_float, ensure_same_type, get_axes_from, require_shape};
use crate::stencil::{compute_padded_indices, get_output_extents, get_spatial_extents, pad_input};
use crate::{
    Result, SizeAnalyzer, StencilAxis, StencilOptions, cast, cast_to_accumulator, ensure, map, math, reduce, require,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    /// Padding is ignored.
    Max,
    /// Padding counts as zeros unless `exclusive`. Taps beyond the padding never count.
    Average { exclusive: bool },
    /// The p-norm.
    Norm(f64),
}

impl Pooling {
    /// The tensor to reduce, and the reducer.
    fn build_reduction_input(self, x: &Tensor) -> Result<(Tensor, Reducer)> {
        if self != Pooling::Max {
            ensure_float(x)?;
        }
        Ok(match self {
            Pooling::Max => (x.clone(), Reducer::Max),
            Pooling::Average { .. } => (cast_to_accumulator(x), Reducer::Sum),
            Pooling::Norm(p) => {
                ensure!(p > 0.0, "the order of a norm must be positive, but is {p}");
                (map("power", &cast_to_accumulator(x), |x| math::power(&x.abs(), &x.make_const(p))), Reducer::Sum)
            }
        })
    }

    /// The result from the `reduced` tensor. `count` returns the number of elements reduced at given spatial indices.
    fn apply_epilogue(self, reduced: &Tensor, dtype: DType, count: impl FnOnce(&[Index]) -> Index) -> Tensor {
        let result = match self {
            Pooling::Max => return reduced.clone(),
            Pooling::Average { .. } => Tensor::compute("average", reduced.shape(), |indices| {
                reduced.at(indices) / Expr::from(count(&indices[2..])).cast(reduced.dtype())
            }),
            Pooling::Norm(p) => map("root", reduced, |total| math::power(&total, &total.make_const(1.0 / p))),
        };
        cast(&result, dtype)
    }
}

pub fn pool(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    pooling: Pooling,
    kernel: &[Index],
    stencil: &StencilOptions,
) -> Result<Tensor> {
    pool_windows(sizes, x, pooling, &stencil.resolve_axes(sizes, get_spatial_extents(x)?, kernel)?)
}

fn get_kernel_shape(kernel_axes: &[StencilAxis]) -> Vec<Index> {
    kernel_axes.iter().map(|axis| axis.taps.clone()).collect()
}

/// [`pool`] over `kernel_axes`, which were computed for the spatial extents of `x`.
pub fn pool_windows(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    pooling: Pooling,
    kernel_axes: &[StencilAxis],
) -> Result<Tensor> {
    let (operand, reducer) = pooling.build_reduction_input(x)?;
    let image = pad_input(sizes, &operand, kernel_axes, reducer.get_identity(operand.dtype()).into());
    let shape = [&x.shape()[..2], &get_output_extents(kernel_axes)].concat();
    let reduced = Tensor::reduce("pool", &shape, reducer, &get_kernel_shape(kernel_axes), |indices, tap| {
        image.at([&indices[..2], &compute_padded_indices(kernel_axes, &indices[2..], tap)].concat())
    });
    let exclusive = pooling == Pooling::Average { exclusive: true };
    Ok(pooling.apply_epilogue(&reduced, x.dtype(), |indices| {
        kernel_axes
            .iter()
            .zip(indices)
            .map(|(axis, output_index)| count_taps(sizes, axis, output_index, exclusive))
            .product()
    }))
}

/// How many taps of a window fall on the data, or unless `exclusive` on its padding.
fn count_taps(sizes: &dyn SizeAnalyzer, axis: &StencilAxis, output_index: &Index, exclusive: bool) -> Index {
    let [before, after] = &axis.margins;
    let (low, high) = if exclusive { (Index::ZERO, axis.extent.clone()) } else { (-before, &axis.extent + after) };
    let taps_below =
        |limit: &Index| (limit - axis.compute_input_index(output_index, &Index::ZERO)).div_ceil(axis.dilation);
    let last_tap = axis.compute_input_index(&(&axis.output_extent - 1), &(&axis.taps - 1));
    let first = if sizes.can_prove(&low.less_equal(-before)) { Index::ZERO } else { taps_below(&low).clamp_min(0) };
    let end = if sizes.can_prove(&last_tap.less_than(&high)) {
        axis.taps.clone()
    } else {
        taps_below(&high).clamp_max(&axis.taps)
    };
    end - first
}

/// For each element of `pooled`, the max pooling of `x`, the int64 offset in `x` of its window's first maximum.
/// With `column_major` the offset takes the spatial axes in reverse order.
pub fn max_pool_indices(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    pooled: &Tensor,
    kernel_axes: &[StencilAxis],
    column_major: bool,
) -> Result<Tensor> {
    require_shape(sizes, "the pooled tensor", pooled, &[&x.shape()[..2], &get_output_extents(kernel_axes)].concat())?;
    ensure_same_type([x, pooled])?;
    let no_offset = Expr::from(Reducer::Min.get_identity(DType::I64));
    let offsets =
        Tensor::reduce("pool_indices", pooled.shape(), Reducer::Min, &get_kernel_shape(kernel_axes), |indices, tap| {
            let pixel = kernel_axes
                .iter()
                .enumerate()
                .map(|(axis_index, axis)| axis.compute_input_index(&indices[2 + axis_index], &tap[axis_index]));
            let source: Vec<Index> = indices[..2].iter().cloned().chain(pixel).collect();
            let inside =
                Cond::all(source.iter().zip(x.shape()).skip(2).map(|(index, extent)| index.is_in_range(extent)));
            let is_max = x.at(&source).equals(pooled.at(indices)) | x.at(&source).is_nan();
            let offset = Expr::select(is_max, Index::flatten(&source, x.shape()).into(), no_offset.clone());
            Expr::if_then_else(inside, offset, no_offset)
        });
    if !column_major {
        return Ok(offsets);
    }
    Ok(map("column_major", &offsets, |mut rest| {
        let mut offset = rest.make_const(0.0);
        for extent in x.shape()[2..].iter().rev().map(Expr::from) {
            offset = offset * &extent + &rest % &extent;
            rest = rest / extent;
        }
        rest * Expr::from(x.shape()[2..].iter().product::<Index>()) + offset
    }))
}

/// Pools to the spatial `extents`. Window `i` of `n` covers `floor(i * extent / n)..ceil((i + 1) * extent / n)`.
pub fn adaptive_pool(sizes: &dyn SizeAnalyzer, x: &Tensor, pooling: Pooling, extents: &[Index]) -> Result<Tensor> {
    let input = get_spatial_extents(x)?;
    let is_valid =
        Cond::Const(extents.len() == input.len()) & Cond::all(extents.iter().map(|count| count.greater_than(0)));
    require!(sizes, is_valid, "cannot pool the spatial extents {input:?} to {extents:?}");
    let (operand, reducer) = pooling.build_reduction_input(x)?;
    let pad_value = reducer.get_identity(operand.dtype()).into();
    let start = |axis: usize, output_index: &Index| output_index * &input[axis] / &extents[axis];
    let length = |axis: usize, output_index: &Index| {
        ((output_index + 1) * &input[axis]).div_ceil(&extents[axis]) - start(axis, output_index)
    };
    let max_length =
        |(extent, count): (&Index, &Index)| extent.exact_div(count).unwrap_or_else(|| extent.div_ceil(count) + 1);
    let kernel: Vec<Index> = input.iter().zip(extents).map(max_length).collect();
    let reduced = Tensor::reduce("pool", &[&x.shape()[..2], extents].concat(), reducer, &kernel, |indices, tap| {
        let uneven = (0..input.len()).filter(|&axis| length(axis, &indices[2 + axis]) != kernel[axis]);
        let inside = Cond::all(uneven.map(|axis| tap[axis].less_than(length(axis, &indices[2 + axis]))));
        let pixel = (0..input.len()).map(|axis| start(axis, &indices[2 + axis]) + &tap[axis]);
        Expr::if_then_else(inside, operand.at(indices[..2].iter().cloned().chain(pixel)), pad_value)
    });
    Ok(pooling.apply_epilogue(&reduced, x.dtype(), |indices| {
        indices.iter().enumerate().map(|(axis, output_index)| length(axis, output_index)).product()
    }))
}

/// Pools over all spatial axes.
pub fn global_pool(x: &Tensor, pooling: Pooling) -> Result<Tensor> {
    ensure!(x.rank() >= 2, "the input needs batch and channel axes, but has shape {:?}", x.shape());
    let (operand, reducer) = pooling.build_reduction_input(x)?;
    let reduced = reduce(&operand, reducer, &get_axes_from(2, x), true)?;
    Ok(pooling.apply_epilogue(&reduced, x.dtype(), |_| x.shape()[2..].iter().product()))
}
