"""Each kernel reports its rule, and no architecture of the benchmarks falls back to a naive schedule."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_text import generate_normal, parse_model
from samples import Perceptron, run_command

TILERY = [sys.executable, "-m", "tilery"]
ATTENTION = """
    q = MatMul(tokens, wq)  k = MatMul(tokens, wk)  v = MatMul(tokens, wv)
    q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4)  kt = Transpose<perm=[0, 2, 3, 1]>(k4)  vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    scores = MatMul(qt, kt)  probabilities = Softmax(scores)  mixed = MatMul(probabilities, vt)
    mixed_t = Transpose<perm=[0, 2, 1, 3]>(mixed)  merged = Reshape(mixed_t, hidden)
    residual = Add(merged, tokens)  normalized = LayerNormalization(residual, gamma)
    expanded = MatMul(normalized, wf)  y = Gelu(expanded)
"""


def build_transformer(inputs, embedding, **constants):
    weights = {name: generate_normal(64, 64) + index for index, name in enumerate(["wq", "wk", "wv", "wf"])}
    shapes = {"heads": np.array([0, 0, 2, 32]), "hidden": np.array([0, 0, 64])}
    text = f"({inputs}) => (float[] y) {{ {embedding} {ATTENTION} }}"
    return parse_model(text, gamma=generate_normal(64), **weights, **shapes, **constants)


def build_resnet():
    """Also the layers of VGG."""
    text = """(float[1, 3, 56, 56] x) => (float[1, 10] y) {
        stem = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, w0)  active = Relu(stem)
        pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(active)
        branch = Conv<pads=[1, 1, 1, 1]>(pooled, w1)  residual = Add(branch, pooled)
        projected = Conv<strides=[2, 2]>(residual, w2)  mean = GlobalAveragePool(projected)
        features = Flatten(mean)  y = Gemm(features, w3)
    }"""
    return parse_model(
        text,
        w0=generate_normal(32, 3, 7, 7),
        w1=generate_normal(32, 32, 3, 3),
        w2=generate_normal(48, 32, 1, 1),
        w3=generate_normal(48, 10),
    )


def build_mobilenet():
    """Also the block of EfficientNet."""
    text = """(float[1, 16, 28, 28] x) => (float[1, 24, 14, 14] y) {
        expanded = Conv(x, w0)  active = HardSwish(expanded)
        depthwise = Conv<group=72, strides=[2, 2], pads=[2, 2, 2, 2]>(active, w1)
        mean = GlobalAveragePool(depthwise)  squeezed = Conv(mean, w2)  gate = Sigmoid(squeezed)
        excited = Mul(depthwise, gate)  y = Conv(excited, w3)
    }"""
    return parse_model(
        text,
        w0=generate_normal(72, 16, 1, 1),
        w1=generate_normal(72, 1, 5, 5),
        w2=generate_normal(72, 72, 1, 1),
        w3=generate_normal(24, 72, 1, 1),
    )


def build_text_detector():
    text = """(float[n, 3, h, w] x) => (float[] y) {
        features = Conv(x, w0)  lateral = Conv(features, w1)  both = Concat<axis=1>(features, lateral)
        upsampled = Resize(both, "", scales)  logits = ConvTranspose<strides=[2, 2]>(upsampled, w2)  y = Sigmoid(logits)
    }"""
    scales = np.float32([1, 1, 2, 2])
    return parse_model(
        text,
        w0=generate_normal(24, 3, 1, 1),
        w1=generate_normal(8, 24, 1, 1),
        w2=generate_normal(32, 8, 2, 2),
        scales=scales,
    )


def build_vision_transformer():
    """Whisper's encoder differs in the rank of its convolutions."""
    embedding = """
        patches = Conv<strides=[8, 8]>(x, w0)  flat = Reshape(patches, sequence)
        unplaced = Transpose<perm=[0, 2, 1]>(flat)  tokens = Add(unplaced, positions)
    """
    constants = {
        "w0": generate_normal(64, 3, 8, 8),
        "sequence": np.array([1, 64, 49]),
        "positions": generate_normal(49, 64),
    }
    return build_transformer("float[1, 3, 56, 56] x", embedding, **constants)


def build_text_encoder():
    return build_transformer("int64[batch, length] ids", "tokens = Gather(table, ids)", table=generate_normal(100, 64))


def build_quantized_encoder():
    text = """(float[batch, length, 64] x) => (float[] y) {
        quantized, scale, zero_point = DynamicQuantizeLinear(x)  integers = MatMulInteger(quantized, w, zero_point)
        floats = Cast<to=1>(integers)  y = Mul(floats, scale)
    }"""
    return parse_model(text, w=(generate_normal(64, 96) * 15).astype(np.int8))


def build_low_bit_decoder():
    text = """(float[length, 64] x) => (float[] y) {
        y = com.microsoft.MatMulNBits<K=64, N=48, bits=4, block_size=32, accuracy_level=4>(x, w, scales)
    }"""
    return parse_model(text, w=np.abs(generate_normal(48, 2, 16) * 50).astype(np.uint8), scales=generate_normal(96))


def build_voice_detector():
    text = """(float[1, 1, 576] x) => (float[] y) {
        spectrum = Conv<strides=[64]>(x, w0)  magnitude = Abs(spectrum)  frames = Transpose<perm=[2, 0, 1]>(magnitude)
        y = LSTM<hidden_size=16>(frames, w1, w2)
    }"""
    return parse_model(
        text, w0=generate_normal(34, 1, 128), w1=generate_normal(1, 64, 34), w2=generate_normal(1, 64, 16)
    )


def build_vocoder():
    text = """(float[1, 32, length] x) => (float[] y) {
        durations = CumSum(x, axis)  upsampled = ConvTranspose<strides=[4], pads=[2, 2]>(durations, w0)
        active = LeakyRelu(upsampled)  branch = Conv<dilations=[3], pads=[6, 6]>(active, w1)  y = Add(branch, upsampled)
    }"""
    return parse_model(text, axis=np.array(2), w0=generate_normal(32, 32, 8), w1=generate_normal(32, 32, 5))


def build_constant_matmul():
    text = "(float[24, 32] x) => (float[24, 32] y) { constant = MatMul(a, b)  y = Add(constant, x) }"
    return parse_model(text, a=generate_normal(24, 16), b=generate_normal(16, 32))


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90"])
@pytest.mark.parametrize(
    ("build_model", "expected_cpu_rule"),
    [
        (build_resnet, "winograd"),
        (build_mobilenet, "reduction"),
        (build_text_detector, "gemm"),
        (build_vision_transformer, "attention"),
        (build_text_encoder, "attention"),
        (build_quantized_encoder, "gemm"),
        (build_low_bit_decoder, "low-bit-gemm"),
        (build_voice_detector, "gemm"),
        (build_vocoder, "winograd"),
        (build_constant_matmul, "elementwise"),
    ],
)
def test_no_architecture_has_a_fallback(build_model, expected_cpu_rule, target, tmp_path):
    onnx.save(build_model(), tmp_path / "model.onnx")
    options = ["--emit", "ir", "-o", tmp_path, "--target", target, "--threads", "2", "--json"]
    report = json.loads(run_command([*TILERY, "compile", tmp_path / "model.onnx", *options]))
    assert report["fallbacks"] == []
    assert target == "sm_90" or expected_cpu_rule in report["rules"]


def test_the_profile_names_each_rule(tmp_path):
    command = [*TILERY, "bench", Perceptron().save(tmp_path), "--profile", "--seconds", "0", "--json"]
    launches = json.loads(run_command(command))["launches"]
    assert [(launch["rule"], launch["fallback"]) for launch in launches] == [("gemm", None)] * 2


@pytest.mark.parametrize(("log_level", "is_logged"), [("", True), ("off", False)])
def test_a_fallback_is_logged_with_its_reason(log_level, is_logged):
    # No rule takes a reduction that starts from another value than its identity.
    script = """
@T.prim_func
def offset_sums(A: T.Buffer((8, 32), "float32"), B: T.Buffer((8,), "float32")):
    for i, k in T.grid(8, 32):
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = T.float32(1)
            B[vi] = B[vi] + A[vi, vk]
"""
    command = [sys.executable, "-c", f"import tilery; tilery.auto_schedule(tilery.parse({script!r}))"]
    result = subprocess.run(command, env=os.environ | {"TILERY_LOG": log_level}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("the reduction B has no elementwise epilogue" in result.stderr) == is_logged
