//! Attention and its position embedding. Heads are `[batch, heads, sequence, size]`.

use tilery_graph::Result;
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, Cond, DType, Expr, Index, Scalar};
use tilery_ops::shape::{self, ensure_float, ensure_integer, ensure_same_type, replace_axis, require_shape};
use tilery_ops::{self as ops, PadMode, SizeAnalyzer, ensure, require};

use super::control::require_tensors;
use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;
use crate::proto::GraphProto;

pub const OPERATORS: &[Operator] = &[
    define_multi_output_op(
        "Attention",
        23,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap softmax_precision",
        import_attention,
    ),
    define_op("RotaryEmbedding", 23, "interleaved num_heads rotary_embedding_dim", import_rotary_embedding),
];

pub const PREVIEW_OPERATORS: &[Operator] =
    &[define_op("FlexAttention", 1, "prob_mod scale score_mod softmax_precision", import_flex_attention)];

/// `[batch, sequence, count * size]` as heads.
pub(super) fn split_heads(node: &Node, x: &Tensor, count: i64) -> Result<Tensor> {
    let [batch, length, width] = shape::unpack_shape("a tensor of packed heads", x)?;
    require!(node, (&width % count).equals(0), "a width of {width} is not {count} heads");
    Ok(ops::transpose(&ops::reshape(node, x, &[batch, length, count.into(), width / count])?, &[0, 2, 1, 3])?)
}

pub(super) fn merge_heads(node: &Node, x: &Tensor) -> Result<Tensor> {
    let [batch, heads, length, size] = shape::unpack_shape("a tensor of heads", x)?;
    Ok(ops::reshape(node, &ops::transpose(x, &[0, 2, 1, 3])?, &[batch, length, heads * size])?)
}

/// `x` with each head, on axis 1, repeated in place until there are `count`.
pub(super) fn repeat_heads(node: &Node, x: &Tensor, count: &Index) -> Result<Tensor> {
    let heads = &x.shape()[1];
    if heads == count {
        return Ok(x.clone());
    }
    let head_count = node.specialize_index("the number of heads", heads)?;
    require!(node, heads.greater_than(0) & (count % head_count.max(1)).equals(0), "{count} heads cannot share {heads}");
    Ok(Tensor::compute("repeat_heads", &replace_axis(x.shape(), 1, count), |indices| {
        x.at(replace_axis(indices, 1, &indices[1] / (count / head_count).clamp_min(1)))
    }))
}

/// The scaled dot product of each query with each key, in at least float32. The default scale is `1 / sqrt(head size)`.
pub(super) fn compute_scores(node: &Node, queries: &Tensor, keys: &Tensor, scale: Option<f64>) -> Result<Tensor> {
    ensure_float(queries)?;
    ensure_same_type([queries, keys])?;
    let ([batch, heads, _, size], [_, key_heads, length, _]) =
        (shape::unpack_shape("the queries", queries)?, shape::unpack_shape("the keys", keys)?);
    require_shape(node, "the keys", keys, &[batch, key_heads, length, size.clone()])?;
    let keys = ops::transpose(&repeat_heads(node, &ops::cast_to_accumulator(keys), &heads)?, &[0, 1, 3, 2])?;
    Ok(ops::map("scores", &ops::matmul(node, &ops::cast_to_accumulator(queries), &keys)?, |dot_product| match scale {
        Some(scale) => dot_product * scale,
        None => &dot_product * (1.0 / Expr::from(size).cast(dot_product.dtype()).sqrt()),
    }))
}

/// The values, averaged with these weights, as `dtype`.
pub(super) fn compute_weighted_values(node: &Node, weights: &Tensor, values: &Tensor, dtype: DType) -> Result<Tensor> {
    let [batch, heads, _, length] = shape::unpack_shape("the weights", weights)?;
    let [_, value_heads, _, size] = shape::unpack_shape("the values", values)?;
    require_shape(node, "the values", values, &[batch, value_heads, length, size])?;
    let values = repeat_heads(node, &ops::cast_to_accumulator(values), &heads)?;
    Ok(ops::cast(&ops::matmul(node, &ops::cast(weights, values.dtype()), &values)?, dtype))
}

pub(super) fn apply_soft_cap(scores: &Tensor, cap: f64) -> Tensor {
    if cap > 0.0 { ops::map("soft_cap", scores, |score| (score / cap).tanh() * cap) } else { scores.clone() }
}

/// `scores` with minus infinity added wherever `is_allowed` is not.
pub(super) fn mask_scores(scores: &Tensor, is_allowed: impl FnOnce(&[Index]) -> Expr) -> Tensor {
    Tensor::compute("masked", scores.shape(), |indices| {
        let [unmasked, masked_out] = [0.0, f64::NEG_INFINITY].map(|bias| Expr::number(scores.dtype(), bias));
        scores.at(indices) + Expr::select(is_allowed(indices), unmasked, masked_out)
    })
}

/// Applies a boolean or additive mask. Keys past its last axis are masked out.
fn apply_mask_tensor(node: &Node, scores: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (last, keys) = (shape::normalize_axis(-1, mask.rank())?, &scores.shape()[3]);
    let mut margins = vec![[Index::ZERO, Index::ZERO]; mask.rank()];
    if !node.try_assume_condition(&mask.shape()[last].equals(keys)) {
        require!(
            node,
            mask.shape()[last].less_equal(keys),
            "a mask of shape {:?} is too long for {keys} keys",
            mask.shape()
        );
        margins[last][1] = keys - &mask.shape()[last];
    }
    let mask = if mask.dtype() == DType::Bool { mask.clone() } else { ops::cast(mask, scores.dtype()) };
    let padded = ops::pad(node, &mask, &margins, &PadMode::Constant(Scalar::min_value(mask.dtype()).into()))?;
    let broadcast = ops::broadcast_to(node, &padded, scores.shape())?;
    Ok(if mask.dtype() == DType::Bool {
        mask_scores(scores, |indices| broadcast.at(indices))
    } else {
        ops::binary(node, BinaryOp::Add, scores, &broadcast)?
    })
}

/// Scores in the precision that the node asks of its softmax, which is never less than float32.
fn cast_to_softmax_precision(node: &Node, scores: &Tensor) -> Result<Tensor> {
    Ok(if node.get_dtype_attribute("softmax_precision")? == Some(DType::F64) {
        ops::cast(scores, DType::F64)
    } else {
        scores.clone()
    })
}

fn import_attention(node: &Node) -> Result<Vec<Tensor>> {
    let is_packed = node.get_input(0)?.rank() == 3;
    let heads = |index: usize, count: &str| match is_packed {
        true => split_heads(node, node.get_input(index)?, node.get_positive_attribute(count, None)?),
        false => node.get_attribute::<i64>(count).and(node.get_input(index).cloned()),
    };
    let (queries, mut keys, mut values) =
        (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?, heads(2, "kv_num_heads")?);
    let (mask, lengths) =
        (node.get_optional_input(3)?, if node.opset >= 24 { node.get_optional_input(6)? } else { None });
    let mut past_length = Index::ZERO;
    if let Some(past_keys) = node.get_optional_input(4)? {
        ensure!(lengths.is_none(), "a past state and the lengths without padding cannot both be given");
        keys = ops::concat(node, &[past_keys.clone(), keys], 2)?;
        values = ops::concat(node, &[node.get_input(5)?.clone(), values], 2)?;
        past_length = past_keys.shape()[2].clone();
    }
    let raw = compute_scores(node, &queries, &keys, node.get_attribute("scale")?)?;
    let capped = apply_soft_cap(&raw, node.get_attribute_or("softcap", 0.0)?);
    let mut biased = mask.map_or(Ok(capped.clone()), |mask| apply_mask_tensor(node, &capped, mask))?;

    if let Some(lengths) = lengths {
        ensure_integer("the lengths without padding", lengths)?;
        require_shape(node, "the lengths without padding", lengths, &raw.shape()[..1])?;
    }
    let (left_window, right_window) = (
        node.get_attribute_since(25, "left_window_size", -1_i64)?,
        node.get_attribute_since(25, "right_window_size", -1_i64)?,
    );
    ensure!(left_window >= -1 && right_window >= -1, "a window size must be -1 or more");
    let right_window = if node.get_attribute_or("is_causal", false)? { 0 } else { right_window };
    if left_window >= 0 || right_window >= 0 || lengths.is_some() {
        biased = mask_scores(&biased, |indices| {
            let (key, length) =
                (Expr::from(&indices[3]), lengths.map(|lengths| lengths.at(&indices[..1]).cast(DType::I64)));
            let first_query = length.as_ref().map_or(past_length.into(), |length| length - Expr::from(&raw.shape()[2]));
            let key_offset = &key - first_query - Expr::from(&indices[2]);
            let limits = [
                (right_window >= 0).then(|| key_offset.less_equal(right_window)),
                (left_window >= 0).then(|| key_offset.greater_equal(-left_window)),
                length.map(|length| key.less_than(length)),
            ];
            limits.into_iter().flatten().fold(Scalar::from(true).into(), |all: Expr, limit| all & limit)
        });
    }
    let may_mask_a_row = mask.is_some() || lengths.is_some() || left_window >= 0;
    let weights = if may_mask_a_row { ops::masked_softmax } else { ops::softmax }(
        &cast_to_softmax_precision(node, &biased)?,
        &[3],
    )?;
    let result = compute_weighted_values(node, &weights, &values, queries.dtype())?;

    let (stages, mode) = ([raw, capped, biased, weights], node.get_attribute_or("qk_matmul_output_mode", 0_i64)?);
    ensure!((0..4).contains(&mode), "qk_matmul_output_mode must be from 0 to 3, but is {mode}");
    let result = if is_packed { merge_heads(node, &result)? } else { result };
    Ok(vec![result, keys, values, ops::cast(&stages[mode as usize], queries.dtype())])
}

fn import_flex_attention(node: &Node) -> Result<Tensor> {
    let [queries, keys, values] = node.get_inputs()?;
    let precision =
        node.get_dtype_attribute("softmax_precision")?.unwrap_or(ops::math::get_accumulator_dtype(queries.dtype()));
    let modified = |name: &str, x: Tensor| -> Result<Tensor> {
        if node.get_attribute::<&GraphProto>(name)?.is_none() {
            return Ok(x);
        }
        let results = require_tensors(name, &node.import_subgraph(name, &[x.clone().into()])?)?;
        ensure!(results.len() == 1, "{name} must give one tensor");
        ensure_same_type([&x, &results[0]])?;
        require_shape(node, name, &results[0], x.shape())?;
        Ok(results[0].clone())
    };
    let scores = modified(
        "score_mod",
        ops::cast(&compute_scores(node, queries, keys, node.get_attribute("scale")?)?, precision),
    )?;
    compute_weighted_values(node, &modified("prob_mod", ops::softmax(&scores, &[3])?)?, values, queries.dtype())
}

/// Rotates pairs of the leading features of each head by the angles of `cosines` and `sines`, `[batch, sequence,
/// pairs]`. A pair is two adjacent features if `interleaved`, and otherwise one feature from each half.
pub(super) fn apply_rotary_embedding(
    node: &Node,
    x: &Tensor,
    [cosines, sines]: [&Tensor; 2],
    interleaved: bool,
) -> Result<Tensor> {
    ensure_float(x)?;
    ensure_same_type([x, cosines, sines])?;
    let ([batch, _, length, size], [_, _, pairs]) =
        (shape::unpack_shape("the heads", x)?, shape::unpack_shape("the cosines", cosines)?);
    require!(
        node,
        pairs.greater_than(0) & (&pairs * 2).less_equal(&size),
        "cannot rotate {pairs} pairs in a head of {size}"
    );
    let broadcast = |table: &Tensor| {
        ops::broadcast_to(node, &ops::cast_to_accumulator(table), &[batch.clone(), length.clone(), pairs.clone()])
    };
    let (cosines, sines, wide) = (broadcast(cosines)?, broadcast(sines)?, ops::cast_to_accumulator(x));
    Ok(Tensor::compute("rotated", x.shape(), |indices| {
        let (pair, side, distance) = if interleaved {
            (&indices[3] / 2, &indices[3] % 2, Index::ONE)
        } else {
            (&indices[3] % &pairs, &indices[3] / &pairs, pairs.clone())
        };
        let partner = wide.at(replace_axis(indices, 3, &indices[3] + distance * (-&side * 2 + 1)));
        let angle = [&indices[0], &indices[2], &pair];
        let rotated =
            wide.at(indices) * cosines.at(angle) + Expr::select(side.equals(0), -&partner, partner) * sines.at(angle);
        let is_rotated = if &pairs * 2 == size { Cond::TRUE } else { indices[3].less_than(&pairs * 2) };
        Expr::if_then_else(is_rotated, rotated.cast(x.dtype()), x.at(indices))
    }))
}

fn import_rotary_embedding(node: &Node) -> Result<Tensor> {
    let (x, positions) = (node.get_input(0)?, node.get_optional_input(3)?);
    node.get_attribute::<i64>("num_heads")?;
    let heads =
        if x.rank() == 3 { split_heads(node, x, node.get_positive_attribute("num_heads", None)?)? } else { x.clone() };
    let table = |index: usize| -> Result<Tensor> {
        let table = node.get_input(index)?;
        Ok(positions.map_or(Ok(table.clone()), |positions| ops::gather(node, table, positions, 0))?)
    };
    let (cosines, sines) = (table(1)?, table(2)?);
    let result =
        apply_rotary_embedding(node, &heads, [&cosines, &sines], node.get_attribute_or("interleaved", false)?)?;
    let rotary_dim = Some(node.get_attribute_or("rotary_embedding_dim", 0_i64)?)
        .filter(|rotary_dim| *rotary_dim != 0)
        .map_or(heads.shape()[3].clone(), Index::from);
    require!(
        node,
        rotary_dim.equals(&cosines.shape()[2] * 2),
        "rotating {rotary_dim} features takes half as many cosines, not {}",
        cosines.shape()[2]
    );
    if x.rank() == 3 { merge_heads(node, &result) } else { Ok(result) }
}
