//! Python's slices.

use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};

use crate::shape::{self, ensure_same_type};
use crate::{Result, SizeAnalyzer, ensure, squeeze};

/// No extent reaches this, so a larger bound or step is equivalent to it.
const EXTENT_UPPER_BOUND: i64 = 1 << 48;
/// Exporters write a bound this large to mean "the end".
const END_SENTINEL_THRESHOLD: i64 = 1 << 24;

/// `start:end:step` on one axis. Bounds may count from the end, and are clamped to the axis.
#[derive(Clone, Debug)]
pub struct Slice {
    pub axis: i64,
    pub start: Index,
    pub end: Index,
    pub step: i64,
}

/// The indices `first + i * step` for `i` in `0..count`, all in bounds.
struct StridedRange {
    axis: usize,
    first: Index,
    count: Index,
    step: i64,
}

impl Slice {
    pub fn new(axis: i64, start: impl Into<Index>, end: impl Into<Index>) -> Slice {
        Slice { axis, start: start.into(), end: end.into(), step: 1 }
    }

    fn resolve_range(&self, sizes: &dyn SizeAnalyzer, axis: usize, extent: &Index) -> Result<StridedRange> {
        ensure!(self.step != 0, "the step on axis {axis} is zero");
        let step = self.step.clamp(-EXTENT_UPPER_BOUND, EXTENT_UPPER_BOUND);
        let is_next_to_an_end = |bound: &Index| bound.is_const(1) || bound.is_const(-1);
        if extent.constant_term() == 0 && (is_next_to_an_end(&self.start) || is_next_to_an_end(&self.end)) {
            sizes.try_assume_condition(&extent.greater_than(0));
        }
        let [first, end] = [&self.start, &self.end].map(|bound| clamp_bound(sizes, bound, extent, step < 0));
        let distance = if step > 0 { end - &first } else { &first - end };
        let count = sizes.simplify_extent(&distance.clamp_min(0).div_ceil(step.abs()));
        Ok(StridedRange { axis, first: sizes.simplify_extent(&(first + 1)) - 1, count, step })
    }
}

/// Normalizes `bound` to `0..=extent`, or to one lower for a negative step.
fn clamp_bound(sizes: &dyn SizeAnalyzer, bound: &Index, extent: &Index, backwards: bool) -> Index {
    let (min_bound, max_bound) = if backwards { (Index::from(-1), extent - 1) } else { (Index::ZERO, extent.clone()) };
    if let Some(constant) = bound.as_const() {
        let size = constant.saturating_abs();
        if size >= EXTENT_UPPER_BOUND
            || size >= END_SENTINEL_THRESHOLD && sizes.try_assume_condition(&extent.less_than(size))
        {
            return if constant < 0 { min_bound } else { max_bound };
        }
    }
    let mut signs = [(bound.greater_equal(0), Index::ZERO), (bound.less_than(0), Index::ONE)];
    if bound.as_const().is_none() && sizes.can_prove(&bound.less_equal(0)) {
        signs.reverse();
    }
    let known_sign = signs.into_iter().find(|(sign, _)| sizes.try_assume_condition(sign));
    let from_end = known_sign.map_or_else(|| (-bound).clamp_min(0).clamp_max(1), |(_, from_end)| from_end);
    sizes.simplify(&(bound + from_end * extent).clamp_min(min_bound).clamp_max(max_bound))
}

/// The ranges that `slices` select from `x`, and the resulting shape.
fn resolve_slices(sizes: &dyn SizeAnalyzer, x: &Tensor, slices: &[Slice]) -> Result<(Vec<StridedRange>, Vec<Index>)> {
    let axes = shape::normalize_axes(&slices.iter().map(|slice| slice.axis).collect::<Vec<_>>(), x.rank())?;
    let selected = slices.iter().zip(axes).map(|(slice, axis)| slice.resolve_range(sizes, axis, &x.shape()[axis]));
    let selected = selected.collect::<Result<Vec<_>>>()?;
    let mut shape = x.shape().to_vec();
    selected.iter().for_each(|range| shape[range.axis] = range.count.clone());
    Ok((selected, shape))
}

/// `x[slices]` without `dropped_axes`, each of which must have extent one after slicing.
pub fn slice(sizes: &dyn SizeAnalyzer, x: &Tensor, slices: &[Slice], dropped_axes: &[i64]) -> Result<Tensor> {
    let (selected, shape) = resolve_slices(sizes, x, slices)?;
    let sliced = Tensor::compute("slice", &shape, |indices| {
        let mut source = indices.to_vec();
        for StridedRange { axis, first, step, .. } in &selected {
            source[*axis] = &indices[*axis] * *step + first;
        }
        x.at(source)
    });
    if dropped_axes.is_empty() { Ok(sliced) } else { squeeze(sizes, &sliced, dropped_axes) }
}

/// `x` after `x[slices] = values`.
pub fn slice_assign(sizes: &dyn SizeAnalyzer, x: &Tensor, slices: &[Slice], values: &Tensor) -> Result<Tensor> {
    ensure_same_type([x, values])?;
    let (selected, shape) = resolve_slices(sizes, x, slices)?;
    shape::require_shape(sizes, "the assigned values", values, &shape)?;
    Ok(Tensor::compute("slice_assign", x.shape(), |indices| {
        let (mut source, mut is_selected) = (indices.to_vec(), Cond::TRUE);
        for StridedRange { axis, first, count, step } in &selected {
            let distance = (&indices[*axis] - first) * step.signum();
            source[*axis] = &distance / step.abs();
            is_selected = is_selected & (distance % step.abs()).equals(0) & source[*axis].is_in_range(count);
        }
        Expr::if_then_else(is_selected, values.at(source), x.at(indices))
    }))
}
