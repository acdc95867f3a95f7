//! Activations, and matmuls and convolutions with a fused activation or transposes.

use tilery_graph::Result;
use tilery_ir::BinaryOp;
use tilery_ir::te::Tensor;
use tilery_ops::{self as ops, Gemm, math};

use crate::node::Node;
use crate::operators::activation::lookup_activation;
use crate::operators::{Operator, convolution, define_op, linear};

pub const OPERATORS: &[Operator] = &[
    define_op("Gelu", 1, "", |n| Ok(ops::float_map("gelu", n.get_input(0)?, math::gelu)?)),
    define_op("BiasGelu", 1, "", |n| {
        Ok(ops::float_map("gelu", &add_optional(n, n.get_input(0)?, Some(n.get_input(1)?))?, math::gelu)?)
    }),
    define_op("FastGelu", 1, "", |n| {
        Ok(ops::float_map("gelu", &add_optional(n, n.get_input(0)?, n.get_optional_input(1)?)?, math::gelu_tanh)?)
    }),
    define_op("QuickGelu", 1, "alpha", |n| {
        let alpha = n.get_attribute_or("alpha", f64::from(1.702_f32))?;
        Ok(ops::float_map("swish", n.get_input(0)?, |x| math::swish(x, alpha))?)
    }),
    define_op("FusedMatMul", 1, "alpha transA transB transBatchA transBatchB", import_fused_matmul),
    define_op(
        "FusedGemm",
        1,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        |n| {
            // No supported activation has a third parameter.
            n.get_attribute::<f64>("activation_gamma")?;
            let parameters = [n.get_attribute("activation_alpha")?, n.get_attribute("activation_beta")?];
            apply_activation(n, &linear::import_gemm(n)?, parameters)
        },
    ),
    define_op("FusedConv", 1, "activation activation_params auto_pad dilations group kernel_shape pads strides", |n| {
        let parameters: Vec<f64> = n.get_attribute_or("activation_params", Vec::new())?;
        apply_activation(
            n,
            &add_optional(n, &convolution::import_conv(n)?, n.get_optional_input(3)?)?,
            [0, 1].map(|index| parameters.get(index).copied()),
        )
    }),
];

/// `x` plus an optional addend that broadcasts to it.
pub(super) fn add_optional(node: &Node, x: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    let Some(addend) = addend else { return Ok(x.clone()) };
    Ok(ops::binary(node, BinaryOp::Add, x, &ops::broadcast_to(node, addend, x.shape())?)?)
}

fn apply_activation(node: &Node, x: &Tensor, [alpha, beta]: [Option<f64>; 2]) -> Result<Tensor> {
    let Some(name) = node.get_attribute::<&str>("activation")? else { return Ok(x.clone()) };
    let activation = lookup_activation(name, &mut alpha.into_iter(), &mut beta.into_iter())?;
    Ok(ops::float_map("activation", x, activation)?)
}

fn import_fused_matmul(node: &Node) -> Result<Tensor> {
    let operand = |index: usize, rows_first: &str| -> Result<Tensor> {
        let x = node.get_input(index)?;
        Ok(if node.get_attribute_or(rows_first, false)? { ops::move_axis(x, 0, -2)? } else { x.clone() })
    };
    let (transpose_a, transpose_b) = (node.get_attribute_or("transA", false)?, node.get_attribute_or("transB", false)?);
    let options = Gemm { transpose_a, transpose_b, alpha: node.get_attribute_or("alpha", 1.0)?, beta: 0.0 };
    Ok(ops::gemm(node, &operand(0, "transBatchA")?, &operand(1, "transBatchB")?, None, options)?)
}
