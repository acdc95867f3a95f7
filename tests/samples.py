"""Small models with known answers, and ways to run programs that use them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parent.parent
CLASSIFIER = ROOT / "examples/service/model.onnx"


def parse_model(text, **weights):
    """`text` is a graph in ONNX's own syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def serialize_model(text, **weights):
    return parse_model(text, **weights).SerializeToString()


def generate_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


class Perceptron:
    """Two layers on any number of rows: large enough for its kernels to run in parallel."""

    def __init__(self, width=256, seed=0):
        self.first, self.second = generate_normal(64, width, seed=seed), generate_normal(width, 32, seed=seed + 1)
        text = "g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
        self.proto = parse_model(text, a=self.first, b=self.second)
        self.bytes = self.proto.SerializeToString()

    def save(self, directory, name="perceptron.onnx"):
        (directory / name).write_bytes(self.bytes)
        return directory / name

    def check_model(self, model, rows=37, seed=5):
        x = generate_normal(rows, 64, seed=seed)
        assert_close(model.run({"x": x})["y"], np.maximum(x @ self.first, 0) @ self.second)


ADD = serialize_model("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }")
SUM_OVER_GIVEN_AXES = serialize_model(
    "g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }"
)
COUNT_WHILE = serialize_model("""
    g (float step) => (float total) <float zero = {0}, float limit = {100}, bool yes = {1}> {
        total = Loop("", yes, zero) <body = b (int64 i, bool go, float before) => (bool again, float after) {
            after = Add(before, step)
            again = Less(after, limit)
        }>
    }""")
"""Never ends for a step of zero."""


def classify_reference(features):
    """What the example service's model computes."""
    weights, bias = map(onnx.numpy_helper.to_array, onnx.load(CLASSIFIER).graph.initializer)
    exponentials = np.exp(np.asarray(features, np.float32) @ weights + bias)
    return exponentials / exponentials.sum(-1, keepdims=True)


def build_python_command(source, *arguments):
    prelude = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import numpy as np, tilery\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]


def run_command(command, **keywords):
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_python(source, *arguments, **keywords):
    """Runs `source` in a new process that has imported `sys`, `np` and `tilery`, and returns what it prints."""
    return run_command(build_python_command(source, *arguments), **keywords)
