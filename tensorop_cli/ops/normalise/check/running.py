"""Causes that only batchnorm's running statistics have."""

from collections.abc import Iterator
from dataclasses import replace

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import Alternative
from tensorop_cli.check.diagnosis.faults import Fault, Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import UNKNOWN, Cause
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.normalise.check.model import NormaliseModel
from tensorop_cli.ops.normalise.recipe import Update


def other_mode(case: Case) -> Iterator[Alternative]:
    model = case.subject.model
    assert isinstance(model, NormaliseModel)
    if model.frozen:
        evidence = "the values fit the batch's statistics, not the running ones"
        fix = "run the kernel in inference, or pass --training if that is meant"
    else:
        evidence = "the values fit the running statistics, not the batch's"
        fix = "run the kernel in training, or leave out --training if that is meant"
    running = not model.frozen and "rstd" not in case.subject.operands
    other = replace(model, frozen=not model.frozen, uses_running=running)
    yield Alternative(Cause(UNKNOWN, evidence, fix), case.subject._replace(model=other), case.got)


def _other_updates(sample: Sample) -> Guesses:
    model, n = sample.model, sample.measures.width
    assert isinstance(model, NormaliseModel) and model.update is not None
    kept, taken, unbiased = model.update

    def updated(*update: float) -> Expected:
        return sample.expect(replace(model, update=Update._make(update)))

    if model.output == "running_var" and n > 1:
        own, other = (n - 1, n) if unbiased else (n, n - 1)
        evidence = f"the values fit a variance divided by {other:,}, not {own:,}"
        fix = f"divide by {own:,}, or {'pass' if unbiased else 'leave out'} --like onnx"
        cause = Cause("unbiased-variance", evidence, fix)
        if unbiased:
            cause = cause._replace(id="wrong-count", figures={"count": other})
        yield cause, updated(kept, taken, not unbiased)
    evidence = f"the values fit {taken:g} * old + {kept:g} * new: the two shares are swapped"
    fix = "PyTorch's momentum weighs the new value, and ONNX's the old: pass 1 - momentum"
    for each in (unbiased, not unbiased)[: 1 + (n > 1)]:
        yield Cause(UNKNOWN, evidence, fix), updated(taken, kept, each)
    stale = Cause(UNKNOWN, "the values are the old ones", "update them, or dump them afterwards")
    yield stale, updated(1, 0, unbiased)


UPDATE_FAULTS = [Fault(UNKNOWN, "statistics", (_other_updates,))]
