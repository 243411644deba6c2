"""Running a batch file."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache
from typing import NamedTuple

from tensorop_cli.batch.journal import Journal
from tensorop_cli.batch.lines import BatchFile, Line
from tensorop_cli.batch.pools import OwnProcess, Pool, Processes
from tensorop_cli.batch.publisher import Listener, Publisher
from tensorop_cli.batch.scheduler import Scheduler, Stopped
from tensorop_cli.batch.tasks import ParsedLine
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.formats.base.staging import Stagings

# One call waits at each of a cluster's threads, so that none idles while the next is sent.
_CALLS_PER_THREAD = 2
_OBJECTS_PER_COLLECTION = 2000


class Batch(NamedTuple):
    """`jobs` is None to leave it to the cluster's size."""

    parse: Callable[[Line], ParsedLine]
    journal: str
    jobs: int | None = 1
    scheduler: str | None = None
    resume: bool = False
    fail_fast: bool = False
    dry_run: bool = False
    needs_journal: bool = False


def run_batch(batch: Batch, file: BatchFile, listener: Listener) -> bool:
    """Returns whether `fail_fast` stopped it."""
    with ExitStack() as stack:
        # The command collects garbage rarely, which suits a short run and not a long one.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        # Workers must have ended before the folders in which they write are cleared.
        stagings = stack.enter_context(Stagings())
        journals = stack.enter_context(ExitStack())
        journal = cache(lambda: journals.enter_context(_open_journal(batch, listener)))
        pool = stack.enter_context(_open_pool(batch, file, stack))
        if batch.needs_journal and (batch.resume or not batch.dry_run):
            journal()
        publisher_class = Publisher
        if batch.dry_run:
            from tensorop_cli.batch.dry_run import DryRunPublisher

            publisher_class = DryRunPublisher
        scheduler = Scheduler(
            pool,
            stack.enter_context(closing(publisher_class(listener, journal, stagings))),
            journal if batch.resume or not batch.dry_run else None,
            resume=batch.resume,
            fail_fast=batch.fail_fast,
        )
        try:
            for line in file.lines(scheduler.keep_busy):
                scheduler.add(line, batch.parse(line))
                if scheduler.stopped:
                    break
        except Stopped:
            pass
        except InputError:
            # A pipe has turned out not to be text. The lines before that still count.
            scheduler.finish()
            raise
        scheduler.finish()
        return scheduler.stopped


def _open_journal(batch: Batch, listener: Listener) -> Journal:
    if batch.resume and not os.path.exists(batch.journal):
        listener.warn(f"there is no journal {batch.journal} of an earlier run, so every line runs")
        if batch.dry_run:
            return Journal("")
    try:
        return Journal(batch.journal)
    except MachineError as error:
        if batch.needs_journal:
            raise
        listener.warn(f"this run cannot be resumed: {error.message}")
        return Journal("")


def _open_pool(batch: Batch, file: BatchFile, stack: ExitStack) -> Pool:
    if batch.dry_run or (batch.jobs == 1 and batch.scheduler is None):
        return OwnProcess()
    if batch.scheduler is None:
        return Processes(batch.jobs or 1)
    from tensorop_cli.batch.cluster_pool import ClusterPool, check_paths
    from tensorop_cli.engine.executors.cluster import LOCAL, open_cluster

    file.spool()
    cluster = stack.enter_context(open_cluster(batch.scheduler, batch.jobs or 1))
    check_paths(cluster, map(batch.parse, file.lines()))
    limit = None if batch.scheduler == LOCAL else batch.jobs
    return ClusterPool(limit or _CALLS_PER_THREAD * cluster.threads, cluster)
