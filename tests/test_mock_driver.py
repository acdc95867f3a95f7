"""The GPU tests on the mock driver, and the errors on machines without a usable GPU."""

import os
import re
import sys
from pathlib import Path

import pytest
import tilery
from samples import ADD, ROOT, run_command, run_python

LIBRARY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/libtilery_mock_driver.so"
PRELUDE = """
from samples import ADD, serialize_model
def attempt(work):
    try:
        work()
        print("done")
    except tilery.Error as error:
        print(type(error).__name__, repr(str(error)))
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """The file that new processes load as the driver."""
    (link := tmp_path / "libcuda.so.1").symlink_to(LIBRARY.resolve(strict=True))
    (tmp_path / "libcuda.so").symlink_to(link)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    return link


def run_script_lines(*lines, **settings):
    variables = {f"MOCK_DRIVER_{name.upper()}": str(value) for name, value in settings.items()}
    return run_python(PRELUDE + "\n".join(lines), env=os.environ | variables).splitlines()


@pytest.mark.parametrize("file", sorted({x.name for x in ROOT.glob("tests/test_gpu*.py")} - {"test_gpu_torch.py"}))
def test_gpu_tests_pass_on_mock_driver(driver, file):
    printed = run_command([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests" / file])
    assert "skipped" not in printed.splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "no NVIDIA driver was found"),
        ({"devices": 0}, "finds no CUDA device"),
        ({"version": 11_080}, "driver is too old: it has CUDA 11.8"),
        ({"capability": 75}, "cuda:0 is too old: it is sm_75"),
    ],
)
def test_without_a_usable_gpu_nothing_runs_but_programs_are_saved(driver, tmp_path, settings, cause):
    if settings is None:
        driver.unlink()
        driver.write_text("no library")
    path = repr(str(tmp_path / "m.tilery"))
    saved, *refusals, providers, warning = run_script_lines(
        "model, x = tilery.compile(ADD, target='sm_90', precision='bf16'), np.ones((1, 3), 'f')",
        f"attempt(lambda: model.save({path}))",
        f"attempt(lambda: tilery.load({path}))",
        "attempt(lambda: model.run({'a': x, 'b': x}))",
        "attempt(lambda: tilery.compile(ADD, device='cuda'))",
        "attempt(lambda: tilery.to_device(x, 'cuda'))",
        "attempt(lambda: tilery.InferenceSession(ADD, providers=['CUDAExecutionProvider'], enable_fallback=False))",
        "print(*tilery.onnxruntime.get_available_providers())",
        "import warnings; warnings.showwarning = lambda message, *_: print(repr(message))",
        "tilery.InferenceSession(ADD, providers=['CUDAExecutionProvider'])",
        **settings or {},
    )
    assert (saved, providers, len(refusals)) == ("done", "CPUExecutionProvider", 5)
    assert all(line.startswith("UnsupportedError") and cause in line for line in refusals), refusals
    assert cause in warning


def test_the_oldest_supported_driver_runs_a_model(driver):
    lines = (
        "model, x = tilery.compile(ADD, device='cuda'), np.ones((1, 3), 'f')",
        "print(model.run(dict(a=x, b=x))['y'])",
    )
    assert run_script_lines(*lines, version=12_000) == ["[[2. 2. 2.]]"]


@pytest.mark.parametrize(("name", "cause"), [("libcuda.so.1", 'has no "cu'), ("libcuda.so", "hides the NVIDIA driver")])
def test_an_incomplete_driver_library_is_an_error(driver, name, cause):
    (library := driver.with_name(name)).unlink()
    source = "int cuDriverGetVersion(int *version) { *version = 12000; return 0; }"
    run_command(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source)
    (outcome,) = run_script_lines("attempt(lambda: tilery.compile(ADD, device='cuda'))")
    assert outcome.startswith("UnsupportedError") and cause in outcome


def test_a_program_for_a_larger_gpu_is_refused(driver):
    newer, wider = run_script_lines(
        "x = np.ones((1, 3), 'f')",
        "attempt(lambda: tilery.compile(ADD, target='sm_90').run({'a': x, 'b': x}))",
        "from test_gpu_runtime import REVERSE_IN_SHARED_MEMORY as text",
        "attempt(lambda: tilery.build(tilery.parse(text), device='cuda'))",
        capability=86,
        shared_bytes=50_000,
    )
    assert "needs sm_90, but cuda:0 is sm_86" in newer
    assert re.search("shared memory", wider) and not wider.startswith("InternalError")


def test_out_of_memory_is_recoverable(driver):
    run, weights, *later = run_script_lines(
        "model = tilery.compile(ADD, device='cuda')",
        "add = lambda rows: model.run({'a': np.ones((rows, 3), 'f'), 'b': np.ones((rows, 3), 'f')})",
        "attempt(lambda: add(40_000))",
        "text = 'g (float[300000] x) => (float[300000] y) { y = Add(x, w) }'",
        "attempt(lambda: tilery.compile(serialize_model(text, w=np.arange(300_000, dtype='f')), device='cuda'))",
        "attempt(lambda: add(1500))",
        # only after the pool has released its cached blocks
        "attempt(lambda: tilery.to_device(np.zeros(980_000, 'b'), 'cuda'))",
        memory_bytes=1_000_000,
    )
    assert all(re.match(r"RunError .out of GPU memory: cannot allocate \d+ bytes on cuda:0", x) for x in (run, weights))
    assert later == ["done", "done"]


def test_forked_child_error_suggests_spawn(driver):
    *child, parent = run_script_lines(
        "import os",
        "model, x = tilery.compile(ADD, device='cuda'), np.ones((1, 3), 'f')",
        "run = lambda: model.run({'a': x, 'b': x}, output_device='cuda')['y']",
        "y = run()",
        "if os.fork() == 0: attempt(run); attempt(y.numpy); del model, y; sys.exit()",
        "assert os.wait()[1] == 0",
        "attempt(run)",
    )
    assert len(child) == 2 and all("after a fork" in line and "spawn" in line for line in child)
    assert parent == "done"


def test_a_crashed_kernel_is_an_error(driver):
    first, later = run_script_lines(
        "model, x = tilery.compile(ADD, device='cuda'), tilery.to_device(np.ones((1, 3), 'f'), 'cuda')",
        "overlong = tilery._native.device_array_at(x.data_ptr(), x.dtype, [100, 3], 'cuda')",
        "attempt(lambda: model.run({'a': overlong, 'b': overlong}))",
        "attempt(x.numpy)",
    )
    assert "has crashed" in first and "has crashed" in later


def test_gpu_only_options_are_rejected_on_cpu():
    with pytest.raises(tilery.UnsupportedError, match='precision "bf16" is not supported on a CPU'):
        tilery.compile(ADD, precision="bf16")
    with pytest.raises(tilery.UnsupportedError, match='precision "int4" is not supported'):
        tilery.compile(ADD, target="sm_90", precision="int4")
    with pytest.raises(tilery.UnsupportedError, match='device "cuda:x" is not supported'):
        tilery.compile(ADD, device="cuda:x")
