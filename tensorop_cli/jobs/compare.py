"""Two tensors, or two containers key by key."""

from collections.abc import Iterator
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tensorop_cli.check.compare import Comparison
from tensorop_cli.check.plot import MOST_PANELS, Panel, check_plot, plot
from tensorop_cli.check.reordering import permutation_of
from tensorop_cli.check.results import Figures
from tensorop_cli.check.rows import squeezed
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.packed import PackedList
from tensorop_cli.core.progress import Progress, part_of
from tensorop_cli.core.records import Record
from tensorop_cli.core.renames import renamed_keys
from tensorop_cli.core.text import format_list, format_shape, plural
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.jobs.job import CompareJob, open_source, with_values
from tensorop_cli.jobs.result import Described, Result, result
from tensorop_cli.store.reader import Input, Listing, Reader

_MOST_NAMED = 5
_MOST_SEARCHED = 64
"""After so many tensors that are no permutation, the rest are not searched for one."""


class ComparedPair(NamedTuple):
    """`key` is None for two lone tensors. `problem` is a mismatch that is not in the values."""

    key: str | None
    got: Described | None
    want: Described | None
    problem: str | None
    figures: Figures | None
    relative_l2: float | None = None
    permutation: str | None = None
    """How got holds the same rows or columns in another order."""

    @property
    def match(self) -> bool:
        return not self.problem and self.figures is not None and not self.figures.mismatches

    def fields(self) -> Record:
        fields = {**self._asdict(), "match": self.match}
        return fields | (figures._asdict() if (figures := fields.pop("figures")) else {})


class Compared(NamedTuple):
    got: str
    want: str
    match: bool
    tensors: PackedList[ComparedPair]
    skipped: list[str]
    plot: str | None
    timing: dict[str, float]


def run_compare(job: CompareJob, progress: Progress | None = None) -> Result[Compared]:
    start, done, searched = perf_counter(), 0, 0
    got_ref = job.got if isinstance(job.got, str) else "got"
    want_ref = job.want if isinstance(job.want, str) else "want"
    if job.plot is not None:
        check_plot(job.plot, job.force)
    with Reader(job.settings.memory) as reader, np.errstate(all="ignore"):
        pairing, compared, match = _Pairing(job, reader), PackedList[ComparedPair](), True
        empty: list[str] = []
        for pair in pairing:
            figures = distance = order = None
            if pair.is_comparable:
                with Runtime(job.settings) as runtime:
                    comparison = pair.comparison(job, runtime)
                    runtime.progress = part_of(progress, done, comparison.size, pairing.elements)
                    (figures, distance), done = comparison.figures(), done + comparison.size
                if figures.mismatches and searched < _MOST_SEARCHED and (distance or 0) > 0.2:
                    assert pair.got and pair.want
                    order = permutation_of(with_values(pair.got), with_values(pair.want))
                    searched += order is None
            got, want = (Described.of(side) if side else None for side in (pair.got, pair.want))
            compared.append(
                each := ComparedPair(pair.key, got, want, pair.problem, figures, distance, order)
            )
            match &= each.match
            if each.match and figures and not figures.elements:
                empty.append(pair.key or "")
        if len(empty) == len(compared):
            raise InputError(
                f"{got_ref} and {want_ref} hold no values, so there is nothing to compare",
                "See that the tensors were filled before they were saved.",
            )
        warnings = list(pairing.warnings)
        if empty:
            warnings.append(f"empty, so only their shapes were compared: {_some(empty)}")
        drawn = job.plot if job.plot and _draw(job.plot, job, pairing, compared, warnings) else None
    timing = {"total_s": perf_counter() - start}
    found = Compared(got_ref, want_ref, match, compared, pairing.skipped, drawn, timing)
    return result("compare", found, warnings, match)


class _Pair(NamedTuple):
    key: str | None
    got: Input | None
    want: Input | None
    problem: str | None = None

    @property
    def is_comparable(self) -> bool:
        """Whether the shapes are the same, but for axes of size 1."""
        shapes = [
            side.tensor.layout.shape for side in (self.got, self.want) if side and side.tensor
        ]
        return len(shapes) == 2 and squeezed(shapes[0]) == squeezed(shapes[1])

    def comparison(self, job: CompareJob, runtime: Runtime) -> Comparison:
        assert self.got and self.want
        return Comparison(with_values(self.got), with_values(self.want), job.tolerance, runtime)


class _Pairing:
    """Opens each pair only when it is reached, so that a container may hold any number."""

    def __init__(self, job: CompareJob, reader: Reader) -> None:
        self.warnings: dict[str, None] = {}
        self.skipped: list[str] = []
        self._lone: _Pair | None = None
        got, want = (reader.listing(s) if isinstance(s, str) else None for s in (job.got, job.want))
        if got is not None and want is not None:
            self._by_key(job, got, want)
            return
        sides = open_source(job.got, "got", reader), open_source(job.want, "want", reader)
        if job.renames:
            raise InputError("--rename pairs the keys of two containers, and these are tensors")
        _, self.elements = (with_values(side).layout.size for side in sides)
        self._lone, self._keys = _paired(None, *sides), [""]

    def __iter__(self) -> Iterator[_Pair]:
        for pair in map(self.__getitem__, self._keys):
            for side in filter(None, (pair.got, pair.want)):
                self.warnings |= dict.fromkeys(side.warnings)
            yield pair

    def __getitem__(self, key: str) -> _Pair:
        if self._lone:
            return self._lone
        sides = [(listing, entries.get(key)) for listing, entries in self._sides]
        untyped = all(entry and entry.layout and entry.problem for _, entry in sides)
        if untyped:
            self.warnings[f"{key} has no dtype in either file: its bits are compared"] = None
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
        return _paired(key, got, want) if got and want else _Pair(key, got, want, problem)

    def _by_key(self, job: CompareJob, got: Listing, want: Listing) -> None:
        gots, wants = (
            {entry.key.removeprefix(each.group): entry for entry in each.entries}
            for each in (got, want)
        )
        if job.renames:
            names, unused = renamed_keys(gots, job.renames)
            gots = {new: gots[old] for new, old in names.items()}
            self.warnings |= {f"--rename {rule} fits no key of {got.path}": None for rule in unused}
        if {got.container.format, want.container.format} != {"ONNX"}:
            gots, wants = self._needed(got.path, gots, wants), self._needed(want.path, wants, gots)
        self._sides = (got, gots), (want, wants)
        self.elements = sum(entry.layout.size for entry in wants.values() if entry.layout)
        first, second = (wants, gots) if want.container.records_order else (gots, wants)
        keys = chain(first, (key for key in second if key not in first))
        is_recorded = got.container.records_order or want.container.records_order
        self._keys = []
        for key in keys if is_recorded else sorted(keys, key=natural_key):
            entries = gots.get(key), wants.get(key)
            is_other = all(each and not each.layout and not each.is_broken for each in entries)
            (self.skipped if is_other else self._keys).append(key)
        if not self._keys:
            raise InputError(
                f"neither {got.path} nor {want.path} holds a tensor to compare",
                "tensorop inspect lists what they do hold.",
            )
        if self.skipped:
            self.warnings[f"not arrays of numbers, so not compared: {_some(self.skipped)}"] = None

    def _needed(
        self, path: str, own: dict[str, Entry], other: dict[str, Entry]
    ) -> dict[str, Entry]:
        """Without a second form of the weights, or a graph's settings, if the other has none."""
        alone = [key for key, entry in own.items() if entry.is_optional and key not in other]
        if not alone or any(entry.is_optional for entry in other.values()):
            return own
        self.warnings[f"only {path} has these, so they are not compared: {_some(alone)}"] = None
        return {key: entry for key, entry in own.items() if key in other or not entry.is_optional}


def _some(keys: list[str]) -> str:
    more = len(keys) - _MOST_NAMED
    return format_list(keys[:_MOST_NAMED] + [plural(more, "other")] * (more > 0))


def _paired(key: str | None, got: Input, want: Input) -> _Pair:
    shapes = [format_shape(side.layout.shape) for side in (got, want)]
    problem = None if shapes[0] == shapes[1] else f"has shape {shapes[0]}, not {shapes[1]}"
    return _Pair(key, got, want, problem)


def _draw(
    path: str,
    job: CompareJob,
    pairing: _Pairing,
    compared: PackedList[ComparedPair],
    warnings: list[str],
) -> bool:
    drawable = PackedList(each for each in compared if each.figures and each.figures.elements)
    drawn = PackedList(each for each in drawable if not each.match) or drawable
    if not drawn:
        warnings.append(f"{path} was not drawn: no values were compared")
        return False
    if len(drawn) > MOST_PANELS:
        warnings.append(f"{path} shows {MOST_PANELS} of {len(drawn):,} tensors")
    with Runtime(job.settings) as runtime:
        panels = []
        for key, got, want, *_ in islice(drawn, MOST_PANELS):
            assert got and want
            title = key or f"{got.ref} against {want.ref}"
            panels.append(Panel(title, pairing[key or ""].comparison(job, runtime)))
        plot(path, panels)
    return True
