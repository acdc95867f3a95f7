"""The `tilery` command."""

import json
import os
import pty
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from samples import (
    ADD,
    CLASSIFIER,
    COUNT_WHILE,
    Perceptron,
    assert_close,
    classify_reference,
    generate_normal,
    run_command,
    serialize_model,
)

TILERY = [sys.executable, "-m", "tilery"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_json_command(*arguments):
    return json.loads(run_command([*TILERY, *map(str, arguments), "--json"]))


def test_run_reads_every_npy_layout(tmp_path):
    text = """g (float[2, 3, 4] a, int64[2, 3] b, bool[3] c, bfloat16[2] d, double e)
        => (float[2, 3, 4] a, int64[2, 3] b, bool[3] c, bfloat16[2] d, double e) {}"""
    (tmp_path / "m.onnx").write_bytes(serialize_model(text))
    a, b = np.asfortranarray(generate_normal(2, 3, 4)), np.arange(6, dtype=">i8").reshape(3, 2).T
    rest = {"c": np.array([True, False, True]), "d": np.array([1.5, -2], ml_dtypes.bfloat16), "e": np.array(0.1)}
    np.save("a.npy", a)
    np.savez_compressed("rest.npz", b=b, **rest)
    described = run_json_command("run", "m.onnx", "--input", "a=a.npy", "--input", "rest.npz", "-o", "out.npz")
    assert described["outputs"][1] == {"name": "b", "dtype": "int64", "shape": [2, 3]}
    with np.load("out.npz") as outputs:
        for name, expected in {"a": a, "b": b.astype("<i8"), **rest}.items():
            assert (outputs[name].shape, outputs[name].tobytes()) == (expected.shape, expected.tobytes())


def test_a_saved_program_runs():
    np.save("x.npy", features := generate_normal(3, 4))
    run_json_command("compile", CLASSIFIER, "-o", "m.tilery")
    assert "probabilities: float32[3, 3]" in run_command(
        [*TILERY, "run", "m.tilery", "-i", "features=x.npy", "-o", "y"]
    )
    with np.load("y") as outputs:
        assert_close(outputs["probabilities"], classify_reference(features))


def test_the_profile_counts_operations_and_names_the_files_that_emit_writes(tmp_path):
    model = [Perceptron().save(tmp_path), "--shape", "x=50x64"]
    launches = run_json_command("bench", *model, "--profile", "--seconds", "0.01")["launches"]
    assert sum(launch["operations"] for launch in launches) == pytest.approx(2 * 50 * 256 * (64 + 32), rel=0.1)
    run_json_command("compile", *model, "--emit", "ir,llvm,asm", "-o", "kernels")
    for launch in launches:
        for suffix, sign in ((".py", "T.prim_func"), (".ll", "@kernel("), (".s", "kernel:")):
            assert sign in (tmp_path / "kernels" / launch["file"]).with_suffix(suffix).read_text()


def test_the_profile_has_a_row_for_each_host_step_and_adds_up_to_the_run(tmp_path):
    text = """g (float[50000] x) => (int64[] y) <int64 count = {3}> { positive = Relu(x)
        y = Loop<body = step (int64 i, bool c) => (bool d, int64[] z) {
            d = Identity(c) z = NonZero(positive) }>(count, "") }"""
    (tmp_path / "m.onnx").write_bytes(serialize_model(text))
    profile = run_json_command("bench", "m.onnx", "--profile", "--seconds", "0.01")
    assert {step["name"]: step["calls"] for step in profile["host_steps"]} == {"Loop": 1, "NonZero": 3}
    times = [row["microseconds"] for row in profile["launches"] + profile["host_steps"]]
    # A loop that also counted its body's time would make the overhead negative.
    assert min(*times, profile["overhead_microseconds"]) > 0
    assert sum(times) + profile["overhead_microseconds"] == pytest.approx(profile["run_microseconds"])


def test_bench_generates_inputs_and_uses_the_cache():
    first, second = (run_json_command("bench", CLASSIFIER, "--seconds", "0.01", "--threads", "1") for _ in range(2))
    assert (first["compiled"], second["compiled"], first["threads"]) == (True, False, 1)
    assert 0 < first["least_ms"] <= first["median_ms"] <= first["p99_ms"]


def test_terminal_shows_progress_and_sigint_ends_command(tmp_path):
    (tmp_path / "endless.onnx").write_bytes(COUNT_WHILE)
    np.save("zero.npy", np.float32(0))
    (screen, terminal), shown = pty.openpty(), b""
    command = [*TILERY, "bench", "endless.onnx", "--input", "step=zero.npy"]
    with subprocess.Popen(["timeout", "60", *command], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        while b"running" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == -signal.SIGINT


def test_check_names_the_first_node_that_differs(tmp_path):
    """A long sum is added up in another order once it is vectorized, which a tolerance of zero finds."""
    text = """g (float[4, 4096] x) => (float[4] y) <int64[1] last = {1}> {
        [before] a = Neg(x)
        [reordered] s = ReduceSum<keepdims=0>(a, last)
        [after] y = Abs(s)
    }"""
    (tmp_path / "m.onnx").write_bytes(serialize_model(text))
    assert run_json_command("check", "m.onnx")["agrees"]
    strict = subprocess.run([*TILERY, "check", "m.onnx", "--tolerance", "0", "--json"], capture_output=True)
    assert strict.returncode == 1 and "reordered" in json.loads(strict.stdout)["first_difference"]["node"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run add.onnx --input a=a.npy", 2, '"b"'),
        ("run add.onnx --input a.npy", 2, "NAME=a.npy"),
        ("bench add.onnx --shape a=2y3", 2, "x=1x3x224x224"),
        ("bench add.onnx --threads 0", 2, "threads"),
        ("run a.npy", 3, "not an ONNX model"),
        ("run odd.onnx", 4, "Frobnicate"),
        ("run absent.onnx", 5, "absent.onnx"),
        ("run add.onnx --input a=short.npy", 5, "short.npy"),
        ("compile add.onnx -o absent/m.tilery", 5, "absent/m.tilery"),
    ],
)
def test_each_kind_of_failure_has_its_exit_status(tmp_path, arguments, status, words):
    (tmp_path / "add.onnx").write_bytes(ADD)
    (tmp_path / "odd.onnx").write_bytes(serialize_model("g (float x) => (float y) { y = Frobnicate(x) }"))
    np.save("a.npy", generate_normal(2, 3))
    (tmp_path / "short.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    done = subprocess.run([*TILERY, *arguments.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (status, "error:") and words in done.stderr, done.stderr
