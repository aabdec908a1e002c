"""The sizes past which a model is refused. Below them, no step runs out of stack or expands without bound."""

FILE_BYTES = 2**31 - 2**20
"""Protobuf's limit on one message, less a margin."""
NESTED_GRAPHS = 30
"""Subgraphs within subgraphs, once functions are inlined. Protobuf reads no deeper."""
NESTED_CALLS = 64
"""Local functions that call one another."""
INLINED_NODES = 500_000
"""The nodes that all calls of local functions expand to."""
