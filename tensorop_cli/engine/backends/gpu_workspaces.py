"""One worker's share of a GPU.

CuPy's current device and stream belong to a thread, so every method sets them for itself.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import prod
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Shape
from tensorop_cli.engine.backends.gpu_memory import GpuStorage
from tensorop_cli.native.device import Device
from tensorop_cli.tensors.tensor import HostArray, Tensor

# CuPy keeps freed memory for the stream that used it, so a new stream for each job would
# strand the buffers of the last.
_IDLE_STREAMS: defaultdict[tuple[Any, int], SimpleQueue[Any]] = defaultdict(SimpleQueue)


class Span(NamedTuple):
    """Two CUDA events."""

    phase: str
    start: Any
    end: Any


def seconds_of(cupy: Any, spans: Iterable[Span]) -> dict[str, float]:
    """Waits for the spans to end."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for phase, start, end in spans:
        end.synchronize()
        seconds[phase] += cupy.cuda.get_elapsed_time(start, end) / 1000
    return seconds


class GpuWorkspace:
    """Works on the caller's stream. It records its work in `spans`, if it is given any."""

    may_wait = False

    def __init__(self, cupy: Any, gpu: Any, device: Device, spans: list[Span] | None) -> None:
        self.device = device
        self._cupy, self._gpu, self._spans = cupy, gpu, spans
        self._stream: AbstractContextManager[Any] = nullcontext()
        self._buffers: dict[str, Array] = {}

    def timed(self, code: Any) -> Any:
        return code

    def buffer(self, role: str, shape: Shape, dtype: DType) -> Array:
        needed = prod(shape) * dtype.itemsize
        if role not in self._buffers or self._buffers[role].size < needed:
            with self._active():
                self._buffers[role] = self._cupy.empty(needed, "uint8")
        return self._cupy.ndarray(shape, dtype.carrier, self._buffers[role].data)

    def resident(self, tensor: Tensor) -> Array | None:
        storage = tensor.storage
        return storage.resident(tensor.layout) if isinstance(storage, GpuStorage) else None

    def load(self, role: str, tensor: Tensor) -> Array:
        values = self.buffer(role, tensor.layout.shape, tensor.layout.dtype)
        own = self.resident(tensor)
        if own is None:
            self._upload(role, tensor, values)
        else:
            self._copy(own, values)
        return values

    def store(self, tensor: Tensor, values: Array) -> None:
        own = self.resident(tensor)
        if own is None:
            self._download(values, tensor)
        else:
            self._copy(values, own)

    def to_host(self, values: Array) -> HostArray:
        with self._active("transfer"):
            return cast(HostArray, values.get())

    def from_host(self, values: HostArray) -> Array:
        with self._active("transfer"):
            return self._cupy.asarray(values, order="C")

    def computing(self) -> AbstractContextManager[None]:
        return self._active("compute")

    def take_seconds(self) -> dict[str, float]:
        return {}

    def _copy(self, source: Array, target: Array) -> None:
        with self._active("compute"):
            target[...] = source

    def _upload(self, role: str, tensor: Tensor, values: Array) -> None:
        with self._active("transfer"):
            values.set(tensor.load())

    def _download(self, values: Array, tensor: Tensor) -> None:
        tensor.storage.write(tensor.layout, self.to_host(values))

    @contextmanager
    def _active(self, phase: str | None = None) -> Iterator[None]:
        cuda = self._cupy.cuda
        try:
            with self._gpu, self._stream:
                if phase is None or self._spans is None:
                    yield
                    return
                span = Span(phase, cuda.Event(), cuda.Event())
                span.start.record()
                yield
                span.end.record()
                self._spans.append(span)
        except cuda.memory.OutOfMemoryError:
            raise MachineError(
                f"GPU {self._gpu.id} is out of memory", "Lower --memory, or free some."
            ) from None
        except (RuntimeError, cuda.compiler.CompileException) as error:
            # CUDA's errors are RuntimeErrors, and so is CuPy's complaint of missing headers.
            raise MachineError(
                f"GPU {self._gpu.id} failed: {error}", "tensorop backends --test checks it."
            ) from error


class StreamingWorkspace(GpuWorkspace):
    """Takes tiles between the host and the GPU, through pinned buffers, on a stream of its own.

    So one worker's transfers overlap another's kernels, and a third's reading.
    """

    may_wait = True
    _spans: list[Span]

    def __init__(self, cupy: Any, gpu: Any, device: Device) -> None:
        super().__init__(cupy, gpu, device, [])
        idle = _IDLE_STREAMS[cupy, gpu.id]
        try:
            stream = idle.get_nowait()
        except Empty:
            with self._active():
                stream = cupy.cuda.Stream()
        self._stream = stream
        weakref.finalize(self, idle.put, stream)
        # A strong reference would leave the buffers to the garbage collector.
        self._timer = partial(GpuWorkspace._active, weakref.proxy(self), "compute")
        self._seen: set[object] = set()
        self._pinned: dict[str, HostArray] = {}
        self._uploads: dict[str, Span] = {}
        self._seconds = {"read": 0.0, "write": 0.0}

    def timed(self, code: Any) -> Any:
        return _Timed(code, self._timer, self._seen)

    def computing(self) -> AbstractContextManager[None]:
        return self._active()  # The kernels time themselves.

    def take_seconds(self) -> dict[str, float]:
        with self._active():
            seconds = self._seconds | seconds_of(self._cupy, self._spans)
        self._spans.clear()
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        return seconds

    def _upload(self, role: str, tensor: Tensor, values: Array) -> None:
        if role in self._uploads:
            self._uploads[role].end.synchronize()
        staged = self._staging(role, values)
        start = perf_counter()
        tensor.storage.read(tensor.layout, staged)
        self._seconds["read"] += perf_counter() - start
        with self._active("transfer"):
            values.set(staged)
        self._uploads[role] = self._spans[-1]

    def _download(self, values: Array, tensor: Tensor) -> None:
        staged = self._staging("download", values)
        with self._active("transfer"):
            values.get(out=staged, blocking=False)
        with self._active():
            self._spans[-1].end.synchronize()
        start = perf_counter()
        tensor.storage.write(tensor.layout, staged)
        self._seconds["write"] += perf_counter() - start

    def _staging(self, role: str, like: Array) -> HostArray:
        if role not in self._pinned or self._pinned[role].size < like.nbytes:
            with self._active():
                memory = self._cupy.cuda.alloc_pinned_memory(like.nbytes)
            self._pinned[role] = np.frombuffer(memory, np.uint8, like.nbytes)
        return np.ndarray(like.shape, like.dtype, self._pinned[role])


class _Timed:
    """Code whose time leaves out compilation, which CuPy does in the middle of a first call.

    Each new kind of call is made once untimed. That is harmless: outputs never overlap inputs.
    """

    def __init__(
        self, code: Any, timed: Callable[[], AbstractContextManager[None]], seen: set[object]
    ) -> None:
        self._code, self._timed, self._seen = code, timed, seen

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._code, name)
        if not callable(method):
            return method

        def call(*arguments: Any) -> Any:
            if (kind := (type(self._code), name, _kind_of(arguments))) not in self._seen:
                method(*arguments)
                self._seen.add(kind)
            with self._timed():
                return method(*arguments)

        return call


def _kind_of(argument: Any) -> object:
    if isinstance(argument, tuple):
        return tuple(map(_kind_of, argument))
    return (argument.shape, argument.dtype) if hasattr(argument, "shape") else argument
