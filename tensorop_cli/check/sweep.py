"""A subject's right values, a tile at a time, as passes on the engine."""

import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorop_cli.check.lazy import Recorder, computed
from tensorop_cli.check.model import Expected, Gather, Measuring, measured
from tensorop_cli.check.rows import Arrays, Rows
from tensorop_cli.check.subject import Subject
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box, Shape, box_shape, operand_box
from tensorop_cli.engine.run_work import Destination, in_shape, run_work
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Operand, Pass, Tile, Work
from tensorop_cli.native.cpu.library import BUILDS
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.tensors.tensor import HostArray, Tensor

# Small enough that a tile's many float64 copies stay in cache.
_TILE_ELEMENTS = 1 << 15
# Lazy arrays make few copies, and recording their steps takes as long for any size of tile.
LAZY_TILE_ELEMENTS = 1 << 19
# Each row has some thirty measures, which outweigh a short one's values.
_MOST_LAZY_ROWS = 1 << 17
_MOST_EAGER_ELEMENTS = 1 << 16
_LARGE_BLOCK_BYTES = 16 << 20
_SHARES = ("total", "squared errors", "shared errors")
_Found = TypeVar("_Found")


class Piece:
    """A box of the output, in its shape in the domain."""

    def __init__(
        self, box: Box, rows: Rows, got: HostArray, expected: Expected, measures: Any
    ) -> None:
        self.box, self._rows = box, rows
        self.as_rows = got, expected.value, expected.bound
        """`got`, `want` and `bound`, which may be lazy and need not be broadcast."""
        self.measures = measures
        """Of the rows that it lies in, if it lies in rows."""

    @property
    def got(self) -> HostArray:
        """This and the next two have the box's sizes."""
        return self._laid_out(*computed(self.as_rows[0]))

    @property
    def want(self) -> HostArray:
        return self._laid_out(computed(*self.as_rows[1:])[0])

    @property
    def bound(self) -> HostArray:
        return self._laid_out(*computed(self.as_rows[2]))

    def _laid_out(self, values: HostArray) -> HostArray:
        shape = self.as_rows[0].shape
        whole = values if np.shape(values) == shape else np.broadcast_to(values, shape)
        return self._rows.unflatten(whole, box_shape(self.box))


def sweep(
    subject: Subject,
    got: Tensor | None,
    runtime: Runtime,
    examine: Callable[[Piece], _Found],
    collect: Callable[[_Found], None] = lambda _: None,
) -> None:
    """Calls `examine` with each piece, on any thread, and `collect` with its results in order.

    `got` has as many values as the output. Without it, each piece has the right values instead.
    """
    rows, model = subject.rows, subject.model
    beside = {} if got is None else {"got": in_shape(got, subject.placed, runtime)}

    def of_rows(tile: Tile[None], arrays: Arrays, measures: Any) -> list[_Found]:
        if model.reach == "row" and not rows.starts_in(tile.box):
            return []
        box = operand_box(subject.placed, tile.box)
        expected = model.expect_of(arrays, measures, arrays.get("got"), subject.dtype)
        return [examine(Piece(box, rows, arrays.get("got", expected.value), expected, measures))]

    def examined(tile: Tile[None], expected: Expected) -> list[_Found]:
        sizes = box_shape(tile.box)
        whole = Rows(sizes, tuple(range(len(sizes))))
        got = _numbers(tile.arrays.get("got", expected.value))
        got, want, bound = (each.reshape(1, -1) for each in (got, *expected[:2]))
        return [examine(Piece(tile.box, whole, got, Expected(want, bound), None))]

    def of_channels(tile: Tile[None]) -> list[_Found]:
        return examined(tile, channel_values(subject, [tile.arrays[name] for name in _SHARES]))

    def of_no_elements(tile: Tile[None]) -> list[_Found]:
        zeros = np.zeros(box_shape(tile.box))
        return examined(tile, Expected(zeros + model.when_empty, zeros))

    def collect_each(found: list[_Found]) -> None:
        for each in found:
            collect(each)

    if 0 in rows.domain:
        shaped = beside or {"shape": runtime.scratch(FLOAT64, subject.placed)}
        over_tiles(shaped, runtime, of_no_elements, collect_each)
    elif model.reach == "channel":
        over_tiles(_channel_sums(subject, runtime) | beside, runtime, of_channels, collect_each)
    else:
        over_rows(subject, runtime, of_rows, collect_each, beside)


def over_tiles(
    tensors: Mapping[str, Tensor],
    runtime: Runtime,
    run: Callable[[Tile[None]], _Found],
    collect: Callable[[_Found], None],
) -> None:
    """One pass over tensors of one shape. Floats come as float64."""
    step = Pass(tuple(tensors), (), run, collect=collect)
    _run(tensors, (), {}, runtime, step)


def over_rows(
    subject: Subject,
    runtime: Runtime,
    run: Callable[[Tile[None], Arrays, Any], _Found],
    collect: Callable[[_Found], None] | None,
    beside: Mapping[str, Tensor] = {},
    sums: Mapping[str, Tensor] = {},
) -> None:
    """Calls `run` with each tile, its operands as rows, and the measures of those whole rows."""
    measuring = partial(subject.model.measure, subject.rows.width, subject.operands)
    tensors, operands = {**subject.operands, **beside}, tuple(subject.operands)
    build = compiled_build(tensors.values(), runtime)

    def rows_of(tile: Tile[None]) -> Arrays:
        recorder, arrays = build and Recorder(build), {}
        for name, values in tile.arrays.items():
            if name in tensors:
                sizes = box_shape(tile.box) if name in operands else values.shape
                flat = _numbers(subject.rows.flatten(values, sizes))
                dtype = tensors[name].layout.dtype
                arrays[name] = recorder.array(flat, dtype) if recorder else flat
        others = {name: arrays.pop(name) for name in beside if name in arrays}
        return subject.effective(arrays) | others

    def fused(tile: Tile[None]) -> _Found:
        arrays = rows_of(tile)
        measures = measured(measuring(), arrays)
        # Of short rows they are lazy too, and share most of their steps.
        computed(*measures or ())
        return run(tile, arrays, measures)

    def gathering(tile: Tile[None]) -> tuple[Any, ...]:
        return _resumed(measuring(), tile.known).take(rows_of(tile))  # type: ignore[no-any-return]

    def last(tile: Tile[None]) -> _Found:
        return run(tile, rows_of(tile), _resumed(measuring(), tile.known))

    whole_rows = Pass(tuple(tensors), tuple(sums), fused, collect=collect)
    any_values = dict.fromkeys(operands, np.ones((1, 1)))
    gathers = [
        Pass(operands, (), gathering, partial(_merged, each), left_to_right=True)
        for each in _gathers(measuring(), subject.model.effective(any_values))
    ]
    parts_of_rows = (*gathers, whole_rows._replace(run=last))
    _run(tensors, subject.rows.reduced, sums, runtime, whole_rows, parts_of_rows, lazy=bool(build))


def compiled_build(tensors: Collection[Tensor], runtime: Runtime) -> str | None:
    """The build that lazy arrays of these tensors run on, if they can and it is worth it."""
    takes_them = all(each.layout.dtype in TYPE_CODES for each in tensors)
    is_large = max(each.layout.size for each in tensors) > _MOST_EAGER_ELEMENTS
    kernel = runtime.backend.kernel
    return kernel if takes_them and is_large and kernel in BUILDS else None


def reuse_freed_pages(runtime: Runtime) -> None:
    """Once it has freed a block this large, glibc stops taking fresh pages for a tile's arrays."""
    np.empty(min(_LARGE_BLOCK_BYTES, runtime.settings.memory // 8), np.uint8)


def channel_shares(subject: Subject, sizes: Shape, terms: Expected) -> HostArray:
    """What a tile adds to each channel's value, squared independent error and shared error."""
    rows = subject.rows
    summed = tuple(axis for axis, size in enumerate(subject.placed) if size == 1)
    inside = tuple(axis for axis in summed if axis in rows.reduced)

    def folded(values: HostArray, axes: Shape) -> HostArray:
        return rows.unflatten(values, sizes).sum(axes, keepdims=True)  # type: ignore[no-any-return]

    value, squares, *alike = computed(terms.value, terms.bound**2, *terms.shared)
    total = folded(value, summed)
    shared = sum(np.abs(folded(each, inside)).sum(summed, keepdims=True) for each in alike)
    return np.stack([total, folded(squares, summed), shared + np.zeros_like(total)])


def channel_values(subject: Subject, shares: Any) -> Expected:
    return subject.model.summed(shares[0], np.sqrt(shares[1]) + shares[2])


def _channel_sums(subject: Subject, runtime: Runtime) -> dict[str, Tensor]:
    def add(tile: Tile[None], arrays: Arrays, measures: Any) -> None:
        terms = subject.model.expect(arrays, measures)
        shares = channel_shares(subject, box_shape(tile.box), terms)
        tile.arrays.update(zip(_SHARES, shares, strict=True))

    sums = {name: runtime.scratch(FLOAT64, subject.placed) for name in _SHARES}
    over_rows(subject, runtime, add, None, sums=sums)
    return sums


def _run(
    tensors: Mapping[str, Tensor],
    reduced: Shape,
    sums: Mapping[str, Tensor],
    runtime: Runtime,
    fused: Pass,
    split: tuple[Pass, ...] = (),
    lazy: bool = False,
) -> None:
    inputs = {
        name: Operand(layout.shape, FLOAT64 if layout.dtype.is_float and not lazy else layout.dtype)
        for name, (_, layout) in tensors.items()
    }
    outputs = {
        name: Operand(each.layout.shape, FLOAT64, summed=True) for name, each in sums.items()
    }
    domain = next(iter(inputs.values())).shape
    elements = _TILE_ELEMENTS
    if lazy:
        elements = min(LAZY_TILE_ELEMENTS, _MOST_LAZY_ROWS * Rows(domain, reduced).width)
    work = Work(domain, reduced, inputs, outputs, fused, split, None, False, elements)
    reuse_freed_pages(runtime)
    # A diagnosis makes many sweeps, and each gives its scratch space back.
    with Runtime(runtime.settings, progress=runtime.progress) as own:
        run_work(work, tensors, {name: Destination.of(each) for name, each in sums.items()}, own)


def _numbers(values: HostArray) -> HostArray:
    return values.astype(np.complex128) if values.dtype.kind == "c" else values


def _gathers(measuring: Measuring[Any], arrays: Arrays) -> list[Gather]:
    """The passes that a model asks for. They do not depend on the values, so any will do."""
    gathers: list[Gather] = []
    with suppress(StopIteration), np.errstate(all="ignore"):
        gathers.append(next(measuring))
        while True:
            gathers.append(measuring.send(gathers[-1].take(arrays)))
    return gathers


def _resumed(measuring: Measuring[Any], found: tuple[Any, ...]) -> Any:
    """The pass that follows those which found this or, after the last, the measures."""
    try:
        gather = next(measuring)
        for each in found:
            gather = measuring.send(each)
    except StopIteration as finished:
        return finished.value
    return gather


def _merged(gather: Gather, left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    merges = gather.merges or [operator.add] * len(left)
    return tuple(merge(a, b) for merge, a, b in zip(merges, left, right, strict=True))
