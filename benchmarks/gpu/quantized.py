"""Time models that are quantized for the target "cuda" beside the same models in fp16.

    python -m benchmarks.gpu.quantized FOLDER [NAME...] [--scheme int8|fp8] [--build-only]

Quantized models stay in the folder, as FOLDER/NAME/SCHEME.onnx. The SQNR is against fp32, on a feed that calibration
has not seen. The decoder gets int4 weights without calibration, and adds one token to a past of 128.
Exits with 1 if a result has collapsed or a target is missed. The targets in milliseconds are for an H100.
"""

from __future__ import annotations

import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import onnx_opt
from benchmarks.gpu.building import build_missing, export
from benchmarks.gpu.harness import argument_parser, isolated, report
from benchmarks.gpu.timing import Timing, time_bound
from benchmarks.gpu.workloads import STATIC, WORKLOADS, Feed, drafting, save_example
from models.llama import TINYLLAMA, llama, step_feed

DECODER, PAST = "tinyllama", 128
LEAST_SPEEDUP = {"resnet50-b64": 1.2, "bert-base-b64": 1.2, "resnet50-b1": 1.0, "bert-base-b1": 1.0, DECODER: 1.5}
MOST_INT8_MS = {"resnet50-b64": 1.10, "bert-base-b64": 1.85}  # on an H100
LEAST_SQNR_DB = 6  # where the quantizer calls a model ruined
CALIBRATION_SAMPLES, CALIBRATION_SEED = 16, 1


def build_decoder(path: Path) -> None:
    import onnxruntime

    rng, size = np.random.default_rng(0), TINYLLAMA
    cache = [rng.standard_normal((1, size.cached_heads, PAST, size.head_width), np.float32) for _ in size.cache_slots]
    feed = step_feed(size, rng.integers(size.vocabulary, size=(1, 1)), cache)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # not worth it for one run
    with drafting(path) as draft:
        onnx.save(llama(size, data_file=draft.with_name(f"{draft.name}.data")).model, draft)
        reference = onnxruntime.InferenceSession(draft, options, providers=["CPUExecutionProvider"])
        save_example(draft.parent, feed, reference.run(["logits"], feed)[0])


def calibration_feeds(name: str) -> list[Feed]:
    """One more than it takes to hold the samples, because the quantizer keeps feeds back for its own check."""
    workload, rng = WORKLOADS[name], np.random.default_rng(CALIBRATION_SEED)
    return [workload.feed(rng) for _ in range(math.ceil(CALIBRATION_SAMPLES / workload.shape[0]) + 1)]


def quantize(path: Path) -> None:
    """Build FOLDER/NAME/SCHEME.onnx."""
    name = path.parent.name
    feeds = None if name == DECODER else calibration_feeds(name)
    model = onnx_opt.quantize(path.with_name(STATIC), scheme=path.stem, calibration=feeds, target="cuda")
    with drafting(path) as draft:
        onnx_opt.save(model, draft)
    sqnr = "no SQNR" if model.report.sqnr_db is None else f"{model.report.sqnr_db:.1f} dB"
    report(name, f"{model.report.quantized_share:.0%} of the weights in {path.stem}; the quantizer measured {sqnr}")


def compare(model: Path) -> bool:
    name = model.parent.name
    ours = isolated(name, partial(time_bound, model))
    fp16 = ours and isolated(name, partial(time_bound, model.with_name(STATIC)))
    if not ours or not fp16:
        return False
    speedup, intact = fp16.ms / ours.ms, all(_sqnr_db(timing) >= LEAST_SQNR_DB for timing in (ours, fp16))
    most_ms = MOST_INT8_MS.get(name) if model.stem == "int8" else None
    limit = f" (target {most_ms:.2f})" if most_ms else ""
    text = (
        f"{model.stem} {ours.ms:7.3f} ms{limit}  "
        f"fp16 {fp16.ms:7.3f} ms  {speedup:5.2f}x (target {LEAST_SPEEDUP[name]})  "
        f"SQNR {_sqnr_db(ours):.1f} dB, fp16 {_sqnr_db(fp16):.1f} dB{'' if intact else ' WRONG'}"
    )
    return report(name, text, met=intact and speedup >= LEAST_SPEEDUP[name] and ours.ms <= (most_ms or math.inf))


def _sqnr_db(timing: Timing) -> float:
    return -20 * math.log10(timing.error) if timing.error else math.inf


def main() -> int:
    parser = argument_parser(__doc__, LEAST_SPEEDUP)
    parser.add_argument("--scheme", choices=("int8", "fp8"), default="int8", help="for all but the decoder")
    args = parser.parse_intermixed_args()
    models = [args.folder / name / f"{'int4' if name == DECODER else args.scheme}.onnx" for name in args.names]
    build_missing({args.folder / name / STATIC: build_decoder if name == DECODER else export for name in args.names})
    built = build_missing(dict.fromkeys(models, quantize))
    if args.build_only:
        return int(not built)
    met = sum(model.exists() and compare(model) for model in models)
    return int(not report("quantized", f"{met}/{len(models)} targets met", met=met == len(models)))


if __name__ == "__main__":
    sys.exit(main())
