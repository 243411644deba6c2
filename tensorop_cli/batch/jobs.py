"""A line on its way through a batch, and what passes between the scheduler and a worker."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorop_cli.batch.journal import Receipt
from tensorop_cli.batch.lines import Line
from tensorop_cli.batch.places import Place, Read
from tensorop_cli.core.errors import MachineError, TensorOpError, as_error
from tensorop_cli.engine.record import Record, error_record, new_record
from tensorop_cli.store.parcels import Outbox, Parcel
from tensorop_cli.store.targets import Target


class Call(NamedTuple):
    """A line that has been parsed. `error` says why it cannot run."""

    command: str | None
    words: Sequence[str]
    given: Mapping[str, Any]
    reads: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    """All that it may write."""
    shapes: tuple[str, ...] = ()
    """The reads whose values are a shape."""
    plot: str | None = None
    """A picture, which the worker writes itself."""
    error: TensorOpError | None = None


class Task(NamedTuple):
    call: Call
    outbox: Outbox
    stand_ins: dict[str, str]
    """References to read in place of the line's own."""
    aliases: dict[str, str]
    """For each text of ours that may turn up in the record, the user's."""
    folder: str = ""
    """What to put before a relative output path, for a worker that works elsewhere."""


class Done(NamedTuple):
    record: Record
    parcels: tuple[Parcel, ...] = ()


Runner = Callable[[Task], Record]
"""It is sent to other processes, so must be a function of a module."""


@dataclass(slots=True)
class Job:
    line: Line
    call: Call
    identity: str
    reads: tuple[Read, ...]
    paths: tuple[str, ...]
    """Of its targets, with their links resolved."""
    writes: tuple[Place, ...]
    receipt: Receipt | None = None
    task: Task | None = None
    done: Done | None = None
    followers: list["Job"] = field(default_factory=list)
    """Later jobs that cannot start before this one is published."""

    @property
    def read_places(self) -> tuple[Place, ...]:
        return tuple([place for read in self.reads for place in read.places])


def perform(run: Runner, task: Task) -> Done:
    """All that a worker does. It changes no target, and one job's crash ends no other."""
    try:
        done = Done(run(task), tuple(task.outbox.parcels))
    except (TensorOpError, OSError, MemoryError) as failure:
        done = failed(task.call, as_error(failure))
    except Exception as crash:
        trace = "".join(traceback.format_tb(crash.__traceback__)).rstrip()
        done = failed(task.call, MachineError(f"tensorop crashed: {crash!r}", trace))
    return done._replace(record=unaliased(done.record, task.aliases)) if task.aliases else done


def failed(call: Call, error: TensorOpError) -> Done:
    return Done(error_record(call.command, error))


def skipped(call: Call, reason: str, message: str, after: int | None = None) -> Done:
    why = {"reason": reason, "message": message, "line": after}
    return Done(new_record(call.command, "skipped") | {"skip": why, "warnings": []})


def unaliased(value: Any, aliases: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        for ours, theirs in aliases.items():
            value = value.replace(ours, theirs)
    elif isinstance(value, dict):
        return {key: unaliased(item, aliases) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = [unaliased(item, aliases) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
