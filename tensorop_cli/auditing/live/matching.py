"""Pairing layers whose names differ, by their values and their order.

The reference runs on the port's tensors as far as they are paired, so a layer's output is
the same as its partner's unless one of them is at fault. A faulty layer pairs as its like does
in another block, or else with the call that lets the later layers pair again.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.auditing.live.hooks import (
    ModuleCall,
    Place,
    Tensors,
    holding,
    values_of,
    visiting,
)
from tensorop_cli.auditing.live.partners import (
    Partner,
    Partners,
    first_of,
    input_fits,
    is_same,
    nearest,
    output_fits,
)
from tensorop_cli.auditing.live.runs import Run
from tensorop_cli.auditing.live.sources import ALIKE, Fitted, fitted
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.trace import LayerCall

# How many of the port's unpaired calls are tried, before and after the last that paired.
_BEHIND, _AHEAD = 6, 24
_MOST_MISSES = 30
_MOST_GUESSES = 24

_Series = tuple[str, str]
"""What the name and the class of a layer share with those of its like in another block."""


class _Rule(NamedTuple):
    """How a series of the reference pairs."""

    series: _Series
    width: int
    """How many calls of the port stand for one."""
    takes_input: bool
    columns: HostArray | None


class _Option(NamedTuple):
    """A pairing that the values do not show."""

    place: Place
    series: _Series
    partner: Partner
    distance: float


def matched(
    model: Any, run: Run, named: Partners, strangers: Sequence[LayerCall], is_ordered: bool
) -> Partners:
    """`strangers` are the port's calls with names that the model lacks, as they ended."""

    def passed(rules: dict[_Series, _Rule]) -> _Pass:
        found = _Pass(named, strangers, rules, is_ordered)
        with visiting(model, found):
            run.start()
        return found

    best, tried = passed({}), set[tuple[_Series, _Series]]()
    if best.open_options():
        best = passed(best.rules)
    while len(tried) < _MOST_GUESSES:
        options = (each for each in best.open_options() if _key(each) not in tried)
        if (option := next(options, None)) is None:
            break
        tried.add(_key(option))
        other = passed({**best.rules, option.series: _rule(option.partner)})
        is_likely = option.distance < ALIKE or option.partner.takes_input
        is_last = option.partner.calls[-1] is strangers[-1]
        if other.confirmed > best.confirmed - (is_likely or is_last):
            best = other
    return best.partners


class _Pass:
    """One run of the reference, which pairs what it can."""

    def __init__(
        self,
        named: Partners,
        strangers: Sequence[LayerCall],
        rules: dict[_Series, _Rule],
        is_ordered: bool,
    ) -> None:
        self._is_ordered = is_ordered
        self.partners, self.rules, self.confirmed = dict(named), dict(rules), 0
        self._strangers, self._cursor, self._misses = strangers, 0, 0
        self._free: dict[LayerCall, HostArray] = {}
        """Of each call that has paired, the columns that have not."""
        self._options: list[_Option] = []
        self._inputs: dict[ModuleCall, Tensors] = {}
        self._latest: Any = None

    def open_options(self) -> list[_Option]:
        """By the port's order, and then the nearest first."""
        options = [each for each in self._options if self._is_free(each.partner)]
        at = self._strangers.index
        return sorted(options, key=lambda e: (at(e.partner.calls[0]), min(e.distance, ALIKE)))

    def enter(self, call: ModuleCall, inputs: Tensors) -> Tensors:
        if partner := self.partners.get(call.place):
            fits = input_fits(call, inputs, partner)
            return {name: holding(fit.values, inputs[name]) for name, fit in fits.items()}
        self._inputs[call] = {name: each.clone() for name, each in list(inputs.items())[:1]}
        return {}

    def leave(self, call: ModuleCall, outputs: Tensors) -> Tensors:
        inputs = self._inputs.pop(call, {})
        if outputs and call.place not in self.partners and self._misses < _MOST_MISSES:
            self._search(call, inputs, next(iter(outputs.values())))
        partner = self.partners.get(call.place)
        fits = output_fits(call, outputs, partner) if partner else {}
        new = {name: holding(fit.values, outputs[name]) for name, fit in fits.items()}
        self._latest = next(iter((outputs | new).values()), self._latest)
        return new

    def _search(self, call: ModuleCall, inputs: Tensors, output: Any) -> None:
        want, series = values_of(output), _series(call.layer, type(call.module).__name__)
        rule = self.rules.get(series)
        found = rule and self._by_rule(rule, want)
        if found and is_same(found[1]):
            self.confirmed += 1
            self._pair(call, series, *found)
            return
        fits = sorted(self._candidates(want), key=self._likelihood)
        is_passed_on = output is self._latest or (
            call.is_leaf
            and any(e.shape == output.shape and e.equal(output) for e in inputs.values())
        )
        if is_passed_on:
            fits = [each for each in fits if call.is_leaf != bool(each[0][0].children)]
        if same := [each for each in fits if is_same(each[1])]:
            calls, fit = same[0]
            self.confirmed += 1
            self._pair(call, series, self._partner(call, calls, fit, inputs), fit)
        elif found:
            self._pair(call, series, *found)
        elif not is_passed_on and not self._pair_by_input(call, series, inputs, fits):
            self._misses += 1
            self._note_options(call, series, inputs, fits, want)

    def _likelihood(self, fit: tuple[tuple[LayerCall, ...], Fitted]) -> tuple[float, float]:
        """Sorts those that are alike first, and then those next to the last that paired."""
        ahead = self._strangers.index(fit[0][0]) - self._cursor
        return min(fit[1].distance, ALIKE), ahead if ahead >= 0 else 0.5 - ahead

    def _candidates(self, want: HostArray) -> Iterator[tuple[tuple[LayerCall, ...], Fitted]]:
        for calls in self._groups():
            fit = fitted([first_of(each.outputs) for each in calls], want)
            is_whole = fit and not (calls[1:] and _width(calls) != want.shape[-1:])
            if fit and is_whole and self._is_free(Partner(calls, columns=fit.source.columns)):
                yield calls, fit

    def _groups(self) -> Iterator[tuple[LayerCall, ...]]:
        """Each call nearby, alone and with the next ones that take the same input."""
        unpaired = [
            [each for each in part if each not in self._free or self._free[each].any()]
            for part in (self._strangers[: self._cursor], self._strangers[self._cursor :])
        ]
        window = [*unpaired[0][-_BEHIND:], *unpaired[1][: _AHEAD if self._is_ordered else None]]
        for at, call in enumerate(window):
            yield (call,)
            for group in (tuple(window[at : at + n]) for n in (2, 3) if at + n <= len(window)):
                taken = {first_of(e.inputs).identity if e.inputs else None for e in group}
                if len(taken) == 1 and not any(each.children for each in group):
                    yield group

    def _partner(
        self, call: ModuleCall, calls: tuple[LayerCall, ...], fit: Fitted, inputs: Tensors
    ) -> Partner:
        """An input that is about as near as the output is the same argument."""
        given = self._input_fit(calls, inputs) if call.is_leaf and not calls[0].children else None
        takes_input = bool(
            given and (is_same(given) or given.distance < min(4 * fit.distance, ALIKE))
        )
        return Partner(calls, False, takes_input, fit.source.columns)

    def _input_fit(self, calls: tuple[LayerCall, ...], inputs: Tensors) -> Fitted | None:
        own = list(calls[0].inputs.values())
        return nearest(own, values_of(*inputs.values())) if inputs and len(own) == 1 else None

    def _by_rule(self, rule: _Rule, want: HostArray) -> tuple[Partner, Fitted] | None:
        for calls in self._groups():
            partner = Partner(calls, False, rule.takes_input, rule.columns)
            if _rule(partner)[:2] == rule[:2] and self._is_free(partner):
                parts = [first_of(each.outputs) for each in calls]
                if fit := fitted(parts, want, columns=rule.columns):
                    return partner, fit
        return None

    def _pair_by_input(
        self,
        call: ModuleCall,
        series: _Series,
        inputs: Tensors,
        fits: Sequence[tuple[tuple[LayerCall, ...], Fitted]],
    ) -> bool:
        """With a call whose output the layer gives for that call's input, which may be wrong."""
        has_matrix = any(each.ndim > 1 for each in call.module.parameters())
        for calls, _ in fits[: 4 if has_matrix else 1] if call.is_leaf else ():
            if not (given := self._input_fit(calls, inputs)) or calls[0].children:
                continue
            try:
                output = call.module.forward(holding(given.values, *inputs.values()))
                fit = fitted([first_of(each.outputs) for each in calls], values_of(output))
            except (TypeError, AttributeError, IndexError):  # It takes or gives several things.
                return False
            if fit and (is_same(fit) or (has_matrix and fit.distance < ALIKE)):
                self.confirmed += 1
                self._pair(call, series, Partner(calls, False, True, fit.source.columns), fit)
                return True
        return False

    def _note_options(
        self,
        call: ModuleCall,
        series: _Series,
        inputs: Tensors,
        fits: Sequence[tuple[tuple[LayerCall, ...], Fitted]],
        want: HostArray,
    ) -> None:
        for calls, fit in fits[:3]:
            if call.is_leaf or calls[0].children or not calls[0].inputs or fit.distance < ALIKE:
                partner = self._partner(call, calls, fit, inputs)
                self._options.append(_Option(call.place, series, partner, fit.distance))
        # A part of a fused layer that has the same input.
        for calls in self._groups() if call.is_leaf and want.ndim else ():
            width = _width(calls[:1])
            is_wider = not calls[1:] and not calls[0].children and width > want.shape[-1:]
            if is_wider and (given := self._input_fit(calls, inputs)) and is_same(given):
                free = np.flatnonzero(self._free.get(calls[0], np.ones(width, bool)))
                if free.size >= want.shape[-1]:
                    partner = Partner(calls, False, calls[0] in self._free, free[: want.shape[-1]])
                    self._options.append(_Option(call.place, series, partner, ALIKE))

    def _pair(self, call: ModuleCall, series: _Series, partner: Partner, fit: Fitted) -> None:
        self.partners[call.place], self._misses = partner, 0
        self.rules.setdefault(series, _rule(partner))
        for each in partner.calls:
            width = _width([each])
            free = self._free.setdefault(each, np.ones(width, bool))
            free[partner.columns if _is_part(partner) else ...] = False
            self._cursor = max(self._cursor, self._strangers.index(each) * self._is_ordered)

    def _is_free(self, partner: Partner) -> bool:
        frees = [self._free[each] for each in partner.calls if each in self._free]
        return all(each[partner.columns if _is_part(partner) else ...].all() for each in frees)


def _is_part(partner: Partner) -> bool:
    if partner.columns is None or partner.calls[1:]:
        return False
    return (partner.columns.size,) < _width(partner.calls)


def _width(calls: Sequence[LayerCall]) -> tuple[int, ...]:
    """Of their outputs, side by side. A scalar has none."""
    sizes = [n for each in calls for n in first_of(each.outputs).open().layout.shape[-1:]]
    return (sum(sizes),) * bool(sizes)


def _series(layer: str, kind: str) -> _Series:
    return re.sub(r"(?<![A-Za-z\d])\d+", "0", layer, count=1), kind


def _rule(partner: Partner) -> _Rule:
    first = partner.calls[0]
    series = _series(first.layer, first.kind)
    return _Rule(series, len(partner.calls), partner.takes_input, partner.columns)


def _key(option: _Option) -> tuple[_Series, _Series]:
    return option.series, _rule(option.partner).series
