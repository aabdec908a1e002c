"""Decision trees as flat tables, which every sample descends at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, Array

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER = 6
_LEAF = 7
_PATHS_AT_ONCE = 2**18
_EXTREMES: dict[str, np.ufunc] = {"MIN": np.fmin, "MAX": np.fmax}


@dataclass(frozen=True, kw_only=True)
class Forest:
    """Nodes, leaves included, and the votes that leaves cast."""

    roots: Array
    modes: Array
    features: Array
    splits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Mapping[int, Array] = field(default_factory=dict)
    voters: Array
    """For each vote, its leaf; `targets` and `weights` hold the rest."""
    targets: Array
    weights: Array
    base: Array

    def scores(self, x: Array, count: int, aggregate: str) -> Array:
        """Each sample's value for each of `count` targets: 0 where no leaf votes."""
        x = np.atleast_2d(x)
        extreme = aggregate in _EXTREMES
        combine: np.ufunc = _EXTREMES.get(aggregate, np.add)
        votes = np.full((len(self.modes), count), np.nan if extreme else 0.0)
        combine.at(votes, (self.voters, self.targets), self.weights)
        result = np.empty((len(x), count))
        step = max(_PATHS_AT_ONCE // len(self.roots), 1)
        for start in range(0, len(x), step):
            result[start : start + step] = combine.reduce(votes[self._leaves(x[start : start + step])], 1)
        return (
            np.where(np.isnan(result), 0, result)
            if extreme
            else result / (len(self.roots) if aggregate == "AVERAGE" else 1)
        )

    def _leaves(self, x: Array) -> Array:
        nodes = np.tile(self.roots, len(x))
        paths = np.arange(len(nodes))
        for _ in range(len(self.modes) + 1):
            paths = paths[self.modes[nodes[paths]] != _LEAF]
            if not paths.size:
                return nodes.reshape(len(x), len(self.roots))
            at = nodes[paths]
            holds = self._holds(at, x[paths // len(self.roots), self.features[at]])
            nodes[paths] = np.where(holds, self.if_true[at], self.if_false[at])
        raise ValueError("a tree has a cycle")

    def _holds(self, nodes: Array, values: Array) -> Array:
        modes = self.modes[nodes]
        splits = self.splits[nodes]
        holds: Array = np.isnan(values) & self.missing_is_true[nodes]
        for mode in np.flatnonzero(np.bincount(modes)[:_MEMBER]):
            holds |= (modes == mode) & _COMPARISONS[mode](values, splits)
        for node in np.unique(nodes[modes == _MEMBER]):
            holds[nodes == node] |= np.isin(values[nodes == node], self.members[node])
        return holds


def from_node_tables(tables: Mapping[str, Any]) -> Forest:
    """The encoding of TreeEnsembleRegressor and TreeEnsembleClassifier, which number nodes within their tree."""
    trees = np.array(tables["nodes_treeids"])
    ids = np.array(tables["nodes_nodeids"])
    stride = ids.max() + 1
    vote = "class" if "class_ids" in tables else "target"
    keys = trees * stride + ids
    order = np.argsort(keys)

    def positions(tree: Any, node: Any) -> Array:
        return np.asarray(order[np.searchsorted(keys[order], np.array(tree) * stride + np.array(node))])

    def numbers(name: str) -> Array:
        return np.asarray(tables.get(f"{name}_as_tensor", np.array(tables.get(name) or 0, FLOAT32)))

    codes = {mode: code for code, mode in enumerate(_MODES)}
    modes = np.array([codes[mode] for mode in tables["nodes_modes"]])
    children = [np.where(modes == _LEAF, ids, tables[f"nodes_{side}nodeids"]) for side in ("true", "false")]
    return Forest(
        roots=np.unique(trees, return_index=True)[1],
        modes=modes,
        features=np.array(tables["nodes_featureids"]),
        splits=numbers("nodes_values"),
        if_true=positions(trees, children[0]),
        if_false=positions(trees, children[1]),
        missing_is_true=_missing_is_true(tables),
        voters=positions(tables[f"{vote}_treeids"], tables[f"{vote}_nodeids"]),
        targets=np.array(tables[f"{vote}_ids"]),
        weights=numbers(f"{vote}_weights").astype(FLOAT64),
        base=numbers("base_values"),
    )


def from_leaf_tables(tables: Mapping[str, Any]) -> Forest:
    """The encoding of TreeEnsemble, which lists leaves apart. They are numbered after the other nodes."""
    modes = tables["nodes_modes"]
    weights = tables["leaf_weights"].astype(FLOAT64)
    listed = tables.get("membership_values", np.zeros(0))
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)))
    if_true, if_false = (
        np.array(tables[f"nodes_{side}nodeids"]) + len(modes) * np.array(tables[f"nodes_{side}leafs"])
        for side in ("true", "false")
    )
    return Forest(
        roots=np.array(tables["tree_roots"]),
        modes=np.append(modes, np.full(len(weights), _LEAF)),
        features=np.array(tables["nodes_featureids"]),
        splits=tables["nodes_splits"],
        if_true=if_true,
        if_false=if_false,
        missing_is_true=_missing_is_true(tables),
        members=dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
        voters=len(modes) + np.arange(len(weights)),
        targets=np.array(tables["leaf_targetids"]),
        weights=weights,
        base=np.zeros(()),
    )


def _missing_is_true(tables: Mapping[str, Any]) -> Array:
    return np.array(tables.get("nodes_missing_value_tracks_true") or [0] * len(tables["nodes_featureids"]), bool)
