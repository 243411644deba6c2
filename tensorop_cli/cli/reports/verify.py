"""The report of `verify`."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorop_cli.cli.reports.check import verdict_facts
from tensorop_cli.cli.reports.compare import Fact, verdict
from tensorop_cli.cli.reports.tables import facts
from tensorop_cli.cli.terminal import Report, printable, printable_command
from tensorop_cli.core.params import flag_words
from tensorop_cli.core.text import format_few, format_list, format_seconds, format_shape, plural
from tensorop_cli.jobs.result import Described
from tensorop_cli.ops import OPS
from tensorop_cli.verification.job import Finding, Tried, Verified

_MOST_NAMED = 4
_MOST_LISTED = 24


def report(found: Verified) -> Report:
    yield facts([(verdict(found.match), _headline(found)), *_coverage(found)])
    for each in found.findings:
        yield ""
        yield facts(_finding(found.op, each))
    if found.saved:
        yield ""
        words = shlex.split(found.saved.command)
        repeats = "--check" in words or "--got" in words
        purpose = " To repeat it:" if repeats else " To compute the right outputs:" * bool(words)
        yield printable(f"wrote {found.saved.output}, with the first fault's input.{purpose}")
        yield from [printable_command(words)] * bool(words)


def _headline(found: Verified) -> str:
    outcomes = [*(each.outcome for each in found.tried), *["left out"] * len(found.left_out)]
    words = {"mismatch": "failed", "declined": "declined", "ok": "passed", "left out": "not tried"}
    counts = [f"{outcomes.count(key):,} {word}" for key, word in words.items() if key in outcomes]
    dtypes = format_list(dict.fromkeys(each.dtype for each in found.tried))
    inputs, seconds = plural(len(outcomes), "input"), format_seconds(found.timing["total_s"])
    return (
        f"{found.op}: of {inputs} in {dtypes}, {format_list(counts)} ({seconds}, seed {found.seed})"
    )


def _coverage(found: Verified) -> Iterator[Fact]:
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    reasons: dict[tuple[str, str], list[Tried]] = defaultdict(list)
    for each in found.tried:
        if each.outcome != "declined":
            groups[each.group][each.detail] = None
        if each.reason:
            # Messages that differ only in their sizes give one reason.
            reasons[each.outcome, re.sub(r"\d+", "", each.reason)].append(each)
    for number, (group, details) in enumerate(groups.items()):
        yield "" if number else "tried", f"{group}: {_listed(list(details))}"
    if groups:
        yield "", "each twice, to see that the results repeat and the inputs are unchanged"
    yield from (("not tried", each) for each in found.not_tried)
    for (outcome, _), tried in reasons.items():
        label = "failed" if outcome == "mismatch" else outcome
        names = format_few([each.name for each in tried], _MOST_NAMED)
        yield label, f"{tried[0].reason}: {names}"


def _listed(details: Sequence[str]) -> str:
    """Many sizes, of a row or of one axis, are given as their range."""
    sizes, others = defaultdict(list), []
    for each in details:
        if found := re.fullmatch(r"(\w+=)?(\d+)", each):
            sizes[found[1] or ""].append(found[2])
        else:
            others.append(each)
    parts = []
    for axis, own in sizes.items():
        if len(own) > (_MOST_NAMED if axis else _MOST_LISTED):
            own.sort(key=int)
            parts.append(f"{len(own)} from {axis}{own[0]} to {own[-1]}")
        else:
            parts += [axis + each for each in own]
    return ", ".join(parts + others)


def _finding(op: str, found: Finding) -> Iterator[Fact]:
    yield "found on", found.found_on
    yield "shrunk to", "; ".join(f"{name} {_layout(each)}" for name, each in found.inputs.items())
    if found.sizes or op not in OPS:
        given = {**found.sizes, **found.params}
        yield "with", " ".join(f"{name}={each}" for name, each in given.items())
    else:
        yield "op", " ".join([op, *(w for pair in found.params.items() for w in flag_words(*pair))])
    wrong = [(name, each.verdict) for name, each in found.check.items()]
    if wrong:
        yield from verdict_facts(*wrong[0])
    for cause in () if wrong else found.causes:
        yield from (("cause", f"{cause.id}: {cause.evidence}"), ("fix", cause.fix))
    if wrong[1:]:
        yield "also wrong", format_list(name for name, _ in wrong[1:])


def _layout(tensor: Described) -> str:
    layout = tensor.layout
    strides = f" with strides {format_shape(layout.strides)}" * bool(tensor.view)
    return f"{layout.dtype} {format_shape(layout.shape)}{strides}"
