//! Reductions and scans along axes.

use tilery_ir::te::{Range, Reducer, Tensor, Update};
use tilery_ir::{DType, Expr, Index};

use crate::shape::{self, ensure_float, ensure_numeric, replace_axis};
use crate::{Result, SizeAnalyzer, StrictAnalyzer, cast, cast_to_accumulator, map, require, squeeze, zip};

/// Reduces `element(indices)` over `axes` of `shape`. With `keep_axes` they remain, with extent one.
fn build_reduction(
    name: &str,
    shape: &[Index],
    axes: &[usize],
    keep_axes: bool,
    reducer: Reducer,
    element: impl FnOnce(&[Index]) -> Expr,
) -> Tensor {
    let (reduced, others): (Vec<usize>, Vec<usize>) = (0..shape.len()).partition(|axis| axes.contains(axis));
    let result_axes = if keep_axes { (0..shape.len()).collect() } else { others };
    let extent = |axis: &usize| if reduced.contains(axis) { Index::ONE } else { shape[*axis].clone() };
    let result_shape: Vec<Index> = result_axes.iter().map(extent).collect();
    let extents: Vec<Index> = reduced.iter().map(|&axis| shape[axis].clone()).collect();
    Tensor::reduce(name, &result_shape, reducer, &extents, |indices, point| {
        let mut source_indices = vec![Index::ZERO; shape.len()];
        for (&axis, index) in result_axes.iter().zip(indices).chain(reduced.iter().zip(point)) {
            source_indices[axis] = index.clone();
        }
        element(&source_indices)
    })
}

/// Combines the elements along `axes`, which stay, with extent one, if `keep_axes`.
pub fn reduce(x: &Tensor, reducer: Reducer, axes: &[i64], keep_axes: bool) -> Result<Tensor> {
    let axes = shape::normalize_axes(axes, x.rank())?;
    let (name, operand) = match reducer {
        Reducer::Sum => ("sum", ensure_numeric(x).map(|()| cast_to_accumulator(x))?),
        Reducer::Product => ("product", ensure_numeric(x).map(|()| cast_to_accumulator(x))?),
        Reducer::Min => ("min", x.clone()),
        Reducer::Max => ("max", x.clone()),
        Reducer::Custom { identity, .. } => ("reduce", cast(x, identity.dtype())),
    };
    Ok(cast(&build_reduction(name, x.shape(), &axes, keep_axes, reducer, |indices| operand.at(indices)), x.dtype()))
}

pub fn mean(x: &Tensor, axes: &[i64], keep_axes: bool) -> Result<Tensor> {
    ensure_numeric(x)?;
    let count: Index = shape::normalize_axes(axes, x.rank())?.into_iter().map(|axis| &x.shape()[axis]).product();
    let operand = if x.dtype().is_signed() { cast(x, DType::I64) } else { cast_to_accumulator(x) };
    let total = reduce(&operand, Reducer::Sum, axes, keep_axes)?;
    Ok(map("mean", &total, |total| (&total / Expr::from(count).cast(total.dtype())).cast(x.dtype())))
}

/// `log(sum(exp(x)))`, shifted by the maximum so that `exp` cannot overflow.
pub fn log_sum_exp(x: &Tensor, axes: &[i64], keep_axes: bool) -> Result<Tensor> {
    ensure_float(x)?;
    let wide = cast_to_accumulator(x);
    let maximum = reduce(&wide, Reducer::Max, axes, true)?;
    let shift = map("shift", &maximum, |maximum| {
        Expr::select(maximum.abs().less_than(f64::INFINITY), maximum.clone(), maximum.make_const(0.0))
    });
    let weights = zip(&StrictAnalyzer, "exp", [&wide, &shift], |[x, shift]| (x - shift).exp())?;
    let total = reduce(&weights, Reducer::Sum, axes, true)?;
    let result =
        zip(&StrictAnalyzer, "log_sum_exp", [&total, &shift], |[total, shift]| (total.log() + shift).cast(x.dtype()))?;
    if keep_axes { Ok(result) } else { squeeze(&StrictAnalyzer, &result, axes) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extremum {
    Min,
    Max,
}

/// The int64 index on `axis` of the first extremum, or with `last` of the last one. NaN counts as the extremum.
pub fn arg_extreme(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    extremum: Extremum,
    axis: i64,
    keep_axis: bool,
    last: bool,
) -> Result<Tensor> {
    let best = reduce(x, if extremum == Extremum::Min { Reducer::Min } else { Reducer::Max }, &[axis], true)?;
    let axis = shape::normalize_axis(axis, x.rank())?;
    require!(sizes, best.count_elements().equals(0) | x.shape()[axis].greater_than(0), "axis {axis} is empty");
    let reducer = if last { Reducer::Max } else { Reducer::Min };
    let no_index = reducer.get_identity(DType::I64).into();
    Ok(build_reduction("position", x.shape(), &[axis], keep_axis, reducer, |indices| {
        let is_best = x.at(indices).equals(best.at(replace_axis(indices, axis, 0))) | x.at(indices).is_nan();
        Expr::select(is_best, (&indices[axis]).into(), no_index)
    }))
}

/// Combines each element with all before it on `axis`, or all after it if `reverse`. `exclusive` leaves itself out.
pub fn cumulative(x: &Tensor, reducer: Reducer, axis: i64, exclusive: bool, reverse: bool) -> Result<Tensor> {
    ensure_numeric(x)?;
    let axis = shape::normalize_axis(axis, x.rank())?;
    let extent = &x.shape()[axis];
    let direction = if reverse { -1 } else { 1 };
    let mut initial = match reducer {
        Reducer::Custom { identity, .. } => cast(x, identity.dtype()),
        _ => cast_to_accumulator(x),
    };
    if exclusive {
        initial = Tensor::compute("shifted", x.shape(), |output_indices| {
            let previous = &output_indices[axis] - direction;
            let identity = reducer.get_identity(initial.dtype()).into();
            Expr::if_then_else(
                previous.is_in_range(extent),
                initial.at(replace_axis(output_indices, axis, previous)),
                identity,
            )
        });
    }
    let loop_extents = replace_axis(x.shape(), axis, (extent - 1).clamp_min(0));
    let loops: Vec<Range> = loop_extents.iter().map(|extent| Range::new("i", extent)).collect();
    let loop_indices: Vec<Index> = loops.iter().map(|range| (&range.var).into()).collect();
    let current = if reverse { extent - 2 - &loop_indices[axis] } else { &loop_indices[axis] + 1 };
    let indices = replace_axis(&loop_indices, axis, &current);
    let state = Tensor::placeholder("state", initial.dtype(), x.shape());
    let value = reducer.combine(&state.at(replace_axis(&loop_indices, axis, current - direction)), &state.at(&indices));
    let scan = Tensor::from_update("cumulative", Update { initial, state, loops, checks: Vec::new(), indices, value });
    Ok(cast(&scan, x.dtype()))
}
