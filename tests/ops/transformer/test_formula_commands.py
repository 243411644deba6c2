"""The formulas from the shell: layouts, bad input, chains, batches, budgets and other packages."""

import os
import pickle
import re
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import tensorop_cli as ops
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.jobs.selftest import SAMPLE_CALLS
from tensorop_cli.ops.formulas import pieces

RNG = np.random.default_rng(0)


def saved(**shapes):
    arrays = {name: RNG.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    for name, each in arrays.items():
        np.save(name, each)
    return arrays.values()


@pytest.mark.parametrize(
    ("line", "outputs"),
    [
        (
            "attention bf16[?,8,?,64] --k bf16[2,2,9,?] --v bf16[1,2,?,32] --mask bool[5,9]",
            {"y": ("bfloat16", [2, 8, 5, 32]), "lse": ("float32", [2, 8, 5])},
        ),
        (
            "attention-backward f16[1,5,8,?] --k f16[1,?,2,64] --v f16[1,9,2,4] --dy f16[...] "
            "--format bshd",
            {
                "dq": ("float16", [1, 5, 8, 64]),
                "dk": ("float16", [1, 9, 2, 64]),
                "dv": ("float16", [1, 9, 2, 4]),
            },
        ),
        (
            "matmul i8[?,1,4,?] --weight i8[3,7,64] --transposed",
            {"y": ("float32", [None, 3, 4, 7])},
        ),
        ("matmul f16[4,8] --weight f16[...]", {"y": ("float16", None)}),
        ("rope f64[2,4,?,64] --positions i32[2,9]", {"y": ("float64", [2, 4, 9, 64])}),
        ("cross-entropy bf16[...] --target i64[8]", {"loss": ("float32", [])}),
        ("cross-entropy f64[?,9] --target i64[8] --reduction none", {"loss": ("float64", [8])}),
    ],
)
def test_layouts_with_no_data(cli, line, outputs):
    found = cli(*line.split(), "--json").record["outputs"]
    assert {name: (each["dtype"], each["shape"]) for name, each in found.items()} == outputs


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("attention q.npy --k q.npy[:,:4] --v q.npy[:,:4]", "heads, 4, does not divide q's 6"),
        ("attention q.npy --k q.npy[...,:4] --v q.npy", "width is 4, and that of q is 8"),
        ("attention q.npy --k q.npy --v q.npy --mask x.npy", "--mask has shape (4, 6)"),
        ("attention q.npy --k q.npy --v q.npy --mask t.npy", "may mean to keep or to add"),
        ("matmul x.npy --weight x.npy", "--transposed"),
        ("matmul x.npy --weight x.npy --transposed --weight-scale x.npy[:3,:2]", "equal blocks"),
        ("rope q.npy --rotary-dim 5", "odd"),
        ("rope q.npy[...,:7]", "odd"),
        ("rope q.npy --rotary-dim 10", "more than its width"),
        ("rope q.npy --cos x.npy", "go together"),
        ("rope q.npy --cos x.npy --sin x.npy", "needs 4 columns"),
        ("rope x.npy --cos x.npy --sin x.npy --positions t.npy", "holds 6 at [2]"),
        ("silu x.npy --up x.npy[0]", "--up has shape (6,)"),
        ("cross-entropy x.npy --target t.npy", "holds 6 at [2], and x has 6 classes"),
        ("cross-entropy x.npy --target x.npy[:,0]", "must hold integers"),
        ("cross-entropy-backward x.npy --target t.npy --dy x.npy[:,0]", "is one number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, line, mention):
    saved(q=(1, 6, 5, 8), x=(4, 6))
    np.save("t", [0, 3, 6, 1])
    outcome = cli(*line.split(), "-o", "out.h5")
    assert outcome.code == 2
    assert mention in " ".join(outcome.stderr.split())
    assert sorted(os.listdir()) == ["q.npy", "t.npy", "x.npy"]


@pytest.mark.parametrize(
    "last", ["silu", "softmax", "permute --dims 1,0", "cross-entropy --target t.npy"]
)
def test_a_chain_is_its_steps_and_can_be_checked(cli, last):
    x, w = saved(x=(20, 300), w=(300, 40))
    np.save("t", np.arange(20))
    steps = ["rmsnorm --eps 1e-6", "matmul --weight w.npy", last]
    assert cli("chain", "x.npy", *steps, "-o", "y.npy", "--strict").code == 0
    np.save("step0", x)
    for number, step in enumerate(steps):
        name, *flags = step.split()
        cli(name, f"step{number}.npy", *flags, "-o", f"step{number + 1}.npy")
    assert np.load("y.npy").tobytes() == np.load("step3.npy").tobytes()

    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-6))
    for code, depth in ((0, 300), (1, 288)):
        np.save("product", normed[:, :depth] @ w[:depth])
        name, *flags = last.split()
        cli(name, "product.npy", *flags, "-o", "got.npy", "-f")
        outcome = cli("chain", "x.npy", *steps, "--check", "got.npy")
        assert outcome.code == code, outcome.stdout
    assert name != "permute" or "partial-sum: in step 2 (matmul)" in outcome.stdout


def test_a_batch_and_a_compressed_input(cli):
    x, w = saved(x=(200, 64), w=(64, 300))
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("w", data=w, compression="gzip", chunks=(7, 50))
    lines = "matmul x.npy --weight w.h5:w --memory 1MiB -o y.npy\ngelu y.npy -o z.npy\n"
    Path("jobs.txt").write_text(lines)
    assert cli("batch", "jobs.txt").code == 0
    np.testing.assert_allclose(np.load("y.npy"), x.astype(float) @ w, 1e-7)
    assert np.array_equal(np.load("z.npy"), ops.gelu(np.load("y.npy")))


def test_its_work_can_be_sent_to_a_cluster():
    call = next(each for each in SAMPLE_CALLS if each.op.name == "rope")
    job = call.job(Settings.read({}))
    work = infer_in_memory(job.steps[0], {"x": job.x}).inference.work()
    assert pickle.loads(pickle.dumps(work)).code.applied.formula is call.op.formula


def test_blas_has_one_thread_on_every_worker(monkeypatch):
    seen, evaluate = set(), pieces.evaluate

    def watched(*given):
        seen.update(
            each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]
        )
        return evaluate(*given)

    monkeypatch.setattr(pieces, "evaluate", watched)
    with threadpool_limits(2, "blas"):
        ops.matmul(np.ones((200, 50)), weight=np.ones((50, 200)), threads=3, memory="1MiB")
    assert seen == {1} or (not seen and sys.platform == "darwin")  # Accelerate has no such limit.


def test_the_bits_do_not_depend_on_the_threads_and_blas_gets_its_own_back():
    q, k, v, dy = RNG.normal(size=(4, 1, 2, 300, 32))
    flags = {"k": k[:, :1], "v": v[:, :1], "dy": dy, "causal": True, "memory": "4MiB"}
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        found = [ops.attention_backward(q, **flags, threads=count) for count in (1, 3)]
        assert threadpool_info() == before
    assert all(a.tobytes() == b.tobytes() for a, b in zip(*found, strict=True))


@pytest.mark.parametrize(
    "line",
    [
        "attention q.npy --k q.npy --v q.npy --causal",
        "attention-backward q.npy --k q.npy --v q.npy --dy q.npy",
        "matmul w.npy[:4] --weight w.npy --transposed",
        "cross-entropy w.npy --target t.npy",
    ],
)
def test_it_stays_within_the_budget_checked_or_not(cli, line):
    saved(q=(1, 1, 512, 8), w=(1000, 1000))
    np.save("t", np.arange(1000))
    cli("gelu", "t.npy", "--check", "t.npy")  # So that what is imported does not count.
    for last in ("-o", "--check"):
        tracemalloc.start()
        outcome = cli(*line.split(), "--memory", "6MiB", "--threads", 2, last, "y.npz", "--json")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (outcome.code, outcome.record["warnings"]) == (0, [])
        assert peak < 6 << 20


def test_another_package_adds_an_op(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    (source,) = (
        each for each in re.findall(r"```python\n(.*?)```", manual, re.S) if "formula_op" in each
    )
    (tmp_path / "my_ops.py").write_text(source)
    (info := tmp_path / "my_ops-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tensorop.ops]\nmine = my_ops:OPS\n")
    np.save(tmp_path / "x", x := RNG.normal(size=(9, 70)).astype("f4"))
    np.save(tmp_path / "got", np.maximum(x, 0.02 * x))

    def printed(line):
        command = [sys.executable, *shlex.split(line)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "wrong-constant: as if it used 0.02" in printed(
        "-m tensorop_cli leaky-relu x.npy --check got.npy"
    )
    assert "leaky-relu" in printed("-m tensorop_cli --help")
    script = "from tensorop_cli import leaky_relu; print(leaky_relu([-2.0, 3.0], slope=0.5))"
    assert printed(f"-c '{script}'") == "[-1.  3.]\n"
