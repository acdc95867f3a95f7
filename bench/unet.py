"""A U-Net for segmentation, with random weights. Neither timm nor transformers has one."""

import itertools

import torch
from torch import nn


def build_double_conv(inputs: int, outputs: int) -> nn.Sequential:
    first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 2) -> None:
        super().__init__()
        levels = list(itertools.pairwise(widths))
        self.stem = build_double_conv(3, widths[0])
        self.down = nn.ModuleList(build_double_conv(narrow, wide) for narrow, wide in levels)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in reversed(levels))
        self.merge = nn.ModuleList(build_double_conv(2 * narrow, narrow) for narrow, _ in reversed(levels))
        self.head = nn.Conv2d(widths[0], classes, 1)
        # With the default weights the signal fades, and errors in the deep levels would not reach the output.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)
