"""Starts the fuzzers' corpora from the project's own models and scripts."""

import hashlib
import re
import tempfile
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import defs, helper
from tilery import _native

ROOT = Path(__file__).parent.parent
MAX_SEED_BYTES = 8192
TESTS_WITH_MODELS = ["test_models.py", "test_onnx_*.py"]
SCRIPT = re.compile(r'@T\.prim_func.*?(?="#|"""|```|\Z)', re.DOTALL)


def add_seeds(target: str, seeds: Iterable[bytes]) -> None:
    directory = ROOT / "fuzz/corpus" / target
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (directory / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def collect_test_models() -> set[bytes]:
    """The small models that the tests build."""
    models: set[bytes] = set()
    serialize = onnx.ModelProto.SerializeToString

    def record_model(model: onnx.ModelProto, **keywords: bool) -> bytes:
        models.add(serialized := serialize(model, **keywords))
        return serialized

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx.ModelProto, "SerializeToString", record_model)
        pytest.main(["--quiet", *(str(path) for name in TESTS_WITH_MODELS for path in ROOT.glob(f"tests/{name}"))])
    return {model for model in models if len(model) <= MAX_SEED_BYTES}


def build_single_node_model(schema: defs.OpSchema, rank: int, with_options: bool) -> bytes:
    """A model that names an operator and its attributes, which a fuzzer would not generate. It may be invalid."""
    kinds = defs.OpSchema.AttrType
    samples = {kinds.INT: 1, kinds.INTS: [1] * max(rank - 2, 1), kinds.FLOAT: 0.5, kinds.FLOATS: [0.5]}
    formals = [x for x in schema.inputs if with_options or x.option != defs.OpSchema.FormalParameterOption.Optional]
    node = helper.make_node(schema.name, [x.name for x in formals], ["result"])
    for name, attribute in schema.attributes.items():
        if with_options and attribute.default_value.name:
            node.attribute.append(attribute.default_value)
        elif attribute.type in samples and (with_options or attribute.required):
            node.attribute.append(helper.make_attribute(name, samples[attribute.type]))
    graph = helper.make_graph([node], "g", [], [helper.make_empty_tensor_value_info("result")])
    for formal in formals:
        if "tensor(float)" in formal.types and (formal is formals[0] or "tensor(int64)" not in formal.types):
            graph.input.append(
                helper.make_tensor_value_info(formal.name, onnx.TensorProto.FLOAT, ["n", 2, 2, 2][-rank:])
            )
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(np.ones(rank, np.int64), formal.name))
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", max(schema.since_version, 7))]
    ).SerializeToString()


def compile_models(models: list[bytes], pattern: str, *flags: str) -> list[bytes]:
    """The files that `tilery compile` writes for these."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for number, model in enumerate(models):
            (source := directory / "model.onnx").write_bytes(model)
            _native.command_line(["tilery", "compile", str(source), "-o", f"{directory}/{number}.out", *flags])
        return [path.read_bytes() for path in directory.glob(pattern)]


def collect_scripts() -> list[bytes]:
    """Those in the tests and the manual, whether they are valid or not."""
    paths = [
        path for name in ["crates/**/*.tir", "crates/**/*.rs", "tests/*.py", "docs/*.md"] for path in ROOT.glob(name)
    ]
    return [script.encode() for path in paths for script in SCRIPT.findall(path.read_text())]


def main() -> None:
    models = sorted(collect_test_models())
    add_seeds("onnx", models)
    schemas = [schema for schema in defs.get_all_schemas() if not schema.domain]
    add_seeds(
        "onnx",
        (
            build_single_node_model(schema, *variant)
            for schema in schemas
            for variant in product([1, 2, 3, 4], [False, True])
        ),
    )
    add_seeds("program", compile_models(models[::8], "*.out"))
    add_seeds("program", (path.read_bytes() for path in ROOT.glob("tests/fixtures/*.tilery")))
    add_seeds("script", collect_scripts() + compile_models(models[::8], "*.out/*", "--emit", "ir"))


if __name__ == "__main__":
    main()
