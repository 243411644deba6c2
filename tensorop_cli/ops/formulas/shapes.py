"""Shape rules with named axes. A size or a rank may be unknown. This imports no NumPy."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, PartialShape
from tensorop_cli.core.params import flag_of
from tensorop_cli.core.text import format_shape

_MAY_BE_ONE, _MAY_DIVIDE = "?", "/"


class UnknownRank(Exception):
    """A rule can go no further."""


class OutputAxes(NamedTuple):
    axes: tuple[str, ...]
    like: str | None = None
    """The input whose shape it has."""


class Shapes:
    """What a shape rule reads, and where it says what it finds.

    A pattern names a tensor's axes in order, as in `batch? heads/ keys width`. Axes of one name
    have one size, but one marked `?` may be 1, and one marked `/` may divide it into equal blocks.
    """

    def __init__(self, inputs: Mapping[str, AnyLayout], main: str) -> None:
        self.inputs, self._main = inputs, main
        self.axes: dict[str, tuple[str, ...]] = {}
        self.outputs: dict[str, OutputAxes] = {}
        self.dtypes: dict[str, DType] = {}
        """Of the outputs that do not have the usual one."""
        self.order: tuple[str, ...] = ()
        self.independent: tuple[str, ...] = ()
        self.held: list[tuple[tuple[str, ...], int]] = []
        self.notes: list[str] = []
        self._uses: dict[str, list[tuple[str, str, int | None]]] = {}
        self._hints: dict[str, str | None] = {}

    def rank(self, name: str, least: int = 0) -> int:
        if (shape := self.inputs[name].shape) is None:
            raise UnknownRank
        if len(shape) < least:
            raise self.error(name, f"it needs at least {least} {'axes' if least > 1 else 'axis'}")
        return len(shape)

    def leading(self, count: int, mark: str = "") -> list[str]:
        """Names for the first axes of a tensor, which have no others."""
        return [f"axis_{number}{mark}" for number in range(count)]

    def has(self, name: str, pattern: str, hint: str | None = None) -> None:
        """An input that was not given, or whose rank is unknown, is passed over."""
        if name not in self.inputs or (shape := self.inputs[name].shape) is None:
            return
        words, self._hints[name] = pattern.split(), hint
        self.axes[name] = axes = tuple(word.rstrip(_MAY_BE_ONE + _MAY_DIVIDE) for word in words)
        if len(axes) != len(shape):
            raise self.error(name, f"its axes must be {_listed(axes)}")
        for word, axis, size in zip(words, axes, shape, strict=True):
            self._uses.setdefault(axis, []).append((name, word.removeprefix(axis), size))

    def broadcasts(self, name: str, pattern: str, hint: str | None = None) -> None:
        """To these axes, as in NumPy."""
        if name in self.inputs and (shape := self.inputs[name].shape) is not None:
            words = pattern.split()[-len(shape) :] if shape else []
            self.has(name, " ".join(word + _MAY_BE_ONE for word in words), hint)

    def gives(self, name: str, pattern: str) -> None:
        self.outputs[name] = OutputAxes(tuple(pattern.split()))

    def gives_gradient(self, name: str, of: str) -> None:
        """What the formula gives is summed along the axes that this input was spread along."""
        self.rank(of)
        self.outputs[name] = OutputAxes(self.axes[of], of)

    def arranged(self, order: str, independent: str) -> None:
        """The formula sees every tensor's axes in this order. The work is cut along the independent
        ones, and an output that lacks one of those is the sum of what the pieces give."""
        self.order, self.independent = tuple(order.split()), tuple(independent.split())

    def holds(self, pattern: str, count: int) -> None:
        """The formula has so many arrays of this shape at once, besides its operands."""
        self.held.append((tuple(pattern.split()), count))

    def size(self, axis: str) -> int | None:
        return self._source(axis)[1]

    def shape_of(self, output: str) -> PartialShape:
        axes, like = self.outputs[output]
        if like is None:
            return tuple(map(self.size, axes))
        uses = (next(use for use in self._uses[axis] if use[0] == like) for axis in axes)
        return tuple(
            size if mark else self.size(axis)
            for axis, (_, mark, size) in zip(axes, uses, strict=True)
        )

    def validate(self) -> None:
        for axis, uses in self._uses.items():
            source, whole = self._source(axis)
            for name, mark, size in uses:
                if None in (size, whole) or size == whole or (mark and size == 1):
                    continue
                own, other = f"its size along {axis.replace('_', ' ')}", self.label(source)
                if mark != _MAY_DIVIDE:
                    raise self.error(name, f"{own} is {size}, and that of {other} is {whole}")
                if not size or not whole or whole % size:
                    raise self.error(name, f"{own}, {size}, does not divide {other}'s {whole}")

    def error(self, name: str, problem: str, hint: str | None = None) -> InputError:
        shape = format_shape(self.inputs[name].shape)
        message = f"{self.label(name)} has shape {shape}: {problem}"
        return InputError(message, hint or self._hints.get(name))

    def label(self, name: str) -> str:
        return self._main if name == "x" else flag_of(name)

    def _source(self, axis: str) -> tuple[str, int | None]:
        """The axis's size, and the input that settles it."""
        uses = self._uses.get(axis, [])
        for name, mark, size in sorted(uses, key=lambda use: use[1]):
            if size is not None and (not mark or (mark == _MAY_BE_ONE and size != 1)):
                return name, size
        settling = [(name, mark, size) for name, mark, size in uses if mark != _MAY_DIVIDE]
        if settling and all(size == 1 for _, _, size in settling):
            return settling[0][0], 1
        return "x", None


def _listed(axes: tuple[str, ...]) -> str:
    return f"({', '.join(axis.replace('_', ' ') for axis in axes)})"
