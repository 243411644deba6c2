"""Trying edits of a program on a kernel's output, and choosing the one that explains it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.reference.calls import work_of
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
        if allowance.dtype is None and _are_floats(graph.nodes[graph.output].dtype, got.dtype):
            # Floats that only move must be exact, but those that an edit computes are rounded.
            allowance = allowance._replace(dtype=got.dtype, errors=np.zeros((0, 0)))
        self.allowance = allowance
        """What an edited program's output must come within."""
        rng, bad = np.random.default_rng(0), judgement.bad
        spread_out = (
            rng.integers(want.size, size=_SAMPLE) if want.size > _SAMPLE else range(want.size)
        )
        self.at = np.union1d(
            spread_out, rng.choice(bad, _SAMPLE) if bad.size > _SAMPLE else bad
        ).astype(int)
        """The sampled places, at which the next four are given."""
        self.own, self.right = got_flat[self.at].astype(float), want[self.at].astype(float)
        floor = allowance.floor(np.nan_to_num(self.own, posinf=0, neginf=0))
        self.unit = np.hypot(allowance.spread[self.at], floor)
        self.wrong, errors = np.isin(self.at, bad), self._errors(self.right)
        if bad.size <= 8 and (judgement.bias or judgement.scatter):
            self.wrong = errors >= np.quantile(errors, 0.9)  # Only the errors together fail.
        self._before, self.misfit = errors[self.wrong], self.misfit_of(self.right)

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
        want = self.judgement.want
        is_alike = output.shape == want.shape and np.iscomplexobj(output) == np.iscomplexobj(want)
        return output if is_alike else None

    def tried(self, edits: Iterable[Edit]) -> Iterator[Guess]:
        for edit in self.affordable(edits):
            if (values := self.sampled(edit.nodes)) is not None:
                yield Guess(edit, values, self.misfit_of(values))

    def affordable(self, edits: Iterable[Edit]) -> Iterator[Edit]:
        """Until the budget is spent, or their family meets shapes that it does not suit."""
        waiting = iter(edits)
        with suppress(ValueError, IndexError):
            while self.budget > 0 and (edit := next(waiting, None)):
                yield edit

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

    def explaining(self, guesses: list[Guess]) -> list[Guess]:
        """The best of those that make the output pass, and any rivals that do as well.

        Of guesses that give the same values, the first is kept: the families are in that order.
        """
        mending = [each for each in guesses if self.mends(each.values)]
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
        scale = self.unit + np.median(np.abs(self.own - self.right))
        own, right = (self.own - self.right) / scale, self.right / scale
        best, found = max(0.3, 6 / self.at.size**0.5), []
        for each in (each for each in guesses if each.edit.rounds):
            imitated = (each.values - self.right) / scale
            # Any wrong factor would go with a sum that stalls.
            a, b = (e - right * (e @ right) / (right @ right) for e in (own, imitated))
            shared = np.sign(a * b) * np.minimum(np.abs(a), np.abs(b))
            likeness = min(shared[at].mean() / np.abs(a[at]).mean() for at in (..., self.wrong))
            if likeness > best and 0.4 < np.abs(a).mean() / np.abs(b).mean() < 2.5:
                best, found = likeness * _TIE, [each]
        return found

    def sampled(self, nodes: Nodes) -> HostArray | None:
        output = self.output(nodes)
        return None if output is None else parts(output)[self.at].astype(float)

    def _errors(self, values: HostArray) -> HostArray:
        errors = np.nan_to_num(np.abs(self.own - values) / self.unit, nan=1e9, posinf=1e9)
        return np.where((self.own == values) | (np.isnan(self.own) & np.isnan(values)), 0, errors)

    def misfit_of(self, values: HostArray) -> float:
        """It grows slowly, so that a guess which mends most elements ranks well."""
        return float(np.mean(np.log1p(np.minimum(self._errors(values), 1e9) ** 2)))

    def mends(self, values: HostArray) -> bool:
        """A few errors must shrink far, since one guess of hundreds would halve them by luck."""
        shares = self._errors(values)[self.wrong] / self._before
        return bool(shares.size and np.median(shares) < min(0.6, 0.002 ** (1 / shares.size)))

    def _is_near(self, guess: Guess, best: Guess) -> bool:
        return (
            self._are_same(guess, best)
            or _handicapped(guess) <= _TIE * _handicapped(best) + 2 / self.at.size
        )

    def _are_same(self, a: Guess, b: Guess) -> bool:
        """A fitted number is only as exact as the noise lets it be."""
        most = 1.0 if a.digits or b.digits else 0.05
        return np.allclose(a.values / self.unit, b.values / self.unit, 0, most, equal_nan=True)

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
        except (ValueError, IndexError):  # An edit may leave shapes that no rule for noise fits.
            return False
        if own.match or allowance.dtype is None or own.allowance.dtype is None:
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


def _are_floats(*dtypes: DType) -> bool:
    """Those of 8 bits are codes."""
    return all(each.is_float and each.itemsize > 1 for each in dtypes)


def _handicapped(guess: Guess) -> float:
    """A fitted number takes up some of the noise too."""
    return guess.misfit * (1.05 if guess.digits else 1) + 0.002 * bool(guess.digits)
