"""The ops that are formulas: their time beside PyTorch's in float64, and that of `--check`.

    python benchmarks/formulas.py speed | check | memory [--only WORD] [--threads N]

`speed` gives both sides float32 inputs, and asks both for a float32 result of float64 arithmetic.
`memory` writes 2.1 GiB of files, and runs each command in a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

import tensorop_cli as ops
from tensorop_cli.testing import check


def speed_cases(torch):
    F, draw = torch.nn.functional, torch.randn

    def attention(x, k, v, causal):
        scores = x @ k.mT * x.shape[-1] ** -0.5
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def attention_backward(x, k, v, dy, causal):
        leaves = [each.requires_grad_() for each in (x, k, v)]
        return torch.autograd.grad(attention(*leaves, causal), leaves, dy)

    def rope(x):
        steps = torch.arange(0, x.shape[-1], 2, dtype=x.dtype) / x.shape[-1]
        angles = torch.arange(x.shape[-2])[:, None] * 1e4**-steps
        (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def int4(x, weight, weight_scale, weight_zero):
        scale, zero = (each.repeat_interleave(128, 0) for each in (weight_scale, weight_zero))
        return x @ ((weight.double() - zero) * scale)

    def loss_backward(x, target):
        return torch.autograd.grad(F.cross_entropy(x.requires_grad_(), target), x)

    def codes(*shape):
        return torch.randint(16, shape, dtype=torch.uint8)

    def heads(*names):
        return {name: draw(1, 8, 2048, 128) for name in names} | {"causal": True}

    def logits():
        return {"x": draw(512, 32000), "target": torch.randint(32000, (512,))}

    def product(rows):
        return {"x": draw(rows, 4096), "weight": draw(4096, 4096)}

    def quantised():
        blocks = {"weight_scale": draw(32, 4096), "weight_zero": codes(32, 4096)}
        return {"x": draw(512, 4096), "weight": codes(4096, 4096), **blocks}

    def gated(**more):
        return {"x": draw(2048, 8192), **more}

    return (
        ("attention", attention, partial(heads, "x", "k", "v")),
        ("attention_backward", attention_backward, partial(heads, "x", "k", "v", "dy")),
        ("rope", rope, lambda: {"x": draw(1, 32, 4096, 128)}),
        ("matmul", lambda x, weight: x @ weight, partial(product, 2048)),
        ("matmul of 16 rows", lambda x, weight: x @ weight, partial(product, 16)),
        ("matmul in int4", int4, quantised),
        ("gelu", lambda x: F.gelu(x), gated),
        ("gelu by tanh", lambda x, **flags: F.gelu(x, **flags), partial(gated, approximate="tanh")),
        ("silu", lambda x, up: F.silu(x) * up, lambda: gated(up=draw(2048, 8192))),
        ("cross_entropy", lambda x, target: F.cross_entropy(x, target), logits),
        ("cross_entropy_backward", loss_backward, logits),
    )


def timed(function, runs):
    """The least wall time and the least processor time."""
    laps = []
    for _ in range(runs):
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        laps.append((time.perf_counter() - wall, time.process_time() - cpu))
    return np.min(laps, 0)


def row(name, ours, theirs):
    wall, cpu = ours / theirs
    print(f"| {name} | {ours[0]:.3f} s | {theirs[0]:.3f} s | {wall:.2f} | {cpu:.2f} |", flush=True)


def speed(options):
    import torch

    def in_float64(formula, given):
        floats = {
            n: t.double() for n, t in given.items() if getattr(t, "dtype", 0) == torch.float32
        }
        results = formula(**given | floats)
        return [each.float() for each in (results if isinstance(results, tuple) else [results])]

    torch.set_num_threads(options.threads)
    print("| Op | tensorop | PyTorch in float64 | Ratio | Ratio of processor time |")
    for name, formula, inputs in speed_cases(torch):
        if options.only in name:
            given = inputs()
            ours = partial(getattr(ops, name.split()[0]), **given, threads=options.threads)
            row(
                name,
                timed(ours, options.runs),
                timed(partial(in_float64, formula, given), options.runs),
            )


def checks(options):
    import torch

    print("| Attention | --check | The op | Ratio | Ratio of processor time |")
    for dtype in (each for each in (torch.bfloat16, torch.float32) if options.only in str(each)):
        q, k, v = torch.randn(3, 1, options.heads, 2048, 128).to(dtype)
        got = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        flags = {"k": k, "v": v, "causal": True, "threads": options.threads}
        judged = timed(lambda: check("attention", q, got=got, **flags).assert_match(), 1)  # noqa: B023
        row(f"{tuple(q.shape)} {dtype}", judged, timed(partial(ops.attention, q, **flags), 2))


def memory(options):
    rng = np.random.default_rng(0)
    lines = {
        "gelu x.npy[0]": {"x": (16, 16384)},
        "attention q.npy --k k.npy --v v.npy --causal": dict.fromkeys("qkv", (16384, 128)),
        "matmul x.npy --weight w.npy": {"x": (16, 16384), "w": (16384, 32768)},
    }
    print("| Command, with 256 MiB | Seconds | Peak memory, with the interpreter |")
    with tempfile.TemporaryDirectory() as folder:
        for line, shapes in ((line, each) for line, each in lines.items() if options.only in line):
            for name, shape in shapes.items():
                with open(f"{folder}/{name}.npy", "wb") as file:
                    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    for _ in range(shape[0]):
                        file.write(rng.standard_normal(shape[1], "f4").tobytes())
            for last in ("-f -o y.npy", "--check y.npy"):
                if "check" in last:
                    # With a kernel's errors, since exact values are passed with no noisy run.
                    y = np.load(f"{folder}/y.npy")
                    errors = 1e-7 * rng.standard_normal(y.shape, "f4") * y.std(-1, keepdims=True)
                    np.save(f"{folder}/y.npy", y + errors * (y.ndim > 1))
                words = f"-m tensorop_cli {line} -q --threads {options.threads} {last}".split()
                start, child = (
                    time.perf_counter(),
                    subprocess.Popen([sys.executable, *words], cwd=folder),
                )
                _, status, usage = os.wait4(child.pid, 0)
                assert status == 0
                seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 1024
                print(f"| `{line} {last}` | {seconds:.1f} | {peak:.0f} MiB |", flush=True)


if __name__ == "__main__":
    parts = {"speed": speed, "check": checks, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", default="")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--heads", type=int, default=32)
    given = parser.parse_args()
    parts[given.part](given)
