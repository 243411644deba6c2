"""A batch's lines as commands: parsing one, and running it wherever it is sent."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.batch.jobs import Call, Task
from tensorop_cli.batch.lines import Line, split_words
from tensorop_cli.cli.command import Given, parse
from tensorop_cli.cli.commands import NAMES, load_command
from tensorop_cli.cli.compare import tolerance_of
from tensorop_cli.cli.op_commands import job_of, run_op, steps_of
from tensorop_cli.core.errors import InputError, TensorOpError
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.record import Record, new_record
from tensorop_cli.engine.settings import DEFAULT_MEMORY, MEMORY
from tensorop_cli.ops import OPS
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.reference import cuts
from tensorop_cli.store.targets import Target, is_stream, resolve_targets

_TOOL_INPUTS = {"compare": ("got", "want"), "inspect": ("refs",)}
_COMMANDS = (*OPS, "chain", *_TOOL_INPUTS)
_EVERY_OUTPUT = tuple(dict.fromkeys(name for op in OPS.values() for name in op.outputs))
_VALUE = "value\0"


def read_call(line: Line, defaults: Mapping[str, object], on_a_cluster: bool) -> Call:
    """`defaults` serve the flags that the line has, and leaves out."""
    words = line.text.split()
    try:
        words = split_words(line.text)
        call = _parse_call(words, defaults)
        if on_a_cluster and call.given.get("scheduler"):
            raise InputError(
                "the batch is on a cluster already", "Leave out the line's --scheduler."
            )
        return call
    except TensorOpError as error:
        command = words[0] if words and words[0] in NAMES else None
        return Call(command, words, {}, targets=_meant_targets(words), error=error)


def run_call(task: Task) -> Record:
    command, given, swap = task.call.command, dict(task.call.given), task.stand_ins
    assert command is not None
    if given.get("plot"):
        given["plot"] = os.path.join(task.folder, os.path.expanduser(given["plot"]))
    if command in _TOOL_INPUTS:
        return _run_tool(command, given, swap)
    if given.get("check"):
        named = [_named(spec) for spec in given["check"]]
        given["check"] = tuple(name + swap.get(ref, ref) for name, ref in named)
        if given["dry_run"]:
            tolerance_of(given)
            _open_headers(swap.get(ref, ref) for _, ref in named)
            given |= dict.fromkeys(("check", *Tolerance._fields))
    job = job_of(command, given)
    if swap:
        steps = [
            step._replace(inputs={name: swap.get(ref, ref) for name, ref in step.inputs.items()})
            for step in job.steps
        ]
        job = job._replace(x=swap.get(job.x, job.x), steps=tuple(steps))
    if task.folder:
        job = job._replace(outputs=tuple(_anchored(spec, task.folder) for spec in job.outputs))
    return run_op(job, given, None, task.outbox)


def _run_tool(command: str, given: Given, swap: Mapping[str, str]) -> Record:
    for name in _TOOL_INPUTS[command]:
        refs = tuple(swap.get(ref, ref) for ref in _as_tuple(given[name]))
        given[name] = refs if isinstance(given[name], tuple) else refs[0]
    if not given.get("dry_run"):
        return load_command(command).run(given, None)
    MEMORY.value(given["memory"])
    if command == "compare":
        tolerance_of(given)
    _open_headers(_tool_inputs(command, given))
    return new_record(command) | {"dry_run": True, "warnings": []}


def _open_headers(refs: Iterable[str]) -> None:
    for ref in refs:
        with Reader(DEFAULT_MEMORY) as reader:
            if reader.listing(ref) is None:
                reader.open(ref)


def _parse_call(words: Sequence[str], defaults: Mapping[str, object]) -> Call:
    command, *rest = words or [""]
    if command not in _COMMANDS:
        near = [] if command in NAMES else get_close_matches(command, _COMMANDS, 1)
        choices = format_list(("an op", "chain", *_TOOL_INPUTS), "or")
        hint = f"Did you mean {near[0]}?" if near else f"Start the line with {choices}."
        raise InputError(f"{command!r} is not a command that a batch runs", hint)
    given = _parse_flags(command, rest)
    given |= {name: value for name, value in defaults.items() if not given.get(name)}
    if command in _TOOL_INPUTS:
        call = Call(command, words, given, _tool_inputs(command, given))
    else:
        steps = steps_of(command, given)
        sides = [(side, step.inputs.get(side.name)) for step in steps for side in step.op.inputs]
        checks = [_named(spec)[1] for spec in given.get("check") or ()]
        reads = (given["x"], *(ref for _, ref in sides if ref is not None), *checks)
        targets = resolve_targets(given["output"] or (), steps[-1].op.outputs)
        shapes = tuple(ref for side, ref in sides if ref is not None and side.gives)
        writes = not given["dry_run"] or defaults.get("dry_run")
        call = Call(command, words, given, reads, tuple(targets if writes else ()), shapes)
    _refuse_streams(call)
    return call._replace(plot=given.get("plot"))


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


def _refuse_streams(call: Call) -> None:
    names = [name for ref in call.reads if ref[:1] in ("-", "/") for name, _ in cuts(ref, ":@[")]
    for path in (*names, *(target.path for target in call.targets)):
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


def _tool_inputs(command: str, given: Given) -> tuple[str, ...]:
    return tuple(ref for name in _TOOL_INPUTS[command] for ref in _as_tuple(given[name]))


def _as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return value if isinstance(value, tuple) else (value,)


def _named(spec: str) -> tuple[str, str]:
    """`NAME=` or nothing, and the reference."""
    name, equals, ref = spec.partition("=")
    is_named = equals and name in _EVERY_OUTPUT and not os.path.lexists(spec.partition(":")[0])
    return (name + equals, ref) if is_named else ("", spec)


def _anchored(spec: str, folder: str) -> str:
    name, ref = _named(spec)
    return name + os.path.join(folder, os.path.expanduser(ref))
