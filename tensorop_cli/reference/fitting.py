"""Recovering a number that a kernel has wrong, by regression on its output."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.reference.edits.constants import Knob
from tensorop_cli.reference.edits.graph import Edit
from tensorop_cli.reference.search import Guess, Search
from tensorop_cli.tensors.tensor import HostArray

_MOST_STEPS = 8
_MOST_DIGITS = 7


class _Trial(NamedTuple):
    number: float
    values: HostArray
    misfit: float
    doubt: float = np.inf
    """Three standard errors of the number, as a share of it."""


def fitted(search: Search, knobs: Iterable[Knob]) -> Iterator[Guess]:
    """Nothing is fitted to a few values, since some number would fit them anyway."""
    if search.budget <= 0 or np.unique(search.own[search.wrong]).size <= 3:
        return
    for knob in knobs:
        if search.budget <= 0:
            return
        found = _descended(search, knob, _Trial(knob.right, search.right, search.misfit))
        if not search.mends(found.values) and (
            start := _best(search, knob, knob.others, search.misfit)
        ):
            found = _descended(search, knob, start)
        if search.mends(found.values):
            yield _guess(knob, found)


def _best(search: Search, knob: Knob, numbers: Iterable[float], to_beat: float) -> _Trial | None:
    outputs = ((each, search.sampled(knob.set_to(each))) for each in numbers if each)
    trials = (_Trial(float(n), v, search.misfit_of(v)) for n, v in outputs if v is not None)
    best = min(trials, key=lambda each: each.misfit, default=None)
    return best if best and best.misfit < 0.995 * to_beat else None


def _descended(search: Search, knob: Knob, trial: _Trial) -> _Trial:
    """By Newton's method, in the number and in its logarithm."""
    nudge = 1e-6 if search.allowance.dtype else 0.02  # Codes move only in whole steps.
    for _ in range(_MOST_STEPS):
        if (nudged := search.sampled(knob.set_to(trial.number * (1 + nudge)))) is None:
            break
        errors, slopes = ((each - trial.values) / search.unit for each in (search.own, nudged))
        step, doubt = _regression(errors, slopes := slopes / nudge)
        trial = trial._replace(doubt=doubt)
        if abs(step) < doubt / 3:
            break
        logarithms = [step] * (abs(step) > 0.05)
        sizes = np.abs(slopes * search.unit)
        if knob.others and (clear := np.abs(slopes) > 10).any():
            # An angle that has turned too far says nothing, so the gentlest slopes are tried alone.
            gentle = sizes <= np.quantile(sizes[clear], 0.25)
            logarithms.append(_regression(errors[gentle], slopes[gentle])[0])
        factors = (1 + step, *np.exp(np.clip(logarithms, -5, 5)))
        if not (better := _best(search, knob, np.multiply(trial.number, factors), trial.misfit)):
            break
        trial = better._replace(doubt=doubt)
    return trial


def _regression(errors: HostArray, slopes: HostArray) -> tuple[float, float]:
    """The multiple of the slopes that gives most of the errors, and three standard errors of it."""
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


def _guess(knob: Knob, trial: _Trial) -> Guess:
    """With the roundest number that the regression allows."""
    number, values, misfit, doubt = trial
    roundings = {n: float(f"{number:.{n}g}") for n in range(1, _MOST_DIGITS + 1)}
    digits = next((n for n in roundings if abs(roundings[n] / number - 1) <= doubt), _MOST_DIGITS)
    estimate = roundings[digits if doubt < 0.01 else max(digits, 2)]
    evidence = knob.evidence.replace("{}", f"{estimate:.7g}")
    figures = {"estimate": estimate, "uncertainty": abs(number) * doubt}
    if knob.right != 1:
        evidence += f" ({estimate / knob.right:.4g} times as much)"
    # A count must be whole, and a number that the reference has is likelier than a new one.
    if knob.id == "wrong-count":
        figures["count"] = estimate
        digits += 2 * _MOST_DIGITS * (estimate % 1 != 0 or not doubt * abs(number) < 0.1)
    digits += _MOST_DIGITS * knob.is_new
    return Guess(
        Edit(knob.id, evidence, knob.at, knob.set_to(number), figures), values, misfit, digits
    )
