"""`probe`: choosing the inputs for an op, and writing them."""

import math
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.analysis import probe_values
from tensorop_cli.analysis.blind_spots import visibility
from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.judging import Rule
from tensorop_cli.analysis.probe_values import Setting, Values, probe_tensor, side_tensor
from tensorop_cli.analysis.rows import Rows, host_runtime
from tensorop_cli.analysis.subject import op_subject
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.version import VERSION
from tensorop_cli.engine.job import InferredStep
from tensorop_cli.engine.pipeline import Link, dense_outputs, run_chain
from tensorop_cli.engine.run import Destination, copy
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import Step
from tensorop_cli.store.reader import Input
from tensorop_cli.store.targets import Target, resolve_targets
from tensorop_cli.store.tensor import Tensor
from tensorop_cli.store.transaction import Transaction

# Odd, so that any block leaves a tail, and short enough that n - 1 shows even in bfloat16.
_NARROW = 11
_LONG = 4099
_ROWS = 7

_PURPOSES = {
    "plain": "the formula, the axes and the dump",
    "tiny": "eps: the variance is near it",
    "offset": "cancellation: the mean dwarfs the spread",
    "large": "overflow in float16",
    "stall": "sums that stall in half precision",
    "narrow": "counts, padding and tails: the rows are short and odd",
    "long": "sums that stall in half precision, on long rows",
    "long-offset": "cancellation, on long rows",
    "saved": "how saved statistics are read",
}


class Probe(NamedTuple):
    name: str
    tensors: dict[str, Tensor]
    shown: dict[str, bool]
    """Of each fault of arithmetic that the op can have, whether these inputs show it."""

    @property
    def purpose(self) -> str:
        return _PURPOSES[self.name]


class Designer:
    def __init__(
        self, step: Step, dtype: DType, shape: Shape, affine: bool, runtime: Runtime
    ) -> None:
        self.dtype, self.shape, self.affine, self.runtime = dtype, shape, affine, runtime
        x = Layout.dense(dtype, shape)
        inference = step.infer({"x": x, "dy": x} if "dx" in step.op.outputs else {"x": x}, {})
        self.params: dict[str, Any] = dict(inference.params)
        work = inference.work and inference.work()
        self.rows = Rows(work.domain, work.reduced) if work and work.reduced else Rows.lines(shape)
        # Probes of other sizes must reduce over the same axes.
        if "axis" in self.params:
            step = step._replace(
                params={**step.params, "axis": self.params["axis"], "normalized_shape": None}
            )
        self.step = step
        layout = self.params.get("format")
        self.group_axis = None if layout is None else 1 if layout == "nchw" else len(shape) - 1

    def probes(self) -> list[Probe]:
        """Other widths are added only where the one asked for cannot show a fault."""
        probes = [self._probe("plain", probe_values.plain, self.rows)]
        if self.step.op.layout_only or not self.shape:
            return probes
        aims = {
            "tiny": (probe_values.tiny, "eps-value"),
            "offset": (probe_values.offset, "one-pass-variance"),
            "large": (probe_values.large, "half-overflow"),
            "stall": (probe_values.stall, "half-accumulation"),
        }
        for name, (values, cause) in aims.items():
            probes += [self._probe(name, values, self.rows)] if cause in probes[0].shown else []
        hidden = not_shown_by(probes)
        if self.rows.width % 2 == 0 or {"unbiased-variance", "padding-counted"} & set(hidden):
            probes.append(self._probe("narrow", probe_values.plain, self._resized(_NARROW)))
        for name, aim in {"long": "stall", "long-offset": "offset"}.items():
            values, cause = aims[aim]
            probes += [self._probe(name, values, self._resized(_LONG))] if cause in hidden else []
        if "dy" in probes[0].tensors:
            probes.append(Probe("saved", probes[0].tensors | self._statistics(probes[0]), {}))
        return probes

    def _probe(self, name: str, values: Values, rows: Rows) -> Probe:
        tensors = self._tensors(values, rows)
        if self.step.op.layout_only:
            return Probe(name, tensors, {})
        # A few rows show what many would, at a cost that does not grow with the shape.
        few = Rows(
            tuple(
                n if a in rows.reduced or a == self.group_axis else min(n, _ROWS)
                for a, n in enumerate(rows.domain)
            ),
            rows.reduced,
        )
        return Probe(name, tensors, self._visibility(self._tensors(values, few)))

    def _tensors(self, values: Values, rows: Rows) -> dict[str, Tensor]:
        domain, axis, p = rows.domain, self.group_axis, self.params.get("p", 2.0)
        shape = domain if self.shape else ()
        channels = tuple(domain[each] for each in rows.reduced)
        if axis is not None:
            channels = (prod(domain[axis : axis + 2]),)
            shape = (*domain[:axis], *channels, *domain[axis + 2 :])
        setting = Setting(
            rows, self.dtype, self.params.get("eps", 0.0), p if 0 < abs(p) < math.inf else 2.0
        )
        sides = {"dy": shape} | (dict.fromkeys(("weight", "bias"), channels) if self.affine else {})
        return {"x": probe_tensor(values, setting, shape)} | {
            side.name: side_tensor(side.name, self.dtype, sides[side.name])
            for side in self.step.op.inputs
            if side.name in sides
        }

    def _resized(self, width: int) -> Rows:
        rows, fixed = self.rows, self.group_axis
        kept = [axis for axis in range(len(rows.domain)) if axis not in (*rows.reduced, fixed)]
        # A group's pixels are lengthened in preference to its channels.
        along = max(rows.reduced, key=lambda axis: (axis - 1 != fixed, axis))
        sizes = dict.fromkeys(kept[-1:], _ROWS) | {along: width}
        domain = (n if axis == fixed else sizes.get(axis, 1) for axis, n in enumerate(rows.domain))
        return Rows(tuple(domain), rows.reduced)

    def _visibility(self, tensors: dict[str, Tensor]) -> dict[str, bool]:
        layouts, x = {name: each.layout for name, each in tensors.items()}, tensors["x"]
        sides = {n: Input(n, t.layout, t, False, (), None) for n, t in tensors.items() if n != "x"}
        step, output = (
            InferredStep(self.step, sides, self.step.infer(layouts, {})),
            self.step.op.outputs[0],
        )
        subject = op_subject(step, x, None, output, self.dtype, self.runtime)
        any_output = side_tensor("dy", self.dtype, subject.shape)
        origin = Origin(step, x.layout.shape, output, "")
        return visibility(Case(subject, origin, any_output, Rule(), self.runtime))

    def _statistics(self, probe: Probe) -> dict[str, Tensor]:
        x = probe.tensors["x"]
        forward = self.step._replace(op=OPS[self.step.op.name.removesuffix("-backward")])
        inference = forward.infer({"x": x.layout}, {})
        layouts = {name: each for name, each in dense_outputs(inference).items() if name != "y"}
        saved = {
            name: self.runtime.scratch(each.dtype, each.shape) for name, each in layouts.items()
        }
        outputs = {name: Destination.of(each) for name, each in saved.items()}
        run_chain(x, [Link(inference, {})], outputs, self.runtime)
        return saved


def not_shown_by(probes: list[Probe]) -> list[str]:
    return [name for name in probes[0].shown if not any(each.shown.get(name) for each in probes)]


def write_probes(
    step: Step, dtype: DType, shape: Shape, affine: bool, output: str, force: bool, memory: int
) -> tuple[dict[str, Any], list[Probe], dict[str, Target], list[str]]:
    """Returns the op's parameters, the probes, their targets by `PROBE/NAME`, and warnings."""
    with host_runtime(memory) as runtime, np.errstate(all="ignore"):
        designer = Designer(step, dtype, shape, affine, runtime)
        probes = designer.probes()
        tensors = dict(_named_tensors(probes))
        targets = {target.name: target for target in resolve_targets([output], list(tensors))}
        if len(targets) < len(tensors) or None in (each.key for each in targets.values()):
            raise InputError(
                f"{output} takes one tensor, and the probes have {len(tensors)}",
                "Name a container or a group: probes.h5, or probes.h5:layernorm/.",
            )
        with Transaction(
            [(targets[name], tensor.layout) for name, tensor in tensors.items()],
            force=force,
            in_place=False,
            compress=None,
            provenance={"op": "probe", "params": {"op": step.op.name}, "version": VERSION},
        ) as transaction:
            warnings = transaction.check()
            for name, tensor in tensors.items():
                copy(tensor, Destination.of(transaction.create(targets[name], None)), runtime)
            transaction.commit()
    return designer.params, probes, targets, warnings


def _named_tensors(probes: list[Probe]) -> Iterator[tuple[str, Tensor]]:
    return ((f"{each.name}/{name}", t) for each in probes for name, t in each.tensors.items())
