"""Seeded trials of `--check`, for the tests and for benchmarks/diagnosis.py."""

from pathlib import Path
from typing import NamedTuple

import device_kernels as device
import h5py
import numpy as np
from device_kernels import BF16, F16, F32, F64, FORMS, ORDERS, Kernel

from tensorop_cli.cli.parsing import parse
from tensorop_cli.cli.registry import load_command
from tensorop_cli.core.records import as_record

SAMPLES = Path(__file__).parents[2] / "samples"
WIDTHS = (8, 13, 32, 60, 100, 128, 250, 768, 1000, 2048, 3001, 4096, 8000, 8192)
DTYPES = (F16, BF16, F32)
FORWARD = ("layernorm", "rmsnorm", "groupnorm")
BACKWARD = tuple(f"{op}-backward" for op in FORWARD)
_CENTRED = tuple(op for op in FORWARD + BACKWARD if "rms" not in op)
_GROUPED = ("groupnorm", "groupnorm-backward")

# The ops that can have each fault.
FAULTS = {
    "eps-value": FORWARD + BACKWARD,
    "eps-outside-sqrt": FORWARD + BACKWARD,
    "unbiased-variance": FORWARD + BACKWARD,
    "one-pass-variance": _CENTRED,
    "half-overflow": (*FORWARD, *BACKWARD, "norm"),
    "half-accumulation": (*FORWARD, *BACKWARD, "norm"),
    "mean-not-subtracted": _CENTRED,
    "padding-counted": FORWARD + BACKWARD,
    "wrong-axis": ("layernorm", "rmsnorm", "layernorm-backward", "rmsnorm-backward", "norm"),
    "wrong-groups": _GROUPED,
    "wrong-format": _GROUPED,
    "weight-ignored": FORWARD + BACKWARD,
    "bias-ignored": ("layernorm", "groupnorm"),
    "one-plus-weight": FORWARD + BACKWARD,
    "tail-unwritten": (*FORWARD, *BACKWARD, "norm"),
    "rstd-is-variance": FORWARD + BACKWARD,
    "signed-extreme": ("norm",),
    "wrong-dtype": (*FORWARD, *BACKWARD, "norm"),
    "transposed": (*FORWARD, *BACKWARD),
}

_AIMS = {"eps": "tiny", "one-pass": "offset", "overflow": "large", "accumulation": "stall"}
_AIMS |= {"padding": "narrow", "unbiased": "narrow", "rstd": "saved"}

VISIBLE = 10
"""A fault is visible from this `fault_size` up."""

# Those of torch.testing.assert_close, whose atol is 1e-5.
_RTOL = {F16: 1e-3, BF16: 1.6e-2, F32: 1.3e-6, F64: 1e-7}


class Problem(NamedTuple):
    op: str
    tensors: dict
    flags: dict

    def __str__(self):
        x = self.tensors["x"].astype(float)
        values = f"mean {x.mean():.3g} spread {x.std():.3g}"
        given = f"{self.tensors['x'].dtype} {x.shape} {values}"
        return f"{self.op} {given} {list(self.tensors)} {self.flags}"

    def exact(self):
        wide = {name: each.astype(F64) for name, each in self.tensors.items()}
        return device.run(Kernel(device.as_a_tree), self.op, wide, self.flags)


def run_command(name, *words):
    """The record of a command, run in this process."""
    command = load_command(name)
    return as_record(command.run(parse(command.parser, [str(word) for word in words]), None))


def saved(folder, name, array):
    """The reference of the array, written as NPY. A pair is an array and a slice of it."""
    if isinstance(array, tuple):
        return saved(folder, name, array[0]) + array[1]
    path = Path(folder) / f"{name}.npy"
    np.save(path, array.view(np.uint16) if array.dtype == BF16 else array)
    return f"{path}@bf16" if array.dtype == BF16 else str(path)


def arguments(folder, problem, outputs):
    words = [problem.op, saved(folder, "x", problem.tensors["x"])]
    for name, array in problem.tensors.items():
        words += [f"--{name.replace('_', '-')}", saved(folder, name, array)] if name != "x" else []
    words += [f"--{name}={value}" for name, value in problem.flags.items()]
    return words + [
        f"--check={name}={saved(folder, f'got_{name}', a)}" for name, a in outputs.items()
    ]


def check(folder, problem, outputs, *more):
    return run_command(*arguments(folder, problem, outputs), *more)["check"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_problem(rng, op, dtype, width, mean=0.0, scale=1.0, affine=None):
    """`mean` is in units of `scale`. Rows differ in both, or are all alike."""
    flags, channels = {}, width
    shape = (
        *pick(rng, [(1,), (5,), (32,), (2, 9), (3, 16)] if width < 2000 else [(1,), (6,), (2, 7)]),
        width,
    )
    if op in _GROUPED:
        groups = pick(rng, (1, 2, 4, 8))
        each = pick(rng, [n for n in (1, 2, 3, 4, 5, 8) if width % n == 0])
        height = max(n for n in range(1, int((width // each) ** 0.5) + 1) if width // each % n == 0)
        channels, pixels = groups * each, (height, width // each // height)
        flags = {"groups": groups, "format": pick(rng, ("nchw", "nhwc"))}
        shape = (2, channels, *pixels) if flags["format"] == "nchw" else (2, *pixels, channels)
    x = rng.standard_t(5, shape) * 0.78 if rng.random() < 0.3 else rng.normal(size=shape)
    if rng.random() < 0.5:
        lines = (*shape[:2], 1, 1) if flags.get("format") == "nchw" else (*shape[:-1], 1)
        x = x * rng.uniform(0.5, 2, lines) + rng.normal(0, 0.5, lines)
    tensors = {"x": (x + mean) * scale}
    if op == "norm":
        flags = {"p": pick(rng, (2, 2, 2, 1, 3, 1.5))}
    elif affine or (affine is None and rng.random() < 0.7):
        tensors["weight"] = rng.normal(1, 0.3, channels)
        tensors |= (
            {"bias": rng.normal(0, 0.3, channels)} if op in ("layernorm", "groupnorm") else {}
        )
    if op in BACKWARD:
        tensors["dy"] = rng.normal(size=shape)
    return Problem(op, {name: each.astype(dtype) for name, each in tensors.items()}, flags)


def any_problem(rng, op, dtype, widths=WIDTHS):
    """Of any width, mean and scale that the dtype can hold."""
    mean = pick(rng, (0, 0, 0.5, 3, 30) + (300, 1e4, 1e5) * (dtype in (F32, F64)))
    scale = pick(rng, (1e-3, 0.03, 1, 1, 20, 400) + (1e-6, 1e6) * (dtype != F16))
    return random_problem(rng, op, dtype, pick(rng, widths), mean, scale)


def real_problem(rng, op, dtype):
    """A LayerNorm input of distilgpt2."""
    with h5py.File(SAMPLES / "distilgpt2.h5") as file:
        tensors = {name: each[...] for name, each in file[pick(rng, ("block0", "block3"))].items()}
    names = ["x"] + ["weight"] * (op != "norm") + ["bias"] * (op == "layernorm")
    tensors = {name: tensors[name] for name in names}
    if op in BACKWARD:
        tensors["dy"] = rng.normal(size=tensors["x"].shape)
    flags = {"p": 2} if op == "norm" else {"groups": 4, "format": "nhwc"} if op in _GROUPED else {}
    return Problem(op, {name: each.astype(dtype) for name, each in tensors.items()}, flags)


def with_saved_statistics(problem):
    forward = {name: each for name, each in problem.tensors.items() if name == "x"}
    found = device.run(Kernel(), problem.op.removesuffix("-backward"), forward, problem.flags)
    del found["y"]
    return problem._replace(tensors=problem.tensors | found)


def faulty_trial(rng, fault, widths=WIDTHS, ops=None):
    """A problem on which the fault may show, and the outputs to check."""
    op = pick(rng, ops or FAULTS[fault])
    dtype = pick(rng, (F16, BF16) if fault == "wrong-dtype" else DTYPES)
    mean, scale = pick(rng, (0, 0, 0.5, 2)), pick(rng, (0.02, 0.3, 1))
    if fault.startswith("eps"):
        scale = pick(rng, (1e-3, 4e-3, 0.02, 0.3, 1))
    elif fault == "one-pass-variance":
        mean = pick(rng, {F32: (100, 300, 1e3, 1e4), F16: (10, 40, 400), BF16: (5, 15, 100)}[dtype])
        scale = pick(rng, (0.05, 0.3))
    elif fault == "half-overflow":
        scale = pick(rng, (20, 70, 300))
    affine = True if "weight" in fault or "bias" in fault else None
    problem = random_problem(rng, op, dtype, pick(rng, widths), mean, scale, affine)
    if rng.random() < 0.15 and fault not in ("one-pass-variance", "half-accumulation"):
        problem = real_problem(rng, op, dtype)
    if fault == "signed-extreme":
        problem = problem._replace(flags={"p": pick(rng, (np.inf, -np.inf))})
    if fault == "rstd-is-variance" and op in BACKWARD:
        problem = with_saved_statistics(problem)
    kernel = Kernel(pick(rng, ORDERS), pick(rng, FORMS), fault, int(rng.integers(720)))
    outputs = device.run(kernel, op, problem.tensors, problem.flags)
    name = "rstd" if fault == "rstd-is-variance" and op in FORWARD else next(iter(outputs))
    # A sum in float16 both stalls and overflows, so the input decides which fault it is.
    if fault.startswith("half") and _overflows(kernel, problem) != (fault == "half-overflow"):
        return faulty_trial(rng, fault, widths, ops)
    return problem, kernel, {name: outputs[name]}


def _overflows(kernel, problem):
    forward = problem.op.removesuffix("-backward")
    found = device.run(kernel, forward, {"x": problem.tensors["x"]}, problem.flags)
    if forward == "norm":
        return not np.isfinite(found["y"].astype(F32)).all()
    return not (found["rstd"] > 0).all()


def fault_size(problem, name, got):
    """The largest error that fails `assert_close`, over the largest sound error in its line."""
    want = problem.exact()[name]
    if got.shape != want.shape:
        return np.inf
    with np.errstate(all="ignore"):
        kernels = (Kernel(add, form) for add in ORDERS for form in FORMS[1:])
        sound = [np.abs(device.run(each, *problem)[name].astype(F64) - want) for each in kernels]
        line = tuple(range(1, want.ndim)) if problem.op in _GROUPED else -1
        usual = np.max(sound, axis=0).max(line, keepdims=True)
        error = np.nan_to_num(np.abs(got.astype(F64) - want), nan=np.inf)
        fails = (error > 1e-5 + _RTOL[got.dtype] * np.abs(want)) & np.isfinite(usual)
        return float(np.where(fails, error / usual, 0).max())


def probe_problems(folder, op, dtype, shape, flags):
    """Each probe's name, and its inputs."""
    words = [f"--{name}={value}" for name, value in flags.items()]
    path = Path(folder) / "probes.npz"
    record = run_command("probe", op, "--shape", shape, "--dtype", dtype, *words, "-fo", path)
    with np.load(path) as file:
        for probe in record["probes"]:
            arrays = {name: file[f"{probe['name']}/{name}"] for name in probe["inputs"]}
            tensors = {n: a.view(BF16) if a.dtype.kind == "V" else a for n, a in arrays.items()}
            yield probe["name"], Problem(op, tensors, flags)


def causes_on_probes(folder, probes, kernel):
    """The first cause of each output that mismatches, from the likeliest probe on."""
    aim = next((name for part, name in _AIMS.items() if part in str(kernel.fault)), "plain")
    for _, problem in sorted(probes, key=lambda probe: probe[0] != aim):
        for found in check(folder, problem, device.run(kernel, *problem)).values():
            yield from (cause["id"] for cause in found["causes"][:1])


def probe_faults(op, dtype, flags):
    """The faults that a kernel of this op and dtype can have."""
    faults = [fault for fault, ops in FAULTS.items() if op in ops]
    without = {"wrong-dtype"} if dtype not in (F16, BF16) else set()
    if op == "norm":
        without |= (
            {"half-overflow", "half-accumulation"} if np.isinf(flags["p"]) else {"signed-extreme"}
        )
    return [fault for fault in faults if fault not in without]


def _some(rng, values, count):
    values.flat[rng.choice(values.size - 1, min(count, values.size - 1), replace=False)] += (
        rng.choice([-1, 1]) * values.std() + 0.5
    )
    return values


def _rows(values):
    return values.reshape(-1, values.shape[-1])


def _in_one_row(rng, values, change):
    rows = _rows(values)
    row = rng.integers(max(1, len(rows) - 1))
    rows[row] = change(rows[row])
    return values


CORRUPTIONS = {
    "noise": lambda rng, y: y + rng.normal(0, pick(rng, (0.03, 0.3, 3)) * y.std(), y.shape),
    "relative noise": lambda rng, y: y * rng.normal(1, pick(rng, (1e-3, 0.05)), y.shape),
    "random values": lambda rng, y: rng.normal(size=y.shape),
    "one element": lambda rng, y: _some(rng, y, 1),
    "a few elements": lambda rng, y: _some(rng, y, 7),
    "a NaN": lambda rng, y: np.where(_some(rng, np.zeros(y.shape), 1), np.nan, y),
    "a factor": lambda rng, y: y * pick(rng, (0.5, 0.93, 1.07, 2, -1)),
    "an offset": lambda rng, y: y + pick(rng, (-0.1, 0.5)) * y.std(),
    "shuffled": lambda rng, y: rng.permutation(y.ravel()).reshape(y.shape),
    "rolled": lambda rng, y: np.roll(y, 1),
    "clipped": lambda rng, y: np.clip(y, -y.std(), y.std()),
    "a row scaled": lambda rng, y: _in_one_row(rng, y, lambda row: row * 1.3),
    "a row reversed": lambda rng, y: _in_one_row(rng, y, lambda row: row[::-1].copy()),
    "each row scaled": lambda rng, y: y * rng.uniform(0.5, 1.5, (*y.shape[:-1], 1)),
    "each column scaled": lambda rng, y: y * rng.uniform(0.8, 1.2, y.shape[-1]),
}


def corrupted_trial(rng, corruption, widths=WIDTHS):
    op, dtype = pick(rng, (*FORWARD, *FORWARD, *BACKWARD)), pick(rng, DTYPES)
    problem = random_problem(
        rng, op, dtype, pick(rng, widths), pick(rng, (0, 0.5, 3)), pick(rng, (0.02, 1, 50))
    )
    if rng.random() < 0.15:
        problem = real_problem(rng, op, dtype)
    name, right = next(iter(problem.exact().items()))
    return problem, {name: CORRUPTIONS[corruption](rng, right.copy()).astype(dtype)}
