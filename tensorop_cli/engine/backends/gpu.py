"""The cupy backend: tiles on a GPU, on the fused CUDA kernels or array code."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_bytes
from tensorop_cli.engine.backends.gpu_memory import gpu_tensor
from tensorop_cli.engine.backends.gpu_support import usable_cupy
from tensorop_cli.engine.backends.gpu_workspaces import (
    GpuWorkspace,
    Span,
    StreamingWorkspace,
    seconds_of,
)
from tensorop_cli.native.cuda.device import CudaDevice
from tensorop_cli.native.cuda.programs import launcher_for
from tensorop_cli.tensors.tensor import Tensor

# Long enough on the bus to hide what a tile costs in Python, and short enough that several
# workers fit the default budget.
_STREAMED_TILE_BYTES = 8 << 20
# Array code makes some ten float64 copies of a tile.
_ARRAY_TILE_ELEMENTS = 1 << 22
# On the GPU already, a tile is copied only if it is strided. A float64 one may also be the
# widened copy of another dtype, or go to array code.
_RESIDENT_TILE_BYTES = 4 << 30
_RESIDENT_FLOAT64_ELEMENTS = 1 << 24


class GpuBackend:
    """With `in_memory`, all work is queued on the caller's stream, and nothing waits for it."""

    name = "cupy"
    notices: tuple[str, ...] = ()
    shared_phases: tuple[str, ...] = ("transfer", "compute")

    def __init__(self, kernel: str, device: int, in_memory: bool) -> None:
        self.kernel = "cuda" if kernel == "auto" else kernel
        self._cupy = usable_cupy(device)
        self._gpu = self._cupy.cuda.Device(device)
        self._in_memory = in_memory
        self._spans: list[Span] | None = None

    def tile_elements(self, elements: int, itemsize: int, in_memory: bool) -> int:
        if not in_memory:
            return _STREAMED_TILE_BYTES // itemsize
        if self.kernel == "array":
            return _ARRAY_TILE_ELEMENTS
        return _RESIDENT_FLOAT64_ELEMENTS if itemsize == 8 else _RESIDENT_TILE_BYTES // itemsize

    def workspace(self, far_output: bool) -> GpuWorkspace:
        device = CudaDevice(launcher_for(self._cupy, self._gpu.id), self.kernel)
        if self._in_memory:
            return GpuWorkspace(self._cupy, self._gpu, device, self._spans)
        return StreamingWorkspace(self._cupy, self._gpu, device)

    def empty(self, dtype: DType, shape: Shape) -> Tensor:
        try:
            with self._gpu:
                return gpu_tensor(self._cupy.empty(shape, dtype.carrier), dtype)
        except MemoryError:
            needed = format_bytes(prod(shape) * dtype.itemsize)
            raise MachineError(
                f"a tensor of {needed} does not fit in the free memory of GPU {self._gpu.id}",
                "Files of any size stream through it, without --repeat.",
            ) from None

    @contextmanager
    def stopwatch(self, laps: list[float]) -> Iterator[None]:
        """Times the GPU's work between CUDA events, and not the planning before it."""
        spans: list[Span] = []
        self._spans = spans
        yield
        self._spans = None
        laps.append(sum(seconds_of(self._cupy, spans).values()))
