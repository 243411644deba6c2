"""The report of an op or a chain, drawn from its record."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from tensorop_cli.cli.check import check_report
from tensorop_cli.cli.command import Report
from tensorop_cli.cli.layout_table import LayoutRow, LayoutTable
from tensorop_cli.cli.tables import facts
from tensorop_cli.core.text import format_bytes, format_seconds, plural
from tensorop_cli.engine.record import Record
from tensorop_cli.ops import OPS
from tensorop_cli.ops.params import flag_of
from tensorop_cli.ops.step import LIKE, OUT_DTYPE

_Fact = tuple[str, str]
_PHASES = ("read", "transfer", "compute", "write")


def job_report(record: Record) -> Report:
    rows = _chain_rows(record) if "steps" in record else _op_rows(record)
    yield LayoutTable(list(rows))
    yield ""
    yield facts([*_op_facts(record), *_run_facts(record)])
    if "check" in record:
        yield ""
        yield from check_report(record)


def _op_rows(record: Record) -> Iterator[LayoutRow]:
    for name, layout in record["inputs"].items():
        yield _input_row(name, layout)
    for name, layout in record["outputs"].items():
        yield _output_row(name, layout, record["command"])


def _chain_rows(record: Record) -> Iterator[LayoutRow]:
    yield _input_row("x", record["inputs"]["x"])
    for number, step in enumerate(record["steps"], 1):
        main, *others = step["outputs"]
        row = _output_row(f"{number} {step['command']}", step["outputs"][main], step["command"])
        yield row._replace(data=Text("COPY", "bold yellow")) if step["forces_copy"] else row
        if number == len(record["steps"]):
            for name in others:
                yield _output_row(f"{number} {name}", step["outputs"][name], step["command"])


def _input_row(name: str, layout: Record) -> LayoutRow:
    return LayoutRow(Text(name), layout, Text("view" if layout["view"] else "input"))


def _output_row(name: str, layout: Record, op: str) -> LayoutRow:
    fresh = "copy" if OPS[op].layout_only else "new"
    data = {True: "view", False: fresh, None: "?"}[layout["view"]]
    return LayoutRow(Text(name, "bold cyan"), layout, Text(data))


def _op_facts(record: Record) -> Iterator[_Fact]:
    if "steps" not in record:
        yield "op", _as_typed(record, {})
        yield from _note_facts(record["notes"])
    for number, step in enumerate(record.get("steps", ()), 1):
        yield f"step {number}", _as_typed(step, step["inputs"])
        yield from (("", line) for note in step["notes"] for line in _clauses(note))
    if not record["resolved"]:
        yield "unresolved", "? and ... mark what the inputs leave open"


def _note_facts(notes: Sequence[str]) -> Iterator[_Fact]:
    for note in notes:
        first, *rest = _clauses(note)
        yield "note", first
        yield from (("", line) for line in rest)


def _clauses(note: str) -> list[str]:
    return note.replace("; ", ";\n").split("\n")


def _as_typed(step: Record, sides: Mapping[str, Record]) -> str:
    """The op with every parameter as it took effect, defaults too."""
    words = [step["command"], *(f"{flag_of(name)} {side['ref']}" for name, side in sides.items())]
    for param in (*OPS[step["command"]].params, LIKE, OUT_DTYPE):
        value = step["params"].get(param.name)
        if isinstance(value, bool):
            words.append(param.flag if value else flag_of(f"no_{param.name}"))
        elif isinstance(value, tuple | list):
            sizes = ",".join("?" if size is None else str(size) for size in value)
            words.append(f"{param.flag} {sizes or '()'}")
        elif value is not None:
            words.append(f"{param.flag} {str(value).removesuffix('.0')}")
    return " ".join(words)


def _run_facts(record: Record) -> Iterator[_Fact]:
    if record["kernel"] is None:
        yield "dry run", "a layout holds no data, so nothing was computed"
        return
    workers = max((plan["workers"] for plan in record["plans"]), default=1)
    yield "backend", f"{record['backend']}, kernel {record['kernel']}, {plural(workers, 'worker')}"
    if cluster := record.get("cluster"):
        yield "cluster", f"{cluster['scheduler']}, {plural(cluster['workers'], 'worker')}"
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
    if refs or "check" not in record:
        yield "wrote", ", ".join(refs) or "nothing: -o names an output"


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
            speed = f"  {_gigabytes(count / seconds):>6} GB/s" if count else ""
            yield phase, f"{format_seconds(seconds):>8}{speed}"
    yield (
        "total",
        f"{format_seconds(timing['total_s']):>8}  with loading libraries and opening files",
    )
    if repeat := timing.get("repeat"):
        spread = (
            f"{name} {format_seconds(repeat[f'{name}_s'])}" for name in ("min", "median", "max")
        )
        yield "repeat", f"{plural(repeat['runs'], 'run')}: {', '.join(spread)}"


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f}" if count >= 1e7 else "<0.01"
