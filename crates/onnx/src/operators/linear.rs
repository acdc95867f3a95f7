//! Matrix multiplication and determinants.

use tilery_base::host::HostOp;
use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, ensure_integer, ensure_numeric, ensure_same_type, require_shape};
use tilery_ops::{self as ops, Gemm, ensure, require};

use super::{Operator, define_op, to_values};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("MatMul", 1, "", import_matmul),
    define_op("Gemm", 1, "alpha beta broadcast transA transB", import_gemm),
    define_op("Einsum", 12, "equation", |n| {
        Ok(ops::einsum(n, n.require_attribute("equation")?, &n.get_inputs_from(0)?)?)
    }),
    define_op("GroupedMatMul", 29, "transB", import_grouped_matmul),
    define_op("Det", 11, "", import_det),
];

fn import_matmul(node: &Node) -> Result<Tensor> {
    let [a, b] = node.get_inputs()?;
    Ok(ops::matmul(node, a, b)?)
}

pub(super) fn import_gemm(node: &Node) -> Result<Tensor> {
    let ([a, b], c) = (node.get_inputs()?, node.get_optional_input(2)?);
    super::elementwise::accept_legacy_broadcast(node)?;
    let is_matrix = a.rank() == 2 || (node.opset >= 29 && a.rank() > 0);
    ensure!(
        is_matrix && b.rank() == 2,
        "the operands must be matrices, but have shapes {:?} and {:?}",
        a.shape(),
        b.shape()
    );
    let (alpha, beta) = (node.get_attribute_or("alpha", 1.0)?, node.get_attribute_or("beta", 1.0)?);
    let options = Gemm {
        transpose_a: node.get_attribute_or("transA", false)?,
        transpose_b: node.get_attribute_or("transB", false)?,
        alpha,
        beta,
    };
    Ok(ops::gemm(node, a, b, c, options)?)
}

fn import_grouped_matmul(node: &Node) -> Result<Tensor> {
    let ([x, stored, group_indices], bias) = (node.get_inputs()?, node.get_optional_input(3)?);
    ensure_numeric(x)?;
    ensure_same_type([x, stored].into_iter().chain(bias))?;
    ensure_integer("the group indices", group_indices)?;
    let weights = ops::cast_to_accumulator(&ops::transpose(
        stored,
        if node.get_attribute_or("transB", false)? { &[0, 2, 1] } else { &[0, 1, 2] },
    )?);
    let ([groups, reduction_extent, columns], [rows, count]) =
        (shape::unpack_shape("the weights", &weights)?, shape::unpack_shape("the group indices", group_indices)?);
    require_shape(node, "the input", x, &[rows.clone(), reduction_extent.clone()])?;
    let in_group = |indices: &[Index], read: &dyn Fn(&Index) -> Expr| {
        Expr::with_checked_index(group_indices.at(&indices[..2]), &groups, "a group index is out of range", |group| {
            read(&group)
        })
    };
    let wide = ops::cast_to_accumulator(x);
    let mut accumulator = Tensor::reduce(
        "grouped_matmul",
        &[rows, count, columns.clone()],
        Reducer::Sum,
        &[reduction_extent],
        |indices, k| {
            wide.at([&indices[0], &k[0]]) * in_group(indices, &|group| weights.at([group, &k[0], &indices[2]]))
        },
    );
    if let Some(bias) = bias {
        require_shape(node, "the bias", bias, &[groups.clone(), columns])?;
        let bias = ops::cast_to_accumulator(bias);
        accumulator = Tensor::compute("add_bias", accumulator.shape(), |indices| {
            accumulator.at(indices) + in_group(indices, &|group| bias.at([group, &indices[2]]))
        });
    }
    Ok(ops::cast(&accumulator, x.dtype()))
}

fn import_det(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    ensure_float(x)?;
    let (batch, matrix) = x.shape().split_at(shape::normalize_axis(-2, x.rank())?);
    require!(node, matrix[0].equals(&matrix[1]), "the matrices of shape {:?} are not square", x.shape());
    let determinants = Tensor::placeholder("determinants", DType::F64, batch);
    node.add_host_op(HostOp::Determinant, to_values([ops::cast(x, DType::F64)]), to_values([determinants.clone()]));
    Ok(ops::cast(&determinants, x.dtype()))
}
