"""`tilery.compile` and `Model.run`."""

import gc
import types

import ml_dtypes
import numpy as np
import pytest
import tilery
from samples import ADD, COUNT_WHILE, SUM_OVER_GIVEN_AXES, Perceptron, generate_normal, serialize_model

ROWS = np.ones((2, 3), np.float32)


def test_new_shapes_compile_nothing():
    sample = Perceptron()
    model = tilery.compile(sample.bytes)
    for rows in (1, 7, 0, 129, 1000, 2):
        sample.check_model(model, rows)
    assert model.compilations == 1


def test_violated_assumption_compiles_one_more_variant():
    model = tilery.compile(ADD)
    for rows in (4, 9):
        a, b = generate_normal(rows, 3), generate_normal(1, 3, seed=1)
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], a + b)
        np.testing.assert_array_equal(model.run({"a": a, "b": a})["y"], a + a)
    assert model.compilations == 2


def test_specialized_values_compile_once_each():
    model, x = tilery.compile(SUM_OVER_GIVEN_AXES), generate_normal(2, 3)
    for axis in (0, 1, 0, 1):
        np.testing.assert_allclose(model.run({"x": x, "axes": np.array([axis])})["y"], x.sum(axis), rtol=1e-6)
    assert model.compilations == 2


def test_a_file_that_is_deleted_still_gives_variants(tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    model = tilery.compile(path)
    path.unlink()
    np.testing.assert_array_equal(model.run({"a": ROWS, "b": ROWS[:1]})["y"], 2 * ROWS)


def test_overwritten_model_file_is_detected(tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    model = tilery.compile(path)
    path.write_bytes(ADD.replace(b"Add", b"Sub"))
    np.testing.assert_array_equal(model.run({"a": ROWS, "b": ROWS})["y"], 2 * ROWS)
    with pytest.raises(tilery.Error, match="overwritten"):
        model.run({"a": ROWS, "b": ROWS[:1]})


def test_a_loop_runs_until_its_condition_fails():
    assert tilery.compile(COUNT_WHILE).run({"step": np.float32(7)})["total"] == 105


def test_loop_collects_outputs_after_zero_iterations():
    model = tilery.compile(
        serialize_model("""
        g (int64 turns, float[n] x) => (float[n] last, float[?, n] all) <bool yes = {1}> {
            last, all = Loop(turns, yes, x) <body = b (int64 i, bool go, float[n] v)
                => (bool on, float[n] w, float[n] u) {
                on = Identity(go)
                w = Add(v, x)
                u = Neg(v)
            }>
        }""")
    )
    x = np.arange(5, dtype=np.float32)
    for trip_count in (4, 0):
        last, collected = model.run({"turns": np.array(trip_count), "x": x}).values()
        np.testing.assert_array_equal(last, x * (trip_count + 1))
        np.testing.assert_array_equal(collected, -np.outer(np.arange(1, trip_count + 1), x))


def test_data_dependent_sizes_are_supported():
    model = tilery.compile(serialize_model("g (float[n] x) => (int64[1, ?] y) { i = NonZero(x) y = Add(i, i) }"))
    for x, expected in (([0, 3, 0, 1], [[2, 6]]), ([0, 0], [[]])):
        assert model.run({"x": x})["y"].tolist() == expected
    assert model.compilations == 1


def test_outputs_share_memory_with_nothing_and_outlive_the_model():
    text = "g (float[3] x) => (float[3] x, float[3] w, float[3] y, float[3] z) { y = Add(x, w) z = Identity(y) }"
    model, x = tilery.compile(serialize_model(text, w=np.float32([1, 2, 3]))), np.zeros(3, np.float32)
    first, second = model.run({"x": x}), model.run({"x": x})
    assert list(first) == ["x", "w", "y", "z"]
    for output in first.values():
        output += 10
    third = model.run({"x": x})
    del model
    gc.collect()
    assert [output.tolist() for output in first.values()] == [[10] * 3] + [[11, 12, 13]] * 3
    for outputs in (second, third):
        assert [output.tolist() for output in outputs.values()] == [[0] * 3] + [[1, 2, 3]] * 3


def test_any_memory_layout_gives_the_same_bits():
    model, x = tilery.compile(Perceptron().bytes), generate_normal(19, 64)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert not unaligned.flags.aligned and not unaligned.flags.writeable
    forms = [unaligned, np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x[::-1].copy()[::-1], x.astype(">f4"), x.tolist()]
    expected = model.run(types.MappingProxyType({"x": x}))["y"]
    for form in forms:
        np.testing.assert_array_equal(model.run({"x": form})["y"], expected)


def test_outputs_can_be_written_in_place_even_over_an_input():
    model = tilery.compile(serialize_model("g (float[n, n] x) => (float[n, n] y) { y = Transpose(x) }"))
    x, out = generate_normal(40, 40), np.empty((40, 40), np.float32)
    assert model.run({"x": x}, out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, x.T)
    model.run({"x": out}, out={"y": out})
    np.testing.assert_array_equal(out, x)
    for wrong in (out[:20], np.empty((20, 80), np.float32), out.astype(np.float64), out.T):
        with pytest.raises(tilery.Error, match='output "y"'):
            model.run({"x": x}, out={"y": wrong})


def test_bfloat16_sequences_and_optionals_cross_the_boundary():
    model = tilery.compile(
        serialize_model("""
        g (seq(bfloat16[2]) items, bfloat16[2] x, optional(float[2]) maybe) => (seq(bfloat16[2]) more, bool has) {
            negated = Neg(x)
            more = SequenceInsert(items, negated)
            has = OptionalHasElement(maybe)
        }""")
    )
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    more, has = model.run({"items": [x], "x": x, "maybe": None}).values()
    assert [item.tolist() for item in more] == [[1.5, -2], [-1.5, 2]] and more[1].dtype == x.dtype and not has


def test_elementwise_ops_keep_denormals_and_callers_mode():
    tiny = np.full(16, 1e-40, np.float32)
    model = tilery.compile(serialize_model("g (float[16] x) => (float[16] y) { y = Add(x, x) }"))
    Perceptron().check_model(tilery.compile(Perceptron().bytes))
    assert model.run({"x": tiny})["y"].tobytes() == (tiny.view(np.int32) * 2).tobytes() == (tiny + tiny).tobytes()


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"a": ROWS}, ['"b"']),
        ({"a": ROWS, "b": ROWS, "c": ROWS}, ['"c"']),
        ({"a": ROWS, "b": ROWS.astype(np.float64)}, ['"b"', "float64", "float32"]),
        ({"a": ROWS[0], "b": ROWS}, ['"a"', "[3]", "[n, 3]"]),
        ({"a": ROWS.T, "b": ROWS}, ['"a"', "[3, 2]", "[n, 3]"]),
        ({"a": ROWS, "b": np.ones((5, 3), np.float32)}, ["Add", "2", "5"]),
        ({"a": ROWS, "b": [[1], [2, 3]]}, ['"b"']),
        ({"a": ROWS, "b": ROWS.astype(np.complex64)}, ['"b"', "complex64"]),
        ({"a": ROWS, "b": None}, ['"b"']),
        ([ROWS, ROWS], ["dict"]),
    ],
)
def test_invalid_input_error_names_expected_type(feeds, words):
    with pytest.raises(tilery.InputError) as caught:
        tilery.compile(ADD).run(feeds)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"threads": -1}, {"shapes": {"c": [1]}}, {"shapes": {"a": [-1, 3]}}, {"shapes": {"a": [2, 4]}}],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(tilery.InputError):
        tilery.compile(ADD, **options)


def test_static_shape_rejects_other_shapes():
    with pytest.raises(tilery.InputError, match=r'"a".*\[2, 3\].*\[4, 3\]'):
        tilery.compile(ADD, shapes={"a": [4, 3]}).run({"a": ROWS, "b": ROWS})


@pytest.mark.parametrize("contents", [b"", b"just some text\n", ADD[: len(ADD) // 2]])
def test_a_file_that_is_not_onnx_is_named(tmp_path, contents):
    (path := tmp_path / "notes.txt").write_bytes(contents)
    with pytest.raises(tilery.ModelError, match=r"notes\.txt.*not an ONNX model"):
        tilery.compile(path)


def test_missing_file_or_directory_is_named(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(tilery.FileError, match=path.name):
            tilery.compile(path)


def test_unsupported_operators_are_listed_all_at_once():
    text = "g (float[3] x) => (float[3] y) { [first] t = Frobnicate(x) [second] y = Transmogrify(t) }"
    with pytest.raises(tilery.UnsupportedError) as caught:
        tilery.compile(serialize_model(text))
    assert all(word in str(caught.value) for word in ("Frobnicate", "first", "Transmogrify", "second"))


@pytest.mark.parametrize("index", [1000, -1001, 2**40, -(2**63)])
def test_out_of_range_index_fails_and_model_stays_usable(index):
    table = generate_normal(1000, 64)
    model = tilery.compile(serialize_model("g (int64[n] i) => (float[n, 64] y) { [lookup] y = Gather(t, i) }", t=table))
    indices = np.arange(1000)
    with pytest.raises(tilery.RunError, match=r"lookup.*range"):
        model.run({"i": np.append(indices, index)})
    np.testing.assert_array_equal(model.run({"i": indices})["y"], table)
