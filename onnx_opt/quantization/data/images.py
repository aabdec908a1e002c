"""`ImageFolder`."""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.quantization.data.files import AnyPath, companion, evenly_spread, in_batches
from onnx_opt.quantization.data.preprocessing import Preprocessing
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

_CONFIG = "preprocessor_config.json"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
_LAYOUTS = ("nchw", "nhwc")
_MOST_PHOTOS = 256
_PHOTOS_IN_A_FEED = 4
_LONGEST_SIDE = 16384
_NAMED_FILES = 10


@dataclass(frozen=True)
class ImageFolder:
    """Calibration data from the photos in a folder and its subfolders. Of more than 256, an even spread is used.

    config: a preprocessor_config.json or its folder. By default, the one beside the photos or the model.
        The other options override it.
    size: the input's side, or its height and width. By default, what the model fixes.
    resize: scale the short side to this before the centre is cropped. By default, the photo just covers `size`.
    pixel_range: what a white pixel is before `mean` and `std` apply: 1 by default, or 255.
    mean, std: one number, or one for each channel in the model's order.
    bgr: the model takes blue first.
    layout: "nchw" or "nhwc". By default, the input's shape tells.
    """

    path: AnyPath
    _: KW_ONLY
    config: AnyPath | None = None
    size: int | Sequence[int] | None = None
    resize: int | None = None
    pixel_range: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool = False
    layout: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *_LAYOUTS):
            raise InputError(f"unknown layout {self.layout!r}; choose {' or '.join(_LAYOUTS)}")
        if self.size is not None and np.size(self.size) not in (1, 2):
            raise InputError(f"the image size is {self.size}; give one side, or the height and the width")


def holds_photos(folder: Path) -> bool:
    return any(path.suffix.lower() in _SUFFIXES for path in _visible_files(folder))


def image_feeds(source: ImageFolder, model: Model) -> Iterator[tuple[str, dict[str, Array]]]:
    folder = Path(source.path)
    if not folder.is_dir():
        raise InputError(f"{str(folder)!r} is not a folder; pass the folder that holds the photos")
    target = _ImageInput(model, source.layout)
    steps = _preprocessing(source, target, companion(_CONFIG, source.config, model, folder))
    paths = evenly_spread(sorted(path for path in _visible_files(folder) if path.name != _CONFIG), _MOST_PHOTOS)
    skipped: list[Path] = []
    photos = _photos(paths, target.channels, steps, skipped)
    # With few photos each is a feed of its own, so that some can be kept out for the check.
    size = target.batch or (_PHOTOS_IN_A_FEED if steps.size and len(paths) >= 16 * _PHOTOS_IN_A_FEED else 1)
    for batch in in_batches(photos, size, whole=bool(target.batch)):
        pixels = np.stack([pixels for _, pixels in batch])
        values = steps.normalized(pixels) if dtypes.is_float(target.tensor.dtype) else pixels
        values = values.transpose(0, 3, 1, 2) if target.channels_first else values
        yield repr(str(batch[0][0])), {target.tensor.name: np.ascontiguousarray(values, target.tensor.dtype)}
    if len(skipped) == len(paths):
        raise InputError(f"{str(folder)!r} holds no photo that can be read; put JPEG or PNG files in it")
    if skipped:
        listed = ", ".join(repr(str(path.relative_to(folder))) for path in skipped[:_NAMED_FILES])
        more = f" and {len(skipped) - _NAMED_FILES} more" if skipped[_NAMED_FILES:] else ""
        warnings.warn(f"skipped what cannot be read as an image: {listed}{more}", stacklevel=2)


class _ImageInput:
    def __init__(self, model: Model, layout: str | None) -> None:
        required = required_inputs(model)
        if len(required) != 1 or len(required[0].shape or ()) != 4:
            found = {tensor.name: len(tensor.shape or ()) for tensor in required}
            raise InputError(f"photos need a model with one input of four axes, and this one has {found}; pass feeds")
        self.tensor: Variable = required[0]
        batch, *sizes = (size if isinstance(size, int) else None for size in self.tensor.info.dims)
        fits = [name for name, size in zip(_LAYOUTS, (sizes[0], sizes[2]), strict=True) if size in (1, 3)]
        if layout is None and len(fits) != 1:
            raise InputError(f"the shape of {self.tensor.name!r} does not show where its channels are; pass --layout")
        self.batch = batch
        self.channels_first = (layout or fits[0]) == "nchw"
        self.channels = sizes.pop(0 if self.channels_first else 2) or 3
        if self.channels not in (1, 3):
            raise InputError(
                f"in that layout {self.tensor.name!r} has {self.channels} channels, not 1 or 3; pass feeds"
            )
        height, width = sizes
        self.size = (height, width) if height and width else None


def _preprocessing(source: ImageFolder, target: _ImageInput, config: Path | None) -> Preprocessing:
    steps = Preprocessing.read(config) if config else Preprocessing()
    is_told = any(each is not None for each in (config, source.mean, source.std, source.pixel_range))
    if dtypes.is_float(target.tensor.dtype) and not is_told:  # a guess would calibrate for inputs that never come
        raise InputError(
            f"how the photos are normalized is not known; pass --mean and --std, or --preprocessor with a {_CONFIG}"
        )
    size = target.size or steps.size
    if source.size is not None:
        height, width = np.broadcast_to(source.size, 2).tolist()
        size = (height, width)
    if size != steps.size:
        steps = replace(steps, size=size, short_side=None, stretched=size if steps.stretched else None)
    if source.resize is not None:
        steps = replace(steps, short_side=source.resize, stretched=None)
    if not (steps.size or steps.short_side):
        raise InputError("the model takes images of any size; pass --image-size with the one that you will use")
    steps = replace(
        steps,
        pixel_range=steps.pixel_range if source.pixel_range is None else source.pixel_range,
        mean=steps.mean if source.mean is None else tuple(np.ravel(source.mean).tolist()),
        std=steps.std if source.std is None else tuple(np.ravel(source.std).tolist()),
        bgr=steps.bgr or source.bgr,
    )
    _require_sense(steps, target.channels)
    return steps


def _require_sense(steps: Preprocessing, channels: int) -> None:
    sides = [*(steps.size or ()), *(steps.stretched or ()), 1 if steps.short_side is None else steps.short_side]
    if not all(0 < side <= _LONGEST_SIDE for side in sides):
        raise InputError(f"an image's sides must lie between 1 and {_LONGEST_SIDE}; correct the size")
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        if values is not None and (len(values) not in (1, channels) or not all(map(math.isfinite, values))):
            raise InputError(f"the {name} is {list(values)}; give one number, or one for each of {channels} channels")
    if not (min(steps.std or [1]) > 0 and 0 < steps.pixel_range < math.inf):
        raise InputError("the std and the pixel range must be positive; correct them")
    if max(*(steps.mean or [0]), *(steps.std or [0])) > max(steps.pixel_range, 1) * 1.001:
        raise InputError(
            f"the mean or std exceeds a white pixel, which is {steps.pixel_range:g}; pass --pixel-range 255"
        )


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            yield path


def _photos(
    paths: Sequence[Path], channels: int, steps: Preprocessing, skipped: list[Path]
) -> Iterator[tuple[Path, Array]]:
    try:
        images, operations = (importlib.import_module(f"PIL.{name}") for name in ("Image", "ImageOps"))
    except ImportError as error:
        raise UnsupportedError("calibrating from photos needs Pillow; run `pip install pillow`") from error
    for path in paths:
        try:
            with images.open(path) as stored:
                image = operations.exif_transpose(stored)
                if image.mode.startswith("I"):  # sixteen bits, which converting would clip
                    image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA") if image.mode == "P" else image
                image = image.convert("RGB" if channels == 3 else "L")
        except (OSError, ValueError, SyntaxError, images.DecompressionBombError):
            skipped.append(path)
        else:
            yield path, steps.pixels(image)
