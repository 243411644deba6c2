"""Saving a failing input with the kernel's outputs, and the command that judges them again."""

import shlex

from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.params import flag_of, flag_words
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.probe import write_tensors
from tensorop_cli.store.targets import resolve_targets
from tensorop_cli.store.transaction import Transaction
from tensorop_cli.verification.attempt import Attempt
from tensorop_cli.verification.job import Saved
from tensorop_cli.verification.op_job import VerifyJob
from tensorop_cli.verification.trials import Trial


def check_output(job: VerifyJob) -> None:
    """Refuses now what would fail after the hunt."""
    if job.output is None:
        return
    names = ["x", *(side.name for side in job.op.inputs), *map(_key, job.op.outputs)]
    targets = resolve_targets([job.output], names)
    if len(targets) < len(names) or None in (each.key for each in targets):
        hint = "Name a container or a group: failure.h5, or failures.h5:first/."
        raise InputError(f"{job.output} takes one tensor, and a failure has several", hint)
    planned = [(each, Layout.dense(FLOAT32, (1,))) for each in targets]
    with Transaction(
        planned, force=job.force, in_place=False, compress=None, provenance={}
    ) as plan:
        plan.check()


def save(
    job: VerifyJob, trial: Trial, attempt: Attempt, runtime: Runtime, warnings: dict[str, None]
) -> Saved:
    assert job.output is not None
    tensors, slices = dict(attempt.question.call.tensors), {}
    if trial.view:
        name, view = trial.view
        dtype, shape, strides, _ = tensors[name].layout
        if view.slice:
            tensors[name] = tensors[name].view(Layout.dense(dtype, view.base(shape)))
            slices[name] = view.slice
        else:
            warnings[f"the saved {name} is dense: the kernel had it with strides {strides}"] = None
    outputs = {_key(name): each for name, each in attempt.outputs.items()}
    refs, more = write_tensors(
        tensors | outputs, job.output, job.force, "verify", job.op.name, runtime
    )
    warnings |= dict.fromkeys(more)
    words = ["tensorop", job.op.name]
    for name in tensors:
        words += [flag_of(name)] * (name != "x") + [refs[name] + slices.get(name, "")]
    for name, value in (*trial.params.items(), *job.tolerance._asdict().items()):
        words += flag_words(name, value.short if isinstance(value, DType) else value)
    for name in attempt.outputs:
        words += ["--check", f"{name}={refs[_key(name)]}"]
    return Saved(job.output, shlex.join(words))


def _key(output: str) -> str:
    """An output may have the name of an input."""
    return f"got_{output}"
