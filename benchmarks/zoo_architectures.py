"""Build well-known architectures offline, from their configurations and with seeded weights.

    python benchmarks/zoo_architectures.py OUT_DIR [NAME...] [--layers N] [--jobs N]

Each becomes OUT_DIR/NAME/model.onnx, with inputs_0.npz and inputs_1.npz in two shapes.
It needs torch, transformers, onnxscript and onnxruntime.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

Feed = dict[str, Any]
TOKEN_AXES = {0: "batch", 1: "seq"}
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SENTENCE_LENGTHS = ((13, 5), (5, 32, 14))
WHISPER_TINY = {
    "d_model": 384,
    "encoder_attention_heads": 6,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_ffn_dim": 1536,
}


@dataclass(frozen=True)
class Job:
    """Where one model goes, and the most layers that any of its stacks may have."""

    path: Path
    most_layers: int

    def layers(self, usual: int) -> int:
        return min(usual, self.most_layers)


class Flat(torch.nn.Module):
    """Gives a model positional inputs and a flat tuple of outputs."""

    def __init__(self, model: Any, names: Sequence[str], call: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.names = names
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(self.model, **dict(zip(self.names, tensors, strict=True))))


def first_output(model: Any, **inputs: torch.Tensor) -> list[torch.Tensor]:
    return [model(**inputs)[0]]


def export(
    job: Job,
    model: Any,
    feeds: list[Feed],
    axes: Mapping[str, Mapping[int, str]],
    call: Callable[..., Any] = first_output,
    *,
    opset: int | None = 17,
) -> list[Feed]:
    """Export with TorchScript or, without an opset, with dynamo. The names in `axes` that are not fed are outputs."""
    for parameter in model.parameters():
        if parameter.ndim == 1:  # equal biases and gains would be merged or removed
            parameter.data += 0.02 * torch.randn_like(parameter)
    names = list(feeds[0])
    options: dict[str, Any] = {"dynamo": False, "opset_version": opset, "dynamic_axes": axes}
    if opset is None:
        options = {"dynamic_shapes": (tuple(dict(axes[name]) for name in names),), "external_data": False}
    torch.onnx.export(
        Flat(model, names, call).eval(),
        tuple(feeds[0].values()),
        str(job.path),
        input_names=names,
        output_names=[name for name in axes if name not in names],
        verbose=False,
        **options,
    )
    return feeds


def images(*sizes: tuple[int, int, int]) -> list[Feed]:
    """Noise that is smooth at the scale of a few pixels, as photographs are."""
    coarse = [(torch.randn(batch, 3, height // 8, width // 8), (height, width)) for batch, height, width in sizes]
    return [{"pixel_values": torch.nn.functional.interpolate(x, size, mode="bicubic")} for x, size in coarse]


def sentences(names: Sequence[str], batches: Sequence[Sequence[int]] = SENTENCE_LENGTHS) -> list[Feed]:
    """Random tokens, padded on the right."""
    feeds = []
    for lengths in batches:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        columns = (torch.randint(1000, 20_000, mask.shape) * mask, mask, torch.zeros_like(mask))
        feeds.append(dict(zip(names, columns, strict=False)))
    return feeds


def resnet50(job: Job) -> list[Feed]:
    config = hf.ResNetConfig(depths=[job.layers(depth) for depth in (3, 4, 6, 3)], num_labels=1000)
    model = hf.ResNetForImageClassification(config)
    axes = {"pixel_values": IMAGE_AXES, "logits": {0: "batch"}}
    return export(job, model, images((1, 224, 224), (2, 256, 320)), axes)


def vit_base(job: Job) -> list[Feed]:
    model = hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=job.layers(12), num_labels=1000))
    axes = {name: {0: "batch"} for name in ("pixel_values", "logits")}
    return export(job, model, images((2, 224, 224), (1, 224, 224)), axes)


def segformer(job: Job) -> list[Feed]:
    def segment(model: Any, pixel_values: torch.Tensor) -> list[torch.Tensor]:
        return [torch.nn.functional.interpolate(model(pixel_values).logits, pixel_values.shape[2:], mode="bilinear")]

    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(depths=[job.layers(2)] * 4, num_labels=19))
    axes = dict.fromkeys(["pixel_values", "logits"], IMAGE_AXES)
    return export(job, model, images((2, 256, 256), (1, 320, 448)), axes, segment)


def encoder(job: Job, model: Any, names: Sequence[str], opset: int | None) -> list[Feed]:
    return export(job, model, sentences(names), dict.fromkeys([*names, "last_hidden_state"], TOKEN_AXES), opset=opset)


def bert_base(job: Job) -> list[Feed]:
    config = hf.BertConfig(vocab_size=28_996, num_hidden_layers=job.layers(12))
    return encoder(job, hf.BertModel(config), BERT_INPUTS, 17)


def distilbert_dynamo(job: Job) -> list[Feed]:
    return encoder(job, hf.DistilBertModel(hf.DistilBertConfig(n_layers=job.layers(6))), BERT_INPUTS[:2], None)


def minilm(job: Job) -> list[Feed]:
    """As the published file has it, with attention and layer normalization spelled out."""
    config = hf.BertConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=job.layers(6), attn_implementation="eager"
    )
    return encoder(job, hf.BertModel(config), BERT_INPUTS, 14)


def distilgpt2_past(job: Job) -> list[Feed]:
    """The feeds add three tokens and one token to the caches of texts that are padded on the left."""
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=job.layers(6)))
    layers = range(job.layers(6))
    slots = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]

    def step(model: Any, **inputs: torch.Tensor) -> list[torch.Tensor]:
        cache = hf.DynamicCache()
        for layer in layers:
            cache.update(inputs.pop(f"past.{layer}.key"), inputs.pop(f"past.{layer}.value"), layer)
        logits = model(**inputs, past_key_values=cache, use_cache=True).logits
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    feeds = []
    for batch, new in zip(sentences(BERT_INPUTS[:2], ((11, 4), (3, 31, 11))), (3, 1), strict=True):
        tokens, mask = (tensor.flip(1) for tensor in batch.values())
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        feed = {"input_ids": tokens[:, -new:], "attention_mask": mask, "position_ids": positions[:, -new:]}
        feeds.append(feed | {f"past.{slot}": torch.randn(len(mask), 12, mask.shape[1] - new, 64) for slot in slots})
    axes = dict.fromkeys(["input_ids", "position_ids", "logits"], TOKEN_AXES)
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {f"past.{slot}": {0: "batch", 2: "past"} for slot in slots}
    axes |= {f"present.{slot}": {0: "batch", 2: "total"} for slot in slots}
    return export(job, model, feeds, axes, step)


def whisper_tiny(job: Job) -> Any:
    config = hf.WhisperConfig(encoder_layers=job.layers(4), decoder_layers=job.layers(4), **WHISPER_TINY)
    return hf.WhisperForConditionalGeneration(config)


def whisper_encoder(job: Job) -> list[Feed]:
    feeds = [{"input_features": 0.5 * torch.randn(batch, 80, 3000)} for batch in (1, 2)]
    axes = {name: {0: "batch"} for name in ("input_features", "last_hidden_state")}
    return export(job, whisper_tiny(job).model.encoder, feeds, axes)


def whisper_decoder(job: Job) -> list[Feed]:
    def decode(model: Any, **inputs: torch.Tensor) -> list[torch.Tensor]:
        return [model.proj_out(model.model.decoder(**inputs, use_cache=False)[0])]

    prompts = sentences(BERT_INPUTS[:2], ((4,), (7, 6)))
    feeds = [feed | {"encoder_hidden_states": torch.randn(len(feed["input_ids"]), 1500, 384)} for feed in prompts]
    axes = dict.fromkeys(["input_ids", "attention_mask", "logits"], TOKEN_AXES)
    return export(job, whisper_tiny(job), feeds, axes | {"encoder_hidden_states": {0: "batch"}}, decode)


def quantized(build_float: Callable[[Job], list[Feed]], job: Job, *, weight_type: str, **options: bool) -> list[Feed]:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    source = job.path.with_name("float.onnx")
    feeds = build_float(Job(source, job.most_layers))
    quantize_dynamic(source, job.path, weight_type=QuantType[weight_type], **options)
    source.unlink()
    return feeds


BUILDERS: dict[str, Callable[[Job], list[Feed]]] = {
    "distilbert-dynamo": distilbert_dynamo,
    "bert-base": bert_base,
    "distilgpt2-past": distilgpt2_past,
    "vit-base": vit_base,
    "resnet50": resnet50,
    "resnet50-convinteger": partial(quantized, resnet50, weight_type="QUInt8"),
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "minilm": minilm,
    "minilm-quantized": partial(quantized, minilm, weight_type="QInt8", per_channel=True, reduce_range=True),
    "segformer": segformer,
}


def build(name: str, folder: Path, most_layers: int) -> float:
    """Return the seconds that it took. model.onnx appears last, so a folder that has it is whole."""
    start = time.perf_counter()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    job = Job(folder / "draft.onnx", most_layers)
    with torch.no_grad():
        feeds = BUILDERS[name](job)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"inputs_{index}.npz", **{key: tensor.contiguous().numpy() for key, tensor in feed.items()})
    job.path.replace(folder / "model.onnx")
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BUILDERS))
    parser.add_argument("--layers", type=int, default=sys.maxsize, help="the most layers in a stack, for a quick try")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many models to build at once")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BUILDERS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    failed = False
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        jobs = {pool.submit(build, name, args.out_dir / name, args.layers): name for name in args.names or BUILDERS}
        for job in as_completed(jobs):
            error = job.exception()
            failed |= error is not None
            print(f"{jobs[job]}: " + (f"failed: {error!r}" if error else f"built in {job.result():.0f} s"), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
