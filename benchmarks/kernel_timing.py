"""Times each case in memory on every library, and measures each one's error."""

import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import kernel_peers as peers
import ml_dtypes
import numpy as np
from kernel_cases import Case

PEERS = ("PyTorch", "ONNX Runtime", "NumPy")

_ROUNDS, _RUNS_A_ROUND = 5, 3
_FAR_BEHIND = 3
_SECONDS_FOR_THREADS_TO_PARK = 0.02
_SECONDS_OF_A_SLOW_RUN = 0.05
_SHARE_CHECKED = 16


class Measured(NamedTuple):
    case: Case
    seconds: dict[str, float]
    ulps: dict[str, float]

    @property
    def lead(self) -> float:
        """How many times faster tensorop is than the fastest peer."""
        return min(self.seconds[name] for name in PEERS if name in self.seconds) / self.own

    @property
    def own(self) -> float:
        return self.seconds["tensorop"]

    @property
    def share_of_copy(self) -> float:
        """Bytes a second, against the copy's. A copy, like a forward pass, moves x twice."""
        tensors_moved = {"forward": 2, "backward": 3, "p-norm": 1}[self.case.family]
        return tensors_moved / 2 * self.seconds["copy"] / self.own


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
    ulps = {name: _error(case, arrays, run) for name, run in able.items()}
    with ThreadPoolExecutor(threads) as pool:
        calls = {name: run.call for name, run in able.items()}
        calls["copy"] = peers.copy_call(arrays, pool, threads)
        seconds = {name: _best_time(call, 1) for name, call in calls.items()}
        for _ in range(_ROUNDS):
            # More runs could not make the fastest of a peer that is far behind it.
            cutoff = _FAR_BEHIND * min(seconds[name] for name in PEERS if name in seconds)
            for name, call in calls.items():
                if name not in PEERS or seconds[name] < cutoff:
                    runs = _RUNS_A_ROUND if seconds[name] < _SECONDS_OF_A_SLOW_RUN else 1
                    seconds[name] = min(seconds[name], _best_time(call, runs))
    return Measured(case, seconds, ulps)


def _best_time(call: peers.Call, runs: int) -> float:
    time.sleep(_SECONDS_FOR_THREADS_TO_PARK)
    return min(timeit.repeat(call, number=1, repeat=runs))


def _error(case: Case, arrays: peers.Arrays, run: peers.Run) -> float:
    """The largest, in ULP, which near zero are taken at 2^-10 of the root mean square."""
    part = _checked_part(case)
    inputs = {name: array[part] if array.ndim > 1 else array for name, array in arrays.items()}
    inputs |= {name: array[part] for name, array in run.saved.items()}
    got, reference = run.call()[part], peers.formula(case, inputs, np.float64)
    floor = np.sqrt(np.mean(np.square(reference))) / 1024
    _, exponent = np.frexp(np.maximum(np.abs(reference), floor))
    ulp = np.ldexp(1.0, exponent - 1 - ml_dtypes.finfo(got.dtype).nmant)
    return float((np.abs(got.astype(np.float64) - reference) / ulp).max())


def _checked_part(case: Case) -> tuple[slice, ...]:
    """A sixteenth of the tensor, cut along an axis that is not reduced."""
    axis = 1 if case.flags.get("dim") == 0 else 0
    return (*[slice(None)] * axis, slice(-(-case.shape[axis] // _SHARE_CHECKED)))
