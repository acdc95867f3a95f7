use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, DType, Expr, Index, Scalar};
use tilery_ops::shape::{
    self, ensure_float, ensure_integer, ensure_same_type, get_axes_from, insert_axis, require_shape, splice_axis,
};
use tilery_ops::{self as ops, math};

use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("NegativeLogLikelihoodLoss", 12, "ignore_index reduction", |n| import_nll_loss(n, n.get_input(0)?)),
    define_multi_output_op("SoftmaxCrossEntropyLoss", 12, "ignore_index reduction", |n| {
        let log_chances = ops::log_softmax(&ops::cast_to_accumulator(n.get_input(0)?), &[1])?;
        Ok(vec![import_nll_loss(n, &log_chances)?, ops::cast(&log_chances, n.get_input(0)?.dtype())])
    }),
];

#[derive(Clone, Copy)]
enum LossReduction {
    Mean,
    Sum,
    None,
}

fn import_nll_loss(node: &Node, log_probabilities: &Tensor) -> Result<Tensor> {
    let ([scores, labels], class_weights) = (node.get_inputs()?, node.get_optional_input(2)?);
    ensure_float(scores)?;
    ensure_same_type([scores].into_iter().chain(class_weights))?;
    ensure_integer("the labels", labels)?;
    let classes = &scores.shape()[shape::normalize_axis(1, scores.rank())?];
    require_shape(node, "the labels", labels, &splice_axis(scores.shape(), 1, &[]))?;
    class_weights
        .map(|weights| require_shape(node, "the weights", weights, std::slice::from_ref(classes)))
        .transpose()?;
    let (ignored, dtype) = (node.get_attribute::<i64>("ignore_index")?, math::get_accumulator_dtype(scores.dtype()));
    let for_each_label = |name: &str, value: &dyn Fn(&[Index], Index) -> Expr| {
        Tensor::compute(name, labels.shape(), |indices| {
            let label = labels.at(indices).cast(DType::I64);
            let is_counted = ignored.map_or(Scalar::from(true).into(), |ignored| label.not_equal(ignored));
            let value = Expr::with_checked_index(label, classes, "a label is out of range", |class| {
                value(indices, class).cast(dtype)
            });
            Expr::if_then_else(is_counted, value, Expr::number(dtype, 0.0))
        })
    };
    let weight =
        |class: &Index| class_weights.map_or(Expr::number(dtype, 1.0), |weights| weights.at([class]).cast(dtype));
    let losses = for_each_label("losses", &|indices, class| {
        -log_probabilities.at(insert_axis(indices, 1, &class)).cast(dtype) * weight(&class)
    });
    let sum = |x: &Tensor| ops::reduce(x, Reducer::Sum, &get_axes_from(0, x), false);
    let total = match node.get_enum_attribute(
        "reduction",
        &[("mean", LossReduction::Mean), ("sum", LossReduction::Sum), ("none", LossReduction::None)],
    )? {
        LossReduction::Mean => ops::binary(
            node,
            BinaryOp::Div,
            &sum(&losses)?,
            &sum(&for_each_label("weights", &|_, class| weight(&class)))?,
        )?,
        LossReduction::Sum => sum(&losses)?,
        LossReduction::None => losses,
    };
    Ok(ops::cast(&total, scores.dtype()))
}
