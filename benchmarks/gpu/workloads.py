"""The workloads, and the files that hold each one.

FOLDER/NAME has model.onnx in fp32, inputs.npz, and the first output for those inputs as expected.npy.
Variants of the model lie beside it, such as dynamic.onnx and int8.onnx.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = dict[str, Array]

STATIC, DYNAMIC = "model.onnx", "dynamic.onnx"
TOKEN_IDS = (1000, 20_000)


@dataclass(frozen=True)
class Workload:
    """`shape` is that of the input named `input`. A padded text also has an attention mask."""

    network: str
    shape: tuple[int, ...]
    input: str = "x"
    padded: bool = False
    others: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of further inputs, which hold noise."""
    has_dynamic_export: bool = True

    @property
    def is_text(self) -> bool:
        return self.input == "input_ids"

    def feed(self, rng: np.random.Generator, shape: tuple[int, ...] | None = None) -> Feed:
        """Another feed from the distribution of inputs.npz."""
        shape = shape or self.shape
        if not self.is_text:
            shapes = {self.input: shape, **self.others}
            return {name: rng.standard_normal(each, np.float32) for name, each in shapes.items()}
        batch, length = shape
        feed: Feed = {self.input: rng.integers(*TOKEN_IDS, shape)}
        if self.padded:
            used = rng.integers(length // 2, length, (batch, 1))
            feed["attention_mask"] = (np.arange(length) < used).astype(np.int64)
        return feed


_fixed = partial(Workload, has_dynamic_export=False)
WORKLOADS = {
    "resnet50-b1": Workload("resnet50", (1, 3, 224, 224)),
    "resnet50-b64": Workload("resnet50", (64, 3, 224, 224)),
    "mobilenetv2-b64": Workload("mobilenet_v2", (64, 3, 224, 224)),
    "densenet121-b32": Workload("densenet121", (32, 3, 224, 224)),
    "lraspp-b1": Workload("lraspp", (1, 3, 512, 512)),
    "bert-base-b1": Workload("bert-base", (1, 128), "input_ids", padded=True),
    "bert-base-b64": Workload("bert-base", (64, 128), "input_ids", padded=True),
    "distilgpt2-b16": Workload("distilgpt2", (16, 128), "input_ids"),
    "whisper-tiny-encoder-b1": Workload("whisper-tiny-encoder", (1, 80, 3000), "input_features"),
    "sd15-unet-b2": _fixed("sd15-unet", (2, 4, 64, 64), others={"step": (2,), "text": (2, 77, 768)}),
    "sd15-vae-decoder-b1": _fixed("sd15-vae-decoder", (1, 4, 64, 64)),
    "swin-t-b32": _fixed("swin_t", (32, 3, 224, 224)),
    "rt-detr-b1": _fixed("rt-detr", (1, 3, 640, 640)),
    "wav2vec2-b4": _fixed("wav2vec2", (4, 160_000)),
    "bert-large-b8-s512": _fixed("bert-large", (8, 512), "input_ids", padded=True),
    "llama-prompt-s2048": _fixed("llama", (1, 2048), "input_ids"),
    "crnn-b32": _fixed("crnn", (32, 1, 32, 320)),
    "unet3d-b1": _fixed("unet3d", (1, 1, 96, 96, 96)),
    "esrgan-b1": _fixed("esrgan", (1, 3, 256, 256)),
}


def save_example(folder: Path, feed: Feed, expected: Array) -> None:
    np.savez(folder / "inputs.npz", allow_pickle=False, **feed)
    np.save(folder / "expected.npy", expected)


def load_feed(folder: Path, float_type: type[np.floating[Any]]) -> Feed:
    stored = dict(np.load(folder / "inputs.npz"))
    return {name: array.astype(float_type) if array.dtype.kind == "f" else array for name, array in stored.items()}


def relative_error(folder: Path, output: Array) -> float:
    """The L2 norm of the difference from the fp32 result, as a share of that result's."""
    expected = np.load(folder / "expected.npy")
    if output.shape != expected.shape:
        raise ValueError(f"the output has shape {output.shape}, and {expected.shape} is expected")
    return float(np.linalg.norm(output.astype(np.float32) - expected) / np.linalg.norm(expected))


@contextmanager
def drafting(model: Path) -> Iterator[Path]:
    """Where to write a model. What lies beside the draft moves into place first, so a model that exists is whole."""
    model.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        draft = Path(folder, model.name)
        yield draft
        for file in set(draft.parent.iterdir()) - {draft}:
            file.replace(model.with_name(file.name))
        draft.replace(model)
