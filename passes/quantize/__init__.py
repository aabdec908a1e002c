"""Quantization. Private: use `onnx_opt.quantize`.

`layers` finds the weights and `steps` the operators between convolutions. `calibration/` describes what they are
multiplied by. A scheme and a target say which of the `formats/` each gets. With the `algorithms/`, `activations` and
`planning` decide every number, and `mixing` which layers stay wider. `rewriting/` puts the plans into the graph.
"""
