//! The layers of linear-attention models, which carry a state from one call to the next.

use tilery_graph::Result;
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, require_shape};
use tilery_ops::{self as ops, StencilOptions, math, require};

use super::attention::{merge_heads, repeat_heads, split_heads};
use super::control::scan_first_axes;
use super::{Operator, define_multi_output_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_multi_output_op("CausalConvWithState", 27, "activation dilation", import_causal_conv),
    define_multi_output_op(
        "LinearAttention",
        27,
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
        import_linear_attention,
    ),
];

/// The state at input `index`, or zeros of `dtype`.
fn get_past_state(node: &Node, index: usize, shape: &[Index], dtype: DType) -> Result<Tensor> {
    let state = node.get_optional_input(index)?.cloned().unwrap_or_else(|| ops::full(shape, Expr::number(dtype, 0.0)));
    require_shape(node, "the past state", &state, shape)?;
    Ok(state)
}

fn import_causal_conv(node: &Node) -> Result<Vec<Tensor>> {
    let ([x, weights], bias) = (node.get_inputs()?, node.get_optional_input(2)?);
    ensure_float(x)?;
    let ([batch, channels, length], [_, _, taps]) =
        (shape::unpack_shape("the input", x)?, shape::unpack_shape("the weights", weights)?);
    require_shape(node, "the weights", weights, &[channels.clone(), Index::ONE, taps.clone()])?;
    let dilation = if node.opset >= 29 { node.get_positive_attribute("dilation", Some(1))? } else { 1 };
    require!(node, taps.greater_than(0), "the kernel is empty");
    let history = (taps - 1) * dilation;
    let joined = ops::concat(
        node,
        &[get_past_state(node, 3, &[batch, channels.clone(), history.clone()], x.dtype())?, x.clone()],
        2,
    )?;
    let stencil = StencilOptions { dilations: vec![dilation], ..StencilOptions::default() };
    let groups = node.specialize_index("the number of channels", &channels)?.max(1);
    let accumulator = ops::conv(
        node,
        &ops::cast_to_accumulator(&joined),
        &ops::cast_to_accumulator(weights),
        bias.map(ops::cast_to_accumulator).as_ref(),
        &stencil,
        groups,
    )?;
    let activates = node.get_enum_attribute("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let result =
        ops::map("activation", &accumulator, |sum| if activates { math::swish(sum, 1.0) } else { sum }.cast(x.dtype()));
    Ok(vec![result, ops::split(node, &joined, &[length, history], 2)?.remove(1)])
}

fn import_linear_attention(node: &Node) -> Result<Vec<Tensor>> {
    let [query, key, value] = node.get_inputs()?;
    ensure_float(query)?;
    let (query_heads, key_heads) =
        (node.get_positive_attribute("q_num_heads", None)?, node.get_positive_attribute("kv_num_heads", None)?);
    let value_heads = if node.get_attribute_since(29, "v_num_heads", 0_i64)? == 0 {
        key_heads
    } else {
        node.get_positive_attribute("v_num_heads", None)?
    };
    let rules =
        [("gated_delta", (true, true)), ("linear", (false, false)), ("gated", (true, false)), ("delta", (false, true))];
    let (decays, corrects) = node.get_enum_attribute("update_rule", &rules)?;
    // It is a hint that does not change the result.
    node.get_attribute_or("chunk_size", 64)?;

    let heads = |x: &Tensor, head_count: i64, repeated_count: i64| {
        repeat_heads(node, &split_heads(node, &ops::cast(x, DType::F32), head_count)?, &repeated_count.into())
    };
    let output_heads = query_heads.max(value_heads);
    let (queries, keys, values) = (
        heads(query, query_heads, output_heads)?,
        heads(key, key_heads, value_heads)?,
        heads(value, value_heads, value_heads)?,
    );
    let ([batch, _, _, key_size], value_size) = (shape::unpack_shape("the keys", &keys)?, values.shape()[3].clone());
    let state_shape = [batch, value_heads.into(), key_size.clone(), value_size];
    let past = get_past_state(node, 3, &state_shape, query.dtype())?;
    let mut scanned = vec![queries, keys, values];
    if decays {
        scanned.push(heads(node.get_input(4)?, value_heads, value_heads)?);
    }
    if corrects {
        let rates = node.get_input(5)?;
        let is_shared = rates
            .shape()
            .last()
            .is_some_and(|width| node.specialize_cond("the width of beta", &width.equals(1)).unwrap_or(false));
        scanned.push(heads(rates, if is_shared { 1 } else { value_heads }, value_heads)?);
    }
    // Each step sees rows, `[batch, heads, 1, size]`.
    let by_step = |x: &Tensor| ops::unsqueeze(&ops::move_axis(x, 2, 0)?, &[3]);
    let scanned = scanned.iter().map(by_step).collect::<ops::Result<Vec<_>>>()?;
    let results = scan_first_axes(node, &[ops::cast(&past, DType::F32)], &scanned, |states, rows| {
        let column = |row: &Tensor| ops::transpose(row, &[0, 1, 3, 2]);
        let (mut state, mut update) = (states[0].clone(), rows[2].clone());
        if decays {
            let decay = ops::broadcast_to(node, &column(&rows[3])?, state.shape())?;
            state = ops::zip(node, "decayed", [&state, &decay], |[state, decay]| state * decay.exp())?;
        }
        if corrects {
            let operands = [&rows[rows.len() - 1], &update, &ops::matmul(node, &rows[1], &state)?];
            update = ops::zip(node, "correction", operands, |[rate, value, recalled]| rate * (value - recalled))?;
        }
        let state =
            ops::binary(node, BinaryOp::Add, &state, &ops::binary(node, BinaryOp::Mul, &column(&rows[1])?, &update)?)?;
        let output = ops::matmul(node, &rows[0], &repeat_heads(node, &state, &output_heads.into())?)?;
        Ok([state.clone(), output].into_iter().chain(node.has_output(2).then_some(state)).collect())
    })?;
    let scale = match node.get_attribute_or("scale", 0.0)? {
        0.0 => 1.0 / Expr::from(key_size).cast(DType::F32).sqrt(),
        scale => Expr::number(DType::F32, scale),
    };
    let output = merge_heads(node, &ops::move_axis(&ops::squeeze(node, &results[1], &[3])?, 0, 2)?)?;
    let mut outputs =
        vec![ops::map("scaled", &output, |x| (x * scale).cast(query.dtype())), ops::cast(&results[0], past.dtype())];
    for trajectory in &results[2..] {
        outputs.push(ops::cast(&ops::move_axis(trajectory, 0, 1)?, past.dtype()));
    }
    Ok(outputs)
}
