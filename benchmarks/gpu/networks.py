"""The workloads in PyTorch: public architectures with seeded weights, on which latency hardly depends."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch

from benchmarks.gpu import layers
from benchmarks.gpu.workloads import TOKEN_IDS, Workload, save_example

Inputs: TypeAlias = dict[str, Any]


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    """Gives every model one calling convention: positional tensors in, one tensor out.

    The model gets the tensors under the names in `keywords`, if there are any.
    """

    def __init__(self, model: Any, keywords: Sequence[str] = ()) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, *tensors: Any) -> Any:
        result = self.model(**dict(zip(self.keywords, tensors, strict=True))) if self.keywords else self.model(*tensors)
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values() if isinstance(result, dict) else result))
        return result


class Embedder(torch.nn.Module):  # type: ignore[misc]
    """The mean of BERT's states over the tokens that are no padding."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.encoder = _transformers("BertModel", **settings)

    def forward(self, tokens: Any, mask: Any) -> Any:
        weights = mask.unsqueeze(2)
        return (self.encoder(tokens, mask).last_hidden_state * weights).sum(1) / weights.sum(1)


class WithCache(torch.nn.Module):  # type: ignore[misc]
    """A decoder of transformers whose cache is a flat list of keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: Any) -> Any:
        tokens, mask, positions, *past = tensors
        cache = importlib.import_module("transformers").DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        results = [self.model(tokens, mask, positions, cache, use_cache=True).logits]
        for layer in cache.layers:
            results += [layer.keys, layer.values]
        return tuple(results)


def build(workload: Workload) -> tuple[Any, Inputs]:
    """The same model and inputs in every process. Turns gradients off."""
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = _NETWORKS[workload.network]()
    inputs = _inputs(workload)
    _settle_batch_norm(model, workload)
    return FirstOutput(model).eval(), inputs


def export(workload: Workload, path: Path, *, dynamic: bool) -> None:
    """The static model comes with its inputs and expected output, which also serve the dynamic one."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model, inputs = build(workload)
    tensors = tuple(inputs.values())
    shapes = None
    if dynamic:
        tensors = tuple(torch.cat([tensor[:1]] * 2) for tensor in tensors)  # PyTorch takes a size of 1 to be fixed
        axes = {0: "batch", 1: "length"} if workload.is_text else {0: "batch"}
        shapes = (tuple(dict(axes) for _ in tensors),)
    else:
        save_example(path.parent, {name: tensor.numpy() for name, tensor in inputs.items()}, model(*tensors).numpy())
    torch.onnx.export(
        model,
        tensors,
        path,
        input_names=list(inputs),
        output_names=["output"],
        opset_version=18,
        dynamic_shapes=shapes,
        dynamo=not any(isinstance(module, torch.nn.LSTM) for module in model.modules()),  # the other keeps it one node
        verbose=False,
    )


def _transformers(name: str, **settings: Any) -> Any:
    model_class = getattr(importlib.import_module("transformers"), name)
    return model_class(model_class.config_class(**settings))


def _torchvision(name: str, **options: Any) -> Any:
    return importlib.import_module("torchvision.models").get_model(name, weights=None, **options)


def _denoiser() -> Any:
    return importlib.import_module("diffusers").UNet2DConditionModel(cross_attention_dim=768)


def _latent_decoder() -> Any:
    decoder = importlib.import_module("diffusers.models.autoencoders.vae").Decoder
    return decoder(4, up_block_types=["UpDecoderBlock2D"] * 4, block_out_channels=[128, 256, 512, 512])


def _stack(layers: int, width: int, inner: int, heads: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}


_NETWORKS: dict[str, Callable[[], Any]] = {
    **{name: partial(_torchvision, name) for name in ("resnet50", "mobilenet_v2", "densenet121", "swin_t")},
    "lraspp": partial(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "lraspp-2": partial(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=2),
    "bert-base": partial(_transformers, "BertModel", vocab_size=28_996),
    "bert-embedder": partial(Embedder, vocab_size=28_996),
    "minilm-embedder": partial(Embedder, **_stack(6, 384, 1536, 12)),
    "bert-large": partial(_transformers, "BertModel", **_stack(24, 1024, 4096, 16)),
    "distilgpt2": partial(_transformers, "GPT2LMHeadModel", n_layer=6, use_cache=False),
    "llama": partial(
        _transformers, "LlamaForCausalLM", **_stack(8, 2048, 5632, 32), num_key_value_heads=4, use_cache=False
    ),
    "whisper-tiny-encoder": lambda: _transformers("WhisperModel").encoder,
    "wav2vec2": partial(_transformers, "Wav2Vec2ForCTC"),
    "rt-detr": partial(_transformers, "RTDetrForObjectDetection", freeze_backbone_batch_norms=False, num_labels=80),
    "sd15-unet": _denoiser,
    "sd15-vae-decoder": _latent_decoder,
    "crnn": layers.Crnn,
    "unet3d": layers.UNet3d,
    "esrgan": layers.esrgan,
}


def _inputs(workload: Workload) -> Inputs:
    if not workload.is_text:
        return {name: torch.randn(shape) for name, shape in {workload.input: workload.shape, **workload.others}.items()}
    batch, length = workload.shape
    inputs = {workload.input: torch.randint(*TOKEN_IDS, workload.shape)}
    if workload.padded:
        used = torch.randint(length // 2, length, (batch, 1))
        inputs["attention_mask"] = (torch.arange(length) < used).long()
    return inputs


def _settle_batch_norm(model: Any, workload: Workload) -> None:
    """Take running statistics from one batch, so that activations neither vanish nor overflow in fp16."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        norm.weight.uniform_(0.2, 0.6)
        norm.bias.normal_(0.3, 0.1)
    if norms:
        model.train()(torch.randn(4, *workload.shape[1:]))
