"""The parts of `quantize` that run models, read feeds or write files."""
