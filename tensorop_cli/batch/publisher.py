"""Publishing finished jobs in the order of their lines, and reporting each once it is published.

Adding to an HDF5 file safely means copying it. So such jobs are held, and many are added to one
copy. The wait grows with the file, which keeps the copying to a fixed share of the time.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import IO, Protocol

from tensorop_cli.batch.jobs import Done, Job, Task, unaliased
from tensorop_cli.batch.journal import Journal, Written, stamp_of
from tensorop_cli.batch.places import Place, PlaceMap, Read, place_of
from tensorop_cli.core.errors import InputError, TensorOpError, as_error
from tensorop_cli.engine.record import Record, error_record, exit_code
from tensorop_cli.store.parcels import Parcel
from tensorop_cli.store.staging import Stagings, remove
from tensorop_cli.store.transaction import deliver

LEAST_WAIT_S = 1.0
_BYTES_PER_SECOND_OF_WAIT = 50e6
# Each is an open file.
_MAX_FOLDERS = 128
_RECORD_BYTES_IN_MEMORY = 256 << 10


class Listener(Protocol):
    def finished(self, record: Record, given: Mapping[str, object]) -> None: ...

    def warn(self, message: str) -> None: ...


Settle = Callable[[Callable[[Job], bool]], None]
"""Waits for the running jobs of which the test is true."""


@dataclass(slots=True)
class _Finished:
    """All that is kept of a job until it is reported."""

    line: int
    command: str | None
    written: Written | None
    parcels: Sequence[Parcel]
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
        self._records: IO[bytes]
        """Those of the waiting jobs."""
        self._due = 0.0
        self._warned: set[str] = set()
        self._last_flush = monotonic()

    @property
    def is_holding(self) -> bool:
        return bool(self._waiting)

    @property
    def is_crowded(self) -> bool:
        return self._stagings.folders > _MAX_FOLDERS

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._listener.warn(message)

    def leave_folders(self) -> None:
        """Only while no job is under way."""
        self.flush()
        self._stagings.close()

    def make_way(self, job: Job) -> Done | None:
        """Publishes what the job must find in place. A result means that it cannot start."""
        # A parcel can stand in for one tensor, but its name would show in a picture.
        unclear = [read for read in job.reads if job.call.plot or self._holder(read) is None]
        places = (*job.writes, *(place for read in unclear for place in read.places))
        if any(self._held.meeting(places)):
            self.flush()
        return None

    def coming(self, job: Job) -> dict[Place, str]:
        """The versions of its inputs that are not yet published."""
        held = {place: self._held.get(place) for place in job.read_places}
        return {
            at: each.written.receipt.version for at, each in held.items() if each and each.written
        }

    def equip(self, job: Job, task: Task) -> None:
        """Gives it somewhere to write, and has it read what is held from the parcels."""
        for path in job.paths:
            folder = os.path.dirname(path)
            try:
                task.outbox.markers[folder] = self._stagings.beside(path).marker
            except OSError:
                # The job's own check words the usual causes better.
                if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK):
                    raise
        for read in job.reads:
            if holder := self._holder(read):
                staged = next(p.staged for p in holder.parcels if p.path == read.places[0].path)
                task.stand_ins[read.ref] = staged + read.ref.removeprefix(read.path)
                task.aliases[staged] = read.path

    def accept(self, job: Job, record: Record, parcels: Sequence[Parcel]) -> None:
        """Jobs come in the order of their lines."""
        aliases = job.task.aliases if job.task else {}
        finished = _Finished(job.line.number, job.call.command, None, parcels, aliases)
        self.exit_code = max(self.exit_code, exit_code(record))
        lost = "error" in record or record.get("skip", {}).get("reason") == "input_failed"
        for place in job.writes:
            if lost:
                self.failures.put(place, job.line.number)
            else:
                self.failures.remove(place)
        if parcels:
            assert job.receipt is not None
            places = [place for parcel in parcels for place in _places(parcel)]
            finished.written = Written(job.receipt, places, record["status"] == "ok")
            self._take(job, finished)
        if self._waiting or finished.parcels:
            if not self._waiting:
                self._records = tempfile.SpooledTemporaryFile(_RECORD_BYTES_IN_MEMORY)  # noqa: SIM115
            pickle.dump((record, _switches(job)), self._records)
            self._waiting.append(finished)
        else:
            self._report(finished, record, _switches(job))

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
            if finished.parcels:
                groups.setdefault(_hdf5_files(finished.parcels), []).append(finished)
        for group in groups.values():
            self._publish(group)
        with self._records as records:
            records.seek(0)
            for finished in waiting:
                self._report(finished, *pickle.load(records))
        self._last_flush = monotonic()

    def _take(self, job: Job, finished: _Finished) -> None:
        assert finished.written is not None
        # If the batch is killed now, a held job will need its inputs again.
        if any(self._held_reads.meeting(job.writes)):
            self.flush()
        parcels = finished.parcels
        files = [path for path in _hdf5_files(parcels) if os.path.exists(path)]
        if files and parcels[0].options.in_place:
            self.flush()
            self.settle(lambda job: any(at.path in files for at in (*job.read_places, *job.writes)))
        elif files and all(parcel.format in ("HDF5", "NPY", "raw") for parcel in parcels):
            wait = max(LEAST_WAIT_S, sum(map(os.path.getsize, files)) / _BYTES_PER_SECOND_OF_WAIT)
            self._due = max(self._due if self._waiting else 0, self._last_flush + wait)
            # The provenance is in the parcels already, and thousands may wait.
            options = parcels[0].options._replace(provenance={})
            finished.parcels = [parcel._replace(options=options) for parcel in parcels]
            for place in finished.written.places:
                self._held.put(place, finished)
            for place in job.read_places:
                self._held_reads.put(place, True)
            return
        self._publish([finished])

    def _publish(self, group: Sequence[_Finished]) -> None:
        parcels = [parcel for finished in group for parcel in finished.parcels]
        try:
            self._deliver(parcels, [each.written for each in group if each.written])
        except (TensorOpError, OSError, MemoryError) as failure:
            if isinstance(failure, InputError) and len(group) > 1:
                # Another program has taken a key meanwhile: halving finds the job that wanted it.
                self._publish(group[: len(group) // 2])
                self._publish(group[len(group) // 2 :])
                return
            for finished in group:
                finished.error = as_error(failure)
                self.exit_code = max(self.exit_code, finished.error.exit_code)
                for place in finished.written.places if finished.written else ():
                    self.failures.put(place, finished.line)
        for parcel in parcels:
            remove(parcel.staged)
        for finished in group:
            finished.parcels = ()

    def _deliver(self, parcels: Sequence[Parcel], jobs: Sequence[Written]) -> None:
        journal = self._journal()
        places = {at: parcel.path for parcel in parcels for at in _places(parcel)}
        containers = {place.path for place in places if place.key}
        # A file that is changed in place has its new stamp only afterwards.
        changed_in_place = parcels[0].options.in_place and any(map(os.path.exists, containers))
        before = {path: journal.state(path) for path in containers if changed_in_place}

        def note(staged: Mapping[str, str]) -> None:
            sources = {at.path: staged[file] + at.path[len(file) :] for at, file in places.items()}
            stamps = {path: stamp_of(source) for path, source in sources.items()}
            journal.note(jobs, stamps, before or {path: journal.state(path) for path in containers})

        deliver(parcels, self._stagings, (lambda _: None) if changed_in_place else note)
        if changed_in_place:
            note({parcel.path: parcel.path for parcel in parcels})

    def _report(self, finished: _Finished, record: Record, given: Mapping[str, object]) -> None:
        if finished.error is not None:
            record = unaliased(error_record(finished.command, finished.error), finished.aliases)
        self._listener.finished(record | {"line": finished.line}, given)

    def _holder(self, read: Read) -> _Finished | None:
        return next(filter(None, map(self._held.get, read.places)), None)


def _switches(job: Job) -> dict[str, object]:
    return {name: True for name in ("json", "quiet") if job.call.given.get(name)}


def _places(parcel: Parcel) -> list[Place]:
    return [place_of(target, parcel.path) for target in parcel.layouts]


def _hdf5_files(parcels: Sequence[Parcel]) -> tuple[str, ...]:
    return tuple([parcel.path for parcel in parcels if parcel.format == "HDF5"])
