"""One output to be judged, and the sweep that gives its right values a tile at a time."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.analysis.model import Expected, Given, Model, Parts, held
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import rounded
from tensorop_cli.analysis.rows import Arrays, Rows, in_shape, plan_tile, sizes_of, whole, within
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Box, Layout, Shape
from tensorop_cli.engine.job import InferredStep
from tensorop_cli.engine.plan import boxes
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.store.tensor import HostArray, Tensor


class Subject(NamedTuple):
    rows: Rows
    operands: Mapping[str, Tensor]
    """Each of the domain's rank. The first has its shape."""
    model: Model
    shape: Shape
    """Of the output, as the op gives it."""
    dtype: DType | None
    """The precision that the output is held to. None for integers."""
    inputs_as: DType | None = None
    """What the kernel rounded x and dy to before it began."""

    @property
    def placed(self) -> Shape:
        """The output's shape in the domain."""
        if self.model.reach == "channel":
            return self.operands["weight"].layout.shape
        return self.rows.one_a_row if self.model.reach == "row" else self.rows.domain

    @property
    def is_exact(self) -> bool:
        """Values are only moved, so must come out as they went in."""
        return self.model == Given() and "slack" not in self.operands

    def load(self, box: Box) -> Arrays:
        arrays = self.rows.load(self.operands, box)
        if isinstance(self.model, Given):
            return arrays
        arrays = {name: values.astype(np.float64, copy=False) for name, values in arrays.items()}
        for name in ("x", "dy"):
            if self.inputs_as and name in arrays:
                arrays[name] = rounded(arrays[name], self.inputs_as)
        return arrays

    def parts(self, block: Box, tile: Shape) -> Parts:
        """Rows that fit one tile are read once."""
        if all(size <= extent for (_, size), extent in zip(block, tile, strict=True)):
            return held(self.load(block))
        return lambda: map(self.load, boxes(block, tile))


class Piece(NamedTuple):
    """A box of the output, in its shape in the domain. The arrays have the box's sizes."""

    box: Box
    want: HostArray
    bound: HostArray
    block: Box
    """The whole rows that it lies in."""
    measures: Any


def given_subject(
    want: Tensor, slack: Tensor | None, dtype: DType | None, runtime: Runtime
) -> Subject:
    rows = Rows.lines(want.layout.shape)
    tensors = {"want": want} | ({"slack": slack} if slack else {})
    operands = {name: in_shape(each, rows.domain, runtime) for name, each in tensors.items()}
    return Subject(rows, operands, Given(), want.layout.shape, dtype)


def op_subject(
    step: InferredStep, x: Tensor, slack: Tensor | None, output: str, dtype: DType, runtime: Runtime
) -> Subject:
    """`slack` bounds how far the kernel's x may be from this one, as after a step of a chain."""
    inference, like = step.inference, step.step.like
    assert inference.work is not None
    work, params = inference.work(), dict[str, Any](inference.params)
    tensors = {"x": x} | {name: side.tensor for name, side in step.sides.items() if side.tensor}
    operands = {name: in_shape(t, work.inputs[name].shape, runtime) for name, t in tensors.items()}
    if slack:
        operands["slack"] = in_shape(slack, work.domain, runtime)
    model: Model
    if "p" in params:
        along_rows = step.step._replace(params={**step.step.params, "dim": (1,)})
        flat = along_rows.infer({"x": Layout.dense(FLOAT64, (1, 1))}, {})
        assert flat.work is not None
        counts = like.count_threshold is not None and -np.inf < params["p"] < like.count_threshold
        model = PNorm(0 if counts else params["p"], flat.work().split[0], Arithmetic(dtype))
    else:
        summed = [axis for axis, size in enumerate(work.outputs[output].shape) if size == 1]
        model = Normalisation(
            output,
            params["eps"],
            "rms" not in step.step.op.name,
            Arithmetic(dtype),
            like.group_rstd_holds_variance and "groups" in params,
            terms=prod(work.domain[axis] for axis in summed),
            samples=prod(work.domain[axis] for axis in summed if axis not in work.reduced),
        )
    layout = inference.outputs[output]
    assert isinstance(layout, Layout)
    return Subject(Rows(work.domain, work.reduced), operands, model, layout.shape, dtype)


def sweep(
    subject: Subject,
    beside: dict[str, Tensor],
    runtime: Runtime,
    advance: Callable[[int], None] = lambda elements: None,
) -> Iterator[Piece]:
    """Tiles suit the tensors `beside` too, which may be replaced by copies that read better."""
    rows, model = subject.rows, subject.model
    if 0 in rows.domain:
        yield from _of_no_elements(subject)
        return
    tensors = {**subject.operands, **beside}
    tile = plan_tile(rows, tensors, runtime)
    beside.update({name: tensors.pop(name) for name in beside})
    subject = subject._replace(operands=tensors)
    channels = _ChannelSums(subject, runtime) if model.reach == "channel" else None
    for block in rows.blocks(tile):
        parts = subject.parts(block, tile)
        measures = model.measure(parts)
        if model.reach == "row":
            box = within(block, subject.placed)
            yield _piece(rows, box, model.expect({}, measures), block, measures)
        else:
            for box, arrays in zip(boxes(block, tile), parts(), strict=True):
                expected = model.expect(arrays, measures)
                if channels:
                    channels.add(box, expected)
                else:
                    yield _piece(rows, box, expected, block, measures)
        advance(prod(sizes_of(block)))
    if channels:
        yield from channels.pieces(tile)


def channel_shares(subject: Subject, sizes: Shape, terms: Expected) -> HostArray:
    """What a tile adds to each channel's value, squared independent error and shared error."""
    rows = subject.rows
    summed = tuple(axis for axis, size in enumerate(subject.placed) if size == 1)
    inside = tuple(axis for axis in summed if axis in rows.reduced)

    def folded(values: HostArray, axes: Shape) -> HostArray:
        return rows.unflatten(values, sizes).sum(axes, keepdims=True)  # type: ignore[no-any-return]

    total = folded(terms.value, summed)
    shared = sum(np.abs(folded(each, inside)).sum(summed, keepdims=True) for each in terms.shared)
    return np.stack([total, folded(terms.bound**2, summed), shared + np.zeros_like(total)])


def channel_values(subject: Subject, shares: HostArray) -> Expected:
    assert isinstance(subject.model, Normalisation)
    return subject.model.summed(shares[0], np.sqrt(shares[1]) + shares[2])


class _ChannelSums:
    def __init__(self, subject: Subject, runtime: Runtime) -> None:
        self.subject = subject
        self.shares = runtime.scratch(FLOAT64, (3, *subject.placed))

    def add(self, box: Box, terms: Expected) -> None:
        own = within(box, self.subject.placed)
        place = self.shares.tile(((0, 3), *own))
        shares = channel_shares(self.subject, sizes_of(box), terms)
        is_first = all(a[0] == b[0] for a, b in zip(box, own, strict=True))
        place.storage.write(place.layout, shares if is_first else shares + place.load())

    def pieces(self, tile: Shape) -> Iterator[Piece]:
        for box in boxes(whole(self.subject.placed), tile):
            want, bound, _ = channel_values(self.subject, self.shares.tile(((0, 3), *box)).load())
            yield Piece(box, want, bound, box, None)


def _piece(rows: Rows, box: Box, expected: Expected, block: Box, measures: Any) -> Piece:
    want, bound = np.broadcast_arrays(expected.value, expected.bound)
    sizes = sizes_of(box)
    return Piece(box, rows.unflatten(want, sizes), rows.unflatten(bound, sizes), block, measures)


def _of_no_elements(subject: Subject) -> Iterator[Piece]:
    """A sum of nothing is 0, and a statistic of nothing is NaN."""
    if 0 not in subject.placed:
        is_statistic = isinstance(subject.model, Normalisation) and subject.model.reach == "row"
        box, zeros = whole(subject.placed), np.zeros(subject.placed)
        yield Piece(box, zeros + np.nan if is_statistic else zeros, zeros, box, None)
