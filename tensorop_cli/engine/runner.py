"""From a job to its record."""

from collections.abc import Callable
from time import perf_counter

from tensorop_cli.engine.job import Job, infer_job
from tensorop_cli.engine.record import Record, job_record
from tensorop_cli.store.reader import Reader


def run_job(job: Job, progress: Callable[[int, int], None] | None = None) -> Record:
    start = perf_counter()
    with Reader(job.settings.memory) as reader:
        inferred = infer_job(job, reader)
        outcome = None
        if inferred.has_data:
            # Imported late: a job on layouts alone needs no NumPy.
            from tensorop_cli.engine.execute import execute

            outcome = execute(inferred, progress)
    return job_record(inferred, outcome, perf_counter() - start)
