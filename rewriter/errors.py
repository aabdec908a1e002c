"""The failures that users are expected to meet."""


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
