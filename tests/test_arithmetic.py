"""Every operator of script on every dtype: native code, scalar and vector, against the interpreter."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import tilery

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
ORDER = ["a < b", "a <= b", "a == b", "a != b", "T.Select(a > b, a, b)", "a if a >= b else b"]
BITS = ["a & b", "a | b", "a ^ b", "~a", "T.min(a, b)", "T.max(a, b)"]
RING = ["a + b", "a - b", "a * b", "-a", "abs(a)"]
DIVISIONS = [f"{form} if b != 0 else a" for form in ("a // b", "a % b", "T.truncdiv(a, b)", "T.truncmod(a, b)")]
ROUNDING = ["a / b", "T.fmod(a, b)", "T.sqrt(a)", "T.floor(a)", "T.ceil(a)", "T.round(a)", "T.trunc(a)", "T.isnan(a)"]
# The sign of a zero that min or max gives is unspecified.
EXTREMES = ["abs(T.min(a, b))", "abs(T.max(a, b))", "abs(T.min(a, 2))", "abs(T.max(a, -2))"]


def get_edge_cases(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max]
        return np.array([value for value in values if value >= limits.min], dtype)
    limits = ml_dtypes.finfo(dtype)
    values = [0, 0.1, 0.5, 1, 2.5, 3, 255.5, 60000, limits.smallest_subnormal, limits.max, np.inf, np.nan]
    return np.array([sign * float(value) for value in values for sign in (1, -1)], dtype)


def get_expressions(dtype):
    if dtype == "bool":
        return [*ORDER, *BITS, "a and not b", "a or b"]
    if dtype in INTEGERS:
        return [*ORDER, *BITS, *RING, *DIVISIONS, "a << b", "a >> b", "a // 3", "a % 4", "a >> 2"]
    return [*ORDER, *RING, *ROUNDING, *EXTREMES]


@pytest.mark.parametrize("loop", ["range", "T.vectorized"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_code_agrees_with_the_interpreter(dtype, loop):
    pairs = np.array(list(itertools.product(get_edge_cases(dtype), repeat=2)), dtype).T.copy()
    count = pairs.shape[1]
    results = [(expression, dtype) for expression in get_expressions(dtype)] + [
        (f"T.Cast('{to}', a)", to) for to in DTYPES
    ]
    params = ", ".join(f"R{index}: T.Buffer({count}, '{to}')" for index, (_, to) in enumerate(results))
    lines = [f"def f(X: T.Buffer((2, {count}), '{dtype}'), {params}):", f" for i in {loop}({count}):"]
    lines += ["  a = X[0, i]", "  b = X[1, i]", *(f"  R{index}[i] = {text}" for index, (text, _) in enumerate(results))]
    func = tilery.parse("\n".join(lines))
    assert tilery.structural_equal(tilery.parse(str(func)), func)

    native, interpreted = ([np.zeros(count, to) for _, to in results] for _ in range(2))
    tilery.build(func)(pairs, *native)
    tilery.interpret(func, pairs, *interpreted)
    for (expression, _), actual, expected in zip(results, native, interpreted, strict=True):
        # As text, all NaNs are alike and the two zeros differ.
        assert list(map(repr, actual.tolist())) == list(map(repr, expected.tolist())), expression
