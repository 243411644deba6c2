"""Trying each edit of an op's formula on a few wrong rows, and the best of them on the sample."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain

import numpy as np

from tensorop_cli.check.diagnosis.faults import TIE, Fit
from tensorop_cli.check.diagnosis.half_sums import HALF_ACCUMULATION, halves_of
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import Cause, Freedom
from tensorop_cli.check.sample import FIT, Sample, misfit_of
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.ops.diagnosis import edits
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.ops.diagnosis.graph import NamedGraph
from tensorop_cli.reference.causes import named_cause
from tensorop_cli.reference.edits import arithmetic, online, precision, sums, wiring
from tensorop_cli.reference.edits.graph import Edit
from tensorop_cli.tensors.tensor import HostArray

_Family = Callable[[NamedGraph], Iterator[Edit]]
_OF_ARITHMETIC: tuple[_Family, ...] = (
    edits.mistaken_factors,
    arithmetic.skipped_steps,
    arithmetic.other_functions,
    edits.moved_steps,
    wiring.swapped_operands,
    wiring.reordered_steps,
    wiring.other_operands,
    sums.wrong_counts,
    sums.counted_padding,
    edits.other_reductions,
    edits.other_guards,
    edits.left_out_of_sums,
    edits.half_sums_in_lanes,
)
"""Where two give the same values, the earlier one names the cause."""
_OF_RANGE: tuple[_Family, ...] = (precision.early_roundings, edits.overflows)
_ON_ONE_STEP = ("step-skipped", "wrong-function", "operands-swapped", "steps-reordered")
_SUMS = ("centre", "variance", "divisor", "powers")
_FIXES = dict.fromkeys((*_ON_ONE_STEP[1:], "gradient-term"), "compute it as that line does")
_FIXES["rounded-early"] = "keep that value in float32"
"""Any other cause has the fix that a check against a reference gives it."""
_MAY_BE_SMALL = ("gradient-term", "stale-maximum", HALF_ACCUMULATION)
_MOST_CONFIRMED = 6
# If the wrong values hold fewer bits than this, one of hundreds of edits may fit by chance.
_LEAST_BITS = 22


def within_rows(
    sample: Sample, formulas: Iterable[NamedFormula], other_blocks: Callable[[], Iterable[int]]
) -> Iterator[Fit]:
    def stale_maxima(graph: NamedGraph) -> Iterator[Edit]:
        yield from online.stale_maxima(graph, _usual_blocks(sample.x.shape[1]))

    def in_other_blocks(graph: NamedGraph) -> Iterator[Edit]:
        yield from online.stale_maxima(graph, blocks())

    blocks = cache(lambda: list(other_blocks()))
    families = [*_OF_ARITHMETIC, stale_maxima, in_other_blocks] * _tells_edits_apart(sample)
    for formula in formulas:
        if sample.model.reach == "channel":
            formula = formula.with_arrays(sample.by_channel)
        if not formula.is_other_form and (
            fit := _first_fit(sample, formula, [*families, *_OF_RANGE], _few_rows(sample))
        ):
            yield fit
            return


def across_rows(window: Sample, formulas: Iterable[NamedFormula]) -> Iterator[Fit]:
    (count, width), rows = window.got.shape, window.subject.rows
    if window.model.reach != "element" or not window.has_whole_rows:
        return
    spreads = 1 < width <= count and not window.row_numbers[0] % width
    is_matrix = (rows.domain, rows.reduced) == ((count, width), (1,))
    families: list[_Family] = [edits.spread_along_columns] * spreads
    families += [sums.wrong_axes] * (is_matrix and count > 1)
    for formula in formulas if families and _tells_edits_apart(window) else ():
        if fit := _first_fit(window, formula, families):
            yield fit
            return


def _first_fit(
    sample: Sample,
    formula: NamedFormula,
    families: Iterable[_Family],
    rows: HostArray | None = None,
) -> Fit | None:
    """The best edit of the first family that has one. `rows` are those to screen the edits on."""
    half, *others = halves_of(sample)
    recorded = partial(NamedGraph, half=None if others else half)
    whole = cache(partial(recorded, formula))
    few = None if rows is None else recorded(formula.with_arrays(partial(_of_rows, rows)))
    for family in families:
        if few and rows is not None:
            if not (likely := _screened(sample, few, family, rows)):
                continue
            chosen: Iterable[Edit] = (each for each in family(whole()) if _key(each) in likely)
        else:
            chosen = family(whole())
        best = None
        for edit in chosen:
            if (fit := _fit(sample, whole(), edit)) and (
                not best or fit.misfit * TIE < best.misfit
            ):
                best = fit
        if best:
            return best
    return None


def _screened(sample: Sample, few: NamedGraph, family: _Family, rows: HostArray) -> set[object]:
    got, right = sample.got[rows], Expected(sample.right.value[rows], sample.right.bound[rows])
    ignored = False if sample.ignored is None else _of_rows(rows, sample.ignored)
    # The last rounding of an 8-bit float is not in the bound.
    slack = (sample.subject.dtype or FLOAT64).bits.roundoff * np.abs(got)
    misfits = {}
    for edit in family(few):
        if expected := _expected(sample, few.run(edit.nodes), got, right):
            is_same = (got == expected.value) | (np.isnan(got) & np.isnan(expected.value))
            excess = np.abs(got - expected.value) / (expected.bound + slack)
            excess = np.where(is_same | ignored, 0, excess)
            if excess.max() <= (FIT if got.shape[1] > 1 else 4 * FIT):
                misfits[_key(edit)] = round(float(np.square(excess).mean()), 3)
    return set(sorted(misfits, key=misfits.__getitem__)[:_MOST_CONFIRMED])


def _fit(sample: Sample, graph: NamedGraph, edit: Edit) -> Fit | None:
    expected = _expected(sample, graph.run(edit.nodes), sample.got, sample.right)
    if not expected or not (misfit := sample.misfit(expected)):
        return None
    cause = _cause(graph, edit)
    # An edit that changes little would mend a few marginal errors by chance.
    squares = float(np.square(np.minimum(sample.excess(sample.right), 1e9)).sum())
    is_clear = misfit < 0.6 * misfit_of(squares, sample.got.size, sample.subject.dtype)
    return Fit(misfit, cause) if is_clear or cause.id in _MAY_BE_SMALL else None


def _expected(
    sample: Sample, value: HostArray | None, got: HostArray, right: Expected
) -> Expected | None:
    """The op's own bound, scaled as each row's values are, and wider where they have moved."""
    if value is None or value.shape not in (got.shape, (len(got), 1), (1, got.shape[1])):
        return None
    # An edit marks with NaN what it spoils, which a kernel may leave infinite.
    value = np.where(np.isnan(value) & np.isinf(got), got, value)
    sizes, rights = np.abs(value), np.abs(right.value)
    moved = np.minimum(np.abs(value - right.value), sizes)
    if not np.isfinite(sizes.sum() + rights.sum()):
        known = np.isfinite(sizes + rights)
        moved, sizes, rights = (np.where(known, each, 0) for each in (moved, sizes, rights))
    axis, a = 1 if got.shape[1] > 1 else None, sample.model.arithmetic
    own, usual = (each.sum(axis, keepdims=True) + a.tiny for each in (sizes, rights))
    bound = right.bound * (own / usual) + (4 * a.v + 256 * a.u) * moved
    return Expected(value, bound + a.tiny)


def _cause(graph: NamedGraph, edit: Edit) -> Cause:
    """With the id and the fields that the same fault has among the op's other causes."""
    (name, expression), stage = graph.line(edit.at), graph.stage(edit.at)
    id, figures = edit.id, dict(edit.figures)
    if id == "rounded-early" and name in _SUMS:
        id = HALF_ACCUMULATION
    elif id == "wrong-count":
        figures.setdefault("count", 1)
    elif stage == "gradient" and id in _ON_ONE_STEP:
        id, figures = "gradient-term", {"term": expression} | figures
    place = f" in `{name} = {expression}`" * (id != "stale-maximum")
    is_round = int(figures.get("block", 1)).bit_count() == 1
    freedom = Freedom.ROUND_NUMBER if is_round else Freedom.ONE_NUMBER
    freedom = Freedom.RANGE_OF_OVERFLOW if edit.rounds else freedom
    fix = _FIXES.get(id) or named_cause(id, "").fix
    return Cause(id, f"as if {edit.evidence}{place}", fix, freedom, figures, stage)


def _tells_edits_apart(sample: Sample) -> bool:
    """Many edits give a constant, such as x - x, so it takes several different values."""
    wrong = sample.got[sample.bad]
    values = np.unique(wrong[np.isfinite(wrong) & (wrong != 0)][:256])
    if values.size == 1 and wrong.size > 1:
        return False
    return values.size * max(4, (sample.subject.dtype or FLOAT64).bits.digits) >= _LEAST_BITS


def _few_rows(sample: Sample) -> HostArray:
    """The worst, and more that are wrong if rows are short."""
    wrong = np.flatnonzero(sample.bad.any(axis=1))
    count = max(256 // sample.x.shape[1], 2 if sample.got.shape[1] == 1 else 0)
    more = wrong[:: max(1, len(wrong) // max(1, count))][: min(count, 32)]
    return np.unique([sample.worst_row(), *more])


def _of_rows(rows: HostArray, array: HostArray) -> HostArray:
    return array[rows] if len(array) > 1 else array


def _key(edit: Edit) -> object:
    return edit.id, edit.evidence, edit.at


def _usual_blocks(width: int) -> list[int]:
    """Powers of two come first."""
    multiples = (odd << power for odd in (1, 3, 5, 25, 125) for power in range(width.bit_length()))
    return list(dict.fromkeys(chain(multiples, (-(-width // parts) for parts in range(2, 9)))))
