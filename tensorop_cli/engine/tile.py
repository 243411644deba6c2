"""One pass over one tile: read, compute, write. This is all that a worker ever runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Box, Shape
from tensorop_cli.engine.backend import Lane
from tensorop_cli.kernels.extremes import Scaled
from tensorop_cli.kernels.interface import Array
from tensorop_cli.reductions.work import Arrays, Operand, Pass, State, Work
from tensorop_cli.store.tensor import HostArray, Tensor

_LARGEST_EXACT_INTEGER = 2**53


class Sweep(NamedTuple):
    """What all the tiles of a pass share. An output with no tensors is computed and dropped."""

    work: Work
    step: Pass
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Sequence[Tensor]]
    returned: frozenset[str]
    """Summed outputs, whose shares go back to be added in order."""


class Task(NamedTuple):
    box: Box
    known: tuple[State, ...]


class Result(NamedTuple):
    box: Box
    partial: State
    shares: Mapping[str, HostArray | Scaled]
    kernel: str
    seconds: Mapping[str, float]
    warnings: tuple[str, ...]


class _Loaded(NamedTuple):
    values: Array
    ordinary: bool
    warnings: tuple[str, ...]


class Worker:
    """Runs tiles of one piece of work on one lane."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._kept: dict[str, tuple[Box, _Loaded]] = {}

    def run(self, sweep: Sweep, task: Task) -> Result:
        lane, work, step = self.lane, sweep.work, sweep.step
        loaded = {name: self._input(sweep, name, task.box) for name in step.reads}
        arrays: Arrays = {name: each.values for name, each in loaded.items()}
        targets: dict[str, list[Tensor]] = {}
        in_place: Arrays = {}
        for name in step.writes:
            operand = work.outputs[name]
            box = operand_box(operand.shape, task.box)
            targets[name] = [tensor.tile(box) for tensor in sweep.outputs.get(name, ())]
            own = self._own_memory(targets[name], operand.dtype)
            if own is None:
                arrays[name] = lane.buffer(name, box_shape(box), operand.dtype)
            else:
                arrays[name] = in_place[name] = own

        ordinary = all(each.ordinary for each in loaded.values())
        ordinary &= all(getattr(state, "exponent", None) is None for state in task.known)
        kernels = lane.kernels if work.compiled and ordinary else lane.array_kernels
        known = tuple(_moved(state, lane.from_host) for state in task.known)
        with lane.computing():
            partial = step.run(kernels, arrays, known)

        shares = {}
        for name in step.writes:
            values = arrays[name]
            if name in sweep.returned:
                is_scaled = isinstance(values, Scaled)
                shares[name] = _moved(values, lane.to_host) if is_scaled else lane.to_host(values)
            elif values is not in_place.get(name):
                self._output(name, values, work.outputs[name].dtype, targets[name])
        warnings = tuple(warning for each in loaded.values() for warning in each.warnings)
        partial = _moved(partial, lane.to_host)
        return Result(task.box, partial, shares, kernels.name, lane.take_seconds(), warnings)

    def _input(self, sweep: Sweep, name: str, tile: Box) -> _Loaded:
        operand = sweep.work.inputs[name]
        box = operand_box(operand.shape, tile)
        # A weight is usually the same for every tile.
        if name not in self._kept or self._kept[name][0] != box:
            tensor = sweep.inputs[name].tile(box)
            self._kept[name] = box, self._load(name, tensor, operand, bool(sweep.work.reduced))
        return self._kept[name][1]

    def _load(self, name: str, tensor: Tensor, operand: Operand, computed: bool) -> _Loaded:
        lane, stored = self.lane, tensor.layout.dtype
        may_be_extreme = computed and stored == FLOAT64
        used_as_it_is = operand.any_strides and stored == operand.dtype and not may_be_extreme
        values = lane.resident(tensor)
        if values is None or not (used_as_it_is or values.flags.c_contiguous):
            values = lane.load(name, tensor)
        if stored == operand.dtype and not may_be_extreme:
            return _Loaded(values, True, ())
        warnings: tuple[str, ...] = ()
        with lane.computing():
            ordinary = not may_be_extreme or lane.kernels.takes(values)
            if stored.kind == "int" and stored.itemsize == 8 and _past_float64(values):
                warnings = (f"{name} holds integers past 2^53, which were rounded to float64",)
            if stored != operand.dtype:
                converted = lane.buffer(f"{name} converted", values.shape, operand.dtype)
                lane.kernels.convert(values, stored, converted, operand.dtype)
                values = converted
        return _Loaded(values, ordinary, warnings)

    def _own_memory(self, targets: Sequence[Tensor], dtype: DType) -> Array | None:
        """The target itself, where a kernel can write straight into it."""
        if len(targets) != 1 or targets[0].layout.dtype != dtype:
            return None
        values = self.lane.resident(targets[0])
        return values if values is not None and values.flags.c_contiguous else None

    def _output(self, name: str, values: Array, dtype: DType, targets: Sequence[Tensor]) -> None:
        if not targets:
            return
        lane, layout = self.lane, targets[0].layout
        if isinstance(values, Scaled):
            with lane.computing():
                values = values.at()
        values = values.reshape(layout.shape)
        if layout.dtype != dtype:
            own = self._own_memory(targets, layout.dtype)
            rounded = (
                lane.buffer(f"{name} rounded", layout.shape, layout.dtype) if own is None else own
            )
            with lane.computing():
                lane.kernels.convert(values, dtype, rounded, layout.dtype)
            if own is not None:
                return
            values = rounded
        for target in targets:
            lane.store(target, values)


def operand_box(shape: Shape, tile: Box) -> Box:
    """The part of an operand that a tile of the domain touches."""
    return tuple([(0, 1) if size == 1 else part for size, part in zip(shape, tile, strict=True)])


def box_shape(box: Box) -> Shape:
    return tuple([size for _, size in box])


def _moved(state: State, move: Callable[[Array], Array]) -> State:
    if state is None:
        return None
    return state._make(move(field) if hasattr(field, "shape") else field for field in state)


def _past_float64(integers: Array) -> bool:
    return max(int(integers.max()), -int(integers.min())) > _LARGEST_EXACT_INTEGER
