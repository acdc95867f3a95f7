"""ONNX's own operator tests and random graphs, on a GPU. The mock driver runs a sample."""

import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tilery
from gpus import DRIVER, IS_MOCK_DRIVER, check_driver_usage, needs_gpu  # noqa: F401
from random_graphs import RandomGraph
from test_conformance import CASES, EXPECTED_PASSES, assert_outputs_match, to_arrays

pytestmark = needs_gpu

COUNT = int(os.environ.get("TILERY_GPU_CASES", 60 if IS_MOCK_DRIVER else len(EXPECTED_PASSES))) if DRIVER else 0


def get_sample_seed():
    """The commit's hash, so that successive commits cover all operator tests and a failure repeats."""
    command = ["git", "rev-parse", "HEAD"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", sorted(random.Random(get_sample_seed()).sample(sorted(EXPECTED_PASSES), COUNT)))
def test_conformance_case_passes(name):
    case = CASES[name]
    model = tilery.compile(case.model.SerializeToString(), device="cuda")
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), to_arrays(inputs), strict=False))
        results = model.run(feeds)
        assert_outputs_match([results[output.name] for output in model.outputs], to_arrays(outputs), case)


@pytest.mark.parametrize("seed", range(COUNT // 6))
def test_random_graph_matches_reference(seed):
    graph = RandomGraph(seed)
    model = tilery.compile(graph.build_model().SerializeToString(), device="cuda")
    for feeds, expected in graph.iter_calls():
        for actual, expected_output in zip(model.run(feeds).values(), expected, strict=True):
            np.testing.assert_allclose(
                actual, expected_output, 0, 1e-4 * max(1, abs(expected_output).max()), strict=True
            )
