"""`--dry-run`: what a line would write is made up, so that the lines which read it are checked."""

import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tensorop_cli.batch.jobs import Done, Job, Task, failed, skipped
from tensorop_cli.batch.places import Place, PlaceMap, Read
from tensorop_cli.batch.publisher import Publisher
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.record import Record
from tensorop_cli.store.parcels import Parcel

# Some file systems hold no larger file, even one with nothing in it.
_MAX_BLANK_BYTES = 1 << 40


class _Planned(NamedTuple):
    line: int
    version: str
    suffix: str | None
    """What reads a blank file as this tensor, if one can stand for it."""
    nbytes: int


class Rehearsal(Publisher):
    @cached_property
    def _planned(self) -> PlaceMap[_Planned]:
        return PlaceMap()

    def make_way(self, job: Job) -> Done | None:
        for read in job.reads:
            lines = [planned.line for planned in self._planned.meeting(read.places)]
            if lines and (self._blank(read) is None or read.ref in job.call.shapes):
                message = (
                    f"only its flags were checked: it needs what line {max(lines)} would write"
                )
                return skipped(job.call, "not_checked", message, max(lines))
        return None

    def coming(self, job: Job) -> dict[Place, str]:
        return {at: each.version for at in job.read_places if (each := self._planned.get(at))}

    def equip(self, job: Job, task: Task) -> None:
        for index, read in enumerate(job.reads):
            if found := self._blank(read):
                planned, slices = found
                path = os.path.join(self._folder, str(index))
                with open(path, "wb") as file:
                    file.truncate(planned.nbytes)
                task.stand_ins[read.ref] = f"{path}{planned.suffix}{slices}"
                task.aliases[f"{path}{planned.suffix}"] = read.ref.removesuffix(slices)

    def accept(self, job: Job, record: Record, parcels: Sequence[Parcel]) -> None:
        unchecked = record.get("skip", {}).get("reason") == "not_checked"
        layouts = record.get("outputs", {})
        made = [
            (target, place)
            for target, place in zip(job.call.targets, job.writes, strict=True)
            if unchecked or target.name in layouts
        ]
        for target, place in () if unchecked or job.call.given.get("force") else made:
            if earlier := self._planned.get(place):
                message = f"{target.ref} is already written by line {earlier.line}"
                record = failed(job.call, InputError(message, "Pass --force to replace it.")).record
        for target, place in () if "error" in record else made:
            layout = layouts.get(target.name, {})
            size, suffix = layout.get("bytes"), None
            # A line must say how to read these back, and a blank file would not make it.
            is_untyped = target.format == "raw" or (
                layout.get("dtype") == "bfloat16" and target.format in ("NPY", "NPZ")
            )
            if size is not None and size <= _MAX_BLANK_BYTES and not is_untyped:
                suffix = f"@{layout['dtype']}:({','.join(map(str, layout['shape']))})"
            version = job.receipt.version if job.receipt else "unknown"
            self._planned.put(place, _Planned(job.line.number, version, suffix, size or 0))
        super().accept(job, record, ())

    @cached_property
    def _folder(self) -> str:
        return self._stagings.enter_context(tempfile.TemporaryDirectory())

    def _blank(self, read: Read) -> tuple[_Planned, str] | None:
        """The tensor that is read, and the slices that are taken of it."""
        planned, rest = self._planned.get(read.places[-1]), read.ref.removeprefix(read.path)
        if planned is None or planned.suffix is None or "@" in rest:
            return None
        return planned, "".join(rest.partition("[")[1:])
