"""torchvision's object detectors, with their post-processing: many host steps and data-dependent shapes.

The weights are seeded and random. They are calibrated on noise, so that scores are spread out and detections exist.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from models import Feeds, Model

IMAGE_SHAPE = (3, 320, 320)
CALIBRATION_IMAGE_COUNT = 4


def draw_images(rng: np.random.Generator) -> list[Feeds]:
    return [{"x": rng.random(IMAGE_SHAPE, dtype=np.float32)}]


def calibrate_network(network, get_output_deviations: Callable) -> None:
    """Sets batch norm statistics, and scales the given layers to their output standard deviations."""
    import torch

    def make_rescaling_hook(deviation: float) -> Callable:
        def rescale_layer(layer, _, output):
            factor = deviation / output.std()
            layer.weight *= factor
            layer.bias *= factor
            return output * factor

        return rescale_layer

    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # A positive bias keeps activations nearly linear, so that depth does not amplify rounding errors.
            torch.nn.init.constant_(layer.weight, 0.5)
            torch.nn.init.constant_(layer.bias, 1.0)
            layer.momentum = 1.0
            layer.train()
    hooks = [layer.register_forward_hook(make_rescaling_hook(x)) for layer, x in get_output_deviations(network).items()]
    with torch.no_grad():
        network(list(torch.rand(CALIBRATION_IMAGE_COUNT, *IMAGE_SHAPE)))
    for hook in hooks:
        hook.remove()
    network.eval()


def define_detector(file: str, architecture: str, get_output_deviations: Callable) -> Model:
    def export_detector(path: Path) -> None:
        import torch
        import torchvision

        torch.manual_seed(0)
        network = torchvision.models.get_model(architecture, weights=None, weights_backbone=None)
        calibrate_network(network, get_output_deviations)
        names = {"input_names": ["x"], "output_names": ["boxes", "output_1", "output_2"]}
        # torchvision's post-processing supports only the TorchScript exporter.
        torch.onnx.export(network, ([torch.rand(IMAGE_SHAPE)],), path, opset_version=17, dynamo=False, **names)

    return Model(file, export_detector, draw_images)


def get_ssdlite_deviations(network) -> dict:
    classifiers, regressors = network.head.classification_head.module_list, network.head.regression_head.module_list
    return {level[-1]: 1.5 for level in classifiers} | {level[-1]: 1.0 for level in regressors}


def get_faster_rcnn_deviations(network) -> dict:
    proposals, predictor = network.rpn.head, network.roi_heads.box_predictor
    return {proposals.cls_logits: 1.0, proposals.bbox_pred: 0.3, predictor.cls_score: 1.5, predictor.bbox_pred: 1.0}


DETECTOR_SUITE = {
    "ssdlite": define_detector("ssdlite", "ssdlite320_mobilenet_v3_large", get_ssdlite_deviations),
    "faster_rcnn": define_detector("faster_rcnn", "fasterrcnn_mobilenet_v3_large_320_fpn", get_faster_rcnn_deviations),
}
