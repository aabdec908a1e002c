"""Factors the covariance of a layer's inputs, which tells how one weight can make up for another's rounding error."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.workspace import HOST, Workspace
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.rewriter.ops.registry import Value

_PANEL = 256
_LEAST_HALF = 32
# Correlations are trusted less the fewer rows there were for each input. This much of each variance is added to it.
_DAMPINGS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_PLENTY_OF_ROWS = 64
_FEWEST_TRIAL_ROWS = 16
# Keeps the matrix positive definite in float32.
_ROUNDING_ALLOWANCE = 1e-5


@dataclass(frozen=True)
class _Cholesky:
    """C with C Cᵀ equal to a matrix, in float32. It works in panels, so that nearly all the work is matrix products."""

    lower: Value
    inverses: list[Value]
    """Of the blocks on the diagonal."""

    @staticmethod
    def of(matrix: Value, workspace: Workspace) -> _Cholesky | None:
        """Overwrites the matrix. None if it is not positive definite."""
        inverses = []
        for start in range(0, matrix.shape[1], _PANEL):
            end = start + _PANEL
            panel = matrix[:, start:, start:end]
            panel -= matrix[:, start:, :start] @ matrix[:, start:end, :start].swapaxes(1, 2)
            try:
                block = np.linalg.cholesky(workspace.get(panel[:, :_PANEL]).astype(np.float64))
            except np.linalg.LinAlgError:
                return None
            inverses.append(workspace.put(_triangular_inverse(block).astype(FLOAT32)))
            panel[:, :_PANEL] = workspace.put(block.astype(FLOAT32))
            panel[:, _PANEL:] = panel[:, _PANEL:] @ inverses[-1].swapaxes(1, 2)
            matrix[:, start:end, end:] = 0
        return _Cholesky(matrix, inverses)

    @property
    def pivots(self) -> Value:
        return self.lower.diagonal(0, 1, 2).copy()

    def forward(self, b: Value) -> Value:
        """C⁻¹ b"""
        x = b.copy()
        for index, inverse in enumerate(self.inverses):
            start, end = index * _PANEL, (index + 1) * _PANEL
            x[:, start:end] = inverse @ (b[:, start:end] - self.lower[:, start:end, :start] @ x[:, :start])
        return x

    def backward(self, b: Value) -> Value:
        """C⁻ᵀ b"""
        x = b.copy()
        for index, inverse in reversed(list(enumerate(self.inverses))):
            start, end = index * _PANEL, (index + 1) * _PANEL
            known = self.lower[:, end:, start:end].swapaxes(1, 2) @ x[:, end:]
            x[:, start:end] = inverse.swapaxes(1, 2) @ (b[:, start:end] - known)
        return x


def _triangular_inverse(lower: Array) -> Array:
    """By halves, since NumPy has only the general inverse, which takes several times as long."""
    half = lower.shape[1] // 2
    if half < _LEAST_HALF:
        return np.asarray(np.linalg.inv(lower))
    inverse = np.zeros_like(lower)
    first = inverse[:, :half, :half] = _triangular_inverse(lower[:, :half, :half])
    second = inverse[:, half:, half:] = _triangular_inverse(lower[:, half:, half:])
    inverse[:, half:, :half] = -second @ lower[:, half:, :half] @ first
    return inverse


class Feedback:
    """The damped covariance as L D Lᵀ, with the inputs in `order`."""

    def __init__(self, factor: _Cholesky, order: Array, count: int, damping: float, workspace: Workspace) -> None:
        self._factor = factor
        self._workspace = workspace
        self.order = order
        self.damping = damping
        self.residual: Array = workspace.get(factor.pivots)[:, np.argsort(order)].astype(np.float64) ** 2 / count
        """D, in the inputs' own order: how much of each input's rounding error nothing can make up for."""

    @staticmethod
    def of(moments: Moments, *, centred: bool, steps: Array | None = None, on: Workspace = HOST) -> Feedback | None:
        """None if there is no covariance.

        centred: the bias takes up the mean error.
        steps: the relative size of each input's rounding errors, if they differ.
        """
        if moments.scatter is None:
            return None
        noise = np.ones_like(moments.mean) if steps is None else np.broadcast_to(steps**2, moments.mean.shape)
        power = moments.variance if centred else moments.variance + moments.mean**2
        covariance = _Covariance(moments, np.argsort((power * noise).mean(0), kind="stable"), centred, on)
        chosen = covariance.best_damping(noise)
        for damping in (chosen, *(each for each in _DAMPINGS if each > chosen)):
            if factor := covariance.factor(covariance.matrix, damping):
                return Feedback(factor, covariance.order, moments.count, damping, on)
        return None

    def solve(self, b: Array) -> Array:
        """The least-squares weights, from the inputs' summed products with the wanted outputs."""
        x = self._factor.backward(self._factor.forward(self._workspace.put(b[:, self.order])))
        return np.asarray(self._workspace.get(x)[:, np.argsort(self.order)])

    def lower(self, factor: Array | None) -> Value:
        """L, with a unit diagonal, for the inputs times `factor`."""
        lower = self._factor.lower / self._factor.pivots[:, None]
        if factor is not None:
            ordered = self._workspace.put(factor[:, self.order].astype(FLOAT32))
            lower *= ordered[:, :, None]
            lower /= ordered[:, None]
        return lower


class _Covariance:
    def __init__(self, moments: Moments, order: Array, centred: bool, workspace: Workspace) -> None:
        assert moments.scatter is not None
        self.order = order
        self._moments = moments
        self._centred = centred
        self._workspace = workspace
        positions = workspace.put(order)
        self.matrix = workspace.put(moments.scatter).take(positions, 1).take(positions, 2)
        variance = moments.squares[:, order]
        # Inputs that stayed still during calibration may move later, so their weights must not drift.
        floor = np.maximum(np.median(variance, axis=1, keepdims=True), 1e-6 * variance.mean(1, keepdims=True))
        self._diagonal = variance
        if not centred:
            mean = moments.mean[:, order] * math.sqrt(moments.count)
            column = workspace.put(mean.astype(FLOAT32))
            self.matrix += column[:, :, None] * column[:, None]
            self._diagonal = variance + mean**2
            floor += 1e-6 * (mean**2).mean(1, keepdims=True)
        self._unit = variance + floor

    def factor(self, matrix: Value, damping: float) -> _Cholesky | None:
        added = damping * self._unit + _ROUNDING_ALLOWANCE * self._diagonal + 1e-30
        damped, diagonal = matrix.copy(), self._workspace.xp.arange(len(self.order))
        damped[:, diagonal, diagonal] += self._workspace.put(added.astype(FLOAT32))
        return _Cholesky.of(damped, self._workspace)

    def best_damping(self, noise: Array) -> float:
        """Takes some rows out of the covariance, and finds the damping that would leave them the least error."""
        moments, inputs = self._moments, len(self.order)
        guess = min(_DAMPINGS[0] + inputs / moments.count / 3, _DAMPINGS[-1])
        count = 0 if moments.first_rows is None else min(moments.first_rows.shape[1], moments.count // 4)
        if moments.first_rows is None or count < _FEWEST_TRIAL_ROWS or moments.count > _PLENTY_OF_ROWS * inputs:
            return guess
        rows = moments.first_rows[:, :count] - (moments.mean[:, None] if self._centred else 0)
        trial = self._workspace.put(np.ascontiguousarray(rows[..., self.order].swapaxes(1, 2), FLOAT32))
        rest = self.matrix - trial @ trial.swapaxes(1, 2)

        def error(index: int) -> float:
            """Rounding leaves the errors L⁻ᵀ η in the weights, where η is white noise."""
            factor = self.factor(rest, _DAMPINGS[index])
            if factor is None:
                return math.inf
            exposed = np.square(factor.forward(trial) * factor.pivots[:, :, None]).sum(2)
            return float((self._workspace.get(exposed) * noise[:, self.order]).sum())

        best = int(np.abs(np.log(np.array(_DAMPINGS) / guess)).argmin())
        least = error(best)
        for direction in (1, -1):
            start = best
            while 0 <= best + direction < len(_DAMPINGS) and (found := error(best + direction)) < least:
                best += direction
                least = found
            if best != start:
                break
        return _DAMPINGS[best]
