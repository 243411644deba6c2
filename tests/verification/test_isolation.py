"""`verify` on kernels that crash, hang or are slow."""

import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tensorop_cli.testing import verify
from tensorop_cli.verification import isolation

KERNELS = """
import ctypes, os, time
import numpy as np

def sound(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)

def on_three_axes(act):
    def kernel(x):
        if x.ndim == 3:
            act()
        return sound(x)
    return kernel

def spin():
    while True:
        pass

segfaults = on_three_axes(lambda: ctypes.memset(8, 0, 8))
aborts = on_three_axes(os.abort)
exits = on_three_axes(lambda: os._exit(0))
spins = on_three_axes(spin)
sleeps = on_three_axes(lambda: time.sleep(100))

def always(x):
    os.write(1, b"chatter")
    os._exit(0)
"""
FEW = {"dtypes": ["f32"], "widths": [4], "max_elements": 300}
FLAGS = ["--dtype", "f32", "--width", "4", "--max-elements", "300"]


@pytest.fixture
def kernels(cli):
    Path("k.py").write_text(KERNELS)
    return runpy.run_path("k.py")


def outcomes(record):
    return {each["name"]: each["reason"] for each in record["tried"] if each["reason"]}


@pytest.mark.parametrize(
    ("name", "how"), [("segfaults", "signal 11"), ("aborts", "signal 6"), ("exits", "code 0")]
)
def test_a_crash_is_reported_with_its_input(cli, kernels, name, how):
    done = cli("verify", "softmax", f"k.py:{name}", *FLAGS, "--json", "-o", "f.npz")
    assert done.code == 1 and Path("f.npz").exists()
    for record in done.record, verify("softmax", kernels[name], **FEW).record:
        assert outcomes(record) == {"f32 rank 3": "crashed"} and how in str(record["causes"])
        assert record["findings"][0]["inputs"]["x"]["shape"] == [2, 2, 4]
        assert record["tried"][-1]["outcome"] == "ok"


def test_the_hunt_stops_when_every_input_crashes(cli, kernels, capfd):
    done = cli("verify", "softmax", "k.py:always", *FLAGS, "--junit", "j.xml")
    assert done.code == 1 and "3 failed" in done.stdout and "stops after 3" in done.stdout
    assert {case[0].tag for case in ElementTree.parse("j.xml").iter("testcase")} == {
        "failure",
        "skipped",
    }
    assert not capfd.readouterr().out


def test_a_crash_while_loading_is_an_error(cli):
    Path("k.py").write_text("import os; os._exit(0)")
    done = cli("verify", "softmax", "k.py:f")
    assert done.code == 2 and "exited with code 0" in done.stderr


def test_a_crash_as_the_process_ends_counts(cli):
    Path("k.py").write_text(f"{KERNELS}\nimport atexit; atexit.register(os.abort)")
    done = cli("verify", "softmax", "k.py:sound", *FLAGS)
    assert done.code == 1 and "1 failed" in done.stdout and "as it ended" in done.stdout


def test_a_crash_that_does_not_happen_again_still_counts(kernels):
    def kernel(x):
        if not os.path.exists("once"):
            Path("once").touch()
            os.abort()
        return kernels["sound"](x)

    assert verify("softmax", kernel, **FEW).causes[0].id == "crashed"


@pytest.mark.parametrize(("name", "by_name"), [("sleeps", 1), ("sleeps", 0), ("spins", 0)])
def test_a_hang_ends(kernels, name, by_name):
    report = verify("softmax", f"k.py:{name}" if by_name else kernels[name], timeout=1.5, **FEW)
    assert outcomes(report.record) == {"f32 rank 3": "timed-out"} and not report.match


def test_a_slow_kernel_passes_on_what_there_was_time_for(kernels):
    def slow(x):
        time.sleep(0.05)
        return kernels["sound"](x)

    report = verify("softmax", slow, dtypes=["f32", "f64"], timeout=0.8, isolate=False)
    record = report.record
    assert report.match and "the timeout of 0.8 s was reached" in str(report)
    assert [each["name"] for each in record["tried"][:2]] == ["f32 probe plain", "f64 probe plain"]
    assert "f32 rows 65539" in record["left_out"] and "untried" in record["warnings"][0]


def test_a_kernel_whose_threads_a_fork_lacks_passes(kernels, monkeypatch):
    monkeypatch.setattr(isolation, "STALL_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert verify("softmax", lambda x: pool.submit(kernels["sound"], x).result(), **FEW)


def test_a_crash_is_caught_after_pytorch_has_started_its_threads():
    torch = pytest.importorskip("torch")

    def kernel(x):
        torch.ones(1 << 17).exp()
        return x.softmax(-1) if x.dim() != 3 else os.abort()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        kernel(torch.ones(1))
        report = verify("softmax", kernel, framework="torch", **FEW)
    finally:
        torch.set_num_threads(threads)
    assert outcomes(report.record) == {"f32 rank 3": "crashed"}


def test_without_isolation_the_input_is_still_named(kernels):
    code = "import k; from tensorop_cli.testing import verify\n"
    code += f"verify('softmax', k.aborts, isolate=False, **{FEW})"
    done = subprocess.run([sys.executable, "-X", "faulthandler", "-c", code], capture_output=True)
    assert b"during or after the input f32 rank 3" in done.stderr
    assert b"in the input f32 rank 3" in done.stderr
