"""Lowers operators to expressions, and decides which of those become kernels."""
