"""The changes to a model's interface that come before any pass."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_opt.feeds.files import conform_feeds, feed_paths, naming_the_file, read_feed
from onnx_opt.passes.surgery import interface
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, UnsupportedError

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class Edited:
    """A model after the edits, and as it was at each step before."""

    whole: Model
    cut: Model
    """With its cuts, and with the shapes that it had."""
    model: Model

    def feeds(self, feeds: Iterable[Feed]) -> list[Feed]:
        """Checked feeds for the edited model, from feeds for it or for the whole model."""
        return conform_feeds(feeds if isinstance(feeds, Mapping) else map(self._for_the_cut, feeds), self.model)

    def read_feeds(self, source: Path) -> list[Feed]:
        feeds = []
        for path in feed_paths(source):
            try:
                feed = read_feed(path, self.model)
            except InputError:
                feed = read_feed(path, self.whole)  # unnamed arrays may be those of the whole model
            with naming_the_file(path):
                feeds += self.feeds([feed])
        return feeds

    def _for_the_cut(self, feed: Feed) -> Feed:
        if self.cut is self.whole or not isinstance(feed, Mapping):
            return feed
        old, new = ({tensor.name for tensor in model.graph.inputs} for model in (self.whole, self.model))
        result = {name: value for name, value in feed.items() if name in new or name not in old}
        missing = sorted(new - old - feed.keys())
        if missing and feed.keys() <= old:
            result |= _computed(self.whole, missing, feed)
        return result


@dataclass(frozen=True)
class Edits:
    input_shapes: Mapping[str, Sequence[int | str]]
    dims: Mapping[str, int | str]
    cut_inputs: Sequence[str]
    cut_outputs: Sequence[str]
    freeze_initializers: bool

    def apply(self, model: Model) -> Edited:
        """Edit the model in place."""
        if self.freeze_initializers:
            interface.freeze_initializers(model)
        is_cut = self.cut_inputs or self.cut_outputs
        whole = model.copy() if is_cut else None
        interface.cut(model, self.cut_inputs, self.cut_outputs)
        cut = model.copy() if self.input_shapes else model
        interface.set_input_shapes(model, self.input_shapes, self.dims)
        if blocking := [tensor.name for tensor in interface.overridable_inputs(model) if tensor.outputs]:
            warnings.warn(
                f"{len(blocking)} initializer(s), such as {blocking[0]!r}, are also inputs that callers may override, "
                "so they cannot be folded or fused; --freeze-initializers makes them constants",
                stacklevel=3,
            )
        return Edited(whole or cut, cut, model)

    def finish(self, model: Model) -> None:
        """Passes may have shown more of the outputs' new shapes."""
        if self.input_shapes or self.dims or self.cut_inputs or self.cut_outputs:
            interface.declare_outputs(model)


def _computed(whole: Model, names: list[str], feed: Feed) -> Feed:
    """The tensors at which the model is cut, from the part before them."""
    from onnx_opt.verification.engines import choose_engines, run_once

    front = whole.copy()
    interface.cut(front, (), names)
    needed = {tensor.name for tensor in front.graph.inputs}
    (checked,) = conform_feeds([{name: value for name, value in feed.items() if name in needed}], front)
    *preferred, last = choose_engines(None)
    for engine in preferred:
        try:
            return run_once(engine, front, checked)
        except UnsupportedError:
            continue
    return run_once(last, front, checked)
