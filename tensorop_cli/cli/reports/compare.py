"""The report of `compare`, whose parts `--check` uses too."""

from collections.abc import Iterator
from itertools import islice

from rich.text import Text

from tensorop_cli.check.results import Decade, ErrorMap, Figures, Largest
from tensorop_cli.check.tolerance import Allowed, Tolerance
from tensorop_cli.cli.reports.tables import facts, table
from tensorop_cli.cli.terminal import Report, printable, printable_command
from tensorop_cli.core.packed import PackedList
from tensorop_cli.core.text import format_index, format_shape, format_share, plural
from tensorop_cli.jobs.compare import Compared, ComparedPair

Fact = tuple[str | Text, str]

_MOST_MATCHES_LISTED = 20
_MOST_MISMATCHES_LISTED = 200
_MOST_BINS = 7
_BAR_WIDTH = 30


def report(compared: Compared) -> Report:
    tensors = compared.tensors
    if tensors[0].key is None:
        yield from _pair_report(tensors[0])
    else:
        yield from _container_report(tensors)
    if compared.plot:
        yield ""
        yield f"wrote {printable(compared.plot)}"


def verdict(match: bool) -> Text:
    return Text("MATCH", "bold green") if match else Text("MISMATCH", "bold red")


def format_error(error: float) -> str:
    return f"{error:,.0f}" if 100 <= error < 1e7 else f"{error:#.3g}"


def mismatch_counts(found: Figures) -> str:
    counts = f"{found.mismatches:,} of {plural(found.elements, 'element')}"
    share = found.mismatches / found.elements
    return f"{counts} ({format_share(share)})" if 1e-4 <= share < 0.995 else counts


def non_finite_facts(found: Figures) -> Iterator[Fact]:
    if count := found.nan_mismatches:
        yield "NaN", f"on one side only in {plural(count, 'element')}"
    if count := found.inf_mismatches:
        yield "infinity", f"disagrees in {plural(count, 'element')}"
    if count := found.shared_nan:
        yield "NaN", f"on both sides in {plural(count, 'element')}, which counts as agreement"


def describe_tolerance(tolerance: Allowed) -> str:
    if tolerance.dtype is None:
        return "nothing: integers must be equal"
    rtol, atol, ulps = tolerance.rtol, tolerance.atol, tolerance.ulps
    terms = [f"{atol:g}"] * bool(atol) + [f"{rtol:g} * |want|"] * bool(rtol)
    ways = [" + ".join(terms)] * bool(terms)
    ways += [f"{ulps:g} ULP of {tolerance.dtype}"] if ulps else []
    text = ", or ".join(ways) or "nothing: the values must be equal"
    if tolerance.source != "default":
        return text
    is_shrunk = tolerance != Tolerance().allowed(tolerance.dtype)
    return f"{text}, the default for {tolerance.dtype}" + " values this small" * is_shrunk


def details(found: Figures) -> Report:
    """The largest errors, their histogram, and the map."""
    kinds = {"absolute": found.max_abs, "relative": found.max_rel, "ULP": found.max_ulp}
    rows = [
        [kind, format_error(each.error), format_index(each.index), *_both_values(each)]
        for kind, each in kinds.items()
        if each
    ]
    if rows:
        yield ""
        yield table(("largest", "error", "at", "got", "want"), rows)
        yield ""
        yield table(("error", "elements", ""), _histogram_rows(found.histogram))
    if found.where and found.elements > 1:
        yield ""
        yield from _map_lines(found.where.map)


def _pair_report(pair: ComparedPair) -> Report:
    assert pair.got and pair.want
    found, sides = pair.figures, {"got": pair.got, "want": pair.want}
    headline = f"{pair.got.ref} {pair.problem}" if pair.problem or not found else _headline(found)
    lines: list[Fact] = [(verdict(pair.match), headline)]
    lines += [("values", f"apart from that: {_headline(found)}")] if found and pair.problem else []
    lines += [("where", found.where.summary)] if found and found.where else []
    lines += [("order", pair.permutation)] if pair.permutation else []
    for name, (ref, layout, _) in sides.items():
        lines.append((name, f"{ref}, {layout.dtype} {format_shape(layout.shape)}"))
    if pair.relative_l2:
        lines.append(("distance", f"{pair.relative_l2:.3g} (relative L2)"))
    if found:
        lines += [*non_finite_facts(found), ("allowed", describe_tolerance(found.tolerance))]
    yield facts(lines)
    yield from details(found) if found else ()


def _headline(found: Figures) -> str:
    if not found.mismatches:
        how = "within tolerance" if found.max_abs else "all equal"
        return f"{plural(found.elements, 'element')}, {how}"
    rows = f", in {found.mismatched_rows:,} of {found.rows:,} rows" * (found.rows != 1)
    return f"{mismatch_counts(found)}{rows}"


def _container_report(tensors: PackedList[ComparedPair]) -> Report:
    failures = sum(not each.match for each in tensors)
    count = plural(len(tensors), "tensor")
    yield facts([(verdict(not failures), f"{failures:,} of {count}" if failures else count)])
    failed = list(islice((each for each in tensors if not each.match), _MOST_MISMATCHES_LISTED))
    listed = tensors if len(tensors) <= _MOST_MATCHES_LISTED else failed
    if rows := [_key_row(each, each.figures) for each in listed if each.figures]:
        yield ""
        yield table(("key", "", "mismatches", "largest error", "relative L2", "where"), rows)
    if problems := [each for each in failed if each.problem]:
        yield ""
        yield facts((verdict(False), f"{each.key} {each.problem}") for each in problems)
    if more := failures - len(failed):
        yield f"and {more:,} more, which only --json lists"
    if first := next((each for each in tensors if each.figures and each.figures.mismatches), None):
        refs = [side.ref for side in (first.got, first.want) if side and side.ref]
        yield ""
        yield f"for detail: {printable_command(['tensorop', 'compare', *refs])}"


def _key_row(pair: ComparedPair, found: Figures) -> list[str | Text]:
    errors = [format_error(found.max_abs.error)] if found.max_abs else []
    errors += ["nan"] * bool(found.nan_mismatches) + ["inf"] * bool(found.inf_mismatches)
    return [
        pair.key or "",
        verdict(pair.match),
        f"{found.mismatches:,} of {found.elements:,}",
        ", ".join(errors) or "0",
        f"{pair.relative_l2:.3g}",
        pair.permutation or (found.where.summary if found.where else ""),
    ]


def _both_values(largest: Largest) -> list[str]:
    """With no more digits than it takes to show the difference."""
    pair = [largest.got, largest.want]
    pair = [complex(*map(float, each)) if isinstance(each, list) else each for each in pair]
    if all(isinstance(each, int) for each in pair):
        return list(map(str, pair))
    if any(isinstance(each, int) and each != float(each) for each in pair):
        return [str(each) if isinstance(each, int) else f"{each:.20g}" for each in pair]
    digits = next((n for n in range(3, 17) if f"{pair[0]:.{n}g}" != f"{pair[1]:.{n}g}"), 16)
    return [f"{each:.{digits + 1}g}" for each in pair]


def _histogram_rows(histogram: list[Decade]) -> Iterator[list[str]]:
    bins = [(each.up_to, each.count) for each in histogram]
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


def _map_lines(grid: ErrorMap) -> Iterator[str]:
    (height, width), rows, columns = grid.cell, grid.rows, grid.columns
    spans = [(top, min(top + height, rows)) for top in range(0, rows, height)]
    labels = [str(top) if end - top == 1 else f"{top}-{end - 1}" for top, end in spans]
    margin = max(4, *map(len, labels))
    yield f"{'rows':<{margin}}  columns 0-{columns - 1} (# most mismatch, + some, . none)"
    for label, (top, end), counts in zip(labels, spans, grid.counts, strict=True):
        sizes = ((end - top) * min(width, columns - left) for left in range(0, columns, width))
        marks = (".+#"[(n > 0) + (2 * n > size)] for n, size in zip(counts, sizes, strict=True))
        yield f"{label:<{margin}}  {''.join(marks)}"
