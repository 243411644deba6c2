"""A virtual dataset with more source files than may be open at once.

HDF5 keeps each source open until the dataset closes, and gives zeros for one that it cannot open.
"""

import resource
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from h5py import h5s

from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.formats.hdf5.sources import count_source_files
from tensorop_cli.tensors.chunked import ChunkedStorage, Selection
from tensorop_cli.tensors.tensor import HostArray

_lock = threading.Lock()


def sources_at_once(dataset: Any, name: str) -> int | None:
    """None if all of them may be open together."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    files, plist = count_source_files(dataset), dataset.get_create_plist()
    if limit == resource.RLIM_INFINITY or files <= limit // 4:
        return None
    if files <= plist.get_virtual_count():
        return max(1, limit // 8)
    if files <= limit // 2 - 8:  # Two such datasets may be compared.
        return None
    raise MachineError(
        f"{name} is virtual, over a series of {files:,} files that must all be open at once",
        f"Allow more than {limit:,} open files, as with ulimit -n {4 * files}.",
    )


class FewSourcesAtOnce(ChunkedStorage):
    """`reopen` gives the storage of a newly opened dataset, whose sources close with it."""

    def __init__(self, dataset: Any, reopen: Callable[[], ChunkedStorage], most: int) -> None:
        super().__init__(dataset.shape, dataset.shape)
        plist = dataset.get_create_plist()
        self._parts = [plist.get_virtual_vspace(n) for n in range(plist.get_virtual_count())]
        self._reopen, self._most = reopen, most

    def grain(self, layout: Layout) -> Shape | None:
        return None

    def read_selection(self, selection: Selection, out: HostArray) -> None:
        box = [range(size)[part] for size, part in zip(self.shape, selection, strict=True)]
        with _lock:
            self._read(box, _meeting(self._parts, box), out)

    def _read(self, box: list[range], parts: list[Any], out: HostArray) -> None:
        if len(parts) <= self._most or out.size == 1:
            values = np.empty(out.shape, out.dtype)
            self._reopen().read_selection(
                tuple(slice(r.start, r.stop, r.step) for r in box), values
            )
            out[...] = values
            return
        # The cut that leaves the fewest sources on its two sides.
        cuts = [list(_halves(box, parts, out, axis)) for axis in range(out.ndim) if box[axis][1:]]
        for half in min(cuts, key=lambda halves: sum(len(each[1]) for each in halves)):
            self._read(*half)

    def write_selection(self, selection: Selection, values: HostArray) -> None:
        raise TypeError("an input is read-only")


def _halves(
    box: list[range], parts: list[Any], out: HostArray, axis: int
) -> Iterator[tuple[list[range], list[Any], HostArray]]:
    middle = len(box[axis]) // 2
    for side in (slice(middle), slice(middle, None)):
        half = [*box[:axis], box[axis][side], *box[axis + 1 :]]
        yield half, _meeting(parts, half), out[(slice(None),) * axis + (side,)]


def _meeting(parts: list[Any], box: list[range]) -> list[Any]:
    """Those of the sources' selections that share an element with the box."""
    slab = tuple(zip(*((each.start, len(each), each.step) for each in box), strict=True))

    def meets(part: Any) -> bool:
        (shared := part.copy()).select_hyperslab(*slab, op=h5s.SELECT_AND)
        return bool(shared.get_select_npoints())

    return list(filter(meets, parts))
