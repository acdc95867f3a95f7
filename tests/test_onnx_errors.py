"""Invalid models and inputs get errors that name the location and the cause."""

import numpy as np
import onnx
import pytest
import tilery
from onnx_text import compile_model, generate_normal, parse_model


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(a)  a = Add(x, b)  b = Neg(a)", r'"(Add_a|Neg_b)".*cycle'),
        ("y = Add(x, nothing)", r'"Add_y".*"nothing" is not an input'),
        ("y = Neg(x)  y = Abs(x)", r'"Abs_y".*already defined'),
        ("y = MatMul(x, x)", r'"MatMul_y".*cannot multiply shapes \[2, 3\] and \[2, 3\]'),
        ("i = Cast<to=7>(x)  y = Add(x, i)", r'"Add_y".*float32 and int64'),
        ("y = Softmax<axis=2>(x)", r'"Softmax_y".*axis 2 is out of range'),
        ("y = Softmax<axis=1.0>(x)", r'"Softmax_y".*"axis" must be an integer'),
        ('y = Gelu<approximate="cubic">(x)', r'"Gelu_y".*must be one of \["none", "tanh"\]'),
        ("y = ReduceSum<axes=[0]>(x)", r'"ReduceSum_y".*"axes" has no meaning here in opset 21'),
        ("y = Neg(x, x)", r'"Neg_y".*input 1 has no meaning'),
        ("y, z = Neg(x)", r'"Neg_y".*names 2 outputs'),
        ("y = Concat(x, x)", r'"Concat_y".*"axis" is missing'),
        ("y = Cast<to=7>(x)", r'output "y".*declared to be a float32 tensor, but is a int64 tensor'),
        (
            "s = Constant<value_ints=[100000, 100000, 100000]>()  y = ConstantOfShape(s)",
            r'"ConstantOfShape_y".*past the limit',
        ),
        (f"s = Constant<value_ints={[2**62] * 2}>()  y = Tile(x, s)", r'"Tile_y"'),
    ],
)
def test_an_invalid_graph_is_refused_with_its_node(body, message):
    with pytest.raises(tilery.ModelError, match=message):
        compile_model(f"(float[2, 3] x) => (float[] y) {{ {body} }}")


def test_error_lists_every_unsupported_feature():
    with pytest.raises(tilery.UnsupportedError) as error:
        compile_model(
            "(float[2] x, string[1] s) => (float[2] y) { a = Frobnicate(x)  b = local.Twirl(a)  y = Relu<gain=2>(b) }"
        )
    for line in [
        'Frobnicate is not supported: node "Frobnicate_a"',
        "local.Twirl",
        '"gain" is not supported: node "Relu_y"',
        'string is not supported: input "s"',
    ]:
        assert line in str(error.value)


def test_files_made_for_onnx_runtime_alone_point_to_the_original():
    model = parse_model("(float[2] x) => (float[2] y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    for contents in [model.SerializeToString(), b"\x14\0\0\0ORTM" + bytes(20)]:
        with pytest.raises(tilery.UnsupportedError, match="use the original"):
            tilery.compile(contents)


@pytest.mark.parametrize(
    ("body", "index", "message"),
    [
        ("y = Gather(x, i)", 3, "out of range"),
        ("y = GatherElements(x, i)", -4, "out of range"),
        ("u = Neg(i)  y = ScatterElements(x, i, u)", 2**40, "out of range"),
        ("y = Div(x, i)", 0, "zero"),
        ("y = Mod(x, i)", 0, "zero"),
        ("y = Expand(x, i)", -1, "negative"),
        ("y = Reshape(x, i)", 2, "cannot reshape"),
        ("y, indices = TopK(x, i)", 4, "cannot take"),
    ],
)
def test_invalid_data_is_rejected(body, index, message):
    model = compile_model(f"(int64[3] x, int64[1] i) => (int64[] y) {{ {body} }}")
    with pytest.raises(tilery.RunError, match=message):
        model.run({"x": np.arange(3), "i": np.int64([index])})


def build_nested_functions(count, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    definitions = " ".join(f"{header} F{level} (x) => (y) {{ {body(level)} }}" for level in range(count))
    innermost = f"{header} F{count} (x) => (y) {{ y = Neg(x) }}"
    return f"(float[2] x) => (float[2] y) {{ y = local.F0(x) }} {definitions} {innermost}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_nested_functions(1, lambda _: "y = local.F0(x)"), "calls itself"),
        (build_nested_functions(500, lambda level: f"y = local.F{level + 1}(x)"), "nested past the limit"),
        (
            build_nested_functions(22, lambda level: f"t = local.F{level + 1}(x)  y = local.F{level + 1}(t)"),
            "limit of 1000000 nodes",
        ),
    ],
    ids=["recursive", "deep", "exponential"],
)
def test_functions_cannot_expand_without_bound(text, message):
    with pytest.raises(tilery.ModelError, match=message):
        compile_model(text)


WEIGHTS = generate_normal(4)


def save_with_external_data(path, location, offset=0):
    model = parse_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=WEIGHTS)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], str(location), offset)
    model.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def read_stored_weights(path):
    return tilery.compile(path).run({"x": np.zeros(4, np.float32)})["y"]


def test_external_data_is_read_past_four_gigabytes_at_any_alignment(tmp_path):
    offset = 2**32 + 1
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/weights").open("wb") as sparse_file:
        sparse_file.seek(offset)
        sparse_file.write(WEIGHTS.tobytes())
    np.testing.assert_array_equal(
        read_stored_weights(save_with_external_data(tmp_path / "m.onnx", "data/weights", offset)), WEIGHTS
    )
    with pytest.raises(tilery.ModelError, match=r'initializer "w".*too few'):
        tilery.compile(save_with_external_data(tmp_path / "short.onnx", "data/weights", offset + 1))


def test_external_data_follows_the_links_of_a_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs/1a", "model.onnx_data")
    (tmp_path / "blobs/2b").write_bytes(WEIGHTS.tobytes())
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2b")
    np.testing.assert_array_equal(read_stored_weights(snapshot / "model.onnx"), WEIGHTS)


@pytest.mark.parametrize("location", ["../outside", "{directory}/outside", "link", "."])
def test_external_data_stays_in_model_directory(tmp_path, location):
    (tmp_path / "outside").write_bytes(WEIGHTS.tobytes())
    path = save_with_external_data(tmp_path / "model/m.onnx", location.format(directory=tmp_path))
    (tmp_path / "model/link").symlink_to("../outside")
    with pytest.raises(tilery.ModelError, match="not a file within the model's directory"):
        tilery.compile(path)
    with pytest.raises(tilery.ModelError, match="give its path"):
        tilery.compile(path.read_bytes())
