"""Tuning and its records. Whether a candidate wins depends on the machine, so nothing here asks that one does."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import tilery
from samples import ROOT, Perceptron, assert_close, generate_normal, run_command, serialize_model
from tilery import te

TILERY = [sys.executable, "-m", "tilery"]
VERSION_1 = ROOT / "tests/fixtures/version-1.tuning.jsonl"
"""Records for `matmul_model`, on x86-64-v3 with one thread. Never regenerate it: users have committed such files."""
VERSION_2 = ROOT / "tests/fixtures/version-2.tuning.jsonl"
"""The same records in format version 2."""
MATMUL_TARGET = {"target": "x86-64-v3", "threads": 1}


@pytest.fixture
def matmul_model(tmp_path):
    text = "g (float[128, 384] x) => (float[128, 1536] y) { y = MatMul(x, w) }"
    (tmp_path / "product.onnx").write_bytes(serialize_model(text, w=generate_normal(384, 1536)))
    return tmp_path / "product.onnx"


def build_matmul(rows):
    A, B, k = te.placeholder((rows, 48), name="A"), te.placeholder((48, 64), name="B"), te.reduce_axis(48)
    return te.create_prim_func([A, B, te.compute((rows, 64), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))])


def compile_and_save(model, **keywords):
    compiled = tilery.compile(model, **MATMUL_TARGET | keywords)
    compiled.save(model.with_suffix(".tilery"))
    return model.with_suffix(".tilery").read_bytes(), compiled.compilations


@pytest.mark.parametrize("records_name", ["product.tuning.jsonl", "elsewhere.jsonl"])
def test_a_pickled_model_keeps_its_tuning(matmul_model, records_name):
    untuned, _ = compile_and_save(matmul_model)
    records = shutil.copy(VERSION_1, matmul_model.with_name(records_name))
    keywords = {"records": records} if records_name == "elsewhere.jsonl" else {}
    tuned, _ = compile_and_save(matmul_model, **keywords)
    pickled = pickle.dumps(tilery.compile(matmul_model, **MATMUL_TARGET | keywords))
    os.remove(records)
    pickle.loads(pickle.dumps(pickle.loads(pickled))).save(restored := matmul_model.with_name("restored.tilery"))
    assert restored.read_bytes() == tuned != untuned


def test_function_tuned_at_one_size_is_correct_at_other_sizes(tmp_path):
    func, records = build_matmul(te.var("n")), tmp_path / "records.jsonl"
    tuned = tilery.tune(func, sizes={"n": 40}, seconds=2, records=records)
    assert tuned.speedup >= 1 and tuned.records == records
    assert tilery.structural_equal(tuned.func, tilery.auto_schedule(func, records=records))
    a, b, out = generate_normal(7, 48), generate_normal(48, 64), np.empty((7, 64), np.float32)
    tilery.build(tuned.func)(a, b, out)
    assert_close(out, a @ b)


def test_the_command_tunes_a_convolution_and_checks_it(tmp_path):
    text = "g (float[1, 32, 20, 20] x) => (float[] y) { c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c) }"
    (model := tmp_path / "m.onnx").write_bytes(serialize_model(text, w=generate_normal(32, 32, 3, 3)))
    report = json.loads(run_command([*TILERY, "tune", model, "--seconds", "2", "--json"]))
    assert report["candidates"] > 0 and report["after_ms"] <= report["before_ms"] and not report["warnings"]
    assert len((tmp_path / "m.tuning.jsonl").read_text().splitlines()) == len(report["changes"])
    run_command([*TILERY, "check", model])


def test_several_calls_are_tuned_for_together(tmp_path):
    perceptron, calls = (
        Perceptron(),
        {"few": generate_normal(2, 64), "many": generate_normal(300, 64), "unfit": generate_normal(2, 3)},
    )
    few, many, unfit = (f"--call={tmp_path / name}.npz" for name in calls)
    for name, x in calls.items():
        np.savez(tmp_path / name, x=x)
    command = [*TILERY, "tune", path := perceptron.save(tmp_path), "--seconds", "0.5", "--json"]
    assert json.loads(run_command([*command, few, many]))["candidates"] > 0
    perceptron.check_model(tilery.compile(path))
    assert "is float32[2, 3]" in subprocess.run([*command, few, unfit], capture_output=True, text=True).stderr


@pytest.mark.filterwarnings("error")
def test_version_1_records_change_code_and_cache_key(matmul_model):
    default, _ = compile_and_save(matmul_model)
    other_threads, _ = compile_and_save(matmul_model, threads=3)
    shutil.copy(VERSION_1, matmul_model.with_suffix(".tuning.jsonl"))
    tuned, compilations = compile_and_save(matmul_model)
    assert tuned != default and compilations == 1
    assert compile_and_save(matmul_model) == (tuned, 0)
    assert compile_and_save(matmul_model, records=os.devnull) == (default, 0)
    assert compile_and_save(matmul_model, threads=3) == (other_threads, 0)
    traces = [json.loads(line)["trace"] for line in VERSION_1.read_text().splitlines()]
    assert [tilery.Trace.from_json(json.dumps(trace)) for trace in traces if trace]


def test_both_record_versions_give_the_same_code(matmul_model):
    assert (
        compile_and_save(matmul_model, records=VERSION_2)[0]
        == compile_and_save(matmul_model, records=VERSION_1)[0]
        != compile_and_save(matmul_model)[0]
    )


def test_corrupt_records_are_reported_and_skipped(matmul_model, tmp_path):
    expected, _ = compile_and_save(matmul_model, records=VERSION_1)
    (records := tmp_path / "r.jsonl").write_bytes(b'\xff{"cut\n{"version": 3}\n' + VERSION_1.read_bytes())
    with pytest.warns(UserWarning) as caught:
        assert compile_and_save(matmul_model, records=records)[0] == expected
    first, second = (str(warning.message) for warning in caught)
    assert "r.jsonl:1: skipped a corrupt" in first and "r.jsonl:2: skipped a tuning record of version 3" in second
    command = [*TILERY, "compile", matmul_model, "--records", records, "-o", tmp_path / "out.tilery"]
    assert f"warning: {first}" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_measurement_goes_to_an_executor(kind, tmp_path):
    spawn = multiprocessing.get_context("spawn")
    perceptron = Perceptron()
    with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(2, spawn) as executor:
        path, inputs = perceptron.save(tmp_path), {"x": generate_normal(16, 64)}
        assert tilery.tune(path, inputs=inputs, seconds=2, threads=1, executor=executor, workers=2).candidates > 0
    perceptron.check_model(tilery.compile(path, threads=1))


def test_an_executors_failure_reaches_the_caller():
    (executor := ThreadPoolExecutor()).shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        tilery.tune(build_matmul(40), executor=executor)


@pytest.mark.usefixtures("local_ray")
def test_ray_example_runs(tmp_path):
    printed = run_command([sys.executable, ROOT / "examples/ray_tune.py", Perceptron().save(tmp_path), "2"])
    assert int(printed.splitlines()[-1].split()[0]) > 0


def test_sigint_stops_tuning(matmul_model):
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        tilery.tune(matmul_model, seconds=600)


def test_invalid_arguments_are_rejected(matmul_model, tmp_path):
    random = serialize_model("g (float[64] x) => (float[64] y) { y = RandomNormalLike(x) }")
    (tmp_path / "notes.txt").write_text("some notes")
    for workload, keywords, error, words in [
        (matmul_model.read_bytes(), {}, tilery.InputError, "no default path for its records"),
        (matmul_model, {"seconds": -1}, tilery.InputError, "not a valid duration"),
        (matmul_model, {"records": matmul_model}, tilery.InputError, "not a file of tuning records"),
        (matmul_model, {"records": tmp_path / "notes.txt"}, tilery.InputError, "not a file of tuning records"),
        (matmul_model, {"records": tmp_path / "no/such"}, tilery.FileError, "cannot write"),
        (matmul_model, {"inputs": {"x": generate_normal(2)}}, tilery.InputError, "has shape"),
        (matmul_model, {"inputs": [{}, {"x": generate_normal(2)}]}, tilery.InputError, "the model takes"),
        (matmul_model, {"inputs": []}, tilery.InputError, "no call"),
        (build_matmul(te.var("n")), {}, tilery.InputError, "symbolic size n"),
        (random, {"records": tmp_path / "r"}, tilery.UnsupportedError, "differ from run to run"),
    ]:
        with pytest.raises(error, match=words):
            tilery.tune(workload, **{"seconds": 0} | keywords)
    with pytest.raises(tilery.FileError, match="tuning records"):
        tilery.compile(matmul_model, records=tmp_path / "missing")
