//! Operators that only move elements.

use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};

use crate::shape::{self, ensure_same_type, insert_axis, replace_axis, select_axes};
use crate::{Result, SizeAnalyzer, StrictAnalyzer, bail, ensure, full, require};

/// The same elements in row-major order under another shape.
pub fn reshape(sizes: &dyn SizeAnalyzer, x: &Tensor, shape: &[Index]) -> Result<Tensor> {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    let extents_are_valid = Cond::all(shape.iter().map(|extent| extent.greater_equal(0)));
    require!(sizes, extents_are_valid, "the shape {shape:?} has a negative extent");
    let count: Index = shape.iter().product();
    require!(sizes, x.count_elements().equals(&count), "cannot reshape {:?} to {shape:?}", x.shape());
    if count.is_const(0) || x.count_elements().is_const(0) {
        return Ok(full(shape, Expr::number(x.dtype(), 0.0)));
    }
    Ok(Tensor::compute("reshape", shape, |indices| x.at(map_reshaped_indices(indices, shape, x.shape()))))
}

/// Maps `indices` in shape `from` to shape `to`. Groups of axes with equal element counts are matched first, so that
/// each index depends on as few others as possible.
fn map_reshaped_indices(indices: &[Index], from: &[Index], to: &[Index]) -> Vec<Index> {
    let not_unit = |shape: &[Index]| (0..shape.len()).filter(|&axis| !shape[axis].is_const(1)).collect::<Vec<_>>();

    let count = |shape: &[Index], axes: &[usize]| axes.iter().map(|&axis| &shape[axis]).product::<Index>();
    let (mut from_axes, mut to_axes) = (not_unit(from), not_unit(to));
    let mut mapped_indices = vec![Index::ZERO; to.len()];
    while !to_axes.is_empty() {
        let mut cuts = (0..from_axes.len()).rev().flat_map(|i| (0..to_axes.len()).rev().map(move |j| (i, j)));
        let cut = cuts.find(|&(i, j)| count(from, &from_axes[i..]) == count(to, &to_axes[j..]));
        let (from_cut, to_cut) = cut.unwrap_or((0, 0));
        let (from_group, to_group) = (from_axes.split_off(from_cut), to_axes.split_off(to_cut));
        let offset = Index::flatten(&select_axes(indices, &from_group), &select_axes(from, &from_group));
        for (&axis, index) in to_group.iter().zip(offset.unflatten(&select_axes(to, &to_group))) {
            mapped_indices[axis] = index;
        }
    }
    mapped_indices
}

/// A matrix whose rows are the first `row_axes` axes of `x`.
pub fn flatten(x: &Tensor, row_axes: usize) -> Result<Tensor> {
    ensure!(row_axes <= x.rank(), "cannot take {row_axes} axes of shape {:?}", x.shape());
    let (rows, columns) = x.shape().split_at(row_axes);
    reshape(&StrictAnalyzer, x, &[rows.iter().product(), columns.iter().product()])
}

/// `x` without `axes`, whose extents must be one.
pub fn squeeze(sizes: &dyn SizeAnalyzer, x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let mut axes = shape::normalize_axes(axes, x.rank())?;
    axes.sort_unstable();
    let mut shape = x.shape().to_vec();
    for &axis in axes.iter().rev() {
        let extent = shape.remove(axis);
        require!(sizes, extent.equals(1), "cannot drop axis {axis} of shape {:?}: its extent is not 1", x.shape());
    }
    Ok(Tensor::compute("squeeze", &shape, |indices| {
        x.at(axes.iter().fold(indices.to_vec(), |indices, &axis| insert_axis(&indices, axis, 0)))
    }))
}

/// `x` with new axes of extent one, at these axis indices of the result.
pub fn unsqueeze(x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let mut axes = shape::normalize_axes(axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    let shape = axes.iter().fold(x.shape().to_vec(), |shape, &axis| insert_axis(&shape, axis, 1));
    Ok(Tensor::compute("unsqueeze", &shape, |indices| {
        x.at((0..indices.len()).filter(|axis| !axes.contains(axis)).map(|axis| &indices[axis]))
    }))
}

/// Axis `i` of the result is axis `order[i]` of `x`.
pub fn transpose(x: &Tensor, order: &[i64]) -> Result<Tensor> {
    ensure!(order.len() == x.rank(), "{order:?} does not list each axis of shape {:?}", x.shape());
    let order = shape::normalize_axes(order, x.rank())?;
    if order.is_sorted() {
        return Ok(x.clone());
    }
    let shape: Vec<Index> = order.iter().map(|&axis| x.shape()[axis].clone()).collect();
    Ok(Tensor::compute("transpose", &shape, |indices| {
        let mut source = indices.to_vec();
        order.iter().zip(indices).for_each(|(&axis, index)| source[axis] = index.clone());
        x.at(source)
    }))
}

/// `x` with axis `from` moved to index `to`, and the others in their order.
pub fn move_axis(x: &Tensor, from: i64, to: i64) -> Result<Tensor> {
    let mut order = shape::get_axes_from(0, x);
    let axis = order.remove(shape::normalize_axis(from, x.rank())?);
    order.insert(shape::normalize_axis(to, x.rank())?, axis);
    transpose(x, &order)
}

pub fn reverse(x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let axes = shape::normalize_axes(axes, x.rank())?;
    Ok(Tensor::compute("reverse", x.shape(), |indices| {
        x.at(axes.iter().fold(indices.to_vec(), |indices, &axis| {
            replace_axis(&indices, axis, &x.shape()[axis] - 1 - &indices[axis])
        }))
    }))
}

pub fn concat(sizes: &dyn SizeAnalyzer, parts: &[Tensor], axis: i64) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!("there is nothing to concatenate") };
    ensure_same_type(parts)?;
    let axis = shape::normalize_axis(axis, first.rank())?;
    let (mut offset_parts, mut total) = (Vec::new(), Index::ZERO);
    for part in parts {
        let extent = part.shape().get(axis).unwrap_or(&Index::ONE).clone();
        shape::require_shape(sizes, "each part", part, &replace_axis(first.shape(), axis, &extent))?;
        if !extent.is_const(0) {
            offset_parts.push((total.clone(), part));
        }
        total = total + extent;
    }
    Ok(match offset_parts[..] {
        [] => first.clone(),
        [(_, only)] => only.clone(),
        _ => Tensor::compute("concat", &replace_axis(first.shape(), axis, total), |indices| {
            load_from_parts(&offset_parts, axis, indices)
        }),
    })
}

/// Loads from the part that contains `indices`, selected by bisection. Each part is paired with its offset on `axis`.
fn load_from_parts(offset_parts: &[(Index, &Tensor)], axis: usize, indices: &[Index]) -> Expr {
    if let [(start, part)] = offset_parts {
        return part.at(replace_axis(indices, axis, &indices[axis] - start));
    }
    let (low, high) = offset_parts.split_at(offset_parts.len() / 2);
    Expr::if_then_else(
        indices[axis].less_than(&high[0].0),
        load_from_parts(low, axis, indices),
        load_from_parts(high, axis, indices),
    )
}

/// Joins tensors of one shape along a new axis.
pub fn stack(sizes: &dyn SizeAnalyzer, parts: &[Tensor], axis: i64) -> Result<Tensor> {
    concat(sizes, &parts.iter().map(|part| unsqueeze(part, &[axis])).collect::<Result<Vec<_>>>()?, axis)
}

/// Splits `x` along `axis` into parts of these lengths.
pub fn split(sizes: &dyn SizeAnalyzer, x: &Tensor, lengths: &[Index], axis: i64) -> Result<Vec<Tensor>> {
    let axis = shape::normalize_axis(axis, x.rank())?;
    let extent = &x.shape()[axis];
    let fits =
        Cond::all(lengths.iter().map(|length| length.greater_equal(0))) & extent.equals(lengths.iter().sum::<Index>());
    require!(sizes, fits, "cannot split an extent of {extent} into {lengths:?}");
    let mut start = Index::ZERO;
    let part = |length: &Index| {
        let part = Tensor::compute("split", &replace_axis(x.shape(), axis, length), |indices| {
            x.at(replace_axis(indices, axis, &indices[axis] + &start))
        });
        start = &start + length;
        part
    };
    Ok(lengths.iter().map(part).collect())
}

/// `x` repeated along each axis.
pub fn tile(sizes: &dyn SizeAnalyzer, x: &Tensor, repeats: &[Index]) -> Result<Tensor> {
    let is_valid =
        Cond::Const(repeats.len() == x.rank()) & Cond::all(repeats.iter().map(|count| count.greater_equal(0)));
    require!(sizes, is_valid, "cannot repeat shape {:?} by {repeats:?}", x.shape());
    let shape: Vec<Index> = x.shape().iter().zip(repeats).map(|(extent, count)| extent * count).collect();
    let source = |axis: usize, index: &Index| match &x.shape()[axis] {
        extent if repeats[axis].is_const(1) || extent.is_const(0) => index.clone(),
        extent => index % extent,
    };
    Ok(Tensor::compute("tile", &shape, |indices| {
        x.at(indices.iter().enumerate().map(|(axis, index)| source(axis, index)))
    }))
}

/// The order of block and channel indices in the depth axis, outermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockOrder {
    BlockThenChannel,
    ChannelThenBlock,
}

/// Spreads the channels of an NCHW tensor over square blocks of pixels.
pub fn depth_to_space(sizes: &dyn SizeAnalyzer, x: &Tensor, block: i64, order: BlockOrder) -> Result<Tensor> {
    let [batch, depth, height, width] = shape::unpack_shape("the input", x)?;
    ensure!(block > 0, "the block size must be positive, but is {block}");
    let area = Index::from(block) * block;
    require!(sizes, (&depth % &area).equals(0), "{depth} channels do not fill blocks of {block} by {block}");
    let channels = depth / &area;
    Ok(Tensor::compute("depth_to_space", &[batch, channels.clone(), height * block, width * block], |indices| {
        let in_block = &indices[2] % block * block + &indices[3] % block;
        let channel = match order {
            BlockOrder::BlockThenChannel => in_block * &channels + &indices[1],
            BlockOrder::ChannelThenBlock => &indices[1] * &area + in_block,
        };
        x.at([indices[0].clone(), channel, &indices[2] / block, &indices[3] / block])
    }))
}

/// The inverse of [`depth_to_space`].
pub fn space_to_depth(sizes: &dyn SizeAnalyzer, x: &Tensor, block: i64, order: BlockOrder) -> Result<Tensor> {
    let [batch, channels, height, width] = shape::unpack_shape("the input", x)?;
    ensure!(block > 0, "the block size must be positive, but is {block}");
    let divides = (&height % block).equals(0) & (&width % block).equals(0);
    require!(sizes, divides, "blocks of {block} by {block} do not tile {height} by {width}");
    let area = Index::from(block) * block;
    Ok(Tensor::compute("space_to_depth", &[batch, &channels * &area, height / block, width / block], |indices| {
        let (in_block, channel) = match order {
            BlockOrder::BlockThenChannel if !channels.is_const(0) => (&indices[1] / &channels, &indices[1] % &channels),
            _ => (&indices[1] % &area, &indices[1] / &area),
        };
        x.at([
            indices[0].clone(),
            channel,
            &indices[2] * block + &in_block / block,
            &indices[3] * block + &in_block % block,
        ])
    }))
}
