"""Someone else's outputs of a formula, judged and explained."""

from collections.abc import Mapping

import numpy as np

from tensorop_cli.check.results import UNKNOWN, Cause, Verdict
from tensorop_cli.check.tolerance import Allowed, Tolerance
from tensorop_cli.core.dtypes import HALVES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.ops.formulas.check.diagnosis import causes_of, not_shown
from tensorop_cli.ops.formulas.check.judging import FormulaJudge
from tensorop_cli.ops.formulas.check.recording import RecordedFormula
from tensorop_cli.ops.formulas.declaration import Placed
from tensorop_cli.tensors.tensor import Storage, Tensor


@np.errstate(all="ignore")
def judge_formula(
    recorded: RecordedFormula,
    tolerance: Tolerance,
    runtime: Runtime,
    wholes: Mapping[Storage, Layout],
    explains: bool,
    dumps: Mapping[str, Tensor],
) -> dict[str, Verdict]:
    """Without `explains`, no causes are looked for."""
    outputs = recorded.applied.outputs
    if any(0 in each.shape for each in outputs.values()):
        hint = "Give the kernel an input that is not empty."
        raise InputError("an output holds no values, so there is nothing to check", hint)
    if 0 in recorded.applied.domain:
        raise InputError("the input holds no values, so there is nothing to check")
    verdicts = {n: v for n, each in dumps.items() if (v := _unfit(each.layout, outputs[n]))}
    fit = {n: in_shape(t, outputs[n].shape, runtime) for n, t in dumps.items() if n not in verdicts}
    # A loss that comes in half precision, though the op's is wider, was also summed in it.
    recorded.summed_in = {
        name: each.layout.dtype
        for name, each in fit.items()
        if each.layout.dtype in HALVES
        and outputs[name].dtype not in HALVES
        and not outputs[name].shape
    }
    if fit:
        judge, rounded_to = _judged(recorded, fit, tolerance, runtime)
        wrong = [name for name, each in judge.found.items() if each.worst and explains]
        causes = _agreed({name: causes_of(judge, name, wholes) for name in wrong})
        hidden = not_shown(judge) if explains and not wrong else []
        for name in fit:
            verdicts[name] = _verdict(judge, name, causes.get(name, []))._replace(
                inputs_rounded_to=rounded_to, not_shown=hidden
            )
    return {name: verdicts[name] for name in dumps}


def _judged(
    recorded: RecordedFormula, dumps: Mapping[str, Tensor], tolerance: Tolerance, runtime: Runtime
) -> tuple[FormulaJudge, DType | None]:
    """A kernel whose result is narrower than the stored inputs may have been given them rounded."""

    def judged(own: RecordedFormula) -> tuple[FormulaJudge, int]:
        judge = FormulaJudge(own, dumps, tolerance, runtime.settings.memory)
        found = judge.run(runtime).values()
        return judge, sum(each.tally.mismatches + 1 for each in found if not each.match)

    judge, wrong = judged(recorded)
    half, wide = next(iter(dumps.values())).layout.dtype, recorded.applied.inputs["x"].dtype
    if wrong and half in HALVES and wide.is_float and wide.itemsize > 2 and not tolerance.given:
        other, still_wrong = judged(recorded.rounded_to(half))
        if 2 * still_wrong < wrong:
            return other, half
    return judge, None


def _unfit(got: Layout, right: Placed) -> Verdict | None:
    if got.dtype.kind == "complex":
        problem = f"is {got.dtype}"
        cause = Cause("wrong-dtype", f"the op gives {right.dtype}", "save real numbers")
    elif got.shape == right.shape or (got.shape, right.shape) == ((1,), ()):
        return None
    else:
        problem = f"has shape {format_shape(got.shape)}, not {format_shape(right.shape)}"
        axes = ", ".join(right.axes).replace("_", " ")
        cause = Cause("wrong-shape", f"the op's axes are ({axes})", "save it with those axes")
    return Verdict(problem, None, None, 0, None, "row", [], None, [cause._replace(stage="dump")])


def _agreed(causes: dict[str, list[Cause]]) -> dict[str, list[Cause]]:
    """A fault that one output shows plainly is the likeliest in another."""
    named = next((name for name, each in causes.items() if each[0].id != UNKNOWN), None)
    if named is None:
        return causes
    seen = [each._replace(evidence=f"{named} shows it: {each.evidence}") for each in causes[named]]
    return {name: seen if each[0].id == UNKNOWN else each for name, each in causes.items()}


def _verdict(judge: FormulaJudge, name: str, causes: list[Cause]) -> Verdict:
    found, tolerance, dtype = judge.found[name], judge.tolerance, judge.dtypes[name]
    allowed = tolerance.allowed(dtype) if tolerance.given else Allowed("derived", dtype)
    figures, warnings, problem, bias = found.tally.figures(allowed), [*found.warnings], None, None
    if found.worst and not figures.mismatches:
        bias = found.worst.bias
        if bias is None:
            problem = f"has errors {found.worst.scatter:.2g} times as large as rounding leaves"
    elif found.unjudged and not found.worst:
        (_, problem, cause, *_), count = found.unjudged[0], len(found.unjudged)
        assert cause is not None
        if found.match:
            problem = None
            warnings.append(f"{plural(count, 'piece')} of {name} went unjudged: {cause.evidence}")
        else:
            causes = [cause._replace(fix="give finite inputs, on which less cancels")]
    return Verdict(
        problem, figures, None, 0, bias, "row", warnings, None, causes, [], found.rounding
    )
