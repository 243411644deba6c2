"""Whether a kernel's outputs lie within the noise of a program. See docs/references.md."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, HALVES, DType, coarser
from tensorop_cli.core.layout import Shape
from tensorop_cli.reference.codes import CodeRuns
from tensorop_cli.reference.narrowing import Narrowing
from tensorop_cli.reference.noise import Noise
from tensorop_cli.reference.program import Program
from tensorop_cli.reference.rounding import are_whole, in_parallel, parts
from tensorop_cli.tensors.tensor import HostArray

_ENOUGH_RUNS, _MOST_RUNS = 16, 64
_MOST_SPREADS = 9.0
_SAMPLE = 1 << 13
_LARGE = 1 << 16
# After few runs a spread is uncertain, so a pass must be clear. A failure only asks for more runs.
_EARLY_SPREADS = 5.0
_EARLY_OUTLIERS = {2: 0.045, 4: 0.009, 8: 0.0013}
"""The share of elements that lie so far out by chance: Student's t, and a fifth more."""


class Got(NamedTuple):
    """One of a kernel's outputs."""

    values: HostArray
    """As a program holds them."""
    dtype: DType


class Allowance(NamedTuple):
    """The errors that a sound kernel leaves in one output. The arrays are flat."""

    dtype: DType | None
    """What the output is rounded to. None if it holds codes or indices."""
    precision: Narrowing
    runs: int
    spread: HostArray
    """Each element's standard deviation, before that last rounding."""
    sample: HostArray
    """Some positions, whose right values all differ, since equal values round alike."""
    errors: HostArray
    """Of each run, at those positions."""
    has_jumps: bool = False

    def floor(self, want: HostArray) -> HostArray:
        """The spread that the last rounding, and the slack of the arithmetic, give at least."""
        if self.dtype is None:
            return np.full(want.shape, 0.1 if are_whole(want) else 1e-3 * np.abs(want).mean())
        bits = self.dtype.bits
        return (
            np.abs(want) * (bits.roundoff / 2 + 4 * self.precision.roundoff)
            + _least(self.dtype) / 2
        )

    def bound(
        self, want: HostArray, at: slice | HostArray, spreads: float = _MOST_SPREADS
    ) -> HostArray:
        """The largest error that passes."""
        assert self.dtype is not None
        size, bits = np.abs(want), self.dtype.bits
        slack = _MOST_SPREADS * 4 * self.precision.roundoff
        if self.dtype.itemsize == 1:  # Exactly half a step, since one step is over 6%.
            last = np.ldexp(bits.roundoff / 2, np.frexp(size)[1]) * (size > 0)
            return spreads * self.spread[at] + size * slack + np.maximum(last, bits.smallest / 2)
        size *= 2 * bits.roundoff + slack
        size += _least(self.dtype)
        return size + spreads * self.spread[at]


class Judgement(NamedTuple):
    want: HostArray
    allowance: Allowance
    bad: HostArray
    """The positions of the elements that are out of bounds."""
    bias: float | None = None
    """The relative error that the values share, if roundings cannot have left it."""
    scatter: float | None = None
    """How many times as large as a sound kernel's the errors are, if that is too much."""

    @property
    def match(self) -> bool:
        return not self.bad.size and self.bias is None and self.scatter is None


def judge(program: Program, gots: Mapping[str, Got], precision: Narrowing) -> dict[str, Judgement]:
    """It makes as few noisy runs as settle each output. `gots` have the outputs' shapes."""
    program = program._replace(outputs={name: program.outputs[name] for name in gots})
    with Noise(_unrounded(program, {n: got.dtype for n, got in gots.items()}), precision) as noise:
        return _settled(noise, program, gots, precision)


def _settled(
    noise: Noise, program: Program, gots: Mapping[str, Got], precision: Narrowing
) -> dict[str, Judgement]:
    found: dict[str, Judgement] = {}
    waiting: dict[str, _Runs | _Codes] = {
        name: _Codes(program, noise, name, got, precision)
        if _is_discrete(program, name, got, noise)
        else _Runs(noise.want[name], got, precision)
        for name, got in gots.items()
    }
    runs = 0
    while True:
        for name, each in list(waiting.items()):
            if judgement := each.settled(runs):
                allowance = judgement.allowance._replace(has_jumps=noise.has_jumps)
                found[name] = judgement._replace(allowance=allowance)
                del waiting[name]
        if not waiting:
            return {name: found[name] for name in gots}
        for _ in range(runs or 2):
            outputs = noise.run()
            for name, each in waiting.items():
                each.add(outputs.pop(name))
        runs = 2 * runs or 2


def _unrounded(program: Program, dtypes: Mapping[str, DType]) -> Program:
    """Without the rounding of each output to its dtype, which the bound allows for exactly."""
    uses = Counter(
        arg for i in program.ancestors(program.outputs.values()) for arg in program.nodes[i].args
    )
    wider = {}
    for name, index in program.outputs.items():
        last = program.origin(index)
        while dtypes[name] in HALVES and uses[index] == (index != program.outputs[name]):
            node = program.nodes[index]
            if node.args and node.dtype in (dtypes[name], FLOAT32, FLOAT64):
                wider[index] = node._replace(dtype=FLOAT32, is_last=True)
            if index == last:
                break
            index = node.args[0]
    return program.edited(wider)


def _is_discrete(program: Program, name: str, got: Got, noise: Noise) -> bool:
    """Values that only move must come out as they went in, if the kernel's dtype can hold them."""
    nodes = [program.nodes[i] for i in program.ancestors([program.outputs[name]])]
    if not nodes[-1].is_float or nodes[-1].dtype.itemsize == 1:
        return True
    is_moved = all(node.kind in ("input", "move") for node in nodes)
    return is_moved and got.dtype == nodes[-1].dtype


def simulated(program: Program, precision: Narrowing, like: Allowance) -> Allowance:
    """That of a program's one output of floats, under another precision."""
    assert like.dtype is not None
    with Noise(_unrounded(program, dict.fromkeys(program.outputs, like.dtype)), precision) as noise:
        ((name, want),) = noise.want.items()
        runs = _Runs(want, Got(want, like.dtype), precision)
        for _ in range(_ENOUGH_RUNS):
            runs.add(noise.run()[name])
    return runs.allowance(_ENOUGH_RUNS)


def assess(got: HostArray, want: HostArray, allowance: Allowance) -> Judgement:
    """Of an output of floats."""
    bad = _out_of_bounds(parts(got), parts(want), allowance, _MOST_SPREADS)
    return Judgement(want, allowance, bad, *_together(parts(got), parts(want), allowance, 7.0, 2.0))


def is_lost_in_noise(got: HostArray, judgement: Judgement) -> bool:
    """Whether values pass that are hardly nearer to the right ones than zeros are."""
    got, want, allowance = parts(got), parts(judgement.want), judgement.allowance
    at = allowance.sample
    if allowance.dtype is None or not at.size or not allowance.runs:
        return False
    ratios = np.abs(want[at]) / np.hypot(allowance.spread[at], allowance.floor(want[at]))
    # Right values far below the noise, or below the dtype's range, are zeros.
    are_zeros = ratios.max() < 1e-3 or np.abs(want[at]).max() < 20 * _least(allowance.dtype)
    if ratios.max() < _MOST_SPREADS and _rms(ratios) < 3:
        is_far = _rms(got[at] - want[at]) > _rms(want[at]) / 4
        # A few values may be small by chance.
        return bool(is_far and not are_zeros and (got.size >= 8 or not got.any()))
    # A near tie may change a whole row, and a small row may be all noise.
    usual, shape = _rms(want[at]), judgement.want.shape
    if allowance.has_jumps or prod(shape[-1:]) < 16 or allowance.spread.max() < usual / 50:
        return False
    errors, sizes = (np.sqrt(np.mean(_rows(each, shape) ** 2, 1)) for each in (got - want, want))
    return bool(((errors > 0.9 * sizes) & (sizes > usual / 4)).any())


def in_plain_half(program: Program, strict: Judgement) -> Allowance:
    """For code that rounds each step to half precision, but nowhere past `cap_of`."""
    precision = strict.allowance.precision
    assert precision.half is not None
    loose = simulated(program, precision._replace(every_step=True), strict.allowance)
    most, at = cap_of(strict, precision.half), loose.sample
    shrink = np.minimum(1, most[at] / np.maximum(loose.spread[at], 1e-300))
    spread = np.maximum(np.minimum(loose.spread, most), strict.allowance.spread)
    return strict.allowance._replace(spread=spread, runs=loose.runs, errors=loose.errors * shrink)


def cap_of(strict: Judgement, half: DType) -> HostArray:
    """The strict spread, and one rounding of the values in the element's row."""
    rows = _rows(np.abs(np.nan_to_num(parts(strict.want), posinf=0, neginf=0)), strict.want.shape)
    usual = np.sqrt(np.mean(rows**2, 1, keepdims=True))
    # Among a few values none lies far out.
    share = min(1, np.log2(rows.size + 1) / 12)
    return strict.allowance.spread + share * half.bits.roundoff * (usual + 0.3 * rows).reshape(-1)


class _Codes(CodeRuns):
    def __init__(
        self, program: Program, noise: Noise, name: str, got: Got, precision: Narrowing
    ) -> None:
        super().__init__(program, noise, name, got.values)
        self._whole, none = noise.want[name], np.zeros(0, int)
        self._allowance = Allowance(
            None, precision, 0, np.zeros(parts(self._whole).size), none, none
        )

    def settled(self, runs: int) -> Judgement | None:
        """None if it takes more runs to say. Many near ties need enough to show a bias."""
        found = Judgement(self._whole, self._allowance, self.wrong(), self.bias())
        if found.match:
            return found if runs >= 4 or self.differing.size < 8 else None
        is_near = not found.bias and found.bad.size <= 16 + self._whole.size // 1000
        return None if runs < (_MOST_RUNS if is_near else _ENOUGH_RUNS) else found


class _Runs:
    """What the noisy runs gave for one output of floats."""

    def __init__(self, want: HostArray, got: Got, precision: Narrowing) -> None:
        self._whole, self._want, self._got = want, parts(want), parts(got.values)
        self._precision, self._dtype = precision, _held_to(got.dtype, precision)
        self._squares = np.zeros(self._want.size)
        self._sample = _sample(self._want)
        self._errors: list[HostArray] = []

    def add(self, output: HostArray) -> None:
        noisy = parts(output)

        def of_part(part: slice) -> None:
            error = np.square(noisy[part] - self._want[part])
            self._squares[part] += (
                error if np.isfinite(error.sum()) else np.nan_to_num(error, posinf=0)
            )

        in_parallel(of_part, noisy.size)
        error = noisy[self._sample] - self._want[self._sample]
        self._errors.append(np.nan_to_num(error, posinf=0, neginf=0))

    def allowance(self, runs: int) -> Allowance:
        spread = np.sqrt(self._squares / runs) if runs else self._squares
        errors = np.array(self._errors).reshape(len(self._errors), self._sample.size)
        return Allowance(self._dtype, self._precision, runs, spread, self._sample, errors)

    def settled(self, runs: int) -> Judgement | None:
        """None if it takes more runs to say."""
        allowance = self.allowance(runs)
        if runs >= _ENOUGH_RUNS:
            found = assess(self._got, self._whole, allowance)
            return None if runs < _MOST_RUNS and self._is_near(found) else found
        if self._is_clear(allowance):
            return Judgement(self._whole, allowance, np.zeros(0, int))
        return self._gross(allowance) if runs >= 4 and self._want.size >= _LARGE else None

    def _gross(self, allowance: Allowance) -> Judgement | None:
        """A failure of many elements, by so much that no further run could undo it."""
        variance = _rows(allowance.spread**2, self._whole.shape)
        usual = variance.mean(1, keepdims=True) * variance.mean(0) / max(variance.mean(), 1e-300)
        wider = allowance._replace(spread=np.sqrt(np.maximum(variance, usual)).reshape(-1))
        most = self._want.size // 1000
        is_gross = _out_of_bounds(self._got, self._want, wider, 4 * _MOST_SPREADS).size > most
        return assess(self._got, self._whole, wider) if is_gross else None

    def _is_near(self, found: Judgement) -> bool:
        """Whether a better estimate of the spread, or a tie not yet seen, might make it pass."""
        if not 0 < found.bad.size <= 16 + self._got.size // 1000 or found.bias or found.scatter:
            return False
        error = np.abs(self._got[found.bad].astype(float) - self._want[found.bad])
        return bool(np.isfinite(error).all())

    def _is_clear(self, allowance: Allowance) -> bool:
        got, want, runs = self._got, self._want, allowance.runs
        if any(each is not None for each in _together(got, want, allowance, 3.0, 1.7)):
            return False
        is_large = want.size >= _LARGE
        if runs == 2 and not is_large:
            return not _out_of_bounds(got, want, allowance, _EARLY_SPREADS).size
        most = int(_EARLY_OUTLIERS[runs] * want.size) if is_large and runs else 0
        out = _out_of_bounds(got, want, allowance, _EARLY_SPREADS if is_large else _MOST_SPREADS)
        if not out.size or out.size > most:
            return not out.size
        # Those whose spread came out small by chance are held to that of their row and column.
        variance = _rows(allowance.spread**2, self._whole.shape)
        by_row, by_column = variance.mean(1), variance.mean(0)
        row, column = np.divmod(out, variance.shape[1])
        usual = np.sqrt(by_row[row] * by_column[column] / by_row.mean())
        least_likely = allowance.spread[out] * (100 * want.size) ** (1 / runs)
        limit = allowance.bound(want[out], out, 0.0) + 6 * np.minimum(usual, least_likely)
        return bool((np.abs(got[out] - want[out]) <= limit).all())


def _held_to(dtype: DType, precision: Narrowing) -> DType:
    """Integers that stand for floats must be right to the last bit of the arithmetic."""
    return coarser(dtype, precision.working) or precision.working


def _least(dtype: DType) -> float:
    """An error that any value may have. GPUs flush subnormal float32 values to zero."""
    return max(dtype.bits.smallest, 2.0**-126 if dtype.itemsize < 8 else 0)


def _rows(flat: HostArray, shape: Shape) -> HostArray:
    count = max(1, prod(shape[:-1]))
    return flat.reshape(count, flat.size // count)


def _sample(want: HostArray) -> HostArray:
    at = (
        np.arange(want.size)
        if want.size <= _SAMPLE
        else np.random.default_rng(0).integers(want.size, size=_SAMPLE)
    )
    values, first = np.unique(np.abs(want[at].astype(float)), return_index=True)
    sample: HostArray = at[first[np.isfinite(values) & (values > 0)]]
    return sample


def _both_nan(got: HostArray, want: HostArray) -> HostArray:
    return np.asarray((got != got) & (want != want))


def _out_of_bounds(
    got: HostArray, want: HostArray, allowance: Allowance, spreads: float
) -> HostArray:
    assert allowance.dtype is not None
    largest = allowance.dtype.bits.largest

    def of_part(part: slice) -> HostArray:
        bound = allowance.bound(want[part], part, spreads)
        # As a difference, so that an infinite bound passes nothing.
        at = np.flatnonzero(~(np.abs(got[part] - want[part]) - bound <= 0))
        if not at.size:
            return at
        own, right = got[part][at], want[part][at]
        overflowed = np.isinf(own) & (right * np.sign(own) + bound[at] > largest)
        return at[~((own == right) | _both_nan(own, right) | overflowed)] + part.start

    return np.concatenate([np.zeros(0, int), *in_parallel(of_part, want.size)])


def _together(
    got: HostArray, want: HostArray, allowance: Allowance, most_shared: float, most_scatter: float
) -> tuple[float | None, float | None]:
    """The bias and the scatter of the sampled errors, each if it is past what the runs show."""
    assert allowance.dtype is not None
    at = allowance.sample
    unit = np.hypot(allowance.spread[at], allowance.floor(want[at]))
    error, value = (got[at] - want[at]) / unit, want[at] / unit
    # Gross errors are the bound's business.
    usable = np.abs(error) < 2 * _MOST_SPREADS
    error, value, runs = error[usable], value[usable], (allowance.errors / unit)[:, usable]
    if not (weight := float(value @ value)):
        return None, None
    bias, bits = float(error @ value) / weight, allowance.dtype.bits
    doubt = max(weight**-0.5, _rms(runs @ value / weight))
    is_biased = (
        abs(bias) > most_shared * doubt + bits.roundoff / 2 + 16 * allowance.precision.roundoff
    )
    scatter = _rms(np.minimum(np.abs(error), 4))
    # Errors that many elements share do not average out, and then the runs differ in this too.
    between = 0.0
    if allowance.runs >= _ENOUGH_RUNS:
        between = float(np.sqrt(np.mean(runs**2, axis=1)).std())
    is_scattered = scatter > most_scatter + 5 * between + 3 / error.size**0.5
    return bias if is_biased else None, _rms(error) if is_scattered else None


def _rms(values: HostArray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0
