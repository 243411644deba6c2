"""What an op that is a formula declares. This imports no NumPy."""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.formulas.shapes import Shapes

Terms = SimpleNamespace
"""An op's parameters by name, with whatever its shape rule adds. A formula finds its tensors there
too, None where one was left out. Conventions find each axis's size in `sizes`, and in `shapes` for
each input that was given."""


class Convention(NamedTuple):
    """A definition that people take for the op's. `evidence` completes "as if"."""

    id: str
    evidence: str
    fix: str
    terms: Mapping[str, object] = {}
    """Those that it changes. A tensor that becomes None is left out."""
    reads: Mapping[str, tuple[str, Callable[[Any], Any]]] = {}
    """For an input, an axis, and the index there that it reads for each index of that axis."""
    figures: Mapping[str, object] = {}


class OpTrial(NamedTuple):
    """An input on which some faults show, for `probe` and `verify`."""

    name: str
    purpose: str
    sizes: Mapping[str, int] = {}
    """Where they are not the usual ones."""
    params: Mapping[str, object] = {}
    sides: tuple[str, ...] = ()
    """The optional inputs that it needs."""
    values: str = ""
    """A word that tells the op's `draw` what kind of values to make."""


class Formula(NamedTuple):
    function: Callable[[Any, Terms], Any]
    """From NumPy or CuPy, and the terms: an array, or a tuple in the order of the op's outputs.

    It is given a piece of each tensor in float64, with blocks repeated to their full length. It may
    branch on parameters and shapes but not on values, and changes none of its inputs.
    """
    rule: Callable[[Shapes, Terms], None]
    """Names each tensor's axes, refuses what does not fit, and fills in the defaults."""
    conventions: Callable[[Terms], Iterable[Convention]] = lambda _: ()
    fixes: Mapping[str, str] = {}
    """For the causes that the general search finds, in the words of this op's kernels."""
    as_stored: tuple[str, ...] = ()
    """The inputs whose integers or booleans are not turned into floats."""
    positions: Mapping[str, str] = {}
    """Terms that hold a piece's indices along an axis, each with that axis."""
    survey: Callable[[Any, Terms], None] | None = None
    """Given a `Survey` of the side inputs: refuses values, and adds terms that depend on all."""
    when_empty: Callable[[Terms], float] = lambda _: 0.0
    """A summed output's value if it has no share."""
    trials: tuple[OpTrial, ...] = ()
    """The first has the usual sizes."""
    draw: Callable[[Any, Terms], Mapping[str, Any]] | None = None
    """Every input for a trial, from a random generator, and its fields and parameters.

    Float64 values are then rounded to the kernel's dtype.
    """


class Placed(NamedTuple):
    """A tensor with its axes' names."""

    axes: tuple[str, ...]
    shape: Shape
    dtype: DType
    like: str | None = None
    """For a gradient, the input whose shape it has."""


class Applied(NamedTuple):
    """A formula with the shapes and parameters of one call."""

    formula: Formula
    main: str
    """What users call x."""
    terms: Mapping[str, Any]
    inputs: Mapping[str, Placed]
    outputs: Mapping[str, Placed]
    sizes: Mapping[str, int]
    """In the order in which the formula sees the axes."""
    independent: tuple[str, ...]
    held: tuple[tuple[tuple[str, ...], int], ...]

    @property
    def domain(self) -> Shape:
        return tuple(self.sizes[axis] for axis in self.independent) or (1,)

    def described(self) -> Terms:
        shapes = {n: dict(zip(p.axes, p.shape, strict=True)) for n, p in self.inputs.items()}
        return Terms(**self.terms, sizes=self.sizes, shapes=shapes)
