"""Every tensor of an ONNX model, wherever it lies, and its key.

An initialiser or a Constant node has its value's name, and any other attribute `OUTPUT/ATTRIBUTE`.
That also starts the keys of a subgraph, as `DOMAIN.NAME` starts those of a function.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK
from tensorop_cli.formats.base.source import Source
from tensorop_cli.formats.onnx.protobuf import BYTES, VARINT, Field, damaged, fields
from tensorop_cli.tensors.tensor import HostArray

# Field numbers, from onnx.proto: of a model, a graph, a function, a node, an attribute, a tensor.
_IR_VERSION, _GRAPH, _TRAINING, _FUNCTION = 1, 7, 20, 25
_NODE, _INITIALISER, _SPARSE_INITIALISER = 1, 5, 15
_FUNCTION_NAMES, _FUNCTION_NODE, _FUNCTION_DEFAULT = (10, 1, 13), 7, 11
_OUTPUT, _OP_TYPE, _ATTRIBUTE, _DOMAIN = 2, 4, 5, 7
_LABEL, _FLOAT, _INT, _FLOATS, _INTS, _KIND, _REFERENCE = 1, 2, 3, 7, 8, 20, 21
_TENSORS, _GRAPHS, _SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)
_DIMS, _DATA_TYPE, SEGMENT, _NAME, RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14

_FIELD_OF_KIND = {1: _FLOAT, 2: _INT, 6: _FLOATS, 7: _INTS}
_DOMAINS_WITH_SETTINGS = ("", "ai.onnx", "com.microsoft")
"""Their ops' numbers are settings, such as an axis. Others keep weights so, as ai.onnx.ml does."""
_MAX_DEPTH = 64


@dataclass(slots=True)
class Proto:
    """A TensorProto. A repeated field may come in many parts, of which `last` has the last."""

    start: int
    end: int
    name: str = ""
    kind: int = 0
    dims: list[int] = field(default_factory=list)
    last: dict[int, range] = field(default_factory=dict)
    nbytes: dict[int, int] = field(default_factory=dict)
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False


@dataclass(slots=True)
class Sparse:
    values: Proto
    indices: Proto
    dims: list[int]


Stored = Proto | Sparse | HostArray
_Found = Iterator[tuple[str, Stored]]


@dataclass(slots=True)
class Index:
    tensors: dict[str, Stored]
    initialisers: set[str]
    """The main graph's. They come first."""


def read_index(source: Source) -> Index:
    """A lone tensor has the empty key."""
    parts, has_version, size = defaultdict(list), False, source.size or 0
    for each in fields(source, 0, size):
        if (each.number, each.wire) == (_DATA_TYPE, VARINT):  # A model has text there.
            return Index({"": _proto(each._replace(start=0, end=size))}, {""})
        has_version |= (each.number, each.wire) == (_IR_VERSION, VARINT)
        if each.wire == BYTES:
            parts[each.number].append(each)
    if not (parts[_GRAPH] and has_version):
        raise InputError(f"{source.name} is neither an ONNX model nor an ONNX tensor")
    tensors: dict[str, Stored] = {}
    for name, stored in (each for graph in parts[_GRAPH] for each in _initialisers(graph)):
        if not name or tensors.setdefault(name, stored) is not stored:
            raise damaged(source, f"an initialiser has no name of its own ({name!r})")
    initialisers = set(tensors)
    for key, stored in _beyond_initialisers(parts):
        while not key or key in tensors:
            key = f"{key}#{len(tensors)}"
        tensors[key] = stored
    return Index(tensors, initialisers)


def _beyond_initialisers(model: dict[int, list[Field]]) -> _Found:
    for graph in model[_GRAPH]:
        yield from _in_nodes(_messages(graph)[_NODE], 0)
    for function in map(_messages, model[_FUNCTION]):
        name = ".".join(filter(None, (_text(function[n]) for n in _FUNCTION_NAMES)))
        yield from _under(name, _in_nodes(function[_FUNCTION_NODE], 0))
        for default in function[_FUNCTION_DEFAULT]:
            yield from _under(name, _in_attribute(default, True, 0))
    for number, training in enumerate(map(_messages, model[_TRAINING])):
        for label, graphs in (("initialization", training[1]), ("algorithm", training[2])):
            for graph in graphs:
                yield from _under(f"training_info/{number}/{label}", _in_graph(graph, 0))


def _in_graph(graph: Field, depth: int) -> _Found:
    if depth > _MAX_DEPTH:
        raise InputError(f"{graph.source.name} nests graphs past the limit of {_MAX_DEPTH}")
    yield from _initialisers(graph)
    yield from _in_nodes(_messages(graph)[_NODE], depth)


def _initialisers(graph: Field) -> _Found:
    for each in graph.fields():
        if (each.number, each.wire) == (_INITIALISER, BYTES):
            yield (proto := _proto(each)).name, proto
        elif (each.number, each.wire) == (_SPARSE_INITIALISER, BYTES):
            yield (sparse := _sparse(each)).values.name, sparse


def _in_nodes(nodes: Iterable[Field], depth: int) -> _Found:
    for node in map(_messages, nodes):
        if not node[_ATTRIBUTE]:
            continue
        output = next(filter(None, map(Field.text, node[_OUTPUT])), "")
        is_constant = _text(node[_OP_TYPE]) == "Constant"
        has_weights = is_constant or _text(node[_DOMAIN]) not in _DOMAINS_WITH_SETTINGS
        for attribute in node[_ATTRIBUTE]:
            for label, stored in _in_attribute(attribute, has_weights, depth):
                yield output if is_constant else f"{output}/{label}", stored


def _in_attribute(attribute: Field, has_weights: bool, depth: int) -> _Found:
    label, held, numbers, messages = "", 0, bytearray(), defaultdict(list)
    for each in attribute.fields():
        if each.number == _LABEL:
            label = each.text()
        elif each.number == _REFERENCE and each.text():
            return  # The node that calls the function has the value.
        elif each.number == _KIND:
            held = _FIELD_OF_KIND.get(each.integer, 0)
        elif each.number in (_FLOAT, _FLOATS):
            held = each.number
            numbers += b"".join(each.blocks())
        elif each.number in (_INT, _INTS) and has_weights:
            held = each.number
            numbers += b"".join(part.astype("<u8").tobytes() for part in each.varints())
        elif each.wire == BYTES and each.number in (*_TENSORS, *_GRAPHS, *_SPARSE_TENSORS):
            messages[each.number].append(each)
    if held == _FLOATS or (held and has_weights):
        dtype = np.dtype("<f4" if held in (_FLOAT, _FLOATS) else "<i8")
        values = np.frombuffer(bytes(numbers), dtype, len(numbers) // dtype.itemsize)
        # Some writers leave a lone zero out.
        lone = values[-1:].reshape(()) if values.size else np.zeros((), dtype)
        yield label, values if held in (_FLOATS, _INTS) else lone
    for number, parts in messages.items():
        is_list = number in (_TENSORS[1], _GRAPHS[1], _SPARSE_TENSORS[1])
        for position, part in enumerate(parts):
            key = f"{label}/{position}" if is_list else label
            if number in _GRAPHS:
                yield from _under(key, _in_graph(part, depth + 1))
            else:
                yield key, _proto(part) if number in _TENSORS else _sparse(part)


def _proto(message: Field) -> Proto:
    proto = Proto(message.start, message.end)
    for each in message.fields():
        if each.number == _DIMS:
            proto.dims = _with_dims(proto.dims, each)
        elif each.number == _DATA_TYPE:
            proto.kind = each.integer
        elif each.number == _NAME:
            proto.name = each.text()
        elif each.number == _LOCATION:
            proto.is_external = each.integer == 1
        elif each.number == _EXTERNAL:
            pair = _messages(each)
            proto.external[_text(pair[1])] = _text(pair[2])
        elif each.number < _EXTERNAL:
            before = 0 if each.number == RAW else proto.nbytes.get(each.number, 0)
            proto.last[each.number] = range(each.start, each.end)
            proto.nbytes[each.number] = before + each.end - each.start
    return proto


def _sparse(message: Field) -> Sparse:
    sparse = Sparse(Proto(0, 0), Proto(0, 0), [])
    for each in message.fields():
        if each.number == 1:
            sparse.values = _proto(each)
        elif each.number == 2:
            sparse.indices = _proto(each)
        elif each.number == 3:
            sparse.dims = _with_dims(sparse.dims, each)
    return sparse


def _with_dims(dims: list[int], more: Field) -> list[int]:
    """No more than it takes to refuse the tensor."""
    return [*dims, *map(int, next(more.varints(), ())[: MAX_RANK + 1])][: MAX_RANK + 1]


def _messages(message: Field) -> dict[int, list[Field]]:
    """Its fields that hold a message or text, by their numbers."""
    found = defaultdict(list)
    for each in message.fields():
        if each.wire == BYTES:
            found[each.number].append(each)
    return found


def _text(parts: list[Field]) -> str:
    return parts[-1].text() if parts else ""


def _under(group: str, found: _Found) -> _Found:
    return ((f"{group}/{key}", stored) for key, stored in found)
