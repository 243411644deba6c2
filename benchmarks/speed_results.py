"""The in-memory benchmark's results file, its summary and its chart."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from kernel_cases import CASES, DTYPES, ROWS, WIDTH, Case

PEERS = ("PyTorch", "ONNX Runtime", "NumPy")
SLOW_LEAD = 0.9

_LIBRARIES = ("tensorop", *PEERS)


class Measured(NamedTuple):
    case: Case
    seconds: dict[str, float]
    ulps: dict[str, float]

    def against(self, name: str) -> float:
        return self.seconds[name] / self.seconds["tensorop"]

    @property
    def fastest_peer(self) -> str:
        return min((name for name in PEERS if name in self.seconds), key=self.against)

    @property
    def lead(self) -> float:
        """How many times faster tensorop is than the fastest peer."""
        return self.against(self.fastest_peer)

    @property
    def share_of_copy(self) -> float:
        """Bytes a second, against the copy's. A copy, like a forward pass, moves x twice."""
        tensors_moved = {"forward": 2, "backward": 3, "p-norm": 1}[self.case.family]
        tensors_moved += 2 * bool(self.case.more)
        return tensors_moved / 2 * self.against("copy")


Results = dict[str, Measured]
"""By the case's title."""


def read(path: Path) -> Results:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = {row["case"]: row for row in csv.DictReader(file)}
    return {
        case.title: Measured(
            case,
            {n: float(row[f"{n} ms"]) / 1e3 for n in ("copy", *_LIBRARIES) if row[f"{n} ms"]},
            {n: float(row[f"{n} ULP"]) for n in _LIBRARIES if row[f"{n} ULP"]},
        )
        for case in CASES
        if (row := rows.get(case.title))
    }


def write(results: Results, path: Path) -> None:
    times = [f"{name} ms" for name in ("copy", *_LIBRARIES)]
    columns = ["case", "lead", "share of copy", *times, *(f"{name} ULP" for name in _LIBRARIES)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for each in (results[case.title] for case in CASES if case.title in results):
            row = {"lead": each.lead, "share of copy": each.share_of_copy}
            row |= {f"{name} ms": seconds * 1e3 for name, seconds in each.seconds.items()}
            row |= {f"{name} ULP": error for name, error in each.ulps.items()}
            cells = {k: f"{v:.{4 if v < 1 and k in times else 2}f}" for k, v in row.items()}
            writer.writerow({"case": each.case.title} | cells)


def _lead(each: Measured) -> float:
    return each.lead


def _against_torch(each: Measured) -> float:
    return each.against("PyTorch")


# Each line's title, a pattern for the titles of its cases, and its ratio.
_SUMMARY: tuple[tuple[str, str, Callable[[Measured], float]], ...] = (
    ("Every case of 100 MB, against the fastest peer", "", _lead),
    ("Layernorm, rmsnorm and groupnorm", "(layer|rms|group)norm", _lead),
    ("Batchnorm and instancenorm", "(batch|instance)norm", _lead),
    ("Softmax, logsoftmax and normalize", "softmax|normalize", _lead),
    ("p-norms", " norm ", _lead),
    ("Layernorm and groupnorm, against PyTorch", "(layer|group)norm (?!resid)", _against_torch),
    ("Their gradients, against PyTorch", "(layer|group)norm-backward (?!resid)", _against_torch),
    ("Layernorm with a residual, against PyTorch", "layernorm resid", _against_torch),
    ("Rmsnorm with a residual, against PyTorch", "rmsnorm resid", _against_torch),
    (
        "Float32 layernorm, rmsnorm and groupnorm, against the copy",
        "f32 (layer|rms|group)norm ",
        lambda each: each.share_of_copy,
    ),
    (
        "The same in half precision",
        "f16 (layer|rms|group)norm ",
        lambda each: each.share_of_copy,
    ),
    ("Half-precision softmax of rows", "f16 softmax width", lambda each: each.share_of_copy),
)


def summary(results: Results) -> Iterator[tuple[str, ...]]:
    yield "Speed", "cases", "geometric mean", "median", "least"
    lines = {
        f"{rows:,} rows, against PyTorch": [
            _against_torch(each) for each in results.values() if each.case.rows == rows
        ]
        for rows in ROWS
    }
    for title, pattern, ratio in _SUMMARY:
        lines[title] = [ratio(each) for name, each in _large(results) if re.search(pattern, name)]
    for title, ratios in lines.items():
        if ratios:
            figures = (f"{of(ratios):.2f}x" for of in (geometric_mean, median, min))
            yield title, str(len(ratios)), *figures


def _large(results: Results) -> list[tuple[str, Measured]]:
    return [(title, each) for title, each in results.items() if each.case.rows is None]


def misses(results: Results) -> Iterator[tuple[str, ...]]:
    yield f"Below {SLOW_LEAD}x", "lead", "fastest peer", "share of a copy's speed"
    for title, each in _large(results):
        if each.lead < SLOW_LEAD:
            yield title, f"{each.lead:.2f}x", each.fastest_peer, f"{each.share_of_copy:.0%}"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 11), layout="constrained")
    panels = figure.subplot_mosaic("ab;cb;cd", height_ratios=(9, 22, 11))
    large = sorted((each for _, each in _large(results)), key=lambda m: (m.case.family, m.case.op))
    sized = sorted((m for m in results.values() if m.case.rows), key=lambda m: m.case.rows or 0)
    title = f"Rows of {WIDTH:,}, against PyTorch"
    _panel(panels["a"], title, sized, _against_torch)
    for key, family in zip("cbd", ("forward", "backward", "p-norm"), strict=True):
        shown = [each for each in large if each.case.family == family]
        _panel(panels[key], f"100 MB, {family}", shown, _lead)
    figure.supxlabel(
        "tensorop's speed. At 100 MB, against the fastest of PyTorch, ONNX Runtime and NumPy."
    )
    figure.legend(*panels["a"].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def _panel(
    axes: Any, title: str, shown: list[Measured], ratio: Callable[[Measured], float]
) -> None:
    names = list(dict.fromkeys(each.case.name for each in shown))
    for dtype, marker in zip(DTYPES, "os^", strict=True):
        own = [each for each in shown if each.case.dtype == dtype]
        rows = [names.index(each.case.name) for each in own]
        axes.plot(list(map(ratio, own)), rows, marker, label=dtype, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = (0.5, 1, 2, 4, 8, 16)
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlim=(0.4, None), ylim=(len(names), -1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
