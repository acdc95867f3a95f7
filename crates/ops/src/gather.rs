//! Loads at data-dependent indices. A negative index counts from the end; one out of range is a runtime error.

use tilery_ir::te::Tensor;
use tilery_ir::{CheckedIndex, Cond, DType, Expr, Index, Var};

use crate::elementwise::load_element;
use crate::shape::{self, ensure_integer, replace_axis, splice_axis};
use crate::{Result, SizeAnalyzer, bail, ensure, load_scalar, require};

/// Normalizes `index` and bounds-checks it against `axis` of `x`.
pub(crate) fn build_checked_index(index: &Expr, x: &Tensor, axis: usize) -> CheckedIndex {
    let extent = &x.shape()[axis];
    let mut value = index.cast(DType::I64);
    if index.dtype().is_signed() {
        value = Expr::select(value.less_than(0_i64), &value + Expr::from(extent), value);
    }
    let error_message = format!("an index is out of range for axis {axis} of shape {:?}", x.shape()).into();
    CheckedIndex { var: Var::new("at"), value, extent: extent.clone(), error_message }
}

/// The slices of `x` at `indices` along `axis`, which the axes of `indices` replace.
pub fn gather(sizes: &dyn SizeAnalyzer, x: &Tensor, indices: &Tensor, axis: i64) -> Result<Tensor> {
    ensure_integer("the indices", indices)?;
    let axis = shape::normalize_axis(axis, x.rank())?;
    let (extent, shape) = (&x.shape()[axis], splice_axis(x.shape(), axis, indices.shape()));
    let source = |output_indices: &[Index], index: Index| {
        [&output_indices[..axis], &[index], &output_indices[axis + indices.rank()..]].concat()
    };
    if let Some(index) = load_scalar("the index", indices).ok().and_then(|index| index.cast(DType::I64).as_index()) {
        let normalized_index =
            if index.as_const().is_some_and(i64::is_negative) { &index + extent } else { index.clone() };
        if sizes.try_assume_condition(&normalized_index.is_in_range(extent)) {
            return Ok(Tensor::compute("gather", &shape, |output_indices| {
                x.at(source(output_indices, normalized_index))
            }));
        }
    }
    Ok(Tensor::compute("gather", &shape, |output_indices| {
        let normalized_index =
            build_checked_index(&load_element(indices, &output_indices[axis..axis + indices.rank()]), x, axis);
        let element = x.at(source(output_indices, (&normalized_index.var).into()));
        Expr::new_checked(normalized_index, element)
    }))
}

/// Checks that `indices` has the rank of `x`, and off `axis` no greater extents.
pub(crate) fn require_element_indices(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    indices: &Tensor,
    axis: usize,
) -> Result<()> {
    ensure_integer("the indices", indices)?;
    let extents = indices.shape().iter().zip(x.shape()).enumerate().filter(|(other, _)| *other != axis);
    let fits = Cond::Const(indices.rank() == x.rank())
        & Cond::all(extents.map(|(_, (index_extent, extent))| index_extent.less_equal(extent)));
    require!(sizes, fits, "indices of shape {:?} do not fit shape {:?} off axis {axis}", indices.shape(), x.shape());
    Ok(())
}

/// For each element of `indices`, the element of `x` at the same indices, with the one on `axis` replaced by its value.
pub fn gather_elements(sizes: &dyn SizeAnalyzer, x: &Tensor, indices: &Tensor, axis: i64) -> Result<Tensor> {
    let axis = shape::normalize_axis(axis, x.rank())?;
    require_element_indices(sizes, x, indices, axis)?;
    Ok(Tensor::compute("gather_elements", indices.shape(), |output_indices| {
        let checked_index = build_checked_index(&indices.at(output_indices), x, axis);
        let element = x.at(replace_axis(output_indices, axis, &checked_index.var));
        Expr::new_checked(checked_index, element)
    }))
}

/// A tensor whose last axis holds tuples of indices into some consecutive axes of another.
pub(crate) struct IndexTuples<'a> {
    indices: &'a Tensor,
    target: &'a Tensor,
    axes: std::ops::Range<usize>,
}

impl<'a> IndexTuples<'a> {
    pub fn new(indices: &'a Tensor, target: &'a Tensor, first_axis: usize) -> Result<IndexTuples<'a>> {
        ensure_integer("the indices", indices)?;
        let length = indices.shape().last().and_then(Index::as_const).map(|length| length as usize);
        let Some(length) = length.filter(|length| first_axis + length <= target.rank()) else {
            bail!("the last axis of {:?} must be a static number of indices into {:?}", indices.shape(), target.shape())
        };
        Ok(IndexTuples { indices, target, axes: first_axis..first_axis + length })
    }

    /// The shape of all the slices that the tuples select.
    pub fn compute_selected_shape(&self) -> Vec<Index> {
        [&self.indices.shape()[..self.indices.rank() - 1], &self.target.shape()[self.axes.end..]].concat()
    }

    /// Maps indices into the selected slices to indices into the target, with the checked indices that those use.
    pub fn map_indices(&self, indices: &[Index]) -> (Vec<Index>, Vec<CheckedIndex>) {
        let (tuple, within_slice) = indices.split_at(self.indices.rank() - 1);
        let check = |(entry, axis): (usize, usize)| {
            build_checked_index(&self.indices.at([tuple, &[entry.into()]].concat()), self.target, axis)
        };
        let checks: Vec<CheckedIndex> = self.axes.clone().enumerate().map(check).collect();
        let chosen: Vec<Index> = checks.iter().map(|check| (&check.var).into()).collect();
        ([&tuple[..self.axes.start], &chosen, within_slice].concat(), checks)
    }
}

/// The slices of `x` at the tuples along the last axis of `indices`. The first `batch_axes` axes of both are shared.
pub fn gather_nd(sizes: &dyn SizeAnalyzer, x: &Tensor, indices: &Tensor, batch_axes: usize) -> Result<Tensor> {
    ensure!(batch_axes < indices.rank(), "indices of shape {:?} lack {batch_axes} batch axes", indices.shape());
    let tuples = IndexTuples::new(indices, x, batch_axes)?;
    let batches_agree = Cond::all((0..batch_axes).map(|axis| x.shape()[axis].equals(&indices.shape()[axis])));
    require!(sizes, batches_agree, "the batch axes of {:?} and {:?} differ", x.shape(), indices.shape());
    Ok(Tensor::compute("gather_nd", &tuples.compute_selected_shape(), |output_indices| {
        let (source, checks) = tuples.map_indices(output_indices);
        checks.into_iter().rev().fold(x.at(source), |element, check| Expr::new_checked(check, element))
    }))
}
