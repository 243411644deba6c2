"""Following a run from call to call, and blaming each tensor on the code that made it.

A tensor that first appears as a call's output was made by that call's own code. One that first
appears as an input was made by the caller's. Either could draw on whatever that code had by then.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from tensorop_cli.auditing.drift import Drift, is_rectified
from tensorop_cli.auditing.job import layer_title
from tensorop_cli.auditing.limits import DriftLimits, Known, distance, drift_causes
from tensorop_cli.auditing.padding import padding_in
from tensorop_cli.auditing.pairing import Pairing, shapes_of
from tensorop_cli.auditing.precision import Precision, rounded_early
from tensorop_cli.auditing.replay import Replayed
from tensorop_cli.auditing.tensor_pairs import TensorPairs, first_name
from tensorop_cli.auditing.weights import drift_from_positions, weight_differences
from tensorop_cli.check.results import Cause
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.tracing.trace import LayerCall, Recorded, Recordings

# How many calls may lie before the first layer of a dump.
_UNSEEN_CALLS = 100


@dataclass
class Observed:
    """What the walk found in one call of the guide."""

    causes: list[Cause] = field(default_factory=list)
    when: float = math.inf
    """When its fault first showed, or else when it ended."""
    drift: float | None = None
    allowed: float | None = None
    is_wrong: bool = False
    replayed: Replayed | None = None


class Walk:
    def __init__(
        self,
        pairing: Pairing,
        replay: Callable[[LayerCall, LayerCall], Replayed | None],
        declared: DType | None,
        done: Callable[[], None],
    ) -> None:
        self._pairing, self._replay, self._done = pairing, replay, done
        self._limits = DriftLimits(declared.bits.roundoff if declared else 0.0)
        self._precision = Precision(pairing, declared)
        self._pairs = TensorPairs(pairing)
        self._judged: dict[tuple[Hashable, Hashable], Known] = {}
        self._latest: dict[Hashable, tuple[Recorded | None, Known]] = {}
        """For each tensor of the guide, its partner and what is known of it."""
        self._model_inputs: set[Hashable] = set()
        self._blamed = 0
        self.observed: dict[LayerCall, Observed] = {}
        """In the order in which the calls ended."""
        self.unfit: list[str] = []
        self.compared_inputs = False
        scope = Known(unseen=_UNSEEN_CALLS * pairing.guide.is_dump)
        for call in pairing.guide.top:
            self._pairs.padding.clear()
            scope = self._call(call, scope, None)

    def _call(self, call: LayerCall, around: Known, caller: Observed | None) -> Known:
        """Gives what its caller has afterwards."""
        other = self._pairing.partners.get(call)
        port, reference = self._pairs.sides(call, other)
        found, title = Observed(), layer_title((port or call).layer)
        if caller is None and (not self._pairing.guide.is_dump or not self.observed):
            self._model_inputs.update(each.identity for each in call.inputs.values())
        scope, borrowed = Known(), Recordings()
        for name, own, partner, drift in self._pairs.of(call, other, "inputs"):
            # A dump lacks the model's own call, so its inputs first show where a layer takes them.
            is_start = own.identity in self._model_inputs and (
                caller is None or (self._pairs.has_dump and not self.compared_inputs)
            )
            narrow = None if is_start else self._narrowing(own, partner, drift, around)
            known, allowed = self._judge(own, partner, drift, around, is_start, narrow=narrow)
            self.compared_inputs |= is_start and bool(drift)
            if is_start and not self._blamed and partner and (not drift or allowed is not None):
                raise self._different_inputs(name, own, partner, drift)
            if drift and (narrow or allowed is not None) and not is_start:
                maker = None if narrow and self._precision.was_cast(port) else caller
                what = f"what it passes to {title}" if maker else "its input"
                what += ", made before it," * (not caller)
                causes = [*_rounding(what, narrow), *drift_causes(what, drift, around, allowed)]
                self._blame(maker or found, causes, not caller)
            if lent := self._latest[own.identity][0]:
                borrowed[name] = lent
            scope |= known
            # Indices that differ by a near tie regroup the rows that its layers see, as in experts.
            if drift and drift.dtype is None and drift.plain and call.children:
                scope = scope._replace(drift=1.0)
        self._pairs.padding |= padding_in(
            (reference if reference and reference.inputs else call).inputs
        )
        given = scope = scope if call.inputs else around
        for child in call.children:
            scope = self._call(child, scope, found)
        if port and reference:
            if (
                not self._pairs.follows_port
                and not port.inputs
                and first_name(call.inputs) in borrowed
            ):
                port.inputs = borrowed
            found.replayed = self._replay(port, reference)
            more = drift_from_positions(port, reference)
            scope = scope._replace(drift=scope.drift + more, worst_part=scope.worst_part + more)
        elif port:
            found.replayed = self._replay_alone(port)
        made = self._outputs(call, other, scope, found)
        found.when = found.when if found.causes else self._blamed + 0.5
        self.observed[call] = found
        self._done()
        if made is None:
            made = scope._replace(unseen=scope.unseen + 1)
        merged = around | given | made
        return merged if found.drift is None else merged._replace(unseen=0)

    def _replay_alone(self, port: LayerCall) -> Replayed | None:
        """A replay takes the output's precision as it finds it, so that is judged here."""
        replayed = self._replay(port, port)
        if replayed is None or replayed.causes:
            return replayed
        y, x = (each[first_name(each)].open() for each in (port.outputs, port.inputs))
        narrow = self._precision.narrowing(y, x, None)
        return replayed._replace(causes=_rounding("its output", narrow))

    def _outputs(
        self, call: LayerCall, other: LayerCall | None, scope: Known, found: Observed
    ) -> Known | None:
        port, reference = self._pairs.sides(call, other)
        named = found.replayed.causes if found.replayed else ()
        # An op made of several calls rounds after each, which a kernel's bound does not allow for.
        needs_drift = bool(named and port and reference and port.children)
        if named and not needs_drift:
            self._blame(found, named)
        made, scope = None, scope._replace(is_wrong=scope.is_wrong or bool(found.causes))
        for name, own, partner, drift in self._pairs.of(call, other, "outputs"):
            is_main = name == first_name(call.outputs)
            is_replayed = is_main and bool(found.replayed and reference and reference.computes)
            is_replayed &= not needs_drift
            what = rounded = "its output" if is_main else f"its output {name}"
            narrow = self._narrowing(own, partner, drift, scope)
            if narrow and port and self._precision.is_lookup(port):
                narrow = None
            elif not narrow and port and reference and drift and self._limits.is_far(drift, scope):
                narrow, rounded = self._precision.of_weights(port, reference), "a weight of it"
            is_far = drift and is_main and self._limits.is_far(drift, scope)
            is_exempt = is_replayed or bool(is_far and _are_relus(port, reference))
            known, allowed = self._judge(own, partner, drift, scope, False, is_exempt, narrow)
            made = known if made is None else made | known
            if drift and found.drift is None:
                found.drift, found.is_wrong = drift.plain, known.is_wrong or known.is_rounded
                found.allowed = None if is_replayed else self._limits.allowed(drift, scope)
            if port and reference and drift and (narrow or allowed is not None):
                differences = weight_differences(port.corners, reference.corners)
                causes = named or [*differences, *drift_causes(what, drift, scope, allowed)]
                causes = causes if allowed is not None else []
                self._blame(found, [*causes, *_rounding(rounded, narrow)])
            if port and partner and is_main and not drift:
                shapes = shapes_of(*self._pairs.sides(own, partner))
                self.unfit.append(f"{layer_title(port.layer)} gives {shapes}")
        return made

    def _judge(
        self,
        own: Recorded,
        partner: Recorded | None,
        drift: Drift | None,
        scope: Known,
        is_start: bool = False,
        is_exempt: bool = False,
        narrow: DType | None = None,
    ) -> tuple[Known, float | None]:
        """What is known of a tensor, and the allowance, if it is new and exceeds that."""
        if drift is None or partner is None:
            unseen = None, scope._replace(unseen=scope.unseen + 1)
            return self._latest.setdefault(own.identity, unseen)[1], None
        key, exceeded = (own.identity, partner.identity), None
        if key not in self._judged:
            if narrow:
                scope = scope._replace(rounding=max(scope.rounding, narrow.bits.roundoff))
            if is_start and not self._pairing.guide.is_dump:
                allowed = drift.rounding and max(drift.rounding, self._limits.least_rounding)
            else:
                allowed = self._limits.allowed(drift, scope)
            is_far = drift.balanced > allowed if is_start else self._limits.is_far(drift, scope)
            exceeded = allowed if is_far and not is_exempt else None
            self._judged[key] = scope.after(drift, exceeded is not None, bool(narrow))
        self._latest[own.identity] = partner, self._judged[key]
        return self._judged[key], exceeded

    def _narrowing(
        self, own: Recorded, partner: Recorded | None, drift: Drift | None, scope: Known
    ) -> DType | None:
        """The dtype that a new tensor was rounded to, unless the code had one as coarse."""
        if not (partner and drift) or (own.identity, partner.identity) in self._judged:
            return None
        got, want = (each.open() for each in self._pairs.sides(own, partner))
        narrow = self._precision.narrowing(got, want, drift)
        is_new = narrow and narrow.bits.roundoff > scope.rounding
        return narrow if is_new else None

    def _blame(self, found: Observed, causes: Sequence[Cause], is_between: bool = False) -> None:
        self._blamed += 1
        if not found.causes:
            # Without an order, a wrong input may come from a layer that is yet to be met.
            is_doubtful = is_between and not self._pairing.guide.is_ordered
            found.causes, found.when = list(causes), self._blamed + 1e9 * is_doubtful

    def _different_inputs(
        self, name: str, own: Recorded, partner: Recorded, drift: Drift | None
    ) -> InputError:
        how = distance(drift) if drift else f"is {shapes_of(*self._pairs.sides(own, partner))}"
        return InputError(
            f"{self._pairing.port.name} and {self._pairing.reference.name} had different inputs: "
            f"{name} {how}",
            "Run both on the same input.",
        )


def _rounding(what: str, narrow: DType | None) -> list[Cause]:
    return [rounded_early(what, narrow)] if narrow else []


def _are_relus(*calls: LayerCall | None) -> bool:
    """A ReLU may keep a row's errors and drop nearly all its values, so its drift has no limit."""
    return all(
        call
        and call.inputs
        and call.outputs
        and is_rectified(*(each[first_name(each)].open() for each in (call.inputs, call.outputs)))
        for call in calls
    )
