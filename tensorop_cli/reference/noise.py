"""A program as a sound kernel may run it: with a random error wherever that may round.

docs/bounds.md gives the reasons for each rule.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, coarser
from tensorop_cli.reference.params import TF32
from tensorop_cli.reference.program import Node, Program, Unfollowable, Values
from tensorop_cli.reference.rounding import holds, rounded_at_random, scattered
from tensorop_cli.tensors.tensor import HostArray

_EXACTLY_ROUNDED = {"add", "sub", "mul", "div", "square", "arange", "matmul", "mm", "bmm", "outer"}
_APPROXIMATED = {"tanh", "sigmoid", "erf", "sin", "cos"}
"""Their errors are absolute: libraries fit polynomials to them over a range."""
_MOST_TERMS_IN_A_SUM = 1 << 16
_LEAST_TERMS_TO_DRIFT = 128
_PUSH = 6.0
"""A jump sees its operand's error this much larger, so that each near tie goes both ways."""

_Change = Callable[[HostArray], HostArray]


class Narrowing(NamedTuple):
    """What a sound kernel may round to, apart from the reference's own dtypes."""

    working: DType
    """Of its arithmetic and its sums."""
    half: DType | None
    """The narrowest 16-bit float among the inputs and outputs."""
    stated: DType | None
    """What the user lets it round a product's operands to."""
    eighth: DType | None
    """That of the input matrices, if they are all 8-bit floats."""
    every_step: bool = False
    """It rounds each step to `half`, as plain code in that dtype does."""

    @classmethod
    def of(cls, program: Program, results: Iterable[DType], stated: DType | None) -> "Narrowing":
        used = (program.nodes[i] for i in program.ancestors(program.outputs.values()))
        inputs = [node for node in used if node.kind == "input" and node.is_float]
        given, floats = [node.dtype for node in inputs], [r for r in results if r.float_format]
        is_double = coarser(*(given or floats)) == FLOAT64 and coarser(*floats, FLOAT64) == FLOAT64
        half = coarser(*(each for each in given + floats if each.itemsize == 2))
        wider = [node for node in inputs if node.dtype.itemsize == 2 and len(node.shape) > 1]
        eighth = None if wider else coarser(*(each for each in given if each.itemsize == 1))
        return cls(FLOAT64 if is_double else FLOAT32, half, stated, eighth)

    @property
    def digits(self) -> int:
        """One bit fewer than `working` has, for the other forms that a step may take."""
        return min(self.working.bits.digits - 1, 50)

    @property
    def roundoff(self) -> float:
        return 2.0 ** -(self.digits + 1)


class Noise:
    """Making it runs the program once in float64, to get `want` and to see what each step needs."""

    def __init__(self, program: Program, precision: Narrowing) -> None:
        self._program, self._precision = program, precision
        self._rng = np.random.default_rng(0)
        self._noisy: dict[int, Node] = {}
        self._tainted: set[int] = set()
        """Nodes whose value differs between runs."""
        self._digits: dict[int, int] = {}
        """The bits that each float has at most, in a kernel."""
        self._after_product: set[int] = set()
        self._on_grid: set[int] = set()
        """The results of jumps, which differ between runs only by whole steps."""
        self._regrouped: Values = {}
        self._weighed_product: tuple[int, Any, Any] = (-1, None, None)
        """The latest multiplication of a product's result: its node and its two operands."""
        self._kept_bytes = self._largest_bytes = 0
        self._push = _PUSH
        self._in_half = _steps_in_half(program) if precision.every_step else set()
        self.has_jumps = self.has_order = False
        self.want = program.run(watch=self._plan)

    def run(self) -> dict[str, HostArray]:
        """The outputs with fresh errors."""
        program = self._program.edited(self._noisy)
        self._push = -self._push
        try:
            found = program.run()
            if all(found[name].shape == want.shape for name, want in self.want.items()):
                return found
        except Unfollowable:
            if not self.has_jumps:
                raise
        # A near tie went the other way and changed a shape, so jumps keep their exact results.
        self._push = 0.0
        return program.run()

    def _plan(self, index: int, operands: list[HostArray], value: HostArray) -> None:
        node, tainted = self._program.nodes[index], self._tainted
        self._largest_bytes = max(self._largest_bytes, value.nbytes)
        if not self._after_product.isdisjoint(node.args):
            self._after_product.add(index)
        for at, arg in enumerate(node.args if node.name == "mul" else ()):
            if self._program.nodes[self._program.origin(arg)].kind == "product":
                self._weighed_product = index, operands[at], operands[1 - at]
        run = self._noisy_run(index, node, operands, value)
        if run is not None:
            self._noisy[index] = node._replace(run=run)
        if run is not None or not tainted.isdisjoint(node.args):
            tainted.add(index)

    def _noisy_run(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray
    ) -> Callable[..., Any] | None:
        """None for a step that adds no error."""
        is_tainted = not self._tainted.isdisjoint(node.args)
        held = max((self._digits.get(each, 0) for each in node.args), default=0)
        self._digits[index] = held
        if self._program.jumps(node):
            is_settled = node.name in ("cast", "bitcast") and node.args[0] in self._on_grid
            self._on_grid.add(index)
            return None if is_settled else self._jump(node, operands)
        if self._stays_on_grid(index, node, operands, value):
            self._on_grid.add(index)
            return None
        if not node.is_float or node.kind == "move" or not value.size:
            return None
        dtype = self._dtype_of(index, node)
        self._digits[index] = digits = dtype.bits.digits
        if node.kind == "input":
            self._digits[index] = node.dtype.bits.digits
            return (
                partial(self._then, node.run, [self._rounding(dtype)])
                if digits < node.dtype.bits.digits
                else None
            )
        if node.kind == "number":
            return self._number(value, dtype)
        if node.kind == "cast" and 0 < held <= digits:
            self._digits[index] = held
            return None
        if (
            node.name in ("mul", "div")
            and 0 < held <= digits
            and dtype != FLOAT16
            and _is_power_of_two(operands[-1])
        ):
            return None
        is_sum = node.kind in ("sum", "product")
        if (
            not is_tainted
            and holds(dtype, value)
            and (not is_sum or all(map(_are_whole, operands)))
        ):
            return None
        if is_sum:
            return self._sum(index, node, operands, value, dtype)
        before, after = self._other_forms(index, node, operands)
        return partial(self._around, node.run, before, [*after, self._rounding(dtype)])

    def _stays_on_grid(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray
    ) -> bool:
        """A code is still exact once it is moved, or added to another whole number."""
        tainted = self._tainted.intersection(node.args)
        if not tainted or not tainted <= self._on_grid:
            return False
        is_exact = not node.is_float or holds(self._dtype_of(index, node), value)
        is_whole = node.name in ("add", "sub") and all(map(_are_whole, operands))
        return node.kind == "move" or ((node.kind == "cast" or is_whole) and is_exact)

    def _dtype_of(self, index: int, node: Node) -> DType:
        precision = self._precision
        half = [precision.half] if precision.half and index in self._in_half else []
        own = [] if node.kind == "input" and not half else [precision.working, *half]
        return coarser(node.dtype, *own) or precision.working

    def _rounding(self, dtype: DType) -> _Change:
        digits = min(dtype.bits.digits, self._precision.digits)
        return partial(rounded_at_random, digits=digits, dtype=dtype, rng=self._rng)

    def _number(self, value: HostArray, dtype: DType) -> Callable[..., Any] | None:
        """All elements share its error, which is known, so it gets a third as its spread."""
        if not dtype.is_float or value.dtype.kind == "c":
            return None
        error = float(abs(dtype.rounded(value.astype(np.float64).reshape(1))[0] - value))
        if not 0 < error < np.inf:
            return None
        return lambda: value + error / 3 * self._rng.choice((-1, 1))

    def _other_forms(
        self, index: int, node: Node, operands: list[HostArray]
    ) -> tuple[dict[int, _Change], list[_Change]]:
        """Errors for a step's operands and result, from the other ways to compute it."""
        precision, rng = self._precision, self._rng
        if node.name in ("add", "sub"):
            # In (x - max) - log(total), a kernel may add the two small operands first.
            smallest = min(operands, key=np.size)
            if smallest.size < prod(node.shape) or prod(node.shape[-1:]) == 1:
                self._regrouped[index] = (
                    np.nan_to_num(np.abs(smallest), posinf=0) * precision.roundoff
                )
            for each in map(self._behind_casts, node.args):
                if each in self._regrouped and self._regrouped[each].ndim:
                    return {}, [partial(scattered, spread=self._regrouped[each], rng=rng)]
        if node.name in _EXACTLY_ROUNDED or node.kind == "cast":
            return {}, []
        if node.name in _APPROXIMATED:
            return {}, [partial(scattered, spread=2 * precision.roundoff, rng=rng)]
        # The others may go by way of exp2 and log2, which rounds their last operand again.
        floats = [at for at, each in enumerate(operands) if each.dtype.kind in "fc" and each.ndim]
        digits = precision.digits - 2 * (node.kind == "other")
        again = partial(rounded_at_random, digits=digits, dtype=FLOAT64, rng=rng)
        if node.name in ("sqrt", "rsqrt", "reciprocal") or (node.name == "pow" and floats == [0]):
            return {}, [again]
        just_rounded = (
            each for each in floats if self._program.nodes[node.args[each]].kind == "elementwise"
        )
        return dict.fromkeys(
            set(floats) - set(just_rounded if node.kind == "elementwise" else ()), again
        ), []

    def _behind_casts(self, index: int) -> int:
        while (node := self._program.nodes[index]).kind == "cast":
            index = node.args[0]
        return index

    def _sum(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray, dtype: DType
    ) -> Callable[..., Any]:
        count, precision = term_count(node, operands), self._precision
        if np.max(count) <= 1:
            return partial(self._then, node.run, [self._rounding(dtype)])
        narrow = self._operand_dtype(node)
        before = {
            at: self._rounding(narrow)
            for at, (arg, each) in enumerate(zip(node.args, operands, strict=True))
            if narrow
            and each.dtype.kind in "fc"
            and self._digits.get(arg, 53) > narrow.bits.digits
            and (arg in self._tainted or not holds(narrow, each))
        }
        shared = 0.0
        if node.kind == "product":
            self._after_product.add(index)
            # Tensor cores cut what they add toward zero, and TF32's operands too.
            steps = min(np.max(count), _MOST_TERMS_IN_A_SUM) / (8 if narrow else 64)
            shared = steps * precision.roundoff + (TF32.bits.roundoff / 2) * (
                precision.stated == TF32
            )
        after: list[_Change] = [self._rounding(dtype)] * (dtype != precision.working)
        if narrow and (folded := self._folded_spread(node, narrow)) is not None:
            after.insert(0, partial(scattered, spread=folded.reshape(value.shape), rng=self._rng))
        if before:  # Those errors dwarf the sum's own.
            return partial(self._around, node.run, before, [partial(self._scaled, shared), *after])
        spread = partial(_spread_of_sum, node, count, precision.roundoff, shared)
        exact = value if self._tainted.isdisjoint(node.args) and self._has_room(value) else None
        is_kept = self._has_room(value)
        known: dict[tuple[int, ...], HostArray] = {}

        def run(*given: HostArray) -> HostArray:
            total = np.asarray(node.run(*given)) if exact is None else exact
            if total.shape not in known:
                known[total.shape] = spread(list(given), total)
            own = known[total.shape] if is_kept else known.pop(total.shape)
            factor = 1 + shared * self._rng.choice((-1, 1))
            return self._then(lambda: scattered(total, own, self._rng, factor), after)

        return run

    def _folded_spread(self, node: Node, narrow: DType) -> HostArray | None:
        """Flash attention takes sum(p * (dy @ v.T)) as sum(dy * y), from a y that was rounded.

        So a product's share of the error goes with its usual size, not with what each element is.
        """
        index, product, weights = self._weighed_product
        if node.kind != "sum" or not node.axes or self._program.origin(node.args[0]) != index:
            return None
        if product.shape != self._program.nodes[node.args[0]].shape or product.dtype.kind == "c":
            return None
        squares = np.mean(product**2, node.axes) * np.sum(
            np.broadcast_to(weights**2, product.shape), node.axes
        )
        return np.asarray(np.nan_to_num(np.sqrt(squares), posinf=0) * narrow.bits.roundoff / 2)

    def _operand_dtype(self, node: Node) -> DType | None:
        """A sum after a product may be folded into another product, so its terms may be rounded."""
        precision, follows = self._precision, not self._after_product.isdisjoint(node.args)
        if node.kind == "sum":
            return precision.half if follows else None
        eighth = precision.eighth if follows else None
        return coarser(*filter(None, (precision.half, precision.stated, eighth)))

    def _has_room(self, value: HostArray) -> bool:
        """To keep an array between runs. A loop's many would take more than the reference does."""
        self._kept_bytes += value.nbytes
        return self._kept_bytes <= max(3 * self._largest_bytes, 64 << 20)

    def _jump(self, node: Node, exact: list[HostArray]) -> Callable[..., Any] | None:
        """Ties between equal values are broken at random too, where it puts values in order."""
        orders = node.kind not in ("elementwise", "cast") and not node.is_float
        orders &= node.name not in ("nonzero", "count_nonzero", "any", "all", "bitcast")
        if not orders and self._tainted.isdisjoint(node.args):
            return None
        self.has_jumps, self.has_order = True, self.has_order or orders

        def pushed(right: HostArray, noisy: HostArray) -> HostArray:
            if right.dtype.kind != "f" or right.shape != noisy.shape:
                return noisy
            values = right + self._push * np.nan_to_num(noisy - right, posinf=0, neginf=0)
            slight = np.nan_to_num(np.abs(values), posinf=0) * 1e-15 + 1e-300
            return scattered(values, slight, self._rng) if orders and self._push else values

        return lambda *given: node.run(*map(np.asarray, map(pushed, exact, given)))

    def _scaled(self, share: float, values: HostArray) -> HostArray:
        return values * (1 + share * self._rng.choice((-1, 1))) if share else values

    def _then(self, run: Callable[..., Any], after: list[_Change], *given: HostArray) -> HostArray:
        return self._around(run, {}, after, *given)

    def _around(
        self,
        run: Callable[..., Any],
        before: dict[int, _Change],
        after: list[_Change],
        *given: HostArray,
    ) -> HostArray:
        value = run(*(before[at](each) if at in before else each for at, each in enumerate(given)))
        for change in after:
            value = change(np.asarray(value))
        return np.asarray(value)


def term_count(node: Node, operands: list[HostArray]) -> Any:
    """How many terms each element of a sum or a product has."""
    if node.axes:
        return prod(
            operands[0].shape[axis] for axis in node.axes[: 1 if node.kind == "product" else None]
        )
    return np.abs(node.run(*(np.ones_like(a) if a.dtype.kind in "fc" else a for a in operands)))


def _spread_of_sum(
    node: Node,
    count: Any,
    roundoff: float,
    shared: float,
    operands: list[HostArray],
    total: HostArray,
) -> HostArray:
    """Each addition errs by up to a rounding of the running total. Those errors add in quadrature,
    unless they go one way: where the terms are all alike, or too small to move the total."""
    squares = np.abs(node.run(*(_squared(each) for each in operands)))
    count = np.minimum(count, _MOST_TERMS_IN_A_SUM) if np.shape(count) in ((), total.shape) else 1
    totals = _squared(total).real
    variance = totals * ((count / 9 + 1) * roundoff**2)
    variance += squares * ((count / 6 + 1) * roundoff**2 + shared**2)
    if node.kind == "sum" and node.axes and count >= _LEAST_TERMS_TO_DRIFT and roundoff > 1e-10:
        variance += (_drift(operands[0], node.axes).reshape(total.shape) / 1.5) ** 2
    elif (alike := totals > 0.99 * count * squares).any():
        variance += alike * totals * (count * roundoff / 8) ** 2
    spread = np.sqrt(variance)
    return np.asarray(spread if np.isfinite(spread.sum()) else np.nan_to_num(spread, posinf=0))


def _drift(terms: HostArray, axes: tuple[int, ...]) -> HostArray:
    """The error of a float32 sum from left to right, which is the worst usual order."""
    rows = np.moveaxis(terms.real, axes, range(-len(axes), 0))
    rows = rows.reshape(-1, prod(rows.shape[-len(axes) :]))
    accumulators = -(-rows.shape[1] // _MOST_TERMS_IN_A_SUM)
    single = rows[:, ::accumulators].astype(np.float32)
    exact = single.sum(axis=1, dtype=np.float64)
    error: HostArray = np.cumsum(single, axis=1, out=single)[:, -1] - exact
    return error * accumulators


def _is_power_of_two(values: HostArray) -> bool:
    return not values.ndim and values.dtype.kind in "if" and abs(np.frexp(values)[0]) == 0.5


def _squared(values: HostArray) -> HostArray:
    if values.dtype.kind not in "fc":
        return values
    return np.asarray(values * (values.conj() if values.dtype.kind == "c" else values))


def _are_whole(values: HostArray) -> bool:
    return values.dtype.kind != "c" and all(
        (part % 1 == 0).all() for part in (values.flat[:64], values)
    )


def _steps_in_half(program: Program) -> set[int]:
    """Those that follow from a 16-bit input, and their operands. Tables of positions stay wide."""
    nodes = program.nodes
    halves = (
        i
        for i, node in enumerate(nodes)
        if node.kind == "input" and node.is_float and node.dtype.itemsize == 2
    )
    steps = program.descendants(halves)
    waiting = [arg for index in steps for arg in nodes[index].args]
    while waiting:
        if (index := waiting.pop()) not in steps:
            steps.add(index)
            waiting += nodes[index].args if nodes[index].kind in ("move", "cast") else ()
    return steps
