"""Operators on quantized values."""
