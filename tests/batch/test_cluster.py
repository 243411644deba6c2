"""Ops and batches on a real Dask scheduler and worker processes, on loopback."""

import io
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import h5py
import numpy as np
import oracle
import psutil
import pytest
from batch_support import batch, contents, load, normal, outcomes, save_inputs, wait_until

from tensorop_cli.engine.executors import cluster as cluster_module
from tensorop_cli.engine.executors import dask as dask_executor

distributed = pytest.importorskip("distributed")

SMALL = ("--memory", "1MiB")


class Site:
    """The commands of the manual, run in a folder that is not the jobs' own."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", "address.json")
        file = str(folder / "address.json")
        self.client = distributed.Client(scheduler_file=file, set_as_default=False, timeout=60)
        self.address = self.client.scheduler.address

    def staff(self, count):
        for _ in range(count - len(self.client.nthreads())):
            self._start("worker", self.address, "--nthreads", "1", "--no-nanny")
        wait_until(lambda: len(self.client.nthreads()) == count)

    def close(self):
        self.client.close(timeout=5)
        for process in self.processes:
            process.kill()
            process.wait()

    @contextmanager
    def altered(self, module, name, value):
        """Changes one worker, whose address is given. `value` takes what it replaces."""

        def change():
            owner = __import__(module, fromlist=[name])
            owner.kept = getattr(owner, name)
            setattr(owner, name, value(owner.kept))

        def restore():
            owner = sys.modules[module]
            setattr(owner, name, owner.kept)

        worker = min(self.client.nthreads())
        self.client.run(change, workers=[worker])
        try:
            yield worker
        finally:
            if worker in self.client.nthreads():
                self.client.run(restore, workers=[worker])

    def _start(self, *words):
        private = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *words, *private]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("cluster"))
    yield site
    site.close()


@pytest.fixture
def site(running):
    running.staff(2)
    return running


def killer():
    """The worker dies once it has done the work, and before it has answered.

    Dask sends a nested function as code. The workers cannot import this file.
    """

    def dying(function):
        def call(*arguments):
            function(*arguments)
            os.kill(os.getpid(), 9)

        return call

    return dying


CASES = {
    "whole rows": ("layernorm", (96, 500), {"weight": (500,), "bias": (500,)}, {}),
    "long rows": ("layernorm", (2, 40_000), {"weight": (40_000,)}, {}),
    "groups": ("groupnorm", (1, 60, 200, 4), {"weight": (4,)}, {"groups": 2, "format": "nhwc"}),
    "gradients": ("layernorm_backward", (96, 500), {"dy": (96, 500), "weight": (500,)}, {}),
    "long gradients": (
        "rmsnorm_backward",
        (1, 20_000),
        {"dy": (1, 20_000), "weight": (20_000,)},
        {},
    ),
    "columns": ("norm", (9000, 8), {}, {"p": 3, "dim": 0}),
    "everything": ("norm", (200, 300), {}, {"dim": "all"}),
}


@pytest.mark.parametrize("name", CASES)
def test_tiles_on_a_cluster_keep_the_promise_and_the_local_bits(cli, site, name):
    op, shape, sides, flags = CASES[name]
    x = normal(*shape) + np.float32(1e4)
    arrays = {side: normal(*size, seed=len(side)) for side, size in sides.items()}
    with h5py.File("in.h5", "w") as file:
        file.update({"x": x, **arrays})
    words = [op.replace("_", "-"), "in.h5:x", *SMALL, "--json"]
    for flag, value in (flags | {side: f"in.h5:{side}" for side in sides}).items():
        words += [f"--{flag}", value]
    record = cli(*words, "--scheduler", site.address, "-o", "far.zarr", "-o", "far.h5").record
    assert record["cluster"] == {"scheduler": site.address, "workers": 2}
    assert record["plans"][0]["tiles"] > 2
    assert cli(*words, "-o", "near.h5").code == 0
    for output, want in oracle.expect(op, x, **arrays, **flags).items():
        for far in (load(f"far.zarr:{output}"), load(f"far.h5:{output}")):
            oracle.assert_accurate(far, want, output)
            assert far.tobytes() == load(f"near.h5:{output}").tobytes()


def test_workers_read_the_files_and_write_zarr_themselves(cli, site, monkeypatch):
    (x,) = save_inputs("x", shape=(64, 1000))
    for method in ("flat.FileStorage.read", "chunked.ChunkedStorage.write"):
        monkeypatch.setattr(f"tensorop_cli.tensors.{method}", None)
    flags = ("--scheduler", site.address, *SMALL)
    assert cli("layernorm", "x.npy[::-1]", *flags, "-o", "out.zarr:y").code == 0
    assert cli("reshape", "out.zarr:y", "--to", "8,8,1000", *flags, "-o", "out.zarr:r").code == 0
    y = load("out.zarr:r").reshape(64, 1000)
    oracle.assert_accurate(y, oracle.expect("layernorm", x[::-1])["y"])


def test_pipes_archives_and_a_chains_scratch_travel_with_the_work(cli, site):
    x, weight, piped = normal(100, 300), normal(100), io.BytesIO()
    np.save(piped, x)
    np.savez_compressed("w.npz", w=weight)
    steps = ("permute --dims 1,0", "rmsnorm --weight w.npz")
    flags = ("--scheduler", site.address, *SMALL, "-o", "-")
    outcome = cli("chain", "-", *steps, *flags, stdin=piped.getvalue())
    y = np.load(io.BytesIO(outcome.stdout.encode(errors="surrogateescape")))
    oracle.assert_accurate(y, oracle.expect("rmsnorm", x.T, weight=weight)["y"])


LINES = [
    *(f"layernorm x.npy --eps {n + 1} -o out.h5:y{n} -o mean=m{n}.npy" for n in range(6)),
    *(f"norm 'out.h5:y{n}[1:]' -o out.zarr:n{n}" for n in range(6)),
    "compare m0.npy m1.npy",
    "norm absent.npy -o lost.npy",
    "norm lost.npy",
    "norm x.npy -o m0.npy",
]


def assert_batch_is_as_at_home(cli, monkeypatch, address):
    results = []
    for folder, flags in (("near", ()), ("far", ("--scheduler", address))):
        os.mkdir(folder)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            save_inputs("x")
            code, records = batch(cli, LINES, *flags)
            for record in records:
                record.pop("timing", None)
                record.get("error", {}).pop("hint", None)
            results.append((code, records, contents()))
    assert results[1] == results[0]
    assert outcomes(records) == ["ok"] * 13 + ["error", "input_failed", "error"]


def test_a_batch_gives_the_same_records_and_files_on_a_cluster(cli, site, monkeypatch):
    assert_batch_is_as_at_home(cli, monkeypatch, site.address)
    monkeypatch.chdir("far")
    _, records = batch(cli, None, "--resume", "--scheduler", site.address)
    assert outcomes(records)[:12] == ["done"] * 12


@pytest.mark.parametrize("words", [("norm", "x.npy", "-o", "y.zarr"), ("batch", "-")], ids=str)
@pytest.mark.parametrize("fault", ["version", "input", "output"])
def test_an_unfit_worker_is_named_before_any_work(cli, site, monkeypatch, words, fault):
    def blind_to(part):
        return lambda stamp_of: lambda path: None if part in path else stamp_of(path)

    module = "tensorop_cli.engine.executors.cluster"
    change, complaint = {
        "version": (
            ("tensorop_cli.core.version", "VERSION", lambda _: "0.0.1"),
            "has tensorop 0.0.1",
        ),
        "input": ((module, "stamp_of", blind_to("x.npy")), f"cannot see {os.getcwd()}/x.npy"),
        "output": ((module, "stamp_of", blind_to(".tensorop-tmp")), "cannot see the folder"),
    }[fault]
    save_inputs("x")
    monkeypatch.setattr(cluster_module.Cluster, "submit", None)
    with site.altered(*change) as worker:
        outcome = cli(*words, "--scheduler", site.address, stdin=b"norm x.npy -o y.npy")
    assert outcome.code == 3
    assert f"the worker {worker} {complaint}" in outcome.stderr
    assert os.listdir() == ["x.npy"]


def test_a_workers_error_names_it_and_leaves_nothing(cli, site):
    import zarr

    zarr.create_array("x.zarr", data=normal(64, 1000), chunks=(4, 1000))
    with open("x.zarr/c/9/0", "wb") as chunk:
        chunk.write(b"damaged")
    outcome = cli("layernorm", "x.zarr", *SMALL, "--scheduler", site.address, "-o", "y.zarr")
    assert outcome.code == 2
    assert "on the worker tcp://127.0.0.1" in outcome.stderr
    assert os.listdir() == ["x.zarr"]


def test_a_worker_killed_among_an_ops_tiles_costs_no_result(cli, site):
    (x,) = save_inputs("x", shape=(200, 1000))
    with site.altered(dask_executor.__name__, "_serve", killer()) as worker:
        outcome = cli("layernorm", "x.npy", *SMALL, "--scheduler", site.address, "-o", "y.zarr")
    assert (outcome.code, outcome.stderr) == (0, "")
    assert worker not in site.client.nthreads()
    for name, want in oracle.expect("layernorm", x).items():
        oracle.assert_accurate(load(f"y.zarr:{name}"), want)


def test_a_worker_killed_in_a_batchs_job_costs_no_result(cli, site, monkeypatch):
    with site.altered("tensorop_cli.batch.cluster_pool", "perform", killer()) as worker:
        assert_batch_is_as_at_home(cli, monkeypatch, site.address)
    assert worker not in site.client.nthreads()


def test_a_cluster_that_loses_its_workers_and_then_its_scheduler(cli, running, monkeypatch):
    """Last of those that share the cluster, since it ends it."""
    running.staff(1)
    save_inputs("x")
    words = ("norm", "x.npy", "-o", "y.zarr", "--scheduler", running.address)
    monkeypatch.setattr(cluster_module, "NO_WORKERS_S", 0.1)
    monkeypatch.setattr(cluster_module, "_GIVE_UP_S", 0.1)
    with running.altered(dask_executor.__name__, "_serve", killer()):
        outcome = cli(*words)
    assert (outcome.code, "no workers" in outcome.stderr) == (3, True)

    submit = cluster_module.Cluster.submit
    monkeypatch.setattr(cluster_module.Cluster, "_ask_all", lambda *_: {})
    monkeypatch.setattr(cluster_module, "NO_WORKERS_S", 60)
    monkeypatch.setattr(distributed.Client, "nthreads", lambda *_, **__: {"a worker": 1})
    monkeypatch.setattr(
        cluster_module.Cluster, "submit", lambda *a: (submit(*a), running.scheduler.kill())[0]
    )
    outcome = cli(*words)
    assert (outcome.code, "was lost" in outcome.stderr) == (3, True)
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize("words", [("norm", "x.npy", "-o", "y.zarr"), ("batch", "-")], ids=str)
def test_an_unreachable_scheduler_is_exit_3_with_nothing_written(cli, monkeypatch, words):
    save_inputs("x")
    assert cluster_module.CONNECT_S <= 5
    monkeypatch.setattr(cluster_module, "CONNECT_S", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if words[0] == "batch":
            ours.listen()  # It takes the connection, and never answers.
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        outcome = cli(*words, "--scheduler", address, stdin=b"norm x.npy -o y.npy")
    assert outcome.code == 3
    assert outcome.stderr.startswith(f"error: no Dask scheduler answers at {address}")
    assert os.listdir() == ["x.npy"]


def test_a_local_cluster_listens_on_loopback_only_and_ends_with_the_job(cli, monkeypatch):
    (x,) = save_inputs("x")
    me, submit, seen = psutil.Process(), cluster_module.Cluster.submit, {}
    others = set(me.children(recursive=True))

    def watched(*arguments):
        for process in {me, *me.children(recursive=True)} - others:
            listening = [each for each in process.net_connections() if each.status == "LISTEN"]
            if listening:
                seen[process] = {each.laddr.ip for each in listening}
        return submit(*arguments)

    monkeypatch.setattr(cluster_module.Cluster, "submit", watched)
    outcome = cli("norm", "x.npy", "--scheduler", "local", "--threads", 1, "-o", "y.npy")
    assert (outcome.code, outcome.stderr) == (0, "")
    oracle.check("norm", x, {}, load("y.npy"))
    assert list(seen.values()) == [{"127.0.0.1"}] * 2
    assert [process for process in seen if process.is_running()] == [me]


def test_flags_that_do_not_go_with_a_cluster(cli):
    save_inputs("x")
    assert cli("norm", "x.npy", "--scheduler", "local", "--repeat", 2).code == 2
    for address in ("", "nonsense://127.0.0.1:1", "127.0.0.1:port"):
        assert cli("norm", "x.npy", "--scheduler", address).code == 2
