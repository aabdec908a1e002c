"""The devices and precisions that a session can have."""

from __future__ import annotations

import re

from onnx_opt.rewriter.errors import InputError

_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def check_choices(device: str, precision: str | None) -> None:
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"unknown device {device!r}; choose cpu, cuda or cuda:N")
    if precision is not None and precision not in _PRECISIONS:
        raise InputError(f"unknown precision {precision!r}; choose one of {', '.join(_PRECISIONS)}")
