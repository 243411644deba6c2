"""What a batch has written, and from what, so that `--resume` can tell what is left to do.

A file is known by its stamp: inode, size and time of change, which a rename keeps. A write is
noted just before its rename, under the stamp that it will have. A note therefore counts only if
the rename happened and nothing has touched the file since, wherever the batch was killed.

A container's stamp changes with each tensor that is added. `files` leads from its present stamp
back to its origin, the stamp that it had when another program last wrote it.

An output that a later line has overwritten is simply made again, as long as all can be rebuilt from
the batch's sources. Once the batch has replaced a source, nothing is rewound: its lines count as
done where later ones have overwritten their work, and none runs on an input from further on.
"""

import os
import sqlite3
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from typing import NamedTuple

from tensorop_cli.batch.places import Place
from tensorop_cli.core.errors import InputError, MachineError

_APPLICATION_ID = int.from_bytes(b"top1")
_ABSENT = "absent"
_RECENT_INPUTS = 256
_NO_LIMIT = 2**62
_SET_UP = f"""
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
PRAGMA cache_size = -512;
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE IF NOT EXISTS writes (
    path, key, job, number, origin, inputs, outputs, matched, PRIMARY KEY (path, key, job)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS keyed_writes ON writes (path, number) WHERE key != x'';
CREATE TABLE IF NOT EXISTS files (path, stamp, origin, last, PRIMARY KEY (path, stamp))
WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS replaced_sources (path, key, PRIMARY KEY (path, key)) WITHOUT ROWID;
PRAGMA temp.cache_size = -256;
CREATE TEMP TABLE sources (path, key, PRIMARY KEY (path, key)) WITHOUT ROWID;
CREATE TEMP TABLE reached (path, key, number, PRIMARY KEY (path, key, number)) WITHOUT ROWID;
"""


class Receipt(NamedTuple):
    """A command, and the version of each of its inputs."""

    job: str
    inputs: str

    @property
    def version(self) -> str:
        """That of its outputs. A job that is done again makes the same one."""
        return digest(self.job, self.inputs)


class Written(NamedTuple):
    receipt: Receipt
    places: Sequence[Place]
    matched: bool


class State(NamedTuple):
    """The writes that a file holds are those with its `origin`, up to number `last`."""

    stamp: str
    origin: str
    last: int


class _Version(NamedTuple):
    """`number` is that of the batch's write which made it, and 0 if the batch did not."""

    text: str
    number: int = 0
    reached: bool = False
    """Whether this run has come past the line that made it."""

    @property
    def is_ahead(self) -> bool:
        return self.number > 0 and not self.reached


class Journal(ExitStack):
    """An empty `path` keeps it only for this run."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._recent: dict[Place, tuple[str, str]] = {}
        with self._using(), ExitStack() as opening:
            self._db = sqlite3.connect(path, timeout=0)
            opening.callback(self._db.close)
            # With this lock a log needs no shared memory, so it works on a network file system.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (owner,) = self._db.execute("PRAGMA application_id").fetchone()
            if owner != _APPLICATION_ID and self._db.execute("PRAGMA page_count").fetchone()[0] > 1:
                raise MachineError(f"{path} is not a journal", "Name another file with --journal.")
            self._db.executescript(_SET_UP)
            (last,) = self._db.execute("SELECT ifnull(max(number), 0) FROM writes").fetchone()
            self._has_lost_sources = self._has("replaced_sources")
            self.push(opening.pop_all())
        self._before_this_run = self._last = int(last)

    def receipt(self, job: str, reads: Sequence[Place], coming: Mapping[Place, str]) -> Receipt:
        """`coming` has the versions of inputs that are not yet published."""
        return Receipt(job, " ".join([coming.get(at) or self._read(at) for at in reads]))

    def is_done(
        self,
        receipt: Receipt,
        reads: Sequence[Place],
        writes: Sequence[Place],
        coming: Mapping[Place, str],
    ) -> bool:
        """Refuses a job that is not done, and whose input the batch itself has since replaced."""
        query = (
            "SELECT number, inputs, outputs, matched FROM writes "
            "WHERE path = ? AND key = ? AND job = ?"
        )
        with self._using():
            found = {
                place: row
                for place in writes
                if (row := self._db.execute(query, (*_columns(place), receipt.job)).fetchone())
            }
            lost = self._has_lost_sources
            versions = {at: self._version(at) for at in reads if lost and at not in coming}
            gone = [place for place, version in versions.items() if version.is_ahead]
            if not found:
                # A group that later lines have only added to can still be read.
                return _refuse_if([place for place in gone if self._has("writes", place)])
            number, inputs, outputs, matched = max(found.values())
            # Links may lead to more or fewer places than they did.
            pairs = zip(
                reads, [*inputs.split(), *[""] * len(reads)], receipt.inputs.split(), strict=False
            )
            changed = [place for place, then, now in pairs if then != now and place not in gone]
            made = {place: self._version(place) for place in found if found[place][0] == number}
            intact = [place for place, version in made.items() if version.number == number]
            present = sum(version.is_ahead for version in made.values()) if lost else len(intact)
            is_same = not changed and len(inputs.split()) == len(reads)
            if present == outputs and is_same and (matched or gone):
                rows = [(*_columns(place), number) for place in intact]
                self._db.executemany("INSERT OR IGNORE INTO reached VALUES (?, ?, ?)", rows)
                return True
            # In a container that another program has written, the source may or may not be back.
            unknown = [
                at for at in changed if at.key and at in versions and not versions[at].number
            ]
            return _refuse_if(gone + [at for at in unknown if self._has("replaced_sources", at)])

    def may_replace(self, place: Place) -> bool:
        """Whether an earlier run of the batch wrote here, and this one has not yet."""
        with self._using():
            return self._has("writes", place) and not self._version(place).reached

    def was_altered(self, place: Place) -> bool:
        """Whether another program has written the file since an earlier run wrote here."""
        with self._using():
            is_ours = self._version(place).number > 0
            if is_ours or not self._has("writes", place) or not os.path.exists(place.path):
                return False
            # A run that is killed between its note and its rename leaves the file as it found it.
            query = "SELECT 1 FROM files WHERE path = ? AND stamp = ?"
            known = self._db.execute(query, (os.fsencode(place.path), stamp_of(place.path)))
            return not known.fetchone()

    def claim(self, place: Place) -> None:
        """Notes only that the batch writes here."""
        with self._using(), self._db:
            query = "REPLACE INTO writes VALUES (?, ?, '', 0, '', '', 1, 0)"
            self._db.execute(query, _columns(place))

    def state(self, path: str, stamp: str | None = None) -> State:
        stamp = stamp or stamp_of(path)
        query = "SELECT origin, last FROM files WHERE path = ? AND stamp = ?"
        with self._using():
            row = self._db.execute(query, (os.fsencode(path), stamp)).fetchone()
        return State(stamp, *(row or (stamp, _NO_LIMIT)))

    def note(
        self, jobs: Sequence[Written], stamps: Mapping[str, str], containers: Mapping[str, State]
    ) -> None:
        """`stamps` are those that the files will have; `containers` are as they were before."""
        origins = dict(stamps)
        # A file can get its old stamp back, if it is written twice within a tick of the clock.
        for place in (place for job in jobs for place in job.places):
            self._recent.pop(place, None)
        with self._using(), self._db:
            for path in stamps.keys() - containers.keys():
                self._note_as_found(path, stamp_of(path))
            for path, before in containers.items():
                origins[path] = self._carry_on(path, before, stamps[path], self._last + len(jobs))
            for (job, inputs), places, matched in jobs:
                self._last += 1
                rows = [
                    (*_columns(at), job, self._last, origins[at.path], inputs, len(places), matched)
                    for at in places
                ]
                self._db.executemany("REPLACE INTO writes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
                self._db.executemany(
                    "INSERT OR IGNORE INTO replaced_sources "
                    "SELECT * FROM sources WHERE path = ? AND key IN (?, x'')",
                    map(_columns, places),
                )

    def _read(self, place: Place) -> str:
        """An input's version. A weight that every line reads is looked up once."""
        stamp = stamp_of(place.path)
        if self._recent.get(place, ("",))[0] != stamp:
            with self._using():
                version = self._version(place, stamp)
                if not version.reached and stamp != _ABSENT:
                    self._db.execute("INSERT OR IGNORE INTO sources VALUES (?, ?)", _columns(place))
            if len(self._recent) >= _RECENT_INPUTS:
                self._recent.clear()
            self._recent[place] = stamp, version.text
        return self._recent[place][1]

    def _carry_on(self, path: str, before: State, stamp: str, last: int) -> str:
        """Has the container's next stamp lead to the same origin, which is returned."""
        name, known = os.fsencode(path), before.last != _NO_LIMIT
        origin = before.origin if known else f"+{before.stamp}"
        # Writes that were noted and never published must not pass for part of the new file.
        self._db.execute(
            "UPDATE writes SET origin = '' WHERE path = ? AND number > ? AND key != x''",
            (name, before.last if known else 0),
        )
        self._db.execute("DELETE FROM files WHERE path = ? AND stamp != ?", (name, before.stamp))
        self._note_as_found(path, before.stamp)
        self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", (name, stamp, origin, last))
        return origin

    def _note_as_found(self, path: str, stamp: str) -> None:
        """The row leads to no other origin. It only shows that no one else has written since."""
        if stamp != _ABSENT:
            row = os.fsencode(path), stamp, stamp, _NO_LIMIT
            self._db.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", row)

    def _version(self, place: Place, stamp: str | None = None) -> _Version:
        """That of the latest write to the place, or to any key under it."""
        state, (path, key) = self.state(place.path, stamp), _columns(place)
        rows = self._db.execute(
            "SELECT number, key, job, inputs FROM writes "
            "WHERE path = ? AND key >= ? AND key < ? AND origin = ? AND +number <= ?",
            (path, key, key + b"0" if key else b"\xff" * 2, state.origin, state.last),
        )
        inside = (row for row in rows if not key or row[1] == key or row[1][len(key)] == ord("/"))
        latest = max(inside, default=None)
        if latest is None:
            return _Version(state.origin.removeprefix("+"))
        number, key, job, inputs = latest
        query = "SELECT 1 FROM reached WHERE path = ? AND key = ? AND number = ?"
        reached = (
            number > self._before_this_run
            or self._db.execute(query, (path, key, number)).fetchone()
        )
        return _Version(Receipt(job, inputs).version, number, bool(reached))

    def _has(self, table: str, place: Place | None = None) -> bool:
        where, values = ("WHERE path = ? AND key = ?", _columns(place)) if place else ("", ())
        return bool(self._db.execute(f"SELECT 1 FROM {table} {where} LIMIT 1", values).fetchone())

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            hint = "Name another file with --journal."
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise MachineError(
                    f"another batch is using the journal {self._path}", hint
                ) from None
            raise MachineError(f"cannot use the journal {self._path}: {error}", hint) from None


def digest(*texts: str) -> str:
    return blake2b(os.fsencode("\0".join(texts)), digest_size=12).hexdigest()


def stamp_of(path: str) -> str:
    """Of a folder, it covers all the files in it."""
    try:
        status = os.stat(path)
    except OSError:
        return _ABSENT
    if not stat.S_ISDIR(status.st_mode):
        return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            inner = os.path.join(folder, name)
            total ^= int(digest(inner[len(path) :], stamp_of(inner)), 16)
    return f"{total:x}"


def _refuse_if(gone: Sequence[Place]) -> bool:
    if gone:
        raise InputError(
            f"this line cannot be done again: the batch has replaced its input {gone[0].name}",
            "Restore what the batch started from, and run it without --resume.",
        )
    return False


def _columns(place: Place) -> tuple[bytes, bytes]:
    return os.fsencode(place.path), os.fsencode(place.key)
