"""What the engine needs of a device."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.native.device import Device
from tensorop_cli.tensors.tensor import HostArray, Tensor


class Workspace(Protocol):
    """One worker's buffers. A `role` names a buffer, which its next use overwrites."""

    device: Device
    may_wait: bool
    """Whether the host may look at results, which on a GPU means waiting for them."""

    def timed(self, code: Any) -> Any:
        """The kernel or device, with its methods timed if `computing` cannot time them."""

    def buffer(self, role: str, shape: Shape, dtype: DType) -> Array:
        """A dense array on the device, with any contents."""

    def resident(self, tensor: Tensor) -> Array | None:
        """The tensor's own memory as an array, if it is on this device."""

    def load(self, role: str, tensor: Tensor) -> Array:
        """A dense copy on the device."""

    def store(self, tensor: Tensor, values: Array) -> None: ...

    def to_host(self, values: Array) -> HostArray:
        """An array that no later tile overwrites."""

    def from_host(self, values: HostArray) -> Array: ...

    def computing(self) -> AbstractContextManager[None]:
        """Counts what runs inside as kernel time."""

    def take_seconds(self) -> dict[str, float]:
        """The time spent since the last call, by phase: read, compute, write and any others."""


class Backend(Protocol):
    name: str
    kernel: str
    notices: tuple[str, ...]
    shared_phases: tuple[str, ...]
    """Those in which workers take turns on one device, so that their times add up."""

    def tile_elements(self, elements: int, itemsize: int, in_memory: bool) -> int:
        """The best size for the tiles of a tensor. It must not depend on the thread count."""

    def workspace(self, far_output: bool) -> Workspace:
        """`far_output`: results go straight to memory, and are too many to stay in cache."""

    def empty(self, dtype: DType, shape: Shape) -> Tensor:
        """A dense tensor in the device's memory."""

    def stopwatch(self, laps: list[float]) -> AbstractContextManager[None]:
        """Appends the seconds that the device took over what ran inside."""
