"""The report of `compare`, whose parts `--check` uses too."""

import shlex
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from tensorop_cli.analysis.wording import format_index, format_share
from tensorop_cli.cli.command import Report
from tensorop_cli.cli.tables import facts, table
from tensorop_cli.cli.terminal import printable
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.engine.record import Record

Fact = tuple[str | Text, str]

_MOST_MATCHES_LISTED = 20
_MOST_BINS = 7
_BAR_WIDTH = 30


def compare_report(record: Record) -> Report:
    tensors = record["tensors"]
    if tensors[0]["key"] is None:
        yield from _pair_report(tensors[0])
    else:
        yield from _container_report(tensors)
    if record["plot"]:
        yield ""
        yield f"wrote {printable(record['plot'])}"


def verdict(match: bool) -> Text:
    return Text("MATCH", "bold green") if match else Text("MISMATCH", "bold red")


def format_error(error: Any) -> str:
    """Three digits. A record that has been through JSON holds infinity as a string."""
    value = float(error)
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:#.3g}"


def mismatch_counts(found: Record) -> str:
    counts = f"{found['mismatches']:,} of {plural(found['elements'], 'element')}"
    share = found["mismatches"] / found["elements"]
    return f"{counts} ({format_share(share)})" if 1e-4 <= share < 0.995 else counts


def non_finite_facts(found: Record) -> Iterator[Fact]:
    if count := found["nan_mismatches"]:
        yield "NaN", f"on one side only in {plural(count, 'element')}"
    if count := found["inf_mismatches"]:
        yield "infinity", f"disagrees in {plural(count, 'element')}"
    if count := found["shared_nan"]:
        yield "NaN", f"on both sides in {plural(count, 'element')}, which counts as agreement"


def describe_tolerance(tolerance: Record) -> str:
    if tolerance["dtype"] is None:
        return "nothing: integers must be equal"
    rtol, atol, ulps = (tolerance[name] for name in ("rtol", "atol", "ulps"))
    terms = [f"{atol:g}"] * bool(atol) + [f"{rtol:g} * |want|"] * bool(rtol)
    ways = [" + ".join(terms)] * bool(terms)
    ways += [f"{ulps:g} ULP of {tolerance['dtype']}"] if ulps else []
    text = ", or ".join(ways) or "nothing: the values must be equal"
    is_default = tolerance["source"] == "default"
    return f"{text}, the default for {tolerance['dtype']}" if is_default else text


def details(found: Record) -> Report:
    """The largest errors, their histogram, and the map."""
    kinds = {"max_abs": "absolute", "max_rel": "relative", "max_ulp": "ULP"}
    rows = [
        [kind, format_error(each["error"]), format_index(each["index"]), *_both_values(each)]
        for name, kind in kinds.items()
        if (each := found[name])
    ]
    if rows:
        yield ""
        yield table(("largest", "error", "at", "got", "want"), rows)
        yield ""
        yield table(("error", "elements", ""), _histogram_rows(found["histogram"]))
    if found["where"] and found["elements"] > 1:
        yield ""
        yield from _map_lines(found["where"]["map"])


def _pair_report(found: Record) -> Report:
    got, want = found["got"], found["want"]
    lines: list[Fact] = [(verdict(found["match"]), _headline(found))]
    lines += [
        (name, f"{side['ref']}, {side['dtype']} {format_shape(side['shape'])}")
        for name, side in (("got", got), ("want", want))
    ]
    if found["problem"]:
        yield facts(lines)
        return
    if found["where"]:
        lines.insert(1, ("where", found["where"]["summary"]))
    lines += [*non_finite_facts(found), ("allowed", describe_tolerance(found["tolerance"]))]
    yield facts(lines)
    yield from details(found)


def _headline(found: Record) -> str:
    if found["problem"]:
        return f"{found['got']['ref']} {found['problem']}"
    if found["match"]:
        how = "within tolerance" if found["max_abs"] else "all equal"
        return f"{plural(found['elements'], 'element')}, {how}"
    rows = f", in {found['mismatched_rows']:,} of {found['rows']:,} rows" * (found["rows"] > 1)
    return f"{mismatch_counts(found)}{rows}"


def _container_report(tensors: list[Record]) -> Report:
    failed = [each for each in tensors if not each["match"]]
    count = plural(len(tensors), "tensor")
    yield facts([(verdict(not failed), f"{len(failed):,} of {count}" if failed else count)])
    listed = tensors if len(tensors) <= _MOST_MATCHES_LISTED else failed
    if rows := [_key_row(each) for each in listed if not each["problem"]]:
        yield ""
        yield table(("key", "", "mismatches", "largest error", "where"), rows)
    if problems := [each for each in failed if each["problem"]]:
        yield ""
        yield facts((verdict(False), f"{each['key']} {each['problem']}") for each in problems)
    if first := next((each for each in failed if not each["problem"]), None):
        refs = [first[side]["ref"] for side in ("got", "want")]
        yield ""
        yield printable(f"for detail: tensorop compare {shlex.join(refs)}")


def _key_row(found: Record) -> list[str | Text]:
    errors = [format_error(found["max_abs"]["error"])] if found["max_abs"] else []
    errors += [name for name in ("nan", "inf") if found[f"{name}_mismatches"]]
    return [
        found["key"],
        verdict(found["match"]),
        f"{found['mismatches']:,} of {found['elements']:,}",
        ", ".join(errors) or "0",
        found["where"]["summary"] if found["where"] else "",
    ]


def _both_values(largest: Record) -> list[str]:
    """With no more digits than it takes to show the difference."""
    pair = [largest["got"], largest["want"]]
    pair = [complex(*map(float, each)) if isinstance(each, list) else each for each in pair]
    if all(isinstance(each, int) for each in pair):
        return list(map(str, pair))
    digits = next((n for n in range(3, 17) if f"{pair[0]:.{n}g}" != f"{pair[1]:.{n}g}"), 16)
    return [f"{each:.{digits + 1}g}" for each in pair]


def _histogram_rows(histogram: list[Record]) -> Iterator[list[str]]:
    bins = [(float(each["up_to"]), each["count"]) for each in histogram]
    equal = [each for each in bins if each[0] == 0]
    others = bins[len(equal) :]
    if len(others) > _MOST_BINS:
        merged = others[: -_MOST_BINS + 1]
        others = [(merged[-1][0], sum(count for _, count in merged)), *others[len(merged) :]]
    most = max(count for _, count in equal + others)
    digits = len(f"{most:,}")
    for limit, count in equal + others:
        label = f"up to {limit:g}" if limit else "none"
        yield [label, f"{count:>{digits},}", "#" * -(-count * _BAR_WIDTH // most)]


def _map_lines(grid: Record) -> Iterator[str]:
    (height, width), rows, columns = grid["cell"], grid["rows"], grid["columns"]
    spans = [(top, min(top + height, rows)) for top in range(0, rows, height)]
    labels = [str(top) if end - top == 1 else f"{top}-{end - 1}" for top, end in spans]
    margin = max(4, *map(len, labels))
    yield f"{'rows':<{margin}}  columns 0-{columns - 1} (# most mismatch, + some, . none)"
    for label, (top, end), counts in zip(labels, spans, grid["counts"], strict=True):
        sizes = ((end - top) * min(width, columns - left) for left in range(0, columns, width))
        marks = (".+#"[(n > 0) + (2 * n > size)] for n, size in zip(counts, sizes, strict=True))
        yield f"{label:<{margin}}  {''.join(marks)}"
