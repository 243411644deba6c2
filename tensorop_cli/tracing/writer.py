"""Writing a trace as the model runs. docs/traces.md has the layout."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.records import as_record
from tensorop_cli.formats.base.output import flush
from tensorop_cli.formats.base.staging import Stagings, remove
from tensorop_cli.formats.hdf5.datatypes import has_type, make_type
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.trace import VERSION, VERSION_ATTRIBUTE

_CORNER = 32
_LONGEST_VECTOR = 1 << 14


class TraceWriter:
    def __init__(self, file: Any) -> None:
        self._file, self._calls = file, file.create_group("calls")
        self._stored: dict[bytes, bytes] = {}
        self.count = 0

    def begin(self, layer: str, kind: str, parent: int | None) -> int:
        """Gives the call's number."""
        attributes = self._calls.create_group(f"{self.count:06}").attrs
        attributes.update({"layer": layer, "kind": kind})
        if parent is not None:
            attributes["parent"] = parent
        self.count += 1
        return self.count - 1

    def describe(self, call: int, step: Step, by_name: bool) -> None:
        """The step's side inputs are tensors."""
        params = {**step.params, "like": step.like}
        given = {name: each for name, each in params.items() if each is not None}
        attributes = self._calls[f"{call:06}"].attrs
        attributes.update({"op": step.op.name, "params": json.dumps(as_record(given))})
        if by_name:
            attributes["by_name"] = 1
        self.put(call, "weights", step.inputs)

    def put(self, call: int, role: str, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            group = self._calls.create_group(f"{call:06}/{role}", track_order=True)
            for name, tensor in tensors.items():
                self._store(group, name.replace("/", "_").lstrip(".") or "_", tensor)

    def _store(self, group: Any, name: str, tensor: Tensor) -> None:
        """One that was stored before becomes a link, which also shows where a value came from."""
        layout, values = tensor.layout, tensor.load()
        digest = hashlib.sha1(repr(layout._replace(offset=0)).encode(), usedforsecurity=False)
        digest.update(values.reshape(-1).view(np.uint8).data)
        if first := self._stored.get(digest.digest()):
            group.id.links.create_hard(name.encode(), self._file.id, first)
            return
        stored = make_type(layout.dtype) if has_type(layout.dtype) else None
        if stored is None:
            group.create_dataset(name, data=values).attrs["dtype"] = layout.dtype.name
        else:
            dataset = h5d.create(group.id, name.encode(), stored, h5s.create_simple(layout.shape))
            dataset.write(h5s.ALL, h5s.ALL, values, stored)
        if not layout.contiguous:
            group[name].attrs["strides"] = layout.strides
        self._stored[digest.digest()] = f"{group.name}/{name}".encode()


def corner_of(weight: Any) -> Any:
    """The part of an array that a trace keeps of a weight that no op needs."""
    rank = len(weight.shape)
    return weight[(slice(_LONGEST_VECTOR if rank == 1 else _CORNER),) * rank + (...,)]


@contextmanager
def write_trace(path: str) -> Iterator[TraceWriter]:
    """The file appears, or replaces another, only when the block ends without an error."""
    target = os.path.realpath(path)
    if not os.path.isdir(os.path.dirname(target)) or (
        os.path.exists(target) and not os.path.isfile(target)
    ):
        raise InputError(f"cannot write {path}", "Name a file in a folder that exists.")
    with Stagings() as stagings:
        staged = stagings.beside(target).new_path()
        try:
            with h5py.File(staged, "w") as file:
                file.attrs[VERSION_ATTRIBUTE] = VERSION
                yield (writer := TraceWriter(file))
                file.attrs["calls"] = writer.count
            if not writer.count:
                raise InputError(f"{path} was not written: the model did not run")
            flush(staged)
            os.replace(staged, target)
        finally:
            remove(staged)
