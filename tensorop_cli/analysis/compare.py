"""Two tensors, or two containers key by key."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.judging import Judged, Rule, judged_pieces
from tensorop_cli.analysis.precision import coarser
from tensorop_cli.analysis.rows import host_runtime
from tensorop_cli.analysis.subject import Piece, Subject, given_subject
from tensorop_cli.analysis.tally import Tally
from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list, format_shape, plural
from tensorop_cli.engine.record import Record, input_record
from tensorop_cli.engine.runtime import Progress, Runtime
from tensorop_cli.store.container import Entry
from tensorop_cli.store.reader import Input, Listing, Reader
from tensorop_cli.store.tensor import Tensor

_MOST_NAMED = 5


class Pair(NamedTuple):
    """`key` is None for two lone tensors. `problem` says why there are no values to compare."""

    key: str | None
    got: Input | None
    want: Input | None
    problem: str | None = None

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        assert self.got and self.got.tensor and self.want and self.want.tensor
        return self.got.tensor, self.want.tensor


class Pairing:
    """Opens each pair only when it is reached, so that a container may hold any number."""

    def __init__(self, got: str, want: str, reader: Reader) -> None:
        self.warnings: list[str] = []
        self.skipped: list[str] = []
        self._openers: dict[str | None, Callable[[], Pair]] = {}
        listings = reader.listing(got), reader.listing(want)
        if listings[0] is None or listings[1] is None:
            pair = _paired(None, with_data(reader.open(got)), with_data(reader.open(want)))
            self._openers[None] = lambda: pair
            self.elements = pair.tensors[1].layout.size
        else:
            self._by_key(listings[0], listings[1])

    def __iter__(self) -> Iterator[Pair]:
        return (opener() for opener in self._openers.values())

    def __getitem__(self, key: str | None) -> Pair:
        return self._openers[key]()

    def _by_key(self, got: Listing, want: Listing) -> None:
        gots, wants = (
            {entry.key.removeprefix(each.group): entry for entry in each.entries}
            for each in (got, want)
        )
        self.elements = sum(entry.layout.size for entry in wants.values() if entry.layout)
        for key in wants | gots:
            entries = gots.get(key), wants.get(key)
            if all(entry and entry.layout is None for entry in entries):
                self.skipped.append(key)
            else:
                self._openers[key] = self._opener(key, (got, entries[0]), (want, entries[1]))
        if not self._openers:
            raise InputError(
                f"neither {got.path} nor {want.path} holds a tensor to compare",
                "tensorop inspect lists what they do hold.",
            )
        if self.skipped:
            more = len(self.skipped) - _MOST_NAMED
            named = self.skipped[:_MOST_NAMED] + [plural(more, "other")] * (more > 0)
            self.warnings.append(f"not arrays of numbers, so not compared: {format_list(named)}")

    def _opener(self, key: str, *sides: tuple[Listing, Entry | None]) -> Callable[[], Pair]:
        def opened() -> Pair:
            untyped = all(entry and entry.layout and entry.problem for _, entry in sides)
            if untyped:
                self.warnings.append(f"{key} has no dtype in either file: its bits are compared")
            inputs: list[Input | None] = []
            problem = None
            for listing, entry in sides:
                if entry and (untyped or not entry.problem):
                    inputs.append(listing.open(entry._replace(problem=None)))
                    continue
                inputs.append(None)
                place = f"{listing.path}:{listing.group}".rstrip(":")
                problem = f"is {entry.problem} in {place}" if entry else f"missing from {place}"
            got, want = inputs
            return _paired(key, got, want) if got and want else Pair(key, got, want, problem)

        return opened


def with_data(source: Input) -> Input:
    if source.tensor is None:
        raise InputError(f"{source.ref} is a layout with no values to compare", "Name a file.")
    source.tensor.storage.fetch()
    return source


def compare(
    pairing: Pairing, tolerance: Tolerance, memory: int, progress: Progress | None
) -> Record:
    done, records, warnings = 0, [], []

    def advance(elements: int) -> None:
        nonlocal done
        done += elements
        if progress:
            progress(done, pairing.elements)

    for pair in pairing:
        sides = {"got": pair.got, "want": pair.want}
        record: Record = {"key": pair.key, "match": False, "problem": pair.problem}
        record |= {name: side and input_record(side) for name, side in sides.items()}
        warnings += [warning for side in sides.values() if side for warning in side.warnings]
        if pair.problem is None:
            with host_runtime(memory) as runtime, np.errstate(all="ignore"):
                subject, pieces = judged_pair(pair, tolerance, runtime, advance)
                tally = Tally(subject)
                for piece, judged in pieces:
                    tally.add(piece, judged)
            record |= tally.record() | {"tolerance": tolerance_record(tolerance, subject)}
        records.append(record)
    return {
        "match": all(record["match"] for record in records),
        "tensors": records,
        "skipped": pairing.skipped,
        "warnings": list(dict.fromkeys(warnings + pairing.warnings)),
    }


def judged_pair(
    pair: Pair,
    tolerance: Tolerance,
    runtime: Runtime,
    advance: Callable[[int], None] = lambda elements: None,
) -> tuple[Subject, Iterator[tuple[Piece, Judged]]]:
    got, want = pair.tensors
    subject = given_subject(want, None, coarser(got.layout.dtype, want.layout.dtype), runtime)
    return subject, judged_pieces(subject, got, Rule(tolerance, computed=False), runtime, advance)


def tolerance_record(tolerance: Tolerance, subject: Subject) -> Record:
    dtype = subject.dtype
    source = "exact" if dtype is None else "flags" if tolerance.given else "default"
    return {"source": source, "dtype": dtype and dtype.name, **tolerance.for_dtype(dtype)._asdict()}


def _paired(key: str | None, got: Input, want: Input) -> Pair:
    shapes = [format_shape(side.layout.shape) for side in (got, want)]
    problem = None if shapes[0] == shapes[1] else f"has shape {shapes[0]}, not {shapes[1]}"
    return Pair(key, got, want, problem)
