"""Time quantized models against fp16 in a Session, and measure their error against fp32.

    python -m benchmarks.quantize_gpu [WORKLOAD...] [--scheme int8|fp8] [--decoder tinyllama|small]

A workload is a folder with model.onnx and a typical inputs.npz. Calibration and the error use separate seeded feeds
of that shape. The decoder has seeded weights, is quantized to int4 without data, and decodes one token.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnx_opt
from models import llama

Feed = Mapping[str, Any]

CALIBRATION_ITEMS, FEWEST_FEEDS = 64, 3
CACHED_TOKENS = 128
DECODERS = {"tinyllama": llama.TINYLLAMA, "small": llama.SMALL}


def feed_like(sample: Feed, seed: int) -> Feed:
    """Floats are drawn anew, and so are token ids, within the sample's range. Masks stay."""
    rng, feed = np.random.default_rng(seed), dict(sample)
    for name, value in sample.items():
        if value.dtype.kind == "f":
            feed[name] = rng.normal(value.mean(), value.std(), value.shape).astype(value.dtype)
        elif value.max() > 1:
            feed[name] = rng.integers(value.min(), value.max() + 1, value.shape, value.dtype)
    return feed


def measure(model: onnx_opt.Model, feed: Feed, device: str) -> tuple[float, Any]:
    """The median milliseconds of 15 rounds of 20 runs, and the first output. Float arithmetic is in fp16."""
    session = onnx_opt.Session(model, device=device, precision=None if device == "cpu" else "fp16", keep_io_types=False)
    bound, rounds = session.bind(feed), []
    for _ in range(16):
        start = time.perf_counter()
        for _ in range(20):
            bound.run()
        bound.synchronize()
        rounds.append((time.perf_counter() - start) * 1e3 / 20)
    return statistics.median(rounds[1:]), session.run(None, feed)[0]


def compare(name: str, model: onnx_opt.Model, feed: Feed, device: str, **options: Any) -> None:
    start = time.perf_counter()
    quantized = onnx_opt.quantize(model, target="cuda", device=device, **options)
    seconds = time.perf_counter() - start
    want = onnx_opt.Session(model, device=device).run(None, feed)[0].astype(np.float64)
    (half_ms, half), (ms, got) = measure(model, feed, device), measure(quantized, feed, device)
    half_error, error = (np.linalg.norm(y - want) / np.linalg.norm(want) for y in (half, got))
    print(
        f"{name:16} fp16 {half_ms:7.3f} ms, error {half_error:.1e}   {options['scheme']} {ms:7.3f} ms, "
        f"error {error:.1e}   {half_ms / ms:.2f}x   quantized in {seconds:.0f} s",
        flush=True,
    )


def compare_workload(folder: Path, scheme: str, device: str) -> None:
    sample = dict(np.load(folder / "inputs.npz"))
    count = max(FEWEST_FEEDS, CALIBRATION_ITEMS // len(next(iter(sample.values()))))
    feeds = (feed_like(sample, seed) for seed in range(1, count + 1))
    model = onnx_opt.load(folder / "model.onnx")
    compare(folder.name, model, feed_like(sample, 0), device, scheme=scheme, calibration=feeds)


def compare_decoder(name: str, device: str) -> None:
    size, rng = DECODERS[name], np.random.default_rng(0)
    shape = (1, size.cached_heads, CACHED_TOKENS, size.head_width)
    cache = [rng.standard_normal(shape, np.float32) for _ in size.cache_slots]
    feed = llama.step_feed(size, rng.integers(0, size.vocabulary, (1, 1)), cache)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        onnx.save(llama.llama(size, data_file=Path(scratch, "weights")).model, path)
        compare(name, onnx_opt.load(path), feed, device, scheme="int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=Path, metavar="WORKLOAD")
    parser.add_argument("--scheme", choices=("int8", "fp8"), default="int8")
    parser.add_argument("--decoder", choices=DECODERS)
    parser.add_argument("--device", default="cuda", help="cpu tries the script out, in fp32")
    args = parser.parse_args()
    for folder in args.workloads:
        compare_workload(folder, args.scheme, args.device)
    if args.decoder:
        compare_decoder(args.decoder, args.device)


if __name__ == "__main__":
    main()
