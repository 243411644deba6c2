"""From a job to its record."""

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from tensorop_cli.engine.job import Inferred, Job, infer_job
from tensorop_cli.engine.record import Record, job_record
from tensorop_cli.store.reader import Reader

if TYPE_CHECKING:
    from tensorop_cli.store.parcels import Outbox

Review = Callable[[Inferred, Reader], Record]
"""Gives fields for a job's record. It runs first, since an output may replace an input."""


def run_job(
    job: Job,
    progress: Callable[[int, int], None] | None = None,
    review: Review | None = None,
    outbox: "Outbox | None" = None,
) -> Record:
    """With an `outbox`, the outputs are left there and no target is changed."""
    start = perf_counter()
    with Reader(job.settings.memory) as reader:
        inferred = infer_job(job, reader)
        findings = review(inferred, reader) if review else {}
        outcome = None
        if inferred.has_data:
            # Imported late: a job on layouts alone needs no NumPy.
            from tensorop_cli.engine.execute import execute

            outcome = execute(inferred, progress, outbox)
    record = job_record(inferred, outcome, perf_counter() - start)
    return record | findings | {"warnings": record["warnings"] + findings.get("warnings", [])}
