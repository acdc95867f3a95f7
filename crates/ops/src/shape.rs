//! Helpers for axes, shapes and indices, and the checks that operators share.

use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Index};

use crate::{Result, SizeAnalyzer, ensure, require};

/// Normalizes `axis`, which may count from the end, to `0..rank`.
pub fn normalize_axis(axis: i64, rank: usize) -> Result<usize> {
    let signed_rank = rank as i64;
    ensure!((-signed_rank..signed_rank).contains(&axis), "axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(signed_rank) as usize)
}

/// Normalizes `listed`, whose axes must be distinct.
pub fn normalize_axes(listed: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut normalized_axes = Vec::new();
    for &listed_axis in listed {
        let normalized = normalize_axis(listed_axis, rank)?;
        ensure!(!normalized_axes.contains(&normalized), "axis {normalized} appears twice in {listed:?}");
        normalized_axes.push(normalized);
    }
    Ok(normalized_axes)
}

/// The axes from `first` to the last of `x`.
pub fn get_axes_from(first: usize, x: &Tensor) -> Vec<i64> {
    (first as i64..x.rank() as i64).collect()
}

/// A shape or index list with the entry at `axis` replaced.
pub fn replace_axis(entries: &[Index], axis: usize, entry: impl Into<Index>) -> Vec<Index> {
    splice_axis(entries, axis, &[entry.into()])
}

/// A shape or index list with the entry at `axis` replaced by any number of others.
pub fn splice_axis(entries: &[Index], axis: usize, replacement: &[Index]) -> Vec<Index> {
    [&entries[..axis], replacement, &entries[axis + 1..]].concat()
}

/// A shape or index list with a new entry at `axis`.
pub fn insert_axis(entries: &[Index], axis: usize, entry: impl Into<Index>) -> Vec<Index> {
    [&entries[..axis], &[entry.into()], &entries[axis..]].concat()
}

/// The entries of a shape or index list on these axes.
pub(crate) fn select_axes(entries: &[Index], axes: &[usize]) -> Vec<Index> {
    axes.iter().map(|&axis| entries[axis].clone()).collect()
}

/// The shape of `x`, which must have `N` axes. `role` names it in the error.
pub fn unpack_shape<const N: usize>(role: &str, x: &Tensor) -> Result<[Index; N]> {
    ensure!(x.rank() == N, "{role} must have rank {N}, but has shape {:?}", x.shape());
    Ok(std::array::from_fn(|axis| x.shape()[axis].clone()))
}

pub fn require_shape(sizes: &dyn SizeAnalyzer, role: &str, x: &Tensor, shape: &[Index]) -> Result<()> {
    let extents_agree = Cond::all(x.shape().iter().zip(shape).map(|(actual, expected)| actual.equals(expected)));
    let agrees = Cond::Const(x.rank() == shape.len()) & extents_agree;
    require!(sizes, agrees, "{role} must have shape {shape:?}, but has {:?}", x.shape());
    Ok(())
}

pub fn ensure_float(x: &Tensor) -> Result<()> {
    ensure!(x.dtype().is_float(), "expected floating-point elements, but got {}", x.dtype());
    Ok(())
}

pub fn ensure_numeric(x: &Tensor) -> Result<()> {
    ensure!(x.dtype().is_float() || x.dtype().is_integer(), "expected numbers, but got {}", x.dtype());
    Ok(())
}

pub fn ensure_integer(role: &str, x: &Tensor) -> Result<()> {
    ensure!(x.dtype().is_integer(), "{role} must be integers, but are {}", x.dtype());
    Ok(())
}

pub fn ensure_same_type<'a>(operands: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let mut dtypes = operands.into_iter().map(|x| x.dtype());
    let Some(first) = dtypes.next() else { return Ok(()) };
    for other in dtypes {
        ensure!(other == first, "the operands must have one type, but are {first} and {other}");
    }
    Ok(())
}
