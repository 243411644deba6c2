"""Reading a trace's calls. Their tensors are opened when they are used."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import h5py

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import plural
from tensorop_cli.formats.hdf5.files import LIBRARY_ERRORS, decode, open_file, reason
from tensorop_cli.jobs.job import with_values
from tensorop_cli.ops import OPS
from tensorop_cli.store.reader import Reader
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.trace import (
    VERSION,
    VERSION_ATTRIBUTE,
    LayerCall,
    LayerOp,
    Recorded,
    Trace,
)

_ROLES = ("inputs", "outputs", "weights", "corners")
_DEEPEST = 100
_KEPT_OPEN = 64


def read_trace(path: str, reader: Reader) -> Trace | None:
    """None if the file is something else."""
    if not h5py.is_hdf5(path):
        return None
    file = reader.enter_context(open_file(path))
    try:
        if VERSION_ATTRIBUTE not in file.attrs:
            return None
        _refuse_unfit(path, file)
        unseen = _text(file.attrs.get("unseen", "")).splitlines()
        trace = Trace(path, [], [], warnings=[f"in {path}, {each}" for each in unseen])
        depths, opening = list[int](), lru_cache(_KEPT_OPEN)(partial(_open, reader))
        for number, name in enumerate(sorted(file["calls"], key=int)):
            group = file["calls"][name]
            attributes = dict(group.attrs)
            parent = int(attributes.get("parent", -1))
            if int(name) != number or parent >= number:
                raise ValueError(f"call {name} or its parent is out of order")
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
            if depths[-1] > _DEEPEST:
                raise InputError(f"{path} nests calls past the limit of {_DEEPEST}")
            trace.calls.append(call := _call(path, opening, group, attributes))
            (trace.calls[parent].children if parent >= 0 else trace.top).append(call)
    except InputError:
        raise
    except (*LIBRARY_ERRORS, AttributeError) as error:
        raise InputError(f"{path} is a damaged trace: {reason(error)}") from None
    return trace


def _refuse_unfit(path: str, file: Any) -> None:
    if (version := int(file.attrs[VERSION_ATTRIBUTE])) != VERSION:
        raise InputError(
            f"{path} is a trace of version {version}, and this tensorop reads version {VERSION}"
        )
    held, written = len(file.get("calls", ())), file.attrs.get("calls")
    if written != held:
        of = "its writer never finished" if written is None else f"{written} were written"
        message = f"{path} is truncated: it holds {plural(held, 'call')}, and {of}"
        raise InputError(message, "Capture the run again.")


def _call(
    path: str, opening: Callable[[str], Tensor], group: Any, attributes: dict[str, Any]
) -> LayerCall:
    call = LayerCall(_text(attributes["layer"]), _text(attributes.get("kind", "")))
    call.returned = _text(attributes.get("returned", ""))
    call.arguments = dict(json.loads(_text(attributes.get("arguments", "{}"))))
    call.objects = _text(attributes.get("objects", "")).split()
    if "op" in attributes:
        if (op := _text(attributes["op"])) not in OPS:
            raise ValueError(f"{call.layer} has the op {op!r}, which tensorop does not know")
        params = dict(json.loads(_text(attributes.get("params", "{}"))))
        by_name, is_stock = (bool(attributes.get(name)) for name in ("by_name", "is_stock"))
        settings = _text(attributes["settings"]) if "settings" in attributes else None
        call.computes = LayerOp(OPS[op], params, by_name, settings, is_stock)
    for role in set(_ROLES).intersection(group):
        members, file = group[role], group.file
        for name in members:
            key, link = f"{members.name}/{name}", members.id.links.get_info(name.encode())
            identity = link.u if link.type == h5py.h5l.TYPE_HARD else key
            opened, strides = partial(opening, f"{path}:{key}"), partial(_strides, file, key)
            getattr(call, role)[name] = Recorded(identity, opened, strides)
    if call.computes and not call.inputs:
        raise ValueError(f"{call.layer} has an op and no input")
    return call


def _open(reader: Reader, ref: str) -> Tensor:
    return with_values(reader.open(ref))


def _strides(file: Any, key: str) -> Shape | None:
    strides = file[key].attrs.get("strides")
    return None if strides is None else tuple(map(int, strides))


def _text(value: Any) -> str:
    return decode(value) if isinstance(value, bytes) else str(value)
