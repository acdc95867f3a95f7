"""Models written in ONNX's text syntax, and their results under ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import tilery


def parse_model(text, opset=21, **constants):
    """`text` is a graph's signature and body, perhaps followed by functions of the domain `local`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]> g {text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def compile_model(text, opset=21, **constants):
    return tilery.compile(parse_model(text, opset, **constants).SerializeToString())


def generate_normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def assert_matches_onnxruntime(model, *calls, tolerance=1e-5):
    """Returns the compiled model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    reference = onnxruntime.InferenceSession(model.SerializeToString(), options)
    ours = tilery.compile(model.SerializeToString())
    for feeds in calls:
        for actual, expected in zip(ours.run(feeds).values(), reference.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-5, tolerance, strict=True)
    return ours
