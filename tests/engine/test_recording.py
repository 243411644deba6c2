"""A recorded program does what the workers do, and its threads are safe to live with."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import oracle
import pytest

import tensorop_cli as tensorop
from tensorop_cli.core.dtypes import DTYPES, FLOAT64
from tensorop_cli.engine.backends.host import HostBackend
from tensorop_cli.engine.recording.backend import RecordingBackend, TileSize
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.prepared import PreparedJob
from tensorop_cli.jobs.selftest import CASES
from tensorop_cli.native.cpu import library
from tensorop_cli.native.cpu.program import NotRecordable
from tensorop_cli.ops import OPS
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.memory import array_tensor

COMPILED = [case for case in CASES if not case.op.formula]


@pytest.mark.parametrize("name", dict.fromkeys(case.op.name for case in COMPILED))
def test_a_program_gives_the_bits_that_workers_give_on_other_values(name, monkeypatch):
    for backend in (RecordingBackend, HostBackend):
        monkeypatch.setattr(backend, "tile_elements", lambda _, count, *rest: -(-count // 3))
    recorded = 0
    for case in (case for case in COMPILED if case.op.name == name):
        # No other test has this budget, so none gets a program with these tiles.
        settings = Settings.read({"threads": 3, "memory": (case.sample.memory or 1 << 28) + 1})
        first, second = (case.job(settings, seed) for seed in (1, 2))
        job = PreparedJob(first.steps[0], {"x": first.x, **first.steps[0].inputs}, settings)
        recorded += job.program is not None
        tensors = {"x": second.x, **second.steps[0].inputs}
        got, job.program = job.run(tensors).tensors, None
        for output, want in job.run(tensors).tensors.items():
            assert got[output].load().tobytes() == want.load().tobytes(), (str(case), output)
    assert recorded


def is_recorded(name, x, **keywords):
    def tensor(array):
        return array_tensor(array, DTYPES[array.dtype.name])

    keywords = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in keywords.items()}
    step = Step.read(OPS[name], keywords)
    return PreparedJob(step, {"x": tensor(x), **step.inputs}, Settings.read({})).program is not None


@pytest.mark.parametrize("rows", [4, 1024])
def test_the_usual_calls_need_no_python_between_tiles(rows):
    x, w = np.ones((rows, 512), np.float16), np.ones(512, np.float16)
    assert is_recorded("layernorm", x, weight=w, bias=w, residual=x)
    assert is_recorded("layernorm", x[:, ::2], out_dtype="f32")
    assert is_recorded("rmsnorm", x, weight=w, weight_offset=1.0)
    assert is_recorded("layernorm-backward", x, dy=x, weight=w)
    assert is_recorded("groupnorm", x.reshape(1, -1, 32, 64), groups=8, format="nhwc")
    assert is_recorded("batchnorm", x, running_mean=w, running_var=w, training=True)
    assert is_recorded("softmax", x.T.copy().T)
    assert is_recorded("norm", x, dim=-1)
    assert not is_recorded("layernorm", x.astype(int))


@pytest.mark.parametrize(
    "use",
    [
        *(bool, float, len, list, abs, np.asarray, np.ascontiguousarray, np.exp, np.sum),
        *(lambda a: a.max(), lambda a: a[0], lambda a: a == 0, lambda a: a + np.ones(3)),
        *(lambda a: a + a.reshape(3, 1), lambda a: np.isfinite(a) + a, lambda a: np.add(a, 1, a)),
    ],
)
def test_code_that_looks_at_values_is_not_recorded(use):
    with pytest.raises(NotRecordable):
        use(RecordingBackend("portable", TileSize(1, 1), 1024).scratch((3,), FLOAT64))


@pytest.mark.parametrize("kernel", library.runnable())
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64", "complex128"])
def test_any_view_is_copied(kernel, dtype):
    random = np.random.default_rng(0)
    for rank in [*range(1, 9)] * 3:
        shape = random.integers(1, max(4, 2 * round(2000 ** (1 / rank))), rank)
        whole = random.integers(-99, 99, shape).astype(dtype)
        view = whole[tuple(slice(None, None, step) for step in random.choice([1, 1, -1, 2], rank))]
        view = view.transpose(random.permutation(rank))
        view = np.broadcast_to(view, (2, *view.shape)) if rank % 2 else view
        flat = tensorop.reshape(view, to=(-1,), kernel=kernel)
        np.testing.assert_array_equal(flat, view.reshape(-1))


def test_a_caller_that_flushes_subnormals_gets_the_same_bits():
    torch = pytest.importorskip("torch")
    x = np.tile(np.float32([0, -95]), (1 << 16, 1))
    torch.set_flush_denormal(True)
    try:
        y = tensorop.softmax(x, threads=2)
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(y, np.tile(np.float32([1, np.exp(-95.0)]), (1 << 16, 1)))


def test_more_threads_than_tiles_or_cores():
    x = np.random.default_rng(1).normal(size=(256, 2560)).astype(np.float32)
    first = tensorop.layernorm(x, threads=1).y
    oracle.assert_accurate(first, oracle.expect("layernorm", x)["y"])
    for threads in [2, 3, 64] * 20:
        np.testing.assert_array_equal(tensorop.layernorm(x, threads=threads).y, first)


@pytest.mark.skipif(
    not os.path.isdir("/proc/self/task") or os.cpu_count() == 1, reason="no threads"
)
def test_threads_stay_alive_and_a_fork_starts_its_own():
    script = """
        import os, threading, time
        import numpy as np
        from tensorop_cli import layernorm

        floats = np.random.default_rng(0).normal(size=(512, 2560)).astype(np.float32)
        inputs = floats, (9 * floats).astype(np.int32)  # For a program, and for Python's workers.

        def run():
            time.sleep(0.01)
            return [layernorm(x, threads=2).y.tobytes() for x in inputs]

        def threads():
            return set(os.listdir("/proc/self/task"))

        before, want, after = threads(), run(), threads()
        assert len(after - before) == 2 and run() == want and threads() >= after
        # A fork may come while another thread is in the middle of a job.
        stop = threading.Event()
        def keep_busy():
            while not stop.is_set():
                layernorm(floats, threads=2)
        threading.Thread(target=keep_busy).start()
        try:
            for _ in range(5):
                if (child := os.fork()) == 0:
                    os._exit(0 if run() == want and len(threads()) == 3 else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)
