"""ONNX's own operator tests. Each is either on the list of expected passes, or is refused by name."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import tilery
from onnx.backend.test.loader import load_model_tests

EXPECTED_PASSES = set((Path(__file__).parent / "fixtures/conformance_passes.txt").read_text().split())
# These depend on the random generator, so have no one right answer.
RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")
# A few units in the last place.
MIN_TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9}

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name: case for case in load_model_tests(kind="node") if not RANDOM.search(case.name)}


def to_arrays(value):
    if isinstance(value, list | tuple):
        return [to_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def assert_outputs_match(actual, expected, case):
    if isinstance(expected, list):
        for item, expected_item in zip(actual, expected, strict=True):
            assert_outputs_match(item, expected_item, case)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual.dtype == expected.dtype
        tolerance = max(case.rtol, MIN_TOLERANCE.get(expected.dtype.name, 0))
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), tolerance, max(case.atol, 1e-6), strict=True
        )


@pytest.mark.parametrize("name", sorted(EXPECTED_PASSES))
def test_supported_case_passes(name, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE", "")
    case = CASES[name]
    session = tilery.InferenceSession(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), to_arrays(inputs), strict=False))
        assert_outputs_match(session.run(None, feeds), to_arrays(outputs), case)


@pytest.mark.parametrize("name", sorted(CASES.keys() - EXPECTED_PASSES))
def test_unsupported_case_is_rejected_by_name(name):
    with pytest.raises(tilery.UnsupportedError, match=r'(node|input|output|initializer) "'):
        tilery.compile(CASES[name].model.SerializeToString())
