//! Stores at data-dependent indices, in order and in linear time. Indices are interpreted as in a gather.
//!
//! Without a reducer the last store to an element wins; with one, all updates are combined with the old value.

use tilery_ir::te::{Range, Reducer, Tensor, Update};
use tilery_ir::{CheckedIndex, Index};

use crate::gather::{IndexTuples, build_checked_index, require_element_indices};
use crate::shape::{self, ensure_integer, ensure_numeric, ensure_same_type, replace_axis, require_shape};
use crate::{Result, SizeAnalyzer, ensure};

/// `x` with each element of `updates` stored at the indices that `map_indices` returns.
fn scatter(
    x: &Tensor,
    updates: &Tensor,
    reducer: Option<Reducer>,
    map_indices: impl FnOnce(&[Index]) -> (Vec<Index>, Vec<CheckedIndex>),
) -> Result<Tensor> {
    ensure_same_type([x, updates])?;
    match &reducer {
        Some(Reducer::Sum | Reducer::Product) => ensure_numeric(x)?,
        Some(Reducer::Custom { identity, .. }) => {
            ensure!(identity.dtype() == x.dtype(), "the reducer takes {}, not {}", identity.dtype(), x.dtype());
        }
        _ => {}
    }
    let loops: Vec<Range> = updates.shape().iter().map(|extent| Range::new("i", extent)).collect();
    let output_indices: Vec<Index> = loops.iter().map(|range| (&range.var).into()).collect();
    let (indices, checks) = map_indices(&output_indices);
    let state = Tensor::placeholder("state", x.dtype(), x.shape());
    let value = match reducer {
        Some(reducer) => reducer.combine(&state.at(&indices), &updates.at(&output_indices)),
        None => updates.at(&output_indices),
    };
    Ok(Tensor::from_update("scatter", Update { initial: x.clone(), state, loops, checks, indices, value }))
}

fn scatter_slices(
    sizes: &dyn SizeAnalyzer,
    [x, indices, updates]: [&Tensor; 3],
    axis: i64,
    reducer: Option<Reducer>,
) -> Result<Tensor> {
    ensure_integer("the indices", indices)?;
    let ([count], axis) = (shape::unpack_shape("the indices", indices)?, shape::normalize_axis(axis, x.rank())?);
    require_shape(sizes, "the updates", updates, &replace_axis(x.shape(), axis, count))?;
    scatter(x, updates, reducer, |output_indices| {
        let checked_index = build_checked_index(&indices.at([&output_indices[axis]]), x, axis);
        (replace_axis(output_indices, axis, &checked_index.var), vec![checked_index])
    })
}

/// `x` with slice `indices[i]` along `axis` replaced by slice `i` of `updates`.
pub fn scatter_assign(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    axis: i64,
) -> Result<Tensor> {
    scatter_slices(sizes, [x, indices, updates], axis, None)
}

/// `x` with slice `i` of `updates` added to slice `indices[i]` along `axis`.
pub fn scatter_add(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    axis: i64,
) -> Result<Tensor> {
    scatter_slices(sizes, [x, indices, updates], axis, Some(Reducer::Sum))
}

/// Writes `updates` where [`gather_elements`](crate::gather_elements) would read.
pub fn scatter_elements(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    axis: i64,
    reducer: Option<Reducer>,
) -> Result<Tensor> {
    let axis = shape::normalize_axis(axis, x.rank())?;
    require_element_indices(sizes, x, indices, axis)?;
    require_shape(sizes, "the updates", updates, indices.shape())?;
    scatter(x, updates, reducer, |output_indices| {
        let checked_index = build_checked_index(&indices.at(output_indices), x, axis);
        (replace_axis(output_indices, axis, &checked_index.var), vec![checked_index])
    })
}

/// Writes `updates` where [`gather_nd`](crate::gather_nd) would read.
pub fn scatter_nd(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    indices: &Tensor,
    updates: &Tensor,
    reducer: Option<Reducer>,
) -> Result<Tensor> {
    let tuples = IndexTuples::new(indices, x, 0)?;
    require_shape(sizes, "the updates", updates, &tuples.compute_selected_shape())?;
    scatter(x, updates, reducer, |output_indices| tuples.map_indices(output_indices))
}
