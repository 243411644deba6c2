"""The verdicts of `--check`."""

from collections.abc import Iterator

from rich.text import Text

from tensorop_cli.check.results import UNKNOWN, Verdict
from tensorop_cli.cli.reports.compare import (
    Fact,
    describe_tolerance,
    details,
    format_error,
    mismatch_counts,
    non_finite_facts,
    verdict,
)
from tensorop_cli.cli.reports.tables import facts
from tensorop_cli.cli.terminal import Report
from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.text import format_index, format_list, format_shape, format_share, plural
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.reference_result import ReferenceRun
from tensorop_cli.ops import OPS


def verdict_facts(name: str, found: Verdict) -> list[Fact]:
    return [(verdict(found.match), f"{name}: {_headline(found)}"), *_findings(found)]


def verdicts(run: OpRun) -> Report:
    checks = {name: each.verdict for name, each in run.checks.items()}
    yield facts(line for name, found in checks.items() for line in verdict_facts(name, found))
    if hidden := run.not_shown:
        first = next(iter(checks.values()))
        op = [step.command for step in run.steps if not OPS[step.command].layout_only][-1]
        dtype = (first.figures and first.figures.tolerance.dtype) or FLOAT32
        command = f"tensorop probe {op}" + f" --dtype {dtype.short}" * (dtype != FLOAT32)
        yield Text(f"not shown by this input: {', '.join(hidden)} (see: {command})")
    for found in checks.values():
        if found.figures and found.figures.mismatches and found.causes[0].id == UNKNOWN:
            yield from details(found.figures)
            return


def report(run: ReferenceRun) -> Report:
    """Of the command `check`. The verdicts come first, and the wrong ones before the others."""
    checks = sorted(run.checks.items(), key=lambda each: each[1].verdict.match)
    lines = [line for name, each in checks for line in verdict_facts(name, each.verdict)]
    for cause in run.not_shown:
        place = f", at {cause.source}" if cause.source else ""
        lines.append(("not shown", f"{cause.id}: {cause.evidence}{place}"))
    given = (
        f"{name} {each.layout.dtype} {format_shape(each.layout.shape)}"
        for name, each in run.inputs.items()
    )
    yield facts([*lines, ("reference", f"{run.reference}, on {'; '.join(given) or 'no array'}")])
    found = checks[0][1].verdict
    if found.figures and found.figures.mismatches and found.causes[0].id == UNKNOWN:
        yield from details(found.figures)


def _headline(verdict: Verdict) -> str:
    found = verdict.figures
    if verdict.problem or not found:
        return f"the dump {verdict.problem}"
    largest = found.max_abs and f"largest error {format_error(found.max_abs.error)}"
    if verdict.match:
        if not largest:
            return "equal but for near ties" if "near tie" in (verdict.rounding or "") else "equal"
        allowed = "the bound" if found.tolerance.source == "derived" else "the tolerance"
        used = format_share(max(found.worst.error if found.worst else 0, 1e-2))
        return f"{largest}; at most {used} of {allowed} for {found.tolerance.dtype}"
    if verdict.bias is not None:
        way = "large" if verdict.bias > 0 else "small"
        share = format_share(abs(verdict.bias))
        return f"each value is within its bound, but together they are {share} too {way}"
    count = mismatch_counts(found)
    if (found.rows or 0) > 1:
        count = f"{found.mismatched_rows:,} of {found.rows:,} {verdict.row_noun}s"
    return f"{count}; {largest} at {format_index(found.max_abs.index)}" if found.max_abs else count


def _findings(found: Verdict) -> Iterator[Fact]:
    if tied := [cause.id for cause in found.causes if cause.tie]:
        yield "tie", f"this input cannot tell {format_list(tied)} apart"
    for cause in found.causes:
        yield "cause", f"{cause.id}: {cause.evidence}"
        if cause.source:
            yield "at", str(cause.source)
        if cause.stage:
            yield "stage", cause.stage
        if cause.fix:
            yield "fix", cause.fix
    if found.rounding:
        yield "rounding", found.rounding
    if half := found.widened_from:
        yield "note", f"every value of the dump is a {half}, so it was diagnosed as one"
    if figures := found.figures:
        yield from non_finite_facts(figures)
        if figures.tolerance.source == "flags":
            yield "allowed", describe_tolerance(figures.tolerance)
    if count := found.ill_conditioned_rows:
        doubt = "the mean so dwarfs the spread that a sound kernel may be over 10% off"
        yield "note", f"in {plural(count, 'row')} {doubt}; --atol sets a tighter limit"
    if found.reading and found.reading.sentence:
        yield "note", found.reading.sentence
    if dtype := found.inputs_rounded_to:
        yield (
            "note",
            f"this holds for the input rounded to {dtype}, as the kernel seems to have had it",
        )
