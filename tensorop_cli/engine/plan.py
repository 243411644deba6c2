"""A piece of work's tile, passes and workers, from its tensors and the machine's limits."""

from collections.abc import Iterator, Mapping
from math import lcm, prod
from typing import NamedTuple

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Box, Layout, Shape
from tensorop_cli.engine.tiling import Cost, Problem, c_order, choose_tile
from tensorop_cli.engine.work import Pass, Work
from tensorop_cli.tensors.tensor import Tensor

# A tile takes at most this share of the budget, and so does scratch memory.
BUDGET_SHARES = 4
# The length at which a run of bytes no longer costs much more than its bytes.
_FILE_RUN_BYTES = 32 << 10
_MEMORY_RUN_BYTES = 4 << 10
# Array code holds up to ten float64 values for each element of a tile.
_ARRAY_CODE_BYTES = 80
# Statistics and weights have partial results, and sums waiting their turn, beside them.
_SMALL_OPERAND_COPIES = 4


class Limits(NamedTuple):
    memory: int
    threads: int
    tile_elements: int
    in_memory: bool
    array_code: bool


class Plan(NamedTuple):
    domain: Shape
    tile: Shape
    passes: tuple[Pass, ...]
    workers: int
    memory: int
    """An upper bound on the buffers of all workers together."""

    @property
    def tiles(self) -> int:
        return tile_count(self.domain, self.tile)


def make_plan(
    work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, DType], limits: Limits
) -> Plan | None:
    """None if the inputs' chunks, taken whole, do not fit the budget.

    A plain copy is planned all the same, since reading any of a chunk decodes all of it.
    """
    if work.cut:
        tile, each = work.cut(limits.memory)
        # Such tiles take no notice of chunks, and would decode each many times.
        if tile != work.domain and any(
            tensor.storage.compressed and tensor.storage.grain(tensor.layout)
            for tensor in inputs.values()
        ):
            return None
    else:
        problem = _problem(work, inputs, outputs, limits)
        if (chosen := choose_tile(problem)) is None:
            return None
        tile, each = chosen, problem.footprint(chosen)
    fused = all(tile[axis] == work.domain[axis] for axis in work.reduced)
    affordable = (limits.memory - limits.memory // BUDGET_SHARES) // max(each, 1)
    workers = max(1, min(limits.threads, affordable, tile_count(work.domain, tile)))
    return Plan(work.domain, tile, (work.fused,) if fused else work.split, workers, workers * each)


def reads_like_dense(tensor: Tensor) -> bool:
    """Whether the tensor gets the plan that its values would get from a plain file."""
    unchunked = tensor.storage.grain(tensor.layout) is None
    return unchunked and _axis_order(tensor.layout) == c_order(tensor.layout.shape)


def tile_count(shape: Shape, tile: Shape) -> int:
    return prod(-(-size // extent) for size, extent in zip(shape, tile, strict=True))


def leading_tile(shape: Shape, elements: int) -> Shape:
    """The longest run in C order that is a box and has at most this many elements, or one."""
    tile: list[int] = []
    for size in reversed(shape):
        tile.insert(0, max(1, min(size, elements // prod(tile))))
    return tuple(tile)


def boxes(within: Box, tile: Shape) -> Iterator[Box]:
    """The box cut into tiles, in C order."""
    if not within:
        yield ()
        return
    (start, size), extent = within[-1], tile[-1]
    for outer in boxes(within[:-1], tile[:-1]):
        for first in range(start, start + size, extent):
            yield (*outer, (first, min(extent, start + size - first)))


def _problem(
    work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, DType], limits: Limits
) -> Problem:
    domain = work.domain
    grain, orders = (1,) * len(domain), {c_order(domain)}
    for storage, layout in inputs.values():
        if layout.shape != domain:
            continue
        if chunk := storage.grain(layout):
            grain = tuple(map(min, domain, map(lcm, grain, chunk)))
        else:
            orders.add(_axis_order(layout))
    run_bytes = _MEMORY_RUN_BYTES if limits.in_memory else _FILE_RUN_BYTES
    costs = tuple(_costs(work, inputs, outputs, limits))
    needs_dense = not (limits.array_code or next(iter(work.inputs.values())).any_strides)
    return Problem(
        domain,
        work.reduced,
        costs,
        budget=limits.memory // BUDGET_SHARES,
        best_elements=limits.tile_elements,
        grain=grain,
        orders=tuple(sorted(orders)),
        wanted_run=run_bytes // next(iter(inputs.values())).layout.dtype.itemsize,
        split_reads_again=len(work.split) > 1 and not limits.in_memory,
        spares_copies=needs_dense and costs[0].unless_contiguous,
    )


def _costs(
    work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, DType], limits: Limits
) -> Iterator[Cost]:
    for name, operand in {**work.inputs, **work.outputs}.items():
        stored = inputs[name].layout.dtype if name in inputs else outputs[name]
        # A strided read gathers in storage order first; a change of dtype has its own buffer.
        copies = (name in inputs) + (stored != operand.dtype)
        size = operand.dtype.itemsize + copies * stored.itemsize
        if operand.shape != work.domain:
            yield Cost(operand.shape, size * _SMALL_OPERAND_COPIES)
            continue
        dense = name not in inputs or inputs[name].layout.contiguous
        yield Cost(operand.shape, size, limits.in_memory and dense and stored == operand.dtype)
    # Float64 values may be extreme, which only array code takes.
    if limits.array_code or (work.kernels and work.dtype == FLOAT64):
        yield Cost(work.domain, _ARRAY_CODE_BYTES)


def _axis_order(layout: Layout) -> Shape:
    """The axes from fastest to slowest. A broadcast axis has no place, so keeps that of C order."""
    in_c_order = c_order(layout.shape)
    moving = [axis for axis in in_c_order if layout.strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: abs(layout.strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in in_c_order)
