"""Time `Generator` in fp16 from the caller's side, on PyTorch's exports of two decoders with seeded weights.

    python -m benchmarks.gpu.generation FOLDER [NAME...] [--int4] [--build-only]

A token's time is the difference between calls for 129 new tokens and for one, over 128. Every timed prompt has a new
length, and the text ends near the cache's size. The error is the largest of a log-probability against PyTorch in fp32;
int4 is not checked, since it ruins seeded weights. Exits with 1 if a result is wrong or a target for an H100 is missed.
"""

from __future__ import annotations

import logging
import math
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import onnx_opt
from benchmarks.gpu.building import build_missing
from benchmarks.gpu.harness import argument_parser, isolated, report
from benchmarks.gpu.workloads import STATIC, drafting

_SETTINGS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
DECODERS = {"smollm2-135m": (576, 1536, 30, 9, 3, 49_152), "tinyllama-1.1b": (2048, 5632, 22, 32, 4, 32_000)}
TARGETS = {  # by batch and cache: ms for a token, and for the first
    "smollm2-135m": {(1, 256): (0.5, 4), (1, 4096): (0.6, 12), (16, 1024): (0.85, 20)},
    "tinyllama-1.1b": {(1, 256): (0.95, 4), (1, 4096): (1.05, 30), (16, 1024): (1.35, 75)},
}
INT4_TARGETS = {(1, 256): (0.6, math.inf)}
STEPS = 128
LARGEST_ERROR = 0.03


def network(name: str) -> Any:
    import torch  # it takes seconds to import
    import transformers

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    settings: dict[str, Any] = dict(zip(_SETTINGS.split(), DECODERS[name], strict=True))
    config = transformers.LlamaConfig(**settings, max_position_embeddings=8192, tie_word_embeddings="smollm" in name)
    return transformers.LlamaForCausalLM(config).eval()


def export(path: Path) -> None:
    import torch

    from benchmarks.gpu.networks import WithCache

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model = network(path.parent.name)
    config = model.config
    caches = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = {
        "input_ids": (torch.ones(2, 3).long(), {1: "length"}),
        "attention_mask": (torch.ones(2, 7).long(), {1: "total"}),
        "position_ids": (torch.arange(4, 7).repeat(2, 1), {1: "length"}),
    }
    for name in caches:
        inputs[f"past_key_values.{name}"] = torch.zeros(2, config.num_key_value_heads, 4, config.head_dim), {2: "past"}
    with drafting(path) as draft:
        torch.onnx.export(
            WithCache(model).eval(),
            tuple(tensor for tensor, _ in inputs.values()),
            draft,
            input_names=list(inputs),
            output_names=["logits", *(f"present.{name}" for name in caches)],
            dynamic_shapes=(tuple({0: "batch", **axes} for _, axes in inputs.values()),),
            opset_version=18,
            verbose=False,
        )


def quantize(path: Path) -> None:
    with drafting(path) as draft:
        onnx_opt.save(onnx_opt.quantize(path.with_name(STATIC), scheme="int4"), draft)


def measure(path: Path, device: str = "cuda") -> bool:
    name = path.parent.name
    is_float = path.name == STATIC
    generator = onnx_opt.Generator(path, device=device, precision="fp16", max_length=4096)
    reference = network(name).to(device) if is_float else None
    verdicts = []
    for (batch, cache), (most_ms, most_first_ms) in (TARGETS[name] if is_float else INT4_TARGETS).items():
        prompts = [_prompts(batch, cache - STEPS - shorter) for shorter in range(1, 8)]
        completions = generator.generate(prompts[0], max_new_tokens=48, stop_tokens=(), logprobs=True)
        error = max(map(partial(_error, reference), prompts[0], completions)) if is_float else 0
        first_ms = statistics.median(_ms(generator, each, 1) for each in prompts[1::2])
        ms = (statistics.median(_ms(generator, each, 1 + STEPS) for each in prompts[2::2]) - first_ms) / STEPS
        text = f"batch {batch}, cache {cache}: {ms:.3f} ms a token (target {most_ms}), the first {first_ms:.1f} ms"
        text += f" (target {most_first_ms}), error {error:.3f}" if is_float else ", in int4"
        verdicts.append(report(name, text, met=ms <= most_ms and first_ms <= most_first_ms and error <= LARGEST_ERROR))
    return all(verdicts)


def _prompts(batch: int, longest: int) -> list[list[int]]:
    rng = np.random.default_rng(longest)
    return [rng.integers(30_000, size=longest - row).tolist() for row in range(batch)]


def _ms(generator: onnx_opt.Generator, prompts: list[list[int]], count: int) -> float:
    start = time.perf_counter()
    generator.generate(prompts, max_new_tokens=count, stop_tokens=())
    return (time.perf_counter() - start) * 1e3


def _error(reference: Any, prompt: list[int], completion: onnx_opt.Completion) -> float:
    import torch

    text = torch.tensor([prompt + completion.tokens[:-1]], device=reference.device)
    expected = reference(text).logits[0, len(prompt) - 1 :].log_softmax(1).cpu().numpy()
    return float(np.abs(expected[np.arange(len(expected)), completion.tokens] - completion.logprobs).max())


def main() -> int:
    parser = argument_parser(__doc__, DECODERS)
    parser.add_argument("--int4", action="store_true", help="also time the decoders in int4, without calibration")
    args = parser.parse_intermixed_args()
    models = [args.folder / name / STATIC for name in args.names]
    quantized = [model.with_name("int4.onnx") for model in models if args.int4]
    built = build_missing(dict.fromkeys(models, export)) and build_missing(dict.fromkeys(quantized, quantize))
    if args.build_only or not built:
        return int(not built)
    met = [isolated(model.parent.name, partial(measure, model)) for model in (*models, *quantized)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
