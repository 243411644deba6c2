"""A number in an op's definition, such as eps, for which the kernel has another value."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.regression import Estimate, pooled
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import Sample

_STANDARD_ERRORS = 3
_USUAL_EPS = (1e-3, 1e-4, 1e-5, 1e-6, 2**-23, 1e-7, 1e-8, 1e-12, 0.0)


class Constant(NamedTuple):
    id: str
    name: str
    """Of its flag."""
    right: float
    expect: Callable[[float], Expected]
    """The sample's output if the number has another value."""
    usual: Mapping[float, str]
    """Values that kernels often have, each with what the evidence should add."""
    field: str = "estimate"
    """Of the cause's record, which holds the kernel's value."""
    least: float = -math.inf
    likely: float = math.inf
    """A larger value is believed only if nothing else fits."""
    most: float = math.inf
    fixes: Mapping[float, str] = {}

    def guesses(self, values: Iterable[float] | None = None) -> Guesses:
        """For these values, or else the usual ones."""
        for value in self.usual if values is None else values:
            if value != self.right:
                yield self.cause(value), self.expect(value)

    def fitted(self, sample: Sample, implied: Estimate | None) -> Guesses:
        """`implied` is the value that each row of the dump points to, if it points to any."""
        # A value that made a row NaN cannot be estimated from that row.
        if implied is None or not np.isfinite(sample.got[sample.bad]).all():
            yield from self.guesses()
        if implied is None or not (found := pooled(implied)):
            return
        estimate, uncertainty = max(found[0], self.least), _STANDARD_ERRORS * found[1]
        if estimate - uncertainty > self.most:
            return
        digits = min(6, math.ceil(math.log10(max(abs(estimate) / uncertainty, 2))))
        stated = f"= {estimate:.{digits}e} +/- {uncertainty:.0e}"
        near = self._round_values(sample, estimate, uncertainty)
        is_lost_in_noise = len(near) > 1 and abs(estimate) <= 1.5 * uncertainty
        if is_lost_in_noise:
            stated = f"below {estimate + uncertainty:.0e}"
            yield self.cause(estimate, stated, uncertainty), self.expect(near[0])
            return
        for value in near[:1]:
            yield self.cause(value, stated, uncertainty), self.expect(value)
        freedom = Freedom.ANY_NUMBER if estimate <= self.likely else Freedom.EVERY_ROW
        cause = self.cause(estimate, stated, uncertainty)._replace(freedom=freedom)
        yield cause, self.expect(estimate)

    def cause(self, value: float, stated: str = "", uncertainty: float | None = None) -> Cause:
        name, right = self.name, f"{self.right:g}"
        evidence = f"the values fit {name} {stated or f'= {value:.6g}'}, not {right}"
        fix = f"set the kernel's {name} to {right}, or pass --{name} {value:.4g} if that is meant"
        figures = {self.field: value} | ({"uncertainty": uncertainty} if uncertainty else {})
        evidence += self.usual.get(value, "")
        return Cause(self.id, evidence, self.fixes.get(value, fix), Freedom.ROUND_NUMBER, figures)

    def _round_values(self, sample: Sample, estimate: float, uncertainty: float) -> list[float]:
        """Those that the estimate allows, the nearest first."""
        # A number that was itself rounded to half is a little off a round one.
        reach = 1.5 * uncertainty + 2 * sample.model.arithmetic.v * abs(estimate)
        near = [each for each in self.usual if abs(each - estimate) <= reach]
        short = float(f"{estimate:.0e}")
        # With no other row to bear it out, a number must be round to more digits.
        is_sharp = reach < abs(estimate) / (50 if len(sample.got) > 1 else 1000)
        if not near and is_sharp and abs(short - estimate) <= reach and short <= self.likely:
            return [short]
        return sorted(near, key=lambda each: abs(each - estimate))


def epsilon(
    name: str, right: float, expect: Callable[[float], Expected], notes: Mapping[float, str] = {}
) -> Constant:
    """The small number that keeps a divisor from 0."""
    usual = {value: notes.get(value, "") for value in _USUAL_EPS}
    return Constant("eps-value", name, right, expect, usual, least=0.0, likely=1e-2, most=1.0)
