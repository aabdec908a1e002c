"""Time stacked LSTMs and GRUs beside PyTorch's in a CUDA graph, both in fp16 with inputs and outputs on the GPU.

    python -m benchmarks.gpu.recurrent FOLDER [NAME...] [--batches 1 8 64] [--build-only]

Each stack reads 100 steps. The errors are relative to PyTorch in fp32.
Exits with 1 if a result is wrong, or slower than PyTorch's.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.building import build_missing
from benchmarks.gpu.harness import argument_parser, attempt, report
from benchmarks.gpu.timing import median_ms
from benchmarks.gpu.workloads import DYNAMIC, drafting
from onnx_opt import Session

STACKS = {  # the layer, its units, the depth, and whether it runs in both directions
    "bilstm-256x2": ("LSTM", 256, 2, True),
    "gru-512x3": ("GRU", 512, 3, False),
    "lstm-1024x2": ("LSTM", 1024, 2, False),
    "lstm-128x4": ("LSTM", 128, 4, False),
    "bigru-768x2": ("GRU", 768, 2, True),
}
STEPS = 100
LARGEST_ERROR = 5e-3


def network(name: str) -> Any:
    import torch  # it takes seconds to import

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    layer, units, depth, is_bidirectional = STACKS[name]
    return getattr(torch.nn, layer)(units, units, depth, bidirectional=is_bidirectional).eval()


def export(path: Path) -> None:
    import torch

    from benchmarks.gpu.networks import FirstOutput

    warnings.simplefilter("ignore")
    model = network(path.parent.name)
    with drafting(path) as draft:
        torch.onnx.export(
            FirstOutput(model),
            (torch.zeros(2, 1, model.input_size),),
            draft,
            input_names=["x"],
            dynamic_axes={"x": {0: "length", 1: "batch"}},
            opset_version=18,
            dynamo=False,
        )


def compare(path: Path, batches: Sequence[int]) -> int:
    """Returns how many batches met the target."""
    import cupy
    import torch

    from benchmarks.gpu.peer import replayed_ms

    torch.backends.cudnn.allow_tf32 = False
    name = path.parent.name
    exact = network(name).cuda()
    half = network(name).half().cuda()
    session = Session(path, device="cuda", precision="fp16", keep_io_types=False)
    met = 0
    for batch in batches:
        x = torch.randn(STEPS, batch, exact.input_size).half()
        expected = exact(x.float().cuda())[0].cpu().numpy()
        peer_ms = replayed_ms(partial(half, x.cuda()))
        bound = session.bind({"x": x.numpy()})
        bound.inputs["x"][...] = cupy.asarray(x.numpy())
        ms = median_ms(bound.run, cupy.cuda.Device().synchronize)
        (y,) = map(cupy.asnumpy, bound.outputs.values())
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        text = f"{ms:7.3f} ms  PyTorch {peer_ms:7.3f} ms  {peer_ms / ms:5.2f}x  error {error:.1e}"
        met += report(f"{name} b{batch}", text, met=bool(error <= LARGEST_ERROR) and ms <= peer_ms)
    return met


def main() -> int:
    parser = argument_parser(__doc__, STACKS)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    args = parser.parse_intermixed_args()
    models = [args.folder / name / DYNAMIC for name in args.names]
    built = build_missing(dict.fromkeys(models, export))
    if args.build_only:
        return int(not built)
    met = sum(attempt(path.parent.name, partial(compare, path, args.batches)) or 0 for path in models)
    count = len(models) * len(args.batches)
    return int(not report("recurrent", f"{met}/{count} targets met", met=met == count))


if __name__ == "__main__":
    sys.exit(main())
