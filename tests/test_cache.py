"""The compile cache, with real failures injected."""

import os
import signal
import stat
import subprocess
import time

import numpy as np
import onnx
import pytest
import tilery
from samples import (
    ADD,
    CLASSIFIER,
    SUM_OVER_GIVEN_AXES,
    Perceptron,
    assert_close,
    build_python_command,
    classify_reference,
    generate_normal,
    run_python,
)

COMPILE_AND_CHECK = """
    from samples import Perceptron
    model = tilery.compile(Perceptron().bytes)
    Perceptron().check_model(model)
    print(model.compilations)
"""


def list_entries(cache, suffix=".entry"):
    return sorted(cache.rglob(f"*{suffix}"))


def test_a_second_process_compiles_nothing():
    assert [run_python(COMPILE_AND_CHECK) for _ in range(2)] == ["1\n", "0\n"]


def test_variants_are_cached_too():
    x = generate_normal(2, 3)
    for axes, compilations in (((0, 1), 2), ((1, 0), 0)):
        model = tilery.compile(SUM_OVER_GIVEN_AXES)
        for axis in axes:
            np.testing.assert_allclose(model.run({"x": x, "axes": [axis]})["y"], x.sum(axis), rtol=1e-6)
        assert model.compilations == compilations


def test_key_covers_content_and_options(tmp_path):
    first = Perceptron(seed=0)
    assert tilery.compile(first.save(tmp_path)).compilations == 1
    assert tilery.compile(first.save(tmp_path, "renamed.onnx")).compilations == 0
    for options in ({"threads": 7}, {"shapes": {"x": [3, 64]}}, {"target": "aarch64"}):
        assert tilery.compile(first.bytes, **options).compilations == 1
    second = Perceptron(seed=9)
    second.check_model(tilery.compile(second.save(tmp_path)))


def test_the_key_covers_external_data(tmp_path):
    for seed in (0, 9):
        sample = Perceptron(seed=seed)
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(sample.proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
        for compilations in (1, 0):
            sample.check_model(model := tilery.compile(tmp_path / "m.onnx"))
            assert model.compilations == compilations


def test_entry_stores_weights_that_are_not_raw_data():
    for compilations in (1, 0):
        model = tilery.compile(CLASSIFIER)
        assert_close(
            model.run({"features": generate_normal(3, 4)})["probabilities"], classify_reference(generate_normal(3, 4))
        )
        assert model.compilations == compilations


def test_cache_is_private_and_ignores_world_writable_entries(cache):
    tilery.compile(ADD)
    (entry,) = list_entries(cache)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry.parent, entry)] == [0o700, 0o700, 0o600]
    for path in (entry, entry.parent):
        path.chmod(0o777)
        assert tilery.compile(ADD).compilations == 1


def test_full_cache_evicts_least_recently_used(cache, monkeypatch):
    models = [Perceptron(seed=seed).bytes for seed in (0, 2, 4)]
    tilery.compile(models[0])
    limit = int(2.5 * list_entries(cache)[0].stat().st_size)
    monkeypatch.setenv("TILERY_CACHE_BYTES", str(limit))
    assert [tilery.compile(models[i]).compilations for i in (1, 0, 2, 0, 1)] == [1, 0, 1, 0, 1]
    assert sum(entry.stat().st_size for entry in list_entries(cache)) <= limit


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9] + b"corrupted", lambda data: data[:100], lambda data: b""])
def test_corrupt_entry_is_replaced(cache, corrupt):
    sample = Perceptron()
    tilery.compile(sample.bytes)
    (entry,) = list_entries(cache)
    entry.write_bytes(corrupt(entry.read_bytes()))
    for compilations in (1, 0):
        sample.check_model(model := tilery.compile(sample.bytes))
        assert model.compilations == compilations


def test_cache_recovers_from_kill_during_write(cache):
    killed_after_a_kilobyte = """
    import resource, signal
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"""
    assert (
        subprocess.run(build_python_command(killed_after_a_kilobyte + COMPILE_AND_CHECK)).returncode == -signal.SIGXFSZ
    )
    assert not [path for path in cache.rglob("*") if path.is_file()]
    # What a file system without O_TMPFILE would be left with.
    (partial := cache / "programs/abandoned.partial").touch()
    os.utime(partial, (0, time.time() - 3600))
    for compilations in (1, 0):
        Perceptron().check_model(model := tilery.compile(Perceptron().bytes))
        assert model.compilations == compilations
    assert not partial.exists()


def test_concurrent_writers_leave_one_whole_entry(cache):
    writers = [subprocess.Popen(build_python_command(COMPILE_AND_CHECK), stdout=subprocess.DEVNULL) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(list_entries(cache)) == 1 and not list_entries(cache, ".partial")
    assert run_python(COMPILE_AND_CHECK) == "0\n"


def test_failed_write_is_not_an_error(cache):
    file_size_limit = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"""
    assert run_python(file_size_limit + COMPILE_AND_CHECK) == "1\n"
    assert not list_entries(cache) and not list_entries(cache, ".partial")


@pytest.mark.parametrize("directory", ["", "/proc/read-only", os.devnull])
def test_unwritable_directory_is_not_an_error(directory, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE", directory)
    for _ in range(2):
        Perceptron().check_model(model := tilery.compile(Perceptron().bytes))
        assert model.compilations == 1


def test_missing_home_is_not_an_error(monkeypatch):
    monkeypatch.delenv("TILERY_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/proc/no-such-home")
    assert [tilery.compile(ADD).compilations for _ in range(2)] == [1, 1]


def test_cache_maps_no_files_so_noexec_mounts_work(cache):
    tilery.compile(Perceptron().bytes)
    Perceptron().check_model(model := tilery.compile(Perceptron().bytes))
    with open("/proc/self/maps") as maps:
        assert str(cache) not in maps.read()
    assert model.compilations == 0
