"""The workloads that no library has: a text reader, a 3-D U-Net and an upscaler."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

_SLOPE = 0.2
_RESIDUAL_SCALE = 0.2


class Crnn(nn.Module):  # type: ignore[misc]
    """Convolutions flatten a line of 32 rows, and two bidirectional LSTM layers read its columns."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        pools = [(2, 2), (2, 2), (2, 1), (4, 1)]
        for channels, pool in zip(itertools.pairwise([1, 64, 128, 256, 512]), pools, strict=True):
            self.stem.extend([nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1])])
            self.stem.extend([nn.ReLU(), nn.MaxPool2d(pool)])
        self.lstm = nn.LSTM(512, 256, num_layers=2, bidirectional=True)
        self.head = nn.Linear(512, 96)

    def forward(self, x: Any) -> Any:
        columns = self.stem(x)[:, :, 0].permute(2, 0, 1)
        states, _ = self.lstm(columns)
        return self.head(states)


class UNet3d(nn.Module):  # type: ignore[misc]
    """One level of a U-Net with instance normalization, around the levels below it."""

    def __init__(self, channels: int = 1, width: int = 32, levels: int = 4) -> None:
        super().__init__()
        is_top = channels == 1
        self.encoder = _twice(channels, width, stride=1 if is_top else 2)
        self.below = None
        if levels > 1:
            self.below = nn.Sequential(UNet3d(width, 2 * width, levels - 1), nn.ConvTranspose3d(2 * width, width, 2, 2))
            self.decoder = _twice(2 * width, width, stride=1)
        self.head = nn.Conv3d(width, 3, 1) if is_top else nn.Identity()

    def forward(self, x: Any) -> Any:
        x = self.encoder(x)
        if self.below is not None:
            x = self.decoder(torch.cat([self.below(x), x], 1))
        return self.head(x)


def esrgan() -> Any:
    """Six groups of three dense blocks, and then two doublings of the image."""
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1))
    for _ in range(6):
        model.append(_Residual(nn.Sequential(*(_dense_block() for _ in range(3)))))
    for _ in range(2):
        model.extend([nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(_SLOPE)])
    return model.append(nn.Conv2d(64, 3, 3, padding=1))


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, branch: Any) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Any) -> Any:
        return x + _RESIDUAL_SCALE * self.branch(x)


class _Growing(nn.Module):  # type: ignore[misc]
    """Each layer appends its channels to those that the next one reads."""

    def __init__(self, widths: range) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, widths.step, 3, padding=1) for width in widths)

    def forward(self, x: Any) -> Any:
        parts = [x]
        for layer in self.layers:
            parts.append(nn.functional.leaky_relu(layer(x), _SLOPE))
            x = torch.cat(parts, 1)
        return x


def _dense_block() -> Any:
    return _Residual(nn.Sequential(_Growing(range(64, 192, 32)), nn.Conv2d(192, 64, 3, padding=1)))


def _twice(channels: int, width: int, *, stride: int) -> Any:
    block = nn.Sequential()
    for convolution in (nn.Conv3d(channels, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)):
        block.extend([convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()])
    return block
