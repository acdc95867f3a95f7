//! Attention whose heads share keys and values, with a cache that each batch item has filled to its own length.

use tilery_graph::Result;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{self, ensure_integer, ensure_same_type, replace_axis, require_shape};
use tilery_ops::{self as ops, PadMode, SizeAnalyzer, bail, ensure, require};

use super::fused::add_optional;
use crate::node::Node;
use crate::operators::attention::{
    apply_rotary_embedding, apply_soft_cap, compute_scores, compute_weighted_values, mask_scores, merge_heads,
    split_heads,
};
use crate::operators::normalize::apply_affine;
use crate::operators::{Operator, define_multi_output_op};

pub const OPERATORS: &[Operator] = &[define_multi_output_op(
    "GroupQueryAttention",
    1,
    "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads \
     q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap \
     v_quant_type",
    import_group_query_attention,
)];

/// The lengths of one call, and the rows of the cache that follow from them.
struct Lengths {
    query_count: Index,
    past_length: Index,
    /// The maximum of `totals`.
    max_total: Index,
    /// For each batch item, its past and new tokens together, as int64.
    totals: Tensor,
    /// For each batch item, the position of its first query.
    starts: Tensor,
    /// For each batch item, the position of its first new key.
    write_rows: Tensor,
    /// False in a layer that shares another layer's cache.
    has_new_keys: bool,
    /// Whether the new keys of every batch item follow the last row of the past, with no padding.
    is_append: bool,
}

impl Lengths {
    fn from_node(node: &Node, queries: &Tensor, keys: &Tensor, is_sliding: bool) -> Result<Lengths> {
        let ([batch, _, query_count, _], key_count) = (shape::unpack_shape("the queries", queries)?, &keys.shape()[2]);
        let has_new_keys =
            !node.can_prove(&key_count.equals(0)) && node.try_assume_condition(&key_count.equals(&query_count));
        if !has_new_keys {
            require!(node, key_count.equals(0), "there are {key_count} new keys for {query_count} queries");
        }
        let max_total = node.read_count(6, "the total length")?;
        require!(
            node,
            query_count.less_equal(&max_total),
            "{query_count} queries exceed the total length of {max_total}"
        );
        // This precedes the speculation on `max_total` below, which could contradict it.
        if let Some(bias) = node.get_optional_input(10)? {
            let [.., length] = shape::unpack_shape::<4>("attention_bias", bias)?;
            require!(node, length.greater_equal(&max_total), "attention_bias covers {length} of {max_total} keys");
        }
        ensure_integer("the elements of seqlens_k", node.get_input(5)?)?;
        let mut totals = ops::map("totals", &ops::reshape(node, node.get_input(5)?, &[batch])?, |last| {
            last.cast(DType::I64) + 1_i64
        });
        // A first prompt starts at zero, however it is padded.
        let mut starts = ops::map("starts", &totals, |total| {
            Expr::select(query_count.equals(&max_total), Index::ZERO.into(), total - Expr::from(&query_count))
        });
        let write_rows = if has_new_keys { starts.clone() } else { totals.clone() };
        let [_, _, past_length, _] =
            node.get_optional_input(3)?.map_or(Ok(Default::default()), |past| shape::unpack_shape("the past", past))?;
        let appended_length = &past_length + key_count;
        let mismatches =
            ops::map("mismatches", &totals, |total| total.not_equal(Expr::from(&appended_length)).cast(DType::I32));
        let is_append = !is_sliding
            && node.try_assume_condition(&max_total.equals(&appended_length))
            && node.assume_value(&ops::reduce(&mismatches, Reducer::Sum, &[0], false)?.at(&[] as &[Index]).equals(0.0));
        if is_append {
            // The mask then depends on sizes alone, which is faster than reading the lengths.
            starts = ops::full(starts.shape(), &appended_length - &query_count);
            totals = ops::full(totals.shape(), appended_length);
        }
        Ok(Lengths { query_count, past_length, max_total, totals, starts, write_rows, has_new_keys, is_append })
    }
}

/// The KV cache with the new keys and values in it.
struct UpdatedCache {
    /// The keys and the values that the queries attend to.
    attended: [Tensor; 2],
    /// Those that the node outputs.
    present: [Tensor; 2],
    /// For each batch item, the row of `attended` that corresponds to its first query.
    starts: Tensor,
    /// For each batch item, the number of valid rows in `attended`.
    row_counts: Tensor,
}

fn import_group_query_attention(node: &Node) -> Result<Vec<Tensor>> {
    node.ensure_default("k_quant_type", "NONE")?;
    node.ensure_default("v_quant_type", "NONE")?;
    node.ensure_default("kv_cache_bit_width", 0_i64)?;
    node.ensure_default("qk_output", 0_i64)?;
    let [queries, keys, values] = read_qkv_heads(node)?;
    let is_sliding = node.get_attribute_or("sliding_window_cache", false)?;
    let lengths = Lengths::from_node(node, &queries, &keys, is_sliding)?;
    let mut queries = normalize_heads(node, &queries, 14, "q_norm_epsilon")?;
    let mut keys = normalize_heads(node, &keys, 15, "k_norm_epsilon")?;
    let is_interleaved = node.get_attribute_or("rotary_interleaved", false)?;
    if let Some(angles) = gather_rotary_angles(node, &lengths)? {
        queries = apply_rotary_embedding(node, &queries, angles.each_ref(), is_interleaved)?;
        if lengths.has_new_keys {
            keys = apply_rotary_embedding(node, &keys, angles.each_ref(), is_interleaved)?;
        }
    }

    let past = node.get_optional_input(3)?.map(|keys| node.get_input(4).map(|values| [keys, values])).transpose()?;
    let window = node.get_attribute_or("local_window_size", -1_i64)?;
    let updated = match past {
        _ if !is_sliding => update_full_cache(node, past, [keys, values], &lengths)?,
        Some(past) if window > 0 && lengths.has_new_keys => {
            update_sliding_cache(node, past, [keys, values], &lengths, window)?
        }
        _ => bail!("sliding_window_cache needs a past, new keys and a positive local_window_size"),
    };
    let [keys, values] = &updated.attended;
    let raw_scores = compute_scores(node, &queries, keys, node.get_attribute("scale")?.filter(|scale| *scale != 0.0))?;
    let capped = apply_soft_cap(&raw_scores, node.get_attribute_or("softcap", 0.0)?);
    let biased = match node.get_optional_input(10)? {
        Some(bias) if is_sliding => add_sliding_bias(node, &capped, bias, &lengths.totals, &updated.row_counts)?,
        Some(bias) => add_bias(node, &capped, bias)?,
        None => capped,
    };
    let is_causal = node.get_attribute_or("causal", true)?;
    ensure!(is_causal || window == -1, "local_window_size must be -1 if causal is 0, but is {window}");
    let visible = mask_scores(&biased, |indices| {
        let (row, mut end) = (Expr::from(&indices[3]), updated.row_counts.at(&indices[..1]));
        if is_causal {
            end = end.min(updated.starts.at(&indices[..1]) + Expr::from(&indices[2] + 1));
        }
        if window >= 0 { row.less_than(&end) & row.greater_equal(end - window) } else { row.less_than(end) }
    });
    let result = compute_weighted_values(node, &compute_weights(node, &visible)?, values, queries.dtype())?;
    Ok([merge_heads(node, &result)?].into_iter().chain(updated.present).collect())
}

/// Applies RMS normalization to each head if the optional weights at `weight_index` are given.
fn normalize_heads(node: &Node, x: &Tensor, weight_index: usize, epsilon_name: &str) -> Result<Tensor> {
    let epsilon =
        node.get_attribute_or(epsilon_name, node.get_attribute_or("qk_norm_epsilon", f64::from(1e-6_f32))?)?;
    let Some(weights) = node.get_optional_input(weight_index)? else { return Ok(x.clone()) };
    apply_affine(node, &ops::rms_norm(&ops::cast_to_accumulator(x), &[3], epsilon)?, weights, None, x.dtype())
}

/// With `do_rotary`, the cosines and the sines for each query.
fn gather_rotary_angles(node: &Node, lengths: &Lengths) -> Result<Option<[Tensor; 2]>> {
    let (tables, position_ids) =
        ([node.get_optional_input(7)?, node.get_optional_input(8)?], node.get_optional_input(9)?);
    if !node.get_attribute_or("do_rotary", false)? {
        return Ok(None);
    }
    let [Some(cosines), Some(sines)] = tables else { bail!("do_rotary needs cos_cache and sin_cache") };
    let shape = [lengths.totals.shape()[0].clone(), lengths.query_count.clone()];
    if let Some(position_ids) = position_ids {
        ensure_integer("the elements of position_ids", position_ids)?;
        let [batch, length] = shape::unpack_shape("position_ids", position_ids)?;
        let is_large_enough = batch.equals(&shape[0]) & length.greater_equal(&shape[1]);
        require!(node, is_large_enough, "position_ids must have shape {shape:?}, but has {:?}", position_ids.shape());
    }
    let positions = Tensor::compute("positions", &shape, |indices| match position_ids {
        // The operator's schema has a first prompt count on from the first element.
        Some(position_ids) => Expr::select(
            lengths.query_count.equals(&lengths.max_total),
            position_ids.at([0, 0]).cast(DType::I64) + Expr::from(&indices[1]),
            position_ids.at(indices).cast(DType::I64),
        ),
        None => lengths.starts.at(&indices[..1]) + Expr::from(&indices[1]),
    });
    Ok(Some([ops::gather(node, cosines, &positions, 0)?, ops::gather(node, sines, &positions, 0)?]))
}

/// Updates a cache whose row index is the token's position.
fn update_full_cache(
    node: &Node,
    past: Option<[&Tensor; 2]>,
    new: [Tensor; 2],
    lengths: &Lengths,
) -> Result<UpdatedCache> {
    let update = |index: usize| match past {
        Some(past) if lengths.is_append => node.concat(&[past[index].clone(), new[index].clone()], 2),
        _ => {
            let capacity = lengths.max_total.clamp_min(&lengths.past_length);
            build_updated_cache(node, past.map(|past| past[index]), &new[index], &lengths.write_rows, capacity)
        }
    };
    let present = [update(0)?, update(1)?];
    Ok(UpdatedCache {
        attended: present.clone(),
        present,
        starts: lengths.starts.clone(),
        row_counts: lengths.totals.clone(),
    })
}

/// Updates a cache of fixed capacity that holds the latest tokens from row 0 on. The layout is ONNX Runtime's: when a
/// token does not fit, all rows before its `window` are evicted.
fn update_sliding_cache(
    node: &Node,
    past: [&Tensor; 2],
    new: [Tensor; 2],
    lengths: &Lengths,
    window: i64,
) -> Result<UpdatedCache> {
    let capacity = lengths.past_length.clone();
    require!(
        node,
        capacity.greater_equal(window),
        "a cache of {capacity} rows is smaller than local_window_size {window}"
    );
    let count_resident_rows = |token_count: Expr| {
        ((&token_count - window).floor_mod(Expr::from(&capacity - window + 1)) + window).min(token_count)
    };
    let query_count = Expr::from(&lengths.query_count);
    let starts = ops::map("starts", &lengths.totals, |total| count_resident_rows(total - &query_count));
    let row_counts = ops::map("row_counts", &starts, |start| start + &query_count);
    // The last staged row is always zero.
    let last_row = &capacity + &lengths.query_count;
    let stage = |index: usize| build_updated_cache(node, Some(past[index]), &new[index], &starts, &last_row + 1);
    let attended = [stage(0)?, stage(1)?];
    let evict = |staged: &Tensor| {
        let rows = Tensor::compute("rows", &replace_axis(staged.shape(), 2, &capacity), |indices| {
            let evicted_count = row_counts.at(&indices[..1]) - count_resident_rows(lengths.totals.at(&indices[..1]));
            (evicted_count + Expr::from(&indices[2])).min(Expr::from(&last_row))
        });
        ops::gather_elements(node, staged, &rows, 2)
    };
    let present = [evict(&attended[0])?, evict(&attended[1])?];
    Ok(UpdatedCache { attended, present, starts, row_counts })
}

/// Adds the attention bias. It covers the total length, whereas `scores` covers the cache's capacity.
fn add_bias(node: &Node, scores: &Tensor, bias: &Tensor) -> Result<Tensor> {
    let bias = ops::cast(bias, scores.dtype());
    let mut margins = vec![[Index::ZERO, Index::ZERO]; 4];
    margins[3][1] = node.simplify(&(&scores.shape()[3] - &bias.shape()[3]));
    add_optional(
        node,
        scores,
        Some(&ops::pad(node, &bias, &margins, &PadMode::Constant(Expr::number(bias.dtype(), 0.0)))?),
    )
}

/// Adds the attention bias, which is indexed by position, to the scores of a cache that has evicted its first rows.
fn add_sliding_bias(
    node: &Node,
    scores: &Tensor,
    bias: &Tensor,
    totals: &Tensor,
    row_counts: &Tensor,
) -> Result<Tensor> {
    let bias =
        ops::broadcast_to(node, &ops::cast(bias, scores.dtype()), &replace_axis(scores.shape(), 3, &bias.shape()[3]))?;
    let positions = Tensor::compute("positions", scores.shape(), |indices| {
        let total = totals.at(&indices[..1]);
        (&total - row_counts.at(&indices[..1]) + Expr::from(&indices[3])).min(total - 1_i64)
    });
    add_optional(node, scores, Some(&ops::gather_elements(node, &bias, &positions, 3)?))
}

/// The softmax of `scores`. A smooth softmax has a sink logit of zero, unless `head_sink` gives one for each head.
fn compute_weights(node: &Node, scores: &Tensor) -> Result<Tensor> {
    let sink = match (node.get_optional_input(11)?, node.get_attribute_or("smooth_softmax", 0)? == 1) {
        (Some(sinks), _) => ops::expand_along_axis(node, "head_sink", sinks, scores, 1)?,
        (None, true) => ops::full(&[], Expr::number(scores.dtype(), 0.0)),
        (None, false) if node.get_optional_input(10)?.is_some() => return Ok(ops::masked_softmax(scores, &[3])?),
        (None, false) => return Ok(ops::softmax(scores, &[3])?),
    };
    Ok(ops::softmax_with_sink(node, scores, &sink, &[3])?)
}

/// The queries, keys and values, which may be concatenated in the first input.
fn read_qkv_heads(node: &Node) -> Result<[Tensor; 3]> {
    let (query_head_count, kv_head_count) =
        (node.get_positive_attribute("num_heads", None)?, node.get_positive_attribute("kv_num_heads", None)?);
    if let Some(keys) = node.get_optional_input(1)? {
        return Ok([
            split_heads(node, node.get_input(0)?, query_head_count)?,
            split_heads(node, keys, kv_head_count)?,
            split_heads(node, node.get_input(2)?, kv_head_count)?,
        ]);
    }
    let parts = ops::split(
        node,
        &split_heads(node, node.get_input(0)?, query_head_count + 2 * kv_head_count)?,
        &[query_head_count, kv_head_count, kv_head_count].map(Index::from),
        1,
    )?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

/// A cache of this `capacity` that has each item's past up to its start, then what is new, and then zeros.
fn build_updated_cache(
    node: &Node,
    past: Option<&Tensor>,
    new: &Tensor,
    starts: &Tensor,
    capacity: Index,
) -> Result<Tensor> {
    let (length, zero) = (&new.shape()[2], Expr::number(new.dtype(), 0.0));
    let mut parts = vec![ops::full(&replace_axis(new.shape(), 2, 1), zero), new.clone()];
    if let Some(past) = past {
        ensure_same_type([past, new])?;
        require_shape(node, "the past", past, &replace_axis(new.shape(), 2, &past.shape()[2]))?;
        parts.push(past.clone());
    }
    let source_indices = Tensor::compute("places", &replace_axis(new.shape(), 2, capacity), |indices| {
        let (index, step) = (Expr::from(&indices[2]), Expr::from(&indices[2]) - starts.at(&indices[..1]));
        let new_row_index = Expr::select(step.less_than(Expr::from(length)), &step + 1_i64, step.make_const(0.0));
        Expr::select(step.less_than(0_i64), index + Expr::from(length + 1), new_row_index)
    });
    Ok(ops::gather_elements(node, &ops::concat(node, &parts, 2)?, &source_indices, 2)?)
}
