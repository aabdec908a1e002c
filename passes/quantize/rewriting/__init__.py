"""Puts plans into a graph, as standard ONNX."""
