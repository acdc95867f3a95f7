"""Semantics that ONNX's own tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import tilery
from onnx_text import assert_matches_onnxruntime, compile_model, generate_normal, parse_model


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (10, "y = Resize(x, down)"),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, up)'),
        (9, "y = Slice<starts=[1, -3], ends=[1000, -1], axes=[2, 3]>(x)"),
        (13, "y = Slice(x, low, low, two, back)"),
        (10, 'y = Pad<pads=[0, 0, 2, -1, 0, 0, 1, 3], mode="reflect">(x)'),
        (10, "y = Clip<max=0.5>(x)"),
        (11, "y = Softmax<axis=2>(x)"),
        (11, "y = Hardmax(x)"),
        (12, "y = LogSoftmax<axis=-3>(x)"),
        (11, "a, y = Split<axis=2, split=[1, 4]>(x)"),
        (11, "m = ReduceMax<axes=[1]>(x)  s = Squeeze(m)  y = Unsqueeze<axes=[0, -1]>(s)"),
        (9, "y, i = TopK<k=2, axis=2>(x)"),
        (9, "y = BatchNormalization(x, four, four, four, four)"),
        (12, 'y = ConvTranspose<strides=[2, 3], auto_pad="SAME_LOWER", group=2>(x, kernel)'),
        (12, "y = ConvTranspose<strides=[2, 2], dilations=[2, 1], output_shape=[11, 14]>(x, kernel)"),
        (12, 'y = MaxPool<kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)'),
        (12, "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, regions)"),
        (16, "y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, boxes, items)"),
        (10, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, items)"),
    ],
)
def test_opset_semantics_match_onnxruntime(opset, body):
    constants = {
        "up": np.float32([1, 1, 1.5, 2]),
        "down": np.float32([1, 1, 0.6, 0.5]),
        "none": np.float32([]),
        "low": [-100],
        "two": [2],
        "back": [-1],
        "four": np.float32([1, 2, 3, 4]),
        "kernel": generate_normal(4, 3, 3, 3),
        "regions": np.float32([[0, 1, 1, 9, 7], [1, 5, 3, 30, 4]]),
        "boxes": np.float32([[1, 1, 12, 7], [-3, 3, 30, 4]]),
        "items": [1, 0],
    }
    model = parse_model(f"(float[n, 4, h, w] x) => (float[] y) {{ {body} }}", opset, **constants)
    assert_matches_onnxruntime(model, {"x": generate_normal(2, 4, 5, 7)})


def test_functions_take_attributes_defaults_and_optional_inputs():
    model = compile_model("""(float[3] x) => (float[3] a, float[3] b) <float top = {1}> {
            a = local.Leaky(x)  b = local.Twice<slope=0.5>(x, top) }
        <domain: "local", opset_import: ["": 21]> Leaky <slope: float = 0.25> (x, top) => (y) {
            leaky = LeakyRelu<alpha: float = @slope>(x)  y = Clip(leaky, , top) }
        <domain: "local", opset_import: ["": 21, "local": 1]> Twice <slope> (x, top) => (y) {
            once = local.Leaky<slope: float = @slope>(x)  y = local.Leaky<slope: float = @slope>(once, top) }""")
    results = model.run({"x": np.float32([-4, 0.5, 3])})
    assert (results["a"].tolist(), results["b"].tolist()) == ([-1, 0.5, 3], [-1, 0.5, 1])


def test_nodes_may_be_out_of_order_and_tensors_stored_in_any_form():
    model = parse_model(
        "(float[2, 2] x) => (float[2, 2] y) { y = Add(t, sparse)  h = Cast<to=1>(half)  t = Mul(x, h) }"
    )
    model.graph.initializer.append(onnx.helper.make_tensor("half", onnx.TensorProto.FLOAT16, [2], [2.0, -0.5]))
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([7]), "sparse"),
        onnx.numpy_helper.from_array(np.int64([2])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert tilery.compile(model.SerializeToString()).run({"x": np.ones((2, 2), np.float32)})["y"].tolist() == [
        [2, -0.5],
        [9, -0.5],
    ]


@pytest.mark.parametrize(("operator", "shape", "axis"), [("MatMul", (301, 5), 1), ("Gemm<transB=1>", (5, 301), 0)])
def test_dequantized_operands_multiply_as_exact_integers(operator, shape, axis):
    # Sums this large cancel exactly in integers, and do not in float32.
    weights = np.resize(np.int8([127, -127]), (5, 301))
    weights[:, -1] = np.arange(5)
    model = compile_model(
        f"""(uint8[2, 301] q) => (float[2, 5] y) <float scale = {{0.3}}> {{
        x = DequantizeLinear(q, scale)  w = DequantizeLinear<axis={axis}>(stored, scales)  y = {operator}(x, w) }}""",
        stored=weights if shape == (5, 301) else weights.T,
        scales=np.full(5, 0.7, np.float32),
    )
    expected = np.float32(255 * np.arange(5)) * (np.float32(0.3) * np.float32(0.7))
    np.testing.assert_array_equal(model.run({"q": np.full((2, 301), 255, np.uint8)})["y"], [expected] * 2)


def test_a_quantized_convolution_pads_with_its_zero_point():
    model = parse_model(
        """(float[1, 4, 5, 6] x) => (float[] y) <float scale = {0.02}, uint8 zero = {120}> {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis=0>(stored, scales)  y = Conv<pads=[1, 1, 1, 1], group=2>(d, w, bias) }""",
        stored=(generate_normal(6, 2, 3, 3) * 40).astype(np.int8),
        scales=abs(generate_normal(6)) / 50,
        bias=generate_normal(6),
    )
    assert_matches_onnxruntime(model, {"x": generate_normal(1, 4, 5, 6)})


def test_random_operators_have_their_distributions():
    results = compile_model("""() => (float[] normal, double[] uniform, float[] coins, int32[] classes, float[] kept)
        <float[1, 3] odds = {0, 1.0986123, -100}, float ratio = {0.2}, bool training = {1}> {
        normal = RandomNormal<shape=[40000], mean=3.0, scale=2.0, seed=1.0>()
        uniform = RandomUniformLike<dtype=11, low=-1.0, high=3.0, seed=2.0>(normal)
        size = Shape(normal)  chances = ConstantOfShape<value=float[1] {0.3}>(size)
        coins = Bernoulli<seed=3.0>(chances)  classes = Multinomial<sample_size=40000, seed=4.0>(odds)
        kept = Dropout<seed=5>(chances, ratio, training) }""").run({})
    moments = [(value.mean(), value.var()) for value in results.values()]
    np.testing.assert_allclose(moments, [(3, 4), (1, 4 / 3), (0.3, 0.21), (0.75, 0.1875), (0.3, 0.0225)], 0.04)


@pytest.mark.parametrize("seed", ["", ", seed=5.0"])
def test_random_operators_are_never_merged_and_repeat_only_under_a_seed(seed):
    draw = f"RandomUniformLike<dtype=1{seed}>(x)"
    model = compile_model(f"() => (float[9] a, float[9] b) {{ a = {draw}  b = {draw} }}", x=generate_normal(9))
    first, second = model.run({}), model.run({})
    assert not np.array_equal(first["a"], first["b"])
    assert np.array_equal(first["a"], second["a"]) == bool(seed)


def test_ranking_puts_nan_first_and_keeps_ties_in_order():
    model = compile_model(
        "(float[5] x) => (float[4] best, int64[4] indices) <int64[1] k = {4}> { best, indices = TopK(x, k) }"
    )
    assert model.run({"x": np.float32([-0.0, 2, np.nan, 0.0, 2])})["indices"].tolist() == [2, 1, 4, 0]


def test_determinants_pivot():
    matrices = np.stack(
        [
            generate_normal(4, 4),
            np.eye(4, dtype=np.float32)[[1, 2, 0, 3]],
            np.eye(4, dtype=np.float32)[::-1],
            np.ones((4, 4), np.float32),
        ]
    )
    results = compile_model("(float[4, 4, 4] x) => (float[4] y) { y = Det(x) }").run({"x": matrices})
    np.testing.assert_allclose(results["y"], np.linalg.det(matrices), 1e-5)
