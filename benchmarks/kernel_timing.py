"""Times each case in memory on every library, and measures each one's error."""

import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import kernel_peers as peers
import ml_dtypes
import numpy as np
from kernel_cases import GROUPS, Case
from speed_results import PEERS, Measured

_ROUNDS, _RUNS_A_ROUND = 5, 3
_SECONDS_A_ROUND = 0.02
_FAR_BEHIND = 3
_SECONDS_FOR_THREADS_TO_PARK = 0.02
_SECONDS_OF_A_SLOW_RUN = 0.05
_SHARE_CHECKED = 16


def measure(case: Case, threads: int, kernel: str) -> Measured:
    """The libraries take turns, so that a busy moment of the machine falls on all of them."""
    arrays = case.arrays()
    offered = {
        "tensorop": peers.tensorop_run(case, arrays, threads, kernel),
        "PyTorch": peers.torch_run(case, arrays, threads),
        "ONNX Runtime": peers.onnxruntime_run(case, arrays, threads),
        "NumPy": peers.numpy_run(case, arrays),
    }
    able = {name: run for name, run in offered.items() if run is not None}
    ulps, first = {}, {}
    for name, run in able.items():
        start = time.perf_counter()
        output = run.as_array(run.call())
        first[name] = time.perf_counter() - start
        ulps[name] = _error(case, arrays, run.saved, output)
        del output
    with ThreadPoolExecutor(threads) as pool:
        calls = {name: run.call for name, run in able.items()}
        calls["copy"] = peers.copy_call(arrays, pool, threads)
        # NumPy has nothing to warm up, and may take a second, so its first run counts.
        seconds = {n: first[n] if n == "NumPy" else _best_time(calls[n], 1) for n in calls}
        for _ in range(_ROUNDS):
            # More runs could not make the fastest of a peer that is far behind it.
            cutoff = _FAR_BEHIND * min(seconds[name] for name in PEERS if name in seconds)
            for name, call in calls.items():
                if name not in PEERS or seconds[name] < cutoff or (case.rows and name != "NumPy"):
                    runs = max(_RUNS_A_ROUND, int(_SECONDS_A_ROUND / seconds[name]))
                    runs = runs if seconds[name] < _SECONDS_OF_A_SLOW_RUN else 1
                    seconds[name] = min(seconds[name], _best_time(call, runs))
    return Measured(case, seconds, ulps)


def _best_time(call: peers.Call, runs: int) -> float:
    time.sleep(_SECONDS_FOR_THREADS_TO_PARK)
    return min(timeit.repeat(call, number=1, repeat=runs))


def _error(case: Case, arrays: peers.Arrays, saved: peers.Arrays, output: np.ndarray) -> float:
    """The largest, in ULP, which near zero are taken at 2^-10 of the root mean square."""
    part = _checked_part(case)
    channels = part[-1] if _is_cut_by_channels(case) else slice(None)
    if case.shape[0] == 1:
        case = case._replace(flags=case.flags | {"groups": GROUPS // _SHARE_CHECKED})
    inputs = {name: each[part if each.ndim > 1 else channels] for name, each in arrays.items()}
    inputs |= {name: each[part[-1]] for name, each in saved.items()}
    got, reference = output[part], peers.formula(case, inputs, np.float64)
    least_normal = float(ml_dtypes.finfo(got.dtype).smallest_normal)
    floor = max(np.sqrt(np.mean(np.square(reference))) / 1024, least_normal)
    _, exponent = np.frexp(np.maximum(np.abs(reference), floor))
    ulp = np.ldexp(1.0, exponent - 1 - ml_dtypes.finfo(got.dtype).nmant)
    return float((np.abs(got.astype(np.float64) - reference) / ulp).max())


def _checked_part(case: Case) -> tuple[slice, ...]:
    """A sixteenth of the tensor, cut along an axis that is not reduced."""
    axis = 1 if case.flags.get("dim") == 0 else 0
    if _is_cut_by_channels(case):
        axis = 1 if case.flags["format"] == "nchw" else 3
    return (*[slice(None)] * axis, slice(-(-case.shape[axis] // _SHARE_CHECKED)))


def _is_cut_by_channels(case: Case) -> bool:
    return "training" in case.flags or case.shape[0] == 1
