"""The CUDA kernels beside PyTorch, plain CuPy and a device-to-device copy, on 1 GB tensors.

    python benchmarks/gpu.py [--only TEXT] [--megabytes N] [--json FILE]

Calls are queued back to back between two CUDA events, so Python's time counts only where it keeps
the GPU waiting. Exits 1 if a case misses a target, or a library's answer is not tensorop's.
"""

import argparse
import json
import math
import sys
from functools import lru_cache
from pathlib import Path

import gpu_peers as peers
import kernel_cases
import numpy as np
import softmax_cases
from kernel_cases import DTYPES

from tensorop_cli.core.errors import MachineError
from tensorop_cli.engine.backends.gpu_support import list_gpus, usable_cupy

# Those for which gpu_peers.py has peers.
CASES = [
    case
    for case in kernel_cases.CASES
    if not (case.more or case.rows)
    and not case.op.startswith(("batchnorm", "instancenorm", *softmax_cases.OPS))
]
PEERS = ("eager", "compiled", "CuPy")
TARGET_SHARE_OF_COPY, TARGET_LEADS = 0.85, {"eager": 1, "CuPy": 4}

_ROUNDS, _RUNS_A_ROUND = 3, 10
_TENSORS_MOVED = {"forward": 2, "backward": 3, "p-norm": 1}
_VALUES_COMPARED = 1 << 16


def host_arrays(case, size):
    """The case's arrays, with x of about `size` bytes."""
    count = size // np.dtype(DTYPES[case.dtype]).itemsize
    rest = max(1, count // -math.prod(case.sizes))
    shape = tuple(rest if each == -1 else each for each in case.sizes)
    channels = (shape[1 if case.flags.get("format") == "nchw" else -1],)
    shapes = {"x": shape}
    if case.op != "norm":
        shapes["weight"] = channels
    if case.family == "backward":
        shapes["dy"] = shape
    elif case.op in ("layernorm", "groupnorm"):
        shapes["bias"] = channels
    return {
        name: np.resize(_values(case.dtype, seed), shape)
        for seed, (name, shape) in enumerate(shapes.items())
    }


@lru_cache
def _values(dtype, seed):
    """Small enough that a long 1-norm fits in float16."""
    return np.random.default_rng(seed).normal(0.1, 0.5, 1_000_003).astype(DTYPES[dtype])


def seconds_of(call, cupy):
    best = math.inf
    for _ in range(_ROUNDS):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        call()  # Keeps the GPU busy while the first timed call is being queued.
        start.record()
        for _ in range(_RUNS_A_ROUND):
            call()
        end.record()
        end.synchronize()
        best = min(best, cupy.cuda.get_elapsed_time(start, end) / 1000 / _RUNS_A_ROUND)
    return best


def measure(case, size, cupy, torch):
    hosts = host_arrays(case, size)
    # As integers, since neither library takes NumPy's bfloat16 as it is.
    bits = {name: each.view(f"int{8 * each.itemsize}") for name, each in hosts.items()}
    arrays = {name: cupy.asarray(each).view(hosts[name].dtype) for name, each in bits.items()}
    dtype = getattr(torch, hosts["x"].dtype.name)
    tensors = {name: torch.from_numpy(each).cuda().view(dtype) for name, each in bits.items()}
    source, target = arrays["x"].view(bits["x"].dtype), cupy.empty(bits["x"].shape, bits["x"].dtype)
    calls = {
        "copy": lambda: target.__setitem__(..., source),
        "tensorop": peers.tensorop_call(case, arrays),
        "eager": peers.eager_call(case, tensors, torch),
        "compiled": peers.compiled_call(case, tensors, torch),
    }
    if case.dtype != "bf16":  # CuPy's own bfloat16 is experimental.
        calls["CuPy"] = peers.cupy_call(case, arrays, cupy)

    def sample(name):
        main = calls[name]()[0].reshape(-1)[-_VALUES_COMPARED:]
        if name in ("eager", "compiled"):
            return main.detach().double().cpu().numpy()
        return main.view(bits["x"].dtype).get().view(hosts["x"].dtype).astype(np.float64)

    own = sample("tensorop")
    # Loose: this only shows that all are timed on the same job. The tests hold the accuracy.
    differ = [n for n in PEERS if n in calls and not np.allclose(sample(n), own, 0.05, 0.05)]
    seconds = {name: seconds_of(call, cupy) for name, call in calls.items()}
    return summary(case, hosts["x"].nbytes, seconds, differ)


def summary(case, size, seconds, differ):
    own, moved = seconds["tensorop"], _TENSORS_MOVED[case.family]
    share = moved / 2 * seconds["copy"] / own
    leads = {name: seconds[name] / own for name in PEERS if name in seconds}
    missed = [name for name, least in TARGET_LEADS.items() if leads.get(name, least) < least]
    missed += ["copy"] * (case.family == "forward" and share < TARGET_SHARE_OF_COPY)
    return {
        "case": f"{case.name} {case.dtype}",
        "seconds": seconds,
        "gigabytes_a_second": moved * size / own / 1e9,
        "share_of_copy": share,
        "leads": leads,
        "missed": missed + [f"{name} differs" for name in differ],
    }


def table_row(found):
    leads = (f"{found['leads'][name]:.2f}x" if name in found["leads"] else "-" for name in PEERS)
    cells = [found["case"], f"{found['gigabytes_a_second']:.0f}", f"{found['share_of_copy']:.0%}"]
    return f"| {' | '.join([*cells, *leads, ', '.join(found['missed'])])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="cases whose name and dtype hold this text")
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of x")
    parser.add_argument("--json", type=Path, help="where to write every time")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in f"{case.name} {case.dtype}"]
    if not cases:
        parser.error(f"no case is named {options.only!r}")
    try:
        cupy = usable_cupy()
    except MachineError as error:
        sys.exit(str(error))
    import torch

    print(f"{list_gpus()[0].name}, CuPy {cupy.__version__}, PyTorch {torch.__version__}\n")
    columns = ["Case", "GB/s", "Of a copy", *(f"Lead over {name}" for name in PEERS), "Missed"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = []
    for case in cases:
        results.append(measure(case, options.megabytes * 10**6, cupy, torch))
        print(table_row(results[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
        # Each library keeps what it has freed, where the other cannot use it.
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
    sys.exit(any(found["missed"] for found in results))


if __name__ == "__main__":
    main()
