"""The first run of `run` and `bench`, on the user's feed or a generated one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_opt.cli.terminal import note, shapes_text
from onnx_opt.feeds.files import naming_the_file, read_feed
from onnx_opt.passes.surgery.interface import set_input_shapes
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError
from onnx_opt.sessions.session import Session
from onnx_opt.verification.feeds import feed_shapes, generate_feeds


def run_once(
    session: Session,
    model: Model,
    inputs: Path | None,
    shapes: Mapping[str, Sequence[int | str]],
    sizes: Mapping[str, int | str],
) -> tuple[dict[str, Any], list[Any]]:
    """A feed that the session accepts, and its outputs."""
    if inputs:
        if shapes or sizes:
            raise InputError("--input-shape and --dim are for generated inputs; leave them or --inputs out")
        feed = read_feed(inputs, model)
        with naming_the_file(inputs):
            return feed, session.run(None, feed)
    template = model.copy()
    refusals = []
    set_input_shapes(template, shapes, sizes)
    for feed in generate_feeds(template, batch=1):
        try:
            results = session.run(None, feed)
        except InputError as error:
            refusals.append(f" ({error})")
            continue
        if feed:
            note(f"Using generated inputs: {shapes_text(feed_shapes(feed))}")
        return feed, results
    raise InputError(f"no generated input fits the model{''.join(refusals[:1])}; give --inputs or --input-shape")
