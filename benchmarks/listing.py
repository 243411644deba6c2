"""`tensorop inspect` against `h5ls -r`, on an HDF5 file of 100,000 datasets.

Half are contiguous and half are compressed. Both commands run as processes, on a file in the page
cache. h5ls gives names and shapes only.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import h5py
import numpy as np

GROUPS, MEMBERS = 1000, 100
COMMANDS = {
    "h5ls -r": ["h5ls", "-r"],
    "tensorop inspect": [sys.executable, "-m", "tensorop_cli", "inspect"],
}


def write_input(path):
    with h5py.File(path, "w") as file:
        group = file.create_group("step0")
        for n in range(MEMBERS):
            packed = {"compression": "gzip"} if n % 2 else {}
            group.create_dataset(f"t{n}", data=np.zeros((4, n + 1), "f4"), **packed)
        for n in range(1, GROUPS):
            file.copy(group, f"step{n}")


def time_listing(command, path):
    start = perf_counter()
    listed = subprocess.run([*command, path], check=True, capture_output=True).stdout
    assert listed.count(b"\n") > GROUPS * MEMBERS
    return perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_input(path := Path(folder, "many.h5"))
        seconds = {name: time_listing(command, path) for name, command in COMMANDS.items()}
    for name, taken in seconds.items():
        print(f"{name:18}{taken:6.2f} s{taken / seconds['h5ls -r']:6.2f}x")


if __name__ == "__main__":
    main()
