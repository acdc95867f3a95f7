//! Reductions, scans and softmax.

use tilery_graph::{Error, Result};
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Scalar, UnaryOp};
use tilery_ops::shape::{self, ensure_float, ensure_numeric};
use tilery_ops::{self as ops, Extremum, math};

use super::{Operator, define_op};
use crate::node::Node;

const REDUCE_ATTRIBUTES: &str = "axes keepdims noop_with_empty_axes";
const ARG_REDUCE_ATTRIBUTES: &str = "axis keepdims select_last_index";

pub const OPERATORS: &[Operator] = &[
    define_op("ReduceSum", 1, REDUCE_ATTRIBUTES, |n| {
        import_reduce(n, 13, |x, axes, keep| ops::reduce(x, Reducer::Sum, axes, keep))
    }),
    define_op("ReduceProd", 1, REDUCE_ATTRIBUTES, |n| {
        import_reduce(n, 18, |x, axes, keep| ops::reduce(x, Reducer::Product, axes, keep))
    }),
    define_op("ReduceMin", 1, REDUCE_ATTRIBUTES, |n| {
        import_reduce(n, 18, |x, axes, keep| ops::reduce(x, Reducer::Min, axes, keep))
    }),
    define_op("ReduceMax", 1, REDUCE_ATTRIBUTES, |n| {
        import_reduce(n, 18, |x, axes, keep| ops::reduce(x, Reducer::Max, axes, keep))
    }),
    define_op("ReduceMean", 1, REDUCE_ATTRIBUTES, |n| import_reduce(n, 18, ops::mean)),
    define_op("ReduceL1", 1, REDUCE_ATTRIBUTES, |n| import_elementwise_sum(n, |x| x.abs(), None)),
    define_op("ReduceL2", 1, REDUCE_ATTRIBUTES, |n| import_elementwise_sum(n, |x| &x * &x, Some(UnaryOp::Sqrt))),
    define_op("ReduceSumSquare", 1, REDUCE_ATTRIBUTES, |n| import_elementwise_sum(n, |x| &x * &x, None)),
    define_op("ReduceLogSum", 1, REDUCE_ATTRIBUTES, |n| import_elementwise_sum(n, |x| x, Some(UnaryOp::Log))),
    define_op("ReduceLogSumExp", 1, REDUCE_ATTRIBUTES, |n| {
        import_reduce(n, 18, |x, axes, keep| {
            Ok(ops::cast(&ops::log_sum_exp(&cast_to_float(x), axes, keep)?, x.dtype()))
        })
    }),
    define_op("ArgMin", 1, ARG_REDUCE_ATTRIBUTES, |n| import_arg_reduce(n, Extremum::Min)),
    define_op("ArgMax", 1, ARG_REDUCE_ATTRIBUTES, |n| import_arg_reduce(n, Extremum::Max)),
    define_op("CumSum", 11, "exclusive reverse", |n| import_cumulative(n, Reducer::Sum)),
    define_op("CumProd", 26, "exclusive reverse", |n| import_cumulative(n, Reducer::Product)),
    define_op("LogCumSumExp", 29, "axis", import_log_cumulative_sum_exp),
    define_op("Softmax", 1, "axis", |n| Ok(ops::softmax(n.get_input(0)?, &read_softmax_axes(n)?)?)),
    define_op("LogSoftmax", 1, "axis", |n| Ok(ops::log_softmax(n.get_input(0)?, &read_softmax_axes(n)?)?)),
    define_op("Hardmax", 1, "axis", import_hardmax),
];

/// The axes are an input from opset `input_since` on.
fn import_reduce(
    node: &Node,
    input_since: i64,
    operator: impl FnOnce(&Tensor, &[i64], bool) -> ops::Result<Tensor>,
) -> Result<Tensor> {
    let (x, is_noop_if_empty) =
        (node.get_input(0)?, node.get_attribute_since(input_since, "noop_with_empty_axes", false)?);
    let listed_axes = node.read_attribute_or_input_list("axes", input_since, 1)?.unwrap_or_default();
    let axes = if listed_axes.is_empty() && !is_noop_if_empty { shape::get_axes_from(0, x) } else { listed_axes };
    let total = operator(&ops::cast_to_accumulator(x), &axes, node.get_attribute_or("keepdims", true)?)?;
    Ok(ops::cast(&total, x.dtype()))
}

fn cast_to_float(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { ops::cast(x, DType::F64) }
}

fn import_elementwise_sum(node: &Node, term: fn(Expr) -> Expr, epilogue: Option<UnaryOp>) -> Result<Tensor> {
    import_reduce(node, 18, |x, axes, keep| {
        ensure_numeric(x)?;
        let wide = if epilogue.is_some() { cast_to_float(x) } else { x.clone() };
        let total = ops::reduce(&ops::map("term", &wide, term), Reducer::Sum, axes, keep)?;
        Ok(ops::cast(&epilogue.map_or(Ok(total.clone()), |op| ops::unary(op, &total))?, x.dtype()))
    })
}

fn import_arg_reduce(node: &Node, extremum: Extremum) -> Result<Tensor> {
    let last = node.get_attribute_since(12, "select_last_index", false)?;
    Ok(ops::arg_extreme(
        node,
        node.get_input(0)?,
        extremum,
        node.get_attribute_or("axis", 0)?,
        node.get_attribute_or("keepdims", true)?,
        last,
    )?)
}

fn import_cumulative(node: &Node, reducer: Reducer) -> Result<Tensor> {
    let axis =
        node.read_static_integer(1, "the axis")?.ok_or_else(|| Error::new_invalid_model("the axis is missing"))?;
    Ok(ops::cumulative(
        node.get_input(0)?,
        reducer,
        axis,
        node.get_attribute_or("exclusive", false)?,
        node.get_attribute_or("reverse", false)?,
    )?)
}

fn import_log_cumulative_sum_exp(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    ensure_float(x)?;
    let reducer = Reducer::new_custom(Scalar::min_value(math::get_accumulator_dtype(x.dtype())), |a, b| {
        math::log_add_exp(&a, &b)
    });
    Ok(ops::cumulative(x, reducer, node.get_attribute_or("axis", 0)?, false, false)?)
}

/// Before opset 13 all the axes from the named one on count as one.
fn read_softmax_axes(node: &Node) -> Result<Vec<i64>> {
    let x = node.get_input(0)?;
    Ok(if node.opset < 13 {
        shape::get_axes_from(node.get_axis_attribute(1, x)?, x)
    } else {
        vec![node.get_axis_attribute(-1, x)? as i64]
    })
}

fn import_hardmax(node: &Node) -> Result<Tensor> {
    let (x, axis) = (node.get_input(0)?, read_softmax_axes(node)?[0] as usize);
    let (rows, axis) = if node.opset < 13 { (ops::flatten(x, axis)?, 1) } else { (x.clone(), axis) };
    let best = ops::arg_extreme(node, &rows, Extremum::Max, axis as i64, true, false)?;
    let marked = Tensor::compute("hardmax", rows.shape(), |indices| {
        best.at(shape::replace_axis(indices, axis, 0)).equals(Expr::from(&indices[axis])).cast(x.dtype())
    });
    Ok(ops::reshape(node, &marked, x.shape())?)
}
