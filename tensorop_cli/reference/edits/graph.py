"""A program with all its values: what each node is for, and the means to change one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, DType
from tensorop_cli.reference.program import COMPARISONS, Node, Program, Values
from tensorop_cli.reference.rounding import are_whole
from tensorop_cli.tensors.tensor import HostArray, Tensor

BLOCKS = (32, 64, 128, 16, 256, 8, 512, 1024, 4)
"""The usual sizes of a kernel's tiles, the commonest first."""
MASKED = -1e4
"""An added mask hides with a value no greater."""

Nodes = dict[int, Node]
_TURNS = {"sin", "cos", "polar"}


class Edit(NamedTuple):
    """A guess at what the kernel does. `evidence` completes "as if"."""

    id: str
    evidence: str
    at: int
    """The node whose line is blamed."""
    nodes: Nodes
    figures: Mapping[str, Any] = {}
    rounds: bool = False
    """It imitates a rounding, which the kernel may do in another order."""
    is_usual: bool = False
    """A match says so if its input could not have shown this."""


class Graph:
    def __init__(self, program: Program, half: DType | None, stored: Mapping[str, Tensor]) -> None:
        """The program has one output. `stored` has its arguments, with the memory around them."""
        self.program, self.nodes, self.stored = program, program.nodes, stored
        self.origin = program.origin
        (self.output,) = program.outputs.values()
        self.live = program.ancestors([self.output])
        self.halves = (half,) if half else (BFLOAT16, FLOAT16)
        self.users: dict[int, list[int]] = defaultdict(list)
        self._sites: dict[Hashable, list[int]] = defaultdict(list)
        for index in self.live:
            node = self.nodes[index]
            self._sites[node.caller.site if node.args else index].append(index)
            for arg in dict.fromkeys(node.args):
                self.users[arg].append(index)

    @cached_property
    def values(self) -> Values:
        values: Values = {}
        self.program.run(watch=lambda index, _, value: values.update({index: value}))
        return values

    def steps(self, *kinds: str) -> Iterator[tuple[int, Node]]:
        """A step in a loop comes once, and a change to it holds in each turn."""
        for index, *_ in self._sites.values():
            if not kinds or self.nodes[index].kind in kinds:
                yield index, self.nodes[index]

    def named(self, *names: str) -> Iterator[tuple[int, Node]]:
        return ((index, node) for index, node in self.steps() if node.name in names)

    def replaced(self, index: int, run: Callable[..., Any]) -> Nodes:
        """`run` takes the step's own function, and then its operands."""
        node = self.nodes[index]
        turns = self._sites[node.caller.site if node.args else index]
        return {i: self.nodes[i]._replace(run=_bound(run, self.nodes[i].run)) for i in turns}

    def result(self, index: int, change: Callable[[HostArray], Any]) -> Nodes:
        return self.replaced(index, lambda run, *given: change(np.asarray(run(*given))))

    def results(self, indices: Iterable[int], change: Callable[[HostArray], Any]) -> Nodes:
        return {i: node for index in indices for i, node in self.result(index, change).items()}

    def operand(self, index: int, at: int, change: Callable[[HostArray], Any]) -> Nodes:
        def run(own: Callable[..., Any], *given: HostArray) -> Any:
            return own(*given[:at], np.asarray(change(given[at])), *given[at + 1 :])

        return self.replaced(index, run)

    def fixed(self, index: int, value: Any) -> Nodes:
        """The node gives this value, which a kernel has rounded as it would the node's own."""
        node = self.nodes[index]
        given = node.giving(value)
        return {index: given._replace(name="given", kind="other", axes=()) if node.args else given}

    def uses(self, index: int) -> list[int]:
        """In order, the steps that compute with it, or with a view or a cast of it."""
        found, waiting = set(), [index]
        while waiting:
            for user in self.users[waiting.pop()]:
                if self.origin(user) == user:
                    found.add(user)
                else:
                    waiting.append(user)
        return sorted(found)

    def line_of(self, index: int) -> int:
        """The node to blame for this one. An input has no line, so it is that of its first use."""
        is_input = self.nodes[index].kind == "input"
        return next(iter(self.uses(index)), self.output) if is_input else index

    def describe(self, index: int) -> str:
        node = self.nodes[origin := self.origin(index)]
        if node.kind == "number":
            return f"{self.values[origin].item():.6g}"
        if node.kind == "input":
            return node.caller.function or f"the array of shape {node.shape}"
        return "the mask" if origin in self.masks else f"the result of {self.step_name(origin)}"

    def step_name(self, index: int) -> str:
        """As in `the exp in softmax`, where one call takes several steps."""
        name, (_, function, *_) = self.nodes[index].name, self.nodes[index].caller
        word = "product" if self.nodes[index].kind == "product" else _WORDS.get(name, name)
        is_plain = name in function or function.removeprefix("r") in _OPERATORS or word == "product"
        return f"the {word}" + ("" if is_plain else f" in {function}")

    @cached_property
    def inputs(self) -> list[int]:
        return [index for index, node in self.steps("input") if self.values[index].size]

    @cached_property
    def masks(self) -> set[int]:
        """Booleans that do not come from comparing data, and arrays that hide by being added."""
        found = set()
        for index in self.live:
            value, operands = self.values[index], self.nodes[index].args
            if value.dtype == bool:
                is_mask = all(i in found or self._holds_integers(i) for i in operands)
            else:
                is_mask = value.ndim > 0 and _hides(value.flat[:64]) and _hides(value)
                is_mask = is_mask and bool(value.any())
            found |= {index} if is_mask else set()
        return found

    @cached_property
    def positions(self) -> set[int]:
        """Whole numbers that count from 0 up, or end as an index, an angle or a comparison."""
        angles: set[int] = set()
        found: set[int] = set()
        for index in reversed(self.live):
            node = self.nodes[index]
            if node.name in _TURNS or (
                index in angles
                and (
                    node.kind in ("move", "cast", "product") or node.name in ("mul", "div", "outer")
                )
            ):
                angles.update(node.args)
            is_counter = node.name == "arange" and (np.diff(self.values[index]) == 1).all()
            is_used_so = index in angles or any(
                u in found or self._locates(index, u) for u in self.users[index]
            )
            if (is_counter or is_used_so) and node.kind != "number" and self._holds_integers(index):
                found.add(index)
        return found - self.masks

    @cached_property
    def codes(self) -> set[int]:
        """Quantised values: integers that are not positions, and 8-bit floats."""
        return {
            index
            for index in self.live
            if (node := self.nodes[index]).kind in ("input", "cast")
            and (node.dtype.kind == "int" or (node.is_float and node.dtype.itemsize == 1))
            and index not in self.positions
            and not self.masks.intersection(node.args)
        }

    def _holds_integers(self, index: int) -> bool:
        return self.values[index].dtype != bool and are_whole(self.values[index])

    def _locates(self, index: int, user: int) -> bool:
        """Whether the user compares it, or takes it as an index."""
        node = self.nodes[user]
        is_index = (
            node.kind in ("move", "sum")
            and index in node.args[1:]
            and not self.nodes[index].is_float
        )
        return node.name in ("eq", "ne", *COMPARISONS) or (
            is_index and node.name not in ("cat", "stack", "view", "where")
        )


_WORDS = {
    "add": "addition",
    "sub": "subtraction",
    "mul": "multiplication",
    "div": "division",
    "neg": "negation",
    "pow": "power",
    "max": "maximum",
}
_OPERATORS = {"truediv", "itruediv", "subtract", "multiply", "divide", "iadd", "isub", "imul"}


def _bound(run: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given: run(own, *given)


def _hides(values: HostArray) -> bool:
    return values.dtype.kind == "f" and bool(((values == 0) | (values <= MASKED)).all())


def along(axis: int, rank: int, line: HostArray) -> HostArray:
    """A line of values, shaped to broadcast along an axis."""
    return line.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


def shifted(values: HostArray, axis: int, by: int, edge: str = "clip") -> HostArray:
    """Each index holds the value `by` further on. Past the edge, NumPy's `take` says, or zero."""
    at = np.arange(values.shape[axis]) + by
    moved = values.take(at, axis, mode="wrap" if edge == "wrap" else "clip")
    inside = along(axis, values.ndim, (at >= 0) & (at < at.size))
    return np.where(inside, moved, np.zeros((), values.dtype)) if edge == "zero" else moved
