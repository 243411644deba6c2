"""Publishing finished jobs in the order of their lines, and reporting each once it is published.

Adding to a container safely means copying it. So such jobs are held, and many are added to one
copy. The wait grows with the file, which keeps the copying to a fixed share of the time.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import IO, Any, Protocol

from tensorop_cli.batch.journal import Journal, Written, stamp_of
from tensorop_cli.batch.places import Place, PlaceMap, Read, place_of
from tensorop_cli.batch.tasks import Done, Printing, ScheduledLine, skip_reason, unaliased
from tensorop_cli.core.errors import InputError, TensorOpError, as_error
from tensorop_cli.formats.base.output import StagedFile
from tensorop_cli.formats.base.staging import Stagings, remove
from tensorop_cli.jobs.result import Result, failure
from tensorop_cli.store.transaction import PendingOutputs, publish_staged

LEAST_WAIT_S = 1.0
_BYTES_PER_SECOND_OF_WAIT = 50e6
# Each is an open file.
_MAX_FOLDERS = 128
_RESULT_BYTES_IN_MEMORY = 256 << 10


class Listener(Protocol):
    def finished(self, line: int, result: Result[Any], printing: Printing) -> None: ...

    def warn(self, message: str) -> None: ...


Substitutes = tuple[dict[str, str], dict[str, str]]
"""What to read in place of each reference, and the user's path for each of ours."""
Settle = Callable[[Callable[[ScheduledLine], bool]], None]
"""Waits for the running jobs of which the test is true."""


@dataclass(slots=True)
class _Finished:
    """All that is kept of a job until it is reported."""

    line: int
    command: str | None
    written: Written | None
    outputs: Sequence[StagedFile]
    aliases: Mapping[str, str]
    error: TensorOpError | None = None


class Publisher:
    def __init__(self, listener: Listener, journal: Callable[[], Journal], stagings: Stagings):
        self.failures: PlaceMap[int] = PlaceMap()
        """The line that should have written each place, and did not."""
        self.exit_code = 0
        self.settle: Settle = lambda _: None
        self._listener, self._journal, self._stagings = listener, journal, stagings
        self._waiting: list[_Finished] = []
        self._held: PlaceMap[_Finished] = PlaceMap()
        self._held_reads: PlaceMap[bool] = PlaceMap()
        self._results: IO[bytes]
        """Those of the waiting jobs."""
        self._due = 0.0
        self._warned: set[str] = set()
        self._last_flush = monotonic()

    @property
    def is_holding(self) -> bool:
        return bool(self._waiting)

    @property
    def has_many_folders(self) -> bool:
        return self._stagings.folders > _MAX_FOLDERS

    def close(self) -> None:
        """What is still held is given up."""
        if self._waiting:
            self._results.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._listener.warn(message)

    def leave_folders(self) -> None:
        """Only while no job is under way."""
        self.flush()
        self._stagings.close()

    def publish_inputs(self, job: ScheduledLine) -> Done | None:
        """Publishes what the job must find in place. A result means that it cannot start."""
        # A staged file can be read in place of one tensor, but its name would show in a picture.
        unclear = [read for read in job.reads if job.call.plot or self._holder(read) is None]
        places = (
            *job.writes,
            *job.behind,
            *(at for read in unclear for at in job.reached_by(read)),
        )
        if any(self._held.meeting(places)):
            self.flush()
        return None

    def coming(self, job: ScheduledLine) -> dict[Place, str]:
        """The versions of its inputs that are not yet published."""
        held = {place: self._held.get(place) for place in job.read_places}
        return {
            at: each.written.receipt.version for at, each in held.items() if each and each.written
        }

    def prepare(self, job: ScheduledLine, pending: PendingOutputs) -> Substitutes:
        """Gives it somewhere to write, and has it read what is held from the staged files."""
        for path in job.paths:
            folder = os.path.dirname(path)
            try:
                pending.markers[folder] = self._stagings.beside(path).marker
            except OSError:
                # The job's own check words the usual causes better.
                if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK):
                    raise
        substitutes, aliases = {}, {}
        for read in job.reads:
            if holder := self._holder(read):
                staged = next(p.staged for p in holder.outputs if p.path == read.places[0].path)
                substitutes[read.ref] = staged + read.ref.removeprefix(read.path)
                aliases[staged] = read.path
        return substitutes, aliases

    def accept(
        self, job: ScheduledLine, result: Result[Any], outputs: Sequence[StagedFile]
    ) -> None:
        """Jobs come in the order of their lines."""
        aliases = job.task.aliases if job.task else {}
        finished = _Finished(job.line.number, job.call.command, None, outputs, aliases)
        self.exit_code = max(self.exit_code, result.exit_code)
        lost = result.status == "error" or skip_reason(result) == "input_failed"
        for place in job.writes:
            if lost:
                self.failures.put(place, job.line.number)
            else:
                self.failures.remove(place)
        if outputs:
            assert job.receipt is not None
            places = [place for output in outputs for place in _places(output)]
            finished.written = Written(job.receipt, places, result.status == "ok")
            self._take(job, finished)
        if self._waiting or finished.outputs:
            if not self._waiting:
                self._results = tempfile.SpooledTemporaryFile(_RESULT_BYTES_IN_MEMORY)  # noqa: SIM115
            self._waiting.append(finished)
            pickle.dump((result, job.call.printing), self._results)
        else:
            self._report(finished, result, job.call.printing)

    def flush_if_due(self) -> None:
        if self._waiting and monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        self.settle(lambda job: any(map(self._holder, job.reads)))
        waiting, self._waiting = self._waiting, []
        self._held, self._held_reads = PlaceMap(), PlaceMap()
        groups: dict[tuple[str, ...], list[_Finished]] = {}
        for finished in waiting:
            if finished.outputs:
                groups.setdefault(_merged_files(finished.outputs), []).append(finished)
        with self._results as results:
            for group in groups.values():
                self._publish(group)
            results.seek(0)
            for finished in waiting:
                self._report(finished, *pickle.load(results))
        self._last_flush = monotonic()

    def _take(self, job: ScheduledLine, finished: _Finished) -> None:
        assert finished.written is not None
        # If the batch is killed now, a held job will need its inputs again.
        if any(self._held_reads.meeting(job.writes)):
            self.flush()
        outputs = finished.outputs
        files = [path for path in _merged_files(outputs) if os.path.exists(path)]
        if files and outputs[0].options.in_place:
            self.flush()
            self.settle(lambda job: any(at.path in files for at in (*job.read_places, *job.writes)))
        elif files and all(each.format.merges_many or not each.format.keyed for each in outputs):
            wait = max(LEAST_WAIT_S, sum(map(os.path.getsize, files)) / _BYTES_PER_SECOND_OF_WAIT)
            self._due = max(self._due if self._waiting else 0, self._last_flush + wait)
            # The provenance is in the staged files already, and thousands may wait.
            options = outputs[0].options._replace(provenance={})
            finished.outputs = [output._replace(options=options) for output in outputs]
            for place in finished.written.places:
                self._held.put(place, finished)
            for place in job.read_places:
                self._held_reads.put(place, True)
            return
        self._publish([finished])

    def _publish(self, group: Sequence[_Finished]) -> None:
        outputs = [output for finished in group for output in finished.outputs]
        try:
            self._publish_files(outputs, [each.written for each in group if each.written])
        except (TensorOpError, OSError, MemoryError) as raised:
            if isinstance(raised, InputError) and len(group) > 1:
                # Another program has taken a key meanwhile: halving finds the job that wanted it.
                self._publish(group[: len(group) // 2])
                self._publish(group[len(group) // 2 :])
                return
            for finished in group:
                finished.error = as_error(raised)
                self.exit_code = max(self.exit_code, finished.error.exit_code)
                for place in finished.written.places if finished.written else ():
                    self.failures.put(place, finished.line)
        for output in outputs:
            remove(output.staged)
        for finished in group:
            finished.outputs = ()

    def _publish_files(self, outputs: Sequence[StagedFile], jobs: Sequence[Written]) -> None:
        journal = self._journal()
        places = {at: output.path for output in outputs for at in _places(output)}
        containers = {place.path for place in places if place.key}
        # A file that is changed in place has its new stamp only afterwards.
        changed_in_place = outputs[0].options.in_place and any(map(os.path.exists, containers))
        before = {path: journal.state(path) for path in containers if changed_in_place}

        def note(staged: Mapping[str, str]) -> None:
            sources = {at.path: staged[file] + at.path[len(file) :] for at, file in places.items()}
            stamps = {path: stamp_of(source) for path, source in sources.items()}
            journal.note(jobs, stamps, before or {path: journal.state(path) for path in containers})

        publish_staged(outputs, self._stagings, (lambda _: None) if changed_in_place else note)
        if changed_in_place:
            note({output.path: output.path for output in outputs})

    def _report(self, finished: _Finished, result: Result[Any], printing: Printing) -> None:
        if finished.error is not None:
            result = unaliased(failure(finished.command, finished.error), finished.aliases)
        self._listener.finished(finished.line, result, printing)

    def _holder(self, read: Read) -> _Finished | None:
        return next(filter(None, map(self._held.get, read.places)), None)


def _places(output: StagedFile) -> list[Place]:
    return [place_of(target, output.path) for target in output.layouts]


def _merged_files(outputs: Sequence[StagedFile]) -> tuple[str, ...]:
    return tuple([output.path for output in outputs if output.format.merges_many])
