"""A stand-in for CuPy: NumPy does its array functions, and the harness runs its raw kernels.

It offers only what has been checked against CuPy's source, and is as strict where CuPy differs
from NumPy: arrays never mix with NumPy's, a reduction gives an array, new memory holds rubbish,
and a cast flushes float32's subnormal values to zero.
"""

import math
import operator
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np
import standin_device as device
from standin_device import MACHINE, TRANSFER_SECONDS, Memory, MemoryPointer

from tensorop_cli.native.cuda import programs

FUNCTIONS = ("abs", "exp2", "frexp", "full_like", "hypot", "isfinite", "isinf", "isnan", "ldexp")
FUNCTIONS += ("log2", "maximum", "minimum", "ones_like", "sqrt", "where", "zeros", "zeros_like")
FUNCTIONS += ("exp", "log1p", "log", "tanh", "sin", "cos", "arange", "repeat", "take_along_axis")
OPERATORS = ["add", "sub", "mul", "truediv", "pow", "and", "or", "matmul"]
SHARED_BYTES_UNASKED = 48 << 10


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        size = math.prod(shape) if isinstance(shape, tuple) else shape
        memptr = memptr or MemoryPointer(Memory(size * np.dtype(dtype).itemsize), 0)
        self.data, self.device = memptr, memptr.mem.device
        offset = memptr.ptr - memptr.mem.ptr if size else 0
        self._host = np.ndarray(shape, dtype, memptr.mem.bytes, offset, strides)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __iter__(self):
        return (self[index] for index in range(self.shape[0]))

    def __getitem__(self, key):
        if isinstance(key, ndarray):
            return _computed(operator.getitem, self, key)
        key = key if isinstance(key, tuple) else (key,)
        return self._viewed(self._host[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        assert isinstance(value, ndarray), "CuPy refuses assignment from a NumPy array"
        MACHINE.enqueue("copy", [self.data.mem, value.data.mem])
        self._host[key] = _cast(value._host, self.dtype)

    def view(self, dtype):
        return self._viewed(self._host.view(dtype))

    def transpose(self, *axes):
        return self._viewed(self._host.transpose(*axes))

    def reshape(self, *shape):
        reshaped = self._host.reshape(*shape)
        if self.size and not np.may_share_memory(reshaped, self._host):
            return self.astype(self.dtype, order="C").reshape(*shape)
        return self._viewed(reshaped)

    def astype(self, dtype, order="K"):
        return _computed(_cast, self, dtype, order=order)

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def get(self, *, out=None, blocking=True):
        stream = MACHINE.enqueue("download", [self.data.mem], TRANSFER_SECONDS)
        out, values = np.empty(self.shape, self.dtype) if out is None else out, self._host.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.c_contiguous
        assert blocking or MACHINE.is_pinned(out), "only a copy to pinned memory runs by itself"
        stream.when_finished(lambda: np.copyto(out, values))
        if blocking:
            stream.synchronize()
        return out

    def set(self, arr):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        pinned = MACHINE.is_pinned(arr)
        kind = "pinned upload" if pinned else "upload"
        stream = MACHINE.enqueue(kind, [self.data.mem], TRANSFER_SECONDS)
        self._host[...], sent = arr, arr.tobytes()

        def check_unchanged():
            assert arr.tobytes() == sent, "a pinned buffer changed while it was being copied"

        if pinned:
            stream.when_finished(check_unchanged)

    def _viewed(self, host):
        pointer = self.data + (host.ctypes.data - self._host.ctypes.data if host.size else 0)
        return ndarray(host.shape, host.dtype, pointer, host.strides)


def _cast(host, dtype, order="K"):
    def flushed(values):
        tiny = values.dtype == np.float32 and abs(values) < np.finfo(np.float32).smallest_normal
        return np.where(tiny, np.copysign(0, values), values) if np.any(tiny) else values

    if host.dtype == dtype:
        return host.copy(order)
    return flushed(flushed(host).astype(dtype)).astype(dtype, order)


def _computed(function, *arguments, **keywords):
    assert not any(isinstance(each, np.ndarray) for each in arguments), "a NumPy array on the GPU"
    arrays = [each for each in arguments if isinstance(each, ndarray)]
    MACHINE.compile((function, *(each.dtype for each in arrays)))
    with np.errstate(all="ignore"):
        hosts = (each._host if isinstance(each, ndarray) else each for each in arguments)
        result = function(*hosts, **keywords)
    results = [np.asarray(each) for each in (result if isinstance(result, tuple) else (result,))]
    made = [ndarray(each.shape, each.dtype) for each in results]
    for array, values in zip(made, results, strict=True):
        array._host[...] = values
    MACHINE.enqueue("function", [each.data.mem for each in (*arrays, *made)])
    return tuple(made) if isinstance(result, tuple) else made[0]


def _on_gpu(function):
    return lambda *arguments, **keywords: _computed(function, *arguments, **keywords)


def _in_place(function):
    def method(self, other):
        _computed(function, self, other)
        return self

    return method


def _reflected(function):
    return lambda self, other: _computed(function, other, self)


for _name in ("shape", "dtype", "strides", "size", "ndim", "itemsize", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_host.{_name}")))
ndarray.flags = property(lambda self: SimpleNamespace(c_contiguous=self._host.flags.c_contiguous))
for _name in ("sum", "max", "min", "any"):
    setattr(ndarray, _name, _on_gpu(getattr(np.ndarray, _name)))
for _name in (*OPERATORS, "abs", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", _on_gpu(getattr(operator, f"__{_name}__")))
for _name in OPERATORS:
    setattr(ndarray, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
    setattr(ndarray, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(a, *, order=None):
    array = ndarray(a.shape, a.dtype)
    array.set(a)
    return array


def ascontiguousarray(a):
    return (a if a.flags.c_contiguous else a.astype(a.dtype, order="C")).reshape(a.shape or (1,))


def broadcast_to(array, shape):
    return array._viewed(np.broadcast_to(array._host, shape))


def swapaxes(a, axis1, axis2):
    return a._viewed(a._host.swapaxes(axis1, axis2))


def _joining(function):
    return lambda arrays, axis: _computed(lambda *hosts: function(hosts, axis), *arrays)


def special_module():
    """For `sys.modules`, as `cupyx.scipy.special`."""
    return SimpleNamespace(ndtr=_on_gpu(import_module("scipy.special").ndtr))


class RawKernel:
    blocks_run = None
    """Set to run only so many of the last blocks."""

    def __init__(self, code, name, options=()):
        self._name, self._variant = name, name.removeprefix(programs.ENTRY.format(""))
        assert (code, options) == (programs.source(self._variant), programs.OPTIONS)
        self.max_dynamic_shared_size_bytes = SHARED_BYTES_UNASKED

    def __call__(self, grid, block, args, *, shared_mem=0):
        (blocks,), (threads,), (argument,) = grid, block, args
        variant = programs.VARIANTS[self._variant]
        assert 0 < blocks < 2**31 and 0 < threads <= variant.bounds[0]
        assert shared_mem <= min(self.max_dynamic_shared_size_bytes, MACHINE.shared_bytes)
        assert isinstance(argument, np.ndarray) and argument.size == 1
        words = zip(
            variant.argument.fields.values(), argument.view(np.uint64).tolist(), strict=True
        )
        memories = [_allocation_at(word) for code, word in words if code == "Q" and word]
        MACHINE.compile(self._name)
        MACHINE.enqueue(self._variant, memories)
        MACHINE.harness.launch(
            *(self._name, blocks, threads, shared_mem, argument.tobytes()),
            [(memory.ptr, memory.size) for memory in memories],
            first_block=blocks - min(blocks, self.blocks_run or blocks),
        )


def _allocation_at(address):
    if memory := MACHINE.allocations.get(address):
        return memory
    alive = (reference() for reference in MACHINE.allocations.valuerefs())
    (memory,) = (each for each in alive if each and 0 <= address - each.ptr < each.size)
    return memory


def new_module():
    """A module to put in `sys.modules` as `cupy`."""
    cupy = ModuleType("cupy")
    vars(cupy).update({name: _on_gpu(getattr(np, name)) for name in FUNCTIONS})
    for each in (ndarray, empty, asarray, ascontiguousarray, broadcast_to, swapaxes, RawKernel):
        setattr(cupy, each.__name__, each)
    cupy.stack, cupy.concatenate = _joining(np.stack), _joining(np.concatenate)
    cupy.__version__ = "14.0.0"
    cupy.cuda = SimpleNamespace(
        Device=device.Device,
        Stream=device.Stream,
        Event=device.Event,
        get_elapsed_time=device.get_elapsed_time,
        alloc_pinned_memory=device.alloc_pinned_memory,
        memory=SimpleNamespace(OutOfMemoryError=device.OutOfMemoryError),
        compiler=SimpleNamespace(CompileException=device.CompileException),
        nvrtc=SimpleNamespace(getVersion=lambda: (12, 9)),
        runtime=SimpleNamespace(
            CUDARuntimeError=device.CUDARuntimeError,
            getDeviceCount=lambda: 2,
            getDeviceProperties=device.device_properties,
            driverGetVersion=lambda: 12090,
        ),
    )
    return cupy
