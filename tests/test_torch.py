"""`torch.compile`."""

import pytest
import tilery
import torch
from tilery.torch import backend


@pytest.fixture
def net():
    torch.manual_seed(0)
    torch.compiler.reset()
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 5)
    return nn.Sequential(*layers).eval()


def test_inference_follows_new_shapes_and_changed_weights(net):
    compiled = torch.compile(net, backend=backend)
    with torch.no_grad():
        for batch in (2, 3, 3):
            x = torch.randn(batch, 3, 8, 8)
            torch.testing.assert_close(compiled(x), net(x))
            net[0].weight *= 1.5
            net[1].running_mean += 0.25


def test_training_is_refused_clearly(net):
    compiled, x = torch.compile(net, backend=backend), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(y := compiled(x), net(x))
    with pytest.raises(tilery.UnsupportedError, match="training is not supported"):
        y.sum().backward()
    net.train()
    with pytest.raises(tilery.UnsupportedError, match="training is not supported"):
        compiled(x)
