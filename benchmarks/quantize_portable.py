"""Compare onnx-opt's quantizer with ONNX Runtime's: size, error and latency in ONNX Runtime on one CPU thread.

    python -m benchmarks.quantize_portable FOLDER [--feeds 16]

FOLDER holds model.onnx, and .npz feeds in calib/ and eval/. The SQNR is that of the whole first output.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import quantization as peer

import onnx_opt


class Reader(peer.CalibrationDataReader):
    """Gives ONNX Runtime a few feeds at a time, without which its percentile method keeps every activation."""

    def __init__(self, folder: Path) -> None:
        self._paths = sorted(folder.glob("*.npz"))
        self.set_range(0, len(self._paths))

    def __len__(self) -> int:
        return len(self._paths)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._remaining = iter(self._paths[start_index:end_index])

    def get_next(self) -> dict[str, Any] | None:
        path = next(self._remaining, None)
        return dict(np.load(path)) if path else None


def ours(scheme: str, folder: Path, output: Path) -> None:
    onnx_opt.save(onnx_opt.quantize(folder / "model.onnx", scheme=scheme, calibration=folder / "calib"), output)


def peer_static(folder: Path, output: Path) -> None:
    options = {"calibrate_method": peer.CalibrationMethod.Percentile, "extra_options": {"CalibStridedMinMax": 2}}
    reader = Reader(folder / "calib")
    uint8 = peer.QuantType.QUInt8
    peer.quantize_static(folder / "model.onnx", output, reader, per_channel=True, activation_type=uint8, **options)


def peer_dynamic(folder: Path, output: Path) -> None:
    peer.quantize_dynamic(folder / "model.onnx", output, per_channel=True, op_types_to_quantize=["MatMul"])


QUANTIZERS: dict[str, Callable[[Path, Path], None]] = {
    **{scheme: functools.partial(ours, scheme) for scheme in ("int8", "int8-dynamic", "int4")},
    "ort-static": peer_static,
    "ort-dynamic": peer_dynamic,
}


def run(path: Path, feeds: Sequence[dict[str, Any]]) -> tuple[Any, float]:
    """All feeds' first outputs as one vector, and the CPU milliseconds for each feed in the best of three rounds."""
    options = onnxruntime.SessionOptions()
    rounds = []
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(3):
        start = time.process_time()
        outputs = [session.run(None, feed)[0] for feed in feeds]
        rounds.append((time.process_time() - start) * 1e3 / len(feeds))
    return np.concatenate([y.ravel() for y in outputs]), min(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--feeds", type=int, default=16, help="how many of eval/ to use, evenly spread")
    parser.add_argument("--only", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    args = parser.parse_args()
    paths = sorted((args.folder / "eval").glob("*.npz"))
    feeds = [dict(np.load(path)) for path in paths[:: max(len(paths) // args.feeds, 1)][: args.feeds]]
    want, float_ms = run(args.folder / "model.onnx", feeds)
    print(f"{'fp32':13} {(args.folder / 'model.onnx').stat().st_size / 1e6:6.1f} MB {float_ms:18.1f} ms")
    for name in args.only:
        with TemporaryDirectory() as scratch:
            output = Path(scratch, "model.onnx")
            QUANTIZERS[name](args.folder, output)
            got, ms = run(output, feeds)
            size = output.stat().st_size
        sqnr = 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(want - got))
        print(f"{name:13} {size / 1e6:6.1f} MB {sqnr:6.1f} dB {ms:8.1f} ms  {float_ms / ms:.2f}x", flush=True)


if __name__ == "__main__":
    main()
