"""Builders of small models with seeded weights. They need only onnx and NumPy."""

from collections.abc import Callable

from models import classifiers, dlrm, llama, recurrent, sample, ssd, t5, unet, yolo
from models.net import Example

__all__ = ["BUILDERS", "Example"]

BUILDERS: dict[str, Callable[[], Example]] = {
    "sample": sample.sample,
    "inception": classifiers.inception,
    "resnext": classifiers.resnext,
    "dpn": classifiers.dpn,
    "nasnet": classifiers.nasnet,
    "lstm": recurrent.lstm,
    "gru": recurrent.gru,
    "dlrm": dlrm.dlrm,
    "unet": unet.unet,
    "yolo": yolo.yolo,
    "ssd": ssd.ssd,
    "llama": llama.llama,
    "t5": t5.t5,
}
"""Each gives a model and two feeds of different shapes."""
