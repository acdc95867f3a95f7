"""The examples in the manual and in the command's help run, and their own assertions hold."""

import re
import runpy
import shlex

import numpy as np
import pytest
import tilery
from samples import ROOT, assert_close, generate_normal, serialize_model
from tilery import _native, te

IMAGE_MODEL = serialize_model("g (float[n, 3, h, w] x) => (float[] y) { y = GlobalAveragePool(x) }")
TEXT_MODEL = serialize_model("g (int64[n, length] input_ids) => (float[] y) { y = Cast<to=1>(input_ids) }")


@pytest.fixture(autouse=True)
def link_examples_directory(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/extern.md",
        "docs/gpu-kernels.md",
        "docs/kernels.md",
        "docs/tuning.md",
        "docs/tutorial.md",
    ],
)
def test_page_examples_run(page, tmp_path):
    run_page(page, tmp_path)


def test_schedule_page_examples_run(tmp_path):
    A, B, k = te.placeholder((20, 30), name="A"), te.placeholder((30, 40), name="B"), te.reduce_axis(30)
    func = te.create_prim_func([A, B, te.compute((20, 40), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")])
    a, b, out = generate_normal(20, 30), generate_normal(30, 40), generate_normal(20, 40)
    run_page("docs/schedules.md", tmp_path, tilery=tilery, func=func, a=a, b=b, out=out)
    assert_close(out, a @ b)


def run_page(page, tmp_path, **given):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    (tmp_path / "page.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "page.py"), given)


def test_documented_commands_run(tmp_path, capfd):
    for command in "", "run", "bench", "check", "compile", "explain", "tune":
        assert _native.command_line(["tilery", *command.split(), "--help"]) == 0
    texts = [capfd.readouterr().out, *(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])]
    assert texts[0].count("\nExample") == 7
    np.save("a.npy", image := generate_normal(1, 3, 8, 8))
    np.save("image.npy", image)
    np.savez("inputs.npz", x=image)
    for line in sorted(set(re.findall(r"^ *(tilery +\w+ +\S+\.onnx.*)", "\n".join(texts), re.MULTILINE))):
        if "--device" not in line:
            (tmp_path / "model.onnx").write_bytes(TEXT_MODEL if "input_ids" in line else IMAGE_MODEL)
            words = shlex.split(re.sub(r"--seconds \d+", "", line), comments=True)
            duration_flags = ["--seconds", "0"] if words[1] in ("bench", "explain", "tune") else []
            assert _native.command_line(words + duration_flags) == 0, line
