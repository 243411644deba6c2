"""A kernel's outputs against a reference: from the recording to the verdicts and their causes."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.check import judging as elements
from tensorop_cli.check.results import UNKNOWN, Cause, Verdict
from tensorop_cli.check.rows import squeezed
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import FLOAT32, HALVES, DType, coarser
from tensorop_cli.core.text import format_shape
from tensorop_cli.reference import causes
from tensorop_cli.reference.calls import Part, ReferenceCall, narrowed, work_of
from tensorop_cli.reference.edits.graph import Graph
from tensorop_cli.reference.figures import figures_of
from tensorop_cli.reference.judging import (
    Got,
    Judgement,
    assess,
    cap_of,
    in_plain_half,
    is_lost_in_noise,
    judge,
)
from tensorop_cli.reference.narrowing import Narrowing
from tensorop_cli.reference.program import Program
from tensorop_cli.reference.rounding import parts
from tensorop_cli.reference.search import Search
from tensorop_cli.tensors.tensor import HostArray, Tensor

NOISY_REFERENCE = "noisy-reference"
# Work is counted in elements. These take a few seconds, and a few milliseconds.
_BUDGET, _WORK_OF_A_PART = 1e9, 1.5e6
_MOST_ELEMENTS_KEPT = 1 << 27
_MOST_DIAGNOSED = 4


class Ruling(NamedTuple):
    """On one output. It has no judgement if its shape is wrong."""

    judgement: Judgement | None
    problem: str | None = None
    cause: Cause | None = None
    """That of the problem, where it is known at once."""
    rounding: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def match(self) -> bool:
        return self.judgement is not None and self.judgement.match and not self.problem


class ReferenceCheck(NamedTuple):
    call: ReferenceCall
    program: Program
    gots: Mapping[str, Got]
    """Some or all of the program's outputs."""
    stated: DType | None = None
    """What the kernel may round a product's operands to."""
    tolerance: Tolerance = Tolerance()
    stored: Mapping[str, Tensor] = {}
    """The arguments as the kernel had them, with the memory around them."""
    alternatives: Sequence[tuple[Cause, ReferenceCall]] = ()
    """Other calls that a kernel may be computing. One that fits names the cause."""

    @property
    def precision(self) -> Narrowing:
        return Narrowing.of(self.program, (got.dtype for got in self.gots.values()), self.stated)

    def only(self, name: str) -> Program:
        return self.program._replace(outputs={name: self.program.outputs[name]})


@np.errstate(all="ignore")
def rulings(check: ReferenceCheck) -> dict[str, Ruling]:
    """Whether each output matches, which takes far less time than saying why."""
    found = {name: ruling for name in check.gots if (ruling := _misshapen(check, name))}
    gots = {name: got for name, got in check.gots.items() if name not in found}
    for name, judgement in judge(check.program, gots, check.precision).items():
        found[name] = _ruling(check, name, judgement)
    if not any(got.values.size for got in check.gots.values()) and gots.keys() == found.keys():
        cause = Cause(UNKNOWN, "there is no value to judge", "give inputs that have elements")
        return {
            name: Ruling(each.judgement, "has no elements", cause) for name, each in found.items()
        }
    return {name: found[name] for name in check.gots}


@np.errstate(all="ignore")
def verdicts(
    check: ReferenceCheck, found: Mapping[str, Ruling]
) -> tuple[dict[str, Verdict], list[Cause]]:
    """With figures and causes; and, on a match, the faults that this input could not have shown."""
    wrong = [name for name, each in found.items() if not each.match]
    unseen = [] if wrong or check.tolerance.given else _blind_spots(check, found)
    result = {}
    for name, (judgement, problem, cause, rounding, warnings) in found.items():
        own = [cause] if cause else []
        if judgement and not own and name in wrong[:_MOST_DIAGNOSED]:
            own = diagnosed(check, name, judgement)
        elif not own and name in wrong:
            own = [Cause(UNKNOWN, f"only the first {_MOST_DIAGNOSED} wrong outputs are diagnosed")]
        if judgement and judgement.scatter and not judgement.bad.size and judgement.bias is None:
            problem = f"has errors {judgement.scatter:.2g} times as large as rounding leaves"
        figures = judgement and figures_of(
            check.gots[name], judgement, _stated(check, name, judgement)
        )
        bias = judgement.bias if judgement and not judgement.bad.size else None
        ids = list(dict.fromkeys(each.id for each in unseen))
        result[name] = Verdict(
            problem, figures, None, 0, bias, "row", list(warnings), None, own, ids, rounding
        )
    return result, unseen


def diagnosed(check: ReferenceCheck, name: str, judgement: Judgement) -> list[Cause]:
    """The path from a mismatch to its cause."""
    whole = _search(check, name, judgement)
    if check.alternatives and (found := causes.fitting(_lenient(whole), check.alternatives)):
        return found
    part = _search_in_part(check, name, judgement) or whole
    if found := causes.evident_causes(whole, part):
        return found
    if found := causes.explained_causes(_lenient(part)):
        return found
    # A fault that mixes rows or heads may not show in a few of them.
    if part is not whole and (found := causes.misread_causes(whole)):
        return found
    return [causes.unexplained_cause(whole)]


def _misshapen(check: ReferenceCheck, name: str) -> Ruling | None:
    got, right = check.gots[name], check.program.nodes[check.program.outputs[name]]
    shape, fix = got.values.shape, "return what the reference does"
    if (got.dtype.kind == "complex") != (right.dtype.kind == "complex"):
        cause = Cause("wrong-dtype", f"the reference gives {right.dtype}", fix, stage="dump")
        return Ruling(None, f"is {got.dtype}", cause)
    if shape == right.shape:
        return None
    evidence = f"the reference gives {format_shape(right.shape)}"
    if squeezed(shape) == squeezed(right.shape):
        evidence += ", which differs only in axes of size 1"
    elif sorted(shape) == sorted(right.shape):
        evidence += ", which has the same sizes in another order"
    cause = Cause("wrong-shape", evidence, fix, stage="dump")
    return Ruling(None, f"has shape {format_shape(shape)}, not {format_shape(right.shape)}", cause)


def _ruling(check: ReferenceCheck, name: str, strict: Judgement) -> Ruling:
    got, want = check.gots[name], parts(strict.want)
    if want.size and np.isnan(want[0]) and np.isnan(want).all():
        fix = "see that its inputs are finite, and that it writes all of its output"
        return _unjudged(strict, "the reference gives nothing but NaN", fix)
    if check.tolerance.given and want.size:
        dtype = coarser(got.dtype) and strict.allowance.dtype
        rule = elements.Rule(_stated(check, name, strict))
        excess = elements.judge(parts(got.values), want, np.zeros(()), dtype, rule).excess
        return Ruling(Judgement(strict.want, strict.allowance, np.flatnonzero(excess > 1)))
    ruling = Ruling(strict)
    if (undefined := _zeros_for_nan(check, got, strict)).any():
        warning = f"{name} is 0 in rows where the reference gives NaN, which passes"
        ruling = Ruling(strict._replace(bad=strict.bad[~undefined]), warnings=(warning,))
    if not ruling.match and (plain := _as_plain_half(check, name, strict)):
        rounding = f"its errors are those of code that rounds each step to {check.precision.half}"
        ruling = Ruling(plain, rounding=rounding)
    if strict.match and (closer := _fault_within_the_noise(check, name, strict)):
        return Ruling(closer)
    if (
        strict.match
        and strict.allowance.dtype is None
        and not np.array_equal(got.values, strict.want, True)
    ):
        ruling = Ruling(strict, rounding="where it differs from the reference, that has a near tie")
    if ruling.judgement and ruling.match and is_lost_in_noise(got.values, ruling.judgement):
        evidence = "the reference's own roundings are as large as its result, so zeros would pass"
        fix = "let the reference compute in float32, or give inputs on which less cancels"
        return _unjudged(ruling.judgement, evidence, fix)
    return ruling


def _unjudged(judgement: Judgement, evidence: str, fix: str) -> Ruling:
    return Ruling(judgement, "cannot be judged", Cause(NOISY_REFERENCE, evidence, fix))


def _stated(check: ReferenceCheck, name: str, judgement: Judgement) -> Tolerance:
    """The user's tolerance, whose default atol suits the size of the right values."""
    if not check.tolerance.given or judgement.allowance.dtype is None:
        return check.tolerance
    largest = np.nan_to_num(np.abs(judgement.want), posinf=0).max(initial=0)
    return check.tolerance.for_values(judgement.allowance.dtype, float(largest))


def _zeros_for_nan(check: ReferenceCheck, got: Got, judgement: Judgement) -> HostArray:
    """Which wrong elements are zeros in a row of NaN, as plain code gives one all masked."""
    want, bad = judgement.want, judgement.bad
    if not bad.size or want.dtype.kind != "f" or want.ndim < 2:
        return np.zeros(bad.size, bool)
    inputs = (node for node in check.program.nodes if node.kind == "input" and node.is_float)
    is_undefined = np.isnan(want).all(-1).reshape(-1)[bad // want.shape[-1]]
    found = is_undefined & (got.values.reshape(-1)[bad] == 0)
    return found & (found.any() and not any(np.isnan(node.run()).any() for node in inputs))


def _as_plain_half(check: ReferenceCheck, name: str, strict: Judgement) -> Judgement | None:
    """Rounding each step to half precision passes, if it costs only a few roundings of a row."""
    got, half = check.gots[name].values, check.precision.half
    if half is None or strict.allowance.dtype not in HALVES:
        return None
    if assess(got, strict.want, strict.allowance._replace(spread=cap_of(strict, half))).bad.size:
        return None
    if not (found := assess(got, strict.want, in_plain_half(check.only(name), strict))).match:
        return None
    # Small faults fit that noise too, but each has a better explanation.
    search = _search_in_part(check, name, strict) or _search(check, name, strict)
    search.budget /= 5
    return None if causes.explained_causes(search, roundings=False) else found


def _fault_within_the_noise(check: ReferenceCheck, name: str, loose: Judgement) -> Judgement | None:
    """A reference in half precision may allow errors of several percent.

    If the kernel has such errors, and a fault explains them far better, it has that fault.
    """
    got, program, at = check.gots[name], check.only(name), loose.allowance.sample
    halves = {
        i: node._replace(dtype=FLOAT32)
        for i, node in enumerate(program.nodes)
        if node.args and node.dtype in HALVES
    }
    if not halves or not at.size or not (half := check.precision.half):
        return None
    own, want = parts(got.values)[at], parts(loose.want)[at]
    if not np.linalg.norm(own - want) > 3 * half.bits.roundoff * np.linalg.norm(want):
        return None
    wide = check._replace(program=program.edited(halves))
    if (closer := judge(wide.program, {name: got}, check.precision)[name]).match:
        return None
    search = _search(wide, name, closer, _BUDGET / 5)
    return closer if causes.explained_causes(search, roundings=False) else None


def _lenient(search: Search) -> Search:
    """A faulty kernel may round each step to half precision too.

    With few values, some edit would come within so much noise by chance.
    """
    strict = search.judgement
    has_halves = strict.allowance.precision.half and strict.allowance.dtype
    if (
        has_halves
        and search.allowance is strict.allowance
        and search.budget > 0
        and strict.want.size >= 16
    ):
        search.allowance = in_plain_half(search.graph.program, strict)
    return search


def _search(
    check: ReferenceCheck, name: str, judgement: Judgement, budget: float = _BUDGET
) -> Search:
    graph = Graph(check.only(name), check.precision.half, check.stored)
    kept = sum(prod(graph.nodes[i].shape) for i in graph.live if graph.origin(i) == i)
    return Search(graph, check.gots[name], judgement, budget * (kept <= _MOST_ELEMENTS_KEPT))


def _search_in_part(check: ReferenceCheck, name: str, judgement: Judgement) -> Search | None:
    """In a smaller call that has the same fault, if the whole is dear to run and can be cut."""
    got, want = check.gots[name], judgement.want
    whole = Part(check.call, check.only(name), got.values, want)
    if work_of(whole.program) < 2 * _WORK_OF_A_PART or want.dtype.kind == "c":
        return None
    bad = judgement.bad
    errors = np.nan_to_num(
        np.abs(parts(got.values)[bad] - parts(want)[bad].astype(float)), nan=np.inf
    )
    worst = np.unravel_index(bad[errors.argmax()] if bad.size else 0, want.shape)
    part = narrowed(whole, list(map(int, worst)), _WORK_OF_A_PART)
    if part is whole:
        return None
    own = Got(part.got, got.dtype)
    found = judge(part.program, {name: own}, check.precision)[name]
    graph = Graph(part.program, check.precision.half, {})
    return None if found.match else Search(graph, own, found, _BUDGET)


def _blind_spots(check: ReferenceCheck, found: Mapping[str, Ruling]) -> list[Cause]:
    """What any one output would have shown, the check as a whole would have."""
    hidden: dict[Hashable, Cause] = {}
    shown: set[Hashable] = set()
    for name, ruling in list(found.items())[:_MOST_DIAGNOSED]:
        assert ruling.judgement is not None
        search = _search(check, name, ruling.judgement, _BUDGET / 20)
        for cause, would_pass in causes.usual_faults(search):
            key = cause.id, cause.source, cause.evidence
            if would_pass:
                hidden[key] = cause
            else:
                shown.add(key)
    return list({(c.id, c.source): c for key, c in hidden.items() if key not in shown}.values())
