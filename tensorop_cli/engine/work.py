"""What the engine runs: operands, and passes over their tiles."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Box, Shape, operand_box

Arrays = dict[str, Array]
State = Any
"""Arrays with a value for each row, in tuples. One with an `exponent` needs the array kernel."""
_Kernel = TypeVar("_Kernel")


class Operand(NamedTuple):
    """An input or output as passes see it. The engine reshapes and converts the tensor to it."""

    shape: Shape
    """Of the domain's rank, with 1 on each axis that the operand does not vary along."""
    dtype: DType
    any_strides: bool = False
    """Its tiles need not be dense, so that one in memory is never copied."""
    summed: bool = False
    """An output to which every tile adds a share."""
    wide: bool = False
    """Those shares are of float64 data, so may be `Scaled`."""
    when_empty: float = 0.0
    """An output's value where the domain has no elements."""
    follows: tuple[tuple[int, int] | None, ...] | None = None
    """For one of any rank. Each of its axes is whole in every tile, or has an axis of the domain
    and the length of the blocks there that share one of its indices."""

    def box(self, tile: Box) -> Box:
        """The part of it that a tile touches."""
        if self.follows is None:
            return operand_box(self.shape, tile)
        return tuple(
            (tile[each[0]][0] // each[1], -(-tile[each[0]][1] // each[1])) if each else (0, size)
            for size, each in zip(self.shape, self.follows, strict=True)
        )

    def spans(self, domain: Shape) -> Shape:
        """Along each axis of the domain, how many indices share one of its values."""
        if self.follows is None:
            return tuple(n if own == 1 else 1 for own, n in zip(self.shape, domain, strict=True))
        blocks = dict(filter(None, self.follows))
        return tuple(blocks.get(axis, size) for axis, size in enumerate(domain))

    def is_shared(self, domain: Shape, tile: Shape) -> bool:
        """Whether several tiles touch one value."""
        return any(extent < span for extent, span in zip(tile, self.spans(domain), strict=True))


class Tile(NamedTuple, Generic[_Kernel]):
    box: Box
    arrays: Arrays
    """The box's part of each operand that the pass reads or writes. The next tile reuses them."""
    known: tuple[State, ...]
    """What each earlier pass concluded of these rows."""
    kernel: _Kernel


def _as_merged(state: State) -> tuple[State, Arrays]:
    return state, {}


class Pass(NamedTuple):
    """`run` is called on every tile, on any worker. It fills each output, or replaces its array.
    An output that has the name of an input starts as that input, and must be replaced.

    What it returns goes to `collect`, one tile at a time and in order. Or else the results of the
    tiles that share rows are merged, and `conclude` turns that into what later passes know and
    into the outputs that have a value for each row.
    """

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    run: Callable[[Tile[Any]], State]
    merge: Callable[[State, State], State] | None = None
    conclude: Callable[[State], tuple[State, Arrays]] = _as_merged
    left_to_right: bool = False
    """Merge in that order, and not as a tree."""
    collect: Callable[[State], None] | None = None


class Work(NamedTuple):
    domain: Shape
    """The shape that is tiled. The first input has it, unless there is a `cut`."""
    reduced: tuple[int, ...]
    """The axes that a row runs along, if there are rows."""
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand]
    fused: Pass
    """For tiles of whole rows."""
    split: tuple[Pass, ...] = ()
    """For other tiles."""
    kernels: str | None = None
    """A package with the module `array`, and perhaps `cpu` and `cuda`. Each has a class `KERNEL`,
    made from a device and the work's dtype. The array kernel is given every operand in float64."""
    compiled: bool = True
    """False for work that only array code does."""
    tile_elements: int | None = None
    """The best size of a tile, where the backend cannot tell."""
    cut: Callable[[int], tuple[Shape, int]] | None = None
    """For work that knows its costs: from the budget, its tile and the bytes that one takes."""
    code: Any = None
    """Array code that stands for `kernels`. It may call BLAS, which then gets one thread."""

    @property
    def dtype(self) -> DType:
        return next(iter(self.inputs.values())).dtype


def copy_work(shape: Shape, dtype: DType) -> Work:
    """Writes values densely, and rounds them on the way if the dtype changes."""
    operand = Operand(shape or (1,), dtype)
    inputs = {"x": operand._replace(any_strides=True)}
    return Work(operand.shape, (), inputs, {"y": operand}, Pass(("x",), ("y",), _copy))


def _copy(tile: Tile[None]) -> None:
    tile.arrays["y"] = tile.arrays["x"]
