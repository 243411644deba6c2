"""Recording an ONNX Runtime run, a few nodes at a time so that few values are held."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.formats.onnx.reading import external_path
from tensorop_cli.ops import find_op
from tensorop_cli.ops.foreign import ONNX_NODES, SKIP_NODES, recognise_node, recognise_skip_node
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.onnx_values import Value, recordable, result_of, value_of
from tensorop_cli.tracing.writer import TraceWriter, corner_of, write_trace

_NODES_AT_ONCE = 16
_STANDARD_DOMAINS = ("", "ai.onnx")
_REPLAYED = {*ONNX_NODES, *SKIP_NODES}


def record_onnx(path: str, inputs: Mapping[str, Tensor], output: str) -> int:
    """Gives the number of calls. The modules that an exporter's names show become calls too."""
    try:
        model = onnx.load(path, load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # Protobuf's and onnx's errors share no other base.
        raise InputError(f"{path} is not an ONNX model: {error}") from None
    if not model.graph.node:
        raise InputError(f"{path} is not an ONNX model: it has no nodes")
    _load_external_data(model, path)
    run = _Run(model, _feeds(model.graph, inputs))
    with write_trace(output) as writer:
        run.record(writer, "", range(len(run.nodes)), 0, None)
    return writer.count


class _Run:
    def __init__(self, model: Any, feeds: dict[str, Value]) -> None:
        self._model, self._values, self._feeds = model, dict(feeds), list(feeds)
        self._weights = {each.name: each for each in model.graph.initializer}
        versions = [e.version for e in model.opset_import if e.domain in _STANDARD_DOMAINS]
        self._opset = max(versions, default=0)
        self.nodes = []
        for node in _in_order(model.graph.node):
            is_constant = node.op_type == "Constant" and node.domain in _STANDARD_DOMAINS
            if is_constant and node.attribute[0].name == "value":
                self._weights[node.output[0]] = weight = node.attribute[0].t
                weight.name = node.output[0]
            else:
                self.nodes.append(node)
        self._reads = [list(_names_read(node)) for node in self.nodes]
        self._scopes = list(map(_modules_of, self.nodes))
        self._last_read = {name: at for at, names in enumerate(self._reads) for name in names}
        self._last_read |= {each.name: len(self.nodes) for each in model.graph.output}
        self._ran = 0

    def record(
        self, writer: TraceWriter, name: str, span: range, depth: int, parent: int | None
    ) -> None:
        """The module that the nodes in `span` make up, which lies within `depth` others."""
        call = writer.begin(name, "module", parent)
        made = dict.fromkeys(each for at in span for each in self.nodes[at].output)
        read = [each for at in span for each in self._reads[at]]
        outside = self._feeds if parent is None else [n for n in read if n not in made]
        self._run_through(span.start)
        writer.put(call, "inputs", self._tensors(outside))
        at = span.start
        while at < span.stop:
            module, end = self._scopes[at][depth : depth + 1], at + 1
            while module and end < span.stop and self._scopes[end][depth : depth + 1] == module:
                end += 1
            if module:
                self.record(writer, module[0], range(at, end), depth + 1, call)
            else:
                self._record_node(writer, at, call)
            at = end
        # The last value comes first, as the main output.
        results = [each for each in reversed(made) if self._last_read.get(each, 0) >= span.stop]
        declared = [each.name for each in self._model.graph.output]
        writer.put(call, "outputs", self._tensors(declared if parent is None else results))

    def _record_node(self, writer: TraceWriter, at: int, parent: int) -> None:
        self._run_through(at)
        node = self.nodes[at]
        call = writer.begin(node.name or node.output[0], node.op_type, parent)
        arrays = [self._array(name) for name in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        found = None
        if node.domain in _STANDARD_DOMAINS:
            found = recognise_node(node.op_type, attributes, arrays, len(node.output), self._opset)
        inputs = self._tensors(self._reads[at], by_position=True)
        if node.domain == "com.microsoft" and node.op_type in SKIP_NODES:
            found, total = recognise_skip_node(node.op_type, attributes, arrays)
            inputs = {"sum": recordable("sum", total), **inputs}
        writer.put(call, "inputs", inputs)
        if found and node.input[0] in self._values:
            step = Step.read(find_op(found.op), found.keywords)
            weights = {name: recordable(name, each) for name, each in step.inputs.items()}
            writer.describe(call, step._replace(inputs=weights))
        else:
            held = {n: a for n, a in enumerate(arrays) if node.input[n] in self._weights}
            corners = {f"input {n}": corner_of(a) for n, a in held.items() if _is_float(a)}
            writer.put(call, "corners", {n: recordable(n, a.copy()) for n, a in corners.items()})
        writer.put(call, "outputs", self._tensors(node.output, by_position=True))

    def _array(self, name: str) -> Any:
        if name in self._weights and name not in self._values:
            return numpy_helper.to_array(self._weights[name])
        return self._values[name].array if name in self._values else None

    def _tensors(self, names: Sequence[str], by_position: bool = False) -> dict[str, Tensor]:
        values = {str(n) if by_position else e: self._values.get(e) for n, e in enumerate(names)}
        return {n: recordable(n, e.array) for n, e in values.items() if e and e.array is not None}

    def _run_through(self, at: int) -> None:
        """Runs the next nodes as a model of their own, unless this one has run."""
        if at < self._ran:
            return
        self._values = {
            n: v
            for n, v in self._values.items()
            if self._last_read.get(n, -1) >= at or n in self._feeds
        }
        # Between float16 nodes the runtime passes on float32 values. A node that will be replayed
        # starts a part, so that it reads just what the trace holds.
        ahead = range(at + 1, min(at + _NODES_AT_ONCE, len(self.nodes)))
        self._ran = next((n for n in ahead if self.nodes[n].op_type in _REPLAYED), ahead.stop)
        nodes = self.nodes[at : self._ran]
        read = dict.fromkeys(name for names in self._reads[at : self._ran] for name in names)
        feeds = {name: self._values[name] for name in read if name in self._values}
        made = [name for node in nodes for name in node.output if name]
        graph = helper.make_graph(
            nodes,
            "part",
            [helper.make_value_info(name, each.type) for name, each in feeds.items()],
            list(map(helper.make_empty_tensor_value_info, made)),
            [self._weights[name] for name in read if name in self._weights and name not in feeds],
            sparse_initializer=[
                each for each in self._model.graph.sparse_initializer if each.values.name in read
            ],
        )
        whole = self._model
        part = helper.make_model(
            graph,
            ir_version=max(whole.ir_version, 4),
            opset_imports=whole.opset_import,
            functions=whole.functions,
        )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(
                part.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            given = {name: each.for_runtime for name, each in feeds.items()}
            results = session.run_with_ort_values(made, given)
        except Exception as error:  # Its errors share no other base.
            raise InputError(f"ONNX Runtime cannot run the model: {error}") from None
        for declared, each in zip(session.get_outputs(), results, strict=True):
            self._values[declared.name] = result_of(each, declared.type, feeds)


def _load_external_data(message: Any, path: str) -> None:
    """onnx refuses a file behind a link, and a cache of downloads holds only such files."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for each in [value] if hasattr(value, "ListFields") else value:
                    _load_external_data(each, path)
    elif message.data_location == message.EXTERNAL:
        place = {each.key: each.value for each in message.external_data}
        try:
            with open(external_path(path, place.get("location", "")), "rb") as file:
                file.seek(int(place.get("offset", 0)))
                message.raw_data = file.read(int(place.get("length", -1)))
        except (OSError, ValueError, InputError) as error:
            raise InputError(f"cannot read {message.name} of {path}: {error}") from None
        message.data_location = message.DEFAULT
        del message.external_data[:]


def _feeds(graph: Any, inputs: Mapping[str, Tensor]) -> dict[str, Value]:
    declared = {each.name: each.type.tensor_type for each in graph.input}
    optional = {each.name for each in graph.initializer}
    needed = [name for name in declared if name not in optional]
    hint = f"Give --input NAME=REF for {format_list(needed or ['no input'])}."
    if unknown := [name for name in inputs if name not in declared]:
        raise InputError(f"the model has no input {unknown[0]!r}", hint)
    if lacking := [name for name in needed if name not in inputs]:
        raise InputError(f"the model needs the input {lacking[0]!r}", hint)
    for name, (_, layout) in inputs.items():
        dtype = helper.tensor_dtype_to_np_dtype(declared[name].elem_type).name
        sizes = [
            each.dim_value if each.dim_value > 0 else None for each in declared[name].shape.dim
        ]
        shape = sizes if declared[name].HasField("shape") else list(layout.shape)
        fits = len(shape) == len(layout.shape) and all(
            size in (None, own) for size, own in zip(shape, layout.shape, strict=True)
        )
        if dtype != layout.dtype.name or not fits:
            raise InputError(
                f"--input {name} is {layout.dtype} {format_shape(layout.shape)}, "
                f"and the model takes {dtype} {format_shape(shape)}"
            )
    return {
        name: value_of(inputs[name].load().view(helper.tensor_dtype_to_np_dtype(each.elem_type)))
        for name, each in declared.items()
        if name in inputs
    }


def _is_float(array: Any) -> bool:
    return "float" in array.dtype.name


def _in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """The file's order, but for nodes that a converter put before those that they read."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    met = set[int]()
    for first in range(len(nodes)):
        waiting = [] if first in met else [first]
        while waiting:
            met.add(waiting[-1])
            needed = (makers.get(name, first) for name in _names_read(nodes[waiting[-1]]))
            if (earlier := next((at for at in needed if at not in met), None)) is None:
                yield nodes[waiting.pop()]
            else:
                waiting.append(earlier)


def _names_read(node: Any) -> Iterator[str]:
    """The graphs of If, Loop and Scan read outer values by name too."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            for inner in graph.node:
                yield from _names_read(inner)


def _modules_of(node: Any) -> list[str]:
    """The PyTorch modules that it lies in, outermost first, as either exporter records them."""
    for each in node.metadata_props:
        if each.key == "pkg.torch.onnx.name_scopes":
            return [name for name in ast.literal_eval(each.value)[:-1] if name]
    names, start, previous = list[str](), "", "\0"
    for part in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        # An item of a list repeats the list's name: /layer1/layer1.0/conv1/Conv.
        if names and not part.startswith(f"{previous}."):
            start = f"{names[-1]}."
        names.append(start + part)
        previous = part
    return names
