"""The workloads in PyTorch: public architectures with seeded weights, on which latency hardly depends."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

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


def build(workload: Workload) -> tuple[Any, Inputs]:
    """The same model and inputs in every process. Turns gradients off."""
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = _text_or_speech_model(workload.network) if len(workload.shape) < 4 else _image_model(workload.network)
    inputs = _inputs(workload)
    _settle_batch_norm(model, workload)
    return FirstOutput(model).eval(), inputs


def export(workload: Workload, path: Path, *, dynamic: bool) -> None:
    """The static model comes with its inputs and expected output, which also serve the dynamic one."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model, inputs = build(workload)
    tensors, shapes = tuple(inputs.values()), None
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
        verbose=False,
    )


def _image_model(network: str) -> Any:
    from torchvision.models import get_model

    if network == "lraspp":
        return get_model("lraspp_mobilenet_v3_large", weights=None, weights_backbone=None)
    return get_model(network, weights=None)


def _text_or_speech_model(network: str) -> Any:
    import transformers as hf

    if network == "bert-base":
        return hf.BertModel(hf.BertConfig(vocab_size=28_996))
    if network == "distilgpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False))
    assert network == "whisper-tiny-encoder"
    return hf.WhisperModel(hf.WhisperConfig()).encoder


def _inputs(workload: Workload) -> Inputs:
    if not workload.is_text:
        return {workload.input: torch.randn(workload.shape)}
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
