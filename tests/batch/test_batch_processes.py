"""Batches as real processes: side by side, fed through a pipe, interrupted and killed."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from batch_support import batch, contents, outcomes, save_inputs, start, wait_until, write_lines


def pipeline(count):
    for n in range(count):
        yield f"layernorm x.npy --eps {n + 1} -o y{n}.npy"
        yield f"norm y{n}.npy -o out.h5:n/{n}"


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_batch_resumes_to_the_files_of_an_unbroken_one(cli, monkeypatch):
    os.mkdir("killed")
    monkeypatch.chdir("killed")
    save_inputs("x")
    write_lines(pipeline(120))
    shutil.copytree(".", "../unbroken")
    for flags, reached in ((["--jobs", "2"], "y10.npy"), (["--resume"], "y60.npy")):
        with start("batch", "jobs.txt", *flags) as process:
            wait_until(lambda name=reached: os.path.exists(name))
            workers = workers_of(process)
            process.kill()
        assert len(workers) == (2 if "--jobs" in flags else 0)
        wait_until(lambda workers=workers: all(map(is_gone, workers)))
    code, records = batch(cli, None, "--resume")
    assert code == 0
    assert set(outcomes(records)) == {"done", "ok"}
    assert outcomes(records)[:120:2] == ["done"] * 60
    monkeypatch.chdir("../unbroken")
    assert batch(cli, None)[0] == 0
    assert contents("../killed") == contents()


@pytest.fixture
def fed(cli):
    """A batch on two processes, and a function that sends it a line and reads the record."""
    save_inputs("x")
    with start("batch", "-", "--json", "--jobs", "2", stdin=subprocess.PIPE) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield process, ask
        process.kill()


def test_a_pipe_is_answered_line_by_line_and_ctrl_c_leaves_nothing(fed):
    process, ask = fed
    for key in "ab":
        assert ask(f"norm x.npy -o out.h5:{key}")["status"] == "ok"
        assert f"out.h5:{key}" in contents()
    workers = workers_of(process)
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(60), process.stderr.read()) == (130, "error: interrupted\n")
    assert workers and all(map(is_gone, workers))
    assert sorted(os.listdir()) == [".tensorop-stdin.journal", "out.h5", "x.npy"]


def test_a_process_that_dies_fails_its_own_job_alone(fed):
    process, ask = fed
    ask("norm x.npy")
    (worker,) = workers_of(process)
    print("norm x.npy --repeat 100000000 -o a.npy", file=process.stdin, flush=True)
    wait_until(lambda: any(each.path.endswith("x.npy") for each in worker.open_files()))
    worker.kill()
    assert "killed by signal 9" in json.loads(process.stdout.readline())["error"]["message"]
    assert ask("norm x.npy -o b.npy")["status"] == "ok"
    process.stdin.close()
    assert process.wait(60) == 3
    assert sorted(os.listdir()) == [".tensorop-stdin.journal", "b.npy", "x.npy"]


def test_names_keep_their_bytes_in_an_ascii_locale(cli):
    save_inputs("x")
    Path("jobs.txt").write_bytes("\ufeffnorm x.npy -o größe.npy -o out.h5:größe".encode())
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with start("batch", "jobs.txt", env=os.environ | locale) as process:
        assert process.communicate()[1] == ""
    assert {"größe.npy", "out.h5:größe"} <= set(contents())


def test_a_terminal_gets_a_progress_bar_and_a_summary(cli):
    save_inputs("x")
    write_lines(["norm x.npy", "norm absent.npy"])
    screen, terminal = os.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    with start("batch", "jobs.txt", stdout=terminal, stderr=terminal, env=environment) as process:
        shown = b""
        while b"1 ok, 1 failed" not in shown:
            shown += os.read(screen, 65536)
        assert process.wait(60) == 2
    os.close(screen)
    os.close(terminal)
    assert b"2/2" in shown
    assert b"failed: line 2" in shown
