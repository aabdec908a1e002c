"""Operators on strings, which are object arrays of `str`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import broadcasting, predicate

# RE2's POSIX classes would parse here too, with another meaning.
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")


def _varies_by_runtime(*_: Info, **__: Any) -> bool:
    """Locales, the dialect of patterns and what counts as white space differ."""
    return False


@operator("StringConcat", shape=broadcasting, numpy_only=True)
def string_concat(xp: XP, a: Value, b: Value) -> Value:
    return np.asarray(a + b, dtypes.STRING)


def _split_shape(x: Info, **_: Any) -> list[Info]:
    return [x.reshaped([*x.dims, dims.unknown()]), Info(dtypes.INT64, x.dims)]


@operator("StringSplit", shape=_split_shape, numpy_only=True, foldable=_varies_by_runtime)
def string_split(xp: XP, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, Value]:
    split: list[list[str]] = [
        (text if delimiter else text.strip()).split(delimiter or None, maxsplit) if text else [] for text in x.flat
    ]
    longest = max(map(len, split), default=0)
    padded = np.array([parts + [""] * (longest - len(parts)) for parts in split], dtypes.STRING)
    return padded.reshape(*x.shape, longest), np.array([len(parts) for parts in split], dtypes.INT64).reshape(x.shape)


def _normalizer_shape(x: Info, **_: Any) -> Info:
    return x.reshaped([*x.dims[:-1], dims.unknown()])


@operator("StringNormalizer", shape=_normalizer_shape, numpy_only=True, foldable=_varies_by_runtime)
def string_normalizer(
    xp: XP,
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    """Case follows Unicode's default rules, whatever the locale."""
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"it takes the shape [C] or [1, C], not {x.shape}")
    key = str if is_case_sensitive else str.lower
    stopped = set(map(key, stopwords))
    kept = [word for word in x.flat if key(word) not in stopped]
    if case_change_action != "NONE":
        kept = [word.upper() if case_change_action == "UPPER" else word.lower() for word in kept]
    return np.array(kept or [""], dtypes.STRING).reshape(*x.shape[:-1], -1)


@operator("RegexFullMatch", shape=predicate, numpy_only=True, foldable=_varies_by_runtime)
def regex_full_match(xp: XP, x: Value, *, pattern: str = "") -> Value:
    try:
        if _POSIX_CLASS.search(pattern):
            raise re.error("POSIX classes are not supported")
        compiled = re.compile(pattern, re.ASCII)  # as in RE2, \d and \w match only ASCII
    except re.error as error:
        raise UnsupportedError(f"cannot use the pattern {pattern!r} ({error}); write it in Python's syntax") from error
    return np.array([compiled.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


def _tf_idf_shape(x: Info, *, ngram_indexes: Sequence[int], **_: Any) -> Info:
    return Info(dtypes.FLOAT32, (*x.dims[:-1], max(ngram_indexes) + 1))


@operator("TfIdfVectorizer", shape=_tf_idf_shape, numpy_only=True)
def tf_idf_vectorizer(
    xp: XP,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    pool = pool_strings or pool_int64s
    spans = enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
    grams = [tuple(pool[at : at + length]) for length, (start, end) in spans for at in range(start, end, length)]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), dtypes.FLOAT32)
    for length in range(min_gram_length, max_gram_length + 1):
        for gap in range(1, 2 if length == 1 else max_skip_count + 2):
            for counted, row in zip(counts, rows, strict=True):
                for gram in zip(*(row[offset * gap :] for offset in range(length)), strict=False):
                    if gram in columns:
                        counted[columns[gram]] += 1
    if mode != "TF":
        scales = np.ones(counts.shape[1], dtypes.FLOAT32)
        scales[list(ngram_indexes)] = weights or 1
        counts = (np.minimum(counts, 1) if mode == "IDF" else counts) * scales
    return counts.reshape(*x.shape[:-1], counts.shape[1])
