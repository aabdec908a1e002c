"""Finds NVIDIA's libraries, in wheels or in a toolkit."""

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from onnx_opt.runtime.cuda.driver.device import missing_library


def load_library(name: str) -> str:
    """Returns its path."""
    try:
        return str(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError as error:
        raise missing_library(f"the library {name}") from error
