"""Finding the compiled builds of the kernels, and which of them this CPU can run."""

import ctypes
import os
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from tensorop_cli.native.overflow_flag import note_overflow

BUILDS = ("avx512", "avx2", "portable")
"""Fastest first."""


@cache
def load(build: str) -> ctypes.CDLL:
    return ctypes.CDLL(_path(build))


@cache
def function(build: str, name: str, returns: Any, *takes: Any) -> Any:
    """The build's `tensorop_NAME`, with these C types."""
    found = getattr(load(build), f"tensorop_{name}")
    found.restype, found.argtypes = returns, takes
    overflowed = load(build).tensorop_take_overflow

    def noting_overflow(result: Any, *_: object) -> Any:
        if overflowed():
            note_overflow()
        return result

    found.errcheck = noting_overflow
    return found


def why_not(build: str) -> str | None:
    """Why this build cannot run here, or None if it can."""
    if _path("portable") is None:
        return "no C++ compiler was found when tensorop was installed"
    if _path(build) is None:
        return "not built for this platform"
    # Another build may use its instructions as soon as it is loaded, so the portable one is asked.
    if build != "portable" and not getattr(load("portable"), f"tensorop_runs_{build}")():
        return "this CPU lacks its instructions"
    return None


@cache
def runnable() -> tuple[str, ...]:
    return tuple(build for build in BUILDS if why_not(build) is None)


@cache
def _path(build: str) -> str | None:
    stem = os.path.join(os.path.dirname(__file__), f"_{build}")
    return next((stem + end for end in EXTENSION_SUFFIXES if os.path.exists(stem + end)), None)
