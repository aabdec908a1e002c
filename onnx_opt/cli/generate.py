"""`onnx-opt generate`."""

from __future__ import annotations

import time
import unicodedata
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_opt.cli import arguments
from onnx_opt.cli.terminal import note, print_json, printable, progress

if TYPE_CHECKING:
    from onnx_opt.generation.generator import Completion

_ENDINGS = {"stop": "a stop token", "length": "the length limit"}


def generate(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="An exported model's folder, or its decoder.", show_default=False)
    ],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.", show_default=False)],
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens to generate.")] = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt as a user, by the chat template.")] = False,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from the likeliest that have this much probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    max_length: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens with the prompt. Default: the model's own.")
    ] = None,
    encoder_inputs: Annotated[
        Path | None, typer.Option(metavar="FEED.npz", help="The encoder's inputs, such as Whisper's features.")
    ] = None,
    device: arguments.Device = "cpu",
    precision: arguments.Precision = None,
    as_json: arguments.Json = False,
) -> None:
    """Generate text with a language model, and print it as it comes.

    \b
    Examples:
      onnx-opt generate smollm2 --prompt "The three largest cities of France are"
      onnx-opt generate smollm2 --chat --prompt "Why is the sky blue?" --device cuda --precision fp16
    """
    from onnx_opt.feeds.files import read_feed
    from onnx_opt.generation.generator import Generator
    from onnx_opt.generation.options import sampling
    from onnx_opt.rewriter import Graph, Model

    sampling(temperature, top_k, top_p)  # wrong values are refused before the model is read
    # With a model that has no inputs, the arrays must have names.
    feed = read_feed(encoder_inputs, Model(Graph(), {}, 0)) if encoder_inputs else None
    with progress("Loading"):
        generator = Generator(folder, device=device, precision=precision, max_length=max_length)
    pieces = generator.stream(
        [{"role": "user", "content": prompt}] if chat else prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        encoder_inputs=feed,
    )
    start = time.perf_counter()
    completion, first = _consume(pieces, show=not as_json)
    end = time.perf_counter()
    if as_json:
        facts = {"text": completion.text, "tokens": completion.tokens, "finish_reason": completion.finish_reason}
        print_json(facts | {"first_seconds": first - start, "seconds": end - start})
        return
    count = len(completion.tokens)
    rate = f", then {(count - 1) / (end - first):.1f} tokens a second" if count > 1 else ""
    note(f"{count} tokens, ended by {_ENDINGS[completion.finish_reason]}; the first took {first - start:.2f} s{rate}")


def _consume(pieces: Generator[str, None, Completion], *, show: bool) -> tuple[Completion, float]:
    """The completion, and when the first piece came."""
    first = None
    try:
        while True:
            piece = next(pieces)
            first = first or time.perf_counter()
            if show:
                print("".join(char if _is_harmless(char) else printable(char) for char in piece), end="", flush=True)
    except StopIteration as end:
        return end.value, first or time.perf_counter()
    finally:
        if show:
            print(flush=True)


def _is_harmless(char: str) -> bool:
    """Control characters could steer the terminal. Other invisible ones, such as joiners, belong to the text."""
    return char in "\n\t" or unicodedata.category(char) != "Cc"
