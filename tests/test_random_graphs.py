"""Random graphs of broadcasts, views, reductions and convolutions, on static and dynamic dimensions."""

import os

import numpy as np
import onnx
import pytest
import tilery
from random_graphs import RandomGraph
from tilery import _native

CASES = int(os.environ.get("TILERY_FUZZ_CASES", "60"))


@pytest.mark.parametrize("seed", range(CASES))
def test_random_graph_matches_reference_evaluator(seed):
    graph = RandomGraph(seed)
    model = tilery.compile(graph.build_model().SerializeToString())
    for feeds, expected in graph.iter_calls():
        for actual, expected_output in zip(model.run(feeds).values(), expected, strict=True):
            tolerance = 1e-4 * max(1, abs(expected_output).max())
            np.testing.assert_allclose(
                actual,
                expected_output,
                0,
                tolerance,
                strict=True,
                err_msg=onnx.printer.to_text(graph.build_model().graph),
            )


@pytest.mark.parametrize("seed", range(1_000_000, 1_000_000 + CASES))
def test_optimization_preserves_results(seed, tmp_path):
    graph, model, inputs = RandomGraph(seed), tmp_path / "model.onnx", tmp_path / "inputs.npz"
    onnx.save(graph.build_model(), model)
    np.savez(inputs, **next(graph.iter_calls())[0])
    assert _native.command_line(["tilery", "check", str(model), "--input", str(inputs), "--tolerance", "1e-4"]) == 0
