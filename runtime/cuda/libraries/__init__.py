"""cuBLASLt and cuDNN. Each call is described once, and its algorithms are numbered in the order of their heuristics."""
