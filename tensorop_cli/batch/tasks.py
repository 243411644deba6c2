"""A line on its way through a batch, and what passes between the scheduler and a worker."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorop_cli.batch.journal import Receipt
from tensorop_cli.batch.lines import Line
from tensorop_cli.batch.places import Place, Read, dotted
from tensorop_cli.core.errors import MachineError, TensorOpError, as_error
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.packed import PackedList
from tensorop_cli.core.records import Record
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import StagedFile
from tensorop_cli.jobs.job import CompareJob, InspectJob, Job, OpJob
from tensorop_cli.jobs.result import Result, failure, result
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.jobs.strict import strictly
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.transaction import PendingOutputs


class Printing(NamedTuple):
    """A line's own --json and --quiet, and the tensor that names it in a summary."""

    json: bool = False
    quiet: bool = False
    subject: str = ""


class ParsedLine(NamedTuple):
    """`job` is an error if the line cannot run."""

    command: str | None
    words: Sequence[str]
    job: Job | TensorOpError
    targets: tuple[Target, ...] = ()
    """All that it may write."""
    printing: Printing = Printing()
    dry_run: bool = False
    strict: bool = False

    @property
    def reads(self) -> Sequence[str]:
        return () if isinstance(self.job, TensorOpError) else self.job.reads

    @property
    def force(self) -> bool:
        return isinstance(self.job, OpJob) and self.job.force

    @property
    def plot(self) -> str | None:
        """A picture, which the worker writes itself."""
        return self.job.plot if isinstance(self.job, CompareJob) else None


class LineTask(NamedTuple):
    command: str
    job: Job
    dry_run: bool
    pending: PendingOutputs
    aliases: dict[str, str]
    """For each path of ours that may appear in the result, the user's."""
    strict: bool = False


class Done(NamedTuple):
    result: Result[Any]
    outputs: tuple[StagedFile, ...] = ()


class Skip(NamedTuple):
    """`line` is the one that it was skipped because of."""

    reason: str
    message: str
    line: int | None

    def fields(self) -> Record:
        return {"skip": self._asdict()}


class HeadersRead(NamedTuple):
    dry_run: bool = True


@dataclass(slots=True)
class ScheduledLine:
    line: Line
    call: ParsedLine
    identity: str
    reads: tuple[Read, ...]
    paths: tuple[str, ...]
    """Of its targets, with their links resolved."""
    writes: tuple[Place, ...]
    behind: tuple[Place, ...] = ()
    """The other places that its inputs take their values from."""
    receipt: Receipt | None = None
    task: LineTask | None = None
    done: Done | None = None
    followers: list["ScheduledLine"] = field(default_factory=list)
    """Later jobs that cannot start before this one is published."""

    @property
    def read_places(self) -> tuple[Place, ...]:
        return (*(place for read in self.reads for place in read.places), *self.behind)

    def reached_by(self, read: Read) -> tuple[Place, ...]:
        """With what the reference covers if it is a group that ends at a dot, or is in a folder."""
        job = self.call.job
        checks = job.checks if isinstance(job, OpJob) else [read.ref]
        may_be_group = any(isinstance(each, str) and each.endswith(read.ref) for each in checks)
        goes_on = [at for at in read.places if read.is_folder or (at.key and may_be_group)]
        return (*read.places, *map(dotted, goes_on))

    @property
    def awaited(self) -> tuple[Place, ...]:
        """Where an earlier line's write may change what it reads."""
        return (*(place for read in self.reads for place in self.reached_by(read)), *self.behind)


def perform(task: LineTask) -> Done:
    """All that a worker does. It changes no target, and one job's crash ends no other."""
    try:
        found = _run(task)
        done = Done(strictly(found) if task.strict else found, tuple(task.pending.files))
    except (TensorOpError, OSError, MemoryError) as raised:
        done = failed(task.command, as_error(raised))
    except Exception as crash:
        trace = "".join(traceback.format_tb(crash.__traceback__)).rstrip()
        done = failed(task.command, MachineError(f"tensorop crashed: {crash!r}", trace))
    return done._replace(result=unaliased(done.result, task.aliases)) if task.aliases else done


def failed(command: str | None, error: TensorOpError) -> Done:
    return Done(failure(command, error))


def skipped(call: ParsedLine, reason: str, message: str, after: int | None = None) -> Done:
    return Done(Result(call.command, "skipped", Skip(reason, message, after), []))


def skip_reason(of: Result[Any]) -> str | None:
    return of.found.reason if isinstance(of.found, Skip) else None


def unaliased(value: Any, aliases: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        for ours, theirs in aliases.items():
            value = value.replace(ours, theirs)
    elif isinstance(value, PackedList):
        return PackedList(unaliased(item, aliases) for item in value)
    elif isinstance(value, dict):
        return {key: unaliased(item, aliases) for key, item in value.items()}
    elif isinstance(value, list | tuple) and not isinstance(value, Layout):
        return getattr(value, "_make", type(value))([unaliased(item, aliases) for item in value])
    return value


def _run(task: LineTask) -> Result[Any]:
    job = task.job
    if isinstance(job, OpJob):
        return run_op(job, None, task.pending)
    if task.dry_run:
        for ref in job.reads:
            with Reader(job.settings.memory) as reader:
                if reader.listing(ref) is None:
                    reader.open(ref)
        return result(task.command, HeadersRead(), ())
    if isinstance(job, InspectJob):
        from tensorop_cli.jobs.inspect import run_inspect

        return run_inspect(job)
    from tensorop_cli.jobs.compare import run_compare

    return run_compare(job)
