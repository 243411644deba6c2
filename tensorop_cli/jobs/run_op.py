"""An op or a chain, from its job to its result."""

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.formats.base.format import Target
from tensorop_cli.jobs.inference import infer_steps, open_inputs, surveyed
from tensorop_cli.jobs.job import OpJob, with_values
from tensorop_cli.jobs.op_result import Checked, OpRun, Outcome, StepSummary
from tensorop_cli.jobs.result import Described, Result, result
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.targets import resolve_targets

if TYPE_CHECKING:
    from tensorop_cli.store.transaction import PendingOutputs


def run_op(
    job: OpJob, progress: Progress | None = None, pending: "PendingOutputs | None" = None
) -> Result[OpRun]:
    """With `pending`, the outputs are left there and no target is changed.

    The late imports spare a job on layouts alone from loading NumPy.
    """
    start, outcome = perf_counter(), Outcome()
    checks: dict[str, Checked] = {}
    warnings: list[str] = []
    with Reader(job.settings.memory) as reader:
        x, sides = open_inputs(job, reader)
        steps = infer_steps(job, x, sides)
        inputs = [x, *(side for each in sides for side in each.values())]
        targets = resolve_targets(job.outputs, list(steps[-1].inference.outputs))
        has_data = _has_data(job, inputs, targets)
        if has_data and not job.dry_run:
            steps = list(map(surveyed, steps))
        # Before anything is written, since an output may replace an input.
        if job.checks:
            from tensorop_cli.jobs.checking import check_outputs

            checks, warnings = check_outputs(job, x, steps, reader, progress)
        if has_data and job.in_memory and not job.checks_only:
            from tensorop_cli.jobs.prepared import PreparedJob

            (step,), tensors = job.steps, {each.ref: with_values(each) for each in inputs}
            outcome = PreparedJob(step, tensors, job.settings).run(tensors)
        elif has_data and not job.checks_only:
            from tensorop_cli.jobs.execution import Execution

            with Execution(job, x, steps) as execution:
                execution.plan(targets, progress, pending)
                execution.run()
                execution.commit()
            outcome = execution.outcome()
    found = OpRun(
        job.settings.backend,
        job.is_chain,
        job.dry_run or not has_data,
        Described.of(x),
        list(map(StepSummary.of, steps)),
        [(target.name, target.ref) for target in targets],
        checks,
        outcome,
        perf_counter() - start,
    )
    of_inputs = [text for each in inputs for text in each.warnings]
    of_steps = [text for each in steps for text in each.inference.warnings]
    match = all(each.verdict.match for each in checks.values())
    return result(job.command, found, [*of_inputs, *of_steps, *outcome.warnings, *warnings], match)


def _has_data(job: OpJob, inputs: Sequence[Input], targets: Sequence[Target]) -> bool:
    empty = [each.ref for each in inputs if each.tensor is None]
    if empty and not job.dry_run and (targets or job.repeat):
        raise InputError(
            f"{empty[0]} is a layout with no data, so there is nothing to "
            f"{'write' if targets else 'time'}",
            f"Name a file, or leave out {'--output' if targets else '--repeat'}.",
        )
    return not empty
