"""What the engine runs. It knows operands, tiles and passes, and names no op."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.kernels.interface import Array, Kernels

Arrays = dict[str, Array]
State = Any
"""A named tuple of per-unit arrays. If it has an `exponent`, only the array kernels take it."""


class Operand(NamedTuple):
    """An input or output as kernels see it. The engine reshapes and converts the tensor to it."""

    shape: Shape
    """Of the domain's rank, with 1 on each axis that the operand does not vary along."""
    dtype: DType
    any_strides: bool = False
    """An input whose tiles need not be dense, so that one in memory is never copied."""
    summed: bool = False
    """An output to which every tile adds a share. One of float64 data may be `Scaled`."""
    when_empty: float = 0.0
    """An output's value where the domain has no elements."""


class Pass(NamedTuple):
    """One sweep over the tiles.

    `run` gets a dense tile of each operand in `reads` and `writes`, and what earlier passes
    concluded. It fills each output, or replaces it in the dict. In a pass that gathers, it returns
    a partial state. Those of one block of units are merged, and `conclude` turns the result into
    what later passes need and the finished per-unit outputs.
    """

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    run: Callable[[Kernels, Arrays, tuple[State, ...]], State]
    merge: Callable[[State, State], State] | None = None
    conclude: Callable[[State], tuple[State, Arrays]] | None = None


class Work(NamedTuple):
    domain: Shape
    """The shape that is tiled: that of x, with the channels split into groups where needed."""
    reduced: tuple[int, ...]
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand]
    fused: Pass
    """For tiles that span the reduced axes."""
    split: tuple[Pass, ...] = ()
    """For tiles that do not."""
    compiled: bool = True
    """False for work that only array code does."""
