"""A formula as work for the engine."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from tensorop_cli.core.arrays import Array, namespace
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box
from tensorop_cli.engine.work import Operand, Pass, Tile, Work
from tensorop_cli.ops.formulas.cutting import Cutter
from tensorop_cli.ops.formulas.declaration import Applied, Placed
from tensorop_cli.ops.formulas.evaluation import Library, evaluate


def work_of(applied: Applied) -> Work:
    when_empty = applied.formula.when_empty(applied.described())
    outputs = {
        name: operand_of(applied, each)._replace(summed=True, when_empty=when_empty)
        for name, each in applied.outputs.items()
    }
    inputs = {name: input_of(applied, each) for name, each in applied.inputs.items()}
    step = Pass(tuple(inputs), tuple(outputs), partial(_run, applied))
    cut = Cutter(applied).cut
    return Work(applied.domain, (), inputs, outputs, step, cut=cut, code=_Code(applied))


def operand_of(applied: Applied, placed: Placed) -> Operand:
    """In float64. The engine has a scalar as one element."""
    follows = tuple(
        (applied.independent.index(axis), applied.sizes[axis] // size)
        if axis in applied.independent and size
        else None
        for axis, size in zip(placed.axes, placed.shape, strict=True)
    )
    return Operand(placed.shape or (1,), FLOAT64, follows=follows or (None,))


def input_of(applied: Applied, placed: Placed) -> Operand:
    operand = operand_of(applied, placed)
    return operand if placed.dtype.is_float else operand._replace(dtype=placed.dtype)


def indices_along(applied: Applied, axis: str, box: Box) -> tuple[int, int]:
    """Where a piece starts and stops."""
    if axis not in applied.independent:
        return 0, applied.sizes.get(axis, 1)
    start, size = box[applied.independent.index(axis)]
    return start, start + size


def piece_of(applied: Applied, box: Box, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """What `evaluate` takes, from a tile's arrays."""
    xp, positions = namespace(arrays["x"]), applied.formula.positions
    return {
        name: arrays[name] if each.shape else arrays[name].reshape(())
        for name, each in applied.inputs.items()
    } | {name: xp.arange(*indices_along(applied, axis, box)) for name, axis in positions.items()}


class _Code(NamedTuple):
    applied: Applied

    def outputs(self, names: tuple[str, ...], arrays: tuple[Array, ...]) -> dict[str, Array]:
        xp = namespace(arrays[0])
        found = evaluate(self.applied, Library(xp), dict(zip(names, arrays, strict=True)))
        return {name: xp.ascontiguousarray(each) for name, each in found.items()}


def _run(applied: Applied, tile: Tile[Any]) -> None:
    piece = piece_of(applied, tile.box, tile.arrays)
    tile.arrays.update(tile.kernel.outputs(tuple(piece), tuple(piece.values())))
