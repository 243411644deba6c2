"""Choosing the inputs on which each fault that an op can have will show."""

from typing import NamedTuple

from tensorop_cli.check.case import Case
from tensorop_cli.check.chain import ExactStep
from tensorop_cli.check.diagnosis.blind_spots import visibility
from tensorop_cli.check.diagnosis.faults import Fault, OpCheck
from tensorop_cli.check.judging import Rule
from tensorop_cli.check.probe_values import NARROW, PLAIN, Aim, probe_tensor, side_tensor
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.sample import Origin
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout, Shape, dense_layout
from tensorop_cli.engine.chain import run_chain
from tensorop_cli.engine.run_work import Destination
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.checking import checked_link
from tensorop_cli.jobs.execution import link_of
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.tensor import Tensor

_ROWS = 7


class Probe(NamedTuple):
    name: str
    purpose: str
    tensors: dict[str, Tensor]
    shown: dict[str, bool]
    """Of each fault that has a usual form, whether these inputs show it."""


class Designer:
    def __init__(
        self, step: Step, dtype: DType, shape: Shape, optional_sides: bool, runtime: Runtime
    ) -> None:
        self._dtype, self._shape, self._runtime = dtype, shape, runtime
        self._asked, self._optional_sides = step.inputs, optional_sides
        any_shape = dict.fromkeys(self._sides(step.op), dense_layout(dtype, None))
        inference = step.infer({"x": Layout.dense(dtype, shape), **any_shape}, {})
        self.params, self.op = dict(inference.params), (inference.check or OpCheck)()
        work = inference.work and inference.work()
        self.rows = Rows(work.domain, work.reduced) if work and work.reduced else Rows.lines(shape)
        self._step = step._replace(params={**step.params, **self.op.probe_params})

    def probes(self) -> list[Probe]:
        """Other widths are added only where the one asked for cannot show a fault."""
        probes = [self._probe(PLAIN)]
        if self._step.op.layout_only or not self._shape:
            return probes
        aims = [(fault.id, aim) for fault in self.faults(probes[0].tensors) for aim in fault.aims]
        probes += [self._probe(aim) for _, aim in aims if aim.width is None]
        hidden = not_shown_by(probes)
        # Rows of an even width may have no tail.
        wanted = [NARROW] * (self.rows.width % 2 == 0)
        wanted += [aim for name, aim in aims if aim.width and name in hidden]
        probes += map(self._probe, sorted(set(wanted), key=lambda aim: (aim.width, aim.name)))
        if saved := self._saved():
            purpose = "how saved statistics are read"
            probes.append(Probe("saved", purpose, probes[0].tensors | saved, {}))
        return probes

    def _probe(self, aim: Aim) -> Probe:
        rows = self.resized(aim.width) if aim.width else self.rows
        probe = Probe(aim.name, aim.purpose, self.tensors(aim, rows), {})
        if self._step.op.layout_only:
            return probe
        # A few rows show what many would, at a cost that does not grow with the shape.
        whole = (*rows.reduced, self.op.channel_axis)
        few = tuple(n if axis in whole else min(n, _ROWS) for axis, n in enumerate(rows.domain))
        exact = self._exact(self.tensors(aim, Rows(few, rows.reduced)))
        subject = exact.subject(exact.main_output, self._dtype)
        any_output = side_tensor("", lambda _, noise: noise, self._dtype, subject.shape)
        origin = Origin(exact.x.layout.shape, "", True, self.op.channel_axis)
        case = Case(subject, origin, any_output, Rule(), self._runtime)
        return probe._replace(shown=visibility(case, exact.step.op))

    def _sides(self, op: Op) -> list[str]:
        """What a forward op saves has a probe of its own."""
        made = op.forward.outputs if op.forward else ()
        return [
            side.name
            for side in op.inputs
            if side.name in self._asked
            or (self._optional_sides and not (side.on_request or side.gives or side.name in made))
        ]

    def tensors(self, aim: Aim, rows: Rows, op: Op | None = None) -> dict[str, Tensor]:
        shapes, values = self.op.probe_shapes(rows), self.op.probe_sides
        x = probe_tensor(aim.values, rows, self._dtype, shapes["x"] if self._shape else ())
        if (main := self._step.op.main_input) != "x":
            x = self._forward({"x": x}, [main])[main]
        return {"x": x} | {
            name: side_tensor(name, values[name], self._dtype, shapes[name])
            for name in self._sides(op or self._step.op)
            if name in values
        }

    def resized(self, width: int, count: int = _ROWS) -> Rows:
        rows, fixed = self.rows, self.op.channel_axis
        outer = [axis for axis in range(len(rows.domain)) if axis not in (*rows.reduced, fixed)]
        # A group's pixels are lengthened in preference to its channels.
        along = max(rows.reduced, key=lambda axis: (axis - 1 != fixed, axis))
        sizes = dict.fromkeys(outer[-1:], count) | {along: width}
        domain = (n if axis == fixed else sizes.get(axis, 1) for axis, n in enumerate(rows.domain))
        return Rows(tuple(domain), rows.reduced)

    def faults(self, tensors: dict[str, Tensor]) -> list[Fault]:
        exact = self._exact(tensors)
        return exact.step.op.faults(exact.subject(exact.main_output, self._dtype))

    def _exact(self, tensors: dict[str, Tensor]) -> ExactStep:
        link = checked_link(infer_in_memory(self._step, tensors))
        return ExactStep(link, tensors["x"], None, self._runtime)

    def _saved(self) -> dict[str, Tensor]:
        """The outputs of the forward op that a gradient may be given."""
        op = self._step.op
        if op.forward is None or op.main_input != "x":
            return {}
        given = self.tensors(PLAIN, self.rows, op.forward)
        return self._forward(given, [side.name for side in op.inputs if side.name not in given])

    def _forward(self, given: dict[str, Tensor], wanted: list[str]) -> dict[str, Tensor]:
        assert self._step.op.forward is not None
        x, link = (
            given["x"],
            link_of(infer_in_memory(self._step._replace(op=self._step.op.forward), given)),
        )
        names = [name for name in wanted if name in link.outputs]
        saved = {name: self._runtime.scratch(*link.outputs[name][:2]) for name in names}
        run_chain(x, [link], {n: Destination.of(each) for n, each in saved.items()}, self._runtime)
        return saved


def not_shown_by(probes: list[Probe]) -> list[str]:
    return [name for name in probes[0].shown if not any(each.shown.get(name) for each in probes)]
