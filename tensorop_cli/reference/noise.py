"""A program as a sound kernel may run it: with a random error wherever that may round.

docs/references.md gives the reason for each rule.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, Self

import numpy as np

from tensorop_cli.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, coarser
from tensorop_cli.reference.narrowing import Narrowing, steps_in_half
from tensorop_cli.reference.params import TF32
from tensorop_cli.reference.program import INDICES, Node, Program, Unfollowable, Values
from tensorop_cli.reference.rounding import are_whole, holds, rounded_at_random, scattered
from tensorop_cli.reference.sum_errors import (
    MOST_TERMS,
    folded_spread,
    spread_of_sum,
    term_count,
    term_sizes,
)
from tensorop_cli.tensors.tensor import HostArray

_ADDITIONS = {"add", "sub"}
_EXACTLY_ROUNDED = {*_ADDITIONS, "mul", "div", "square", "arange", "outer", "cast"}
_APPROXIMATED = {"tanh", "sigmoid", "erf", "sin", "cos"}
"""Their errors are absolute: libraries fit polynomials to them over a range."""
_WITHOUT_TIES = {"nonzero", "count_nonzero", "any", "all", "bitcast", "stable sort"}
PUSH = 6.0
"""A jump sees its operand's error this much larger, so that each near tie goes both ways."""

_Change = Callable[[HostArray], HostArray]
_Run = Callable[..., Any]


class Noise:
    """Making it runs the program once in float64, to get `want` and to see what each step needs."""

    def __init__(self, program: Program, precision: Narrowing) -> None:
        self._program, self._precision = program, precision
        self._rng = np.random.default_rng(0)
        self._noisy: dict[int, Node] = {}
        self._varying: set[int] = set()
        """The nodes whose value differs between runs."""
        self._on_grid: set[int] = set()
        """Those that differ only by whole steps, being the results of jumps."""
        self._digits: dict[int, int] = {}
        """The bits that each float has at most, in a kernel."""
        self._after_product: set[int] = set()
        self._maxima: Values = {}
        """The size of the maximum that each of these nodes has had subtracted."""
        self._products: dict[int, list[HostArray]] = {}
        """The operands of the last few products."""
        self._weighed_product: tuple[int, int, Any] = (-1, -1, None)
        """The latest multiplication of a product's result: its node, the product's, the factor."""
        self._in_half = steps_in_half(program) if precision.every_step else set()
        additions = (node for node in program.nodes if node.name in _ADDITIONS)
        self._added = {program.origin(arg) for node in additions for arg in node.args}
        factors = (node.args for node in program.nodes if node.name == "mul")
        self._multiplied = {program.origin(arg) for args in factors for arg in args}
        self._kept_bytes = self._largest_bytes = 0
        self._push, self._runs = PUSH, 0
        self.has_jumps = False
        self.orders: dict[int, tuple[HostArray, HostArray]] = {}
        """For each choice of indices: the values that it orders, and how far runs moved them."""
        self.want = program.run(watch=self._plan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The noisy steps refer back to this, so their arrays would wait for the collector."""
        self._noisy.clear()

    def run(self) -> dict[str, HostArray]:
        """The outputs with fresh errors."""
        program = self._program.edited(self._noisy)
        self._push, self._runs = -self._push, self._runs + 1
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
        node = self._program.nodes[index]
        self._remember(index, node, operands)
        self._largest_bytes = max(self._largest_bytes, value.nbytes)
        if run := self._noisy_run(index, node, operands, value):
            self._noisy[index] = node._replace(run=run)
        if run or not self._varying.isdisjoint(node.args):
            self._varying.add(index)

    def _remember(self, index: int, node: Node, operands: list[HostArray]) -> None:
        """What a later sum must know of where its terms come from."""
        sources = [self._program.origin(arg) for arg in node.args]
        if not self._after_product.isdisjoint(node.args):
            self._after_product.add(index)
        for at, source in enumerate(sources if node.name == "mul" and sources[1:] else ()):
            if source in self._products:
                self._weighed_product = index, source, operands[1 - at]
        if node.kind == "product" and index in self._multiplied:
            self._products = dict(list(self._products.items())[-1:]) | {index: operands}
        if node.name == "sub" and operands[-1].size < operands[0].size:
            self._maxima[index] = np.nan_to_num(np.abs(operands[1]), posinf=0)
        if node.name in ("exp", "exp2") and sources[0] in self._maxima:
            self._maxima[index] = self._maxima.pop(sources[0])

    def _noisy_run(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray
    ) -> _Run | None:
        """None for a step that adds no error."""
        self._digits[index] = held = max((self._digits.get(i, 0) for i in node.args), default=0)
        if self._program.jumps(node) or node.name == INDICES:
            is_settled = node.name in ("cast", "bitcast") and node.args[0] in self._on_grid
            self._on_grid.add(index)
            return None if is_settled else self._jump(index, node, operands)
        if self._stays_on_grid(index, node, operands, value):
            self._on_grid.add(index)
            return None
        if not node.is_float or node.kind == "move" or not value.size:
            return None
        dtype = self._dtype_of(index, node)
        if 0 < held <= dtype.bits.digits and _keeps_digits(node, operands, dtype):
            return None
        self._digits[index] = dtype.bits.digits
        if node.kind == "number":
            return self._number(value, dtype)
        if node.kind == "input" and dtype == coarser(node.dtype):
            return None
        is_sum = node.kind in ("sum", "product")
        # Float64 holds any value here, exact or not, so it takes spare bits to show which.
        spare = FLOAT32 if dtype == FLOAT64 else dtype
        is_exact = self._varying.isdisjoint(node.args) and holds(spare, value)
        if is_exact and (not is_sum or all(map(are_whole, operands))):
            return None
        if is_sum:
            return self._sum(index, node, operands, value, dtype)
        return self._elementwise(index, node, operands, dtype)

    def _stays_on_grid(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray
    ) -> bool:
        """A code is still exact once it is moved, or added to another whole number."""
        varying = self._varying.intersection(node.args)
        if not varying or not varying <= self._on_grid:
            return False
        is_exact = not node.is_float or holds(self._dtype_of(index, node), value)
        is_whole = node.name in _ADDITIONS and all(map(are_whole, operands))
        return node.kind == "move" or ((node.kind == "cast" or is_whole) and is_exact)

    def _dtype_of(self, index: int, node: Node) -> DType:
        precision = self._precision
        half = (
            [precision.half]
            if precision.half and index in self._in_half and not node.is_last
            else []
        )
        own = [] if node.kind == "input" and not half else [precision.working, *half]
        return coarser(node.dtype, *own) or precision.working

    def _rounding(self, dtype: DType) -> _Change:
        digits = min(dtype.bits.digits, self._precision.digits)
        return partial(rounded_at_random, digits=digits, dtype=dtype, rng=self._rng)

    def _number(self, value: HostArray, dtype: DType) -> _Run | None:
        """All elements share its error, which is known, so it gets a third as its spread."""
        if not dtype.is_float or value.dtype.kind == "c":
            return None
        error = float(abs(dtype.rounded(value.astype(np.float64).reshape(1))[0] - value))
        if not 0 < error < np.inf:
            return None
        return lambda: value + error / 3 * self._rng.choice((-1, 1))

    def _elementwise(self, index: int, node: Node, operands: list[HostArray], dtype: DType) -> _Run:
        """With the errors of the other ways to compute the step."""
        precision, rng, rounding = self._precision, self._rng, self._rounding(dtype)
        digits = precision.digits - 2 * (node.kind == "other")
        again = partial(rounded_at_random, digits=digits, dtype=FLOAT64, rng=rng)
        floats = [at for at, each in enumerate(operands) if each.dtype.kind in "fc" and each.ndim]
        if node.name in _ADDITIONS and index in self._added:
            # Another term may be added to either operand first, so what cancels here need not.
            return _around(node.run, dict.fromkeys(floats[-1:], again), [rounding])
        if node.name in _EXACTLY_ROUNDED or node.kind == "input":
            return _around(node.run, {}, [rounding])
        if node.name in _APPROXIMATED:
            return _around(
                node.run, {}, [partial(scattered, spread=2 * precision.roundoff, rng=rng), rounding]
            )
        if node.name in ("sqrt", "rsqrt", "reciprocal") or (node.name == "pow" and floats == [0]):
            return _around(node.run, {}, [again, rounding])
        # The others may go by way of exp2 or log2, which rounds an operand, as a step before does.
        if node.kind == "elementwise":
            floats = [
                at for at in floats if self._program.nodes[node.args[at]].kind != "elementwise"
            ]
        return _around(node.run, dict.fromkeys(floats, again), [rounding])

    def _sum(
        self, index: int, node: Node, operands: list[HostArray], value: HostArray, dtype: DType
    ) -> _Run:
        count, precision = term_count(node, operands), self._precision
        if np.max(count) <= 1:
            return _around(node.run, {}, [self._rounding(dtype)])
        narrow = self._operand_dtype(node)
        before = {
            at: self._rounding(narrow)
            for at, (arg, each) in enumerate(zip(node.args, operands, strict=True))
            if narrow
            and each.dtype.kind in "fc"
            and self._digits.get(arg, 53) > narrow.bits.digits
            and (arg in self._varying or not holds(narrow, each))
        }
        shared = 0.0
        if node.kind == "product":
            self._after_product.add(index)
            # Tensor cores cut what they add toward zero, and TF32's operands too.
            shared = min(np.max(count), MOST_TERMS) / (8 if narrow else 64) * precision.roundoff
            shared += TF32.bits.roundoff / 2 * (precision.stated == TF32)
        after = [
            partial(scattered, spread=each, rng=self._rng)
            for each in self._other_spreads(node, value, narrow)
        ]
        rounding = [self._rounding(dtype)] * (dtype != precision.working)
        is_plain = precision.every_step and index in self._in_half
        if (
            narrow
            and is_plain
            and node.kind == "product"
            and not self._varying.isdisjoint(node.args)
        ):
            # Rounded operands that are nearly equal err alike, but a partial total does not.
            spread = term_sizes(node, operands) * 0.3 * narrow.bits.roundoff
            after.append(partial(scattered, spread=spread, rng=self._rng))
        if before:  # Those errors dwarf the sum's own.
            return _around(
                node.run, before, [lambda total: total * self._factor(shared), *after, *rounding]
            )
        exact = value if self._varying.isdisjoint(node.args) and self._has_room(value) else None
        is_kept = self._has_room(value)
        # Plain code scatters terms straight into the result, so adds in the result's dtype.
        is_scattered = is_plain and node.kind == "sum" and not node.axes
        roundoff = (
            precision.half.bits.roundoff if precision.half and is_scattered else precision.roundoff
        )
        spreads: dict[tuple[int, ...], HostArray] = {}

        def run(*given: HostArray) -> HostArray:
            total = np.asarray(node.run(*given)) if exact is None else exact
            if total.shape not in spreads:
                spreads[total.shape] = spread_of_sum(
                    node, count, roundoff, shared, list(given), total
                )
            own = spreads[total.shape] if is_kept else spreads.pop(total.shape)
            return scattered(total, own, self._rng, self._factor(shared))

        return _around(run, {}, [*after, *rounding])

    def _other_spreads(self, node: Node, total: HostArray, narrow: DType | None) -> list[HostArray]:
        """From the other forms in which a kernel may take a sum, or keep it."""
        if node.kind != "sum" or not node.axes or total.dtype.kind == "c":
            return []
        terms, roundoff = self._program.origin(node.args[0]), self._precision.roundoff
        index, product, weights = self._weighed_product
        shape = self._program.nodes[node.args[0]].shape
        if (
            terms == index
            and product in self._products
            and weights.shape == shape
            and weights.min() >= 0
        ):
            own = self._program.nodes[product]
            if prod(own.shape) == prod(shape):
                spread = folded_spread(own, self._products[product], weights, node.axes)
                return [
                    spread.reshape(total.shape)
                    * (narrow.bits.roundoff if narrow else 16 * roundoff)
                ]
        if (
            terms in self._maxima
            and self._program.nodes[terms].name != "sub"
            and self._maxima[terms].size == total.size
        ):
            # As the maximum plus the logarithm of the total, which is rounded as that sum is.
            return [
                np.nan_to_num(total * self._maxima[terms].reshape(total.shape) * roundoff, posinf=0)
            ]
        return []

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

    def _jump(self, index: int, node: Node, exact: list[HostArray]) -> _Run | None:
        """Ties between equal values are broken at random too, where it puts values in order."""
        orders = node.kind not in ("elementwise", "cast") and not node.is_float
        orders &= node.name not in _WITHOUT_TIES
        if not orders and self._varying.isdisjoint(node.args):
            return None
        self.has_jumps = True
        if node.name == INDICES:
            self.orders[index] = exact[0], np.zeros(exact[0].shape)

        def pushed(right: HostArray, noisy: HostArray) -> HostArray:
            if right.dtype.kind != "f" or right.shape != noisy.shape:
                return noisy
            push = self._push * np.nan_to_num(noisy - right, posinf=0, neginf=0)
            if index in self.orders:
                np.maximum(self.orders[index][1], np.abs(push), out=self.orders[index][1])
            return self._untied(right + push) if orders and self._push else right + push

        return lambda *given: node.run(*map(np.asarray, map(pushed, exact, given)))

    def _untied(self, values: HostArray) -> HostArray:
        """The first of equal values wins in one run, the last in the next, and then any."""
        slight = np.nan_to_num(np.abs(values), posinf=0) * 1e-10 + 1e-280
        if self._runs > 2:
            return scattered(values, slight, self._rng)
        places = sum(np.indices(values.shape, sparse=True)) / max(values.shape, default=1)
        return values + slight * places * np.sign(self._push)

    def _factor(self, share: float) -> float:
        """An error that all of a step's elements have in common."""
        return 1 + share * float(self._rng.choice((-1, 1)))


def _around(run: _Run, before: Mapping[int, _Change], after: Sequence[_Change]) -> _Run:
    """With changes to some operands, by their places, and to the result."""

    def changed(*given: HostArray) -> Any:
        value = run(*(before[at](each) if at in before else each for at, each in enumerate(given)))
        for change in after:
            value = change(np.asarray(value))
        return value

    return changed


def _keeps_digits(node: Node, operands: list[HostArray], dtype: DType) -> bool:
    """A cast, or a factor that is a power of two, short of float16's narrow range."""
    if node.name not in ("mul", "div") or operands[-1].ndim or dtype == FLOAT16:
        return node.kind == "cast"
    return operands[-1].dtype.kind in "if" and abs(np.frexp(operands[-1])[0]) == 0.5
