"""`batch` on many 32 x 768 layernorms, against a shell loop over a NumPy script.

Each job has an input file of its own, and shares a weight and a bias. Every batch is a new process,
so its start-up counts. The loop's jobs cost the same each, so by default a sample of them is timed
and scaled. Ten times the jobs are then run, for the growth in time and in peak memory. Exits 1 if
a target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import h5py
import numpy as np

LEAST_SPEED_UP = 50
MOST_TIME_GROWTH = 12
MOST_MEMORY_GROWTH = 1.1

SCRIPT = """
import sys
import numpy as np
x, weight, bias = map(np.load, sys.argv[1:4])
centred = x - x.mean(-1, keepdims=True)
rstd = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
np.save(sys.argv[4], centred * rstd * weight + bias)
"""
LOOP = 'for i in $(seq 0 $1); do "$0" layernorm.py in/$i.npy w.npy b.npy loop/$i.npy; done'
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
MEASURE = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""
OUTPUTS = {"npy": "out/{}.npy", "hdf5": "out/all.h5:y{}"}


def write_inputs(count):
    rng = np.random.default_rng(0)
    os.mkdir("in")
    for index in range(count):
        np.save(f"in/{index}.npy", rng.standard_normal((32, 768), np.float32))
    for name in ("w", "b"):
        np.save(name, rng.standard_normal(768, np.float32))
    Path("layernorm.py").write_text(SCRIPT)


def time_loop(count):
    os.makedirs("loop", exist_ok=True)
    start = perf_counter()
    subprocess.run(["bash", "-ec", LOOP, sys.executable, str(count - 1)], check=True)
    return perf_counter() - start


def time_batch(output, count, jobs):
    """Seconds, and the peak memory of the largest process in MiB."""
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    line = f"layernorm in/{{0}}.npy --weight w.npy --bias b.npy -o {output.format('{0}')}\n"
    Path("jobs.txt").write_text("".join(map(line.format, range(count))))
    batch = ["batch", "jobs.txt", "--jobs", str(jobs), "--journal", "out/journal", "--quiet"]
    command = [sys.executable, "-c", MEASURE, "-m", "tensorop_cli", *batch]
    os.sync()
    seconds, peak = map(float, subprocess.check_output(command).split())
    check_outputs(output, count)
    return seconds, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def check_outputs(output, count):
    path, _, key = output.format(0).partition(":")
    if key:
        with h5py.File(path) as file:
            written, first = len(file), file[key][()]
    else:
        written, first = len(list(Path("out").glob("*.npy"))), np.load(path)
    assert written == count
    np.testing.assert_allclose(first, np.load("loop/0.npy"), atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="jobs in the smaller batch")
    parser.add_argument("--loop", type=int, default=20, help="how many of them the shell loop runs")
    parser.add_argument("--jobs", type=int, default=1, help="batch's --jobs")
    parser.add_argument("--runs", type=int, default=3, help="of the smaller batch, for a median")
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=list(OUTPUTS))
    args = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(10 * args.count)
        os.sync()
        print(f"{'output':8}{'jobs':>8}{'seconds':>9}{'MiB':>7}{'loop s':>9}{'speed-up':>10}")
        for name in args.outputs:
            runs = []
            # In turn, since a shared machine's speed drifts.
            for _ in range(args.runs):
                loop = time_loop(args.loop) * args.count / args.loop
                runs.append((*time_batch(OUTPUTS[name], args.count, args.jobs), loop))
            seconds, peak, loop = np.median(runs, axis=0)
            row = f"{name:8}{args.count:8,}{seconds:9.2f}{peak:7.1f}"
            print(f"{row}{loop:9.1f}{loop / seconds:9.1f}x", flush=True)
            more_seconds, more_peak = time_batch(OUTPUTS[name], 10 * args.count, args.jobs)
            print(f"{name:8}{10 * args.count:8,}{more_seconds:9.2f}{more_peak:7.1f}")
            print(f"{name:8}{'growth':>8}{more_seconds / seconds:8.1f}x{more_peak / peak:6.2f}x")
            if more_seconds / seconds > MOST_TIME_GROWTH:
                missed.append(f"{name}: time grew more than {MOST_TIME_GROWTH}x")
            # The loop writes NPY, and jobs that wait for an HDF5 file's next copy take some memory.
            if name == "npy" and loop / seconds < LEAST_SPEED_UP:
                missed.append(f"{name}: less than {LEAST_SPEED_UP}x the loop's speed")
            if name == "npy" and more_peak / peak > MOST_MEMORY_GROWTH:
                missed.append(f"{name}: memory grew more than {MOST_MEMORY_GROWTH}x")
    sys.exit("\n".join(f"missed, {text}" for text in missed) or 0)


if __name__ == "__main__":
    main()
