"""A reference's steps, and running them in float64."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorop_cli.check.results import SourceLine
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.tensors.tensor import HostArray

Kind = Literal["input", "number", "move", "cast", "elementwise", "sum", "product", "other"]
"""A move gives some of its operands' values unchanged, as a view, a mask or a maximum does."""

Values = dict[int, HostArray]

COMPARISONS = {"lt", "le", "gt", "ge"}
TO_INTEGERS = {"round", "floor", "ceil", "trunc"}
INDICES = "choice of indices"
"""The name of each step that puts values in order, and may take any of equal ones."""
_ALSO_JUMPING = {"sign", "floor_divide", "remainder", "fmod", "bitcast"}
# Both sides of an equality are often one value, which must stay equal to itself.
_EXACT_TESTS = {"eq", "ne", "isnan", "isinf", "isfinite", "isneginf", "isposinf"}


class CallSite(NamedTuple):
    """Where in the reference a step was taken."""

    source: SourceLine | None = None
    function: str = ""
    """The library's function that the line called, or an input's name."""
    site: Hashable = None
    """The same for a step in each turn of a loop."""
    in_gradient: bool = False


class Node(NamedTuple):
    """One step. `run` takes and gives NumPy arrays, whose floats are all float64."""

    name: str
    kind: Kind
    run: Callable[..., Any]
    args: tuple[int, ...]
    shape: Shape
    dtype: DType
    """That it has in the reference."""
    caller: CallSite
    axes: Shape = ()
    """Those that are reduced, if known. A product has one for each operand."""
    is_last: bool = False
    """It gives an output, whose rounding is not to be simulated."""

    @property
    def is_float(self) -> bool:
        return self.dtype.float_format is not None

    def giving(self, value: Any) -> "Node":
        return self._replace(run=lambda: value, args=())


class Program(NamedTuple):
    """Each node comes after its arguments."""

    nodes: Sequence[Node]
    outputs: Mapping[str, int]

    def edited(self, nodes: Mapping[int, Node]) -> "Program":
        return self._replace(nodes=[nodes.get(i, node) for i, node in enumerate(self.nodes)])

    def ancestors(self, of: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """In order: these nodes, and all that they need, short of the known ones."""
        seen, found, waiting = set(known), [], list(of)
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                found.append(index)
                waiting += self.nodes[index].args
        return sorted(found)

    def descendants(self, of: Iterable[int]) -> set[int]:
        """These nodes, and all that need them."""
        found = set(of)
        for index in range(min(found, default=len(self.nodes)), len(self.nodes)):
            if not found.isdisjoint(self.nodes[index].args):
                found.add(index)
        return found

    def origin(self, index: int) -> int:
        """The node that this one is a view or a cast of."""
        while (node := self.nodes[index]).kind in ("move", "cast") and len(node.args) == 1:
            if node.axes or node.name in ("abs", "neg", "relu"):
                break
            index = node.args[0]
        return index

    def jumps(self, node: Node) -> bool:
        """Whether a small change in a float operand can change the result by a whole step."""
        if node.name in _EXACT_TESTS or not any(self.nodes[i].is_float for i in node.args):
            return False
        if not node.is_float or node.name in TO_INTEGERS or node.name in _ALSO_JUMPING:
            return True
        return node.kind == "cast" and node.dtype.itemsize == 1

    def run(
        self,
        known: Mapping[int, HostArray] = {},
        watch: Callable[[int, list[HostArray], HostArray], None] | None = None,
    ) -> dict[str, HostArray]:
        """The outputs. `watch` sees each node's operands and value, which are then let go."""
        order, values = self.ancestors(self.outputs.values(), known), dict(known)
        uses = Counter(arg for index in order for arg in self.nodes[index].args)
        uses.update(self.outputs.values())
        for index in order:
            node = self.nodes[index]
            operands = [values[arg] for arg in node.args]
            try:
                values[index] = np.asarray(node.run(*operands))
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
                what = f"{node.name} cannot be run in float64 on the CPU ({reason})"
                raise Unfollowable(node.caller.source, what) from None
            if watch:
                watch(index, operands, values[index])
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        return {name: values[index] for name, index in self.outputs.items()}


class Unfollowable(InputError):
    """The reference does something whose right value cannot be known."""

    def __init__(self, source: SourceLine | None, what: str, hint: str | None = None) -> None:
        place = f" at {source}" if source else ""
        super().__init__(
            f"the reference cannot be followed{place}: {what}",
            hint or "Write that step with the library's own operations.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (self.message, self.hint)


def widened(carried: HostArray, dtype: DType) -> HostArray:
    """A copy of an array of the dtype's carrier, as a program holds it."""
    if dtype.is_float:
        return np.asarray(dtype.widened(carried))
    return carried.astype(np.complex128 if dtype.kind == "complex" else carried.dtype, order="C")


def converted(values: HostArray, dtype: DType) -> HostArray:
    """A cast. Rounding to 8 bits is part of what a reference defines; finer rounding is noise."""
    if dtype.kind == "complex":
        return values.astype(np.complex128, copy=False)
    if not dtype.is_float:
        return values.real.astype(dtype.name, copy=False)
    floats = values.real.astype(np.float64, copy=False)
    return dtype.rounded(floats) if dtype.itemsize == 1 else floats
