"""`--dry-run`: what a line would write is made up, so that the lines which read it are checked."""

import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tensorop_cli.batch.places import Place, PlaceMap, Read
from tensorop_cli.batch.publisher import Publisher, Substitutes
from tensorop_cli.batch.tasks import Done, ScheduledLine, failed, skip_reason, skipped
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import StagedFile
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Result
from tensorop_cli.store.transaction import PendingOutputs

# Some file systems hold no larger file, even one with nothing in it.
_MAX_BLANK_BYTES = 1 << 40


class _Planned(NamedTuple):
    line: int
    target: Target
    version: str
    suffix: str | None
    """What reads a blank file as this tensor, if one can stand for it."""
    nbytes: int


class DryRunPublisher(Publisher):
    @cached_property
    def _planned(self) -> PlaceMap[_Planned]:
        return PlaceMap()

    def publish_inputs(self, job: ScheduledLine) -> Done | None:
        for read in job.reads:
            places = (*job.reached_by(read), *(() if self._blank(read) else job.behind))
            lines = [planned.line for planned in self._planned.meeting(places)]
            if lines and (self._blank(read) is None or read.ref in _shapes_read(job)):
                message = (
                    f"only its flags were checked: it needs what line {max(lines)} would write"
                )
                return skipped(job.call, "not_checked", message, max(lines))
        return None

    def coming(self, job: ScheduledLine) -> dict[Place, str]:
        return {at: each.version for at in job.read_places if (each := self._planned.get(at))}

    def prepare(self, job: ScheduledLine, pending: PendingOutputs) -> Substitutes:
        substitutes, aliases = {}, {}
        for index, read in enumerate(job.reads):
            if found := self._blank(read):
                planned, slices = found
                path = os.path.join(self._folder, str(index))
                with open(path, "wb") as file:
                    file.truncate(planned.nbytes)
                substitutes[read.ref] = f"{path}{planned.suffix}{slices}"
                aliases[f"{path}{planned.suffix}"] = read.ref.removesuffix(slices)
        return substitutes, aliases

    def accept(
        self, job: ScheduledLine, result: Result[Any], outputs: Sequence[StagedFile]
    ) -> None:
        unchecked = skip_reason(result) == "not_checked"
        layouts = result.found.steps[-1].outputs if isinstance(result.found, OpRun) else {}
        made = [
            (target, place)
            for target, place in zip(job.call.targets, job.writes, strict=True)
            if unchecked or target.name in layouts
        ]
        for target, place in () if unchecked else made:
            if error := self._clash(target, place, job.call.force):
                result = failed(job.call.command, error).result
        for target, place in () if result.status == "error" else made:
            layout, size, suffix = layouts.get(target.name), 0, None
            # A line must say how to read back what a file does not record.
            if (
                isinstance(layout, Layout)
                and target.format.records(layout.dtype)
                and layout.nbytes <= _MAX_BLANK_BYTES
            ):
                size, suffix = (
                    layout.nbytes,
                    f"@{layout.dtype}:({','.join(map(str, layout.shape))})",
                )
            version = job.receipt.version if job.receipt else "unknown"
            self._planned.put(place, _Planned(job.line.number, target, version, suffix, size))
        super().accept(job, result, ())

    def _clash(self, target: Target, place: Place, force: bool) -> InputError | None:
        if earlier := self._planned.get(place):
            message = f"{target.ref} is already written by line {earlier.line}"
            return None if force else InputError(message, "Pass --force to replace it.")
        for earlier in self._planned.meeting((place,)) if target.format.nested else ():
            return InputError(
                f"cannot write {target.ref}: line {earlier.line} writes {earlier.target.ref}",
                "A key cannot be both a tensor and a group.",
            )
        return None

    @cached_property
    def _folder(self) -> str:
        return self._stagings.enter_context(tempfile.TemporaryDirectory())

    def _blank(self, read: Read) -> tuple[_Planned, str] | None:
        """The tensor that is read, and the slices that are taken of it."""
        planned, rest = self._planned.get(read.places[-1]), read.ref.removeprefix(read.path)
        if planned is None or planned.suffix is None or "@" in rest:
            return None
        return planned, "".join(rest.partition("[")[1:])


def _shapes_read(line: ScheduledLine) -> list[object]:
    """The references whose values are a shape."""
    steps = line.call.job.steps if isinstance(line.call.job, OpJob) else ()
    return [step.inputs.get(side.name) for step in steps for side in step.op.inputs if side.gives]
