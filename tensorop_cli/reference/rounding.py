"""Random errors of the size that rounding leaves."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np

from tensorop_cli.core.dtypes import FLOAT16, DType
from tensorop_cli.engine.settings import allowed_cores
from tensorop_cli.tensors.tensor import HostArray

# Several passes over so many values stay in cache.
_CHUNK = 1 << 15
_LEAST_FOR_A_THREAD = 1 << 19
_Found = TypeVar("_Found")


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def parts(values: HostArray) -> HostArray:
    """Flat and real: a complex number is its two parts. It is a view if the array is dense."""
    flat = values.reshape(-1)
    return np.ascontiguousarray(flat).view(np.float64) if flat.dtype.kind == "c" else flat


def in_parallel(work: Callable[[slice], _Found], count: int) -> list[_Found]:
    """On each chunk of so many elements. NumPy lets other threads run while it computes."""
    threads = min(count // _LEAST_FOR_A_THREAD, allowed_cores())
    if threads < 2:
        return list(map(work, chunks(count)))
    quiet = np.errstate(all="ignore")(lambda own: list(map(work, own)))
    shares = np.array_split(np.array(list(chunks(count))), threads)
    with ThreadPoolExecutor(threads) as pool:
        return [each for found in pool.map(quiet, shares) for each in found]


def rounded_at_random(
    values: HostArray, digits: int, dtype: DType, rng: np.random.Generator
) -> HostArray:
    """To a grid of that many bits, which is stretched by a random factor.

    As in real rounding, equal values get equal errors, and zeros and infinities get none.
    """
    result = np.empty(values.shape, values.dtype)
    source, target = parts(values), parts(result)
    stretch, dropped = 2 ** -rng.random(), 53 - digits

    def work(part: slice) -> None:
        own, floor = target[part], None
        if dtype == FLOAT16:  # Its subnormal values lie on the grid of its least normal ones.
            floor = np.sign(source[part]) * 2.0**dtype.bits.min_exponent
        np.multiply(source[part] if floor is None else source[part] + floor, stretch, out=own)
        bits = own.view(np.int64)
        bits += 1 << dropped - 1
        bits &= -1 << dropped
        own *= 1 / stretch
        if floor is not None:
            own -= floor

    in_parallel(work, source.size)
    return result


def scattered(
    values: HostArray, spread: HostArray | float, rng: np.random.Generator, factor: float = 1.0
) -> HostArray:
    """Times the factor, with independent errors of this standard deviation."""
    result = np.empty(values.shape, values.dtype)
    source, target = parts(values), parts(result)
    spreads = np.broadcast_to(spread, values.shape).reshape(-1)
    spreads = np.repeat(spreads, 2) if values.dtype.kind == "c" else spreads
    starts = rng.integers(_CHUNK, size=source.size // _CHUNK + 1)

    def work(part: slice) -> None:
        own, start = target[part], starts[part.start // _CHUNK]
        np.multiply(_noise()[start : start + own.size], spreads[part], out=own)
        own += source[part] if factor == 1 else source[part] * factor

    in_parallel(work, source.size)
    return result


def holds(dtype: DType, values: HostArray) -> bool:
    """Whether rounding to the dtype would change none of these values, short of its range."""
    flat, lost = parts(values), (1 << 53 - dtype.bits.digits) - 1
    bits = flat.astype(np.float64, copy=False).view(np.int64)
    return not any((bits[part] & lost).any() for part in (slice(64), *chunks(bits.size)))


def are_whole(values: HostArray) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind != "c"
    return all((np.floor(part) == part).all() for part in (values.flat[:64], values))


@cache
def _noise() -> HostArray:
    """Drawing fresh numbers would take longer than most steps do."""
    return np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, 2 * _CHUNK)
