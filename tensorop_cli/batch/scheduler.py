"""Starting jobs as their inputs allow, and handing them to the publisher in order.

Workers change no target, so a job need wait only for the earlier ones that write where it reads
or writes. Whatever the order of the work, the files change in the order of the lines.
"""

import heapq
import os
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from tensorop_cli.batch.journal import Journal, digest
from tensorop_cli.batch.lines import Line
from tensorop_cli.batch.places import (
    Place,
    PlaceMap,
    has_alias,
    place_of,
    places_behind,
    read_of,
    real_path,
)
from tensorop_cli.batch.pools import Pool
from tensorop_cli.batch.publisher import Publisher
from tensorop_cli.batch.tasks import Done, LineTask, ParsedLine, ScheduledLine, failed, skipped
from tensorop_cli.core.errors import TensorOpError, as_error
from tensorop_cli.jobs.job import CompareJob
from tensorop_cli.store.transaction import PendingOutputs

# How far the work may run ahead of the oldest unfinished line.
_LINES_AHEAD_PER_TASK = 4
_LEAST_LINES_AHEAD = 64
_TIMEOUT_S = 0.02


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        publisher: Publisher,
        journal: Callable[[], Journal] | None,
        *,
        resume: bool,
        fail_fast: bool,
    ) -> None:
        self._pool, self._publisher, self._journal = pool, publisher, journal
        self._resume, self._fail_fast = resume, fail_fast
        self._window: deque[ScheduledLine] = deque()
        self._writers: PlaceMap[ScheduledLine] = PlaceMap()
        self._ready: list[tuple[int, ScheduledLine]] = []
        self._running: dict[int, ScheduledLine] = {}
        self._repeats: Counter[str] = Counter()
        publisher.settle = self._settle

    @property
    def stopped(self) -> bool:
        return self._fail_fast and self._publisher.exit_code > 0

    def add(self, line: Line, call: ParsedLine) -> None:
        if self._publisher.has_many_folders:
            self.finish()
            if self.stopped:
                return
            self._publisher.leave_folders()
        job = self._job(line, call)
        # Names cannot tell which lines meet a write through a link, so it runs alone.
        # One that replaces nothing can meet a link only among the groups of its key.
        replaces = call.force or self._resume
        writes_alias = has_alias(at for at in job.writes if replaces or "/" in at.key)
        if writes_alias:
            self.finish()
        publisher = self._publisher
        # Links matter only to the journal, and where an earlier line is unfinished or has failed.
        if job.writes or self._window or publisher.is_holding or publisher.exit_code:
            job.behind = places_behind(job.reads)
        earlier = list(self._writers.meeting((*job.awaited, *job.writes)))
        if call.plot and self._window:
            earlier.append(self._window[-1])
        if earlier:
            max(earlier, key=lambda each: each.line.number).followers.append(job)
        else:
            heapq.heappush(self._ready, (line.number, job))
        for place in job.writes:
            self._writers.put(place, job)
        self._window.append(job)
        self._advance(0)
        if writes_alias:
            self.finish()
        limit = max(_LEAST_LINES_AHEAD, _LINES_AHEAD_PER_TASK * self._pool.capacity)
        while len(self._window) >= limit and not self.stopped:
            self._advance(_TIMEOUT_S)

    def keep_busy(self) -> bool:
        """Works a little while no line comes. False once there is nothing to do."""
        if self.stopped:
            raise Stopped
        if not self._window and not self._publisher.is_holding:
            return False
        self._advance(_TIMEOUT_S)
        return True

    def finish(self) -> None:
        while self._window and not self.stopped:
            self._advance(_TIMEOUT_S)
        self._publisher.flush()

    def _job(self, line: Line, call: ParsedLine) -> ScheduledLine:
        reads = tuple(filter(None, map(read_of, call.reads)))
        paths = tuple([real_path(target.path) for target in call.targets])
        writes = tuple(map(place_of, call.targets, paths))
        job = ScheduledLine(line, call, digest(*call.words), reads, paths, writes)
        # Each repeat of a line that replaces its own input is a job of its own.
        if not set(writes).isdisjoint(job.read_places):
            self._repeats[job.identity] += 1
            job.identity += f"#{self._repeats[job.identity]}"
        return job

    def _advance(self, timeout: float) -> None:
        self._start_ready()
        self._collect(0 if self._window and self._window[0].done else timeout)
        self._start_ready()
        while self._window and self._window[0].done and not self.stopped:
            self._retire(self._window.popleft())
        self._publisher.flush_if_due()

    def _start_ready(self) -> None:
        while self._ready and len(self._running) < self._pool.capacity and not self.stopped:
            number, job = heapq.heappop(self._ready)
            try:
                job.done = self._prepare(job)
            except (TensorOpError, OSError) as failure:
                job.done = failed(job.call.command, as_error(failure))
            if job.task is not None:
                self._running[number] = job
                self._pool.start(number, job.task)

    def _prepare(self, job: ScheduledLine) -> Done | None:
        """Gives the job its task, or returns why it has none."""
        call, publisher, work = job.call, self._publisher, job.call.job
        if isinstance(work, TensorOpError):
            raise work
        obstacle = publisher.publish_inputs(job)
        if job.writes and any(read.is_folder for read in job.reads):
            job.behind = places_behind(job.reads)  # Earlier lines may have added the files.
        reads = job.read_places
        if line := max(publisher.failures.meeting(job.awaited), default=None):
            return skipped(call, "input_failed", f"it reads what line {line} did not write", line)
        if obstacle is not None:
            return obstacle
        pending = PendingOutputs()
        if (job.writes or self._resume) and self._journal is not None:
            journal, coming = self._journal(), publisher.coming(job)
            job.receipt = journal.receipt(job.identity, reads, coming)
            if self._resume:
                if journal.is_done(job.receipt, reads, job.writes, coming):
                    return skipped(call, "done", "an earlier run has done it")
                pending.replaceable = frozenset(
                    (path, target.key)
                    for target, path, place in zip(call.targets, job.paths, job.writes, strict=True)
                    if journal.may_replace(place)
                )
                for path in {place.path for place in job.writes if journal.was_altered(place)}:
                    publisher.warn_once(
                        f"{path} is not as the batch left it, and its outputs there are replaced"
                    )
        if isinstance(work, CompareJob) and work.plot and self._journal is not None:
            # A comparison is always run again, and then replaces its own picture.
            picture = Place(real_path(work.plot))
            if self._resume and self._journal().may_replace(picture):
                work = work._replace(force=True)
            elif not os.path.exists(picture.path) and not call.dry_run:
                self._journal().claim(picture)
        substitutes, aliases = publisher.prepare(job, pending)
        if folder := self._pool.folder:
            aliases[folder] = ""
            for read in job.reads:
                path = _under(folder, read.path) + read.ref.removeprefix(read.path)
                substitutes.setdefault(read.ref, path)
        if aliases:
            work = work.renamed(lambda ref: substitutes.get(ref, ref), partial(_under, folder))
        job.task = LineTask(call.command or "", work, call.dry_run, pending, aliases, call.strict)
        return None

    def _collect(self, timeout: float) -> None:
        for number, done in self._pool.collect(timeout):
            self._running.pop(number).done = done

    def _settle(self, matters: Callable[[ScheduledLine], bool]) -> None:
        while any(map(matters, self._running.values())):
            self._collect(_TIMEOUT_S)

    def _retire(self, job: ScheduledLine) -> None:
        assert job.done is not None
        self._publisher.accept(job, *job.done)
        for place in job.writes:
            if self._writers.get(place) is job:
                self._writers.remove(place)
        for follower in job.followers:
            heapq.heappush(self._ready, (follower.line.number, follower))


def _under(folder: str, path: str) -> str:
    return os.path.join(folder, os.path.expanduser(path))


class Stopped(Exception):
    """`--fail-fast` has ended the batch while it was waiting for a line."""
