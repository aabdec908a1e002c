"""Quantization. Private: use `onnx_opt.quantize`.

`layers` finds the weights, `probes` and `statistics` describe what they are multiplied by, `planning` decides
every number, `placement` decides where a convolutional network's activations are quantized, and `rewriting`
is the pass that puts a plan into the graph.
"""
