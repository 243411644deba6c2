"""Following a run from call to call, and blaming each tensor on the code that made it.

A tensor that first appears as a call's output was made by that call's own code. One that first
appears as an input was made by the caller's. Either could draw on whatever that code had by then.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from tensorop_cli.auditing.drift import Drift, aligned, allowance, drift_of, largest_of
from tensorop_cli.auditing.job import layer_title
from tensorop_cli.auditing.padding import Padding, padded_rows, padding_in
from tensorop_cli.auditing.pairing import Pairing
from tensorop_cli.auditing.replay import Replayed
from tensorop_cli.auditing.weights import rounding_of_vectors, weight_differences
from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_shape, format_share, plural
from tensorop_cli.tracing.trace import LayerCall, Recorded, Recordings

_T = TypeVar("_T")
_Role = Literal["inputs", "outputs"]
# A near tie sends a few indices elsewhere, when the floats behind them differ at all.
_MOST_FOR_INDICES = 0.5
# How many calls may lie before the first layer of a dump.
_UNSEEN_CALLS = 100


class _Known(NamedTuple):
    """The worst of some tensors."""

    drift: float = 0.0
    rounding: float = 0.0
    is_wrong: bool = False
    worst_row: float = 0.0
    unseen: int = 0
    """The calls since then whose results could not be compared."""

    def __or__(self, other: "_Known") -> "_Known":
        return _Known(*map(max, self, other))  # type: ignore[arg-type]


@dataclass
class Observed:
    """What the walk found in one call of the guide."""

    causes: list[Cause] = field(default_factory=list)
    when: float = math.inf
    """When its fault first showed."""
    drift: float | None = None
    allowed: float | None = None
    is_wrong: bool = False
    replayed: Replayed | None = None


class Walk:
    def __init__(
        self,
        pairing: Pairing,
        replay: Callable[[LayerCall, LayerCall], Replayed | None],
        least_rounding: float,
        done: Callable[[], None],
    ) -> None:
        self._pairing, self._replay, self._done = pairing, replay, done
        self._least_rounding, self._follows_port = least_rounding, pairing.guide is pairing.port
        self._drifts: dict[tuple[Hashable, Hashable], Drift | None] = {}
        self._judged: dict[tuple[Hashable, Hashable], _Known] = {}
        self._latest: dict[Hashable, tuple[Recorded | None, _Known]] = {}
        """For each tensor of the guide, its partner and what is known of it."""
        self._model_inputs: set[Hashable] = set()
        self._has_dump = pairing.port.is_dump or pairing.reference.is_dump
        self._blamed, self._padding = 0, Padding()
        self.observed: dict[LayerCall, Observed] = {}
        """In the order in which the calls ended."""
        self.unfit: list[str] = []
        self.compared_inputs = False
        scope = _Known(unseen=_UNSEEN_CALLS * pairing.guide.is_dump)
        for call in pairing.guide.top:
            self._padding.clear()
            scope = self._call(call, scope, None)

    def _call(self, call: LayerCall, around: _Known, caller: Observed | None) -> _Known:
        """Gives what its caller has afterwards."""
        other = self._pairing.partners.get(call)
        port, reference = self._sides(call, other)
        found, title = Observed(), layer_title((port or call).layer)
        if caller is None and (not self._pairing.guide.is_dump or not self.observed):
            self._model_inputs.update(each.identity for each in call.inputs.values())
        scope, borrowed = _Known(), Recordings()
        for name, own, partner, drift in self._pairs(call, other, "inputs"):
            # A dump lacks the model's own call, so its inputs first show where a layer takes them.
            is_start = own.identity in self._model_inputs and (
                caller is None or (self._has_dump and not self.compared_inputs)
            )
            known, allowed = self._judge(own, partner, drift, around, is_start)
            self.compared_inputs |= is_start and bool(drift)
            if is_start and not self._blamed and partner and (not drift or allowed is not None):
                raise self._different_inputs(name, own, partner, drift)
            if drift and allowed is not None and not is_start:
                what = f"what it passes to {title}" if caller else "its input, made before it,"
                self._blame(caller or found, _causes(what, drift, around, allowed), not caller)
            if lent := self._latest[own.identity][0]:
                borrowed[name] = lent
            scope |= known
        self._padding |= padding_in((reference if reference and reference.inputs else call).inputs)
        given = scope = scope if call.inputs else around
        for child in call.children:
            scope = self._call(child, scope, found)
        if port and reference:
            if not self._follows_port and not port.inputs and _first(call.inputs) in borrowed:
                port.inputs = borrowed
            found.replayed = self._replay(port, reference)
            scope = scope._replace(drift=scope.drift + _from_positions(port, reference))
        elif port:
            found.replayed = self._replay(port, port)
        made = self._outputs(call, other, scope, found)
        self.observed[call] = found
        self._done()
        if made is None:
            made = scope._replace(unseen=scope.unseen + 1)
        merged = around | given | made
        return merged if found.drift is None else merged._replace(unseen=0)

    def _outputs(
        self, call: LayerCall, other: LayerCall | None, scope: _Known, found: Observed
    ) -> _Known | None:
        port, reference = self._sides(call, other)
        named = found.replayed.causes if found.replayed else ()
        # An op made of several calls rounds after each, which a kernel's bound does not allow for.
        needs_drift = bool(named and port and reference and port.children)
        if named and not needs_drift:
            self._blame(found, named)
        made, scope = None, scope._replace(is_wrong=scope.is_wrong or bool(found.causes))
        for name, own, partner, drift in self._pairs(call, other, "outputs"):
            is_main = name == _first(call.outputs)
            is_replayed = is_main and bool(found.replayed and reference and reference.computes)
            is_replayed &= not needs_drift
            known, allowed = self._judge(own, partner, drift, scope, is_exempt=is_replayed)
            made = known if made is None else made | known
            if drift and found.drift is None:
                found.drift, found.is_wrong = drift.plain, known.is_wrong
                found.allowed = None if is_replayed else self._allowed(drift, scope)
            if port and reference and drift and allowed is not None:
                what = "its output" if is_main else f"its output {name}"
                differences = weight_differences(port.corners, reference.corners)
                self._blame(found, named or [*differences, *_causes(what, drift, scope, allowed)])
            if port and partner and is_main and not drift:
                shapes = _shapes(*self._sides(own, partner))
                self.unfit.append(f"{layer_title(port.layer)} gives {shapes}")
        return made

    def _judge(
        self,
        own: Recorded,
        partner: Recorded | None,
        drift: Drift | None,
        scope: _Known,
        is_start: bool = False,
        is_exempt: bool = False,
    ) -> tuple[_Known, float | None]:
        """What is known of a tensor, and the allowance, if it is new and exceeds that."""
        if drift is None or partner is None:
            unseen = None, scope._replace(unseen=scope.unseen + 1)
            return self._latest.setdefault(own.identity, unseen)[1], None
        key, exceeded = (own.identity, partner.identity), None
        if key not in self._judged:
            if is_start and not self._pairing.guide.is_dump:
                allowed = drift.rounding and max(drift.rounding, self._least_rounding)
            else:
                allowed = self._allowed(drift, scope)
            is_exempt |= not is_start and self._is_local(drift, scope, allowed)
            exceeded = allowed if drift.balanced > allowed and not is_exempt else None
            is_wrong = exceeded is not None or (scope.is_wrong and drift.balanced > drift.rounding)
            # The precision of a tensor that is exact says nothing of the code that follows.
            rounding = drift.rounding if drift.plain else 0.0
            self._judged[key] = _Known(drift.balanced, rounding, is_wrong, drift.worst_row)
        self._latest[own.identity] = partner, self._judged[key]
        return self._judged[key], exceeded

    def _allowed(self, drift: Drift, scope: _Known) -> float:
        rounding = max(drift.rounding, scope.rounding, self._least_rounding)
        allowed = allowance(scope.drift + rounding * math.sqrt(1 + scope.unseen))
        if drift.dtype is None:
            # Near ties grow more common with the drift, and any two rows may have one.
            ties = min(math.sqrt(10 * allowed + 2 * drift.row_share), _MOST_FOR_INDICES)
            return math.inf if scope.is_wrong else ties * bool(scope.drift)
        # The errors of a fault have structure, which layers amplify more than they do noise.
        return allowed * (3 if scope.is_wrong else 1)

    def _is_local(self, drift: Drift, scope: _Known, allowed: float) -> bool:
        """Whether only a few rows are far off, and the worst that the code had explains them.

        A token at the threshold of a large neuron drifts many times further than the rest.
        """
        if drift.dtype is None or drift.most_rows > allowed:
            return False
        return drift.worst_row <= 2 * self._allowed(drift, scope._replace(drift=scope.worst_row))

    def _blame(self, found: Observed, causes: Sequence[Cause], is_between: bool = False) -> None:
        self._blamed += 1
        if not found.causes:
            # Without an order, a wrong input may come from a layer that is yet to be met.
            is_doubtful = is_between and not self._pairing.guide.is_ordered
            found.causes, found.when = list(causes), self._blamed + 1e9 * is_doubtful

    def _pairs(
        self, call: LayerCall, other: LayerCall | None, role: _Role
    ) -> Iterator[tuple[str, Recorded, Recorded | None, Drift | None]]:
        """By name. Of the rest, the first pairs with the nearest, and others only if near."""
        mine: Recordings = getattr(call, role)
        theirs: Recordings = getattr(other, role) if other else {}
        spare = {name: each for name, each in theirs.items() if name not in mine}
        for name, own in mine.items():
            if name in theirs:
                drift, is_main = self._drift(own, theirs[name]), name == _first(mine)
                yield name, own, theirs[name] if drift or is_main else None, drift
                continue
            are_main = name == _first(mine) and _first(theirs) in spare
            drifts = {key: drift for key in spare if (drift := self._drift(own, spare[key]))}
            best = min(drifts, key=lambda key: drifts[key].balanced, default=None)
            if best is not None and (are_main or drifts[best].balanced < _MOST_FOR_INDICES):
                yield name, own, spare.pop(best), drifts[best]
            else:
                yield name, own, spare[_first(theirs)] if are_main else None, None

    def _drift(self, own: Recorded, partner: Recorded) -> Drift | None:
        if (key := (own.identity, partner.identity)) not in self._drifts:
            pair = aligned(*(each.open() for each in self._sides(own, partner)))
            self._drifts[key] = pair and drift_of(
                *pair, padded_rows(self._padding, pair[0].layout.shape)
            )
        return self._drifts[key]

    def _sides(self, own: _T, other: _T) -> tuple[_T, _T]:
        """From the guide's and its partner, the port's and the reference's."""
        return (own, other) if self._follows_port else (other, own)

    def _different_inputs(
        self, name: str, own: Recorded, partner: Recorded, drift: Drift | None
    ) -> InputError:
        how = _distance(drift) if drift else f"is {_shapes(*self._sides(own, partner))}"
        return InputError(
            f"{self._pairing.port.name} and {self._pairing.reference.name} had different inputs: "
            f"{name} {how}",
            "Run both on the same input.",
        )


def _from_positions(port: LayerCall, reference: LayerCall) -> float:
    """Positions multiply the rounding of frequencies, as in a rotary embedding cast to a half."""
    if not (port.corners and reference.corners):
        return 0.0
    inputs = [each.open() for each in port.inputs.values()]
    counts = [each for each in inputs if each.layout.dtype.kind == "int" and each.layout.size]
    return max(map(largest_of, counts)) * rounding_of_vectors(port, reference) if counts else 0.0


def _causes(what: str, drift: Drift, scope: _Known, allowed: float) -> list[Cause]:
    if drift.not_finite:
        count = plural(drift.not_finite, "NaN or inf")
        if drift.only_in_reference == drift.not_finite:
            evidence = f"{what} is finite where the reference's has {count}"
            return [Cause("not-finite", evidence, "look for a mask that the port leaves out")]
        evidence = f"{what} and the reference's disagree on {count}"
        return [Cause("not-finite", evidence, f"look for an overflow of {drift.dtype}, or 0 / 0")]
    evidence = f"{what} {_distance(drift)}"
    if drift.dtype:
        before = f"a drift of {format_share(scope.drift)}" if scope.drift else "no drift"
        evidence += f"; {before} before it and {drift.dtype} explain up to {format_share(allowed)}"
    # What is left after the best scaling.
    rest = math.sqrt(max(drift.balanced**2 - (drift.gain - 1) ** 2, 0))
    if drift.dtype and rest < min(allowed * abs(drift.gain), drift.balanced / 3):
        evidence += f"; it is {drift.gain:.4g} times the reference's"
        return [Cause("wrong-scale", evidence, "look for a constant factor")]
    return [Cause(UNKNOWN, evidence, "read this layer's own code, not that of the layers it calls")]


def _distance(drift: Drift) -> str:
    if drift.dtype is None:
        return f"differs from the reference's in {format_share(drift.plain**2)} of its values"
    return f"is {format_share(drift.balanced)} from the reference's"


def _shapes(got: Recorded, want: Recorded) -> str:
    own, right = (each.open().layout for each in (got, want))
    return (
        f"{own.dtype} {format_shape(own.shape)}, "
        f"against {right.dtype} {format_shape(right.shape)} in the reference"
    )


def _first(tensors: Recordings) -> str:
    return next(iter(tensors), "")
