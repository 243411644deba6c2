"""One pass over one tile: read, compute, write. This is all that a worker ever runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from tensorop_cli.core.arrays import Array, dense
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Box, box_shape
from tensorop_cli.core.scaled import Scaled
from tensorop_cli.engine.backends.interface import Workspace
from tensorop_cli.engine.blas import one_blas_thread
from tensorop_cli.engine.overflow import may_overflow, overflow_warnings
from tensorop_cli.engine.work import Arrays, Pass, State, Tile, Work
from tensorop_cli.native.overflow_flag import take_overflow
from tensorop_cli.tensors.tensor import HostArray, Tensor

_LARGEST_EXACT_INTEGER = 2**53


class BoundPass(NamedTuple):
    """A pass with its tensors. An output with no tensors is computed and dropped."""

    work: Work
    step: Pass
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Sequence[Tensor]]
    returned: frozenset[str]
    """Summed outputs, whose shares go back to be added in order."""


class TileTask(NamedTuple):
    box: Box
    known: tuple[State, ...]


class TileResult(NamedTuple):
    box: Box
    partial: State
    shares: Mapping[str, HostArray | Scaled]
    kernel: str
    seconds: Mapping[str, float]
    warnings: tuple[str, ...]


class _Loaded(NamedTuple):
    box: Box
    ordinary: bool
    by_dtype: dict[DType, Array]
    """The values as they are stored, and as they have been converted."""


class Worker:
    """Runs tiles of one piece of work."""

    def __init__(self, workspace: Workspace, work: Work) -> None:
        self._space, self._work = workspace, work
        self._loaded: dict[str, _Loaded] = {}
        self._warnings: tuple[str, ...] = ()
        kind = workspace.device.kind
        self._compiled = self._kernel(kind) if kind != "array" else None
        self._array_kernel: Any = None

    def run(self, bound: BoundPass, task: TileTask) -> TileResult:
        space, work, step = self._space, self._work, bound.step
        ordinary = all(getattr(state, "exponent", None) is None for state in task.known)
        for name in step.reads:
            ordinary &= self._load(name, bound.inputs[name], task.box)
        kernel, kernel_name, wide = self._compiled, space.device.name, None
        if work.kernels and not (kernel and ordinary):
            kernel = self._array_kernel = self._array_kernel or self._kernel("array")
            kernel_name, wide = "array", FLOAT64
        elif work.code:
            kernel, kernel_name = space.timed(work.code), "array"

        arrays: Arrays = {
            name: self._input(name, bound.inputs[name].layout.dtype, wide) for name in step.reads
        }
        targets: dict[str, list[Tensor]] = {}
        in_place: Arrays = {}
        for name in step.writes:
            operand = work.outputs[name]
            box, dtype = operand.box(task.box), wide or operand.dtype
            targets[name] = [tensor.tile(box) for tensor in bound.outputs.get(name, ())]
            if name not in arrays:
                own = in_place[name] = self._own_memory(targets[name], dtype, operand.any_strides)
                arrays[name] = space.buffer(name, box_shape(box), dtype) if own is None else own

        known = _moved(task.known, space.from_host)
        take_overflow()
        with space.computing(), one_blas_thread(work):
            partial = step.run(Tile(task.box, arrays, known, kernel))
        signalled = take_overflow()

        shares = {}
        for name in step.writes:
            dtype = wide or work.outputs[name].dtype
            # A GPU gives no signal, so its half-precision results are always searched.
            if targets[name] and (signalled or (kernel_name == "cuda" and dtype.itemsize == 2)):
                reads = (each for each in step.reads if each != name)
                sources = [(arrays[each], wide or work.inputs[each].dtype) for each in reads]
                self._watch(arrays[name], dtype, sources)
            if name in bound.returned:
                shares[name] = _moved(arrays[name], space.to_host)
            elif targets[name] and arrays[name] is not in_place.get(name):
                self._output(name, arrays[name], dtype, targets[name])
        partial, seconds = _moved(partial, space.to_host), space.take_seconds()
        return TileResult(task.box, partial, shares, kernel_name, seconds, self._warnings)

    def _kernel(self, kind: str) -> Any:
        work, space = self._work, self._space
        found = _kernel_for(work, kind)
        return found and space.timed(found(space.device, work.dtype))

    def _load(self, name: str, tensor: Tensor, tile: Box) -> bool:
        """Returns whether a compiled kernel can take the values."""
        space, operand, stored = self._space, self._work.inputs[name], tensor.layout.dtype
        box = operand.box(tile)
        # A weight is usually the same for every tile.
        if name not in self._loaded or self._loaded[name].box != box:
            tensor = tensor.tile(box)
            may_be_extreme = self._compiled is not None and stored == FLOAT64
            as_it_is = operand.any_strides and stored == operand.dtype and not may_be_extreme
            values = space.resident(tensor)
            if values is None or not (as_it_is or values.flags.c_contiguous):
                values = space.load(name, tensor)
            ordinary = True
            if may_be_extreme:
                with space.computing():
                    ordinary = space.timed(space.device).is_ordinary(values)
            self._loaded[name] = _Loaded(box, ordinary, {stored: values})
        return self._loaded[name].ordinary

    def _input(self, name: str, stored: DType, dtype: DType | None) -> Array:
        space, by_dtype = self._space, self._loaded[name].by_dtype
        dtype = dtype or self._work.inputs[name].dtype
        if dtype not in by_dtype:
            values = by_dtype[stored]
            by_dtype[dtype] = space.buffer(f"{name} as {dtype}", values.shape, dtype)
            with space.computing():
                if stored.kind == "int" and stored.itemsize == 8 and _past_float64(values):
                    text = f"{name} holds integers past 2^53, which were rounded to float64"
                    self._warnings = tuple(dict.fromkeys((*self._warnings, text)))
                values = dense(values)
                space.timed(space.device).convert(values, stored, by_dtype[dtype], dtype)
            if may_overflow(stored, dtype):
                self._watch(by_dtype[dtype], dtype, [(values, stored)])
        return by_dtype[dtype]

    def _watch(self, results: Array, dtype: DType, sources: list[tuple[Array, DType]]) -> None:
        if self._space.may_wait:
            with self._space.computing():
                results = results.at() if isinstance(results, Scaled) else results
                found = overflow_warnings(results, dtype, sources)
            self._warnings = tuple(dict.fromkeys((*self._warnings, *found)))

    def _own_memory(
        self, targets: Sequence[Tensor], dtype: DType, any_strides: bool = False
    ) -> Array | None:
        """The target itself, where a kernel can write straight into it."""
        if len(targets) != 1 or targets[0].layout.dtype != dtype:
            return None
        values = self._space.resident(targets[0])
        return values if values is not None and (any_strides or values.flags.c_contiguous) else None

    def _output(self, name: str, values: Array, dtype: DType, targets: Sequence[Tensor]) -> None:
        space, (wanted, shape, *_) = self._space, targets[0].layout
        if isinstance(values, Scaled):
            with space.computing():
                values = values.at()
        values = values.reshape(shape)
        if wanted != dtype:
            own = self._own_memory(targets, wanted)
            rounded = space.buffer(f"{name} rounded", shape, wanted) if own is None else own
            with space.computing():
                values = dense(values)
                space.timed(space.device).convert(values, dtype, rounded, wanted)
            if may_overflow(dtype, wanted):
                self._watch(rounded, wanted, [(values, dtype)])
            if own is not None:
                return
            values = rounded
        for target in targets:
            space.store(target, values)


def _kernel_for(work: Work, kind: str) -> Any:
    """The class. None if the family has none of this kind, or that cannot do this work."""
    found = work.kernels and _kernel_class(f"{work.kernels}.{kind}")
    fits = found and (kind == "array" or (work.compiled and work.dtype in found.dtypes))
    return found if fits else None


def has_kernel(work: Work, kind: str) -> bool:
    """Whether compiled code of this kind can do the work, if it needs a kernel at all."""
    return work.compiled and not (work.kernels and _kernel_class(f"{work.kernels}.{kind}") is None)


@cache
def _kernel_class(module: str) -> Any:
    return import_module(module).KERNEL if find_spec(module) else None


def _moved(state: State, move: Callable[[Array], Array]) -> State:
    """With each array in it moved between the host and the device."""
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)([_moved(each, move) for each in state])
    return move(state) if hasattr(state, "strides") else state


def _past_float64(integers: Array) -> bool:
    return max(int(integers.max()), -int(integers.min())) > _LARGEST_EXACT_INTEGER
