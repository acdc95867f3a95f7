"""Calls into shared libraries: a user's own, OpenBLAS and oneDNN."""

import numpy as np
import pytest
import tilery
from samples import assert_close, generate_normal, run_command, run_python
from tilery import ops, te, vendor

SOURCE = """
#include <stdint.h>
void running_sum(const float *x, float *y, int64_t count, float scale, double start, int32_t step) {
    for (int64_t i = 0; i < count; i++) y[i] = start += scale * x[i] + step;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "libsums.so"
    run_command(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=SOURCE)
    return str(path)


def build_extern_pipeline(library, size=None, symbol="running_sum"):
    """An input, and a result that has generated code before and after the call."""
    n = size or te.var("n")
    x = te.placeholder((n,), name="x")
    squares = te.compute((n,), lambda i: x[i] * x[i], name="squares")
    numbers = [n, 0.5, te.const(3, "float64"), te.const(-1, "int32")]
    sums = te.extern((n,), library, symbol, lambda output: [squares, output, *numbers], name="sums")
    return x, te.compute((n,), lambda i: sums[i] + squares[i], name="y")


def check_func(func, size):
    x, y = generate_normal(size), np.empty(size, np.float32)
    tilery.build(func)(x, y)
    assert_close(y, compute_expected(x))


def compute_expected(x):
    return 3 + np.cumsum(0.5 * x * x - 1, dtype=np.float64) + x * x


@pytest.mark.parametrize(("declared", "size"), [(None, 0), (None, 50_000), (7, 7), (50_000, 50_000)])
def test_extern_call_runs_inside_func(library, declared, size):
    func = te.create_prim_func(build_extern_pipeline(library, declared))
    parsed = tilery.parse(str(func))
    assert tilery.structural_equal(func, parsed)
    for form in func, parsed, tilery.auto_schedule(func), tilery.merge_funcs([func]):
        check_func(form, size)


def test_a_call_inside_a_graph_is_saved_with_it(library, tmp_path):
    x, y = build_extern_pipeline(library)
    model = te.compile([x], [y])
    assert_close(model.run({"x": generate_normal(1000)})["y"], compute_expected(generate_normal(1000)))
    model.save(tmp_path / "m.tilery")
    source = "print(tilery.load(sys.argv[1]).run({'x': np.float32([2])})['y'])"
    assert run_python(source, tmp_path / "m.tilery") == "[8.]\n"
    # What is opened as ONNX never runs as a program, so it can call nothing.
    with pytest.raises(tilery.Error):
        tilery.compile((tmp_path / "m.tilery").read_bytes())


def test_schedule_preserves_extern_call_buffers(library):
    s = tilery.Schedule(te.create_prim_func(build_extern_pipeline(library, 64)))
    squares, y = s.get_block("squares"), s.get_block("y")
    outer, inner = s.split(s.get_loops(y)[0], [None, 8])
    for step in (
        lambda: s.compute_inline(squares),
        lambda: s.compute_at(squares, outer),
        lambda: s.reverse_compute_at(y, s.get_loops(squares)[0]),
        lambda: s.transform_layout(squares, ("write", 0), lambda i: [i % 8, i // 8]),
    ):
        with pytest.raises(tilery.ScheduleError):
            step()
    s.cache_write(squares, 0, "local")
    s.parallel(outer)
    s.vectorize(inner)
    check_func(s.func, 64)


def test_missing_library_or_symbol_is_named(library):
    x, y = build_extern_pipeline("libabsent.so")
    with pytest.raises(tilery.FileError, match=r"libabsent\.so"):
        te.compile([x], [y])
    with pytest.raises(tilery.UnsupportedError, match=r'libsums\.so" has no "absent"'):
        tilery.build(te.create_prim_func(build_extern_pipeline(library, symbol="absent")))
    a = te.placeholder((2, 2))
    for result, symbol in (
        (vendor.matmul(a, a, library=library), "cblas_"),
        (vendor.softmax(a, library=library), "dnnl_"),
    ):
        with pytest.raises(tilery.UnsupportedError, match=symbol):
            te.compile([a], [result])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('for i in range(4): T.call_extern("l", "f", T.output(B))', "top level"),
        ('T.call_extern("l", "f", T.input(B), T.output(B))', "only once"),
        ('T.call_extern("l", "f", T.output(B), A[0])', "read no memory"),
        ('T.call_extern("", "f", T.output(B))', "not the name"),
    ],
)
def test_malformed_calls_are_refused(body, reason):
    with pytest.raises(tilery.Error, match=reason):
        tilery.build(tilery.parse(f"@T.prim_func\ndef f(A: T.Buffer((4,)), B: T.Buffer((4,))):\n    {body}"))


def test_interpreter_rejects_extern_calls(library):
    with pytest.raises(tilery.Error, match="running_sum"):
        tilery.interpret(te.create_prim_func(build_extern_pipeline(library)), generate_normal(3), generate_normal(3))


def assert_vendor_matches(shapes, theirs, ours):
    """Compares two tensor expressions inside one graph, where the planner has chosen the layouts around them."""
    inputs = [te.placeholder(shape, name=f"x{number}") for number, shape in enumerate(shapes)]
    operands = [x * 2.0 for x in inputs]
    model = te.compile(inputs, {"theirs": theirs(*operands) + 1.0, "ours": ours(*operands) + 1.0})
    outputs = model.run({f"x{number}": generate_normal(*shape, seed=number) for number, shape in enumerate(shapes)})
    assert_close(outputs["theirs"], outputs["ours"])


@pytest.mark.parametrize(
    ("a", "b", "transpose_a", "transpose_b"),
    [
        ((33, 70), (70, 19), False, False),
        ((70, 33), (19, 70), True, True),
        ((3, 5, 7), (3, 9, 7), False, True),
        ((1, 7, 5), (3, 7, 9), True, False),
        ((3, 5, 7), (7, 1), False, False),
        ((5, 0), (0, 9), False, False),
        ((0, 5, 7), (1, 7, 9), False, False),
    ],
)
def test_cblas_agrees(a, b, transpose_a, transpose_b):
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "alpha": 0.75}
    assert_vendor_matches([a, b], lambda a, b: vendor.matmul(a, b, **options), lambda a, b: ops.matmul(a, b, **options))


@pytest.mark.parametrize(
    ("x", "weights", "options"),
    [
        ((1, 16, 14, 14), (32, 16, 3, 3), {"padding": 1}),
        ((2, 6, 11, 9), (4, 3, 3, 2), {"groups": 2, "strides": (2, 1), "dilations": (1, 3), "padding": [(0, 2), 1]}),
        ((1, 20, 8, 8), (20, 1, 3, 3), {"groups": 20, "strides": 2, "padding": "same"}),
        ((2, 3, 17), (5, 3, 4), {}),
        ((1, 4, 5, 6, 7), (6, 2, 2, 3, 1), {"groups": 2}),
        ((0, 3, 5, 5), (2, 3, 3, 3), {}),
    ],
)
def test_onednn_convolution_agrees(x, weights, options):
    assert_vendor_matches(
        [x, weights], lambda x, w: vendor.conv(x, w, **options), lambda x, w: ops.conv(x, w, **options)
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_onednn_softmax_agrees_and_does_not_overflow(axis):
    assert_vendor_matches(
        [(3, 17, 40)], lambda x: vendor.softmax(x * 40.0, axis), lambda x: ops.softmax(x * 40.0, axis)
    )


def test_vendor_call_accepts_symbolic_sizes_constants_and_empty_reductions():
    n, m = te.var("n"), te.var("m")
    x, weights = te.placeholder((n, 8, m), name="x"), generate_normal(8, 5)
    k = te.reduce_axis(m)
    sums = te.compute((n, 8), lambda i, j: te.sum(x[i, j, k], axis=k))
    y = vendor.matmul(sums, te.constant(weights))
    model, kernel = te.compile([x], {"y": y}), tilery.build(te.create_prim_func([x, vendor.softmax(sums)]))
    for shape in (3, 8, 4), (1, 8, 0):
        data, probabilities = generate_normal(*shape), np.empty(shape[:2], np.float32)
        assert_close(model.run({"x": data})["y"], data.sum(2) @ weights)
        kernel(data, probabilities)
        assert_close(probabilities, np.exp(data.sum(2)) / np.exp(data.sum(2)).sum(1, keepdims=True))


def test_vendor_operators_reject_invalid_operands():
    with pytest.raises(tilery.InputError, match="float32"):
        vendor.softmax(te.placeholder((4,), "float64"))
    with pytest.raises(tilery.InputError, match="cannot multiply"):
        vendor.matmul(te.placeholder((4, 3)), te.placeholder((4, 3)))
    with pytest.raises(tilery.InputError, match="batches"):
        vendor.matmul(te.placeholder((2, 3, 3)), te.placeholder((4, 3, 3)))
