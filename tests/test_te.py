"""Tensor expressions, built as written and under the default schedule."""

import numpy as np
import pytest
import tilery
from tilery import te

RNG = np.random.default_rng(0)


def check_tensor(inputs, output, expected):
    """`inputs` pairs placeholders with their arrays."""
    func = te.create_prim_func([output, *inputs])
    assert tilery.structural_equal(tilery.parse(str(func)), func)
    for candidate in (func, tilery.auto_schedule(func)):
        out = np.full(expected.shape, 99, output.dtype)
        tilery.build(candidate)(out, *inputs.values())
        np.testing.assert_allclose(out, expected, rtol=2e-5, atol=2e-6)


def generate_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize("reduction_extent", [0, 1, 19])
def test_symbolic_matmul_matches_numpy(reduction_extent):
    n, m = te.var("n"), te.var("m")
    A, B, k = te.placeholder((n, m), name="A"), te.placeholder((m, 21), name="B"), te.reduce_axis(m)
    a, b = generate_normal(13, reduction_extent), generate_normal(reduction_extent, 21)
    check_tensor({A: a, B: b}, te.compute((n, 21), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k)), a @ b)


@pytest.mark.parametrize(
    ("reducer", "reference"), [(te.sum, np.sum), (te.prod, np.prod), (te.min, np.min), (te.max, np.max)]
)
def test_reducers_support_range_and_condition(reducer, reference):
    A, k, a = te.placeholder((5, 9)), te.reduce_axis((2, 9)), generate_normal(5, 9)
    expected = np.array([reference(a[i, 2 : i + 3]) for i in range(5)])
    check_tensor({A: a}, te.compute(5, lambda i: reducer(A[i, k], axis=k, where=k <= i + 2)), expected)


def test_custom_reducer_matches_numpy():
    A, k, a = te.placeholder((3, 40), np.uint8), te.reduce_axis(40), RNG.integers(0, 256, (3, 40), np.uint8)
    parity = te.comm_reducer(lambda x, y: x ^ y, lambda dtype: te.const(0, dtype))
    check_tensor({A: a}, te.compute(3, lambda i: parity(A[i, k], axis=k)), np.bitwise_xor.reduce(a, 1))


@pytest.mark.parametrize("steps", [1, 6])
def test_scan_supports_elementwise_and_reduction_stages(steps):
    n = te.var("n")
    X, W, state, k = te.placeholder((n, 4)), te.placeholder((4, 4)), te.placeholder((n, 4)), te.reduce_axis(4)
    mixed = te.compute((n, 4), lambda t, i: te.tanh(state[t - 1, i] + X[t, i]))
    step = te.compute((n, 4), lambda t, i: te.sum(mixed[t, k] * W[k, i], axis=k))
    x, w, expected = generate_normal(steps, 4), generate_normal(4, 4), [np.ones(4)]
    for row in x[1:]:
        expected.append(np.tanh(expected[-1] + row) @ w)
    check_tensor({X: x, W: w}, te.scan(te.compute((1, 4), lambda t, i: 1.0), step, state), np.array(expected))


def test_expressions_follow_numpy():
    A, J = te.placeholder(7), te.placeholder(7, "int32")
    a, index = generate_normal(7), np.array([3, -7, 0, 5, -1, 6, 2], np.int32)

    def compute_element(i):
        neighbour = te.if_then_else(te.all(i > 0, A[i - 1] > 0), A[i - 1], np.float32(2) ** A[i])
        return neighbour + A[J[i] % 7] * (J[i] // 2) - te.max(abs(A[i]), 0.5, i) + (J[i] == 0)

    before = np.append(0, a[:-1])
    expected = np.where(before > 0, before, 2**a) + a[index % 7] * (index // 2) + (index == 0)
    check_tensor(
        {A: a, J: index}, te.compute(7, compute_element), expected - np.maximum(np.maximum(abs(a), 0.5), np.arange(7))
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "exp2", "log", "log1p", "log2", "tanh", "sinh", "cosh", "sin", "cos", "tan", "atan"]
)
def test_native_math_is_within_a_few_ulp(name, dtype):
    wide = RNG.standard_normal(4000) * 2.0 ** RNG.integers(-40, 60, 4000)
    a = np.concatenate([wide, generate_normal(4000) * 30, [0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e-310]]).astype(
        dtype
    )
    A, out = te.placeholder(len(a), dtype), np.empty_like(a)
    tilery.build(tilery.auto_schedule(te.create_prim_func([A, getattr(te, name)(A)])))(a, out)
    with np.errstate(all="ignore"):
        expected = getattr(np, name.replace("atan", "arctan"))(a.astype(np.longdouble)).astype(dtype)
    np.testing.assert_array_max_ulp(out, expected, 4)


def test_the_deepest_expression_builds():
    A = te.placeholder(3)
    chain = te.compute(3, lambda i: sum((A[i] for _ in range(1000)), 0.5))
    check_tensor({A: np.arange(3, dtype=np.float32)}, chain, np.arange(3) * 1000 + 0.5)


def test_invalid_expression_error_names_cause():
    A, k = te.placeholder((4, 4), name="A"), te.reduce_axis(4)
    for action, message in [
        (lambda: A[0], "A has 2 axes"),
        (lambda: A[0, :], "expected a number"),
        (lambda: te.placeholder((-1,)), "not negative"),
        (lambda: te.placeholder(1, "float8"), "unknown dtype"),
        (lambda: te.compute((4, 4), lambda i: 0), "must take 2 indices"),
        (lambda: te.compute(4, lambda i: 1 if i > 0 else 0), "use te.if_then_else"),
        (lambda: te.compute(4, lambda i: te.sum(A[i, k], axis=k) / 4), "whole body"),
        (lambda: te.compute(4, lambda i: te.sum(A[i, 0], axis=te.reduce_axis(i))), "use where="),
        (lambda: te.compute(4, lambda i: sum(A[i, 0] for _ in range(2000))), "operations deep"),
        (lambda: te.create_prim_func([A + 1]), "not among"),
        (lambda: te.scan(te.placeholder((1, 4)), A + 1, A), "may not be earlier"),
        (lambda: tilery.build(te.create_prim_func([A, te.compute(4, lambda i: A[i, k])])), "nothing binds"),
        (lambda: te.compile([A], [te.compute(4, lambda i: A[i, i + 1])]), "out of bounds"),
        (lambda: te.compile([A], [te.compute(te.var("n"), lambda i: A[0, 0])]), "no input has size n"),
    ]:
        with pytest.raises(tilery.Error, match=message):
            action()
