"""Run a command many times, each in a real process that gets a signal at another point of it.

    python stop_midway.py SIGNAL TRIALS ARG...

Trial N runs in `trial-N`, a copy of the folder `before`, and its standard error goes to
`trial-N.err`. The points are spread over the lines that the store runs, from its first to its
last. Prints the exit codes as JSON. Forking saves each trial the imports.
"""

import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import h5py  # noqa: F401

from tensorop_cli import formats, store, tensors
from tensorop_cli.cli.main import main, run
from tensorop_cli.formats.base import indexes

STORE = tuple(os.path.dirname(package.__file__) for package in (store, formats, tensors))
OPENED_THE_OUTPUT = "transaction.py"


def trace(at_new_line):
    """Calls `at_new_line` with the count of the store's lines met since the output began."""
    met = set()

    def on_line(frame, event, _):
        place = (frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and place not in met and (met or place[0].endswith(OPENED_THE_OUTPUT)):
            met.add(place)
            at_new_line(len(met))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(STORE) else None)
    return met


def count_points(argv):
    # The first run imports what the command needs, whose lines the trials will not meet.
    for folder in ("warm", "whole"):
        os.chdir(shutil.copytree("before", folder, symlinks=True))
        met = trace(lambda _: None)
        assert run(argv) == 0
        sys.settrace(None)
        os.chdir("..")
    return len(met)


def trial(folder, number, point):
    shutil.copytree("before", folder, symlinks=True)
    if (child := os.fork()) == 0:
        os.dup2(os.open(f"{folder}.err", os.O_WRONLY | os.O_CREAT), 2)
        os.chdir(folder)
        trace(lambda count: count == point and os.kill(os.getpid(), number))
        try:
            main()
        except SystemExit as finished:
            os._exit(finished.code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    _, name, trials, *argv = sys.argv
    # A file's age decides whether its index is kept, and every trial must meet the same lines.
    indexes.time = SimpleNamespace(time_ns=lambda: 0)
    sys.argv[1:] = argv = [*argv, "--quiet", "--threads", "1"]
    last = count_points(argv)
    points = sorted({round(last * (n + 1) / int(trials)) or 1 for n in range(int(trials))})
    codes = [trial(f"trial-{n}", signal.Signals[name], point) for n, point in enumerate(points)]
    print(json.dumps(codes))
