"""`tilery.ops` against NumPy, as kernels and as compiled networks."""

import math

import numpy as np
import pytest
import tilery
from numpy.lib.stride_tricks import sliding_window_view
from tilery import ops, te

RNG = np.random.default_rng(0)
ARRAYS = {
    name: RNG.standard_normal(shape, np.float32)
    for name, shape in dict(x=(2, 4, 7, 5), w=(6, 4, 3, 3), d=(4, 2, 3, 3), c=(4,), a=(3, 5), b=(5, 7)).items()
} | {"i": np.array([2, 0, 2], np.int64)}


def extract_patches(x, size, stride, margin=0, fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), (margin, margin), (margin, margin)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def compute_conv_reference(x, w, stride=1):
    return np.einsum("nchwij,fcij->nfhw", extract_patches(x, 3, stride, 1), w)


def compute_softmax_reference(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def assign_copy(x, where, values):
    result = x.copy()
    result[where] = values
    return result


def expand_channels(c):
    return c[:, None, None]


def apply_in_blocked_layout(x, operator):
    return ops.layout_transform(operator(ops.layout_transform(x, "NCHW", "NCHW2c")), "NCHW2c", "NCHW")


# Each case names the arrays that it takes.
CASES = {
    "relu": (lambda a: ops.relu(a, 0.5) + ops.relu6(9 * a), lambda a: np.maximum(a, 0.5) + np.clip(9 * a, 0, 6)),
    "leaky_relu": (lambda a: ops.leaky_relu(a, 0.2), lambda a: np.where(a < 0, 0.2 * a, a)),
    "prelu": (lambda x, c: ops.prelu(x, c), lambda x, c: np.where(x < 0, expand_channels(c) * x, x)),
    "gelu": (lambda a: ops.gelu(a), lambda a: a * (1 + np.vectorize(math.erf)(a / 2**0.5)) / 2),
    "select": (lambda a: ops.select(ops.equal(a > 0, a > 1), a, 2), lambda a: np.where((a > 0) == (a > 1), a, 2)),
    "dropout": (lambda a: ops.dropout(a, 0.25, "downgrade_in_infer"), lambda a: a * 0.75),
    "softmax": (
        lambda x: ops.softmax(x, 1) + ops.log_softmax(x),
        lambda x: compute_softmax_reference(x, 1) + np.log(compute_softmax_reference(x, -1)),
    ),
    "standardize": (lambda a: ops.standardize(a, epsilon=0), lambda a: ((a.T - a.mean(1)) / a.std(1)).T),
    "rms_norm": (lambda a: ops.rms_norm(a, 0, 0), lambda a: a / np.sqrt((a * a).mean(0))),
    "batch_norm": (
        lambda x, c: apply_in_blocked_layout(x, lambda x: ops.batch_norm(x, c, -c, 2 * c, c * c, 1, "NCHW2c")),
        lambda x, c: (x - expand_channels(2 * c)) * expand_channels(c / np.sqrt(c * c + 1)) - expand_channels(c),
    ),
    "conv": (lambda x, w: ops.conv(x, w, strides=2, padding=1), lambda x, w: compute_conv_reference(x, w, 2)),
    "conv_nhwc": (
        lambda x, w: ops.conv(ops.transpose(x, [0, 2, 3, 1]), w, padding="same", layout="NHWC"),
        lambda x, w: compute_conv_reference(x, w).transpose(0, 2, 3, 1),
    ),
    "winograd_conv": (lambda x, w: ops.winograd_conv(x, w, padding=1), compute_conv_reference),
    "depthwise_conv": (
        lambda x, d: ops.depthwise_conv(x, d),
        lambda x, d: np.einsum("nchwij,cmij->ncmhw", extract_patches(x, 3, 1), d).reshape(2, 8, 5, 3),
    ),
    "conv_transpose": (
        lambda x, d: ops.conv_transpose(x, d, padding=1),
        lambda x, d: compute_conv_reference(x, d.transpose(1, 0, 2, 3)[..., ::-1, ::-1]),
    ),
    "max_pool": (lambda x: ops.max_pool(x, 2), lambda x: extract_patches(x, 2, 2).max((4, 5))),
    "avg_pool": (
        lambda x: ops.avg_pool(x, 3, strides=1, padding=1),
        lambda x: np.nanmean(extract_patches(x, 3, 1, 1, np.nan), (4, 5)),
    ),
    "adaptive_pool": (
        lambda x: ops.adaptive_pool(x, (2, 1), "max") + ops.global_pool(x),
        lambda x: (np.stack([x[:, :, :4], x[:, :, 3:]], 2).max((3, 4)) + x.mean((2, 3))[..., None])[..., None],
    ),
    "pad": (lambda a: ops.pad(a, [(1, 0), (2, 3)], "reflect"), lambda a: np.pad(a, [(1, 0), (2, 3)], "reflect")),
    "matmul": (lambda a, b: ops.matmul(b, a, transpose_a=True, transpose_b=True, alpha=2), lambda a, b: 2 * (a @ b).T),
    "packed": (lambda a, b: ops.matmul_packed(a, ops.pack_matmul_operand(b, 4), 7), lambda a, b: a @ b),
    "mul": (lambda x, b: ops.mul(x, b, 3), lambda x, b: x @ b),
    "einsum": (lambda a, b: ops.einsum("ij,jk->ki", a, b), lambda a, b: (a @ b).T),
    "reductions": (
        lambda a: ops.sum(a) + ops.prod(a, 0) + ops.min(a, 1, True) * ops.max(a, [0]) + ops.mean(a, -1, True),
        lambda a: a.sum() + a.prod(0) + a.min(1)[:, None] * a.max(0) + a.mean(1)[:, None],
    ),
    "argmax": (lambda a: ops.argmax(a, 1) * 9 + ops.argmin(a, 1), lambda a: a.argmax(1) * 9 + a.argmin(1)),
    "cumsum": (lambda a: ops.cumsum(a, 1), lambda a: a.cumsum(1)),
    "reshape": (lambda x: ops.reshape(ops.flatten(x, 2), (-1, 10)), lambda x: x.reshape(-1, 10)),
    "squeeze": (lambda a: ops.squeeze(ops.unsqueeze(a, [0, 2]), 0), lambda a: a[:, None]),
    "tile": (lambda c: ops.tile(ops.broadcast_to(c, (3, 4)), (1, 2)), lambda c: np.tile(c, (3, 2))),
    "reverse": (lambda a: ops.reverse(ops.transpose(a), 0), lambda a: a.T[::-1]),
    "concat": (lambda b: ops.concat(ops.split(b, [2, 5], 1)[::-1], 1), lambda b: np.roll(b, -2, 1)),
    "stack": (lambda x: ops.stack(ops.split(x, 2, 1), 2), lambda x: np.stack(np.split(x, 2, 1), 2)),
    "slice": (lambda x: ops.slice(x, np.s_[-1, 1:, ::-2, 3]), lambda x: x[-1, 1:, ::-2, 3]),
    "slice_assign": (
        lambda b, c: ops.slice_assign(b, np.s_[1, ::2], c),
        lambda b, c: assign_copy(b, np.s_[1, ::2], c),
    ),
    "gather": (lambda a, i: ops.gather(a, i, 1), lambda a, i: a[:, i]),
    "scatter_assign": (lambda a, i: ops.scatter_assign(a, i, -a), lambda a, i: assign_copy(a, i, -a)),
    "scatter_add": (lambda a, i: ops.scatter_add(a, i, a), lambda a, i: a + np.eye(3)[i].T @ a),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_numpy(name):
    operator, reference = CASES[name]
    arrays = {name: ARRAYS[name] for name in operator.__code__.co_varnames}
    inputs = [te.placeholder(array.shape, array.dtype, name) for name, array in arrays.items()]
    result, expected = operator(*inputs), reference(*arrays.values())
    assert result.shape == expected.shape
    out = np.empty(result.shape, result.dtype)
    tilery.build(te.create_prim_func([*inputs, result]))(*arrays.values(), out)
    for actual in (out, te.compile(inputs, {"y": result}).run(arrays)["y"]):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_network_with_dynamic_batch_compiles_once(tmp_path):
    w, dense = ARRAYS["w"], RNG.standard_normal((6, 3), np.float32)
    x = te.placeholder((te.var("batch"), 4, 7, 5), name="x")
    features = ops.relu(ops.conv(x, te.constant(w), padding=1))
    squashed = te.compute(features.shape, lambda *indices: te.tanh(features[indices]))
    model = te.compile([x], {"scores": ops.softmax(ops.flatten(ops.global_pool(squashed)) @ te.constant(dense))})
    model.save(tmp_path / "network.tilery")
    for runner, batch in [(model, 1), (model, 5), (tilery.load(tmp_path / "network.tilery"), 3)]:
        pixels = RNG.standard_normal((batch, 4, 7, 5), np.float32)
        expected = compute_softmax_reference(
            np.tanh(np.maximum(compute_conv_reference(pixels, w), 0)).mean((2, 3)) @ dense, 1
        )
        np.testing.assert_allclose(runner.run({"x": pixels})["scores"], expected, rtol=1e-4)


def test_invalid_operands_are_rejected():
    a = te.placeholder((3, 5))
    for action in [
        lambda: a @ a,
        lambda: ops.reshape(a, (-1, 4)),
        lambda: ops.split(a, 2),
        lambda: ops.slice(a, 3),
        lambda: a & a,
        lambda: ops.softmax(a, 2),
        lambda: ops.relu(np.ones(3)),
    ]:
        with pytest.raises(tilery.InputError):
            action()
