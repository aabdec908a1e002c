"""What a Session does to its private copy of a model."""

from onnx_opt.passes.pipelines import pipeline
from onnx_opt.rewriter import Model, Options, PassManager


def prepare(model: Model, device: str) -> None:
    passes = pipeline("cuda" if device == "cuda" else "portable")
    PassManager(passes, options=Options(for_runtime=True)).run(model)
