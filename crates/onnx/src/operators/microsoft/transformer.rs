//! Embeddings, normalization and attention.

use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Cond, DType, Expr, Index};
use tilery_ops::shape::{self, ensure_integer, require_shape};
use tilery_ops::{self as ops, Quantization, SizeAnalyzer, ensure};

use super::fused::add_optional;
use super::quantized::rescale_accumulator;
use crate::node::Node;
use crate::operators::attention::{
    apply_rotary_embedding, compute_scores, compute_weighted_values, mask_scores, merge_heads, split_heads,
};
use crate::operators::normalize::apply_affine;
use crate::operators::quantized::build_integer_matmul;
use crate::operators::{Operator, define_multi_output_op, define_op};

pub const OPERATORS: &[Operator] = &[
    define_multi_output_op("SkipLayerNormalization", 1, "epsilon", import_skip_layer_norm),
    define_multi_output_op("SkipSimplifiedLayerNormalization", 1, "epsilon", import_skip_rms_norm),
    define_multi_output_op("EmbedLayerNormalization", 1, "epsilon mask_index_type", |n| {
        // It only tells whether the second output is used.
        n.get_attribute_or("mask_index_type", 1)?;
        import_embed_layer_norm(n, n.get_optional_input(8)?, |_, values| Ok(values))
    }),
    define_multi_output_op("QEmbedLayerNormalization", 1, "epsilon", |n| {
        import_embed_layer_norm(n, None, |index, quantized| {
            let [scale, zero_point] =
                [n.read_scalar(index + 6, "a scale")?, n.read_scalar(index + 11, "a zero point")?];
            let quantization = Quantization { scale: ops::full(&[], scale), zero_point: ops::full(&[], zero_point) };
            Ok(quantization.dequantize(n, &quantized)?)
        })
    }),
    define_multi_output_op(
        "Attention",
        1,
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional",
        |n| {
            let projected =
                add_optional(n, &ops::matmul(n, n.get_input(0)?, n.get_input(1)?)?, n.get_optional_input(2)?)?;
            build_self_attention(
                n,
                &projected,
                n.get_optional_input(3)?,
                n.get_optional_input(4)?,
                n.get_optional_input(5)?,
            )
        },
    ),
    define_multi_output_op(
        "QAttention",
        1,
        "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional",
        |n| {
            let projected = rescale_accumulator(
                n,
                &build_integer_matmul(n, [0, 6], [1, 7])?,
                n.get_input(3)?,
                n.get_input(4)?,
                n.get_optional_input(2)?,
            )?;
            build_self_attention(n, &projected, n.get_optional_input(5)?, n.get_optional_input(8)?, None)
        },
    ),
    define_multi_output_op(
        "MultiHeadAttention",
        1,
        "mask_filter_value num_heads scale unidirectional",
        import_multi_head_attention,
    ),
    define_op(
        "RotaryEmbedding",
        1,
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        import_rotary_embedding,
    ),
];

fn read_epsilon(node: &Node) -> Result<f64> {
    node.get_attribute_or("epsilon", f64::from(1e-12_f32))
}

/// The normalized tensor, its mean and its inverse deviation.
fn build_layer_norm(node: &Node, x: &Tensor, scale: &Tensor, bias: Option<&Tensor>) -> Result<[Tensor; 3]> {
    let moments = ops::compute_moments(x, &[-1])?;
    let (standard, factor) = moments.standardize(read_epsilon(node)?)?;
    Ok([apply_affine(node, &standard, scale, bias, x.dtype())?, moments.mean, factor])
}

fn import_skip_layer_norm(node: &Node) -> Result<Vec<Tensor>> {
    let sum = add_optional(
        node,
        &add_optional(node, node.get_input(0)?, node.get_optional_input(4)?)?,
        Some(node.get_input(1)?),
    )?;
    Ok(build_layer_norm(node, &sum, node.get_input(2)?, node.get_optional_input(3)?)?
        .into_iter()
        .chain([sum])
        .collect())
}

fn import_skip_rms_norm(node: &Node) -> Result<Vec<Tensor>> {
    let sum = add_optional(
        node,
        &add_optional(node, node.get_input(0)?, node.get_optional_input(3)?)?,
        Some(node.get_input(1)?),
    )?;
    let moments = ops::compute_uncentered_moments(&sum, &[-1])?;
    let (standard, factor) = moments.standardize(read_epsilon(node)?)?;
    Ok(vec![apply_affine(node, &standard, node.get_input(2)?, None, sum.dtype())?, moments.mean, factor, sum])
}

/// `dequantize` converts elements of the input with the given index to real values.
fn import_embed_layer_norm(
    node: &Node,
    positions: Option<&Tensor>,
    dequantize: impl Fn(usize, Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let tokens = node.get_input(0)?;
    let [batch, length] = shape::unpack_shape("the tokens", tokens)?;
    let default_positions = Tensor::compute("positions", &[length], |output_indices| (&output_indices[0]).into());
    let embedded =
        |table: usize, indices: &Tensor| dequantize(table, ops::gather(node, node.get_input(table)?, indices, 0)?);
    let segments = node.get_optional_input(1)?.map(|segments| embedded(4, segments)).transpose()?;
    let positions = embedded(3, positions.unwrap_or(&default_positions))?;
    let sum = add_optional(node, &add_optional(node, &embedded(2, tokens)?, Some(&positions))?, segments.as_ref())?;
    let bias = node.get_optional_input(6)?.map(|bias| dequantize(6, bias.clone())).transpose()?;
    let [result, ..] = build_layer_norm(node, &sum, &dequantize(5, node.get_input(5)?.clone())?, bias.as_ref())?;
    let lengths = match node.get_optional_input(7)? {
        Some(mask) => {
            require_shape(node, "the mask", mask, tokens.shape())?;
            ops::reduce(&ops::map("is_set", mask, |flag| flag.equals(1.0).cast(DType::I32)), Reducer::Sum, &[1], false)?
        }
        None => ops::full(&[batch], Expr::number(DType::I32, 0.0)),
    };
    Ok(vec![result, lengths, sum])
}

/// Adds the node's filter value to the scores of the keys that `mask` leaves out. It lists each item's end, or its end
/// and later its start; or it flags each key, perhaps for each query.
fn apply_key_mask(node: &Node, scores: &Tensor, mask: &Tensor) -> Result<Tensor> {
    ensure_integer("masks", mask)?;
    let [batch, _, queries, keys] = shape::unpack_shape("the scores", scores)?;
    let flags = match mask.rank() {
        1 => {
            // The ends may be followed by offsets into packed sequences, which only GPU kernels use.
            let has_only_ends = [batch.clone(), &batch * 3 + 2]
                .iter()
                .any(|length| node.try_assume_condition(&mask.shape()[0].equals(length)));
            let has_starts = !has_only_ends;
            if has_starts {
                require_shape(node, "the mask", mask, &[&batch * 2])?;
            }
            Tensor::compute("flags", &[batch.clone(), Index::ONE, keys.clone()], |indices| {
                let precedes = |entry: Index| Expr::from(&indices[2]).less_than(mask.at([entry]).cast(DType::I64));
                let before_end = precedes(indices[0].clone());
                if has_starts { before_end & !precedes(&indices[0] + &batch) } else { before_end }.cast(mask.dtype())
            })
        }
        2 => ops::unsqueeze(mask, &[1])?,
        _ => mask.clone(),
    };
    let (flags, filter) = (
        ops::broadcast_to(node, &flags, &[batch, queries, keys])?,
        node.get_attribute_or("mask_filter_value", -10000.0)?,
    );
    Ok(Tensor::compute("masked", scores.shape(), |indices| {
        let [unmasked, masked_out] = [0.0, filter].map(|bias| Expr::number(scores.dtype(), bias));
        scores.at(indices)
            + Expr::select(flags.at([&indices[0], &indices[2], &indices[3]]).greater_than(0.0), unmasked, masked_out)
    }))
}

/// The merged result and the masked scores. The keys and the values start with those of the past.
fn build_attention(
    node: &Node,
    [queries, keys, values]: [&Tensor; 3],
    past_length: Index,
    mask: Option<&Tensor>,
    bias: Option<&Tensor>,
) -> Result<[Tensor; 2]> {
    let raw = compute_scores(node, queries, keys, node.get_attribute("scale")?.filter(|scale| *scale != 0.0))?;
    let mut biased = add_optional(node, &raw, bias.map(ops::cast_to_accumulator).as_ref())?;
    node.get_attribute::<f64>("mask_filter_value")?;
    if let Some(mask) = mask {
        biased = apply_key_mask(node, &biased, mask)?;
    }
    if node.get_attribute_or("unidirectional", false)? {
        // ONNX Runtime never masks the last query. That changes the result only if there are more new keys than
        // queries.
        let (query_count, key_count) = (&raw.shape()[2], &raw.shape()[3]);
        let is_square = node.try_assume_condition(&key_count.equals(&past_length + query_count));
        biased = mask_scores(&biased, |indices| {
            let is_exempt = if is_square { Cond::FALSE } else { indices[2].equals(query_count - 1) };
            (indices[3].less_equal(&indices[2] + past_length) | is_exempt).into()
        });
    }
    let result = compute_weighted_values(node, &ops::softmax(&biased, &[3])?, values, queries.dtype())?;
    Ok([merge_heads(node, &result)?, ops::cast(&biased, queries.dtype())])
}

/// Attention on concatenated queries, keys and values, with a past state that stacks keys and values.
fn build_self_attention(
    node: &Node,
    projected: &Tensor,
    mask: Option<&Tensor>,
    past: Option<&Tensor>,
    bias: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    node.ensure_default("do_rotary", 0_i64)?;
    node.ensure_default("past_present_share_buffer", 0_i64)?;
    // It applies only with do_rotary.
    node.get_attribute::<i64>("rotary_embedding_dim")?;
    let [_, _, width] = shape::unpack_shape("the input", projected)?;
    let listed = node.get_attribute::<Vec<i64>>("qkv_hidden_sizes")?;
    let widths = listed.map_or_else(|| vec![width / 3; 3], |widths| widths.into_iter().map(Index::from).collect());
    ensure!(widths.len() == 3, "qkv_hidden_sizes must have 3 entries");
    let (parts, count) = (ops::split(node, projected, &widths, 2)?, node.get_positive_attribute("num_heads", None)?);
    let [queries, keys, values] = [
        split_heads(node, &parts[0], count)?,
        split_heads(node, &parts[1], count)?,
        split_heads(node, &parts[2], count)?,
    ];
    let Some(past) = past else {
        let [result, _] = build_attention(node, [&queries, &keys, &values], Index::ZERO, mask, bias)?;
        let present = node.has_output(1).then(|| ops::stack(node, &[keys, values], 0)).transpose()?;
        return Ok([result].into_iter().chain(present).collect());
    };
    let [_, _, _, past_length, _] = shape::unpack_shape("the past", past)?;
    let present = ops::concat(node, &[past.clone(), ops::stack(node, &[keys, values], 0)?], 3)?;
    let half = |index: i64| ops::gather(node, &present, &ops::full(&[], Index::from(index)), 0);
    let [result, _] = build_attention(node, [&queries, &half(0)?, &half(1)?], past_length, mask, bias)?;
    Ok(vec![result, present])
}

fn import_multi_head_attention(node: &Node) -> Result<Vec<Tensor>> {
    let ([queries, keys, values], count) = (node.get_inputs()?, node.get_positive_attribute("num_heads", None)?);
    let [_, _, width] = shape::unpack_shape("the queries", queries)?;
    let value_bias = |bias: &Tensor| bias.count_elements() - &width * 2;
    let biases = node
        .get_optional_input(3)?
        .map(|bias| ops::split(node, bias, &[width.clone(), width.clone(), value_bias(bias)], 0))
        .transpose()?;
    // Keys and values that are heads already come from a cache, and have had their bias.
    let heads = |x: &Tensor, index: usize| match x.rank() {
        4 => Ok(x.clone()),
        _ => split_heads(node, &add_optional(node, x, biases.as_ref().map(|biases| &biases[index]))?, count),
    };
    let (mut keys, mut values, mut past_length) = (heads(keys, 1)?, heads(values, 2)?, Index::ZERO);
    if let Some(past_keys) = node.get_optional_input(6)? {
        keys = ops::concat(node, &[past_keys.clone(), keys], 2)?;
        values = ops::concat(node, &[node.get_input(7)?.clone(), values], 2)?;
        past_length = past_keys.shape()[2].clone();
    }
    let [result, masked_scores] = build_attention(
        node,
        [&heads(queries, 0)?, &keys, &values],
        past_length,
        node.get_optional_input(4)?,
        node.get_optional_input(5)?,
    )?;
    Ok(vec![result, keys, values, masked_scores])
}

fn import_rotary_embedding(node: &Node) -> Result<Tensor> {
    let [x, given, cosines, sines] = node.get_inputs()?;
    node.ensure_default("is_packed_batching", 0_i64)?;
    // ONNX Runtime's kernel reads this attribute and does not use it.
    node.get_attribute::<f64>("scale")?;
    let [_, pairs] = shape::unpack_shape("the cosines", cosines)?;
    let rotary_dim = node.specialize_index("the number of features to rotate", &(pairs * 2))?;
    ensure!(
        rotary_dim > 0 && [0, rotary_dim].contains(&node.get_attribute_or("rotary_embedding_dim", 0)?),
        "the cosines are for {rotary_dim} features"
    );
    let heads = match (x.shape(), node.get_attribute_or("num_heads", 0_i64)?) {
        ([_, _, width], ..=0) => {
            split_heads(node, x, (node.specialize_index("the width", width)? / rotary_dim).max(1))?
        }
        ([_, _, _], count) => split_heads(node, x, count)?,
        _ => x.clone(),
    };
    let [_, _, length, _] = shape::unpack_shape("the input", &heads)?;
    let positions = match given.rank() {
        2 => given.clone(),
        _ => {
            let first = node.read_scalar(1, "the first position")?.cast(DType::I64);
            Tensor::compute("positions", &[Index::ONE, length], |indices| first + Expr::from(&indices[1]))
        }
    };
    let tables = [&ops::gather(node, cosines, &positions, 0)?, &ops::gather(node, sines, &positions, 0)?];
    let result = apply_rotary_embedding(node, &heads, tables, node.get_attribute_or("interleaved", false)?)?;
    if x.rank() == 3 { merge_heads(node, &result) } else { Ok(result) }
}
