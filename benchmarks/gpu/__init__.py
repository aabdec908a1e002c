"""Benchmarks of the GPU runtime: `latency`, `serving` and `quantized`. The other modules serve them."""
