"""The values of a reference's inputs: plain ones, and those that kernels get wrong."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.verification.kernel import described
from tensorop_cli.verification.patterns import Pattern, Sizes
from tensorop_cli.verification.reference_job import Maker

PLAIN, MASKED, EMPTY = "plain", "masked", "an empty row"


def _peaked(x: HostArray, number: int) -> HostArray:
    return x if number else x + 14 * (x == x.max(-1, keepdims=True))


def _with_outliers(x: HostArray, number: int) -> HostArray:
    return x * np.where(np.arange(x.shape[-1]) % 29 == 3 + number, 40, 1)


def _masked(x: HostArray, number: int) -> HostArray:
    return x if number else np.where(np.arange(x.shape[-1]) < x.shape[-1] * 3 // 4, -np.inf, x)


# Each changes normal values. It is told which of the inputs that have such values they are for.
HARD_VALUES: dict[str, Callable[[HostArray, int], HostArray]] = {
    "large": lambda x, number: 4 * x,
    "larger": lambda x, number: 16 * x,
    "huge": lambda x, number: x if number else 300 * x,
    "small": lambda x, number: x / 16,
    "tiny": lambda x, number: x if number else x / 1000,
    "positive": lambda x, number: np.abs(x),
    "offset": lambda x, number: x if number else x + 200,
    "negative": lambda x, number: x if number else x - 200,
    # A product of the first two is far below any number that may stand for minus infinity.
    "opposed": lambda x, number: x + (120, -120, 0)[min(number, 2)],
    "peaked": _peaked,
    "outliers": _with_outliers,
    "equal": lambda x, number: x if number else np.broadcast_to(x[..., :1], x.shape),
    MASKED: _masked,
}


class WatchedSizes(Mapping[str, int]):
    """Notes the axes that an input's function asks for."""

    def __init__(self, sizes: Sizes, asked: set[str]) -> None:
        self._sizes, self._asked = sizes, asked

    def __getitem__(self, axis: str) -> int:
        self._asked.add(axis)
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)


def is_normal(given: Pattern | Maker) -> bool:
    """Whether it takes the hard values."""
    if not isinstance(given, Pattern) or given.bounds or not given.axes:
        return False
    return given.dtype is None or (given.dtype.is_float and given.dtype.itemsize > 1)


def made_inputs(
    inputs: Mapping[str, Pattern | Maker], sizes: Sizes, dtype: DType, values: str, seed: int
) -> dict[str, Any]:
    """Tensors, and whatever else a function gives."""
    made, normal = {}, [name for name, each in inputs.items() if is_normal(each)]
    for name, given in inputs.items():
        rng = np.random.default_rng([seed, crc32(name.encode())])
        if not isinstance(given, Pattern):
            made[name] = _from_function(name, given, sizes, rng, dtype)
        elif name not in normal:
            made[name] = _drawn(name, given, sizes, rng, given.dtype or dtype, values)
    for number, name in enumerate(normal):
        pattern, rng = inputs[name], np.random.default_rng([seed, crc32(name.encode())])
        assert isinstance(pattern, Pattern)
        plain = rng.standard_normal(pattern.shape(sizes))
        hard = HARD_VALUES[values](plain, number) if values in HARD_VALUES else plain
        if values == MASKED:
            hard = _unmasked_at_targets(hard, plain, made)
        made[name] = _rounded(hard, pattern.dtype or dtype)
    return {name: made[name] for name in inputs}


def _unmasked_at_targets(masked: HostArray, plain: HostArray, made: Mapping[str, Any]) -> HostArray:
    """A row whose target is masked would have an infinite loss."""
    for each in (each for each in made.values() if isinstance(each, Tensor)):
        if each.layout.shape == plain.shape[:-1] and (at := each.load()).dtype.kind == "i":
            at = at.clip(0, plain.shape[-1] - 1)[..., None]
            masked = np.where(np.isinf(np.take_along_axis(masked, at, -1)), plain, masked)
    return masked


def _drawn(
    name: str, pattern: Pattern, sizes: Sizes, rng: np.random.Generator, dtype: DType, values: str
) -> Tensor:
    shape, bounds = pattern.shape(sizes), pattern.range(sizes)
    if dtype.is_float:
        drawn = rng.uniform(bounds[0], bounds[1], shape) if bounds else rng.standard_normal(shape)
        return _rounded(drawn, dtype)
    if dtype.kind == "bool":
        mask = np.array(rng.random(shape) < 0.75, ndmin=1)
        # Softmax has no value for a row that keeps nothing.
        mask[..., 0] |= ~mask.any(-1)
        mask[(0,) * (mask.ndim - 1)] &= values != EMPTY
        return array_tensor(mask.reshape(shape), dtype)
    limits = np.iinfo(dtype.name)
    low, high = map(int, bounds or (limits.min, limits.max + 1))
    if not limits.min <= low < high <= limits.max + 1:
        raise InputError(f"the input {name} cannot have {dtype} values in {low}..{high}")
    return array_tensor(np.asarray(rng.integers(low, high, shape, np.dtype(dtype.name))), dtype)


def _from_function(
    name: str, function: Maker, sizes: Sizes, rng: np.random.Generator, dtype: DType
) -> Any:
    try:
        made = function(sizes, rng)
    except Exception as error:
        hint = f"It is given a NumPy generator after the sizes of {format_list(sizes) or 'no axis'}"
        raise InputError(
            f"the function for {name} raised {described(error)}",
            f"{hint}. Name any other axis in a pattern, or state its sizes.",
        ) from error
    if isinstance(made, np.generic):
        return made.item()
    if not hasattr(made, "shape"):
        return made
    tensor = as_tensor(f"the input {name}", made)
    values, own = tensor.load(), tensor.layout.dtype
    return _rounded(values, dtype) if own == FLOAT64 else array_tensor(values.copy(), own)


def _rounded(values: HostArray, dtype: DType) -> Tensor:
    carried = np.empty(values.shape, dtype.carrier)
    dtype.round_into(carried.reshape(-1), values.reshape(-1))
    return array_tensor(carried, dtype)
