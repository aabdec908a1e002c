"""What the definitions of this domain share."""

import functools

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ops.registry import Value, operator

microsoft = functools.partial(operator, domain="com.microsoft")


def plus(x: Value, bias: Value) -> Value:
    return x if bias is None else x + bias


def refuse(name: str, **features: bool) -> None:
    """Fail if a node uses any of these features."""
    if used := [feature for feature, is_used in features.items() if is_used]:
        raise UnsupportedError(f"cannot run com.microsoft.{name} with {', '.join(used)}; use the model before fusion")
