"""Why a formula's output is wrong, from its worst piece."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.core.layout import Box, Layout, Shape, dense_strides, whole_box
from tensorop_cli.core.text import format_shape
from tensorop_cli.engine.plan import BUDGET_SHARES, boxes
from tensorop_cli.ops.formulas.check.judging import FormulaJudge, PieceFinding
from tensorop_cli.ops.formulas.check.recording import RecordedFormula
from tensorop_cli.ops.formulas.declaration import Convention, Formula
from tensorop_cli.ops.formulas.pieces import operand_of
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.causes import general_fix, named_cause
from tensorop_cli.reference.judging import assess
from tensorop_cli.reference.verdicts import ReferenceCheck, diagnosed, rulings
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

_BYTES_SEARCHED = 8 << 20
"""Each guess runs the piece again, so a smaller one is tried first."""
_LEFT_UNEXPLAINED = 0.02
_PLAIN = Convention("", "", "")


def causes_of(judge: FormulaJudge, name: str, wholes: Mapping[Storage, Layout]) -> list[Cause]:
    """`wholes` has all that some storages hold."""
    recorded, worst = judge.recorded, judge.found[name].worst
    assert worst is not None
    others = list(_other_definitions(recorded, wholes))
    for box in (worst.box,) if worst.total else (_around(judge, name, worst), worst.box):
        check = worst.total or _check_of(judge, name, box)
        if not (ruling := rulings(check)[name]).match:
            break
    alternatives = [
        (
            _cause(each),
            _total_under(judge, name, box, own, each) if worst.total else _call(own, box, each),
        )
        for own, each in others
    ]
    assert ruling.judgement is not None
    causes = diagnosed(check._replace(alternatives=alternatives), name, ruling.judgement)
    if causes[0].id == UNKNOWN:
        causes = _nearly(check, name, ruling.judgement.want, alternatives) or causes
    if causes[0].id == UNKNOWN and check is worst.total:
        evidence = "it is a sum of several pieces, so only the usual conventions were tried"
        return [Cause(UNKNOWN, evidence, "check a smaller input, or give more --memory")]
    conventions = {_cause(each).evidence for _, each in others}
    return [
        each if each.evidence in conventions else _reworded(judge, name, box, each)
        for each in causes
    ]


def not_shown(judge: FormulaJudge) -> list[str]:
    """The conventions that would pass too. It is only known of an input that is one piece."""
    recorded, box = judge.recorded, whole_box(judge.recorded.applied.domain)
    if judge.tile != recorded.applied.domain or judge.tolerance.given:
        return []
    call = recorded.call(recorded.load(box))
    gots = {name: judge.got_in(name, box) for name in judge.dumps}
    right = rulings(ReferenceCheck(call, recorded.program(call), gots, recorded.stated))
    shown: dict[str, bool] = {}
    for each in recorded.applied.formula.conventions(recorded.applied.described()):
        values = recorded.values(box, each)
        shown[each.id] = shown.get(each.id, False) or any(
            values[name].shape != own.want.shape
            or not assess(values[name], own.want, own.allowance).match
            for name, ruling in right.items()
            if (own := ruling.judgement)
        )
    return [name for name, is_shown in shown.items() if not is_shown]


def _nearly(
    check: ReferenceCheck,
    name: str,
    want: HostArray,
    alternatives: Iterable[tuple[Cause, ReferenceCall]],
) -> list[Cause]:
    """The convention that leaves almost none of the error. It may be noisier than the formula."""
    got, found = check.gots[name].values, []
    least = _LEFT_UNEXPLAINED * np.linalg.norm(got - want)
    for cause, call in alternatives:
        values = call.record().run()[name]
        if values.shape == got.shape and (left := np.linalg.norm(got - values)) < least:
            least, found = left, [cause]
    return found


def _check_of(judge: FormulaJudge, name: str, box: Box) -> ReferenceCheck:
    recorded = judge.recorded
    call, gots = _call(recorded, box, _PLAIN), {name: judge.got_in(name, box)}
    return ReferenceCheck(call, recorded.program(call), gots, recorded.stated, judge.tolerance)


def _call(recorded: RecordedFormula, box: Box, convention: Convention) -> ReferenceCall:
    return recorded.call(recorded.load(box, convention), convention.terms)


def _around(judge: FormulaJudge, name: str, worst: PieceFinding) -> Box:
    """A small piece that holds the worst element, and all that adds to it."""
    applied, largest = judge.recorded.applied, worst.tally.largest.get("worst")
    cutter = judge.recorded.cutter(name)._replace(best_bytes=_BYTES_SEARCHED)
    tile, _ = cutter.cut(_BYTES_SEARCHED * BUDGET_SHARES)
    operand = operand_of(applied, applied.outputs[name])
    if largest is None or operand.is_shared(applied.domain, tile):
        return worst.box
    follows = zip(operand.follows or (), largest.index, strict=False)
    at = {each[0]: index * each[1] for each, index in follows if each}
    starts = [at.get(axis, 0) // extent * extent for axis, extent in enumerate(tile)]
    sizes = zip(starts, tile, applied.domain, strict=True)
    return tuple((start, min(extent, size - start)) for start, extent, size in sizes)


def _total_under(
    judge: FormulaJudge, name: str, box: Box, recorded: RecordedFormula, convention: Convention
) -> ReferenceCall:
    """The sum of all the pieces that add to the same values as this one."""
    applied = recorded.applied
    spans = operand_of(applied, applied.outputs[name]).spans(applied.domain)
    block = tuple(
        (start // span * span, max(span, size))
        for (start, size), span in zip(box, spans, strict=True)
    )
    shares = (recorded.values(each, convention)[name] for each in boxes(block, judge.tile))
    return ReferenceCall(lambda total: {name: total}, (np.asarray(sum(shares)),), {}, "numpy")


def _other_definitions(
    recorded: RecordedFormula, wholes: Mapping[Storage, Layout]
) -> Iterator[tuple[RecordedFormula, Convention]]:
    """The op's conventions, and its inputs read with other strides, which no piece would show."""
    applied, ignored = recorded.applied, dict[str, Tensor]()
    yield from ((recorded, each) for each in applied.formula.conventions(applied.described()))
    misread = partial(Convention, "wrong-stride", fix=general_fix("wrong-stride"))
    for name, tensor in recorded.tensors.items():
        layout, label = tensor.layout, applied.main if name == "x" else name
        held = wholes.get(tensor.storage, layout).bounds
        for strides in _other_strides(layout):
            other = layout._replace(strides=strides)
            is_held = held[0] <= other.bounds[0] and other.bounds[1] <= held[1]
            if is_held and tensor.storage.can_address(other):
                used, own = format_shape(strides), format_shape(layout.strides)
                figures = {"strides": list(strides), "input": label}
                convention = misread(
                    f"it read {label} with strides {used}, not {own}", figures=figures
                )
                yield recorded.reading({name: tensor.view(other)}), convention
                ignored |= {name: tensor.view(other)} if other.contiguous else {}
    if len(ignored) > 1:
        yield recorded.reading(ignored), misread("it read every input as if it were contiguous")


def _other_strides(layout: Layout) -> Iterator[Shape]:
    shape = layout.shape
    if not layout.contiguous:
        yield dense_strides(shape)
    elif len(shape) > 1 and min(shape[-2:]) > 1:
        yield (*layout.strides[:-2], 1, shape[-2])


def _cause(convention: Convention) -> Cause:
    cause = named_cause(convention.id, f"as if {convention.evidence}")
    return cause._replace(fix=convention.fix, figures=convention.figures)


def _reworded(judge: FormulaJudge, name: str, box: Box, cause: Cause) -> Cause:
    """The search speaks of a reference's lines, and of places within the piece."""
    applied, tally = judge.recorded.applied, judge.found[name].tally
    cause = cause._replace(source=None, fix=_fix_for(applied.formula, cause))
    part = judge.recorded.box_of(name, box)
    if part == whole_box(applied.outputs[name].shape):
        return cause
    where = tally.places.describe() if tally.places else "throughout"
    if cause.id == UNKNOWN:
        return cause._replace(evidence=f"no known fault gives these values; the errors lie {where}")
    if cause.id == "tail-unwritten":
        holds = "unrelated values" if tally.filler is None else f"{tally.filler:g}"
        cause = named_cause(cause.id, f"it holds {holds} {where}")
        return cause._replace(fix=_fix_for(applied.formula, cause))
    slices = ", ".join(f"{start}:{start + size}" for start, size in part)
    return cause._replace(evidence=f"in {name}[{slices}], {cause.evidence}")


def _fix_for(formula: Formula, cause: Cause) -> str:
    """The op's own words replace only a general fix. Its user has no reference."""
    is_general = cause.fix == general_fix(cause.id)
    fix = formula.fixes.get(cause.id, cause.fix) if is_general else cause.fix
    return fix.partition("; if it may be rounded")[0].replace("the reference", "the op")
