"""tensorop beside PyTorch, ONNX Runtime, NumPy and a copy, in one run. Prints Markdown.

python benchmarks/speed.py [--only REGEX] [--kernel avx2] [--chart FILE.png]
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from statistics import geometric_mean

import processes
from kernel_cases import CASES, DTYPES
from kernel_timing import PEERS, Measured, measure

# Without these, every output takes fresh pages, and the peers look four times slower.
_REUSE_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases such as 'f32 rmsnorm', or 'files'")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--chart", type=Path, help="draw the in-memory results")
    parser.add_argument("--folder", type=Path, help="for the files, which need 40 GiB")
    options = parser.parse_args()
    if not _REUSE_PAGES.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | _REUSE_PAGES)

    cases = [case for case in CASES if re.search(options.only, f"{case.dtype} {case.name}")]
    if cases:
        results = print_cases(measure(case, options.threads, options.kernel) for case in cases)
        print_summary(results)
        if options.chart:
            draw(results, options.chart)
    if re.search(options.only, "files"):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print_processes(Path(folder))


def print_cases(measured: Iterable[Measured]) -> list[Measured]:
    libraries, results = ("tensorop", *PEERS), []
    print_header("Case: ms (largest error in ULP)", "copy", *libraries, "lead")
    for each in measured:
        cells = [
            f"{each.seconds[name] * 1e3:.1f} ({_ulps(each.ulps[name])})"
            if name in each.ulps
            else ""
            for name in libraries
        ]
        copy = f"{each.seconds['copy'] * 1e3:.1f}"
        print_row(_title(each), copy, *cells, f"{each.lead:.2f}")
        results.append(each)
    return results


def print_summary(results: list[Measured]) -> None:
    norms = [each for each in results if each.case.family == "p-norm"]
    others = [each for each in results if each.case.family != "p-norm"]
    forward = [e for e in results if (e.case.family, e.case.dtype) == ("forward", "f32")]
    ratios = {
        "Normalisations, against the fastest peer": [(e.lead, e) for e in others],
        "p-norms, against PyTorch": [(e.seconds["PyTorch"] / e.own, e) for e in norms],
        "p-norms, against the fastest peer": [(e.lead, e) for e in norms],
        "float32 forward, against the copy": [(e.share_of_copy, e) for e in forward],
        "float32 forward, against NumPy": [(e.seconds["NumPy"] / e.own, e) for e in forward],
    }
    print_header("Speed", "geometric mean", "least")
    for title, pairs in ratios.items():
        if pairs:
            least, where = min(pairs, key=lambda pair: pair[0])
            mean = geometric_mean(ratio for ratio, _ in pairs)
            print_row(title, f"{mean:.2f}x", f"{least:.2f}x ({_title(where)})")


def print_processes(folder: Path) -> None:
    print_header("Whole process", "seconds", "peak MiB", "peer", "its seconds", "time ratio")
    for each in chain(
        processes.start_up(folder),
        processes.streaming(folder, 2, ("NPY", "HDF5", "one row")),
        processes.permuting(folder),
        processes.streaming(folder, 20, ("NPY",)),
    ):
        ours, theirs = each.seconds, each.peer_seconds
        figures = f"{ours:.2f}", f"{each.peak_mib:.0f}", each.peer, f"{theirs:.2f}"
        print_row(each.job, *figures, f"{ours / theirs:.2f}")


def draw(results: list[Measured], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(each.case.name for each in results))
    figure = Figure(figsize=(7, 1 + len(names) / 4.5), layout="constrained")
    axes = figure.subplots()
    for dtype, marker in zip(DTYPES, "os^", strict=True):
        own = [each for each in results if each.case.dtype == dtype]
        rows = [names.index(each.case.name) for each in own]
        axes.plot([each.lead for each in own], rows, marker, label=dtype, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="tensorop's speed, against the fastest peer", ylim=(len(names), -1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path, dpi=100)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _title(each: Measured) -> str:
    return f"{each.case.dtype} {each.case.name}"


def _ulps(error: float) -> str:
    return f"{error:.2f}" if error < 10 else f"{error:,.0f}"


if __name__ == "__main__":
    main()
