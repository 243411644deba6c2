"""A few rows held in memory, on which guesses at a fault are tried."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorop_cli.check.float8 import is_float8
from tensorop_cli.check.judging import Rule, judge
from tensorop_cli.check.model import Expected, Model, measured
from tensorop_cli.check.rows import Arrays, Rows, index_of, numbers, positions
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import channel_shares, channel_values, over_rows
from tensorop_cli.core.dtypes import HALVES, DType
from tensorop_cli.core.layout import Box, Layout, Shape, box_shape, operand_box
from tensorop_cli.core.text import format_index
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Tile
from tensorop_cli.tensors.tensor import HostArray, Tensor

FIT = 1.5
"""A guess fits if no element is further from it than this many bounds."""


_Found = TypeVar("_Found")


class Stored(NamedTuple):
    """An input as it lies in its storage, and the layout of all that the storage holds."""

    tensor: Tensor
    whole: Layout


class Origin(NamedTuple):
    """The names, shapes and storage that the user gave, for a cause to refer to."""

    x_shape: Shape
    ref: str
    is_main_output: bool
    channel_axis: int | None
    stored: Mapping[str, Stored] = {}
    spans_batch: bool = False
    """Whether a row runs along the first axis."""

    @property
    def row_noun(self) -> str:
        if self.channel_axis is None:
            return "row"
        return "channel" if self.spans_batch else "group"


class Sample:
    """`got`, and what is expected of it, are (rows, width), or (rows, 1), or a list of channels."""

    def __init__(
        self,
        subject: Subject,
        origin: Origin,
        got: Tensor,
        rule: Rule,
        cuts: Iterable[Box],
        runtime: Runtime,
        known: Mapping[Box, Any] = {},
    ) -> None:
        """Each cut holds some rows, or the same part of each. Their measures are of all of them."""
        rows, self.subject, self.rule, self.model = subject.rows, subject, rule, subject.model
        self.origin = origin
        self.ignored: HostArray | None = None
        """Elements that no guess has to fit."""
        self.bias_weights: HostArray | None = None
        """Of a biased output. Its errors, summed with these weights, give the bias."""
        self._found: dict[object, Any] = {}
        cuts = list(cuts)
        parts, measures = [], []
        for cut in cuts:
            part, block, sizes = subject.load(cut), rows.block_of(cut), box_shape(cut)
            if cut == block:
                measures.append(self.measure(part))
            else:
                measures.append(known.get(block) or _measure_rows(subject, block, runtime))
            part["position"] = rows.flatten(positions(cut, rows.domain), sizes)
            if self.model.reach != "channel":
                dumped = numbers(got.tile(operand_box(got.layout.shape, cut)))
                part["got"] = rows.flatten(dumped, sizes).astype(float, copy=False)
            parts.append(part)
        counts = [len(part["position"]) for part in parts]
        self.arrays: Arrays = {name: _joined([p[name] for p in parts], counts) for name in parts[0]}
        self.measures = _joined_measures(measures, counts)
        self.positions = self.arrays.pop("position")
        self.has_whole_rows = self.x.shape[1] == rows.width
        if self.model.reach == "channel":
            spans = zip(cuts[0], cuts[-1], strict=True)
            self._box = tuple((first, last + size - first) for (first, _), (last, size) in spans)
            self.got = (
                numbers(got.tile(operand_box(subject.placed, self._box))).reshape(-1, 1) * 1.0
            )
        else:
            self.got = self.arrays.pop("got")
        self.right = self.expect(got=self.got)

    @property
    def x(self) -> HostArray:
        return self.arrays["x"]

    @property
    def stored_data(self) -> dict[str, Stored]:
        """The inputs that have the shape of x."""
        return {n: each for n, each in self.origin.stored.items() if n in self.model.data}

    def places_in(self, name: str) -> HostArray:
        """For each element, the place in C order of its value in an operand."""
        index = np.unravel_index(self.positions, self.subject.rows.domain)
        shape = self.subject.operands[name].layout.shape
        return np.asarray(np.ravel_multi_index(index, shape, mode="clip"))

    @property
    def row_numbers(self) -> HostArray:
        rows = self.subject.rows
        index = np.unravel_index(self.positions[:, 0], rows.domain)
        return np.asarray(np.ravel_multi_index(index, rows.one_a_row, mode="clip"))

    def changed(self, **changes: Any) -> "Sample":
        """A copy with other attributes, such as `arrays`, `measures`, `got` or `ignored`."""
        other = copy.copy(self)
        for cached in ("bad", "is_sound", "_to_explain"):
            vars(other).pop(cached, None)
        vars(other).update(changes, _found={})
        if "right" not in changes and changes.keys() & {"arrays", "measures"}:
            other.right = other.expect(got=other.got)
        return other

    def reading(self, arrays: Arrays, measured_on: Arrays | None = None) -> "Sample":
        """As it would be with other inputs, or with its rows measured on others again."""
        measures = self.measure(measured_on or arrays) if self.has_whole_rows else self.measures
        return self.changed(arrays=arrays, measures=measures)

    def few_rows(self) -> "Sample":
        """The worst row and one more that is wrong, on which many guesses are screened quickly."""
        if self.model.reach == "channel":
            return self
        wrong = np.flatnonzero(self.bad.any(axis=1))
        count = max(2, 256 // self.x.shape[1])
        rows = np.unique([self.worst_row(), *wrong[:: max(1, len(wrong) // count)][:count]])
        return self.changed(
            arrays={name: each[rows] for name, each in self.arrays.items()},
            measures=_joined_measures([self.measures], [len(self.x)], rows),
            got=self.got[rows],
            positions=self.positions[rows],
            ignored=None if self.ignored is None else self.ignored[rows],
            bias_weights=None if self.bias_weights is None else self.bias_weights[rows],
        )

    def measure(self, arrays: Arrays, model: Model | None = None) -> Any:
        """Takes these arrays for whole rows."""
        return measured((model or self.model).measure(arrays["x"].shape[1], arrays), arrays)

    def once(self, find: Callable[..., _Found], *more: object) -> _Found:
        """`find(self, *more)`, computed once and remembered."""
        if find not in self._found:
            self._found[find] = find(self, *more)
        found: _Found = self._found[find]
        return found

    def row_name(self, row: int) -> str:
        """As in `row [0,3]`."""
        rows, noun = self.subject.rows, self.origin.row_noun
        index = index_of(int(self.positions[row, 0]), rows.domain)
        outer = [at for axis, at in enumerate(index) if axis not in rows.reduced]
        return f"{noun} {format_index(outer)}" if outer else f"the {noun}"

    def worst_row(self) -> int:
        return int(np.where(self.bad, self.excess(self.right), 0).max(axis=1).argmax())

    def expect(
        self,
        model: Model | None = None,
        arrays: Arrays | None = None,
        measures: Any = None,
        got: HostArray | None = None,
    ) -> Expected:
        """What the output would be with any of these changed, and the bound that `got` earns."""
        subject = self.subject._replace(model=model or self.model)
        got = None if self.model.reach == "channel" else got
        arrays, measures = arrays or self.arrays, measures or self.measures
        expected = subject.model.expect_of(arrays, measures, got, subject.dtype)
        if self.model.reach == "channel":
            shares = channel_shares(subject, box_shape(self._box), expected)
            expected = channel_values(subject, shares.reshape(3, -1, 1))
        value, bound = (np.broadcast_to(each, self.got.shape) for each in expected[:2])
        return Expected(value, bound)

    def expect_as(self, **settings: Any) -> Expected:
        """What the output would be if the model had these settings. The rows must be whole."""
        model = replace(self.model, **settings)
        return self.expect(model, measures=self.measure(self.arrays, model))

    def by_channel(self, values: HostArray) -> HostArray:
        """Values laid out as the rows are, with a line for each channel in their place."""
        sizes, values = box_shape(self._box), np.broadcast_to(values, self.positions.shape)
        return self.channel_lines.flatten(self.subject.rows.unflatten(values, sizes), sizes)

    @property
    def channel_lines(self) -> Rows:
        summed = tuple(axis for axis, size in enumerate(self.subject.placed) if size == 1)
        return Rows(box_shape(self._box), summed)

    def channel_terms(self) -> HostArray:
        """For each channel, the terms that it sums."""
        return self.by_channel(self.model.expect(self.arrays, self.measures).value)

    def excess(self, expected: Expected) -> HostArray:
        """How many of its bounds each value of `got` is from a guess."""
        excess = judge(self.got, expected.value, expected.bound, self.subject.dtype, Rule()).excess
        return excess if self.ignored is None else np.where(self.ignored, 0.0, excess)

    @cached_property
    def bad(self) -> HostArray:
        """In a biased output, every element."""
        bad = self.fails(self.got) | (self.bias_weights is not None)
        return bad if self.ignored is None else bad & ~self.ignored

    @cached_property
    def is_sound(self) -> bool:
        """Within the model's own bound, whatever the tolerance that was asked for."""
        return self.bias_weights is None and bool(self.excess(self.right).max() <= 1)

    def fails(self, values: HostArray) -> HostArray:
        return judge(values, *self.right[:2], self.subject.dtype, self.rule).excess > 1

    def misfit(self, expected: Expected, fitted: int = 0) -> float | None:
        """The root mean square excess. None unless the guess fits and explains the mismatches.

        `fitted` counts the numbers that the guess took from the dump.
        """
        excess = self.excess(expected)
        if excess.max() > FIT or not self._unexplained(expected) < self._to_explain / 4:
            return None
        return misfit_of(float(np.square(excess).sum()), excess.size - fitted, self.subject.dtype)

    @cached_property
    def _to_explain(self) -> float:
        return self._unexplained(self.right)

    def _unexplained(self, expected: Expected) -> float:
        """By the true bounds, since a guess may come with wider ones."""
        if self.bias_weights is not None:
            return float(np.nansum(self.bias_weights * (self.got - expected.value)) ** 2)
        excess = self.excess(expected._replace(bound=self.right.bound))[self.bad]
        if is_float8(self.subject.dtype):
            # The last rounding takes up nearly all of the bound, under any guess.
            excess = np.maximum(excess - 1, 0)
        return float(np.square(np.minimum(excess, 1e100)).sum())


def misfit_of(squares: float, count: int, dtype: DType | None) -> float:
    """A root mean square excess, with a floor: to fit better than rounding allows means nothing.

    In half precision the last rounding outweighs the rest, and is the same for every guess.
    The floor is higher for a few values, which a guess may fit by luck.
    """
    return math.sqrt((squares + 0.25) / max(1, count) + (0.08 if dtype in HALVES else 0.25) ** 2)


def _measure_rows(subject: Subject, block: Box, runtime: Runtime) -> Any:
    """For whole rows that are too long to hold."""
    rows = Rows(box_shape(block), subject.rows.reduced)

    def measures_of(tile: Tile[None], arrays: Arrays, measures: Any) -> tuple[Any, ...]:
        return ((rows.numbers_in(tile.box), measures),) if rows.starts_in(tile.box) else ()

    found: list[tuple[HostArray, Any]] = []
    part = subject._replace(rows=rows, operands=subject.tiles(block))
    over_rows(part, runtime, measures_of, found.extend)
    row_numbers, measures = zip(*found, strict=True)
    order = np.argsort(np.concatenate(row_numbers))
    return _joined_measures(measures, [len(each) for each in row_numbers], order)


def _joined_measures(measures: Sequence[Any], counts: list[int], order: Any = ...) -> Any:
    if measures[0] is None:
        return None
    return measures[0]._make(
        field[0] if isinstance(field[0], int) else _joined(field, counts)[order]
        for field in zip(*measures, strict=True)
    )


def _joined(arrays: Iterable[HostArray], counts: list[int]) -> HostArray:
    parts = [
        each if len(each) == count else np.broadcast_to(each, (count, each.shape[1]))
        for each, count in zip(arrays, counts, strict=True)
    ]
    return np.concatenate(parts) if parts[1:] else parts[0]
