"""How far a tensor may drift, given those that its code had, and what to say if it goes further."""

import math
from typing import NamedTuple

from tensorop_cli.auditing.drift import Drift, allowance
from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.core.text import format_share, plural

# A near tie sends a few indices elsewhere, when the floats behind them differ at all.
_MOST_FOR_INDICES = 0.5
# How many times its allowance one row or column may drift. Honest runs of T5 come near 3.
_FOR_ONE_PART = 4


class Known(NamedTuple):
    """The worst of some tensors."""

    drift: float = 0.0
    rounding: float = 0.0
    is_wrong: bool = False
    worst_row: float = 0.0
    unseen: int = 0
    """The calls since then whose results could not be compared."""
    worst_part: float = 0.0
    """The worst row or column."""
    is_rounded: bool = False
    """Whether it comes after a layer that rounds early, whose errors are only noise."""

    def __or__(self, other: "Known") -> "Known":
        return Known(*map(max, self, other))  # type: ignore[arg-type]

    def after(self, drift: Drift, is_far: bool, is_narrowed: bool) -> "Known":
        """What is known of a tensor that was made from these."""
        return Known(
            drift.balanced,
            # The precision of a tensor that is exact says nothing of the code that follows.
            drift.rounding if drift.plain else 0.0,
            is_far or (self.is_wrong and drift.balanced > drift.rounding),
            drift.worst_row,
            # An index that differs may change the whole of a row.
            worst_part=drift.worst_part if drift.dtype else float(bool(drift.plain)),
            is_rounded=is_narrowed or (self.is_rounded and bool(drift.plain)),
        )


class DriftLimits(NamedTuple):
    least_rounding: float

    def allowed(self, drift: Drift, scope: Known) -> float:
        rounding = max(drift.rounding, scope.rounding, self.least_rounding)
        allowed = allowance(scope.drift + rounding * math.sqrt(1 + scope.unseen))
        if drift.dtype is None:
            # Near ties grow more common with the drift, and any two rows may have one.
            ties = min(math.sqrt(10 * allowed + 2 * drift.row_share), _MOST_FOR_INDICES)
            return math.inf if scope.is_wrong else ties * bool(scope.drift)
        # The errors of a fault have structure, which layers amplify more than they do noise.
        return allowed * (3 if scope.is_wrong else 1)

    def is_far(self, drift: Drift, scope: Known) -> bool:
        if drift.balanced > self.allowed(drift, scope):
            return not self._is_local(drift, scope)
        return self._has_wrong_part(drift, scope)

    def _is_local(self, drift: Drift, scope: Known) -> bool:
        """Whether only a few rows are far off, and the worst that the code had explains them.

        A token at the threshold of a large neuron drifts many times further than the rest.
        """
        if drift.dtype is None or drift.most_rows > self.allowed(drift, scope):
            return False
        return drift.worst_row <= 2 * self.allowed(drift, scope._replace(drift=scope.worst_row))

    def _has_wrong_part(self, drift: Drift, scope: Known) -> bool:
        """Whether a row or a column is far off, which adds little to a large tensor's drift."""
        if drift.dtype is None or scope.is_wrong or scope.worst_part >= 1:
            return False
        allowed = self.allowed(drift, scope._replace(drift=scope.worst_part))
        return bool(drift.blank_rows) or drift.worst_part > _FOR_ONE_PART * allowed


def drift_causes(what: str, drift: Drift, scope: Known, allowed: float | None) -> list[Cause]:
    if allowed is None:
        return []
    if drift.not_finite:
        count = plural(drift.not_finite, "NaN or inf")
        if drift.only_in_reference == drift.not_finite:
            evidence = f"{what} is finite where the reference's has {count}"
            return [Cause("not-finite", evidence, "look for a mask that the port leaves out")]
        evidence = f"{what} and the reference's disagree on {count}"
        return [Cause("not-finite", evidence, f"look for an overflow of {drift.dtype}, or 0 / 0")]
    evidence = f"{what} {distance(drift)}"
    if drift.balanced <= allowed:
        part = "row" if drift.worst_row >= drift.worst_column else "column"
        evidence += f", but its worst {part} is {format_share(drift.worst_part)} from it"
        if drift.blank_rows:
            evidence += f"; it has {plural(drift.blank_rows, 'row')} of zeros"
        return [Cause(UNKNOWN, evidence, "look at the bounds of its loops, and at its indices")]
    if drift.dtype:
        before = f"a drift of {format_share(scope.drift)}" if scope.drift else "no drift"
        evidence += f"; {before} before it and {drift.dtype} explain up to {format_share(allowed)}"
    # What is left after the best scaling.
    rest = math.sqrt(max(drift.balanced**2 - (drift.gain - 1) ** 2, 0))
    if drift.dtype and rest < min(allowed * abs(drift.gain), drift.balanced / 3):
        evidence += f"; it is {drift.gain:.4g} times the reference's"
        return [Cause("wrong-scale", evidence, "look for a constant factor")]
    return [Cause(UNKNOWN, evidence, "read this layer's own code, not that of the layers it calls")]


def distance(drift: Drift) -> str:
    if drift.dtype is None:
        return f"differs from the reference's in {format_share(drift.plain**2)} of its values"
    return f"is {format_share(drift.balanced)} from the reference's"
