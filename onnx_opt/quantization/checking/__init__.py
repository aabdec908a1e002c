"""Compares a quantized model with the float one: by its outputs, in its task's terms, and by its speed."""
