"""Float64 arrays whose arithmetic is recorded, and then run by the compiled core in one pass.

A model is written once, in NumPy. Given these arrays it makes no temporaries and holds no GIL.
Whatever the core has no step for is left to NumPy, which is handed the values.
"""

import struct
from collections.abc import Sequence
from ctypes import Structure, addressof, c_int64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.native.aligned import aligned_empty
from tensorop_cli.native.cpu.library import function
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.tensors.tensor import HostArray

LEAST_ELEMENTS = 1 << 13
"""NumPy is done with a smaller array before its steps could be recorded."""
BLOCK = 384

Step = IntEnum(
    "Step",
    "copy round add subtract multiply divide minimum maximum hypot negative absolute sqrt "
    "row_sum row_min row_max count tally",
    start=0,
)
_UFUNCS = {getattr(np, step.name): step for step in Step if Step.add <= step <= Step.sqrt}
_REGISTER = 4
_INSTRUCTION = struct.Struct("17q16x")
_Shape = tuple[int, int]


class _Stored(NamedTuple):
    """An `Operand` of src/formulas.h, with whatever owns its memory."""

    operand: tuple[int, int, int, int]
    owner: Any


class Recorder:
    """Serves one tile, on one thread. `build` is that of the compiled core."""

    def __init__(self, build: str) -> None:
        self.build = build
        self.waiting: list[ref[Lazy]] = []
        """Reductions. Those that were asked for together are taken in one pass."""

    def array(self, values: HostArray, dtype: DType) -> HostArray:
        """Stands for these (rows, width) values in float64. They must outlast it."""
        if values.size < LEAST_ELEMENTS:
            return values if dtype == FLOAT64 else dtype.widened(values)
        values = np.ascontiguousarray(values)
        stored = _stored(values, dtype)
        found: Any = Lazy(self, Step.copy, (stored,), values.shape)
        found.held = stored if dtype == FLOAT64 else None
        return found  # type: ignore[no-any-return]


class Lazy(NDArrayOperatorsMixin):
    """The result of one step over (rows, width) elements. It is never changed in place."""

    dtype, ndim = np.dtype(np.float64), 2

    def __init__(
        self, recorder: Recorder, step: Step, inputs: tuple["Lazy | _Stored", ...], over: _Shape
    ) -> None:
        self.recorder, self.step, self.inputs, self.over = recorder, step, inputs, over
        self.shape = (over[0], 1) if step >= Step.row_sum else over
        self.held: _Stored | None = None
        self.target: _Stored | None = None
        """Where the result goes, if not to a new float64 array."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def then(self, step: Step, *others: Any, into: Any = None) -> "Lazy":
        """A reduction of these values, or a step that fills `into`: an array or a structure."""
        found = _record(self.recorder, step, (self, *others))
        if isinstance(into, Structure):
            found.target = _Stored((0, addressof(into), 0, 0), into)
        elif into is not None:
            found.target = _stored(into, FLOAT32 if into.itemsize == 4 else FLOAT64)
        self.recorder.waiting.append(ref(found))
        return found

    def result(self) -> Any:
        if self.held is None:
            _compute([self])
        assert self.held is not None
        return self.held.owner

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.result(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if isinstance(options.get("out", (None,))[0], Lazy):
            del options["out"]  # So `a += b` names a new array.
        is_large = self.size >= LEAST_ELEMENTS or max(map(np.size, inputs)) >= LEAST_ELEMENTS
        if is_large and method == "__call__" and not options:
            if ufunc in (np.multiply, np.power) and _is_number(inputs[1], 1):
                return self
            if ufunc is np.square or (ufunc is np.power and _is_number(inputs[1], 2)):
                ufunc, inputs = np.multiply, (self, self)
            if ufunc is np.ldexp and np.abs(inputs[1]).max() < 1000:
                ufunc, inputs = np.multiply, (self, np.ldexp(1.0, inputs[1]))
            if ufunc in _UFUNCS:
                return _record(self.recorder, _UFUNCS[ufunc], inputs)
        found = getattr(ufunc, method)(*computed(*inputs), **options)
        goes_on = isinstance(found, np.ndarray) and found.dtype == self.dtype and found.ndim == 2
        return self.recorder.array(found, FLOAT64) if goes_on and not options else found

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.result(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.result()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self if dtype == self.dtype and not copy else self.result().astype(dtype)

    def counted(self, edges: HostArray) -> HostArray:
        """The counts of a `BinCounts`. No value may be a NaN."""
        counts: HostArray = self.then(Step.count, into=BinCounts(edges)).result().counts
        return counts

    def sum(self, axis: Any = None, **options: Any) -> Any:
        return self._reduced(Step.row_sum, np.sum, axis, **options)

    def min(self, axis: Any = None, **options: Any) -> Any:
        return self._reduced(Step.row_min, np.min, axis, **options)

    def max(self, axis: Any = None, **options: Any) -> Any:
        return self._reduced(Step.row_max, np.max, axis, **options)

    def _reduced(
        self, step: Step, reduce: Any, axis: Any, keepdims: bool = False, **more: Any
    ) -> Any:
        if axis == 1 and keepdims and not more:
            return self.then(step)
        values = (self.then(step) if axis is None else self).result()
        return reduce(values, axis, keepdims=keepdims, **more)


class BinCounts(Structure):
    """Mirrors `Histogram` in src/blocks.h."""

    _fields_ = (("_edges", c_void_p), ("_counts", c_void_p), ("_top", c_int64))

    def __init__(self, edges: HostArray) -> None:
        """Each value is counted at the first edge that it does not exceed. The last is infinite."""
        self.edges, self.counts = edges, np.zeros(len(edges), np.int64)
        super().__init__(edges.ctypes.data, self.counts.ctypes.data)


def rounded(values: Any, dtype: DType) -> Any:
    """As `dtype.rounded`."""
    if not isinstance(values, Lazy) or dtype == FLOAT64 or dtype not in TYPE_CODES:
        return dtype.rounded(np.asarray(values))
    named = _Stored((TYPE_CODES[dtype], 0, 0, 0), None)
    return Lazy(values.recorder, Step.round, (values, named), values.shape)


def computed(*arrays: Any) -> list[Any]:
    """With NumPy's arrays for the lazy ones."""
    _compute([each for each in arrays if isinstance(each, Lazy)])
    return [each.result() if isinstance(each, Lazy) else each for each in arrays]


def _is_number(value: object, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _record(recorder: Recorder, step: Step, inputs: Sequence[Any]) -> Lazy:
    own: list[Lazy | _Stored] = []
    rows = width = 1
    for each in inputs:
        if isinstance(each, Lazy):
            own.append(each)
        else:
            each = np.array(each, np.float64, copy=None, ndmin=2)
            own.append(_stored(each, FLOAT64))
        its_rows, its_width = each.shape
        if 1 != rows != its_rows != 1 or 1 != width != its_width != 1:
            raise ValueError(f"{each.shape} does not broadcast with {(rows, width)}")
        rows, width = max(rows, its_rows), max(width, its_width)
    return Lazy(recorder, step, tuple(own), (rows, width))


def _stored(values: HostArray, dtype: DType) -> _Stored:
    (rows, width), (down, along) = values.shape, values.strides
    operand = TYPE_CODES[dtype], values.ctypes.data, down * (rows > 1), along * (width > 1)
    return _Stored(operand, values)


def _compute(wanted: list[Lazy]) -> None:
    """Arrays of one shape are computed together, and with them any reductions that wait."""
    while wanted := [each for each in wanted if each.held is None]:
        over, waiting = wanted[0].over, (alive() for alive in wanted[0].recorder.waiting)
        results = [
            a for a in (*wanted, *waiting) if a is not None and not a.held and a.over == over
        ]
        steps, earlier = _in_order(results)
        if earlier:
            # A reduction that waits may need the result of one that is wanted.
            steps, earlier = _in_order(results := [each for each in wanted if each.over == over])
        if earlier:
            _compute(earlier)
        else:
            _run(steps, {id(each) for each in results})


def _in_order(results: list[Lazy]) -> tuple[list[Lazy], list[Lazy]]:
    """The steps of one pass, each after its inputs; and what must be computed before that pass."""
    steps: dict[int, Lazy] = {}
    earlier: list[Lazy] = []
    for each in results:
        _visit(each, steps, earlier)
    return list(steps.values()), earlier


def _visit(each: Lazy, steps: dict[int, Lazy], earlier: list[Lazy]) -> None:
    for source in each.inputs:
        if not isinstance(source, Lazy) or source.held:
            continue
        if source.over != each.over or source.step >= Step.row_sum:
            earlier.append(source)
        elif id(source) not in steps:
            _visit(source, steps, earlier)
    steps[id(each)] = each


def _in_memory(source: Lazy | _Stored) -> _Stored:
    held = source.held if isinstance(source, Lazy) else source
    assert held is not None
    return held


def _run(steps: list[Lazy], results: set[int]) -> None:
    """Each step's block goes to a register, which is free again after its last use."""
    last_use = {id(source): each for each in steps for source in each.inputs}
    scratch = aligned_empty((len(steps), BLOCK), "float64")
    start = scratch.ctypes.data
    free = [(_REGISTER, start + 8 * BLOCK * at, 0, 0) for at in reversed(range(len(steps)))]
    registers: dict[int, tuple[int, int, int, int]] = {}
    program: list[bytes] = []

    def add(step: Step, *operands: tuple[int, ...]) -> None:
        program.append(
            _INSTRUCTION.pack(step, *sum(operands, ()), *(0,) * (16 - 4 * len(operands)))
        )

    for each in steps:
        sources = [
            registers.get(id(source)) or _in_memory(source).operand for source in each.inputs
        ]
        needs_register = each.step < Step.row_sum and not each.target
        if id(each) in results and not each.target:
            each.target = _stored(np.empty(each.shape), FLOAT64)
        if needs_register:
            registers[id(each)] = free.pop()
            add(each.step, registers[id(each)], *sources)
        if each.target and needs_register:
            add(Step.copy, each.target.operand, registers[id(each)])
        elif each.target:
            add(each.step, each.target.operand, *sources)
        for source in each.inputs:
            if last_use[id(source)] is each and id(source) in registers:
                free.append(registers.pop(id(source)))

    run = function(steps[0].recorder.build, "formula", None, c_void_p, c_int64, c_int64, c_int64)
    code = np.frombuffer(bytearray().join(program))
    run(code.ctypes.data, len(program), *steps[0].over)
    for each in steps:
        if each.target:
            each.held, each.inputs = each.target, ()
