"""Corner cases of operators that random draws reach rarely, or where ONNX Runtime is not the reference."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import tilery
from onnx_text import assert_matches_onnxruntime, compile_model, generate_normal, parse_model

PYTORCH_NEAREST = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'


def parse_untyped(body, output_names, opset=21, **constants):
    """A model without inputs, whose outputs declare no type."""
    model = parse_model(f"() => () {{ {body} }}", opset, **constants)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names.split())
    return model


@pytest.mark.parametrize("scale", [0.1, 0.3, 1 / 3, 0.8, 1.1, 1.6, 7 / 3])
def test_nearest_resize_divides_by_a_fractional_scale_in_float32(scale):
    text = f"(float[1, 1, n] x) => (float[] y) {{ y = {PYTORCH_NEAREST}(x, , scales) }}"
    calls = [{"x": np.arange(length, dtype=np.float32)[None, None]} for length in (30, 100, 257)]
    assert_matches_onnxruntime(parse_model(text, scales=np.float32([1, 1, scale])), *calls)


def test_nearest_resize_to_sizes_follows_pytorch():
    """ONNX Runtime rounds 2 / 14 up, and reads index 6."""
    model = compile_model(f"(float[14] x) => (float[] y) {{ y = {PYTORCH_NEAREST}(x, , , sizes) }}", sizes=[2])
    assert model.run({"x": np.arange(14, dtype=np.float32)})["y"].tolist() == [0, 7]


def test_affine_grid_centers_an_axis_of_extent_one_as_pytorch_does():
    model = compile_model(
        "(float[1, 2, 3] theta) => (float[] y) { y = AffineGrid<align_corners=1>(theta, size) }", size=[1, 1, 1, 3]
    )
    assert model.run({"theta": np.eye(2, 3, dtype=np.float32)[None]})["y"].tolist() == [[[[-1, 0], [0, 0], [1, 0]]]]


@pytest.mark.parametrize("exponent_type", ["float", "double", "int64"])
def test_integer_power_is_exact(exponent_type):
    model = compile_model(f"(int64[n] x, {exponent_type}[1] exponent) => (int64[n] y) {{ y = Pow(x, exponent) }}")
    dtype = {"float": np.float32, "double": np.float64, "int64": np.int64}[exponent_type]
    x = np.arange(-120, 121)
    # The ninth powers exceed 2**53, so float64 cannot hold them.
    for exponent in range(10):
        np.testing.assert_array_equal(model.run({"x": x, "exponent": dtype([exponent])})["y"], x**exponent)


@pytest.mark.parametrize(("exponent", "numerator"), [(0.25, 1), (0.5, 2), (0.75, 3), (1.25, 5)])
def test_integer_power_with_fractional_exponent_finds_exact_roots(exponent, numerator):
    model = compile_model("(int64[n] x, float exponent) => (int64[n] y) { y = Pow(x, exponent) }")
    roots = np.arange(200)
    results = model.run({"x": roots**4, "exponent": np.array(exponent, np.float32)})
    np.testing.assert_array_equal(results["y"], roots**numerator)


@pytest.mark.parametrize(("element_type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_float_power_of_integers_is_exact(element_type, dtype):
    """A Cast or Floor after Pow exposes an error of one ulp."""
    model = compile_model(f"({element_type}[n, 1] x, {element_type}[m] k) => ({element_type}[] y) {{ y = Pow(x, k) }}")
    x, exponents = np.arange(-25, 26)[:, None], np.arange(6)
    np.testing.assert_array_equal(model.run({"x": dtype(x), "k": dtype(exponents)})["y"], x**exponents)


@pytest.mark.parametrize("operator", ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
def test_pool_kernel_may_exceed_the_input(operator):
    text = f"(float[1, 2, h, w] x) => (float[] y) {{ y = {operator} kernel_shape=[3, 4], strides=[2, 3]>(x) }}"
    assert_matches_onnxruntime(
        parse_model(text), *({"x": generate_normal(1, 2, *shape)} for shape in [(8, 9), (2, 9), (2, 2), (1, 5)])
    )


@pytest.mark.parametrize(("operator", "gate_count"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("lengths", [[0, 2], [0, 0]])
def test_empty_sequence_has_a_zero_final_state(operator, gate_count, lengths):
    outputs, states = ("y, h, c", "state, state") if operator == "LSTM" else ("y, h", "state")
    model = parse_untyped(
        f'{outputs} = {operator}<hidden_size=2, direction="bidirectional">(x, w, r, , lengths, {states})',
        outputs.replace(",", ""),
        x=generate_normal(4, 2, 3),
        w=generate_normal(2, 2 * gate_count, 3),
        r=generate_normal(2, 2 * gate_count, 2),
        lengths=np.int32(lengths),
        state=generate_normal(2, 2, 2),
    )
    assert_matches_onnxruntime(model, {})


def test_loop_variables_have_their_declared_rank():
    text = """(int64 count, float[4, 3] x) => (float[] rows, bool[] conditions) {
        rows, conditions = Loop<body = body (int64[1] i, bool[1] c) => (bool[1] next, float[1, 3] row, bool[1] last) {
            next = Identity(c)  row = Gather(x, i)  last = Identity(c) }>(count, "") }"""
    assert_matches_onnxruntime(
        parse_model(text), *({"count": np.array(count), "x": generate_normal(4, 3)} for count in (0, 1, 4))
    )


def test_subgraph_inputs_may_list_initializers():
    text = """(int64 count, float[2] x) => (float[2] y) {
        y = Loop<body = body (int64 i, bool c, float[2] a, float[2] w = {1, 2}) => (bool next, float[2] b) {
            next = Identity(c)  b = Add(a, w) }>(count, "", x) }"""
    assert compile_model(text).run({"count": np.array(3), "x": np.zeros(2, np.float32)})["y"].tolist() == [3, 6]


def test_concat_ignores_the_shape_of_an_empty_input():
    model = parse_model("(float[a, p, 4] past, float[b, s, 4] key) => (float[] y) { y = Concat<axis=1>(past, key) }")
    calls = [
        {"past": generate_normal(*shape, 4), "key": generate_normal(3, 2, 4)}
        for shape in [(1, 0), (3, 2), (5, 0), (3, 0)]
    ]
    with pytest.raises(tilery.Error, match="each part must have shape"):
        assert_matches_onnxruntime(model, *calls).run(
            {"past": generate_normal(1, 1, 4), "key": generate_normal(3, 2, 4)}
        )


@pytest.mark.parametrize("sink", ["", "sink"])
def test_grouped_attention_with_a_fully_masked_row(sink):
    model = parse_untyped(
        f"""y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, k, "", "", last, total, "", "", "", bias, "{sink}")""",
        "y keys values",
        q=generate_normal(1, 3, 32),
        k=generate_normal(1, 3, 16),
        last=np.int32([2]),
        total=np.int32(3),
        bias=np.tile(np.float32([-np.inf, 0, 0]), (1, 1, 3, 1)),
        sink=generate_normal(2),
    )
    assert_matches_onnxruntime(model, {})


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_fully_masked_row(unidirectional):
    model = parse_untyped(
        f"y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={unidirectional}>(x, x, x, , , bias)",
        "y",
        x=generate_normal(1, 3, 8),
        bias=np.float32([[[[-np.inf] * 3, [0, -np.inf, 0], [0] * 3]]]),
    )
    assert_matches_onnxruntime(model, {})


def test_unimplemented_attribute_value_is_refused_by_name():
    body = "y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w)"
    with pytest.raises(tilery.UnsupportedError, match='"do_rotary" is 1, but only 0 is supported'):
        compile_model(f"(float[1, 3, 8] x) => (float[] y) {{ {body} }}", w=generate_normal(8, 24))


def test_nodes_that_differ_only_in_their_named_outputs_are_not_merged():
    body = 'y, "" = MaxPool<kernel_shape=[2]>(x)  z, indices = MaxPool<kernel_shape=[2]>(x)'
    assert_matches_onnxruntime(parse_untyped(body, "y z indices", x=generate_normal(1, 2, 5)), {})


def test_batch_norm_with_unnamed_training_outputs_is_inference():
    text = '(float[2, 3] x) => (float[] y) { y, "", "", "", "" = BatchNormalization<epsilon=0.0>(x, v, v, v, v) }'
    results = compile_model(text, 9, v=np.ones(3, np.float32)).run({"x": generate_normal(2, 3)})
    np.testing.assert_allclose(results["y"], generate_normal(2, 3), atol=1e-6)


@pytest.mark.parametrize("is_raw", [False, True])
def test_int4_initializer_with_an_odd_element_count(is_raw):
    model, values = parse_model("(float scale) => (float[] y) { y = DequantizeLinear(w, scale) }"), np.arange(-8, 7)
    packed = onnx.numpy_helper.from_array(values.astype(ml_dtypes.int4), "w")
    listed = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [15], values.tolist())
    model.graph.initializer.append(packed if is_raw else listed)
    results = tilery.compile(model.SerializeToString()).run({"scale": np.array(0.5, np.float32)})
    np.testing.assert_array_equal(results["y"], values / 2)


@pytest.mark.parametrize(("body", "output"), [("y = QuantizeLinear(x, x, w)", "y"), ("y = Neg(x)", "w")])
def test_int4_initializer_is_never_treated_as_int8(body, output):
    model = parse_untyped(body, output, x=np.float32(1), w=np.array(1, ml_dtypes.int4))
    with pytest.raises(tilery.UnsupportedError, match="int4"):
        tilery.compile(model.SerializeToString())


@pytest.mark.parametrize(("broadcast", "shape"), [(0, (2, 3)), (1, (3,))])
def test_broadcast_attribute_before_opset_7(broadcast, shape):
    model = compile_model(
        f"(float[2, 3] x) => (float[] y) {{ y = Add<broadcast={broadcast}>(x, b) }}", 6, b=generate_normal(*shape)
    )
    np.testing.assert_array_equal(
        model.run({"x": generate_normal(2, 3)})["y"], generate_normal(2, 3) + generate_normal(*shape)
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_that_changes_no_extent_is_a_copy(mode):
    text = f'(float[1, 1, h, w] x) => (float[] y) {{ y = Resize<mode="{mode}", nearest_mode="floor">(x, , scales) }}'
    model = parse_model(text, scales=np.float32([1, 1, 1.1, 1.1]))
    assert_matches_onnxruntime(model, {"x": generate_normal(1, 1, 7, 9)}, {"x": generate_normal(1, 1, 7, 12)})


def test_split_to_sequence_drops_the_axis_for_pytorch_unbind():
    text = "(float[n, 3] x) => (float[] y) { parts = SplitToSequence<keepdims=0>(x, one)  y = SequenceAt(parts, one) }"
    assert_matches_onnxruntime(parse_model(text, one=np.int64(1)), {"x": generate_normal(4, 3)})
