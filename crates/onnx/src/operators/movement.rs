//! Operators that reshape, slice and concatenate.

use tilery_graph::{Error, MAX_RANK, MAX_TENSOR_BYTES, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};
use tilery_ops::{self as ops, BlockOrder, PadMode, SizeAnalyzer, Slice, bail, ensure, require, shape};

use super::{Operator, define_multi_output_op, define_op, define_value_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_value_op("Identity", 1, "", |n| Ok(vec![n.get_value(0)?.clone()])),
    define_op("Reshape", 5, "allowzero", import_reshape),
    define_op("Flatten", 1, "axis", import_flatten),
    define_op("Squeeze", 1, "axes", import_squeeze),
    define_op("Unsqueeze", 1, "axes", import_unsqueeze),
    define_op("Transpose", 1, "perm", import_transpose),
    define_op("Concat", 4, "axis", concat_or_append),
    define_multi_output_op("Split", 2, "axis split num_outputs", import_split),
    define_op("Slice", 1, "starts ends axes", import_slice),
    define_op("Pad", 2, "mode pads value", import_pad),
    define_op("CenterCropPad", 18, "axes", import_center_crop_pad),
    define_op("Expand", 8, "", |n| Ok(ops::expand(n, n.get_input(0)?, &n.read_extents(1, "the shape")?)?)),
    define_op("Tile", 6, "", |n| Ok(ops::tile(n, n.get_input(0)?, &n.read_extents(1, "the repeats")?)?)),
    define_op("DepthToSpace", 1, "blocksize mode", |n| {
        Ok(ops::depth_to_space(n, n.get_input(0)?, n.get_positive_attribute("blocksize", None)?, read_block_order(n)?)?)
    }),
    define_op("SpaceToDepth", 1, "blocksize mode", |n| {
        Ok(ops::space_to_depth(n, n.get_input(0)?, n.get_positive_attribute("blocksize", None)?, read_block_order(n)?)?)
    }),
];

fn read_block_order(node: &Node) -> Result<BlockOrder> {
    node.get_enum_attribute("mode", &[("DCR", BlockOrder::BlockThenChannel), ("CRD", BlockOrder::ChannelThenBlock)])
}

fn import_reshape(node: &Node) -> Result<Tensor> {
    let (x, requested, zero_is_zero) = (
        node.get_input(0)?,
        node.read_integer_list(1, "the shape")?,
        node.get_attribute_since(14, "allowzero", false)?,
    );
    ensure!(requested.len() <= MAX_RANK, "the shape has more than {} extents", MAX_RANK);
    let copied = |axis: usize| x.shape().get(axis).filter(|_| !zero_is_zero);
    // An extent that resolves without reading data: to itself, to the input's, or to -1.
    let resolve_extent = |(axis, extent): (usize, &Expr)| {
        let extent = node.as_index(extent)?;
        let is_literal_extent = match copied(axis) {
            Some(same) if node.can_prove(&extent.equals(0)) || node.can_prove(&extent.equals(same)) => {
                return Some(same.clone());
            }
            Some(_) => extent.greater_than(0),
            None => extent.greater_equal(0),
        };
        (extent.as_const().is_some() || node.try_assume_condition(&is_literal_extent)).then_some(extent)
    };
    let Some(mut shape) = requested.iter().enumerate().map(resolve_extent).collect::<Option<Vec<Index>>>() else {
        let or_copied = |(axis, extent): (usize, &Expr)| match copied(axis) {
            Some(same) => Expr::select(extent.equals(0_i64), same.into(), extent.clone()),
            None => extent.clone(),
        };
        let extents: Vec<Expr> = requested.iter().enumerate().map(or_copied).collect();
        let product = extents.iter().fold(Expr::from(Index::ONE), |product, extent| product * extent);
        let inferred = Expr::from(x.count_elements()) / (-product).max(1_i64);
        let or_inferred = |extent: &Expr| Expr::select(extent.equals(-1_i64), inferred.clone(), extent.clone());
        let shape = node.read_counts("the shape", &extents.iter().map(or_inferred).collect::<Vec<_>>())?;
        return Ok(ops::reshape(node, x, &shape)?);
    };
    if let Some(unknown) = shape.iter().position(|extent| extent.is_const(-1)) {
        let (count, known_element_count) = (x.count_elements(), -shape.iter().product::<Index>());
        let exact = count
            .exact_div(&known_element_count)
            .filter(|_| !known_element_count.is_const(0) && node.can_prove(&known_element_count.greater_equal(0)));
        if exact.is_none() {
            let divides = if known_element_count.as_const().is_some_and(|known_element_count| known_element_count <= 0)
            {
                Cond::FALSE
            } else {
                known_element_count.greater_than(0) & (&count % &known_element_count).equals(0)
            };
            require!(node, divides, "cannot reshape {:?} to {shape:?}", x.shape());
        }
        shape[unknown] = exact.unwrap_or_else(|| node.simplify(&(count / known_element_count)));
    }
    Ok(ops::reshape(node, x, &shape)?)
}

fn import_flatten(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let row_axes =
        if node.get_attribute_or("axis", 1)? == x.rank() as i64 { x.rank() } else { node.get_axis_attribute(1, x)? };
    Ok(ops::flatten(x, row_axes)?)
}

fn import_squeeze(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let mut axes = node.read_attribute_or_input_list("axes", 13, 1)?.unwrap_or_default();
    if axes.is_empty() {
        for (axis, extent) in x.shape().iter().enumerate() {
            if node.specialize_cond("which axes have extent 1", &extent.equals(1))? {
                axes.push(axis as i64);
            }
        }
    }
    Ok(ops::squeeze(node, x, &axes)?)
}

fn import_unsqueeze(node: &Node) -> Result<Tensor> {
    let axes = node
        .read_attribute_or_input_list("axes", 13, 1)?
        .ok_or_else(|| Error::new_invalid_model("the axes are missing"))?;
    ensure!(axes.len() <= MAX_RANK, "there are more than {} axes", MAX_RANK);
    Ok(ops::unsqueeze(node.get_input(0)?, &axes)?)
}

fn import_transpose(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    Ok(ops::transpose(x, &node.get_attribute_or("perm", (0..x.rank() as i64).rev().collect::<Vec<_>>())?)?)
}

/// As in ONNX Runtime, the shape of an empty input need not match the others: a first KV cache has batch size 1.
fn concat_or_append(node: &Node) -> Result<Tensor> {
    let (parts, axis) = (node.get_inputs_from(0)?, node.require_attribute("axis")?);
    node.concat(&parts, axis).or_else(|error| {
        shape::ensure_same_type(&parts)?;
        let is_empty =
            |part: &Tensor| node.specialize_cond("whether an input is empty", &part.count_elements().equals(0));
        let nonempty_parts: Vec<Tensor> =
            parts.iter().filter(|part| !is_empty(part).unwrap_or(false)).cloned().collect();
        if nonempty_parts.is_empty() || nonempty_parts.len() == parts.len() {
            return Err(error);
        }
        Ok(ops::concat(node, &nonempty_parts, axis)?)
    })
}

fn import_split(node: &Node) -> Result<Vec<Tensor>> {
    let x = node.get_input(0)?;
    let (axis, parts) = (node.get_axis_attribute(0, x)?, node.output_count);
    ensure!(parts > 0, "there are no outputs");
    let extent = &x.shape()[axis];
    let listed = match node.opset {
        ..13 => node.get_attribute_or("split", Vec::<i64>::new())?.into_iter().map(Index::from).collect(),
        _ if node.get_optional_input(1)?.is_some() => node.read_extents(1, "the lengths")?,
        _ => Vec::new(),
    };
    let lengths = match node.opset {
        _ if !listed.is_empty() => listed,
        ..18 => vec![extent / parts; parts],
        _ => {
            ensure!(
                node.get_attribute_or("num_outputs", parts as i64)? == parts as i64,
                "num_outputs is not the number of outputs, {parts}"
            );
            let length = extent.div_ceil(parts);
            let last = extent - &length * (parts - 1);
            [vec![length; parts - 1], vec![last]].concat()
        }
    };
    ensure!(lengths.len() == parts, "there are {parts} outputs, but the lengths are {lengths:?}");
    Ok(ops::split(node, x, &lengths, axis as i64)?)
}

fn import_slice(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let axes = node.read_attribute_or_input_list("axes", 10, 3)?;
    let steps = if node.opset >= 10 { node.read_static_list(4, "steps")? } else { None };
    let bounds = |name: &str, index: usize| match node.opset {
        ..10 => {
            Ok(node.require_attribute::<Vec<i64>>(name)?.into_iter().map(|bound| Index::from(bound).into()).collect())
        }
        _ => node.read_integer_list(index, name),
    };
    let (starts, ends): (Vec<Expr>, Vec<Expr>) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let count = starts.len();
    let (axes, steps) = (axes.unwrap_or_else(|| (0..count as i64).collect()), steps.unwrap_or_else(|| vec![1; count]));
    ensure!([ends.len(), axes.len(), steps.len()] == [count; 3], "starts, ends, axes and steps differ in length");
    let bounds = node.read_integers(&[starts, ends].concat());
    let mut slices = Vec::new();
    for (index, axis) in shape::normalize_axes(&axes, x.rank())?.into_iter().enumerate() {
        let (mut start, end, step) = (bounds[index].clone(), bounds[count + index].clone(), steps[index]);
        // Going backwards from before the axis, ONNX starts at its first element where Python takes none.
        if step < 0 && !node.can_prove(&start.greater_equal(-1)) {
            let clamped_start = start.as_const().map_or(start.clone(), |start| start.max(-MAX_TENSOR_BYTES).into());
            start = clamped_start.clamp_min(-&x.shape()[axis]);
        }
        slices.push(Slice { axis: axes[index], start, end, step });
    }
    Ok(ops::slice(node, x, &slices, &[])?)
}

fn import_pad(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let axes = if node.opset >= 18 { node.read_static_list(3, "axes")? } else { None };
    let axes = shape::normalize_axes(&axes.unwrap_or_else(|| shape::get_axes_from(0, x)), x.rank())?;
    let (amounts, value) = match node.opset {
        ..11 => {
            let amounts = node.require_attribute::<Vec<i64>>("pads")?.into_iter().map(Index::from).collect();
            (amounts, Some(Expr::number(x.dtype(), node.get_attribute_or("value", 0.0)?)))
        }
        _ => (
            node.read_integers(&node.read_integer_list(1, "pads")?),
            node.read_optional_scalar(2, "the constant value")?,
        ),
    };
    let constant = PadMode::Constant(value.unwrap_or_else(|| Expr::number(x.dtype(), 0.0)));
    let modes =
        [("constant", constant), ("reflect", PadMode::Reflect), ("edge", PadMode::Edge), ("wrap", PadMode::Wrap)];
    let mode = node.get_enum_attribute("mode", &modes[..if node.opset >= 19 { 4 } else { 3 }])?;
    ensure!(amounts.len() == 2 * axes.len(), "pads must have {} entries, but is {amounts:?}", 2 * axes.len());
    let mut margins = vec![[Index::ZERO, Index::ZERO]; x.rank()];
    for (index, &axis) in axes.iter().enumerate() {
        margins[axis] = [amounts[index].clone(), amounts[axes.len() + index].clone()];
    }
    Ok(ops::pad(node, x, &margins, &mode)?)
}

fn import_center_crop_pad(node: &Node) -> Result<Tensor> {
    let (x, extents) = (node.get_input(0)?, node.read_extents(1, "the shape")?);
    let axes = shape::normalize_axes(&node.get_attribute_or("axes", shape::get_axes_from(0, x))?, x.rank())?;
    if axes.len() != extents.len() {
        bail!("the shape {extents:?} must have an extent for each of the axes {axes:?}");
    }
    let mut margins = vec![[Index::ZERO, Index::ZERO]; x.rank()];
    for (axis, extent) in axes.into_iter().zip(extents) {
        let growth = extent - &x.shape()[axis];
        let before = node.simplify(&(growth.clamp_min(0) / 2 - (-&growth).clamp_min(0) / 2));
        margins[axis] = [before.clone(), growth - before];
    }
    Ok(ops::pad(node, x, &margins, &PadMode::Constant(Expr::number(x.dtype(), 0.0)))?)
}
