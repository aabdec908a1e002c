"""Runs programs: CUDA graphs for concrete sizes, bindings, and the operators between stages."""
