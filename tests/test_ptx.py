"""NVIDIA's assembler accepts what the compiler writes, and keeps matmul accumulators in registers."""

import importlib.metadata
import re
import subprocess

import pytest
from samples import generate_normal, serialize_model
from tilery import _native

PTXAS = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")

IMAGES = """g (float[n, 3, 64, 64] x) => (float[] y) {
    a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, stem)
    b = HardSwish(a)
    c = Conv<group=64, pads=[1, 1, 1, 1]>(b, depthwise)
    d = Conv<pads=[1, 1, 1, 1]>(c, dense)
    e = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(d)
    f = GlobalAveragePool(e)
    y = Softmax<axis=1>(f)
}"""
TEXT = """g (int64[4, 197] ids) => (float[] y) {
    x = Gather(table, ids)
    q = MatMul(x, query)
    k = Transpose<perm=[0, 2, 1]>(x)
    scores = MatMul(q, k)
    shares = Softmax(scores)
    mixed = MatMul(shares, x)
    y = LayerNormalization(mixed, scale)
}"""
MODELS = {
    "images": serialize_model(
        IMAGES,
        stem=generate_normal(64, 3, 3, 3),
        depthwise=generate_normal(64, 1, 3, 3),
        dense=generate_normal(96, 64, 3, 3),
    ),
    "text": serialize_model(
        TEXT, table=generate_normal(50, 64), query=generate_normal(64, 64), scale=generate_normal(64)
    ),
    "large": serialize_model("g (float[4096, 4096] a, float[4096, 4096] b) => (float[] y) { y = MatMul(a, b) }"),
    "split": serialize_model("g (float[n, 10] x) => (float[] a, float[] b) { a, b = Split<axis=1, num_outputs=2>(x) }"),
}


@pytest.mark.parametrize(
    ("model", "target", "precision", "instruction"),
    [
        ("images", "sm_90", "fp32", "cp.async"),
        ("images", "sm_80", "fp16", "mma.sync.aligned.m16n8k16"),
        ("text", "sm_90", "fp32", "shfl.sync"),
        ("text", "sm_90", "tf32", "mma.sync.aligned.m16n8k8"),
        ("large", "sm_80", "fp32", "ld.shared.v4"),
        ("large", "sm_90", "bf16", "ldmatrix"),
        ("split", "sm_90", "fp32", "st.global"),
    ],
)
def test_every_kernel_assembles_without_spills(model, target, precision, instruction, tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODELS[model])
    flags = ["--target", target, "--precision", precision, "--emit", "asm", "-o", str(tmp_path)]
    assert _native.command_line(["tilery", "compile", str(tmp_path / "m.onnx"), *flags]) == 0
    files = list(tmp_path.glob("*.ptx"))
    assert any(instruction in file.read_text() for file in files)
    assert model != "split" or [file.read_text().count(".entry") for file in files] == [1]
    for file in files:
        command = [PTXAS, "-arch", target, "-v", file, "-o", file.with_suffix(".cubin")]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
