"""Models and kernels on a GPU."""

import gc
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tilery
from gpus import ForeignArray, check_driver_usage, expect_calls, get_call_count, needs_gpu, needs_mock_driver  # noqa: F401
from samples import ADD, COUNT_WHILE, SUM_OVER_GIVEN_AXES, Perceptron, assert_close, generate_normal, serialize_model

pytestmark = needs_gpu

LOOK_UP = serialize_model("g (float[m, 3] x, int64[n] i) => (float[n, 3] y) { [lookup] y = Gather(x, i) }")


def compile_for_gpu(model, **keywords):
    return tilery.compile(model, device="cuda", **keywords)


@pytest.fixture(scope="module")
def perceptron():
    return Perceptron(width=48)


def test_sizes_are_symbolic_and_repeated_ones_replay_a_graph(perceptron):
    model = compile_for_gpu(perceptron.bytes)
    assert model.device == "cuda:0"
    with expect_calls(cuGraphLaunch=0):
        for rows in 5, 1, 37, 0:
            perceptron.check_model(model, rows)
    with expect_calls(cuGraphInstantiateWithFlags=2, cuGraphLaunch=4, cuLaunchKernel=0, cuMemcpyHtoDAsync_v2=4):
        for seed, rows in enumerate([5, 37, 5, 37]):
            perceptron.check_model(model, rows, seed)
    with expect_calls(cuMemAlloc_v2=0, cuStreamSynchronize=1, cuMemcpyDtoHAsync_v2=1):
        perceptron.check_model(model, 37)
    assert model.compilations == 1


def test_cuda_graph_rebinds_tensors_without_copies(perceptron):
    model, inputs = compile_for_gpu(perceptron.bytes), [generate_normal(3, 64, seed=seed) for seed in range(4)]
    resident = [tilery.to_device(x, "cuda") for x in inputs]
    copies = dict.fromkeys(["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2"], 0)
    with expect_calls(cuGraphInstantiateWithFlags=1, cuGraphLaunch=3, **copies):
        outputs = [model.run({"x": x})["y"] for x in resident]
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y.numpy(), np.maximum(x @ perceptron.first, 0) @ perceptron.second)


@needs_mock_driver
def test_graph_cache_is_bounded_and_freed_with_model():
    text = "g (float[n] x) => (float[n] y, float[] z) { y = Relu(x) z = ReduceSum(x) }"
    gc.collect()
    before, model = get_call_count("objects"), compile_for_gpu(serialize_model(text))
    for length in sorted(2 * list(range(1, 560))):
        assert model.run({"x": np.ones(length, np.float32)})["z"] == length
    assert 1000 < get_call_count("objects") - before < 1100
    del model
    assert get_call_count("objects") - before <= 1  # the event of the process's first stream


def test_host_steps_get_only_what_they_read():
    text = """g (float[n] x) => (float[] y, float[n] z) <float zero = {0}> {
        z = Neg(x) positive = Greater(z, zero) indices = NonZero(positive)
        selected = Gather(z, indices) y = Add(selected, selected)
    }"""
    model, x = compile_for_gpu(serialize_model(text)), generate_normal(50)
    model.run({"x": x})
    with expect_calls(cuMemcpyHtoDAsync_v2=2, cuMemcpyDtoHAsync_v2=3):
        y, z = model.run({"x": x}).values()
    np.testing.assert_array_equal(z, -x)
    np.testing.assert_array_equal(y, -2 * x[None, x < 0])


def test_a_loop_keeps_its_state_on_the_device():
    text = """g (int64 turns, float[40] x, float[40] start) => (float[40] y, float[] all) <bool yes = {1}> {
        y, all = Loop(turns, yes, start) <body = b (int64 i, bool go, float[40] before)
            => (bool go, float[40] after, float[40] seen) { after = Add(before, x) seen = Neg(after) }>
    }"""
    model, x = compile_for_gpu(serialize_model(text)), np.arange(40, dtype=np.float32)
    for trip_count in 2, 9:
        with expect_calls(cuMemcpyHtoDAsync_v2=2, cuMemcpyDtoHAsync_v2=trip_count + 1):
            y, stacked = model.run({"turns": trip_count, "x": x, "start": 0 * x}).values()
        np.testing.assert_array_equal(y, trip_count * x)
        np.testing.assert_array_equal(stacked, -np.arange(1, trip_count + 1)[:, None] * x)


def test_a_run_can_be_cancelled():
    model, cancellation = compile_for_gpu(COUNT_WHILE), tilery.Cancellation()
    threading.Timer(0.05, setattr, (cancellation, "cancelled", True)).start()
    with pytest.raises(tilery.RunError, match="cancelled"):
        model.run({"step": 0}, cancellation=cancellation)
    assert model.run({"step": 50})["total"] == 100


def test_a_variant_is_made_from_inputs_on_the_device():
    model, x = compile_for_gpu(SUM_OVER_GIVEN_AXES), generate_normal(2, 3)
    for axis in 0, 1, 0:
        assert_close(
            model.run({"x": ForeignArray(x), "axes": ForeignArray(np.array([axis]))})["y"].numpy(), x.sum(axis)
        )
    assert model.compilations == 2


def test_an_index_out_of_range_names_its_node():
    model, x = compile_for_gpu(LOOK_UP), generate_normal(4, 3)
    for wrong in 4, -5, 2**40, 4:
        with pytest.raises(tilery.RunError, match=r"lookup.*out of range"):
            model.run({"x": x, "i": [0, wrong]})
        np.testing.assert_array_equal(model.run({"x": x, "i": [3, -4]})["y"], x[[3, 0]])
    with pytest.raises(tilery.RunError, match="out of range"):
        model.run({"x": ForeignArray(x), "i": [9]})


def test_threads_run_concurrently(perceptron):
    model = compile_for_gpu(perceptron.bytes)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: perceptron.check_model(model, 1 + seed % 3, seed), range(40)))


def test_tensor_larger_than_staging_memory_round_trips():
    x = np.arange(5_000_001, dtype=np.int32)
    np.testing.assert_array_equal(tilery.to_device(x, "cuda").numpy(), x)


def test_programs_are_saved_cached_and_pickled(perceptron, tmp_path):
    tilery.compile(perceptron.bytes, target="sm_80").save(tmp_path / "m.tilery")
    loaded, compiled = tilery.load(tmp_path / "m.tilery"), compile_for_gpu(perceptron.bytes)
    for model in loaded, pickle.loads(pickle.dumps(loaded)), pickle.loads(pickle.dumps(compiled)):
        perceptron.check_model(model, 3)
        assert (model.device, model.compilations) == ("cuda:0", 0)
    perceptron.check_model(tilery.compile(perceptron.bytes, target="sm_80"), 3)
    with pytest.raises(tilery.InputError, match="compiled for a GPU, and cannot run on cpu"):
        tilery.load(tmp_path / "m.tilery", device="cpu")
    tilery.compile(ADD).save(tmp_path / "m.tilery")
    with pytest.raises(tilery.InputError, match="compiled for a CPU, and cannot run on cuda:0"):
        tilery.load(tmp_path / "m.tilery", device="cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_precision_has_its_own_cache_entry(perceptron, precision, tolerance):
    x = generate_normal(20, 64)
    exact, rounded = compile_for_gpu(perceptron.bytes), compile_for_gpu(perceptron.bytes, precision=precision)
    assert rounded.compilations == 1
    assert_close(rounded.run({"x": x})["y"], exact.run({"x": x})["y"], tolerance)


@needs_mock_driver
def test_model_runs_on_second_device(perceptron):
    first, second = compile_for_gpu(ADD), tilery.compile(ADD, device="cuda:1")
    x = tilery.to_device(generate_normal(2, 3), "cuda:1")
    y = second.run({"a": x, "b": generate_normal(2, 3)})["y"]
    assert (y.device, y.__dlpack_device__(), second.compilations) == ("cuda:1", (2, 1), 0)
    np.testing.assert_array_equal(tilery.to_device(y, "cuda:0"), 2 * generate_normal(2, 3))
    with pytest.raises(tilery.InputError, match='input "a": it is on cuda:1, but the code runs on cuda:0'):
        first.run({"a": x, "b": x})


def test_invalid_device_options_are_rejected():
    with pytest.raises(tilery.UnsupportedError, match="there is no device cuda:99"):
        tilery.compile(ADD, device="cuda:99")
    with pytest.raises(tilery.InputError, match="the target is a CPU"):
        compile_for_gpu(ADD, target="aarch64")
    on_cpu, x = tilery.compile(ADD), ForeignArray(generate_normal(2, 3))
    with pytest.raises(tilery.InputError, match='input "a": it is on cuda:0, but the code runs on cpu'):
        on_cpu.run({"a": x, "b": x})
    with pytest.raises(tilery.InputError, match="an output: it is on cuda:0"):
        on_cpu.run({"a": generate_normal(2, 3), "b": generate_normal(2, 3)}, out={"y": x})
    assert on_cpu.compilations == 1


def test_cli_commands_run_on_gpu(perceptron, tmp_path, monkeypatch, capfd):
    def run_json_command(*words):
        tilery._native.command_line(["tilery", *map(str, words), "--json"])
        return json.loads(capfd.readouterr().out)

    monkeypatch.chdir(tmp_path)
    model = [perceptron.save(tmp_path), "--device", "cuda", "--shape", "x=3x64"]
    np.save(tmp_path / "x.npy", x := generate_normal(3, 64))
    run_json_command("compile", *model, "-o", "m.tilery")
    run_json_command("run", "m.tilery", "-i", "x=x.npy", "-o", "y.npz")
    assert_close(np.load(tmp_path / "y.npz")["y"], np.maximum(x @ perceptron.first, 0) @ perceptron.second)
    assert run_json_command("check", *model, "--precision", "bf16")["agrees"]
    assert run_json_command("bench", *model, "--seconds", "0")["device"] == "cuda:0"
    profile = run_json_command("bench", *model, "--seconds", "0", "--profile")
    assert len(profile["launches"]) >= 2
    assert all(0 < launch["microseconds"] < 2 * profile["run_microseconds"] for launch in profile["launches"])
    assert run_json_command("explain", *model, "--seconds", "0")["launches"] == len(profile["launches"])
    assert run_json_command("tune", *model)["error"]["message"] == "only kernels for a CPU can be tuned"


SCALE_ROWS = """
@T.prim_func
def scale(A: T.Buffer(("n", 4)), B: T.Buffer(("n", 5))):
    for i in T.thread_binding(n, thread="blockIdx.x"):
        for j in T.thread_binding(4, thread="threadIdx.x"):
            B[i, j] = A[i, j] * 2
"""


@pytest.mark.parametrize("skip", [0, 1])
def test_kernel_writes_host_and_device_arrays(skip):
    kernel, a = tilery.build(tilery.parse(SCALE_ROWS), device="cuda"), generate_normal(3, 4)
    expected = np.hstack([2 * a, np.ones((3, 1))])
    kernel(a, out := np.ones((3, 5), np.float32))
    np.testing.assert_array_equal(out, expected)
    out = ForeignArray(np.ones(16, np.float32), lambda base: base[skip:][:15].reshape(3, 5))
    with expect_calls(cuMemcpyDtoDAsync_v2=2 * skip, cuMemcpyHtoDAsync_v2=1):
        kernel(ForeignArray(a), out)
    np.testing.assert_array_equal(out.numpy(), expected)
    with pytest.raises(tilery.InputError, match="argument B: the kernel writes it"):
        kernel(a, ForeignArray(np.ones((5, 3), np.float32), np.transpose))
    with pytest.raises(tilery.InputError, match="argument A: it is on cuda:0, but the code runs on cpu"):
        tilery.interpret(tilery.parse(SCALE_ROWS), ForeignArray(a), np.ones((3, 5), np.float32))


REVERSE_IN_SHARED_MEMORY = """
@T.prim_func
def reverse(A: T.Buffer((16384,)), B: T.Buffer((16384,))):
    S = T.alloc_buffer((16384,), scope="shared")
    for block in T.thread_binding(1, thread="blockIdx.x"):
        for i in range(64):
            for j in T.thread_binding(256, thread="threadIdx.x"):
                S[i * 256 + j] = A[i * 256 + j]
        for i in range(64):
            for j in T.thread_binding(256, thread="threadIdx.x"):
                B[i * 256 + j] = S[16383 - i * 256 - j]
"""


def test_a_kernel_may_use_more_than_48_kib_of_shared_memory():
    a, b = generate_normal(16384), np.zeros(16384, np.float32)
    with expect_calls(cuFuncSetAttribute=1):
        tilery.build(tilery.parse(REVERSE_IN_SHARED_MEMORY), device="cuda")(a, b)
    np.testing.assert_array_equal(b, a[::-1])


@pytest.mark.parametrize("rows", [0, 6, 5000])
def test_a_loop_around_launches_runs_them_in_order(rows):
    text = """
@T.prim_func
def rotate(A: T.Buffer(("n + 1", 4))):
    for t in range(n):
        for i in T.thread_binding(4, thread="blockIdx.x"):
            A[t + 1, i] = A[t, (i + 1) % 4] + 1
"""
    kernel = tilery.build(tilery.parse(text), device="cuda")
    for first in 0, 10, 20:
        a = np.zeros((rows + 1, 4), np.float32)
        a[0] = start = first + np.arange(4)
        kernel(a)
        np.testing.assert_array_equal(a[-1], np.roll(start, -rows) + rows)


def test_tensor_expressions_take_the_default_rules():
    x = tilery.te.placeholder((7, 9), name="x")
    y = tilery.te.compute((9, 7), lambda i, j: x[j, i] + 1, name="y")
    func = tilery.auto_schedule(tilery.te.create_prim_func([x, y]), device="cuda")
    assert "threadIdx" in str(func)
    tilery.build(func, device="cuda")(generate_normal(7, 9), out := np.zeros((9, 7), np.float32))
    np.testing.assert_array_equal(out, generate_normal(7, 9).T + 1)
    np.testing.assert_array_equal(
        tilery.te.compile([x], [y], device="cuda").run({"x": generate_normal(7, 9)})["y"], out
    )
