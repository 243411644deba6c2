"""How each array library's memory is seen as a tensor, and a tensor as one of its arrays.

No library is imported until the caller has one of its arrays, or names it.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tensorop_cli.api.dlpack import from_dlpack, is_on_host
from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.explain import broadcast_axes
from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.backends.gpu_memory import GpuStorage, gpu_tensor
from tensorop_cli.native.aligned import allocated, start_of
from tensorop_cli.tensors.memory import MemoryStorage, array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor

_BY_NUMPY_DTYPE = {np.dtype(name): dtype for name, dtype in DTYPES.items() if dtype.in_numpy}
# A view on a device is fetched without its surroundings if they exceed this, and 8 times itself.
_MOST_BYTES_FETCHED = 64 << 20

Located = tuple[Hashable, int]
"""All that an array's layout follows from, and the address of its first element."""
Allocator = Callable[[], tuple[Any, int]]
"""Makes a dense array, and gives its address too."""


class Framework:
    """NumPy's ways, which also serve lists and buffers. `name` is the argument's, for errors."""

    module, array_type = "numpy", "ndarray"
    has_views = True
    """Whether its arrays have strides, and can be written to."""

    @property
    def library(self) -> Any:
        return import_module(self.module)

    def owns(self, given: Any) -> bool:
        loaded = sys.modules.get(self.module)
        return loaded is not None and isinstance(given, getattr(loaded, self.array_type))

    def device_of(self, given: Any) -> Any:
        return None

    def device_named(self, name: str | None) -> Any:
        if name not in (None, "cpu"):
            raise ValueError("NumPy runs on the cpu only")
        return None

    def gpu_of(self, given: Any) -> int | None:
        """The CUDA device on which the cupy backend can reach the array, without a copy."""
        return None

    def on_gpu(self, name: str, given: Any) -> Tensor:
        raise NotImplementedError

    def on_host(self, name: str, given: Any) -> Tensor:
        """With the array's strides, over all of the memory that it is known to be a view of."""
        if type(given).__name__ == "MaskedArray":
            hint = "Fill it first: its mask would be ignored."
            raise InputError(f"{name} is a masked array", hint)
        array = np.asarray(given)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        dtype = _dtype_of(name, array.dtype)
        tensor = array_tensor(array.view(dtype.carrier), dtype)
        return tensor if array.base is None else _over_base(tensor, array)

    def array(self, tensor: Tensor, device: Any) -> Any:
        """It shares the tensor's memory, if that is on the device."""
        array, dtype = _resident(tensor), tensor.layout.dtype
        if isinstance(array, np.ndarray) and broadcast_axes(tensor.layout):
            array.flags.writeable = False  # As NumPy does: one write would change many elements.
        return _as_dtype(array, dtype)

    def locate(self, given: Any) -> Located | None:
        """None unless it is a plain array in the host's memory."""
        if type(given) is not np.ndarray:
            return None
        return (given.dtype, given.shape, given.strides, given.flags.aligned), start_of(given)

    def allocator(self, layout: Layout) -> Allocator:
        allocate = partial(allocated, layout.shape, np.dtype(layout.dtype.carrier), layout.nbytes)
        if layout.dtype.in_numpy:
            return allocate
        return lambda: (_as_dtype((made := allocate())[0], layout.dtype), made[1])

    def unwritable(self, given: Any) -> str | None:
        """Why results cannot be put into it."""
        if not self.owns(given):
            return f"is a {type(given).__name__}, not an array"
        return None if given.flags.writeable else "is read-only"

    def fill(self, given: Any, values: Tensor) -> None:
        given[...] = self.array(values, self.device_of(given))

    def mark_changed(self, given: Any) -> None:
        """After a write that the library did not see."""


class _Cupy(Framework):
    module = "cupy"

    def device_of(self, given: Any) -> int:
        return int(given.device.id)

    def device_named(self, name: str | None) -> int:
        index = int((name or "").removeprefix("cuda").removeprefix(":") or 0)
        with self.library.cuda.Device(index):
            return index

    def gpu_of(self, given: Any) -> int | None:
        return self.device_of(given)

    def on_gpu(self, name: str, given: Any) -> Tensor:
        dtype = _dtype_of(name, given.dtype)
        if any(step % dtype.itemsize for step in (given.data.ptr, *given.strides)):
            raise InputError(f"{name} is not aligned to its {dtype} elements, as a GPU needs")
        return _cupy_tensor(given, dtype)

    def on_host(self, name: str, given: Any) -> Tensor:
        tensor = self.on_gpu(name, given)
        layout, (low, high) = tensor.layout, tensor.layout.bounds
        if _is_mostly_gaps((high - low) * layout.dtype.itemsize, layout):
            return array_tensor(tensor.load(), layout.dtype)
        span = tensor.view(Layout(layout.dtype, (high - low,), (1,), low)).load()
        return Tensor(MemoryStorage(span), layout._replace(offset=-low))

    def array(self, tensor: Tensor, device: Any) -> Any:
        if isinstance(tensor.storage, MemoryStorage):
            with self.library.cuda.Device(device):
                tensor = Tensor(
                    GpuStorage(self.library.asarray(tensor.storage.elements)), tensor[1]
                )
        return super().array(tensor, device)

    def unwritable(self, given: Any) -> str | None:
        return None

    def fill(self, given: Any, values: Tensor) -> None:
        with given.device:
            super().fill(given, values)


class _Torch(Framework):
    module, array_type = "torch", "Tensor"

    def device_of(self, given: Any) -> Any:
        return given.device

    def device_named(self, name: str | None) -> Any:
        return self.library.empty(0, device=name or "cpu").device

    def gpu_of(self, given: Any) -> int | None:
        from importlib.util import find_spec

        reachable = given.is_cuda and self.library.version.cuda and find_spec("cupy")
        return int(given.device.index) if reachable else None

    def on_gpu(self, name: str, given: Any) -> Tensor:
        flat, layout = self._storage(name, given)
        cupy = import_module("cupy")
        with cupy.cuda.Device(given.device.index), self.library.cuda.device(given.device):
            return Tensor(GpuStorage(cupy.from_dlpack(flat)), layout)

    def on_host(self, name: str, given: Any) -> Tensor:
        flat, layout = self._storage(name, given)
        if not flat.is_cpu and _is_mostly_gaps(flat.numel(), layout):
            flat, layout = self._storage(name, given.detach().clone())
        return Tensor(MemoryStorage(flat.cpu().numpy().view(layout.dtype.carrier)), layout)

    def array(self, tensor: Tensor, device: Any) -> Any:
        torch, (storage, layout) = self.library, tensor
        dtype = getattr(torch, layout.dtype.name)
        if not layout.size:
            return torch.empty(layout.shape, dtype=dtype, device=device)
        if isinstance(storage, MemoryStorage):
            flat = torch.from_numpy(storage.elements.view(np.uint8)).to(device)
        else:
            span = tensor.view(Layout.dense(layout.dtype, (layout.bounds[1],)))
            with import_module("cupy").cuda.Device(device.index), torch.cuda.device(device):
                flat = torch.from_dlpack(_resident(span).view(np.uint8))
        return flat.view(dtype).as_strided(layout.shape, layout.strides, layout.offset)

    def locate(self, given: Any) -> Located | None:
        torch = sys.modules["torch"]
        if type(given) not in (torch.Tensor, torch.nn.Parameter):
            return None
        try:
            start, dtype = given.data_ptr(), given.dtype
            if not (start and given.is_cpu) or given.is_neg() or given.is_conj():
                return None
            return (dtype, given.shape, given.stride(), start % dtype.itemsize), start
        except RuntimeError:  # It is sparse, nested or the like.
            return None

    def allocator(self, layout: Layout) -> Allocator:
        empty, shape = self.library.empty, self.library.Size(layout.shape)
        dtype, cpu = getattr(self.library, layout.dtype.name), self.library.device("cpu")
        return lambda: (tensor := empty(shape, dtype=dtype, device=cpu), tensor.data_ptr())

    def unwritable(self, given: Any) -> str | None:
        if given.requires_grad and self.library.is_grad_enabled():
            return "requires a gradient"
        return "is a conjugated or negated view" if given.is_conj() or given.is_neg() else None

    def mark_changed(self, given: Any) -> None:
        self.library.autograd.graph.increment_version(given)

    def _storage(self, name: str, given: Any) -> tuple[Any, Layout]:
        """The bytes of the tensor's whole storage, and its place in them."""
        torch, dtype = self.library, _dtype_of(name, str(given.dtype).removeprefix("torch."))
        if given.layout != torch.strided or given.is_nested or given.is_meta:
            raise InputError(f"{name} is a sparse, nested or meta tensor", "Give a dense one.")
        plain = given.detach().resolve_conj().resolve_neg()
        count = plain.untyped_storage().nbytes() // dtype.itemsize
        layout = Layout(dtype, tuple(plain.shape), plain.stride(), plain.storage_offset())
        return plain.as_strided((count,), (1,), 0).view(torch.uint8), layout


class _Jax(Framework):
    module, array_type, has_views = "jax", "Array", False

    def device_of(self, given: Any) -> Any:
        return min(given.devices(), key=lambda device: device.id)

    def device_named(self, name: str | None) -> Any:
        platform, _, index = (name or "").partition(":")
        return self.library.devices(platform or None)[int(index or 0)]

    def array(self, tensor: Tensor, device: Any) -> Any:
        return self.library.device_put(super().array(tensor, None), device)

    def unwritable(self, given: Any) -> str | None:
        return "is a JAX array, which cannot be changed"


class _DLPack(Framework):
    """Any other library's arrays. Results are NumPy's, since the protocol cannot make one."""

    def owns(self, given: Any) -> bool:
        return hasattr(given, "__dlpack__") and not hasattr(given, "__array__")

    def on_host(self, name: str, given: Any) -> Tensor:
        array, dtype = from_dlpack(given)
        return array_tensor(array, dtype or _dtype_of(name, array.dtype))

    def unwritable(self, given: Any) -> str | None:
        if not is_on_host(given):
            return "is on a device, and offers only DLPack"
        try:
            return None if from_dlpack(given)[0].flags.writeable else "is read-only"
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            return f"cannot be read as an array: {error}"

    def fill(self, given: Any, values: Tensor) -> None:
        from_dlpack(given)[0][...] = values.load()


NUMPY, _DLPACK = Framework(), _DLPack()
FRAMEWORKS = {each.module: each for each in (NUMPY, _Torch(), _Jax(), _Cupy())}


def framework_of(given: Any) -> Framework:
    for each in FRAMEWORKS.values():
        if each.owns(given):
            return each
    return _DLPACK if _DLPACK.owns(given) else NUMPY


def _dtype_of(name: str, own: Any) -> DType:
    dtype = _BY_NUMPY_DTYPE.get(own) or DTYPES.get(getattr(own, "name", own))
    if dtype is None:
        raise InputError(f"{name} has dtype {own}", "Give an array of numbers.")
    return dtype


def _as_dtype(carried: Any, dtype: DType) -> Any:
    if dtype.in_numpy:
        return carried
    try:
        import ml_dtypes
    except ImportError:
        hint = "Install it: pip install ml_dtypes"
        raise InputError(f"a {dtype} array needs the ml_dtypes package", hint) from None
    return carried.view(getattr(ml_dtypes, dtype.name))


def _resident(tensor: Tensor) -> Any:
    array = tensor.storage.resident(tensor.layout)
    assert array is not None
    return array


def _cupy_tensor(given: Any, dtype: DType) -> Tensor:
    plain = sys.modules["cupy"].ndarray(given.shape, dtype.carrier, given.data, given.strides)
    return gpu_tensor(plain, dtype)


def _is_mostly_gaps(nbytes: int, layout: Layout) -> bool:
    return nbytes > max(_MOST_BYTES_FETCHED, 8 * layout.nbytes)


def _over_base(tensor: Tensor, array: HostArray) -> Tensor:
    """The same view, over the whole of the array that it was taken from."""
    base, layout = array.base, tensor.layout
    if not isinstance(base, np.ndarray) or not base.flags.forc or base.dtype.hasobject:
        return tensor
    size = layout.dtype.itemsize
    offset, misplaced = divmod(_resident(tensor).ctypes.data - base.ctypes.data, size)
    low, high = layout._replace(offset=offset).bounds
    if misplaced or not 0 <= low < high <= base.nbytes // size:
        return tensor
    whole: HostArray = np.ndarray(
        base.nbytes // size, layout.dtype.carrier, base.ravel("K").view("u1")
    )
    whole.flags.writeable &= array.flags.writeable
    return Tensor(MemoryStorage(whole), layout._replace(offset=offset))
