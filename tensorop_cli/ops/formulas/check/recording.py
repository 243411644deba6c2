"""A formula's pieces as references, which can be judged."""

import threading
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from tensorop_cli.check.rows import numbers
from tensorop_cli.core.dtypes import FLOAT64, DType, coarser
from tensorop_cli.core.layout import Box, Shape
from tensorop_cli.engine.work import Operand, Pass, Tile, Work
from tensorop_cli.ops.formulas.cutting import Cutter
from tensorop_cli.ops.formulas.declaration import Applied, Convention
from tensorop_cli.ops.formulas.evaluation import Library, evaluate
from tensorop_cli.ops.formulas.pieces import indices_along, input_of, operand_of, piece_of
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.judging import Got
from tensorop_cli.reference.program import Program
from tensorop_cli.tensors.tensor import HostArray, Tensor

Piece = dict[str, HostArray]
_SLACK = "slack"
_SPREADS_IN_SLACK = 4
# Rounding a value to float32 leaves an error whose spread is about this share of it.
_SPREAD_OF_A_CAST, _SPREAD_IN_FLOAT16 = 5e-8, 2e-4
SPREAD_OF_A_HALF_SUM = 0.7
"""In roundings of the total, where the terms are added 16 at a time, as in PyTorch."""


def for_noise(spread: HostArray) -> HostArray:
    """What `noise` takes."""
    return np.nan_to_num(spread, posinf=0) / _SPREAD_OF_A_CAST


def noise(scaled: Any) -> Any:
    """In a reference, zeros that a kernel may miss by the given spread: a cast is let round."""
    return scaled.astype("float32") - scaled


class RecordedFormula:
    """A formula with its inputs. `slack` is how far earlier steps may have left x from these."""

    def __init__(
        self, applied: Applied, tensors: Mapping[str, Tensor], slack: Tensor | None = None
    ) -> None:
        if slack:
            inputs = {**applied.inputs, _SLACK: applied.inputs["x"]._replace(dtype=FLOAT64)}
            applied, tensors = applied._replace(inputs=inputs), {**tensors, _SLACK: slack}
        self.applied, self.tensors = applied, tensors
        self.stated: DType | None = applied.terms.get("precision")
        self.summed_in: dict[str, DType] = {}
        """The outputs that a kernel may have added up in half precision."""
        self._rounded: list[str] = []
        self._programs: dict[tuple[Shape, ...], Program] = {}
        self._recording = threading.Lock()

    def reading(self, tensors: Mapping[str, Tensor]) -> "RecordedFormula":
        other = copy(self)
        other.tensors = {**self.tensors, **tensors}
        return other

    def rounded_to(self, dtype: DType) -> "RecordedFormula":
        """As a kernel that was given x, and the inputs of x's dtype, in a narrower one."""
        inputs = self.applied.inputs
        names = [n for n, each in inputs.items() if each.dtype == inputs["x"].dtype and n != _SLACK]
        narrower = {name: inputs[name]._replace(dtype=dtype) for name in names}
        other = RecordedFormula(self.applied._replace(inputs={**inputs, **narrower}), self.tensors)
        other._rounded, other.summed_in = names, self.summed_in
        return other

    def call(self, piece: Piece, terms: Mapping[str, object] = {}) -> ReferenceCall:
        applied = self.applied._replace(terms={**self.applied.terms, **terms})
        kept = {name: each for name, each in applied.inputs.items() if name not in terms}
        names = {"x": applied.main}
        return ReferenceCall(
            partial(_reference, applied._replace(inputs=kept), self.summed_in),
            (),
            {names.get(n, n): each for n, each in self._as_given(piece).items() if n not in terms},
            "numpy",
            {names.get(n, n): each.dtype for n, each in kept.items() if each.dtype.is_float},
        )

    def program(self, call: ReferenceCall) -> Program:
        """Pieces of one shape take the same steps, which are recorded once."""
        shapes = tuple(each.shape for each in call.keywords.values())
        with self._recording:
            if shapes not in self._programs:
                self._programs[shapes] = _given(call.record(), dict.fromkeys(call.keywords))
        return _given(self._programs[shapes], call.keywords)

    def values(self, box: Box, convention: Convention) -> dict[str, HostArray]:
        """A piece's outputs under another convention."""
        call = self.call(self.load(box, convention), convention.terms)
        return call.function(Library(np), **call.keywords)

    def load(self, box: Box, convention: Convention | None = None) -> Piece:
        applied, arrays = self.applied, {}
        for name, placed in applied.inputs.items():
            tensor, own = self.tensors[name], self.box_of(name, box)
            axis, read = convention.reads.get(name, ("", None)) if convention else ("", None)
            if read is None or axis not in placed.axes:
                arrays[name] = numbers(tensor.tile(own))
                continue
            at, indices = (
                placed.axes.index(axis),
                read(np.arange(*indices_along(applied, axis, box))),
            )
            first, last = int(indices.min()), int(indices.max())
            values = numbers(tensor.tile((*own[:at], (first, last + 1 - first), *own[at + 1 :])))
            arrays[name] = values if first == last else values.take(indices - first, at)
        return piece_of(applied, box, arrays)

    def box_of(self, name: str, box: Box) -> Box:
        """An input's or an output's part of a piece."""
        placed = {**self.applied.inputs, **self.applied.outputs}[name]
        return operand_of(self.applied, placed).box(box)[: len(placed.shape)]

    def got(self, name: str, values: HostArray, dump: Tensor) -> Got:
        """It is held to its own dtype or the op's, whichever is coarser."""
        placed = self.applied.outputs[name]
        dtype = coarser(placed.dtype, dump.layout.dtype) or placed.dtype
        return Got(values if placed.shape else values.reshape(()), dtype)

    def summed_axes(self, *names: str) -> Iterator[str]:
        """The independent axes along which pieces give shares of these outputs."""
        applied = self.applied
        for name in names:
            spans = operand_of(applied, applied.outputs[name]).spans(applied.domain)
            yield from (a for a, span in zip(applied.independent, spans, strict=False) if span > 1)

    def cutter(self, *names: str) -> Cutter:
        """Judging takes fewer runs on a large piece, and more copies of everything."""
        return Cutter(self.applied, 32 << 20, 3, 2, frozenset(self.summed_axes(*names)))

    def work(
        self,
        cutter: Callable[[int], tuple[Shape, int]],
        step: Pass,
        dumps: Mapping[str, Operand] = {},
        outputs: Mapping[str, Operand] = {},
    ) -> Work:
        applied = self.applied
        inputs = {name: input_of(applied, each) for name, each in applied.inputs.items()}
        inputs |= dumps
        step = step._replace(reads=tuple(inputs), writes=tuple(outputs))
        return Work(applied.domain, (), inputs, outputs, step, cut=cutter, code=self)

    def call_on(self, tile: Tile[Any]) -> ReferenceCall:
        return self.call(piece_of(self.applied, tile.box, tile.arrays))

    def _as_given(self, piece: Piece) -> Piece:
        changed = {n: self.applied.inputs[n].dtype.rounded(piece[n]) for n in self._rounded}
        if _SLACK in piece:
            changed[_SLACK] = for_noise(piece[_SLACK] / _SPREADS_IN_SLACK)
        return piece | changed


def _reference(
    applied: Applied, summed_in: Mapping[str, DType], xp: Library | None = None, /, **arrays: Any
) -> dict[str, Any]:
    x = arrays.pop(applied.main)
    arrays["x"] = x + noise(arrays[_SLACK]) if _SLACK in arrays else x
    outputs = evaluate(applied, xp or Library(x.__array_namespace__(), True), arrays)
    for name, dtype in () if xp else summed_in.items():
        total, times = (
            outputs[name],
            SPREAD_OF_A_HALF_SUM * dtype.bits.roundoff / _SPREAD_IN_FLOAT16,
        )
        outputs[name] = total + times * (total.astype("float16") - total)
    return outputs


def _given(program: Program, arrays: Mapping[str, Any]) -> Program:
    return program.edited(
        {
            index: node.giving(arrays[node.caller.function])
            for index, node in enumerate(program.nodes)
            if node.kind == "input" and node.caller.function in arrays
        }
    )
