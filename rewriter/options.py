"""Settings that every pass can read."""

from dataclasses import dataclass

DEFAULT_FOLD_LIMIT = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    fold_limit: int = DEFAULT_FOLD_LIMIT
    """How many bytes folding one node may add to the model."""
    keep: frozenset[str] = frozenset()
    """Names of nodes that rules must leave as they are."""
    for_runtime: bool = False
    """The model is a Session's private copy and is never saved, so nodes may come from a newer opset."""
