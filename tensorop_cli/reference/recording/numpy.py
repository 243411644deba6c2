"""Recording a function of NumPy arrays, by giving it arrays that note what is done to them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout
from tensorop_cli.reference.program import Program
from tensorop_cli.reference.recording.numpy_names import CONVERTERS, watched, watching
from tensorop_cli.reference.recording.numpy_steps import (
    PLAIN_FORMS,
    assigned,
    axes_of,
    kind_of,
    name_of,
    replay,
    result_name,
    run_quickly,
)
from tensorop_cli.reference.recording.tape import (
    Memory,
    Slot,
    Tape,
    call,
    mapped,
    named_parts,
)

_FILLS = {"zeros": 0, "ones": 1, "empty": np.nan}
_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags", "device"}


def record_numpy(
    function: Callable[..., Any], named: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Program:
    """`named` are given by position. The function gets copies."""
    steps = _Steps()
    args = [steps.copied(name, each) for name, each in named.items()]
    keywords = {name: steps.copied(name, each) for name, each in keywords.items()}
    try:
        with watching(function, steps.unhooked, steps.copied):
            result = call(function, args, keywords)
    finally:
        np.random.set_state(steps.random_state)
    return steps.tape.program(result, lambda each: steps.node_of(each) if _is_array(each) else None)


class _Traced(NDArrayOperatorsMixin):
    """No subclass of ndarray, whose values other code could take without our seeing it."""

    __class__ = np.ndarray  # type: ignore[assignment]  # So that isinstance accepts it.
    __array_priority__ = 1000

    def __init__(self, steps: "_Steps", array: Any, memory: Memory) -> None:
        self._steps, self.array, self.memory = steps, array, memory

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        if method == "at":
            return self._steps.update(args[0], partial(assigned, ufunc.at), args[1:], "sum")
        return self._steps.call(
            ufunc if method == "__call__" else getattr(ufunc, method), args, keywords
        )

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._steps.call(function, args, keywords)

    def __array_namespace__(self, **_: Any) -> Any:
        return watched(np, self._steps.unhooked)

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        """Integers may index a table that was made elsewhere. What they pick is then a constant."""
        if self.array.dtype.kind in "biu":
            return np.array(self.array, *args[:1])
        self._steps.tape.begin("array")
        raise self._steps.tape.refusal(
            "it hands an array to code outside NumPy, or stores it in one made elsewhere",
            "Use NumPy's operations, cast with astype, and make arrays with np.zeros and the like.",
        )

    def __getattr__(self, name: str) -> Any:
        """A method is the function of its name."""
        if name in _LAYOUT:
            return getattr(self.array, name)
        if name in ("T", "mT", "real", "imag"):
            return getattr(np, {"T": "transpose", "mT": "matrix_transpose"}.get(name, name))(self)
        if name.startswith("_") or not hasattr(np, name) or name in ("sort", "partition", "resize"):
            raise AttributeError(f"a recorded array has no attribute {name!r}")
        return partial(getattr(np, name), self)

    def __getitem__(self, index: Any) -> Any:
        return self._steps.call(np.ndarray.__getitem__, (self, index), {})

    def __setitem__(self, index: Any, values: Any) -> None:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, list) or (_is_array(each) and each.ndim) for each in parts):
            self._steps.update(
                self, partial(assigned, np.ndarray.__setitem__), (index, values), "move"
            )
        else:
            ended = parts if any(each is ... for each in parts) else (*parts, ...)
            self._steps.assign(self[mapped(lambda i: int(i) if _is_array(i) else i, ended)], values)

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return np.reshape(self, shape if shape[1:] else shape[0], **keywords)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes if axes[1:] else axes[0] if axes else None)

    def flatten(self) -> Any:
        return np.copy(np.ravel(self))

    def __deepcopy__(self, _: Any = None) -> Any:
        return np.copy(self)

    __copy__ = __deepcopy__

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, *args: Any, **keywords: Any) -> Any:
        return self._steps.cast(self, dtype)

    def view(self, dtype: Any) -> Any:
        return self._steps.bitcast(self, dtype)

    def item(self, *index: Any) -> Any:
        return (self[index] if index else self)._taken().item()

    def tolist(self) -> Any:
        return self._taken().tolist()

    def _taken(self) -> Any:
        self._steps.tape.begin("item")
        self._steps.tape.take(self._steps.node_of(self))
        return self.array

    def __float__(self) -> float:
        return float(self._taken())

    def __int__(self) -> int:
        return int(self.array)

    def __index__(self) -> int:
        return int(self.array.__index__())

    def __bool__(self) -> bool:
        return bool(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.array, spec)

    def __repr__(self) -> str:
        return repr(self.array)


class _Steps:
    def __init__(self) -> None:
        self.tape = Tape()
        self._outside: dict[int, tuple[Any, int]] = {}
        """Arrays that the reference found elsewhere, kept so that their ids stay theirs."""
        self.random_state = np.random.get_state()
        self._depth = 0

    def copied(self, name: str, given: Any) -> Any:
        names = {id(each): key for key, each in named_parts(given, name)}

        def copy(each: Any) -> Any:
            if not isinstance(each, np.ndarray):
                return each
            return self._created(each.copy(), self._input(names[id(each)], each))

        return mapped(copy, given)

    def unhooked(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """A call that NumPy would not have shown us."""
        if function in CONVERTERS and args and type(args[0]) is _Traced:
            dtype = args[1] if args[1:] else keywords.get("dtype")
            is_same = function is not np.array and dtype in (None, args[0].dtype)
            return args[0] if is_same else self.cast(args[0], dtype or args[0].dtype)
        return self.call(function, args, keywords)

    def node_of(self, given: Any) -> int:
        if type(given) is _Traced:
            if given._steps is self:
                return self.tape.read(given.memory, self._place(given.array))
            given = given.array  # An earlier recording left it in a cache.
        if id(given) not in self._outside:
            state, array = np.random.get_state(), np.asarray(given)
            is_drawn = not all(map(np.array_equal, state, self.random_state))
            node = (
                self.tape.random(array.shape, self._dtype(array))
                if is_drawn
                else self._input("", array)
            )
            self._outside[id(given)] = given, node
        return self._outside[id(given)][1]

    def call(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name = name_of(function)
        with self._calling(name):
            if (out := keywords.pop("out", None)) is not None:
                (target,) = out if isinstance(out, tuple) else (out,)
                chosen = keywords.pop("where", True)
                result = self.call(function, args, keywords)
                return self.assign(
                    target, result if chosen is True else np.where(chosen, result, target)
                )
            if (
                function in PLAIN_FORMS
                and (result := PLAIN_FORMS[function](*args, **keywords)) is not NotImplemented
            ):
                return result
            plain_args, plain_keywords = mapped(_plain, (args, keywords))
            kind = kind_of(function, plain_args)
            result = run_quickly(function, kind, plain_args, plain_keywords)
            if (made := name.removesuffix("_like")) in _FILLS or (
                made == "full" and np.isscalar(args[1])
            ):
                value = args[1] if made == "full" else _FILLS[made]
                value = 0 if made == "empty" and not self._dtype(result).is_float else value
                return self._created(
                    result,
                    self.tape.filled(np.asarray(value).item(), result.shape, self._dtype(result)),
                )
            if result is None:
                raise self.tape.refusal(f"{name} writes to its argument", "Assign to an index.")
            return self._record(function, kind, args, keywords, result)

    def _record(self, function: Any, kind: Any, args: Any, keywords: Any, result: Any) -> Any:
        is_several = isinstance(result, tuple | list)
        parts = [_numeric(each) for each in (result if is_several else [result])]
        if not any(map(_is_array, parts)):
            return result
        is_arithmetic = isinstance(function, np.ufunc) or function in (np.where, np.clip)
        traced = [each for _, each in named_parts(args) if type(each) is _Traced]
        operands, slots = self._slots(
            (args, keywords), self._dtype(parts[0]) if is_arithmetic else None
        )
        axes, results = axes_of(function, mapped(_plain, args), keywords), []
        for number, array in enumerate(parts):
            dtype = self._dtype(array)
            run = partial(replay, function, slots, number if is_several else None, dtype, kind)
            node = self.tape.add(
                result_name(function, keywords), kind, run, operands, array.shape, dtype, axes
            )
            viewed = next((t for t in traced if np.may_share_memory(array, t.array)), None)
            if viewed is None:
                results.append(self._created(array, node))
            else:
                viewed.memory.views.setdefault(self._place(array), node)
                results.append(_Traced(self, array, viewed.memory))
        if not is_several:
            return results[0]
        return result._make(results) if hasattr(result, "_make") else type(result)(results)

    def _slots(self, given: Any, of_numbers: DType | None) -> tuple[tuple[int, ...], Any]:
        operands: list[int] = []

        def slot(each: Any) -> Any:
            is_number = isinstance(each, int | float | complex | np.number)
            if is_number and of_numbers and not isinstance(each, bool):
                operands.append(self.tape.number(np.asarray(each).item(), of_numbers))
            elif _is_array(each) and not is_number:
                operands.append(self.node_of(each))
            elif isinstance(each, slice):
                return slice(
                    *(
                        each if each is None else int(each)
                        for each in (each.start, each.stop, each.step)
                    )
                )
            else:
                return each
            return Slot(len(operands) - 1, is_number)

        slots = mapped(slot, given)
        return tuple(operands), slots

    def assign(self, target: Any, source: Any) -> Any:
        with self._calling("assignment"):
            if type(target) is not _Traced:
                raise self.tape.refusal("it stores values in an array that it did not make")
            dtype = self._dtype(target)
            node = (
                self.tape.number(np.asarray(source).item(), dtype)
                if np.isscalar(source)
                else self.node_of(source)
            )
            self.tape.write(
                target.memory,
                self._place(target.array),
                self.tape.spread(node, target.shape, dtype),
            )
            target.array[...] = _plain(source)
        return target

    def update(self, target: Any, function: Any, args: Any, kind: Any) -> None:
        """An assignment to scattered places, which `function` does to a copy."""
        with self._calling("assignment"):
            result, dtype = function(*mapped(_plain, (target, *args))), self._dtype(target)
            operands, slots = self._slots(((target, *args), {}), None)
            run = partial(replay, function, slots, None, dtype, kind)
            node = self.tape.add("index_put", kind, run, operands, target.shape, dtype)
            self.assign(target, self._created(result, self.tape.cast(node, dtype)))

    def cast(self, given: _Traced, dtype: Any) -> _Traced:
        with self._calling("astype"):
            array = given.array.astype(dtype)
            return self._created(array, self.tape.cast(self.node_of(given), self._dtype(array)))

    def bitcast(self, given: _Traced, dtype: Any) -> _Traced:
        with self._calling("view"):
            array = given.array.view(dtype)
            node = self.tape.bitcast(self.node_of(given), array.shape, self._dtype(array))
            given.memory.views.setdefault(self._place(array), node)
            return _Traced(self, array, given.memory)

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        if not self._depth:
            self.tape.begin(name)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _created(self, array: Any, node: int) -> _Traced:
        traced = _Traced(self, array, Memory())
        self.tape.write(traced.memory, self._place(array), node)
        return traced

    def _input(self, name: str, array: Any) -> int:
        dtype, native = self._dtype(array), array.astype(array.dtype.newbyteorder("="), copy=False)
        return self.tape.input(name, native.view(dtype.carrier), dtype)

    def _place(self, array: Any) -> Layout:
        size = array.itemsize
        strides = tuple(step // size for step in array.strides)
        return Layout(self._dtype(array), array.shape, strides, array.ctypes.data // size)

    def _dtype(self, array: Any) -> DType:
        return self.tape.dtype_named(array.dtype.name)


def _is_array(given: Any) -> bool:
    return isinstance(given, np.ndarray | np.generic)


def _plain(given: Any) -> Any:
    return given.array if type(given) is _Traced else given


def _numeric(result: Any) -> Any:
    """A scalar as an array. A ufunc made from a Python function gives objects."""
    if not _is_array(result):
        return result
    return np.asarray(result, np.float64 if result.dtype == object else None)
