"""No operation loses data, and a file of the wrong kind is named."""

import json
import os
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import tilery
from samples import ADD, Perceptron, build_python_command, generate_normal, parse_model, run_python, serialize_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"5" * 64 + b"\nsize 98304\n"
SAFETENSORS_HEADER = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
SAFETENSORS = struct.pack("<Q", len(SAFETENSORS_HEADER)) + SAFETENSORS_HEADER + bytes(8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def run_command(capfd):
    """Gives a function from a command line to its exit status, standard output and standard error."""

    def run_in_process(arguments):
        return tilery._native.command_line(["tilery", *arguments.split()]), *capfd.readouterr()

    return run_in_process


def save_with_external_data():
    onnx.save(Perceptron().proto, "m.onnx", save_as_external_data=True, location="weights.bin")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "compile m.onnx -o m.onnx",
        "compile m.onnx -o weights.bin",
        "compile m.onnx -o hard_link",
        "compile m.onnx -o symbolic_link",
        "compile symbolic_link -o ./m.onnx",
        "compile m.onnx -o m.tuning.jsonl",
        "compile m.tilery -o m.tilery",
        "compile m.onnx --emit ir -o kernels",
        "run m.onnx -i x=x.npy -o x.npy",
        "run m.onnx -i x.npz -o x.npz",
        "run m.onnx -i x.npz -o weights.bin",
        "run m.tilery -i x.npz -o m.tilery",
        "explain m.onnx -o hard_link",
        "explain m.onnx -i x=x.npy -o x.npy",
        "tune m.onnx --records weights.bin",
        "tune m.onnx --call x.npz --records x.npz",
    ],
)
def test_no_command_overwrites_an_input(run_command, arguments):
    save_with_external_data()
    tilery.compile(ADD).save("m.tilery")
    np.save("x.npy", generate_normal(2, 64))
    np.savez("x.npz", x=generate_normal(2, 64))
    Path("m.tuning.jsonl").write_text("\n")
    os.link("m.onnx", "hard_link")
    os.symlink("m.onnx", "symbolic_link")
    if "--emit" in arguments:
        assert run_command(arguments)[0] == 0
        (emitted := min(Path("kernels").iterdir())).unlink()
        emitted.symlink_to("../weights.bin")
    before = read_all_files()
    status, _, errors = run_command(arguments)
    assert status == 2 and "would overwrite" in errors
    assert read_all_files() == before


@pytest.mark.parametrize("path", ["m.onnx", "weights.bin"])
def test_save_does_not_overwrite_the_source_model(path):
    save_with_external_data()
    before = read_all_files()
    with pytest.raises(tilery.InputError, match="would overwrite the model"):
        tilery.compile("m.onnx").save(path)
    assert read_all_files() == before


def test_save_follows_a_symbolic_link_and_keeps_permissions():
    Path("target").touch(0o640)
    os.symlink("target", "link")
    tilery.compile(ADD).save("link")
    assert Path("link").is_symlink() and Path("target").stat().st_mode & 0o777 == 0o640
    assert tilery.load("target").outputs[0].name == "y"


def test_save_creates_the_target_of_a_dangling_link():
    os.symlink("target", "link")
    tilery.compile(ADD).save("link")
    assert Path("link").is_symlink() and tilery.load("target").outputs[0].name == "y"


@pytest.mark.parametrize("replacement", ["Perceptron(seed=7).bytes", "ADD"])
def test_a_loaded_program_survives_a_copy_over_its_file(replacement):
    run_python(f"""
        import shutil
        from samples import ADD, Perceptron
        tilery.compile(Perceptron().bytes).save("live.tilery")
        tilery.compile({replacement}).save("new.tilery")
        model = tilery.load("live.tilery")
        shutil.copyfile("new.tilery", "live.tilery")
        Perceptron().check_model(model)
    """)


@pytest.mark.parametrize("keywords", [{}, {"mmap": True}])
def test_only_mmap_maps_the_file(keywords):
    tilery.compile(Perceptron().bytes).save("m.tilery")
    model = tilery.load("m.tilery", **keywords)
    assert (os.path.abspath("m.tilery") in Path("/proc/self/maps").read_text()) == bool(keywords)
    tilery.compile(ADD).save("m.tilery")
    Perceptron().check_model(model)


@pytest.mark.parametrize(
    "statement",
    [
        "model.save('output')",
        "model.save('new_output')",
        "tilery._native.command_line('tilery run m.onnx -i x=x.npy -o output'.split())",
    ],
)
def test_a_killed_write_leaves_no_partial_file(statement):
    Perceptron().save(Path(), "m.onnx")
    np.save("x.npy", generate_normal(100, 64))
    Path("output").write_text("previous contents")
    before = read_all_files()
    source = f"""
        import resource, signal
        model = tilery.compile("m.onnx")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        {statement}
    """
    assert subprocess.run(build_python_command(source)).returncode == -signal.SIGXFSZ
    assert read_all_files() == before


@pytest.mark.parametrize("name", ["m.onnx", "m.tilery"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "is a directory"), (LFS_POINTER, "git lfs pull"), (SAFETENSORS, "a safetensors file"), (b"", "empty file")],
    ids=["directory", "lfs", "safetensors", "empty"],
)
def test_a_file_of_the_wrong_kind_is_named(run_command, name, contents, cause):
    if contents is None:
        os.mkdir(name)
    else:
        Path(name).write_bytes(contents)
    for command in ("info", "bench"):
        status, _, errors = run_command(f"{command} {name}")
        assert status == (5 if contents is None else 3) and cause in errors
    for open_model in (tilery.compile, tilery.InferenceSession, tilery.load):
        for source in [name] if contents is None else [name, contents]:
            with pytest.raises(tilery.Error, match=cause):
                open_model(source)


def test_the_error_for_a_directory_names_a_model_in_it():
    Perceptron().save(Path(), "m.onnx")
    with pytest.raises(tilery.FileError, match=r"such as \./m\.onnx"):
        tilery.compile(".")


def test_external_data_that_is_an_lfs_pointer_is_named():
    save_with_external_data()
    Path("weights.bin").write_bytes(LFS_POINTER)
    with pytest.raises(tilery.ModelError, match=r"weights\.bin.*Git LFS pointer"):
        tilery.compile("m.onnx")


@pytest.mark.parametrize("command", ["bench", "bench --profile", "check", "explain", "tune"])
def test_generated_sizes_that_do_not_fit_name_the_shape_flag(run_command, command):
    text = "g (float[batch, 3, width] x) => (float[] y) { f = Flatten(x) y = MatMul(f, w) }"
    Path("m.onnx").write_bytes(serialize_model(text, w=generate_normal(30, 4)))
    status, _, errors = run_command(f"{command} m.onnx")
    assert status != 0 and "x=1x3x128" in errors and "--shape x=<batch>x3x<width>" in errors
    assert run_command("bench m.onnx --shape x=1x3x10 --seconds 0")[0] == 0


def test_info_describes_a_model_that_cannot_be_compiled(run_command):
    text = """g (float[n, 64] x, string[1] label) => (float[n, ?] y) {
        h = MatMul(x, w) c = Constant<value = float[3] {1, 2, 3}>() [first] a = Frobnicate(h, c) y = Frobnicate(a)
    }"""
    onnx.save(
        parse_model(text, w=generate_normal(64, 32)), "m.onnx", save_as_external_data=True, location="weights.bin"
    )
    os.remove("weights.bin")
    report = json.loads(run_command("info m.onnx --json")[1])
    assert report["inputs"][0] == {"name": "x", "type": "float32", "shape": ["n", 64]}
    assert report["outputs"] == [{"name": "y", "type": "float32", "shape": ["n", None]}]
    assert (report["opsets"], report["node_count"], report["parameter_count"]) == ({"ai.onnx": 21}, 4, 64 * 32 + 3)
    assert {entry["cause"]: len(entry["locations"]) for entry in report["unsupported"]} == {
        "operator Frobnicate is not supported": 2,
        "the element type string is not supported": 1,
    }
    status, output, _ = run_command("info m.onnx")
    assert status == 0 and "x: float32[n, 64]" in output and 'node "first" (Frobnicate) and 1 more' in output


@pytest.mark.parametrize(("shapes", "expected"), [({}, ["n", 64]), ({"x": [5, 64]}, [5, 64])])
def test_info_describes_a_saved_program_for_any_target(run_command, shapes, expected):
    tilery.compile(Perceptron().bytes, shapes=shapes, target="aarch64").save("m.tilery")
    report = json.loads(run_command("info m.tilery --json")[1])
    assert report["inputs"] == [{"name": "x", "type": "float32", "shape": expected}]
    assert report["kernels"] > 0 and report["weight_bytes"] >= 4 * 256 * (64 + 32)
