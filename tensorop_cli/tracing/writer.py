"""Writing a trace as the model runs. docs/traces.md has the layout."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.records import as_record
from tensorop_cli.formats.base.output import flush
from tensorop_cli.formats.base.staging import Stagings, remove
from tensorop_cli.formats.hdf5.datatypes import has_type, make_type
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.flat import write_error
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.trace import VERSION, VERSION_ATTRIBUTE

_CORNER = 32
_LONGEST_VECTOR = 1 << 14


class _StagedFile(io.FileIO):
    """Keeps a failed write from HDF5, which could then close nothing, and crashes at exit."""

    def __init__(self, path: str, shown: str) -> None:
        super().__init__(path, "x+")
        self._shown = shown
        self.failure: MachineError | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data)
        with self._noting_failure():
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self.failure:
            raise self.failure

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or write_error(self._shown, error)


class TraceWriter:
    def __init__(self, file: Any, staged: _StagedFile) -> None:
        self._file, self._calls, self._staged = file, file.create_group("calls"), staged
        self._stored: dict[bytes, bytes] = {}
        self.count = 0

    @property
    def has_failed(self) -> bool:
        return self._staged.failure is not None

    def begin(self, layer: str, kind: str, parent: int | None) -> int:
        """Gives the call's number."""
        self._staged.check()
        attributes = self._calls.create_group(f"{self.count:06}").attrs
        attributes.update({"layer": layer, "kind": kind})
        if parent is not None:
            attributes["parent"] = parent
        self.count += 1
        return self.count - 1

    def note(self, call: int, **attributes: str | int) -> None:
        self._calls[f"{call:06}"].attrs.update(attributes)

    def note_unseen(self, sentences: Sequence[str]) -> None:
        self._file.attrs["unseen"] = "\n".join(sentences)

    def describe(self, call: int, step: Step) -> None:
        """The step's side inputs are tensors."""
        params = {**step.params, "like": step.like}
        given = {name: each for name, each in params.items() if each is not None}
        self.note(call, op=step.op.name, params=json.dumps(as_record(given)))
        self.put(call, "weights", step.inputs)

    def put(self, call: int, role: str, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            group = self._calls.create_group(f"{call:06}/{role}", track_order=True)
            for name, tensor in tensors.items():
                self._store(group, name.replace("/", "_").lstrip(".") or "_", tensor)
                self._staged.check()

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
    with ExitStack() as stack:
        with _writing(path):
            name = stack.enter_context(Stagings()).beside(target).new_path()
            stack.callback(remove, name)
            staged = stack.enter_context(_StagedFile(name, path))
        with h5py.File(staged, "w") as file:
            file.attrs[VERSION_ATTRIBUTE] = VERSION
            yield (writer := TraceWriter(file, staged))
            staged.check()
            file.attrs["calls"] = writer.count
        staged.check()
        if not writer.count:
            raise InputError(f"{path} was not written: the model did not run")
        with _writing(path):
            flush(name)
            os.replace(name, target)


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from None
