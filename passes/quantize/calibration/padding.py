"""Leaves out the positions that only pad a batch: their values are arbitrary, and nothing reads them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array


def padding_masks(feed: Mapping[str, Any]) -> list[Array]:
    """The feed's attention masks: [batch, length] arrays of 0 and 1, named so, in which 0 is padding."""
    masks = []
    for name, value in feed.items():
        named = name.lower().endswith(("attention_mask", "input_mask"))
        if named and isinstance(value, np.ndarray) and value.ndim == 2 and np.isin(value, (0, 1)).all() and value.any():
            masks.append(value.astype(bool))
    return masks


def real_rows(values: Array, masks: list[Array]) -> Array | None:
    """Which rows are not padding, if exactly one mask fits the tensor's leading axes."""
    fitting = [mask for mask in masks if values.shape[:-1] in (mask.shape, (mask.size,))]
    if len(fitting) != 1 or fitting[0].all():
        return None
    return fitting[0].reshape(values.shape[:-1])


def without_padding(values: Array, masks: list[Array]) -> Array:
    real = real_rows(values, masks)
    return values if real is None else np.asarray(values[real])
