"""What a container holds, or how one tensor lies in its storage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorop_cli.check.results import Risks, Statistics
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.progress import Progress, part_of
from tensorop_cli.core.records import Record
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.jobs.geometry import StorageGeometry, geometry_of
from tensorop_cli.jobs.job import InspectJob
from tensorop_cli.jobs.result import Result, layout_fields, result
from tensorop_cli.store.reader import Input, Listing, Reader

_shared_layout_fields = lru_cache(maxsize=256)(layout_fields)


class InspectedTensor(NamedTuple):
    ref: str
    layout: AnyLayout
    view: bool
    entry: Entry | None
    geometry: StorageGeometry | None = None
    stats: Statistics | None = None
    risk: Risks | None = None
    unread: str | None = None
    """Why its values could not be read."""

    def fields(self) -> Record:
        fields = {"ref": self.ref, **_shared_layout_fields(self.layout), "view": self.view}
        fields |= self.geometry._asdict() if self.geometry else {}
        if entry := self.entry:
            fields["key"] = entry.key or None
            for name in ("storage", "chunks", "filters", "big_endian", "link", "warnings"):
                fields[name] = getattr(entry, name)
        values = {"stats": self.stats, "risk": self.risk, "unread": self.unread}
        return fields | {name: each for name, each in values.items() if each}


class OtherItem(NamedTuple):
    """A thing in a container that is not a tensor."""

    ref: str
    entry: Entry

    def fields(self) -> Record:
        entry = self.entry
        shape = entry.layout and entry.layout.shape
        return {
            "ref": self.ref,
            "key": entry.key,
            "what": entry.problem,
            "shape": shape,
            "link": entry.link,
        }


class InspectedSource(NamedTuple):
    """What one reference names. `kind` is container, tensor or layout."""

    ref: str
    kind: str
    path: str | None
    format: str | None
    items: Sequence[InspectedTensor | OtherItem]

    @property
    def tensors(self) -> list[InspectedTensor]:
        return [each for each in self.items if isinstance(each, InspectedTensor)]

    @property
    def others(self) -> list[OtherItem]:
        return [each for each in self.items if isinstance(each, OtherItem)]


class Inspected(NamedTuple):
    sources: list[InspectedSource]

    def fields(self) -> Record:
        numbered = list(enumerate(self.sources))
        tensors = [t.fields() | {"source": n} for n, each in numbered for t in each.tensors]
        return {
            "resolved": all(tensor["bytes"] is not None for tensor in tensors),
            "sources": [dict(zip(each._fields[:4], each, strict=False)) for each in self.sources],
            "tensors": tensors,
            "others": [o.fields() | {"source": n} for n, each in numbered for o in each.others],
        }


def run_inspect(job: InspectJob, progress: Progress | None = None) -> Result[Inspected]:
    sources, warnings = [], list[str]()
    for ref in job.reads:
        # A shell pattern can name more files than a process may hold open.
        with Reader(job.settings.memory) as reader:
            if listing := reader.listing(ref):
                sources.append(_container(job, ref, listing, progress, warnings))
                continue
            opened = reader.open(ref)
            layout, kind = opened.layout, "layout" if opened.tensor is None else "tensor"
            tensor = InspectedTensor(ref, layout, opened.view, opened.entry, geometry_of(layout))
            if job.stats or job.risk:
                tensor = _with_values(job, tensor, opened, progress)
            sources.append(InspectedSource(ref, kind, opened.path, opened.format, [tensor]))
            warnings += opened.warnings
    return result("inspect", Inspected(sources), warnings)


def _container(
    job: InspectJob, ref: str, listing: Listing, progress: Progress | None, warnings: list[str]
) -> InspectedSource:
    items = [
        InspectedTensor(listing.ref(entry), entry.layout, False, entry)
        if entry.layout is not None and entry.problem is None
        else OtherItem(listing.ref(entry), entry)
        for entry in listing.entries
    ]
    source = InspectedSource(ref, "container", listing.path, listing.container.format, items)
    warnings += _distinct_warnings(source.tensors)
    if not (job.stats or job.risk):
        return source
    done, total = 0, sum(each.layout.nbytes for each in listing.entries if each.layout)
    for index, tensor in enumerate(items):
        if isinstance(tensor, OtherItem):
            continue
        assert tensor.entry is not None and isinstance(tensor.layout, Layout)
        try:
            opened, own = (
                listing.open(tensor.entry),
                part_of(progress, done, tensor.layout.nbytes, total),
            )
            items[index] = _with_values(job, tensor, opened, own)
            warnings += opened.warnings[len(tensor.entry.warnings) :]
        except InputError as error:
            # One damaged tensor must not hide the rest.
            items[index] = tensor._replace(unread=error.message)
            warnings.append(error.message)
        done += tensor.layout.nbytes
    return source


def _distinct_warnings(tensors: list[InspectedTensor]) -> Iterator[str]:
    """Each once, however many tensors share it."""
    refs = defaultdict(list)
    for tensor in tensors:
        for text in tensor.entry.warnings if tensor.entry else ():
            refs[text].append(tensor.ref)
    for text, (first, *rest) in refs.items():
        yield f"{first} {text}" + (f" (likewise {len(rest):,} more)" if rest else "")


def _with_values(
    job: InspectJob, found: InspectedTensor, opened: Input, progress: Progress | None
) -> InspectedTensor:
    if opened.tensor is None:
        raise InputError(
            f"{opened.ref} is a layout with no data, so there are no values to read",
            f"Name a file, or leave out {'--stats' if job.stats else '--risk'}.",
        )
    from tensorop_cli.check.statistics import summarise
    from tensorop_cli.engine.runtime import Runtime

    opened.tensor.storage.fetch()
    with Runtime(job.settings, progress=progress) as runtime:
        if job.stats:
            found = found._replace(stats=summarise(opened.tensor, runtime))
        if job.risk:
            from tensorop_cli.check.risk import assess

            found = found._replace(risk=assess(opened.tensor, job.risk, runtime))
    return found
