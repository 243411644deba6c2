"""Trying edits of a program on a kernel's output, and choosing the one that explains it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.errors import InputError
from tensorop_cli.reference.calls import work_of
from tensorop_cli.reference.edits.constants import Knob
from tensorop_cli.reference.edits.graph import Edit, Graph, Nodes
from tensorop_cli.reference.judging import Got, Judgement, assess, judge
from tensorop_cli.reference.rounding import parts
from tensorop_cli.tensors.tensor import HostArray

_SAMPLE = 1 << 11
_MOST_JUDGED = 6
_TIE = 1.04


class Guess(NamedTuple):
    edit: Edit
    values: HostArray
    """Its output at the sampled places."""
    misfit: float
    digits: int = 0
    """Those that a fitted number needs. A round number is the likelier."""


class Search:
    """Its work is counted in elements, never in seconds, so that each run gives the same answer."""

    def __init__(self, graph: Graph, got: Got, judgement: Judgement, budget: float) -> None:
        self.graph, self.got, self.judgement, self.budget = graph, got, judgement, budget
        got_flat, want, allowance = parts(got.values), parts(judgement.want), judgement.allowance
        self.allowance = allowance
        """What an edited program's output must come within."""
        rng, bad = np.random.default_rng(0), judgement.bad
        everywhere = (
            np.arange(want.size) if want.size <= _SAMPLE else rng.integers(want.size, size=_SAMPLE)
        )
        self.at = np.union1d(everywhere, rng.choice(bad, _SAMPLE) if bad.size > _SAMPLE else bad)
        self._got, self._want = got_flat[self.at].astype(float), want[self.at].astype(float)
        self._unit = np.hypot(
            allowance.spread[self.at], allowance.floor(np.nan_to_num(self._got, posinf=0, neginf=0))
        )
        errors = self._errors(self._want)
        # Where only the errors together fail, the largest of them stand for the wrong elements.
        self._wrong = (
            np.isin(self.at, bad)
            if bad.size > 8 or not (judgement.bias or judgement.scatter)
            else errors >= np.quantile(errors, 0.9)
        )
        self._before, self.misfit = errors[self._wrong], self._misfit(self._want)

    def output(self, nodes: Nodes) -> HostArray | None:
        """Of the edited program, or None if it fails. Only the steps after an edit are run."""
        graph = self.graph
        program = graph.program.edited(nodes)
        stale = program.descendants(nodes).intersection(graph.live)
        self.budget -= work_of(graph.program, stale)
        try:
            (output,) = program.run(
                {i: graph.values[i] for i in graph.live if i not in stale}
            ).values()
        except InputError:
            return None
        is_alike = output.shape == self.judgement.want.shape
        return (
            output
            if is_alike and (output.dtype.kind == "c") == (self.judgement.want.dtype.kind == "c")
            else None
        )

    def tried(self, edits: Iterable[Edit]) -> Iterator[Guess]:
        for edit in edits if self.budget > 0 else ():
            if self.budget <= 0:
                return
            if (values := self._sampled(edit.nodes)) is not None:
                yield Guess(edit, values, self._misfit(values))

    def tried_in_turn(self, families: Sequence[Callable[[Graph], Iterable[Edit]]]) -> list[Guess]:
        """One edit of each family at a time, so that a large one cannot use up the budget."""
        waiting = {at: self.tried(family(self.graph)) for at, family in enumerate(families)}
        found: list[list[Guess]] = [[] for _ in families]
        while waiting:
            for at in list(waiting):
                if guess := next(waiting[at], None):
                    found[at].append(guess)
                else:
                    del waiting[at]
        return [guess for each in found for guess in each]

    def fitted(self, knobs: Iterable[Knob]) -> Iterator[Guess]:
        """Any number fits a value or two."""
        for knob in knobs if self.budget > 0 and np.unique(self._got[self._wrong]).size > 3 else ():
            if self.budget <= 0:
                return
            found = self._descended(knob, knob.right, self._want)
            if knob.others and not (found and self._mends(found[1])):
                starts = [(each, self._sampled(knob.set_to(each))) for each in knob.others]
                start, values = min(
                    starts, key=lambda each: np.inf if each[1] is None else self._misfit(each[1])
                )
                if values is not None and self._misfit(values) < self.misfit:
                    found = self._descended(knob, start, values)
            if found and self._mends(found[1]):
                yield self._roundest(knob, *found)

    def explaining(self, guesses: list[Guess]) -> list[Guess]:
        """The best of those that make the output pass, and any rivals that do as well.

        Of guesses that give the same values, the first is kept: the families are in that order.
        """
        mending = [each for each in guesses if self._mends(each.values)]
        judged: list[Guess] = []
        for best in sorted(mending, key=_handicapped):
            if len(judged) == _MOST_JUDGED:
                break
            if any(self._are_same(best, other) for other in judged):
                continue
            judged.append(best)
            if self._passes(best.edit):
                near = [each for each in mending if self._is_near(each, best)]
                return self._distinct(best, sorted(near, key=lambda each: each.digits))
        return []

    def imitating(self, guesses: list[Guess]) -> list[Guess]:
        """A rounding that errs as far as the kernel, and the same way at the same elements.

        No other fault goes with those errors, even where the kernel rounds in another order.
        """
        scale = self._unit + np.median(np.abs(self._got - self._want))
        own, right = (self._got - self._want) / scale, self._want / scale
        best, found = max(0.3, 6 / self.at.size**0.5), []
        for each in (each for each in guesses if each.edit.rounds):
            a, b = (
                e - right * (e @ right) / (right @ right)
                for e in (own, (each.values - self._want) / scale)
            )
            likeness = float(
                np.mean(np.sign(a) * np.sign(b) * np.minimum(np.abs(a), np.abs(b)))
                / np.mean(np.abs(a))
            )
            if likeness > best and 0.4 < np.abs(a).mean() / np.abs(b).mean() < 2.5:
                best, found = likeness * _TIE, [each]
        return found

    def _sampled(self, nodes: Nodes) -> HostArray | None:
        output = self.output(nodes)
        return None if output is None else parts(output)[self.at].astype(float)

    def _errors(self, values: HostArray) -> HostArray:
        errors = np.nan_to_num(np.abs(self._got - values) / self._unit, nan=1e9, posinf=1e9)
        return np.where((self._got == values) | (np.isnan(self._got) & np.isnan(values)), 0, errors)

    def _misfit(self, values: HostArray) -> float:
        """It grows slowly, so that a guess which mends most elements ranks well."""
        return float(np.mean(np.log1p(np.minimum(self._errors(values), 1e9) ** 2)))

    def _mends(self, values: HostArray) -> bool:
        """A few elements must each shrink far, since one guess of many would halve them by luck."""
        shares = self._errors(values)[self._wrong] / self._before
        return bool(shares.size and np.median(shares) < min(0.6, 0.03 ** (1 / shares.size)))

    def _is_near(self, guess: Guess, best: Guess) -> bool:
        return (
            self._are_same(guess, best)
            or _handicapped(guess) <= _TIE * _handicapped(best) + 2 / self.at.size
        )

    def _are_same(self, a: Guess, b: Guess) -> bool:
        """A fitted number is only as exact as the noise lets it be."""
        return bool(
            np.allclose(
                a.values / self._unit,
                b.values / self._unit,
                0,
                1.0 if a.digits or b.digits else 0.05,
                equal_nan=True,
            )
        )

    def _passes(self, edit: Edit) -> bool:
        """Within the reference's noise, or else within that of the edited program."""
        allowance, output = self.allowance, self.output(edit.nodes)
        assert output is not None
        if allowance.dtype is not None and assess(self.got.values, output, allowance).match:
            return True
        program = self.graph.program.edited(edit.nodes)
        try:
            (own,) = judge(
                program, dict.fromkeys(program.outputs, self.got), allowance.precision
            ).values()
        except ValueError:  # An edit may leave shapes that no rule for noise fits.
            return False
        if own.match or allowance.dtype is None:
            return own.match
        wider = own.allowance._replace(spread=np.maximum(own.allowance.spread, allowance.spread))
        return assess(self.got.values, output, wider).match

    def _distinct(self, best: Guess, near: list[Guess]) -> list[Guess]:
        same = next(
            each for each in near if self._are_same(each, best) or (each.digits and best.digits)
        )
        found = {same.edit.id: same}
        for each in near if not best.digits else ():
            is_new = not any(self._are_same(each, other) for other in found.values())
            if is_new and not each.digits and each.edit.id not in found and self._passes(each.edit):
                found[each.edit.id] = each
        return list(found.values())

    def _descended(
        self, knob: Knob, number: float, values: HostArray
    ) -> tuple[float, HostArray, float] | None:
        """Newton's method on the misfit: the number, its output, and its relative uncertainty."""
        doubt = np.inf
        for _ in range(8):
            nudged = self._sampled(knob.set_to(number * (1 + self._nudge)))
            if nudged is None:
                return None
            slopes = (nudged - values) / self._nudge
            step, doubt = self._step(values, slopes)
            if abs(step) < doubt / 3:
                break
            tries = [
                number * each
                for each in (1 + step, np.exp(np.clip(step, -5, 5)))[: 1 + (abs(step) > 0.05)]
                if each
            ]
            if knob.others and (sizes := np.abs(slopes[np.abs(slopes) > 10 * self._unit])).size:
                # An angle that has turned too far says nothing, so the gentlest slopes get a say.
                gentle = np.where(np.abs(slopes) <= np.quantile(sizes, 0.25), slopes, 0)
                tries.append(number * np.exp(np.clip(self._step(values, gentle)[0], -5, 5)))
            outputs = [(each, self._sampled(knob.set_to(each))) for each in tries]
            other, found = min(
                outputs, key=lambda each: np.inf if each[1] is None else self._misfit(each[1])
            )
            if found is None or self._misfit(found) > 0.995 * self._misfit(values):
                break
            number, values = other, found
        return float(number), values, doubt

    @property
    def _nudge(self) -> float:
        """Codes move only in whole steps."""
        return 1e-6 if self.judgement.allowance.dtype else 0.02

    def _step(self, values: HostArray, slopes: HostArray) -> tuple[float, float]:
        """A robust regression, from the median of what each element asks for."""
        errors, slopes = (self._got - values) / self._unit, slopes / self._unit
        usable = np.isfinite(errors + slopes) & (np.abs(slopes) > 1e-3)
        if not usable.any():
            return 0.0, np.inf
        errors, slopes = errors[usable], slopes[usable]
        order = np.argsort(errors / slopes)
        weights = np.cumsum(np.minimum(np.abs(slopes), np.quantile(np.abs(slopes), 0.9))[order])
        step = (errors / slopes)[order[np.searchsorted(weights, weights[-1] / 2)]]
        for _ in range(4):
            left = errors - step * slopes
            weighed = slopes / (4 + np.median(left**2) + left**2)
            step += weighed @ left / (weighed @ slopes)
        return float(step), float(3 / np.sqrt(weighed @ slopes))

    def _roundest(self, knob: Knob, number: float, values: HostArray, doubt: float) -> Guess:
        digits = next(
            (n for n in range(1, 7) if abs(float(f"{number:.{n}g}") / number - 1) <= doubt), 7
        )
        estimate = float(f"{number:.{max(digits, min(3, 1 - int(np.log10(min(doubt, 1)))))}g}")
        estimate = float(f"{number:.{digits}g}") if doubt < 0.01 else estimate
        evidence = knob.evidence.replace("{}", f"{estimate:.7g}")
        figures = {"estimate": estimate, "uncertainty": abs(number) * doubt}
        if knob.right != 1:
            evidence += f" ({number / knob.right:.4g} times as much)"
        if knob.id == "wrong-count":
            figures["count"] = estimate
            digits += 10 * (estimate % 1 != 0 or not doubt * number < 0.1)
        digits += 8 * (knob.right == 1 and not knob.evidence.startswith("it used"))
        return Guess(
            Edit(knob.id, evidence, knob.at, knob.set_to(number), figures),
            values,
            self._misfit(values),
            digits,
        )


def _handicapped(guess: Guess) -> float:
    """A fitted number takes up some of the noise too."""
    return guess.misfit * (1.05 if guess.digits else 1) + 0.002 * bool(guess.digits)
