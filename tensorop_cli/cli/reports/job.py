"""The report of an op or a chain."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from tensorop_cli.cli.reports.layout_table import LayoutRow, LayoutTable
from tensorop_cli.cli.reports.tables import facts
from tensorop_cli.cli.terminal import Report
from tensorop_cli.core.layout import AnyLayout
from tensorop_cli.core.params import flag_of, flag_words
from tensorop_cli.core.text import format_bytes, format_seconds, plural
from tensorop_cli.jobs.op_result import OpRun, PlanSummary, StepSummary
from tensorop_cli.jobs.result import Described
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import LIKE, OUT_DTYPE

_Fact = tuple[str, str]
_PHASES = ("read", "transfer", "compute", "write")


def report(run: OpRun) -> Report:
    yield LayoutTable(list(_rows(run)))
    yield ""
    yield facts([*_op_facts(run), *_run_facts(run)])
    if run.checks:
        # Imported late, since it loads NumPy.
        from tensorop_cli.cli.reports.check import verdicts

        yield ""
        yield from verdicts(run)


def _rows(run: OpRun) -> Iterator[LayoutRow]:
    for name, (_, layout, view) in run.inputs.items():
        yield LayoutRow(Text(name), layout, Text("view" if view else "input"))
    for number, step in enumerate(run.steps, 1):
        main, *others = step.outputs
        start = f"{number} " * run.is_chain
        row = _output_row(start + step.command if run.is_chain else main, step.outputs[main], step)
        marked = run.is_chain and step.forces_copy
        yield row._replace(data=Text("COPY", "bold yellow")) if marked else row
        for name in others if number == len(run.steps) else ():
            yield _output_row(start + name, step.outputs[name], step)


def _output_row(name: str, layout: AnyLayout, step: StepSummary) -> LayoutRow:
    fresh = "copy" if OPS[step.command].layout_only else "new"
    data = {True: "view", False: fresh, None: "?"}[step.is_view]
    return LayoutRow(Text(name, "bold cyan"), layout, Text(data))


def _op_facts(run: OpRun) -> Iterator[_Fact]:
    if not run.is_chain:
        yield "op", _as_typed(run.steps[0], {})
        yield from _note_facts(run.steps[0].notes)
    for number, step in enumerate(run.steps if run.is_chain else (), 1):
        yield f"step {number}", _as_typed(step, step.inputs)
        yield from (("", line) for note in step.notes for line in _clauses(note))
    if not run.resolved:
        yield "unresolved", "? and ... mark what the inputs leave open"


def _note_facts(notes: Sequence[str]) -> Iterator[_Fact]:
    for note in notes:
        first, *rest = _clauses(note)
        yield "note", first
        yield from (("", line) for line in rest)


def _clauses(note: str) -> list[str]:
    return note.replace("; ", ";\n").split("\n")


def _as_typed(step: StepSummary, sides: Mapping[str, Described]) -> str:
    """The op with every parameter as it took effect, defaults too."""
    words = [step.command, *(f"{flag_of(name)} {side.ref}" for name, side in sides.items())]
    for param in (*OPS[step.command].params, LIKE, OUT_DTYPE):
        words += flag_words(param.name, step.params.get(param.name))
    return " ".join(words)


def _run_facts(run: OpRun) -> Iterator[_Fact]:
    outcome = run.outcome
    if outcome.kernel is None:
        if not run.checks:
            yield "dry run", "a layout holds no data, so nothing was computed"
        return
    workers = max((plan.workers for plan in outcome.plans), default=1)
    yield "backend", f"{run.backend}, kernel {outcome.kernel}, {plural(workers, 'worker')}"
    if cluster := outcome.cluster:
        yield "cluster", f"{cluster.scheduler}, {plural(cluster.workers, 'worker')}"
    refs = [ref for output in run.steps[-1].outputs for name, ref in run.written if name == output]
    if run.dry_run:
        yield from (("plan", _plan(plan)) for plan in outcome.plans)
        yield "dry run", f"would write {', '.join(refs)}" if refs else "nothing was computed"
        return
    yield from _timing_facts(run)
    if refs or not run.checks:
        yield "wrote", ", ".join(refs) or "nothing: -o names an output"


def _plan(plan: PlanSummary) -> str:
    passes = "1 pass" if plan.passes == 1 else f"{plan.passes} passes"
    memory = format_bytes(plan.memory_bytes)
    return f"{passes} over {plural(plan.tiles, 'tile')}, in {memory} of working memory"


def _timing_facts(run: OpRun) -> Iterator[_Fact]:
    outcome = run.outcome
    for phase in _PHASES:
        if seconds := outcome.seconds.get(phase):
            count = outcome.bytes.get(phase)
            speed = f"  {_gigabytes(count / seconds):>6} GB/s" if count else ""
            yield phase, f"{format_seconds(seconds):>8}{speed}"
    yield "total", f"{format_seconds(run.total_s):>8}  with loading libraries and opening files"
    if outcome.repeats:
        spread = (f"{name} {format_seconds(each)}" for name, each in outcome.repeat_spread.items())
        yield "repeat", f"{plural(len(outcome.repeats), 'run')}: {', '.join(spread)}"


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f}" if count >= 1e7 else "<0.01"
