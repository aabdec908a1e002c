"""How a photo becomes a model's input, and Hugging Face's file that says so."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_opt.quantization.data.files import read_text
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import Array

_BICUBIC = 3
_FILTERS = range(6)
# From this size on, ConvNeXt's processor stretches a photo instead of cropping it.
_LARGEST_CROPPED = 384


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: tuple[int, int] | None = None
    """The height and width of the result. Without it, the photo keeps its proportions."""
    short_side: int | None = None
    """The photo is scaled to this, and its centre is cropped."""
    stretched: tuple[int, int] | None = None
    """Or it is stretched to this. With neither, it is scaled to just cover `size`."""
    pixel_range: float = 1.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    resample: int = _BICUBIC

    @staticmethod
    def read(path: Path) -> Preprocessing:
        try:
            return _from_config(json.loads(read_text(path)))
        except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError, RecursionError) as error:
            raise InputError(
                f"{str(path)!r} is not an image model's preprocessor_config.json ({error}); "
                "pass --image-size, --mean and --std instead"
            ) from error

    def pixels(self, image: Any) -> Array:
        """From an RGB or grey Pillow image, [height, width, channels] from 0 to 255."""
        height, width = self._scaled(image.height, image.width)
        crop_height, crop_width = self.size or (height, width)
        height, width = max(height, crop_height), max(width, crop_width)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        # Only the crop is computed, so that a very long and thin photo costs no more than any other.
        across, down = image.width / width, image.height / height
        box = (left * across, top * down, (left + crop_width) * across, (top + crop_height) * down)
        box = (*box[:2], min(box[2], image.width), min(box[3], image.height))
        pixels = np.atleast_3d(np.asarray(image.resize((crop_width, crop_height), self.resample, box)))
        return pixels[..., ::-1] if self.bgr else pixels

    def normalized(self, pixels: Array) -> Array:
        return np.asarray((pixels * (self.pixel_range / 255) - (self.mean or 0)) / (self.std or 1))

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        if self.stretched:
            return self.stretched
        if self.short_side:
            factor = self.short_side / min(height, width)
        else:
            assert self.size is not None
            factor = max(self.size[0] / height, self.size[1] / width)
        return round(height * factor), round(width * factor)


def _from_config(config: Mapping[str, Any]) -> Preprocessing:
    size, short_side, stretched = None, None, None
    given = config.get("size") if config.get("do_resize", True) else None
    cropped = config.get("do_center_crop", "crop_size" in config) and config.get("crop_size")
    if isinstance(given, Mapping) and "shortest_edge" in given:
        short_side = int(given["shortest_edge"])
    elif isinstance(given, int) and (cropped or config.get("crop_pct")):
        short_side = given
    elif given:
        size = stretched = _sides(given)
    if cropped:
        size = _sides(cropped)
    elif short_side and config.get("crop_pct"):
        size = (short_side, short_side)
        stretched = size if short_side >= _LARGEST_CROPPED else None
        short_side = int(short_side / config["crop_pct"])
    normalizes = config.get("do_normalize", True) and "image_mean" in config
    if not (normalizes or size or short_side):
        raise ValueError("it has no size and no image_mean")
    return Preprocessing(
        size=size,
        short_side=short_side,
        stretched=stretched,
        pixel_range=255 * float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 255,
        mean=_numbers(config["image_mean"] if normalizes else 0),
        std=_numbers(config["image_std"] if normalizes else 1),
        bgr=bool(config.get("do_flip_channel_order")),
        resample=_FILTERS[config.get("resample", _BICUBIC)],
    )


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return int(size["height"]), int(size["width"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(map(float, np.ravel(values)))
