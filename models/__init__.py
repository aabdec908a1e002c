"""Builders of small models with seeded weights. They need only onnx and NumPy."""

from collections.abc import Callable

from models.net import Example
from models.sample import sample

__all__ = ["BUILDERS", "Example"]

BUILDERS: dict[str, Callable[[], Example]] = {"sample": sample}
"""Each gives a model and two feeds of different shapes."""
