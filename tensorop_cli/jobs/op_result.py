"""What an op or a chain gives."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorop_cli.core.layout import AnyLayout, Layout, Shape
from tensorop_cli.core.records import Record
from tensorop_cli.jobs.inference import InferredStep
from tensorop_cli.jobs.result import Described, layout_fields

if TYPE_CHECKING:
    from tensorop_cli.check.results import Cause, Verdict


class StepSummary(NamedTuple):
    command: str
    params: Mapping[str, object]
    inputs: Mapping[str, Described]
    outputs: Mapping[str, AnyLayout]
    is_view: bool | None
    forces_copy: bool
    notes: Sequence[str]

    @classmethod
    def of(cls, each: InferredStep) -> "StepSummary":
        step, sides, inference = each
        inputs = {name: Described.of(side) for name, side in sides.items()}
        copies = inference.view is not None and inference.is_view is False
        outputs, is_view = inference.outputs, inference.is_view
        return cls(step.op.name, each.params, inputs, outputs, is_view, copies, inference.notes)

    def fields(self) -> Record:
        fields, view = self._asdict(), {"view": self.is_view}
        del fields["is_view"]
        return fields | {"outputs": {n: layout_fields(o) | view for n, o in self.outputs.items()}}


class PlanSummary(NamedTuple):
    shape: Shape
    tile: Shape
    tiles: int
    passes: int
    workers: int
    memory_bytes: int


class ClusterSummary(NamedTuple):
    scheduler: str
    workers: int


class Outcome(NamedTuple):
    """What running a job, or planning to, found out. `seconds` and `bytes` are by phase."""

    kernel: str | None = None
    plans: Sequence[PlanSummary] = ()
    seconds: Mapping[str, float] = {}
    bytes: Mapping[str, int] = {}
    repeats: Sequence[float] = ()
    """The seconds of each timed run, in rising order."""
    cluster: ClusterSummary | None = None
    warnings: Sequence[str] = ()
    tensors: Mapping[str, Any] = {}
    """The outputs of a job in memory."""

    @property
    def repeat_spread(self) -> dict[str, float]:
        runs = self.repeats
        median = (runs[len(runs) // 2] + runs[(len(runs) - 1) // 2]) / 2
        return {"min": runs[0], "median": median, "max": runs[-1]}


class Checked(NamedTuple):
    got: Described
    verdict: "Verdict"

    def fields(self) -> Record:
        return {"got": self.got, **self.verdict.fields()}


class OpRun(NamedTuple):
    backend: str
    is_chain: bool
    dry_run: bool
    x: Described
    steps: Sequence[StepSummary]
    written: Sequence[tuple[str, str]]
    """Each output's name, and a reference that it is written to."""
    checks: Mapping[str, Checked]
    outcome: Outcome
    total_s: float

    @property
    def inputs(self) -> dict[str, Described]:
        return {"x": self.x, **({} if self.is_chain else self.steps[0].inputs)}

    @property
    def causes(self) -> "list[Cause]":
        """Those of the first wrong output."""
        verdicts = (each.verdict for each in self.checks.values())
        return next((list(each.causes) for each in verdicts if not each.match), [])

    @property
    def not_shown(self) -> list[str]:
        """What any one checked output would have shown, the check as a whole would have."""
        first, *others = (each.verdict.not_shown for each in self.checks.values())
        return [name for name in first if all(name in each for each in others)]

    @property
    def resolved(self) -> bool:
        sides = [side.layout for step in self.steps for side in step.inputs.values()]
        layouts = (self.x.layout, *sides, *self.steps[-1].outputs.values())
        return all(isinstance(layout, Layout) for layout in layouts)

    def fields(self) -> Record:
        first, outcome = self.steps[0], self.outcome
        timing: Record = {f"{phase}_s": 0.0 for phase in ("read", "compute", "write")}
        timing |= {f"{phase}_s": seconds for phase, seconds in outcome.seconds.items()}
        timing |= {f"{phase}_bytes": count for phase, count in outcome.bytes.items()}
        if outcome.repeats:
            spread = {f"{name}_s": seconds for name, seconds in outcome.repeat_spread.items()}
            timing["repeat"] = {"runs": len(outcome.repeats), **spread}
        optional = {
            "cluster": outcome.cluster,
            "steps": self.is_chain and self.steps,
            "check": self.checks,
        }
        return {
            "backend": self.backend,
            "kernel": outcome.kernel,
            "params": {} if self.is_chain else first.params,
            "resolved": self.resolved,
            "dry_run": self.dry_run,
            "inputs": self.inputs,
            "outputs": {name: self._output_fields(name) for name in self.steps[-1].outputs},
            "plans": outcome.plans,
            "timing": timing | {"total_s": self.total_s},
            "notes": [] if self.is_chain else first.notes,
            **{name: value for name, value in optional.items() if value},
        }

    def _output_fields(self, name: str) -> Record:
        # An output is a view of x only if every step on the way to it is one.
        views = [step.is_view for step in self.steps]
        view = False if False in views else None if None in views else True
        refs = [ref for output, ref in self.written if output == name]
        fields = Described(refs[0] if refs else None, self.steps[-1].outputs[name], view).fields()
        return fields | ({"other_refs": refs[1:]} if refs[1:] else {})
