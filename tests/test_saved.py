"""Saved programs, and pickles."""

import multiprocessing
import pickle
import platform

import numpy as np
import onnx
import pytest
import tilery
from samples import ADD, ROOT, SUM_OVER_GIVEN_AXES, Perceptron, assert_close, classify_reference, generate_normal


@pytest.fixture
def saved(tmp_path):
    tilery.compile(Perceptron().bytes).save(tmp_path / "m.tilery")
    return tmp_path / "m.tilery"


def test_a_saved_program_takes_any_shape_and_compiles_nothing(saved):
    model = tilery.load(saved)
    for rows in (1, 50):
        Perceptron().check_model(model, rows)
    assert model.compilations == 0
    assert model.inputs == [tilery.Declaration("x", "float32", ["n", 64], False, False)]


def test_overwriting_file_keeps_loaded_program_valid(saved):
    model = tilery.load(saved)
    tilery.compile(ADD).save(saved)
    Perceptron().check_model(model)
    assert [path.name for path in saved.parent.iterdir() if path.is_file()] == [saved.name]


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_version_loads(version):
    """Made by `tilery compile examples/service/model.onnx`, with `--target x86-64-v3` and `--target aarch64`."""
    model, features = (
        tilery.load(ROOT / f"tests/fixtures/version{version}-{platform.machine()}.tilery"),
        generate_normal(5, 4),
    )
    assert_close(model.run({"features": features})["probabilities"], classify_reference(features))


def test_any_corruption_is_detected(saved):
    contents = saved.read_bytes()
    for offset in [*range(48), *range(48, len(contents), 997), len(contents) - 1]:
        flipped = bytearray(contents)
        flipped[offset] ^= 0x10
        for corrupt in (bytes(flipped), contents[:offset]):
            with pytest.raises((tilery.ModelError, tilery.UnsupportedError)):
                tilery.load(corrupt)


def test_newer_version_is_distinguished_from_corruption(saved):
    contents = saved.read_bytes()
    with pytest.raises(tilery.UnsupportedError, match="version 3"):
        tilery.load(contents[:8] + b"\3" + contents[9:])


def test_entry_points_for_onnx_never_run_a_saved_program(saved):
    for source in (saved, saved.read_bytes()):
        for entry in (tilery.compile, tilery.InferenceSession):
            with pytest.raises(tilery.ModelError, match="saved Tilery program"):
                entry(source)
    with pytest.raises(tilery.ModelError, match="not a saved Tilery program"):
        tilery.load(ADD)


def test_cross_compiled_program_reports_required_target(tmp_path):
    target, need = ("aarch64", "AArch64") if platform.machine() == "x86_64" else ("x86-64-v3", "x86-64")
    model = tilery.compile(Perceptron().bytes, target=target)
    model.save(tmp_path / "m.tilery")
    with pytest.raises(tilery.UnsupportedError, match=need):
        tilery.load(tmp_path / "m.tilery")
    with pytest.raises(tilery.UnsupportedError, match=need):
        Perceptron().check_model(model)


def test_a_model_that_needs_the_compiler_is_refused_with_advice(tmp_path):
    with pytest.raises(tilery.Error, match=r"(?s)needs the compiler.*shapes"):
        tilery.compile(SUM_OVER_GIVEN_AXES).save(tmp_path / "m.tilery")
    assert not (tmp_path / "m.tilery").exists()


def test_a_saved_program_refuses_inputs_it_was_not_made_for(tmp_path):
    tilery.compile(ADD).save(tmp_path / "m.tilery")
    model, a = tilery.load(tmp_path / "m.tilery"), generate_normal(4, 3)
    for feeds in ({"a": a}, {"a": a, "b": a[:2]}, {"a": a, "b": a[0]}, {"a": a, "b": a.astype(np.int32)}):
        with pytest.raises(tilery.InputError, match='"b"'):
            model.run(feeds)


def test_a_pickle_needs_no_file_and_can_still_make_variants(tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(ADD)
    pickled, a = pickle.dumps(tilery.compile(path, threads=3)), generate_normal(4, 3)
    path.unlink()
    model = pickle.loads(pickled)
    np.testing.assert_array_equal(model.run({"a": a, "b": a[:1]})["y"], a + a[:1])
    assert model.threads == 3


def test_models_and_sessions_reach_spawned_workers(saved, tmp_path):
    sample, external = Perceptron(), tmp_path / "external.onnx"
    onnx.save(Perceptron().proto, external, save_as_external_data=True, location="weights.bin")
    models = [tilery.compile(sample.bytes), tilery.compile(external), tilery.load(saved)]
    session, feeds = tilery.InferenceSession(sample.bytes), {"x": generate_normal(3, 64)}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(sample.check_model, models)
        np.testing.assert_array_equal(pool.apply(session.run, (None, feeds)), session.run(None, feeds))
