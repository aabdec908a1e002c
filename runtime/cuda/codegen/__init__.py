"""Turns expressions into kernel source. Needs no GPU."""
