"""Optimizations keep locality, exact results, denormals and the range of float32."""

import ml_dtypes
import numpy as np
import pytest
import tilery
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from onnx_text import compile_model, generate_normal

# Input shape, weight shape, stride, dilation and group count of layers that Winograd's algorithm takes.
CONVOLUTIONS = {
    "3x3": ((2, 32, 37, 41), (48, 32, 3, 3), 1, 1, 1),
    "strided": ((1, 16, 61, 64), (64, 16, 7, 7), 2, 1, 1),
    "dilated": ((1, 64, 500), (64, 64, 5), 1, 3, 1),
    "grouped": ((1, 64, 30, 30), (64, 32, 3, 3), 1, 1, 2),
}


def compute_convolution_reference(x, w, stride, dilation, group_count):
    """The direct sum in float64, padded by one."""
    rank = x.ndim - 2
    padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(1, 1)] * rank)
    spans = [(tap_count - 1) * dilation + 1 for tap_count in w.shape[2:]]
    windows = sliding_window_view(padded, spans, range(2, x.ndim))
    windows = windows[(..., *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank)]
    reduced_axes = [1, *range(-rank, 0)]
    groups = zip(np.split(windows, group_count, 1), np.split(w.astype(float), group_count), strict=True)
    with np.errstate(invalid="ignore"):
        results = [np.tensordot(part, filters, (reduced_axes, reduced_axes)) for part, filters in groups]
    return np.moveaxis(np.concatenate(results, -1), -1, 1)


def compile_convolution(shape, w, stride, dilation, group_count):
    rank, dimensions = len(shape) - 2, ", ".join(map(str, shape))
    attributes = f"pads={[1, 1] * rank}, strides={[stride] * rank}, dilations={[dilation] * rank}, group={group_count}"
    model = compile_model(f"(float[{dimensions}] x) => (float[] y) {{ y = Conv<{attributes}>(x, w) }}", w=w)
    return lambda x: model.run({"x": x})["y"]


def assert_local_error_is_small(run, x, w, *geometry):
    """Each output's error is bounded by its own window alone, so it is zero for a window of zeros."""
    actual, expected = run(x), compute_convolution_reference(x, w, *geometry)
    is_finite = np.isfinite(expected)
    assert_array_equal(actual[~is_finite], expected[~is_finite])
    channel_means = np.broadcast_to(abs(w).mean((0, *range(2, w.ndim)), keepdims=True), w.shape)
    bound = 1e-4 * compute_convolution_reference(abs(x), channel_means, *geometry)[is_finite]
    assert (abs(actual[is_finite] - expected[is_finite]) <= bound).all()


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_output_depends_only_on_its_receptive_field(name, is_dynamic):
    shape, weight_shape, *geometry = CONVOLUTIONS[name]
    w, rng = generate_normal(*weight_shape) / 16, np.random.default_rng(0)
    run = compile_convolution(("n", shape[1], *"hw"[: len(shape) - 2]) if is_dynamic else shape, w, *geometry)
    for outlier in -9999, 1e6, 3e37, np.inf, np.nan:
        x = generate_normal(*shape)
        x.flat[rng.choice(x.size, 5)] = outlier
        assert_local_error_is_small(run, x, w, *geometry)
    masked = generate_normal(*shape)
    masked[:, : weight_shape[1], ..., 9:26] = 0
    assert_local_error_is_small(run, masked, w, *geometry)


def test_convolution_outlier_under_a_masked_tap_has_no_effect():
    x, w = generate_normal(1, 32, 40, 40), generate_normal(32, 32, 3, 3) / 16
    w[:, :, 1, 1:], w[:, :, 2] = 0, 0
    run = compile_convolution(x.shape, w, 1, 1, 1)
    expected = run(x)
    x[..., 20, 20] = 1e6
    is_unaffected = compute_convolution_reference(x == 1e6, abs(w), 1, 1, 1) == 0
    assert_allclose(run(x)[is_unaffected], expected[is_unaffected], 0, 1e-4)


def test_convolution_outlier_is_found_beside_channel_of_larger_scale():
    x, w = generate_normal(1, 32, 40, 40), generate_normal(32, 32, 3, 3)
    x[:, 0], w[:, 0] = x[:, 0] * 1e6, w[:, 0] * 1e-6
    x[0, 1, 20, 20] = 1e6
    assert_local_error_is_small(compile_convolution(x.shape, w, 1, 1, 1), x, w, 1, 1, 1)


@pytest.mark.parametrize(
    ("tap_count", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (1, 2, 1), (3, 1, 2), (3, 2, 2), (5, 3, 2), (8, 2, 1)]
)
def test_transposed_convolution_spreads_infinity_only_to_its_taps(tap_count, stride, dilation):
    x, w = generate_normal(1, 16, 20, 21), generate_normal(16, 8, tap_count, tap_count)
    x[0, 3, 9, 10] = np.inf
    span = (tap_count - 1) * dilation + 1
    expected = np.zeros((1, 8, 19 * stride + span, 20 * stride + span))
    for row, column in np.ndindex(tap_count, tap_count):
        outputs = expected[..., row * dilation :: stride, column * dilation :: stride][..., :20, :21]
        outputs += np.einsum("nchw,cf->nfhw", x, w[..., row, column])
    text = f"""(float[1, 16, h, 21] x) => (float[] y) {{
        y = ConvTranspose<strides={[stride] * 2}, dilations={[dilation] * 2}>(x, w) }}"""
    actual = compile_model(text, w=w).run({"x": x})["y"]
    assert_allclose(actual, expected, 0, 1e-4 * abs(expected[np.isfinite(expected)]).max())


def test_inline_sum_runs_in_vector_lanes():
    func = tilery.parse("""
@T.prim_func
def prefix(X: T.Buffer((8,), "float32"), Y: T.Buffer((8,), "float32")):
    for i in T.vectorized(8):
        Y[i] = T.inline_sum(i + 1, lambda k: X[k])
""")
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    tilery.build(func)(x, y)
    assert_array_equal(y, x.cumsum())


@pytest.mark.parametrize("reduction", ["ReduceSum(x, axes)", "ReduceMax(x, axes)", "MatMul(x, ones)"])
def test_denormals_survive_reductions(reduction):
    text = f"(float[3, 40] x) => (float[] y) {{ s = {reduction}  y = Add(s, tiny) }}"
    tiny, x = np.float32(1e-42), np.zeros((3, 40), np.float32)
    x[:, 7] = tiny
    model = compile_model(text, axes=np.int64([1]), ones=np.ones((40, 16), np.float32), tiny=tiny)
    assert (model.run({"x": x})["y"].view(np.int32) == 2 * tiny.view(np.int32)).all()


@pytest.mark.parametrize("weights", ["w", "runtime_w"])
@pytest.mark.parametrize(
    ("nodes", "reference"),
    [
        ("d = Div(p, c)  y = Floor(d)", lambda p, c: np.floor(p / c)),
        ("d = Div(p, c)  y = Cast<to=6>(d)", lambda p, c: (p / c).astype(np.int32)),
        ("d = Div(p, c)  f = Round(d)  y = Equal(d, f)", lambda p, c: p % c == 0),
        ("d = Div(p, c)  m = ReduceMax(d, axes)  y = Ceil(m)", lambda p, c: np.ceil((p / c).max(1, keepdims=True))),
        ("r = Reciprocal(c)  d = Mul(p, r)  y = Floor(d)", lambda p, c: np.floor(p * (1 / c))),
        ("y = Div(p, c)", lambda p, c: p / c),
    ],
)
def test_scaled_matmul_of_integers_rounds_as_written(nodes, reference, weights):
    rng, divisor = np.random.default_rng(0), np.float32(41)
    x, w = rng.integers(0, 20, (64, 32)).astype(np.float32), rng.integers(0, 5, (32, 48)).astype(np.float32)
    expected = reference(x @ w, divisor)
    output_type = {"f": "float", "i": "int32", "b": "bool"}[expected.dtype.kind]
    text = f"(float[n, 32] x, float[32, 48] runtime_w) => ({output_type}[] y) {{ p = MatMul(x, {weights})  {nodes} }}"
    model = compile_model(text, w=w, c=divisor, axes=np.int64([1]))
    assert_array_equal(model.run({"x": x, "runtime_w": w})["y"], expected)


def test_float16_layer_norm_of_separate_nodes_does_not_overflow():
    text = """(float16[n, 96] x) => (float16[] y) {
        mean = ReduceMean<axes=[1]>(x)  centered = Sub(x, mean)  squares = Mul(centered, centered)
        variance = ReduceMean<axes=[1]>(squares)  deviation = Sqrt(variance)  y = Div(centered, deviation) }"""
    x = (generate_normal(5, 96) * 900).astype(np.float16)
    centered = x - x.mean(1, float, keepdims=True)
    assert_allclose(compile_model(text, 14).run({"x": x})["y"], centered / centered.std(1, keepdims=True), 2**-10, 1e-6)


def test_float16_value_that_is_also_an_output_is_read_unrounded():
    text = """(float16[4, 8] x) => (float16[] large, float16[] y) {
        large = Mul(x, x)  sums = MatMul(large, w)  y = Sqrt(sums) }"""
    outputs = compile_model(text, w=np.ones((8, 16), np.float16) / 2).run({"x": np.full((4, 8), 300, np.float16)})
    assert (outputs["large"] == np.inf).all() and (outputs["y"] == 600).all()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("t, i = TopK(square, two)", [500, 400]),
        ("t = Compress(square, mask)", [300, 500]),
        ("t = Unique(square)", [300, 400, 500]),
        ("t = ScatterElements(square, indices, square)", [400, 500, 300]),
        ('t = ScatterElements<reduction="add">(square, indices, square)', [500, 640.5, 583]),
        ("c = Mul(large, large)  t = Max(c, square)", [450, 450, 500]),
    ],
)
def test_float16_does_not_overflow_in_host_steps_scatters_or_constants(nodes, expected):
    constants = {"two": [2], "mask": [True, False, True], "indices": [2, 0, 1], "large": np.float16(450)}
    text = f"(float16[n] x) => (float16[] y) {{ square = Mul(x, x)  {nodes}  y = Sqrt(t) }}"
    assert_array_equal(compile_model(text, **constants).run({"x": np.float16([300, 400, 500])})["y"], expected)


@pytest.mark.parametrize("nodes", ["q = Identity(p)", "s = SplitToSequence(p)  q = ConcatFromSequence<axis=0>(s)"])
def test_float16_value_is_the_same_in_kernels_and_host_steps(nodes):
    text = f"""(float16[n, 8] x) => (bool[] y) {{ p = Softmax(x)  {nodes}
        top, i = TopK(q, two)  threshold = ReduceMin(top, axes)  y = GreaterOrEqual(p, threshold) }}"""
    x = np.random.default_rng(0).permuted(np.tile(np.arange(8), (64, 1)), axis=1) + generate_normal(64, 8) / 8
    assert (compile_model(text, two=[2], axes=[1]).run({"x": x.astype(np.float16)})["y"].sum(1) == 2).all()


def test_float16_intermediates_are_widened_in_subgraphs():
    text = """(bool c, float16[3] x) => (float16[] y) { y = If(c) <
        then_branch = t() => (float16[] a) { square = Mul(x, x)  a = Sqrt(square) },
        else_branch = e() => (float16[] b) { b = Neg(x) }> }"""
    x = np.float16([300, 1e-4, 6e4])
    assert_array_equal(compile_model(text).run({"c": np.array(True), "x": x})["y"], x)


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_explicit_cast_still_rounds(code, dtype):
    text = f"(float[n] x) => (float[] y) {{ h = Cast<to={code}>(x)  s = Add(h, h)  y = Cast<to=1>(s) }}"
    x = generate_normal(100)
    assert_array_equal(compile_model(text).run({"x": x})["y"], 2 * x.astype(dtype).astype(np.float32))


def test_tensor_expression_keeps_its_stated_type():
    x = tilery.te.placeholder((8,), "float16", "x")
    y = tilery.te.compute((8,), lambda i: tilery.te.sqrt(x[i] * x[i]), "y")
    assert (tilery.te.compile([x], [y]).run({"x": np.full(8, 300, np.float16)})["y"] == np.inf).all()


@pytest.mark.parametrize(("transposes_a", "transposes_b"), [(0, 0), (1, 0), (0, 1)])
def test_dynamic_gemm_is_accurate_in_every_regime(transposes_a, transposes_b):
    a_shape, b_shape = "k, m" if transposes_a else "m, k", "n, k" if transposes_b else "k, n"
    model = compile_model(f"""(float[{a_shape}] a, float[{b_shape}] b) => (float[] y) {{
        p = Gemm<transA={transposes_a}, transB={transposes_b}>(a, b)  y = Neg(p) }}""")
    extremes = [(1, 70, 90), (2, 9000, 1), (90, 70, 16), (3, 8191, 17), (3, 8192, 70), (5, 300_001, 3)]
    for m, k, n in [*extremes, (0, 4, 4), (4, 0, 4), (1, 0, 4), (4, 4, 0), (70, 33, 65)]:
        a, b = abs(generate_normal(m, k)), abs(generate_normal(k, n))
        actual = model.run({"a": a.T if transposes_a else a, "b": b.T if transposes_b else b})["y"]
        assert_allclose(actual, -(a.astype(float) @ b), 1e-5)
    assert model.compilations == 1
