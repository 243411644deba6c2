"""tensorop beside PyTorch, ONNX Runtime, NumPy and a copy.

Each case that is measured replaces its row in the results file. The summary, in Markdown, is of
that whole file.
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import processes
import speed_results
from kernel_cases import CASES
from kernel_timing import measure

# Without these, every output takes fresh pages, and the peers look four times slower.
_REUSE_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases such as 'f32 rmsnorm', or 'files'")
    parser.add_argument("--resume", action="store_true", help="skip the cases that have a result")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--results", type=Path, help="speed.csv, or speed_KERNEL.csv, beside this")
    parser.add_argument("--chart", type=Path, help="draw the in-memory results")
    parser.add_argument("--folder", type=Path, help="for the files, which need 40 GiB")
    options = parser.parse_args()
    if not _REUSE_PAGES.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | _REUSE_PAGES)

    name = "speed.csv" if options.kernel == "auto" else f"speed_{options.kernel}.csv"
    path = options.results or Path(__file__).with_name(name)
    results = speed_results.read(path)
    for case in CASES:
        if re.search(options.only, case.title) and not (options.resume and case.title in results):
            results[case.title] = measured = measure(case, options.threads, options.kernel)
            speed_results.write(results, path)
            print(f"{case.title}: {measured.lead:.2f}x", file=sys.stderr)
    # Read again, so that the summary is of the figures as the file rounds them.
    results = speed_results.read(path)
    print_table(speed_results.summary(results))
    print_table(speed_results.misses(results))
    if options.chart:
        speed_results.draw(results, options.chart)
    if re.search(options.only, "files"):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print_table(whole_processes(Path(folder)))


def whole_processes(folder: Path) -> Iterator[tuple[str, ...]]:
    yield "Whole process", "seconds", "peak MiB", "peer", "its seconds", "time ratio"
    for each in chain(
        processes.start_up(folder),
        processes.streaming(folder, 2, ("NPY", "HDF5", "one row")),
        processes.permuting(folder),
        processes.streaming(folder, 20, ("NPY",)),
    ):
        ours, theirs = each.seconds, each.peer_seconds
        figures = f"{ours:.2f}", f"{each.peak_mib:.0f}", each.peer, f"{theirs:.2f}"
        yield each.job, *figures, f"{ours / theirs:.2f}"


def print_table(rows: Iterable[tuple[str, ...]]) -> None:
    """The first row is the header."""
    print()
    for index, cells in enumerate(rows):
        print(f"| {' | '.join(cells)} |", flush=True)
        if index == 0:
            print("|---" * len(cells) + "|")


if __name__ == "__main__":
    main()
