//! Convolution and pooling.

use tilery_graph::{Error, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};
use tilery_ops::shape::require_shape;
use tilery_ops::{self as ops, Padding, Pooling, SizeAnalyzer, StencilAxis, StencilOptions, TransposedExtents, ensure};

use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;

pub(super) const CONV_ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    define_op("Conv", 1, CONV_ATTRIBUTES, import_conv),
    define_op(
        "ConvTranspose",
        1,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        import_conv_transpose,
    ),
    define_multi_output_op(
        "MaxPool",
        1,
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        import_max_pool,
    ),
    define_op("AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", |n| {
        import_average_pool(n, n.get_input(0)?)
    }),
    define_op("LpPool", 2, "auto_pad ceil_mode dilations kernel_shape p pads strides", |n| {
        import_pool(n, n.get_input(0)?, read_norm_pooling(n)?)
    }),
    define_op("GlobalMaxPool", 1, "", |n| Ok(ops::global_pool(n.get_input(0)?, Pooling::Max)?)),
    define_op("GlobalAveragePool", 1, "", |n| {
        Ok(ops::global_pool(n.get_input(0)?, Pooling::Average { exclusive: true })?)
    }),
    define_op("GlobalLpPool", 2, "p", |n| Ok(ops::global_pool(n.get_input(0)?, read_norm_pooling(n)?)?)),
    define_op("MaxUnpool", 9, "kernel_shape pads strides", import_max_unpool),
];

pub(super) fn read_stencil_options(node: &Node) -> Result<StencilOptions> {
    let pads: Vec<i64> = node.get_attribute_or("pads", Vec::new())?;
    ensure!(pads.len().is_multiple_of(2), "pads must have two entries for each axis, but is {pads:?}");
    let (before, after) = pads.split_at(pads.len() / 2);
    let margins = Padding::Explicit(before.iter().zip(after).map(|(&before, &after)| [before, after]).collect());
    let modes = [
        ("NOTSET", None),
        ("VALID", Some(Padding::default())),
        ("SAME_UPPER", Some(Padding::SameUpper)),
        ("SAME_LOWER", Some(Padding::SameLower)),
    ];
    let automatic = node.get_enum_attribute("auto_pad", &modes)?;
    // The specification forbids giving both, but converters do, and ONNX Runtime lets auto_pad override pads.
    let (strides, dilations) =
        (node.get_attribute_or("strides", Vec::new())?, node.get_attribute_or("dilations", Vec::new())?);
    Ok(StencilOptions {
        strides,
        dilations,
        padding: automatic.unwrap_or(margins),
        ceil_mode: node.get_attribute_since(10, "ceil_mode", false)?,
    })
}

fn to_indices(numbers: Vec<i64>) -> Vec<Index> {
    numbers.into_iter().map(Index::from).collect()
}

/// The stencil options and the group count of a convolution with these weights.
pub(super) fn read_conv_options(node: &Node, weights: &Tensor) -> Result<(StencilOptions, i64)> {
    let kernel = to_indices(node.get_attribute_or("kernel_shape", Vec::new())?);
    if !kernel.is_empty() {
        require_shape(node, "the weights", weights, &[&weights.shape()[..weights.rank().min(2)], &kernel].concat())?;
    }
    Ok((read_stencil_options(node)?, node.get_positive_attribute("group", Some(1))?))
}

pub(super) fn import_conv(node: &Node) -> Result<Tensor> {
    let ([x, weights], bias) = (node.get_inputs()?, node.get_optional_input(2)?);
    let (stencil, groups) = read_conv_options(node, weights)?;
    Ok(ops::conv(node, x, weights, bias, &stencil, groups)?)
}

fn import_conv_transpose(node: &Node) -> Result<Tensor> {
    let [x, weights] = node.get_inputs()?;
    let (stencil, groups) = read_conv_options(node, weights)?;
    let mut exact = to_indices(node.get_attribute_or("output_shape", Vec::new())?);
    // Some exporters list batch and channels too.
    if exact.len() == x.rank() && x.rank() > 2 {
        exact.drain(..2);
    }
    let extents =
        TransposedExtents { output_padding: node.get_attribute_or("output_padding", Vec::new())?, output_shape: exact };
    Ok(ops::conv_transpose(node, x, weights, node.get_optional_input(2)?, &stencil, groups, &extents)?)
}

fn read_kernel_shape(node: &Node) -> Result<Vec<Index>> {
    node.require_attribute("kernel_shape").map(to_indices)
}

fn read_norm_pooling(node: &Node) -> Result<Pooling> {
    Ok(Pooling::Norm(node.get_positive_attribute("p", Some(2))? as f64))
}

fn import_pool(node: &Node, x: &Tensor, pooling: Pooling) -> Result<Tensor> {
    Ok(ops::pool_windows(node, x, pooling, &compute_pool_windows(node, x)?)?)
}

fn compute_pool_windows(node: &Node, x: &Tensor) -> Result<Vec<StencilAxis>> {
    Ok(read_stencil_options(node)?.resolve_truncating_axes(
        node,
        ops::get_spatial_extents(x)?,
        &read_kernel_shape(node)?,
    )?)
}

pub(super) fn import_average_pool(node: &Node, x: &Tensor) -> Result<Tensor> {
    let (exclusive, stencil) = (!node.get_attribute_or("count_include_pad", false)?, read_stencil_options(node)?);
    let pooled = import_pool(node, x, Pooling::Average { exclusive })?;
    // PyTorch and ONNX Runtime never count taps beyond the padding. ONNX's own test of dilated kernels does.
    if !exclusive && stencil.ceil_mode && stencil.dilations.iter().any(|dilation| *dilation > 1) {
        let floor_mode_result = ops::pool(
            node,
            x,
            Pooling::Max,
            &read_kernel_shape(node)?,
            &StencilOptions { ceil_mode: false, ..stencil },
        )?;
        if !node.try_assume_condition(&Cond::all(
            pooled
                .shape()
                .iter()
                .zip(floor_mode_result.shape())
                .map(|(count, floor_mode_result)| count.equals(floor_mode_result)),
        )) {
            return Err(Error::new_unsupported(
                "engines disagree on what count_include_pad counts where ceil_mode lets a dilated window overhang; \
             give the overhang as pads, or clear count_include_pad",
            ));
        }
    }
    Ok(pooled)
}

fn import_max_pool(node: &Node) -> Result<Vec<Tensor>> {
    let (pooled, column_major) =
        (import_pool(node, node.get_input(0)?, Pooling::Max)?, node.get_attribute_since(8, "storage_order", false)?);
    if !node.has_output(1) {
        return Ok(vec![pooled]);
    }
    let indices = ops::max_pool_indices(
        node,
        node.get_input(0)?,
        &pooled,
        &compute_pool_windows(node, node.get_input(0)?)?,
        column_major,
    )?;
    Ok(vec![pooled, indices])
}

fn import_max_unpool(node: &Node) -> Result<Tensor> {
    let [x, offsets] = node.get_inputs()?;
    require_shape(node, "the indices", offsets, x.shape())?;
    let axes = read_stencil_options(node)?.resolve_transposed_axes(
        node,
        &x.shape()[x.rank().min(2)..],
        &read_kernel_shape(node)?,
        &TransposedExtents::default(),
    )?;
    let default_shape: Vec<Index> =
        x.shape().iter().take(2).cloned().chain(axes.into_iter().map(|axis| axis.output_extent)).collect();
    let shape =
        if node.get_optional_input(2)?.is_some() { node.read_extents(2, "the output shape")? } else { default_shape };
    ensure!(shape.len() == x.rank(), "the output shape {shape:?} must have the rank of the input");
    let flat = |x: &Tensor| ops::reshape(node, x, &[x.count_elements()]);
    let zeros = ops::full(&[shape.iter().product()], Expr::number(x.dtype(), 0.0));
    Ok(ops::reshape(node, &ops::scatter_assign(node, &zeros, &flat(offsets)?, &flat(x)?, 0)?, &shape)?)
}
