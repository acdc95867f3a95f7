//! Quantized models in their QDQ, QLinear and dynamic forms. A graph pass makes QDQ contractions integer ones.

use tilery_graph::Result;
use tilery_ir::te::Tensor;
use tilery_ir::{DType, Scalar};
use tilery_ops::shape::{ensure_float, ensure_same_type};
use tilery_ops::{self as ops, Quantization, ensure};

use super::convolution::{CONV_ATTRIBUTES, read_conv_options};
use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("QuantizeLinear", 10, "axis block_size output_dtype precision saturate", import_quantize_linear),
    define_op("DequantizeLinear", 10, "axis block_size output_dtype", import_dequantize_linear).accept_int4(),
    define_multi_output_op("DynamicQuantizeLinear", 11, "", import_dynamic_quantize_linear),
    define_op("MatMulInteger", 10, "", |n| build_integer_matmul(n, [0, 2], [1, 3])),
    define_op("ConvInteger", 10, CONV_ATTRIBUTES, |n| build_integer_conv(n, [0, 2], [1, 3], None)),
    define_op("QLinearMatMul", 10, "", import_qlinear_matmul),
    define_op("QLinearConv", 10, CONV_ATTRIBUTES, import_qlinear_conv),
];

/// The quantization that the second and third inputs describe. A missing zero point is a zero of `dtype`.
fn read_quantization(node: &Node, dtype: DType) -> Result<Quantization> {
    let (axis, block) = (node.get_attribute_since(13, "axis", 1)?, node.get_attribute_since(21, "block_size", 0)?);
    let zero = ops::full(&[], Scalar::from_int(dtype, 0));
    let x = node.get_input(0)?;
    Ok(Quantization {
        scale: Quantization::broadcast_parameter(node, "scale", node.get_input(1)?, x, axis, block)?,
        zero_point: Quantization::broadcast_parameter(
            node,
            "zero point",
            node.get_optional_input(2)?.unwrap_or(&zero),
            x,
            axis,
            block,
        )?,
    })
}

pub(super) fn import_quantize_linear(node: &Node) -> Result<Tensor> {
    // This applies only to 8-bit floats, which are refused by name.
    node.get_attribute_since(19, "saturate", true)?;
    let dtype = node.get_dtype_attribute("output_dtype")?;
    let quantization = read_quantization(node, dtype.unwrap_or(DType::U8))?;
    ensure!(
        dtype.is_none_or(|dtype| dtype == quantization.zero_point.dtype()),
        "output_dtype is not the zero point's type"
    );
    let scale_type = Some(quantization.scale.dtype()).filter(|dtype| dtype.is_float());
    let precision = node.get_dtype_attribute("precision")?.or(scale_type).unwrap_or(DType::F32);
    Ok(quantization.quantize(node, &ops::cast(node.get_input(0)?, precision))?)
}

pub(super) fn import_dequantize_linear(node: &Node) -> Result<Tensor> {
    let (x, scale) = (node.get_input(0)?, node.get_input(1)?);
    let mut quantization = read_quantization(node, x.dtype())?;
    quantization.scale =
        ops::cast(&quantization.scale, node.get_dtype_attribute("output_dtype")?.unwrap_or(scale.dtype()));
    Ok(quantization.dequantize(node, x)?)
}

fn import_dynamic_quantize_linear(node: &Node) -> Result<Vec<Tensor>> {
    let quantization = ops::compute_dynamic_quantization(node.get_input(0)?)?;
    Ok(vec![quantization.quantize(node, node.get_input(0)?)?, quantization.scale, quantization.zero_point])
}

/// A scale or zero point of a matmul operand, reshaped to broadcast to `x`. A vector applies along `axis`.
pub(super) fn broadcast_matrix_parameter(node: &Node, parameter: &Tensor, x: &Tensor, axis: i64) -> Result<Tensor> {
    Ok(match parameter.rank() {
        0 | 1 => Quantization::broadcast_parameter(node, "a scale or zero point", parameter, x, axis, 0)?,
        _ => ops::broadcast_to(node, parameter, x.shape())?,
    })
}

/// A matrix minus its zero point, both given by input index. A vector of zero points applies along `axis`.
pub(super) fn read_centered_matrix(node: &Node, [values, zero_point]: [usize; 2], axis: i64) -> Result<Tensor> {
    let x = node.get_input(values)?;
    let zero_point = node
        .get_optional_input(zero_point)?
        .map(|zero_point| broadcast_matrix_parameter(node, zero_point, x, axis))
        .transpose()?;
    Ok(Quantization::subtract_zero_point(node, x, zero_point.as_ref())?)
}

pub(super) fn build_integer_matmul(node: &Node, a: [usize; 2], b: [usize; 2]) -> Result<Tensor> {
    Ok(ops::matmul(node, &read_centered_matrix(node, a, -2)?, &read_centered_matrix(node, b, -1)?)?)
}

fn build_integer_conv(node: &Node, data: [usize; 2], weights: [usize; 2], bias: Option<&Tensor>) -> Result<Tensor> {
    let centered_values = |[values, zero_point]: [usize; 2], axis: i64| -> Result<Tensor> {
        let x = node.get_input(values)?;
        let broadcast = |zero_point| Quantization::broadcast_parameter(node, "zero point", zero_point, x, axis, 0);
        Ok(Quantization::subtract_zero_point(
            node,
            x,
            node.get_optional_input(zero_point)?.map(broadcast).transpose()?.as_ref(),
        )?)
    };
    let weights = centered_values(weights, 0)?;
    let (stencil, groups) = read_conv_options(node, &weights)?;
    Ok(ops::conv(node, &centered_values(data, 1)?, &weights, bias, &stencil, groups)?)
}

/// Requantizes an integer `accumulator`, whose operands have these scales, with inputs 6 and 7 as scale and zero point.
fn requantize_accumulator(node: &Node, accumulator: &Tensor, a_scale: &Tensor, b_scale: &Tensor) -> Result<Tensor> {
    let (scale, zero_point) =
        (node.read_scalar(6, "the output's scale")?, node.read_scalar(7, "the output's zero point")?);
    ensure_float(a_scale)?;
    ensure_same_type([a_scale, b_scale, node.get_input(6)?])?;
    let factor = ops::zip(node, "factor", [a_scale, b_scale], |[a, b]| {
        a.cast(DType::F32) * b.cast(DType::F32) / scale.cast(DType::F32)
    })?;
    let scaled = ops::zip(node, "rescale", [accumulator, &factor], |[sum, factor]| sum.cast(DType::F32) * factor)?;
    let unit_scale =
        Quantization { scale: ops::full(&[], Scalar::from_int(DType::F32, 1)), zero_point: ops::full(&[], zero_point) };
    Ok(unit_scale.quantize(node, &scaled)?)
}

fn import_qlinear_matmul(node: &Node) -> Result<Tensor> {
    let accumulator = build_integer_matmul(node, [0, 2], [3, 5])?;
    requantize_accumulator(
        node,
        &accumulator,
        &broadcast_matrix_parameter(node, node.get_input(1)?, &accumulator, -2)?,
        &broadcast_matrix_parameter(node, node.get_input(4)?, &accumulator, -1)?,
    )
}

fn import_qlinear_conv(node: &Node) -> Result<Tensor> {
    let accumulator = build_integer_conv(node, [0, 2], [3, 5], node.get_optional_input(8)?)?;
    let data_scale = ops::full(&[], node.read_scalar(1, "the input's scale")?);
    requantize_accumulator(
        node,
        &accumulator,
        &data_scale,
        &Quantization::broadcast_parameter(node, "the weights' scale", node.get_input(4)?, &accumulator, 1, 0)?,
    )
}
