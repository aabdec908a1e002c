"""Tensors whose sizes depend on data. Each is computed at its upper bound, and its true sizes stay on the device.

The padding holds anything. An operator's rule says which of its results' axes are counted, and keeps the padding out
of reductions and indices. An operator without a rule ends the stage, and the host then learns the counts.
"""

from onnx_opt.runtime.cuda.lowering.padded import indexing, rows, selection, shapes

__all__ = ["indexing", "rows", "selection", "shapes"]
