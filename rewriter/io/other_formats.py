"""Recognizes the files that people mistake for ONNX models."""

from __future__ import annotations

import re
from pathlib import Path

_UNPACK = "unpack it, and name the .onnx file inside"
_EXPORT = "export the model with torch.onnx.export"
_ORIGINAL = "use the ONNX model that it was made from"
_TF2ONNX = "convert it with tf2onnx"
_BY_START = (
    (rb"....ORTM", "a model in ONNX Runtime's ORT format", _ORIGINAL),
    (rb"[fp]trt", "a TensorRT engine", _ORIGINAL),
    (rb"....TFL3", "a TensorFlow Lite model", _TF2ONNX),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _TF2ONNX),
    (rb"....ET[0-9][0-9]", "an ExecuTorch program", _EXPORT),
    (rb"PK\x03\x04.{26,200}data\.pkl", "a PyTorch checkpoint, which is a zip archive", _EXPORT),
    (
        rb"\x80[\x02-\x05]",
        "a Python pickle, such as a PyTorch checkpoint",
        "export the model to ONNX from its framework",
    ),
    (rb"....\0\0\0\0\{\"", "a safetensors file, which holds weights but no graph", _EXPORT),
    (rb"GGUF", "a GGUF model", "download or export the model's ONNX version"),
    (rb"\x93NUMPY", "a NumPy array", "name the model first, and give arrays with --inputs"),
    (rb"PK\x03\x04.{26,200}\.npy", "a NumPy archive", "name the model first, and give arrays with --inputs"),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh[1-9]|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"(?i:\s*<(!doctype html|html))", "a web page", "download the file itself, not the page that links to it"),
    (rb"<\?xml.{0,80}<net ", "an OpenVINO model", _ORIGINAL),
)
# These are protobuf messages too, with nothing of their own at the start.
_BY_ENDING = {
    ".pb": ("perhaps a TensorFlow graph", _TF2ONNX),
    ".mlmodel": ("a Core ML model", "export the model to ONNX from its framework"),
    ".pdmodel": ("a Paddle model", "convert it with paddle2onnx"),
    ".caffemodel": ("a Caffe model", "convert it to ONNX"),
}
_SNIFFED_BYTES = 512


def other_format(path: Path) -> str | None:
    """What a file that failed to load is instead, with the remedy."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    for pattern, name, remedy in _BY_START:
        if re.match(pattern, start, re.DOTALL):
            return f"is not an ONNX model but {name}; {remedy}"
    return None


def other_message(path: Path) -> str | None:
    """The same, for a file that holds no ONNX graph and whose name says what it may be."""
    name, remedy = _BY_ENDING.get(path.suffix.lower(), (None, None))
    return name and f"is not an ONNX model but {name}; {remedy}"
