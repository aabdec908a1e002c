"""`IOBinding`: inputs and outputs that stay in the caller's memory, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from onnx_opt.compat.errors import also
from onnx_opt.compat.values import OrtValue, array_at, content_of, copy_into, element_dtype, gpu_index, gpu_of, moved
from onnx_opt.feeds.signature import NodeArg
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.runtime.cuda.driver import arrays


class _Described(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...


@dataclass
class _Output:
    gpu: int | None
    content: Any = None
    is_callers: bool = False
    """The caller gave the buffer, so a result that does not fit it is an error."""

    def fits(self, result: Any) -> bool:
        if not hasattr(self.content, "dtype") or not hasattr(result, "dtype"):
            return False
        return bool(self.content.shape == result.shape and self.content.dtype == result.dtype)


class IOBinding:
    """As in ONNX Runtime. Bound memory is read at each run, and written by the time that the run returns."""

    _value_type = OrtValue

    def __init__(self, session: _Described) -> None:
        self._input_names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        gpu = gpu_index(device_type, device_id)
        self._bind_input(name, array_at(buffer_ptr, shape, element_dtype(element_type), gpu))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, content_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, the first run makes one on that device. Later runs reuse it while the shape stays."""
        gpu = gpu_index(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = _Output(gpu)
            return
        if element_type is None or shape is None:
            raise also("ValueError", InputError(f"the buffer for {name!r} has no element_type or shape; give both"))
        self._outputs[name] = _Output(gpu, array_at(buffer_ptr, shape, element_dtype(element_type), gpu), True)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        content = content_of(ortvalue)
        self._outputs[name] = _Output(gpu_of(content), content, True)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [self._value_type(output.content, output.gpu) for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_host_copy(output.content) for output in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Wait for whatever is still writing the inputs, on any stream."""
        for gpu in set(map(gpu_of, self._inputs.values())):
            if gpu is not None:
                arrays.DeviceArrays(gpu).wait_for_all_streams()

    def synchronize_outputs(self) -> None:
        """Every run does this before it returns."""
        for gpu in {output.gpu for output in self._outputs.values()}:
            if gpu is not None:
                arrays.DeviceArrays(gpu).wait()

    def _bind_input(self, name: str, content: Any) -> None:
        if name not in self._input_names:
            raise also("RuntimeError", unknown_name("input", name, self._input_names))
        self._inputs[name] = content

    def _store(self, results: Mapping[str, Any]) -> None:
        for name, output in self._outputs.items():
            result = results[name]
            if output.is_callers and not output.fits(result):
                raise InputError(
                    f"output {name!r} is {_describe(result)}, but its buffer is {_describe(output.content)}; "
                    "bind one that fits, or bind only a device"
                )
        for name, output in self._outputs.items():
            if output.fits(results[name]):
                copy_into(output.content, results[name], output.gpu)
            else:
                output.content = moved(results[name], output.gpu)


def _host_copy(content: Any) -> Any:
    if isinstance(content, list):
        return [_host_copy(item) for item in content]
    if gpu_of(content) is not None:
        return moved(content, None)
    return content if content is None else content.copy()


def _describe(content: Any) -> str:
    return f"{content.dtype}{list(content.shape)}" if hasattr(content, "dtype") else f"a {type(content).__name__}"
