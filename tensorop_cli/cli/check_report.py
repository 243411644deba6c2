"""The verdicts of `--check`."""

from collections.abc import Iterator

from rich.text import Text

from tensorop_cli.analysis.wording import format_index, format_share
from tensorop_cli.cli.command import Report
from tensorop_cli.cli.compare_report import (
    Fact,
    describe_tolerance,
    details,
    format_error,
    mismatch_counts,
    non_finite_facts,
    verdict,
)
from tensorop_cli.cli.tables import facts
from tensorop_cli.core.dtypes import DTYPES, FLOAT32
from tensorop_cli.core.text import format_list, plural
from tensorop_cli.engine.record import Record
from tensorop_cli.ops import OPS


def verdicts(record: Record) -> Report:
    checks = record["check"]
    noun = "groups" if "groups" in record.get("steps", [record])[-1]["params"] else "rows"
    lines: list[Fact] = []
    for name, found in checks.items():
        lines += [(verdict(found["match"]), f"{name}: {_headline(found, noun)}"), *_findings(found)]
    yield facts(lines)
    # What any one output would have shown, the check as a whole would have.
    first, *others = (found["not_shown"] for found in checks.values())
    if hidden := [cause for cause in first if all(cause in other for other in others)]:
        ops = [step["command"] for step in record.get("steps", [record])]
        op = [name for name in ops if not OPS[name].layout_only][-1]
        dtype = DTYPES[next(iter(checks.values()))["tolerance"]["dtype"]]
        command = f"tensorop probe {op}" + f" --dtype {dtype.short}" * (dtype != FLOAT32)
        yield Text(f"not shown by this input: {', '.join(hidden)} (see: {command})")
    unexplained = (
        f for f in checks.values() if f.get("mismatches") and f["causes"][0]["id"] == "unknown"
    )
    if found := next(unexplained, None):
        yield from details(found)


def _headline(found: Record, noun: str) -> str:
    if found["problem"]:
        return f"the dump {found['problem']}"
    largest = found["max_abs"] and f"largest error {format_error(found['max_abs']['error'])}"
    if found["match"]:
        if not largest:
            return "equal"
        allowed = "the bound" if found["tolerance"]["source"] == "derived" else "the tolerance"
        used = format_share(max(found["worst"]["error"] if found["worst"] else 0, 1e-2))
        return f"{largest}; at most {used} of {allowed} for {found['tolerance']['dtype']}"
    count = mismatch_counts(found)
    if (found["rows"] or 0) > 1:
        count = f"{found['mismatched_rows']:,} of {found['rows']:,} {noun}"
    return f"{count}; {largest} at {format_index(found['max_abs']['index'])}" if largest else count


def _findings(found: Record) -> Iterator[Fact]:
    if tied := [cause["id"] for cause in found["causes"] if cause["tie"]]:
        yield "tie", f"this input cannot tell {format_list(tied)} apart"
    for cause in found["causes"]:
        yield "cause", f"{cause['id']}: {cause['evidence']}"
        if cause["fix"]:
            yield "fix", cause["fix"]
    if "tolerance" in found:
        yield from non_finite_facts(found)
        if found["tolerance"]["source"] == "flags":
            yield "allowed", describe_tolerance(found["tolerance"])
    if count := found["ill_conditioned_rows"]:
        doubt = "the mean so dwarfs the spread that a sound kernel may be over 10% off"
        yield "note", f"in {plural(count, 'row')} {doubt}; --atol sets a tighter limit"
    if dtype := found["inputs_rounded_to"]:
        yield (
            "note",
            f"this holds for the input rounded to {dtype}, as the kernel seems to have had it",
        )
