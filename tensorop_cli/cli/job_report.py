"""The report of an op or a chain, drawn from its record."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from tensorop_cli.cli.check import check_report
from tensorop_cli.cli.command import Report
from tensorop_cli.cli.tables import LAYOUT_COLUMNS, facts, layout_cells, table
from tensorop_cli.core.text import format_bytes, format_seconds, format_shape, plural
from tensorop_cli.engine.record import Record
from tensorop_cli.ops import OPS

_Row = list[str | Text]
_Fact = tuple[str, str]
_PHASES = ("read", "transfer", "compute", "write")


def job_report(record: Record) -> Report:
    rows = _chain_rows(record) if "steps" in record else _op_rows(record)
    yield table(("", *LAYOUT_COLUMNS, "data"), rows)
    yield ""
    yield facts([*_op_facts(record), *_run_facts(record)])
    if "check" in record:
        yield ""
        yield from check_report(record)


def _op_rows(record: Record) -> Iterator[_Row]:
    for name, layout in record["inputs"].items():
        yield _input_row(name, layout)
    for name, layout in record["outputs"].items():
        yield _output_row(name, layout, record["command"])


def _chain_rows(record: Record) -> Iterator[_Row]:
    yield _input_row("x", record["inputs"]["x"])
    for number, step in enumerate(record["steps"], 1):
        main, *others = step["outputs"]
        row = _output_row(f"{number} {step['command']}", step["outputs"][main], step["command"])
        yield [*row[:-1], Text("COPY", "bold yellow")] if step["forces_copy"] else row
        if number == len(record["steps"]):
            for name in others:
                yield _output_row(f"  {name}", step["outputs"][name], step["command"])


def _input_row(name: str, layout: Record) -> _Row:
    return [name, *layout_cells(layout), "view" if layout["view"] else "input"]


def _output_row(name: str, layout: Record, op: str) -> _Row:
    fresh = "copy" if OPS[op].layout_only else "new"
    data = {True: "view", False: fresh, None: "?"}[layout["view"]]
    return [Text(name, "bold cyan"), *layout_cells(layout), data]


def _op_facts(record: Record) -> Iterator[_Fact]:
    if "steps" not in record:
        yield "op", _described(record)
        yield from (("note", note) for note in record["notes"])
    for number, step in enumerate(record.get("steps", ()), 1):
        yield f"step {number}", _described(step)
        yield from (("", note) for note in step["notes"])
    if not record["resolved"]:
        yield "unresolved", "? marks what depends on sizes that are still unknown"


def _described(step: Record) -> str:
    params = [
        f"{name} {format_shape(value) if isinstance(value, tuple | list) else value}"
        for name, value in step["params"].items()
        if value is not None
    ]
    return ", ".join([step["command"], *params])


def _run_facts(record: Record) -> Iterator[_Fact]:
    if record["kernel"] is None:
        return
    workers = max((plan["workers"] for plan in record["plans"]), default=1)
    yield "backend", f"{record['backend']}, kernel {record['kernel']}, {plural(workers, 'worker')}"
    refs = [
        ref
        for output in record["outputs"].values()
        for ref in (output["ref"], *output.get("other_refs", ()))
        if ref is not None
    ]
    if record["dry_run"]:
        yield from (("plan", _plan(plan)) for plan in record["plans"])
        yield "dry run", f"would write {', '.join(refs)}" if refs else "nothing was computed"
        return
    yield from _timing_facts(record["timing"])
    if refs:
        yield "wrote", ", ".join(refs)


def _plan(plan: Mapping[str, Any]) -> str:
    passes = "1 pass" if plan["passes"] == 1 else f"{plan['passes']} passes"
    return (
        f"{passes} over {plural(plan['tiles'], 'tile')}, "
        f"in {format_bytes(plan['memory_bytes'])} of working memory"
    )


def _timing_facts(timing: Mapping[str, Any]) -> Iterator[_Fact]:
    for phase in _PHASES:
        if seconds := timing.get(f"{phase}_s"):
            count = timing.get(f"{phase}_bytes")
            speed = f"  {count / seconds / 1e9:6.2f} GB/s" if count else ""
            yield phase, f"{format_seconds(seconds):>8}{speed}"
    yield "total", f"{format_seconds(timing['total_s']):>8}"
    if repeat := timing.get("repeat"):
        spread = (
            f"{name} {format_seconds(repeat[f'{name}_s'])}" for name in ("min", "median", "max")
        )
        yield "repeat", f"{plural(repeat['runs'], 'run')}: {', '.join(spread)}"
