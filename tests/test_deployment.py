"""The examples, and coexistence with other users of LLVM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tilery
from samples import CLASSIFIER, ROOT, assert_close, classify_reference, run_command

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))


def test_a_rust_service_is_small_and_needs_no_compiler(tmp_path, monkeypatch):
    (command := tmp_path / "tilery").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tilery "$@"\n')
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    run_command(["cargo", "build", "--release", "--locked", "--target-dir", TARGET], cwd=ROOT / "examples/service")
    service = TARGET / "release/service"
    answer, refusal = run_command([service], input="1 2 3 4\n1 2\n", env={}).splitlines()
    assert_close(np.array(json.loads(answer)), classify_reference([1, 2, 3, 4]))
    assert refusal == 'error: input "features" is float32[1, 2], but the model takes float32[batch, 4]'
    assert service.stat().st_size < 3_000_000


def test_a_build_without_llvm_names_the_package_to_install(tmp_path):
    run_command(["rustc", "--edition", "2024", ROOT / "crates/codegen/build.rs", "-o", tmp_path / "build"])
    printed = run_command([tmp_path / "build"], env={"PATH": str(tmp_path)})
    assert "cargo::error=On Debian: apt install llvm-22-dev" in printed


def test_a_c_program_runs_a_saved_model(tmp_path):
    run_command(["make", "c-library"], cwd=ROOT)
    library, program, saved = TARGET / "release", tmp_path / "classify", tmp_path / "m.tilery"
    flags = ["-Wall", "-Wextra", "-Werror", "-Icrates/runtime/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    run_command(["cc", "examples/c/classify.c", *flags, "-ltilery_runtime", "-o", program], cwd=ROOT)
    tilery.compile(CLASSIFIER).save(saved)
    name, *numbers = run_command([program, saved, "1", "2", "3", "4"]).split()
    assert name == "probabilities:"
    assert_close(np.float32(numbers), classify_reference([1, 2, 3, 4]))
    for arguments, words in (([saved, "1"], "float32[batch, 4]"), ([CLASSIFIER, "1"], "not a saved Tilery program")):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 1 and words in done.stderr


def test_examples_disable_ray_cloud_metadata_requests():
    """This starts no Ray. It calls the one function that would ask, with the question replaced."""
    source = """
import os
from local_ray import ray
from ray._common.usage import usage_lib
usage_lib.get_cloud_from_metadata_requests = lambda: "asked"
cluster = usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
print(cluster.cloud_provider, usage_lib.usage_stats_enabled(), ray._private.ray_constants.ENABLE_RAY_CLUSTER)
"""
    assert run_command([sys.executable, "-c", source], cwd=ROOT / "examples", env={}) == "local False False\n"


@pytest.mark.usefixtures("local_ray")
def test_ray_data_runs_batches():
    rows = np.random.default_rng(0).standard_normal((1000, 4), dtype=np.float32)
    printed = run_command([sys.executable, ROOT / "examples/ray_batch.py"])
    assert f"rows in each class: {np.bincount(classify_reference(rows).argmax(1)).tolist()}" in printed


def test_the_demo_ranks_the_passages_about_code_first():
    ranked = run_command([sys.executable, ROOT / "examples/demo.py"]).splitlines()[3:5]
    assert {line.split()[1] for line in ranked} == {"Profile", "A"}


@pytest.mark.parametrize("first", ["tilery", "numba"])
def test_llvm_does_not_conflict_with_numba(first):
    source = f"""
import os, sys
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
import {first}, numba, tilery
model = tilery.compile({str(CLASSIFIER)!r})
print(round(numba.njit(lambda x: x.sum())(model.run({{"features": [[1, 2, 3, 4]] * 7}})["probabilities"])))
"""
    assert run_command([sys.executable, "-c", source]) == "7\n"
