"""What the recorders of both libraries share: the nodes, their lines, and writes in place."""

import linecache
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from math import prod
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.check.results import SourceLine
from tensorop_cli.core.dtypes import DTYPES, FLOAT64, DType, coarser
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.reference.program import (
    CallSite,
    Kind,
    Node,
    Program,
    Unfollowable,
    converted,
    widened,
)
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import HostArray

ONLY_OUTPUT = "y"
LIBRARIES = (
    "torch.",
    "numpy.",
    "scipy.",
    "einops.",
    "opt_einsum.",
    "contextlib.",
    "functools.",
    "tensorop_cli.reference.",
)
_MOST_NUMBERS_TAKEN = 64
_MOST_WRITES_MERGED = 16


class Memory:
    """One buffer of the reference's, which its arrays are views of."""

    def __init__(self) -> None:
        self.writes: list[tuple[Layout, int]] = []
        """The first fills all of it."""
        self.views: dict[Layout, int] = {}
        """The nodes of those that were read or written since the last write."""


class Slot(NamedTuple):
    """Stands for an operand among a call's arguments."""

    position: int
    is_number: bool = False


class Tape:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.caller = CallSite()
        self._count = 0
        self._numbers: dict[Hashable, int] = {}
        self._taken: list[DType] = []
        self.refusals: dict[int, Unfollowable] = {}

    def begin(self, function: str, caller: CallSite | None = None) -> None:
        """Before the steps of one call to the library."""
        self.caller, self._count = caller or _caller(function), 0

    def add(
        self,
        name: str,
        kind: Kind,
        run: Callable[..., Any],
        args: tuple[int, ...],
        shape: Shape,
        dtype: DType,
        axes: Shape = (),
    ) -> int:
        self._count += bool(args)
        caller = self.caller._replace(site=(self.caller.site, name, len(args), self._count))
        self.nodes.append(Node(name, kind, run, args, tuple(shape), dtype, caller, axes))
        return len(self.nodes) - 1

    def input(self, name: str, carried: HostArray, dtype: DType) -> int:
        """`name` is empty for an array that the reference did not get as an argument."""
        values, caller = (
            widened(carried, dtype),
            CallSite(self.caller.source, name, len(self.nodes)),
        )
        self.nodes.append(Node("input", "input", lambda: values, (), values.shape, dtype, caller))
        return len(self.nodes) - 1

    def number(self, value: complex, dtype: DType) -> int:
        """A number in a step of this dtype. In a loop, it is one node for all turns."""
        if dtype.is_float and self._taken:
            dtype = coarser(dtype, *self._taken) or dtype
        key = repr(value), dtype, self.caller.site, self._count
        if key not in self._numbers:
            held = np.asarray(value)
            self._numbers[key] = self.add("number", "number", lambda: held, (), (), dtype)
        return self._numbers[key]

    def filled(self, value: complex, shape: Shape, dtype: DType) -> int:
        return self.spread(self.number(value, dtype), shape, dtype)

    def spread(self, node: int, shape: Shape, dtype: DType) -> int:
        """The node as an assignment to an array of this shape and dtype would leave it."""
        own = self.nodes[node]
        if own.dtype != dtype or own.kind == "number":
            node = self.cast(node, dtype)
        if own.shape == shape:
            return node
        return self.add("expand", "move", partial(_expanded, shape), (node,), shape, dtype)

    def cast(self, node: int, dtype: DType) -> int:
        run = partial(converted, dtype=dtype)
        return self.add("cast", "cast", run, (node,), self.nodes[node].shape, dtype)

    def bitcast(self, node: int, shape: Shape, dtype: DType) -> int:
        run = partial(_bitcast, self.nodes[node].dtype, dtype)
        return self.add("bitcast", "move", run, (node,), shape, dtype)

    def unknowable(self, shape: Shape, dtype: DType, what: str, hint: str) -> int:
        """Values that are an error only if an output depends on them."""
        node = self.add("unknown", "other", partial(np.zeros, shape), (), shape, dtype)
        self.refusals[node] = self.refusal(what, hint)
        return node

    def random(self, shape: Shape, dtype: DType) -> int:
        hint = "Give them as an input, or put the module in eval mode."
        return self.unknowable(shape, dtype, "it draws random numbers", hint)

    def take(self, node: int) -> None:
        """Its values become Python's, so later numbers may have been rounded as they were."""
        if (own := self.nodes[node]).is_float:
            self._taken += [own.dtype] * min(prod(own.shape), _MOST_NUMBERS_TAKEN + 1)
        if len(self._taken) > _MOST_NUMBERS_TAKEN:
            raise self.refusal("it computes with Python's floats, taken out of arrays")

    def dtype_named(self, name: str) -> DType:
        if name not in DTYPES:
            raise self.refusal(f"it has an array of dtype {name}")
        return DTYPES[name]

    def refusal(self, what: str, hint: str | None = None) -> Unfollowable:
        return Unfollowable(self.caller.source, what, hint)

    def write(self, memory: Memory, place: Layout, node: int) -> None:
        memory.views = {place: node}
        memory.writes.append((place, node))

    def read(self, memory: Memory, place: Layout) -> int:
        """The node that holds what a view holds now."""
        if place not in memory.views:
            writes = [each for each in memory.writes if _overlap(each[0], place)]
            if any(each.dtype != place.dtype for each, _ in writes):
                raise self.refusal("memory that was changed in place is read as another dtype")
            if len(writes) > _MOST_WRITES_MERGED and place != (whole := memory.writes[0][0]):
                writes = memory.writes = [(whole, self.read(memory, whole))]
            run = partial(_assembled, place, [each for each, _ in writes])
            nodes = tuple(node for _, node in writes)
            memory.views[place] = self.add("view", "move", run, nodes, place.shape, place.dtype)
        return memory.views[place]

    def program(self, result: Any, node_of: Callable[[Any], int | None]) -> Program:
        """`node_of` gives None for what is not an array."""
        outputs = {}
        for name, each in named_parts(result):
            node = self.number(each, FLOAT64) if isinstance(each, float) else node_of(each)
            if node is not None:
                outputs[name] = node
        if not outputs:
            what = f"it returns a {type(result).__name__}, which holds no array"
            raise Unfollowable(None, what, "Return an array, or a tuple or dict of arrays.")
        program = Program(self.nodes, outputs)
        for index in program.ancestors(outputs.values()):
            if index in self.refusals:
                raise self.refusals[index]
        return program


def named_parts(given: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What nested tuples, lists and dicts hold, under names such as `0` and `cache.1`."""
    if isinstance(given, Mapping | tuple | list):
        for key, each in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from named_parts(each, f"{name}.{key}" if name else str(key))
    elif given is not None:
        yield name or ONLY_OUTPUT, given


def mapped(change: Callable[[Any], Any], given: Any) -> Any:
    """The same nested tuples, lists and dicts, with each item changed."""
    if type(given) in (tuple, list):
        return type(given)(mapped(change, each) for each in given)
    if type(given) is dict:
        return {key: mapped(change, each) for key, each in given.items()}
    return change(given)


def words(text: str) -> set[str]:
    return set(text.split())


def reduced_axes(axis: Any, rank: int) -> Shape:
    """From an argument that is None, an axis or several."""
    axes = range(rank) if axis is None else np.atleast_1d(axis).tolist() or range(rank)
    return tuple(sorted(each % rank for each in axes)) if rank else ()


def is_library(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(LIBRARIES)


def call(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """Calls a reference. The search for a step's line ends at this frame."""
    return function(*args, **keywords)


def _caller(function: str) -> CallSite:
    """The innermost line that is not a library's. A stock module has only the library's."""
    frame: FrameType | None = sys._getframe(2)
    chosen = None
    while frame and frame.f_code is not call.__code__:
        if not is_library(frame):
            chosen = frame
            break
        if chosen is None and frame.f_code.co_name == "forward":
            chosen = frame
        frame = frame.f_back
    if chosen is None:
        return CallSite(None, function, function)
    source = line_of(chosen, chosen.f_lineno)
    return CallSite(source, function, (source, chosen.f_lasti))


def line_of(frame: FrameType, line: int) -> SourceLine:
    file = frame.f_code.co_filename
    return SourceLine(file, line, linecache.getline(file, line, frame.f_globals).strip())


def _expanded(shape: Shape, values: HostArray) -> HostArray:
    leading = max(values.ndim - len(shape), 0)
    return np.broadcast_to(values.reshape(values.shape[leading:]), shape)


def _bitcast(old: DType, new: DType, values: HostArray) -> HostArray:
    carried = np.empty(values.shape, old.carrier)
    if old.is_float:
        old.round_into(carried, values)
    else:
        carried[...] = values
    return widened(carried.view(new.carrier), new)


def _overlap(a: Layout, b: Layout) -> bool:
    """Whether their spans of bytes do."""
    (low, high), (start, end) = ([each * v.dtype.itemsize for each in v.bounds] for v in (a, b))
    return low < end and start < high


def _assembled(place: Layout, written: list[Layout], *values: HostArray) -> HostArray:
    if not values:
        return converted(np.zeros(place.shape), place.dtype)
    low = min(each.bounds[0] for each in (place, *written))
    high = max(each.bounds[1] for each in (place, *written))
    storage = MemoryStorage(np.empty(high - low, values[0].dtype))
    for layout, each in zip(written, values, strict=True):
        storage.resident(layout._replace(offset=layout.offset - low))[...] = each
    return storage.resident(place._replace(offset=place.offset - low)).copy()
