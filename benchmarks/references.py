"""Checks against a reference function, beside the usual rules: false alarms, faults, time, memory.

python benchmarks/references.py [sound] [faults] [unseen] [speed] [memory] [--seeds N]
"""

import argparse
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import numpy as np
import torch
import torch.nn.functional as F
from reference_kernels import BF16, DTYPES, F32, PROBLEMS, flash, inputs_for
from torch.utils._pytree import tree_leaves

from tensorop_cli import InputError
from tensorop_cli.testing import check

RULES = ("tensorop", "assert_close", "allclose at 1e-2", "twice the plain error")


class InDtype(torch.overrides.TorchFunctionMode):
    """Makes a reference compute in one dtype, whatever it casts to."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_data = func is torch.Tensor.float and args[0].dtype == self.dtype
        if is_data or (func is torch.Tensor.float and self.dtype == torch.float64):
            return args[0].to(self.dtype)
        return func(*args, **(kwargs or {}))


def flat(result):
    arrays = (
        each if torch.is_tensor(each) else np.asarray(each, float) for each in tree_leaves(result)
    )
    return [torch.as_tensor(each).detach().double() for each in arrays]


def in_float64(reference, inputs):
    def wide(each):
        if torch.is_tensor(each):
            return each.double() if each.is_floating_point() else each
        return (
            each.astype(float)
            if getattr(each, "dtype", None) is not None and each.dtype.kind in "fV"
            else each
        )

    if isinstance(reference, torch.nn.Module):
        state = {name: wide(each) for name, each in reference.state_dict().items()}
        return flat(torch.func.functional_call(reference, state, tuple(map(wide, inputs))))
    try:
        with InDtype(torch.float64):
            return flat(reference(*map(wide, inputs)))
    except RuntimeError:  # It mixes in float32 values of its own.
        return flat(reference(*inputs))


def plain(reference, inputs):
    """In the inputs' dtype throughout, as flash-attention's tests run theirs."""
    try:
        with InDtype(getattr(inputs[0], "dtype", None)):
            return flat(reference(*inputs))
    except RuntimeError:
        return flat(reference(*inputs))


def largest_errors(got, want):
    return [(a - b).abs().nan_to_num(math.inf).max().item() for a, b in zip(got, want, strict=True)]


def verdicts(reference, inputs, got, **keywords):
    """The report, and whether each rule passes the output."""
    report, want, own = (
        check(reference, *inputs, got=got, **keywords),
        in_float64(reference, inputs),
        flat(got),
    )
    close = True
    for each, right in zip(tree_leaves(got), want, strict=True):
        tensor = each.detach() if torch.is_tensor(each) else torch.as_tensor(np.asarray(each))
        try:
            torch.testing.assert_close(tensor, right.to(tensor.dtype))
        except AssertionError:
            close = False
    loose = all(torch.allclose(a, b, rtol=1e-2, atol=1e-2) for a, b in zip(own, want, strict=True))
    pairs = zip(
        largest_errors(own, want), largest_errors(plain(reference, inputs), want), strict=True
    )
    return report, dict(
        zip(RULES, (report.match, close, loose, all(a <= 2 * b for a, b in pairs)), strict=True)
    )


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(map(str, cells))} |")


def simulated_kernels(seeds):
    for name, problem in PROBLEMS.items():
        for kernel_name, kernel in problem.sound.items():
            for dtype in DTYPES:
                for seed in range(seeds):
                    tensors, arrays = inputs_for(name, dtype, seed, outliers=seed % 2)
                    group = (
                        "Tensor cores that truncate"
                        if kernel_name == "tensor_core"
                        else "PyTorch's and simulated"
                    )
                    yield (
                        group,
                        f"{name} {kernel_name} {dtype} {seed}",
                        problem.reference,
                        arrays,
                        kernel(*tensors),
                    )


def sound(seeds):
    from reference_peers import peer_kernels

    counts, references = {}, set()
    for cases in (simulated_kernels(seeds), peer_kernels(seeds)):
        for group, name, reference, inputs, got in cases:
            report, passed = verdicts(reference, inputs, got)
            references.add(reference)
            for each in (group, "All"):
                counts.setdefault(each, Counter()).update(
                    ["runs", *(rule for rule in RULES if not passed[rule])]
                )
            if not report:
                print(
                    f"false alarm: {group}, {name}: {report.causes[0][:2]}",
                    flush=True,
                )
    counts["All"] = counts.pop("All")
    print_table(
        f"False alarms, on {len(references)} references",
        ("Runs", *RULES),
        {g: [c[k] for k in ("runs", *RULES)] for g, c in counts.items()},
    )


def score(title, cases):
    """A fault is visible if it errs 10 times as much as the sound kernel does on the same input."""
    counts = Counter()
    for name, reference, inputs, right, got, causes, lines in cases:
        want = in_float64(reference, inputs)
        pairs = zip(largest_errors(flat(got), want), largest_errors(flat(right), want), strict=True)
        if not any(wrong > 10 * fine for wrong, fine in pairs):
            continue
        report, passed = verdicts(reference, inputs, got)
        first = next(iter(report.causes), None)
        is_named = first is not None and first.id in causes
        is_placed = (
            is_named
            and first.source is not None
            and any(text in first.source.text for text in lines)
        )
        is_wrong = first is not None and not is_named and first.id != "unknown"
        counts.update(["visible", *(rule for rule in RULES if not passed[rule])])
        counts.update(named=is_named, placed=is_placed, wrong=is_wrong)
        if not is_placed:
            print(
                f"{name}: {first and (*first[:2], first.source and first.source.text)}",
                flush=True,
            )
    columns = (
        "Visible",
        *(f"Flagged by {rule}" for rule in RULES),
        "Right cause",
        "and line",
        "Blamed wrongly",
    )
    print_table(
        "Faults",
        columns,
        {title: [counts[key] for key in ("visible", *RULES, "named", "placed", "wrong")]},
    )


def faults(seeds):
    def cases():
        for name, problem in PROBLEMS.items():
            right = next(iter(problem.sound.values()))
            for fault, (kernel, cause, text) in problem.faulty.items():
                for dtype in DTYPES:
                    for seed in range(1, 1 + max(seeds // 3, 1)):
                        tensors, arrays = inputs_for(name, dtype, seed)
                        label = f"{name} {fault} {dtype} {seed}"
                        yield (
                            label,
                            problem.reference,
                            arrays,
                            right(*tensors),
                            kernel(*tensors),
                            (cause,),
                            (text,),
                        )

    score("Our own", cases())


def unseen(_):
    from unseen_references import CASES

    def cases():
        for case in CASES:
            right = case.sound(*case.inputs())
            try:
                if not check(case.reference, *case.inputs(), got=right):
                    print(f"false alarm: {case.name}")
            except InputError as error:
                print(f"left out, and so not named: {case.name}: {error.message}")
                continue
            yield (
                case.name,
                case.reference,
                case.inputs(),
                right,
                case.faulty(*case.inputs()),
                case.causes,
                case.lines,
            )

    score("Written without sight of the code", cases())


def attention(q, k, v):
    s = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    s = s.masked_fill(~torch.ones(s.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    return (s.softmax(-1) @ v.float()).to(q.dtype)


def swiglu(gate, up):
    return F.silu(gate) * up


def rmsnorm(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * weight).to(
        x.dtype
    )


def layernorm(x, weight):
    return F.layer_norm(x, x.shape[-1:], weight)


def matmul(a, b):
    return a @ b


TIMED = [
    (attention, [(1, 8, 512, 64)] * 3),
    (matmul, [(256, 1024), (1024, 256)]),
    (swiglu, [(128, 1024)] * 2),
    (rmsnorm, [(128, 1024), (1024,)]),
    (layernorm, [(128, 1024), (1024,)]),
    (attention, [(1, 40, 512, 64)] * 3),
    (matmul, [(2048, 1024), (1024, 1024)]),
    (swiglu, [(2048, 2048)] * 2),
    (rmsnorm, [(2048, 2048), (2048,)]),
    (layernorm, [(2048, 2048), (2048,)]),
]


def timed_case(number, dtype):
    reference, shapes = TIMED[number]
    inputs = [
        torch.randn(shape, generator=torch.Generator().manual_seed(at)).to(dtype)
        for at, shape in enumerate(shapes)
    ]
    if reference is attention:
        return reference, inputs, F.scaled_dot_product_attention(*inputs, is_causal=True)
    return reference, inputs, reference(*(each.float() for each in inputs)).to(dtype)


def seconds(function, *args, **keywords):
    times = []
    for _ in range(4):
        start = perf_counter()
        function(*args, **keywords)
        times.append(perf_counter() - start)
    return median(times[1:])


def speed(_):
    rows = {}
    for number, (_, shapes) in enumerate(TIMED):
        cells = []
        for dtype in (F32, BF16):
            reference, inputs, got = timed_case(number, dtype)
            assert check(reference, *inputs, got=got)
            base, own = (
                seconds(in_float64, reference, inputs),
                seconds(check, reference, *inputs, got=got),
            )
            cells += [f"{base * 1e3:.1f}", f"{own / base:.1f}"]
        rows[f"{reference.__name__} {shapes[0]}"] = cells
    print_table(
        "A match", ("float64 reference, ms", "float32", "float64 reference, ms", "bfloat16"), rows
    )
    _, inputs, _ = timed_case(0, BF16)
    noise = flash(*inputs) + torch.randn(inputs[0].shape).to(BF16) / 20
    for got in (
        *(flash(*inputs, fault=each) for each in ("one more", "stale")),
        flash(*inputs, scale=0.13),
        noise,
    ):
        start = perf_counter()
        cause = check(attention, *inputs, got=got).causes[0].id
        print(f"diagnosis of attention {TIMED[0][1][0]}, {cause}: {perf_counter() - start:.1f} s")


def peak(number, what):
    """In this new process: the growth of its peak, past the inputs and a small check."""
    reference, shapes = TIMED[number]
    small = [torch.ones([min(n, 8) for n in shape], dtype=BF16) for shape in shapes]
    check(reference, *small, got=reference(*small))
    reference, inputs, got = timed_case(number, BF16)
    Path("/proc/self/clear_refs").write_text("5")

    def highest():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    before = highest()
    check(reference, *inputs, got=got) if what == "check" else in_float64(reference, inputs)
    print((highest() - before) / 1024)


def memory(_):
    rows = {}
    for number in range(5, len(TIMED)):
        command = [sys.executable, __file__, "--peak", str(number)]
        base, own = (
            float(subprocess.check_output([*command, what])) for what in ("reference", "check")
        )
        rows[f"{TIMED[number][0].__name__} {TIMED[number][1][0]}"] = [
            f"{base:.0f}",
            f"{own / base:.1f}",
        ]
    print_table("Peak memory in bfloat16", ("float64 reference, MiB", "A match"), rows)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (sound, faults, unseen, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.peak:
        peak(int(given.peak[0]), given.peak[1])
    for name in () if given.peak else given.parts:
        parts[name](given.seeds)
