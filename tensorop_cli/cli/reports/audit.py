"""The report of `audit`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorop_cli.auditing.job import Audited, AuditedLayer, layer_title
from tensorop_cli.cli.reports.compare import Fact, verdict
from tensorop_cli.cli.reports.tables import facts
from tensorop_cli.cli.terminal import Report, printable
from tensorop_cli.core.text import format_few, format_list, format_share, plural

_MOST_NAMED = 3
_COLUMNS = 64
_ROWS = 6


def report(found: Audited) -> Report:
    yield facts([*_lead(found), *_coverage(found)])
    drawn = [each for each in found.layers if each.drift is not None or each.causes]
    # In a replay no error is passed on, so there is no course to draw.
    if drawn and not found.live:
        yield from _drawing(drawn, found.first_fault)
    if found.plot:
        yield ""
        yield f"wrote {printable(found.plot)}"


def _lead(found: Audited) -> Iterator[Fact]:
    if (first := found.first_fault) is None:
        drifts = [each.drift for each in found.layers if each.drift is not None]
        last = f"; the last is {format_share(drifts[-1])} from the reference's" if drifts else ""
        yield verdict(True), "no layer is at fault" + last * (any(drifts[-1:]) and not found.live)
        return
    replayed = f", replayed as {first.op} on its own input" * bool(first.op and not found.live)
    yield verdict(False), f"the first fault is in {_title(first)}{replayed}"
    for cause in first.causes:
        yield "cause", f"{cause.id}: {cause.evidence}"
        if cause.source:
            yield "at", str(cause.source)
        yield "fix", cause.fix
    if others := [each for each in found.layers if each.causes and each is not first]:
        named = [f"{_title(each)} ({each.causes[0].id})" for each in others]
        yield "also", format_few(named, _MOST_NAMED)


def _coverage(found: Audited) -> Iterator[Fact]:
    counts = Counter[str](each.verdict for each in found.layers)
    words = {"ok": "ok", "fault": "at fault", "inherited": "inherited", "unpaired": "unpaired"}
    replayed = sum(bool(each.op) for each in found.layers)
    listed = format_list(f"{counts[key]:,} {word}" for key, word in words.items() if key in counts)
    if found.live:
        yield "layers", f"{listed}; each by the reference's code, on the port's own inputs"
    else:
        yield "layers", f"{listed}; {replayed:,} replayed"
    for note in found.notes:
        yield "note", note
    if costs := sorted((e.quantisation, _title(e)) for e in found.layers if e.quantisation):
        usual, (most, layer) = costs[len(costs) // 2][0], costs[-1]
        worst = f"at most {format_share(most)}, in {layer}"
        yield "weights", f"quantisation moves a layer by about {format_share(usual)}, and {worst}"
    if found.missing:
        yield "missing", f"only the reference has {format_few(found.missing, _MOST_NAMED)}"
    hidden = [f"{name} in {count:,}" for name, count in found.not_shown.items()]
    asked = plural(sum(each.not_shown is not None for each in found.layers), "sampled replay")
    lines = [f"{format_list(hidden)} of {asked}"] if hidden else []
    limits = sorted(e.allowed for e in found.layers if e.allowed and e.verdict == "ok")
    if limits:
        change = f"a change of under about {format_share(limits[len(limits) // 2])}"
        lines.append(f"in any one layer, {change}" if found.live else f"elsewhere, {change}")
    if found.against is None and counts["unpaired"]:
        lines.append("anything in the unpaired layers, or in parameters and weights: use --against")
    for number, line in enumerate(lines):
        yield "" if number else "not shown", line


def _drawing(layers: Sequence[AuditedLayer], first: AuditedLayer | None) -> Report:
    """A column for each few layers, as high as the logarithm of their largest drift."""
    drifts = [each.drift for each in layers if each.drift and each.drift < math.inf]
    if not drifts:
        return
    width = math.ceil(len(layers) / _COLUMNS)
    groups = [layers[start : start + width] for start in range(0, len(layers), width)]
    columns = [(max(each.drift or 0 for each in group), _mark(group)) for group in groups]
    low, high = min(drifts), max(drifts)
    yield ""
    yield f"drift by layer, {width} to a column:  . ok  # fault  : inherited"
    for row in reversed(range(_ROWS)):
        level = low * (high / low) ** (row / _ROWS)
        cells = [
            mark if drift >= level or (mark == "#" and not row) else " " for drift, mark in columns
        ]
        yield f"{format_share(level):>8} |{''.join(cells)}".rstrip()
    if first:
        column = layers.index(first) // width
        yield printable(f"{'':>10}{' ' * column}^ {_title(first)}")


def _mark(layers: Sequence[AuditedLayer]) -> str:
    verdicts = {each.verdict for each in layers}
    return "#" if "fault" in verdicts else ":" if "inherited" in verdicts else "."


def _title(layer: AuditedLayer) -> str:
    return layer_title(layer.layer, layer.call)
