"""The benchmarks' command line, processes and verdicts."""

from __future__ import annotations

import argparse
import os
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def argument_parser(description: str | None, names: Collection[str]) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is unknown; choose from {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the models; those that are missing are built")
    parser.add_argument("names", nargs="*", type=known, default=list(names), metavar="NAME", help=", ".join(names))
    parser.add_argument("--build-only", action="store_true", help="build the models and stop; needs no GPU")
    return parser


def report(label: str, text: str, *, met: bool = True) -> bool:
    """Print a result at once, and return whether it met its target."""
    print(f"{label:24} {text}{'' if met else '  MISSED'}", flush=True)
    return met


def attempt(label: str, job: Callable[[], T]) -> T | None:
    """The job's result, or None once its failure is printed."""
    try:
        return job()
    except Exception as error:
        traceback.print_exc(limit=-4)
        report(label, f"FAILED {error!r:.300}")
        return None


def isolated(label: str, job: Callable[[], T]) -> T | None:
    """`attempt` in a fresh process, which no earlier job has warmed and whose crash spoils no later one."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return attempt(label, process.submit(attempt, label, job).result)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """For the processes that start meanwhile."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def empty_caches() -> Iterator[None]:
    """CUDA and CuPy keep compiled code too, which would flatter a first run."""
    names = ("ONNX_OPT_CACHE", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder, environment(**{name: f"{folder}/{name}" for name in names}):
        yield
