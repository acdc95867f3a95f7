"""The operators that ONNX Runtime's optimizer and quantizer write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_text import assert_matches_onnxruntime, parse_model

RNG = np.random.default_rng(0)


def generate_floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def generate_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


OPERANDS = {
    "x": generate_floats(2, 5, 8),
    "other": generate_floats(2, 5, 8),
    "longer": generate_floats(2, 7, 8),
    "matrix": generate_floats(8, 8),
    "gain": generate_floats(8),
    "bias": generate_floats(8),
    "image": generate_floats(1, 2, 5, 8),
    "kernel": generate_floats(2, 2, 1, 1),
    "qkv": generate_floats(8, 24) / 3,
    "qkv_bias": generate_floats(24),
    "ends": np.int32([3, 5]),
    "ends_starts": np.int32([4, 5, 1, 0]),
    "flags": np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]),
    "past": generate_floats(2, 2, 2, 3, 4),
    "past_half": generate_floats(2, 2, 3, 4),
    "extra": generate_floats(1, 2, 5, 5),
    "tokens": np.int32([[1, 7, 3, 0, 2], [4, 4, 6, 5, 1]]),
    "right_padded": np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]),
    "angles": generate_floats(9, 2),
    "first": np.int64([3]),
    "q": generate_bytes(2, 5, 8),
    "q_other": generate_bytes(2, 5, 8),
    "q_image": generate_bytes(1, 4, 5, 3),
    "q_matrix": generate_bytes(8, 8),
    "q_qkv": generate_bytes(8, 24),
    "sums": np.arange(8, dtype=np.int32) * 100,
    "chosen": generate_floats(2, 5, 8) > 0,
    "scale": np.array(0.013, np.float32),
    "wide": np.array(0.031, np.float32),
    "fine": np.array(1 / 256, np.float32),
    "scales": abs(generate_floats(8)) / 50,
    "zero": np.array(121, np.uint8),
    "nought": np.array(0, np.uint8),
    "long_rows": generate_floats(3, 40),
    "nibbles": generate_bytes(8, 3, 8),
    "block_scales": generate_floats(24),
    "block_zeros": generate_bytes(16),
    "q_row": generate_bytes(8),
    "wide_rows": generate_floats(1, 5, 64),
    "narrow_rows": generate_floats(1, 5, 32),
    "packed_rows": generate_floats(1, 5, 128),
    "next_row": generate_floats(2, 1, 128),
    "cache": generate_floats(2, 2, 3, 16),
    "one_cache": generate_floats(1, 2, 3, 16),
    "turns": generate_floats(9, 8),
    "at_4": np.int32([4]),
    "at_7": np.int32([7]),
    "uneven": np.int32([3, 1]),
    "four": np.array(4, np.int32),
    "five": np.array(5, np.int32),
    "eight": np.array(8, np.int32),
}
GROUPED = "GroupQueryAttention<num_heads=4, kv_num_heads=2"


def check_operator(call, outputs, tolerance):
    names = [name.strip() for name in call[call.rindex("(") + 1 : -1].split(",")]
    operands = {name: OPERANDS[name] for name in names if name}
    model = parse_model(f"() => () {{ {outputs} = com.microsoft.{call} }}", **operands)
    for name in filter(None, outputs.replace(" ", "").split(",")):
        model.graph.output.add().name = name
    assert_matches_onnxruntime(model, {}, tolerance=tolerance)


@pytest.mark.parametrize(
    ("call", "outputs"),
    [
        ("Gelu(x)", "y"),
        ("BiasGelu(x, bias)", "y"),
        ("FastGelu(x, bias)", "y"),
        ("QuickGelu(x)", "y"),
        ("FusedMatMul<transB=1, alpha=0.5>(x, longer)", "y"),
        ("FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, other)", "y"),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.1>(matrix, matrix, bias)', "y"),
        ('FusedConv<activation="Clip", activation_params=[-0.5, 1.0]>(image, kernel, , image)', "y"),
        ("SkipLayerNormalization(x, other, gain, bias, bias)", "y, , , total"),
        ("SkipSimplifiedLayerNormalization(x, other, gain)", "y, , , total"),
        (
            "EmbedLayerNormalization(tokens, flags, matrix, matrix, matrix, gain, bias, right_padded)",
            "y, lengths, total",
        ),
        (
            "QEmbedLayerNormalization(tokens, flags, q_matrix, q_matrix, q_matrix, q_row, q_row, right_padded,"
            " scale, wide, fine, scale, wide, zero, nought, zero, nought, zero)",
            "y, lengths",
        ),
        ("Attention<num_heads=2>(x, qkv, qkv_bias, ends)", "y"),
        ("Attention<num_heads=2>(x, qkv, qkv_bias, ends_starts)", "y"),
        ("Attention<num_heads=2, scale=0.3>(x, qkv, qkv_bias, flags, , extra)", "y"),
        ("Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>(x, qkv, qkv_bias)", "y"),
        ("Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, , past)", "y, present"),
        ("QAttention<num_heads=2>(q, q_qkv, qkv_bias, scale, fine, ends, zero, zero)", "y"),
        ("MultiHeadAttention<num_heads=2>(x, longer, longer, qkv_bias)", "y"),
        ("MultiHeadAttention<num_heads=2>(x, other, other, , flags, extra)", "y"),
        (
            "MultiHeadAttention<num_heads=2, unidirectional=1>(x, other, x, , , , past_half, past_half)",
            "y, keys, values",
        ),
        (f"{GROUPED}>(wide_rows, narrow_rows, narrow_rows, , , at_4, five)", "y, keys, values"),
        (
            f"{GROUPED}, do_rotary=1>(packed_rows, , , one_cache, one_cache, at_7, eight, turns, turns)",
            "y, keys, values",
        ),
        (
            f"{GROUPED}, local_window_size=2, softcap=3.0>(packed_rows, , , one_cache, one_cache, at_7, eight)",
            "y, keys, values",
        ),
        (f"{GROUPED}, do_rotary=1>(next_row, , , cache, cache, uneven, four, turns, turns)", "y, keys, values"),
        ("RotaryEmbedding<interleaved=1>(x, first, angles, angles)", "y"),
        ("MatMulIntegerToFloat(q, q_matrix, scale, scales, zero, zero, bias)", "y"),
        ("DynamicQuantizeMatMul(x, q_matrix, scales, zero, bias)", "y"),
        ("QGemm<transB=1, alpha=0.5>(q_matrix, scale, zero, q_matrix, wide, zero, sums)", "y"),
        ("MatMulNBits<K=40, N=8, bits=4, block_size=16>(long_rows, nibbles, block_scales)", "y"),
        ("MatMulNBits<K=40, N=8, bits=4, block_size=16>(long_rows, nibbles, block_scales, block_zeros, , bias)", "y"),
        ("DequantizeLinear(q, scale, zero)", "y"),
    ],
)
def test_float_results_match_onnxruntime(call, outputs):
    check_operator(call, outputs, tolerance=5e-5)


@pytest.mark.parametrize(
    "call",
    [
        "QuantizeLinear(x, scale, zero)",
        "QLinearAdd(q, scale, zero, q_other, wide, zero, wide, zero)",
        "QLinearMul(q, scale, zero, q_other, scale, zero, wide, zero)",
        "QLinearSigmoid(q, wide, zero, fine, nought)",
        "QLinearLeakyRelu<alpha=0.2>(q, scale, zero, wide, zero)",
        "QLinearSoftmax<opset=13>(q, wide, zero, fine, nought)",
        "QLinearGlobalAveragePool<channels_last=1>(q_image, wide, zero, scale, zero)",
        "QLinearAveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>(q_image, scale, zero, wide, zero)",
        "QLinearConcat<axis=1>(wide, zero, q, scale, zero, q_other, wide, zero)",
        "QLinearWhere(chosen, q, scale, zero, q_other, wide, zero, wide, zero)",
        "QGemm(q_matrix, scale, zero, q_matrix, fine, zero, sums, wide, zero)",
    ],
)
def test_quantized_results_differ_by_at_most_a_rounding(call):
    check_operator(call, "y", tolerance=1)
