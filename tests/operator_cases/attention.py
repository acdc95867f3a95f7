"""Attention, position embeddings and the other layers of language models."""

import numpy as np

from .case import MICROSOFT, register
from .quantized import draw_quantized, draw_scale, draw_weights


def merge_heads(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


@register("Attention")
def draw_attention(case):
    batch, kv_heads, group_size = case.draw_list(3, 1, 2)
    length, kv_length, head_size, value_size = case.draw_list(4, 1, 5)
    heads, past_length = kv_heads * group_size, case.draw_option(None, 0, 3)
    operands = [case.draw_floats(batch, heads, length, head_size)]
    operands += [case.draw_floats(batch, kv_heads, kv_length, size) for size in (head_size, value_size)]
    has_past, is_packed = past_length is not None, case.draw_flag()
    past = [
        case.draw_floats(batch, kv_heads, past_length, size) if has_past else None for size in (head_size, value_size)
    ]
    mask_shape = [*case.draw_broadcastable([batch, heads]), length, kv_length + (past_length or 0)]
    case.add_node(
        *map(merge_heads, operands) if is_packed else operands,
        case.draw_optional(case.draw_tensor(mask_shape, case.choice([bool, np.float32]))),
        *past,
        None if has_past else case.draw_optional(case.draw_integers(1, kv_length, batch)),
        outputs=[True, has_past, has_past, case.draw_flag()],
        q_num_heads=heads if is_packed else None,
        kv_num_heads=kv_heads if is_packed else None,
        is_causal=case.draw_option(1),
        scale=case.draw_option(0.3),
        softcap=case.draw_option(2.0),
        qk_matmul_output_mode=case.draw_option(1, 3),
        softmax_precision=case.draw_option(1),
        left_window_size=case.draw_option(None, 2),
        right_window_size=case.draw_option(None, 1),
    )


@register("RotaryEmbedding")
@register("RotaryEmbedding", MICROSOFT)
def draw_rotary_embedding(case):
    (batch, heads, length), rotary_size = case.draw_list(3, 1, 3), case.draw_option(4, 8)
    x, is_packed = case.draw_floats(batch, heads, length, 8), case.draw_flag()
    x, positions = merge_heads(x) if is_packed else x, case.draw_integers(0, 8, batch, length)
    attributes = {"interleaved": case.draw_option(1), "rotary_embedding_dim": rotary_size}
    attributes["num_heads"] = heads if rotary_size or (is_packed and not case.domain) else case.draw_option(heads)
    pair_count = (rotary_size or 8) // 2
    if case.domain:
        positions = case.choice([positions, case.draw_integers(0, 5, 1)])
        attributes |= {"scale": case.draw_option(1.0), "is_packed_batching": case.draw_option(0)}
        case.add_node(x, positions, *case.draw_floats(2, 9, pair_count), **attributes)
    elif case.draw_flag():
        case.add_node(x, *case.draw_floats(2, 9, pair_count), positions, **attributes)
    else:
        case.add_node(x, *case.draw_floats(2, batch, length, pair_count), **attributes)


def draw_key_mask(case, batch, length, total_length):
    ends = case.draw_integers(1, total_length, batch, dtype=np.int32)
    flags = case.draw_integers(0, 1, batch, length, total_length, dtype=np.int32)
    # In a fully masked row, float32 rounding of the filter value dominates the result.
    flags[..., 0] = 1
    with_starts, with_offsets = (np.pad(ends, (0, count)) for count in (batch, 2 * batch + 2))
    return case.draw_option(None, ends, with_starts, with_offsets, flags[:, 0].copy(), flags)


def draw_score_bias(case, batch, heads, length, total_length):
    return case.draw_optional(case.draw_floats(case.choice([1, batch]), case.choice([1, heads]), length, total_length))


def draw_score_attributes(case, heads):
    return {
        "num_heads": heads,
        "scale": case.draw_option(0.0, 0.3),
        "unidirectional": case.draw_option(0, 1),
        "mask_filter_value": case.draw_option(-10000.0, -2.0),
        **{name: case.draw_option(0) for name in ("do_rotary", "past_present_share_buffer", "rotary_embedding_dim")},
    }


@register("Attention QAttention", MICROSOFT)
def draw_self_attention(case):
    batch, heads, length, head_size, input_size = case.draw_list(5, 1, 4)
    past = case.draw_optional(case.draw_floats(2, batch, heads, case.randint(0, 3), head_size))
    total_length, sizes = length + (0 if past is None else past.shape[3]), [heads * head_size] * 3
    mask, attributes = draw_key_mask(case, batch, length, total_length), draw_score_attributes(case, heads)
    attributes["outputs"] = None if past is None else [True, True]
    if case.op_type == "Attention":
        if past is None and case.draw_flag():
            sizes[2] *= 2
            attributes |= {"qkv_hidden_sizes": sizes, "outputs": case.choice([[True], [True, False]])}
        x, weights = case.draw_floats(batch, length, input_size), case.draw_floats(input_size, sum(sizes))
        score_bias = draw_score_bias(case, batch, heads, length, total_length)
        case.add_node(x, weights, case.draw_floats(sum(sizes)), mask, past, score_bias, **attributes)
        return
    dtype, parameter_shape = case.choice([np.uint8, np.int8]), case.choice([[], [sum(sizes)]])
    case.add_node(
        draw_quantized(case, np.uint8, batch, length, input_size),
        draw_weights(case, dtype, input_size, sum(sizes)),
        case.draw_floats(sum(sizes)),
        draw_scale(case) / 4,
        draw_scale(case, *parameter_shape),
        mask,
        case.draw_optional(draw_quantized(case, np.uint8)),
        case.draw_optional(draw_weights(case, dtype, *parameter_shape)),
        past,
        **attributes,
    )


@register("MultiHeadAttention", MICROSOFT)
def draw_multi_head_attention(case):
    batch, heads, length, kv_length, head_size, value_size = case.draw_list(6, 1, 4)
    layout = case.choice(["merged", "merged", "past", "heads"])
    value_size, past_length = (head_size, case.randint(0, 3)) if layout == "past" else (value_size, 0)
    keys_and_values = [case.draw_floats(batch, heads, kv_length, size) for size in (head_size, value_size)]
    has_present = layout == "past" or (layout == "merged" and case.draw_flag())
    case.add_node(
        case.draw_floats(batch, length, heads * head_size),
        *keys_and_values if layout == "heads" else map(merge_heads, keys_and_values),
        case.draw_optional(case.draw_floats(heads * (2 * head_size + value_size))),
        draw_key_mask(case, batch, length, past_length + kv_length),
        draw_score_bias(case, batch, heads, length, past_length + kv_length),
        *case.draw_floats(2, batch, heads, past_length, head_size) if layout == "past" else (),
        outputs=[True, has_present, has_present, case.draw_flag()],
        **draw_score_attributes(case, heads),
    )


@register("GroupQueryAttention", MICROSOFT)
def draw_grouped_attention(case):
    (batch, kv_heads, group_size), head_size = case.draw_list(3, 1, 2), 16
    phase = case.choice(["prompt", "decode", "continuation"])
    cache_kind = case.choice(["growing", "static", "shared", "sliding", *["absent"] * (phase == "prompt")])
    batch, length = 1 if phase == "continuation" else batch, 1 if phase == "decode" else case.randint(2, 5)
    heads, total_length = kv_heads * group_size, length + (0 if phase == "prompt" else case.randint(1, 9))
    lengths = np.full(batch, total_length, np.int32)
    if cache_kind != "sliding":
        lengths[1:] = case.draw_integers(1, total_length, batch - 1)
    causal = case.draw_option(None, 0) if cache_kind != "sliding" else None
    window = case.randint(1, 4) if cache_kind == "sliding" or (causal is None and case.draw_flag()) else None
    capacities = {"growing": total_length - length, "sliding": (window or 0) + case.randint(0, 3), "absent": 0}
    past = case.draw_floats(
        2, batch, kv_heads, capacities.get(cache_kind, total_length + case.randint(0, 3)), head_size
    )
    kv_length, do_rotary = 0 if cache_kind == "shared" else length, case.draw_option(0, 1, 1)
    operands = [case.draw_floats(batch, length, heads * head_size)]
    operands += list(case.draw_floats(2, batch, kv_length, kv_heads * head_size))
    if kv_length and case.draw_flag():
        operands = [np.concatenate(operands, -1), None, None]
    case.add_node(
        *operands,
        *(None, None) if cache_kind == "absent" else past,
        lengths - 1,
        np.int32(total_length),
        *case.draw_uniform(-1, 1, 2, 24, head_size // 2) if do_rotary else (None, None),
        case.draw_optional(case.draw_integers(0, 15, batch, length)),
        draw_score_bias(case, batch, heads, length, total_length),
        case.draw_optional(case.draw_floats(heads)),
        None,
        None,
        *case.draw_floats(2, head_size) if case.random() < 0.3 else (),
        outputs=[True] * 3,
        num_heads=heads,
        kv_num_heads=kv_heads,
        causal=causal,
        do_rotary=do_rotary,
        local_window_size=window,
        sliding_window_cache=1 if cache_kind == "sliding" else None,
        rotary_interleaved=case.draw_option(0, 1),
        scale=case.draw_option(0.0, 0.3),
        softcap=case.draw_option(0.0, 2.0),
        smooth_softmax=case.draw_option(0, 1),
        **{name: case.draw_option(0.1, 0.5) for name in ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")},
        kv_cache_bit_width=case.draw_option(0),
    )
    if cache_kind == "sliding":
        # ONNX Runtime leaves the rows after the last resident one uninitialized.
        capacity = past.shape[3]
        resident_count = min(total_length, window + (total_length - window) % (capacity - window + 1))
        case.select_specified = lambda outputs: [outputs[0], *(x[:, :, :resident_count] for x in outputs[1:])]


@register("EmbedLayerNormalization QEmbedLayerNormalization", MICROSOFT)
def draw_embedding_layer_norm(case):
    (batch, length), has_segments = case.draw_list(2, 1, 4), case.draw_flag()
    tokens, segments, positions = case.draw_integers(0, 5, 3, batch, length, dtype=np.int32)
    mask = case.draw_optional(np.int32(np.arange(length) < case.draw_integers(0, length, batch, 1)))
    indices, shapes = [tokens, segments if has_segments else None], [(6, 8), (6, 8), (6, 8), (8,), (8,)]

    def draw_parameters(draw):
        return [draw(shape) if has_segments or index != 2 else None for index, shape in enumerate(shapes)]

    if case.op_type == "EmbedLayerNormalization":
        parameters = draw_parameters(lambda shape: case.draw_floats(*shape))
        inputs = *parameters, mask, case.draw_option(positions, positions[:1])
    else:
        parameters = draw_parameters(lambda shape: draw_quantized(case, np.uint8, *shape))
        scales = draw_parameters(lambda _: draw_scale(case))
        inputs = *parameters, mask, *scales, *draw_parameters(lambda _: draw_quantized(case, np.uint8))
    case.add_node(*indices, *inputs, epsilon=case.draw_option(0.1), mask_index_type=case.draw_option(0, 1))


@register("CausalConvWithState")
def draw_causal_convolution(case):
    batch, channels, length, kernel_size = case.draw_list(4, 1, 4)
    case.add_node(
        case.draw_floats(batch, channels, length),
        case.draw_floats(channels, 1, kernel_size),
        case.draw_optional(case.draw_floats(channels)),
        case.draw_optional(case.draw_floats(batch, channels, kernel_size - 1)),
        activation=case.draw_option("silu", "swish"),
    )


@register("LinearAttention")
def draw_linear_attention(case):
    (batch, kv_heads, group_size), (length, key_size, value_size) = case.draw_list(3, 1, 2), case.draw_list(3, 1, 4)
    rule = case.choice(["linear", "gated", "delta", "gated_delta"])
    decay = case.draw_uniform(-1, 0, batch, length, kv_heads * case.choice([1, key_size]))
    case.add_node(
        *(
            case.draw_floats(batch, length, kv_heads * size) / 2
            for size in (group_size * key_size, key_size, value_size)
        ),
        case.draw_optional(case.draw_floats(batch, kv_heads, key_size, value_size)),
        decay if "gated" in rule else None,
        case.draw_uniform(0, 1, batch, length, case.choice([1, kv_heads])) if "delta" in rule else None,
        q_num_heads=kv_heads * group_size,
        kv_num_heads=kv_heads,
        update_rule=rule,
        scale=case.draw_option(0.3),
    )
