"""What the user asks of the quantizer."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.errors import InputError

# Per-channel scales came with opset 13, fp8 with 19, and four-bit types and blocks with 21.
_OPSETS = {"int8": 13, "int8-dynamic": 13, "int4": 21, "fp8": 19}
_TARGETS = ("portable", "cuda", "tensorrt")
_RANGES = ("error", "minmax", "percentile", "entropy")


@dataclass(frozen=True, kw_only=True)
class Settings:
    scheme: str = "int8"
    target: str = "portable"
    ranges: str = "error"

    def __post_init__(self) -> None:
        for option, choices in (("scheme", tuple(_OPSETS)), ("target", _TARGETS), ("ranges", _RANGES)):
            if (value := getattr(self, option)) not in choices:
                raise InputError(f"unknown {option} {value!r}; choose one of {', '.join(choices)}")
        if self.scheme == "int8-dynamic" and self.target == "tensorrt":
            raise InputError("TensorRT has no MatMulInteger, which int8-dynamic needs; choose the scheme int8")

    @property
    def opset(self) -> int:
        """The least opset that can express the scheme."""
        return _OPSETS[self.scheme]

    @property
    def is_static(self) -> bool:
        """Whether activations get fixed ranges, which only data can give."""
        return self.scheme in ("int8", "fp8")

    @property
    def is_portable(self) -> bool:
        return self.target == "portable"
