"""Calls of the compiled core that are made again on other arrays, with no Python between them.

A program is stages in order, a stage is tiles that may run side by side, and a tile is calls in
order. A call is 64-bit words: its function, its count of arguments, a bit for each argument that is
a place, and the arguments. A place is a region's number and an offset in it.
"""

import ctypes
import sys
from array import array
from collections.abc import Sequence
from ctypes import Structure, addressof, c_int64, c_void_p
from functools import cache
from itertools import accumulate, chain
from struct import Struct

from tensorop_cli.core.dtypes import DType
from tensorop_cli.native.cpu.library import load
from tensorop_cli.native.device import TYPE_CODES

OWN, SHARED, FIRST_GIVEN = 1, 2, 3
"""The regions: each thread's scratch, the scratch of all, and then each array of the job.
The shared one starts with a byte for each dtype, which is set when rounding to it overflows."""
_REGION_SHIFT = 56
_WORD_BYTES = 8

Words = list[int]


class NotRecordable(Exception):
    """Python needs a value, or a step has no compiled form."""


class _Program(Structure):
    """Mirrors `Program` in src/programs.h."""

    _fields_ = (
        *((name, c_int64) for name in ("stages", "given", "threads", "shared_bytes", "own_bytes")),
        *((name, c_void_p) for name in ("first_tiles", "first_words", "words")),
    )


class TileProgram:
    """It holds no array and no state, so any number of threads may run it at once."""

    def __init__(
        self,
        stages: Sequence[Sequence[Words]],
        given: int,
        threads: int,
        shared_bytes: int,
        own_bytes: int,
    ) -> None:
        tiles = list(chain.from_iterable(stages))
        self._tables = (
            array("Q", accumulate(map(len, stages), initial=0)),
            array("Q", accumulate(map(len, tiles), initial=0)),
            array("Q", chain.from_iterable(tiles)),
        )
        starts = (table.buffer_info()[0] for table in self._tables)
        self._program = _Program(len(stages), given, threads, shared_bytes, own_bytes, *starts)
        self._address, self._pack = addressof(self._program), Struct(f"{given}P").pack
        self._run = load("portable").tensorop_run_program
        self._run.restype, self._run.argtypes = c_int64, (c_void_p, ctypes.c_char_p)

    def run(self, addresses: Sequence[int]) -> Sequence[DType] | None:
        """Takes where each array's first element is. Gives the dtypes that a finite result was too
        large for, or None if the outputs are unfinished: a kernel overflowed, or cannot take the
        values."""
        flags = self._run(self._address, self._pack(*addresses))
        if flags <= 0:
            return None if flags else ()
        each = flags.to_bytes(_WORD_BYTES, sys.byteorder)
        return [dtype for dtype, code in TYPE_CODES.items() if each[code]]


def place_in(region: int, offset: int) -> int:
    """It is far above any address."""
    return (region << _REGION_SHIFT) + offset


def words_of(build: str, name: str, arguments: Structure) -> Words:
    words = array("Q", bytes(arguments)).tolist()
    places = [index for index in _pointers(type(arguments)) if words[index]]
    if any(words[index] < place_in(OWN, 0) for index in places):
        raise NotRecordable(f"{name} takes an array that Python made")
    return [_function(build, name), len(words), sum(1 << index for index in places), *words]


@cache
def _function(build: str, name: str) -> int:
    return ctypes.cast(getattr(load(build), f"tensorop_{name}"), c_void_p).value or 0


@cache
def _pointers(kind: type[Structure]) -> list[int]:
    names = [field[0] for field in kind._fields_ if field[1] is c_void_p]
    return [getattr(kind, name).offset // _WORD_BYTES for name in names]
