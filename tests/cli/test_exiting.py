"""A real process ends with its own exit code, whatever it holds or lacks."""

import subprocess

import h5py
import pytest
from process_support import TENSOROP


def test_an_error_that_holds_hdf5_handles(tmp_path):
    layout = h5py.VirtualLayout((4, 8), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "a", (4, 8))
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    done = subprocess.run([*TENSOROP, "norm", tmp_path / "v.h5"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "gone.h5" in done.stderr


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&-"])
def test_a_closed_stream(closing):
    command = ["bash", "-c", f'"$@" {closing}', "-", *TENSOROP, "norm", "f32[2,3]"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
