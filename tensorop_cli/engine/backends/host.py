"""The numpy backend: tiles in the host's memory, on compiled kernels or array code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from time import perf_counter
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_bytes, format_list
from tensorop_cli.native.aligned import aligned_empty
from tensorop_cli.native.cpu import library
from tensorop_cli.native.cpu.device import CpuDevice
from tensorop_cli.native.device import Device
from tensorop_cli.native.overflow_flag import note_overflow
from tensorop_cli.tensors.memory import MemoryStorage, empty_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor

# A streamed tile stays in cache from its read to its write.
_STREAMED_TILE_BYTES = 1 << 20
# Array code makes several float64 copies of a tile, which should stay in cache too.
_ARRAY_TILE_ELEMENTS = 1 << 16
# In memory, the kernels manage the cache themselves: tiles only share the work out.
# They are cut smaller only so that Ctrl-C stops a job soon.
_RESIDENT_TILE_BYTES = 128 << 20
CORES = os.cpu_count() or 1


class HostBackend:
    name = "numpy"
    shared_phases: tuple[str, ...] = ()

    def __init__(self, kernel: str) -> None:
        self.notices: tuple[str, ...] = ()
        if kernel == "auto":
            kernel = next(iter(library.runnable()), "array")
            if kernel == "array":
                self.notices = (f"using the slower array kernel: {library.why_not('portable')}",)
        elif kernel != "array":
            _check_build(kernel)
        self.kernel = kernel

    def tile_elements(self, elements: int, itemsize: int, in_memory: bool) -> int:
        if self.kernel == "array":
            return _ARRAY_TILE_ELEMENTS
        rounds = -(-elements * itemsize // (_RESIDENT_TILE_BYTES * CORES))
        shared_out = -(-elements // (rounds * CORES)) if in_memory else 0
        return max(_STREAMED_TILE_BYTES // itemsize, shared_out)

    def workspace(self, far_output: bool) -> "HostWorkspace":
        if self.kernel == "array":
            return HostWorkspace(Device())
        return HostWorkspace(CpuDevice(self.kernel, streaming=far_output))

    def empty(self, dtype: DType, shape: Shape) -> Tensor:
        needed = prod(shape) * dtype.itemsize
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > installed:
            raise MachineError(
                f"a tensor of {format_bytes(needed)} does not fit in this machine's "
                f"{format_bytes(installed)} of memory"
            )
        return empty_tensor(dtype, shape)

    @contextmanager
    def stopwatch(self, laps: list[float]) -> Iterator[None]:
        start = perf_counter()
        yield
        laps.append(perf_counter() - start)


class HostWorkspace:
    may_wait = True

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[str, HostArray] = {}
        self._seconds = {"read": 0.0, "compute": 0.0, "write": 0.0}
        self._computing = _Computing(self._seconds)

    def timed(self, code: Any) -> Any:
        return code

    def buffer(self, role: str, shape: Shape, dtype: DType) -> HostArray:
        needed = prod(shape) * dtype.itemsize
        if role not in self._buffers or self._buffers[role].size < needed:
            self._buffers[role] = aligned_empty((needed,), "uint8")
        return np.ndarray(shape, dtype.carrier, self._buffers[role])

    def resident(self, tensor: Tensor) -> HostArray | None:
        storage = tensor.storage
        return storage.resident(tensor.layout) if isinstance(storage, MemoryStorage) else None

    def load(self, role: str, tensor: Tensor) -> HostArray:
        start = perf_counter()
        values = self.buffer(role, tensor.layout.shape, tensor.layout.dtype)
        tensor.storage.read(tensor.layout, values)
        self._seconds["read"] += perf_counter() - start
        return values

    def store(self, tensor: Tensor, values: HostArray) -> None:
        start = perf_counter()
        tensor.storage.write(tensor.layout, values)
        self._seconds["write"] += perf_counter() - start

    def to_host(self, values: HostArray) -> HostArray:
        return values.copy()

    def from_host(self, values: HostArray) -> HostArray:
        return values

    def computing(self) -> "_Computing":
        return self._computing

    def take_seconds(self) -> dict[str, float]:
        seconds = dict(self._seconds)
        self._seconds.update(read=0.0, compute=0.0, write=0.0)
        return seconds


class _Computing:
    """Times kernels, to which NaN and infinity are results like any other.

    A class, since it is entered several times a tile and a generator costs more.
    """

    def __init__(self, seconds: dict[str, float]) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        self._quiet = np.errstate(all="ignore", over="call", call=note_overflow)
        self._quiet.__enter__()
        self._start = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds["compute"] += perf_counter() - self._start
        self._quiet.__exit__(None, None, None)


def _check_build(kernel: str) -> None:
    choices = f"Use {format_list(('auto', *library.runnable(), 'array'), 'or')}."
    if reason := library.why_not(kernel):
        raise MachineError(f"the {kernel} kernel cannot run: {reason}", choices)
