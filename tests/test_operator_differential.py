"""Every operator against ONNX Runtime, with random opsets, attributes, optional inputs and optional outputs.

TILERY_OPERATOR_CASES sets the number of cases for each operator, and TILERY_OPERATOR_SEED the first seed.
"""

import math
import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tilery
from onnxruntime.capi import onnxruntime_pybind11_state as native
from operator_cases import GENERATORS, Case

CASE_COUNT = int(os.environ.get("TILERY_OPERATOR_CASES", "3"))
FIRST_SEED = int(os.environ.get("TILERY_OPERATOR_SEED", "0"))
# ONNX Runtime rejects some draws, mostly because it lacks a kernel for the element type.
MAX_ATTEMPTS = 100
REJECTIONS = (native.Fail, native.InvalidArgument, native.InvalidGraph, native.NotImplemented, native.RuntimeException)
TOLERANCE = 1e-4

EXCLUDED_OPERATORS = {
    # The samples depend on the generator. test_onnx_operators.py checks their distributions.
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    # ONNX Runtime does not implement these. test_conformance.py checks them against ONNX's reference.
    *("Expm1", "GeGLU", "GroupedMatMul", "Log1p", "LogCumSumExp", "Pack", "SwiGLU", "Unpack"),
    "ai.onnx.preview.FlexAttention",
}


def read_supported_operators():
    """Returns each operator's first opset and attributes, from the page that is tested to equal the registry."""
    page, operators = (Path(__file__).parents[1] / "docs/operators.md").read_text(), {}
    for domain, table in re.findall(r"## Domain `(.+)`([^#]+)", page):
        prefix = "" if domain == "ai.onnx" else f"{domain}."
        for op_type, opset, attributes in re.findall(r"\| (\w+) \| (\d+) \|(.*)", table):
            operators[prefix + op_type] = int(opset), set(re.findall(r"\w+", attributes))
    return operators


def test_every_supported_operator_has_a_generator():
    assert set(read_supported_operators()) - EXCLUDED_OPERATORS == GENERATORS.keys()


def test_every_attribute_with_a_default_is_accepted():
    supported = read_supported_operators()
    for schema in [*onnx.defs.get_all_schemas_with_history(), *native.get_all_operator_schema()]:
        min_opset, attributes = supported.get(f"{schema.domain}.{schema.name}".lstrip("."), (math.inf, None))
        if schema.since_version >= min_opset:
            defaulted = {name for name, attribute in schema.attributes.items() if attribute._default_value}
            assert defaulted <= attributes, (schema.name, schema.since_version)


def draw_valid_case(name, seed):
    """Returns a case that ONNX Runtime accepts, and its outputs there."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    for attempt in range(MAX_ATTEMPTS):
        case = Case(name, (seed, attempt))
        GENERATORS[name](case)
        try:
            session = onnxruntime.InferenceSession(case.build_model().SerializeToString(), options)
            return case, session.run(None, case.feeds)
        except REJECTIONS as error:
            last_error = error
    pytest.fail(f"ONNX Runtime rejected {MAX_ATTEMPTS} draws of {name}, the last with: {last_error}")


def assert_outputs_match(actual, expected, integer_tolerance):
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_outputs_match(actual_item, expected_item, integer_tolerance)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, TOLERANCE, TOLERANCE, strict=True)
    else:
        np.testing.assert_allclose(actual, expected, 0, integer_tolerance, strict=True)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + CASE_COUNT))
@pytest.mark.parametrize("name", sorted(GENERATORS))
def test_operator_matches_onnxruntime(name, seed, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE", "")
    case, expected = draw_valid_case(name, seed)
    model = case.build_model()
    try:
        actual = list(tilery.compile(model.SerializeToString(), threads=1).run(case.feeds).values())
        assert_outputs_match(case.select_specified(actual), case.select_specified(expected), case.integer_tolerance)
    except (AssertionError, tilery.Error) as error:
        error.add_note(f"{onnx.printer.to_text(model)}\nfeeds: {case.feeds}")
        raise
