"""`onnx-opt exec` puts this folder on PYTHONPATH, so that every Python process that it starts runs `sitecustomize`."""
