"""The in-memory benchmark's results file, its summary and its chart."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from kernel_cases import CASES, DTYPES, Case

PEERS = ("PyTorch", "ONNX Runtime", "NumPy")
TARGET_LEAD = 0.9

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
            writer.writerow({"case": each.case.title} | {k: f"{v:.2f}" for k, v in row.items()})


def _lead(each: Measured) -> float:
    return each.lead


def _against_torch(each: Measured) -> float:
    return each.against("PyTorch")


# Each line's title, a pattern for the titles of its cases, and its ratio.
_SUMMARY: tuple[tuple[str, str, Callable[[Measured], float]], ...] = (
    ("Every case, against the fastest peer", "", _lead),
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
)


def summary(results: Results) -> Iterator[tuple[str, ...]]:
    yield "Speed", "cases", "geometric mean", "median", "least"
    for title, pattern, ratio in _SUMMARY:
        if ratios := [ratio(each) for name, each in results.items() if re.search(pattern, name)]:
            figures = (f"{of(ratios):.2f}x" for of in (geometric_mean, median, min))
            yield title, str(len(ratios)), *figures


def misses(results: Results) -> Iterator[tuple[str, ...]]:
    yield f"Below {TARGET_LEAD}x", "lead", "fastest peer", "share of a copy's speed"
    for title, each in results.items():
        if each.lead < TARGET_LEAD:
            yield title, f"{each.lead:.2f}x", each.fastest_peer, f"{each.share_of_copy:.0%}"


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 9), layout="constrained")
    panels = {"Forward": ("forward",), "Gradients and p-norms": ("backward", "p-norm")}
    for axes, (title, families) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        shown = [each for each in results.values() if each.case.family in families]
        by_op = sorted(shown, key=lambda each: (each.case.family, each.case.op))
        names = list(dict.fromkeys(each.case.name for each in by_op))
        for dtype, marker in zip(DTYPES, "os^", strict=True):
            own = [each for each in shown if each.case.dtype == dtype]
            rows = [names.index(each.case.name) for each in own]
            axes.plot([each.lead for each in own], rows, marker, label=dtype, alpha=0.8)
        axes.axvline(1, color="black", linewidth=1)
        axes.axvspan(0.4, TARGET_LEAD, color="red", alpha=0.08, label=f"below {TARGET_LEAD}x")
        axes.set_xscale("log")
        ticks = (0.5, 1, 2, 4, 8, 16)
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set_yticks(range(len(names)), names)
        axes.set(title=title, xlim=(0.4, None), ylim=(len(names), -1))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.supxlabel("tensorop's speed, against the fastest of PyTorch, ONNX Runtime and NumPy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
