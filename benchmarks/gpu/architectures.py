"""The sweep's architectures, with seeded weights. Deep stacks of equal layers are cut short, which loses no kernel."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.workloads import Feed, drafting

Shape = tuple[int, ...]
_TOKEN_IDS = (5, 250)
"""Every vocabulary has these."""
_DEPTH = 3


@dataclass(frozen=True)
class Architecture:
    domain: str
    build: Callable[[], Any]
    inputs: dict[str, Shape] = field(default_factory=lambda: {"x": (8, 3, 224, 224)})
    """The model takes them by name, unless there is only one. Those whose names end in "_ids" are tokens."""
    is_traced: bool = True
    """Whether the quicker exporter, which traces the model, can handle it."""


def _torchvision(name: str, **options: Any) -> Any:
    return importlib.import_module("torchvision.models").get_model(name, weights=None, **options)


def _timm(name: str) -> Any:
    return importlib.import_module("timm").create_model(name)


def _transformers(name: str, part: str, **settings: Any) -> Any:
    model_class = getattr(importlib.import_module("transformers"), name)
    model = model_class(model_class.config_class(**settings))
    return getattr(model, part) if part else model


def _diffusers(name: str, part: str, **settings: Any) -> Any:
    model = getattr(importlib.import_module("diffusers"), name)(**settings)
    return getattr(model, part) if part else model


def _recurrent(name: str, **settings: Any) -> Any:
    return getattr(importlib.import_module("torch").nn, name)(**settings)


def _image(domain: str, name: str, shape: Shape, **options: Any) -> Architecture:
    return Architecture(domain, partial(_torchvision, name, **options), {"x": shape})


def _hf(domain: str, name: str, inputs: dict[str, Shape], part: str = "", **settings: Any) -> Architecture:
    return Architecture(domain, partial(_transformers, name, part, **settings), inputs, is_traced=False)


def _text(name: str, part: str = "", **settings: Any) -> Architecture:
    return _hf("text", name, {"input_ids": (4, 384)}, part, **{"num_hidden_layers": _DEPTH, **settings})


_TORCHVISION = "alexnet convnext_tiny efficientnet_b0 googlenet mnasnet1_0 regnet_y_800mf resnext50_32x4d"
_TORCHVISION += " shufflenet_v2_x1_0 squeezenet1_1"
_TIMM = "deit_tiny_patch16_224 edgenext_xx_small ghostnet_100 levit_128s mixer_s32_224 mobilevit_xxs poolformer_s12"
_TIMM += " pvt_v2_b0 resnest14d"
_DECODER: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "use_cache": False,
}
_NO_BACKBONE: dict[str, Any] = {"weights_backbone": None}
_CLIP = (2, 3, 16, 112, 112)
_STEPS: dict[str, Shape] = {"x": (100, 16, 256)}

ARCHITECTURES = {
    **{name: Architecture("vision", partial(_torchvision, name)) for name in _TORCHVISION.split()},
    **{name: Architecture("vision", partial(_timm, name)) for name in _TIMM.split()},
    "deeplabv3": _image("vision", "deeplabv3_mobilenet_v3_large", (2, 3, 520, 520), **_NO_BACKBONE),
    "segformer": _hf("vision", "SegformerForSemanticSegmentation", {"pixel_values": (2, 3, 512, 512)}),
    "albert": _text("AlbertModel", hidden_size=768, intermediate_size=3072, num_attention_heads=12),
    "deberta-v2": _text("DebertaV2Model", vocab_size=8000, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "gpt-neox": _text("GPTNeoXForCausalLM", **_DECODER),
    "mobilebert": _text("MobileBertModel"),
    "mpnet": _text("MPNetModel"),
    "qwen2": _text("Qwen2ForCausalLM", vocab_size=32_000, num_key_value_heads=2, **_DECODER),
    "t5-encoder": _hf("text", "T5EncoderModel", {"input_ids": (4, 384)}, num_layers=_DEPTH),
    "ast": _hf("audio", "ASTModel", {"input_values": (2, 1024, 128)}, num_hidden_layers=_DEPTH),
    "conformer": _hf("audio", "Wav2Vec2ConformerModel", {"input_values": (2, 48_000)}, num_hidden_layers=_DEPTH),
    "dac-decoder": _hf("audio", "DacModel", {"hidden_state": (1, 1024, 100)}, "decoder"),
    "hifi-gan": _hf("audio", "SpeechT5HifiGan", {"spectrogram": (2, 200, 80)}),
    "hubert": _hf("audio", "HubertModel", {"input_values": (2, 48_000)}, num_hidden_layers=_DEPTH),
    "fcos": _image("detection", "fcos_resnet50_fpn", (1, 3, 480, 480), min_size=480, **_NO_BACKBONE),
    "ssdlite": _image("detection", "ssdlite320_mobilenet_v3_large", (1, 3, 320, 320), num_classes=8, **_NO_BACKBONE),
    "yolos": _hf("detection", "YolosForObjectDetection", {"pixel_values": (1, 3, 512, 672)}, num_hidden_layers=_DEPTH),
    "ddpm-unet": Architecture(
        "diffusion",
        partial(_diffusers, "UNet2DModel", "", block_out_channels=(64, 128, 192, 256), layers_per_block=1),
        {"sample": (4, 3, 64, 64), "timestep": (4,)},
    ),
    "tiny-vae-decoder": Architecture(
        "diffusion", partial(_diffusers, "AutoencoderTiny", "decoder"), {"x": (1, 4, 64, 64)}
    ),
    "bilstm": Architecture(
        "recurrent", partial(_recurrent, "LSTM", input_size=256, hidden_size=320, bidirectional=True), _STEPS
    ),
    "gru": Architecture("recurrent", partial(_recurrent, "GRU", input_size=256, hidden_size=768, num_layers=2), _STEPS),
    "r2plus1d": _image("3-D", "r2plus1d_18", _CLIP),
    "r3d": _image("3-D", "r3d_18", _CLIP),
    "s3d": _image("3-D", "s3d", (1, 3, 16, 224, 224)),
    "videomae": _hf("3-D", "VideoMAEModel", {"pixel_values": (1, 16, 3, 224, 224)}, num_hidden_layers=_DEPTH),
}


def export(path: Path) -> None:
    """Build FOLDER/NAME/model.onnx, and inputs.npz beside it."""
    import torch  # it takes seconds to import

    from benchmarks.gpu.networks import FirstOutput

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    architecture = ARCHITECTURES[path.parent.name]
    feed = _feed(architecture)
    model = FirstOutput(architecture.build(), keywords=list(feed) if len(feed) > 1 else ()).eval()
    tensors = tuple(map(torch.from_numpy, feed.values()))
    # Statistics from the feed keep the activations from vanishing, which would keep them in float32.
    norms = [module for module in model.modules() if "BatchNorm" in type(module).__name__]
    for norm in norms:
        norm.train().momentum = None
    if norms:
        model(*(torch.cat([tensor[:2], tensor[:1] / 2]) for tensor in tensors))
        model.eval()
    with drafting(path) as draft:
        np.savez(draft.with_name("inputs.npz"), allow_pickle=False, **feed)
        torch.onnx.export(
            model,
            tensors,
            draft,
            input_names=list(feed),
            opset_version=18,
            dynamo=not architecture.is_traced,
            verbose=False,
        )


def _feed(architecture: Architecture) -> Feed:
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(*_TOKEN_IDS, shape) if name.endswith("_ids") else rng.standard_normal(shape, np.float32)
        for name, shape in architecture.inputs.items()
    }
