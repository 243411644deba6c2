"""A batch's lines as jobs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from tensorop_cli.batch.lines import Line, split_words
from tensorop_cli.batch.tasks import ParsedLine, Printing
from tensorop_cli.cli.commands import compare, inspect, ops
from tensorop_cli.cli.parsing import Given, parse
from tensorop_cli.cli.registry import NAMES, load_command
from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.format import Target
from tensorop_cli.jobs.job import Job, OpJob
from tensorop_cli.ops import OPS, is_op
from tensorop_cli.store.references import possible_paths
from tensorop_cli.store.targets import is_stream, resolve_targets

_TOOLS: dict[str, Callable[[Given], Job]] = {
    "compare": compare.compare_job,
    "inspect": inspect.inspect_job,
}
_COMMANDS = (*OPS, "chain", *_TOOLS)
_EVERY_OUTPUT = tuple(dict.fromkeys(name for op in OPS.values() for name in op.outputs))
_VALUE = "value\0"


def parse_line(line: Line, defaults: Mapping[str, object], on_a_cluster: bool) -> ParsedLine:
    """`defaults` serve the flags that the line leaves out."""
    words, given = line.text.split(), Given()
    try:
        words = split_words(line.text)
        command = _command_of(words)
        given = _parse_flags(command, words[1:])
        writes = defaults["dry_run"] or not given.get("dry_run")
        given |= {name: value for name, value in defaults.items() if not given.get(name)}
        if on_a_cluster and given.get("scheduler"):
            raise InputError(
                "the batch is on a cluster already", "Leave out the line's --scheduler."
            )
        job: Job = _TOOLS[command](given) if command in _TOOLS else ops.op_job(command, given)
        targets = (
            resolve_targets(job.outputs, job.steps[-1].op.outputs) if isinstance(job, OpJob) else []
        )
        targets = targets if writes else []
        _refuse_streams(job, targets)
        printing, dry_run = _printing(given, job.reads[0]), bool(given["dry_run"])
        return ParsedLine(
            command, words, job, tuple(targets), printing, dry_run, bool(given["strict"])
        )
    except TensorOpError as error:
        known = words[0] if words and words[0] in NAMES else None
        subject = given.get("x") or given.get("got") or ""
        return ParsedLine(known, words, error, _meant_targets(words), _printing(given, subject))


def _printing(given: Given, subject: str) -> Printing:
    return Printing(bool(given.get("json")), bool(given.get("quiet")), subject)


def _command_of(words: Sequence[str]) -> str:
    command = words[0] if words else ""
    if command not in _COMMANDS and not is_op(command):
        near = [] if command in NAMES else get_close_matches(command, _COMMANDS, 1)
        choices = format_list(("an op", "chain", *_TOOLS), "or")
        hint = f"Did you mean {near[0]}?" if near else f"Start the line with {choices}."
        raise InputError(f"{command!r} is not a command that a batch runs", hint)
    return command


def _parse_flags(command: str, words: Sequence[str]) -> Given:
    """Typer takes longer than a small job's kernel, and lines differ only in their values."""
    if "--help" in words or "-h" in words:
        raise InputError("a batch shows no help", f"Run tensorop {command} --help.")
    pattern = tuple([w if w.startswith("-") else f"{_VALUE}{n}" for n, w in enumerate(words)])
    try:
        given, values = _parse_pattern(command, pattern)
    except InputError:
        return parse(load_command(command).parser, words)  # The same error, in the line's words.
    return given | {name: _filled(given[name], words) for name in values}


def _filled(value: Any, words: Sequence[str]) -> Any:
    if isinstance(value, tuple):
        return tuple([_filled(each, words) for each in value])
    return words[int(value.removeprefix(_VALUE))] if value.startswith(_VALUE) else value


@lru_cache(maxsize=256)
def _parse_pattern(command: str, pattern: tuple[str, ...]) -> tuple[Given, list[str]]:
    given = parse(load_command(command).parser, pattern)
    return given, [name for name, value in given.items() if isinstance(value, str | tuple)]


def _refuse_streams(job: Job, targets: Sequence[Target]) -> None:
    names = [path for ref in job.reads if ref[:1] in ("-", "/") for path in possible_paths(ref)]
    for path in (*names, *(target.path for target in targets)):
        if path == "/dev/stdin" or is_stream(path):
            raise InputError(
                f"a line of a batch cannot use {path}, which is a pipe or a device", "Name a file."
            )


def _meant_targets(words: Sequence[str]) -> tuple[Target, ...]:
    """Of a line that cannot be parsed, so that no later line reads an old file in their place."""
    targets: list[Target] = []
    for flag, spec in zip(["", *words], words, strict=False):
        if flag in ("-o", "-fo", "--output") or spec.startswith("--output="):
            with suppress(InputError):
                spec = spec.removeprefix("--output=").strip("'\"")
                targets += resolve_targets([spec], _EVERY_OUTPUT)
    return tuple(targets)
