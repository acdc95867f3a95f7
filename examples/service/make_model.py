"""Writes model.onnx: a linear classifier with arbitrary weights, small enough to keep in the repository."""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
classifier (float[batch, 4] features) => (float[batch, 3] probabilities)
<float[4, 3] weights = {0.5, 0, -0.5, 0.25, -0.25, 0, 0, 0.5, 0.25, -0.5, 0, 0.25}, float[3] bias = {1, 0, -1}>
{
    scores = Gemm(features, weights, bias)
    probabilities = Softmax(scores)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), Path(__file__).with_name("model.onnx"))
