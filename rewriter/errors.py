"""The failures that users are expected to meet."""

import difflib
from collections.abc import Collection

_LISTED_NAMES = 8


class OnnxOptError(Exception):
    """Base of every expected failure. The message names the cause and the remedy."""


class ModelError(OnnxOptError):
    """The model is unreadable or breaks ONNX's rules."""


class UnsupportedError(OnnxOptError):
    """The model is valid, but needs something that onnx-opt or this machine lacks."""


class InputError(OnnxOptError):
    """A feed or an option does not fit the model."""


class MismatchError(OnnxOptError):
    """Two models that should agree do not."""


class NotVerifiedError(OnnxOptError):
    """Two models could not be compared."""


def unknown_name(kind: str, name: object, known: Collection[str]) -> InputError:
    if close := difflib.get_close_matches(str(name), known, n=1):
        return InputError(f"the model has no {kind} {name!r}; did you mean {close[0]!r}?")
    listed = ", ".join(map(repr, list(known)[:_LISTED_NAMES])) + (", ..." if len(known) > _LISTED_NAMES else "")
    return InputError(f"the model has no {kind} {name!r}; its {kind}s are {listed or 'none'}")
