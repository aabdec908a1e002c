"""`Session`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx_opt.feeds.checks import FeedChecker
from onnx_opt.feeds.signature import NodeArg, describe
from onnx_opt.passes.analysis.storage import float32_tensors
from onnx_opt.passes.prepare.halving import halved
from onnx_opt.passes.prepare.preparation import free_input_dims, prepare
from onnx_opt.rewriter import Model, Tensor, Variable
from onnx_opt.rewriter.errors import InputError, OnnxOptError, unknown_name
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.runtime.cpu.buffers import page_out_replaced_weights
from onnx_opt.runtime.cpu.engine import CpuEngine
from onnx_opt.runtime.engine import Binding, Compiling, Engine, StateBinding
from onnx_opt.runtime.profile import KernelRecord
from onnx_opt.runtime.support import require_support
from onnx_opt.sessions.choices import check_choices
from onnx_opt.sessions.overflow import OverflowWatch
from onnx_opt.sessions.samples import Samples


class Session:
    """A model, ready to run. Threads can share it, and it pickles as its model and options.

    device: "cpu", "cuda", or "cuda:N" for the GPU with that index.
    precision: "fp32", "tf32", "fp16" or "bf16" for the model's float32 arithmetic; None runs it as stored.
    keep_io_types: if False, float32 inputs and outputs are exchanged in that precision.
    """

    def __init__(
        self, model: ModelSource, *, device: str = "cpu", precision: str | None = None, keep_io_types: bool = True
    ) -> None:
        check_choices(device, precision)
        self._device = device
        self._precision = precision
        self._keep_io_types = keep_io_types
        self._original = load(model)
        self._lock = threading.Lock()
        self._positions = {tensor.name: index for index, tensor in enumerate(self._original.graph.outputs)}
        prepared = self._original.copy()
        self._graph = prepared.graph
        self._watches: dict[Engine, OverflowWatch] = {}
        self._engine, self._check = self._build(prepared)
        self._for_unequal_dims: tuple[Engine, FeedChecker] | None = None
        page_out_replaced_weights(self._original.graph, prepared.graph)

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them, in memory that the caller owns."""
        positions = self._select(output_names) if output_names else None
        engine, inputs = self._route(feed)
        try:
            results = engine.run(inputs)
        except MemoryError as error:
            raise OnnxOptError(f"the run needs more memory than there is ({error}); use a smaller feed") from error
        self._watches[engine].check(inputs, results)
        return list(results) if positions is None else [results[position] for position in positions]

    def bind(self, feed: Mapping[str, Any]) -> Binding:
        """Fixed buffers on the device for this feed's shapes, with the inputs set to its values."""
        engine, inputs = self._route(feed)
        return engine.bind(inputs)

    def warm_up(self, ranges: Mapping[str, int | tuple[int, int]], *, example: Mapping[str, Any] | None = None) -> None:
        """Compile and tune now, so that no request within these sizes waits. The CPU has nothing to compile.

        ranges: for named dimensions of the inputs, a size or the least and the greatest: `{"batch": (1, 32)}`.
        example: a feed whose values are repeated to those sizes, and which gives the sizes that have no range.
        """
        samples = Samples(self._original.graph, ranges, example)

        def run_samples() -> None:
            feeds = iter(samples)
            self.run(None, next(feeds))
            for feed in feeds:
                with contextlib.suppress(InputError):  # many a model takes only some of the sizes in a range
                    self.run(None, feed)

        if isinstance(self._engine, Compiling):
            self._engine.warm_up(samples.ranges, run_samples)

    def profile(self, feed: Mapping[str, Any]) -> list[KernelRecord]:
        """Time one run: each kernel on the GPU, each node on the CPU."""
        engine, inputs = self._route(feed)
        return engine.profile(inputs)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [self._describe(t.name, t) for t in self._graph.inputs if isinstance(t, Variable) and not t.default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return [self._describe(t.name, t) for t in self._graph.inputs if isinstance(t, Variable) and t.default]

    def get_outputs(self) -> list[NodeArg]:
        pairs = zip(self._original.graph.outputs, self._graph.outputs, strict=True)
        return [self._describe(declared.name, tensor) for declared, tensor in pairs]

    def __reduce__(self) -> tuple[Callable[[Model], Session], tuple[Model]]:
        options: dict[str, Any] = {"precision": self._precision, "keep_io_types": self._keep_io_types}
        return functools.partial(type(self), device=self._device, **options), (self._original.copy(),)

    def _build(self, model: Model) -> tuple[Engine, FeedChecker]:
        kind, _, index = self._device.partition(":")
        prepare(model, kind, precision=self._precision, keep_io_types=self._keep_io_types)
        require_support(model.graph)
        wide = float32_tensors(model.graph, self._precision if kind == "cuda" else None)
        engine: Engine
        if kind == "cuda":
            from onnx_opt.runtime.cuda.execution.engine import CudaEngine

            engine = CudaEngine(
                model.graph,
                device_index=int(index or 0),
                precision=self._precision,
                keep_io_types=self._keep_io_types,
                float32_tensors=wide,
                halve=functools.partial(halved, model),
            )
        else:
            engine = CpuEngine(model.graph)
        narrows_itself = kind == "cuda" and self._precision == "fp16"
        self._watches[engine] = OverflowWatch(model.graph, wide if narrows_itself else None)
        return engine, FeedChecker(self._original.graph, model.graph, engine)

    def _route(self, feed: Mapping[str, Any]) -> tuple[Engine, dict[Tensor, Any]]:
        """Passes take axes of one name to be equal. Other feeds get an engine that was made without that."""
        inputs, agree = self._check(feed)
        if agree:
            return self._engine, inputs
        with self._lock:
            if self._for_unequal_dims is None:
                model = self._original.copy()
                free_input_dims(model)
                self._for_unequal_dims = self._build(model)
        engine, check = self._for_unequal_dims
        return engine, check(feed)[0]

    def _select(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InputError(f"output_names must be a list; pass [{names!r}]")
        for name in names:
            if name not in self._positions:
                raise unknown_name("output", name, self._positions)
        return [self._positions[name] for name in names]

    def _describe(self, name: str, tensor: Tensor) -> NodeArg:
        return describe(name, tensor, None if tensor.dtype is None else self._engine.io_dtype(tensor.dtype))


def compiled_programs(session: Session) -> str:
    """What the Session has compiled so far, as text."""
    engines = [session._engine, *(session._for_unequal_dims or ())[:1]]
    return "\n\n".join(filter(None, (engine.listing() for engine in engines if isinstance(engine, Compiling))))


def bind_state(
    session: Session, feed: Mapping[str, Any], updates: Mapping[str, str]
) -> tuple[StateBinding, dict[str, Tensor]]:
    """On a GPU, zeros in the shapes of the feed, which runs update in place, and the inputs by their names.

    `updates` names, for every output, the input that it is the next value of.
    """
    engine, inputs = session._route(feed)
    assert isinstance(engine, Compiling) and engine is session._engine
    named = {tensor.name: tensor for tensor in inputs}
    outputs = session._graph.outputs
    pairs = {outputs[session._positions[output]]: named[source] for output, source in updates.items()}
    return engine.bind_state(inputs, pairs), named
