"""`inspect`: what a container holds, or how one tensor lies in its storage."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tensorop_cli.cli.command import (
    Command,
    Given,
    Progress,
    Report,
    argument,
    make_parser,
    option,
    report_switches,
    switch,
)
from tensorop_cli.cli.inspect_geometry import geometry_record
from tensorop_cli.cli.risk import RISK, risk_record
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.record import Record, input_record, layout_record, new_record
from tensorop_cli.engine.settings import DEFAULT_MEMORY, MEMORY
from tensorop_cli.store.container import Entry
from tensorop_cli.store.reader import Input, Listing, Reader

_REFS_HELP = (
    "A container (acts.h5), a group or pattern in it ('acts.h5:*/x'), a tensor "
    "('x.npy[::2]') or a layout ('f32[2,3]:(1,2)')."
)


class _Asked(NamedTuple):
    stats: bool
    risk: DType | None
    memory: int
    progress: Progress | None

    @property
    def reads_values(self) -> bool:
        return self.stats or self.risk is not None


class _Found(NamedTuple):
    """What one reference names. `others` are the things in a container that are not tensors."""

    source: Record
    tensors: list[Record]
    others: list[Record]
    warnings: list[str]


def _run(given: Given, progress: Progress | None) -> Record:
    memory = MEMORY.value(given["memory"]) or DEFAULT_MEMORY
    asked = _Asked(bool(given["stats"]), RISK.value(given["risk"]), memory, progress)
    found = []
    for ref in given["refs"]:
        # A shell pattern can name more files than a process may hold open.
        with Reader(memory) as reader:
            listing = reader.listing(ref)
            found.append(_many(ref, listing, asked) if listing else _one(reader.open(ref), asked))
    for number, each in enumerate(found):
        for item in (*each.tensors, *each.others):
            item["source"] = number
    tensors = [tensor for each in found for tensor in each.tensors]
    return new_record("inspect") | {
        "resolved": all(tensor["bytes"] is not None for tensor in tensors),
        "sources": [each.source for each in found],
        "tensors": tensors,
        "others": [other for each in found for other in each.others],
        "warnings": list(dict.fromkeys(text for each in found for text in each.warnings)),
    }


def _one(opened: Input, asked: _Asked) -> _Found:
    tensor = input_record(opened) | geometry_record(opened.layout)
    if opened.entry is not None:
        tensor |= _storage_record(opened.entry)
    if asked.reads_values:
        tensor |= _value_record(opened, asked, 0, tensor["bytes"])
    kind = "layout" if opened.tensor is None else "tensor"
    source = {"ref": opened.ref, "kind": kind, "path": opened.path, "format": opened.format}
    return _Found(source, [tensor], [], list(opened.warnings))


def _many(ref: str, listing: Listing, asked: _Asked) -> _Found:
    tensors, others, readable = [], [], []
    described = cache(layout_record)
    for entry in listing.entries:
        if entry.layout is not None and entry.problem is None:
            layout = described(entry.layout)
            stored = _storage_record(entry)
            tensors.append({"ref": listing.ref(entry), **layout, "view": False, **stored})
            readable.append(entry)
        else:
            shape = entry.layout and entry.layout.shape
            what = {"key": entry.key, "what": entry.problem, "shape": shape, "link": entry.link}
            others.append({"ref": listing.ref(entry), **what})
    warnings = list(_distinct_warnings(tensors))
    if asked.reads_values:
        done, total = 0, sum(tensor["bytes"] for tensor in tensors)
        for entry, tensor in zip(readable, tensors, strict=True):
            try:
                tensor |= _value_record(listing.open(entry), asked, done, total)
            except InputError as error:
                # One damaged tensor must not hide the rest.
                tensor["unread"] = error.message
                warnings.append(error.message)
            done += tensor["bytes"]
    format_name = listing.container.format
    source = {"ref": ref, "kind": "container", "path": listing.path, "format": format_name}
    return _Found(source, tensors, others, warnings)


def _storage_record(entry: Entry) -> Record:
    return {
        "key": entry.key or None,
        "storage": entry.storage,
        "chunks": entry.chunks,
        "filters": entry.filters,
        "big_endian": entry.big_endian,
        "link": entry.link,
        "warnings": entry.warnings,
    }


def _distinct_warnings(tensors: list[Record]) -> Iterator[str]:
    """Each once, however many tensors share it."""
    refs = defaultdict(list)
    for tensor in tensors:
        for text in tensor["warnings"]:
            refs[text].append(tensor["ref"])
    for text, (first, *rest) in refs.items():
        yield f"{first} {text}" + (f" (likewise {len(rest):,} more)" if rest else "")


def _value_record(opened: Input, asked: _Asked, done: float, total: int) -> Record:
    """`done` and `total` count the bytes of all the tensors that share the progress bar."""
    tensor = opened.tensor
    if tensor is None:
        raise InputError(
            f"{opened.ref} is a layout with no data, so there are no values to read",
            f"Name a file, or leave out {'--stats' if asked.stats else '--risk'}.",
        )
    from tensorop_cli.analysis.statistics import summarise

    def advance(share: float) -> None:
        nonlocal done
        done += share * tensor.layout.nbytes
        if asked.progress:
            asked.progress(int(done), total)

    record: Record = {}
    if asked.stats:
        summary = summarise(tensor, asked.memory, advance)
        histogram = summary.histogram and summary.histogram._asdict()
        record["stats"] = summary._asdict() | {"histogram": histogram}
    if asked.risk:
        record["risk"] = risk_record(tensor, asked.risk, asked.memory)
    if not asked.stats:
        advance(1)
    return record


def _report(record: Record) -> Report:
    from tensorop_cli.cli.inspect_report import inspect_report

    return inspect_report(record)


COMMAND = Command(
    make_parser(
        "inspect",
        "List a container's tensors, or explain one tensor's layout.",
        "'acts.h5:*/x' --stats",
        [
            argument("refs", "REF...", _REFS_HELP, many=True),
            switch("--stats", "Read the values: range, mean, spread, NaN, infinity and zeros."),
            option(RISK),
            option(MEMORY),
            *report_switches(),
        ],
    ),
    _run,
    _report,
)
