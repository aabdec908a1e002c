"""Traces operators into expressions over device buffers. Needs no GPU."""
