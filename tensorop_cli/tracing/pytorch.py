"""Recording a PyTorch model's run through hooks on its modules."""

import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from traceback import walk_stack
from typing import Any

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.api.frameworks import FRAMEWORKS
from tensorop_cli.api.keywords import refuse_unknown
from tensorop_cli.core.errors import InputError
from tensorop_cli.ops import find_op
from tensorop_cli.ops.foreign import Recognised, module_keywords, recognise_module
from tensorop_cli.ops.step import Step, keywords_of
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.writer import TraceWriter, corner_of, write_trace

_DEEPEST = 6
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_COMPILED = "compiled code ran uncompiled, so the compiler's own kernels were not seen"
_PLAIN = bool | int | float | str | None


@contextmanager
def record_module(
    model: Any, path: str, layers: Sequence[str | type], ops: Mapping[Any, Any]
) -> Iterator[None]:
    with followable(model) as plain, _recording(plain, path, layers, ops, model is not plain):
        yield


@contextmanager
def followable(model: Any) -> Iterator[Any]:
    """The module behind any compiled wrapper. Within the block, compiled code runs as written."""
    if not hasattr(model, "named_modules"):
        raise InputError(f"model is a {type(model).__name__}, not a torch.nn.Module")
    torch = sys.modules["torch"]
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{name or 'the model'} is scripted or traced, so its layers cannot be seen",
                "Give the module as it was before torch.jit, or capture its ONNX export.",
            )
    with torch.compiler.set_stance("force_eager"):
        yield getattr(model, "_orig_mod", model)


def plain_name(name: str) -> str:
    """Without the parts that torch.compile and checkpointing wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def modules_of(model: Any) -> dict[str, Any]:
    """A wrapper gives way to the module within it."""
    return {plain_name(name): module for name, module in model.named_modules()}


@contextmanager
def _recording(
    model: Any, path: str, layers: Sequence[str | type], ops: Mapping[Any, Any], is_compiled: bool
) -> Iterator[None]:
    modules = modules_of(model)
    for wanted in (*layers, *ops):
        if not any(_fits(wanted, *each) for each in modules.items()):
            raise InputError(f"no module fits {wanted!r}", "model.named_modules() lists them.")
    with write_trace(path) as writer, ExitStack() as hooks:
        recorder = _Recorder(writer, layers, ops)
        for name, module in modules.items():
            before, after = partial(recorder.before, name), partial(recorder.after, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield
        if recorder.failed and not writer.has_failed:
            raise InputError(
                f"{path} was not written: the model raised an error, and did not finish"
            )
        unseen = [_COMPILED] * (is_compiled or recorder.met_compiled)
        if writer.count and len(modules) > 1 and recorder.layers_met == {""}:
            unseen.append("no layer of the model was called, so only its own result is recorded")
        if unseen and not writer.has_failed:
            writer.note_unseen(unseen)
    for each in unseen:
        warnings.warn(each, stacklevel=5)


class _Recorder:
    """Each tensor is written at once, before an in-place op can change it."""

    def __init__(
        self, writer: TraceWriter, layers: Sequence[str | type], ops: Mapping[Any, Any]
    ) -> None:
        self._writer, self._layers, self._ops = writer, layers, ops
        self._running: list[tuple[Any, int, BaseException | None]] = []
        self.failed = self.met_compiled = False
        self.layers_met = set[str]()

    def before(self, name: str, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # Checkpointing runs layers again during the backward pass, and may stop them midway.
        if sys.modules["torch"]._C._current_graph_task_id() >= 0:
            return
        self.layers_met.add(name)
        self.met_compiled = self.met_compiled or _is_compiled(module)
        parent = self._running[-1][1] if self._running else None
        call = self._writer.begin(name, type(module).__name__, parent)
        self._running.append((module, call, sys.exception()))
        is_chosen = self._is_chosen(name, module)
        # The model's own inputs show whether two runs can be compared.
        if not is_chosen and parent is not None:
            return
        given = _by_name(module, args, kwargs)
        self._writer.put(call, "inputs", inputs := _readable(arrays_in("", given)))
        if parent is None:
            self._writer.note(call, **_other_arguments(given | kwargs))
        if not is_chosen:
            return
        x = next(iter(inputs.values()), None)
        if x and (found := self._recognised(name, module, len(x.layout.shape))):
            step = Step.read(find_op(found.op), found.keywords)
            weights = {key: as_tensor(f"{name}.{key}", each) for key, each in step.inputs.items()}
            self._writer.describe(call, step._replace(inputs=weights))
            if found.by_name:
                self._writer.note(call, by_name=1, **_likeness(module))
        else:
            self._writer.put(call, "corners", _readable(_corners(module)))

    def after(self, name: str, module: Any, _args: Any, output: Any) -> None:
        # If another hook has raised, this one runs though `before` did not.
        if self._running and self._running[-1][0] is module:
            _, call, handled = self._running.pop()
            # The model may recover from a layer's error, but not from its own.
            self.failed |= not self._running and sys.exception() is not handled
            if self._writer.has_failed:
                return
            arrays = list(_outputs_in(output, is_models=not self._running))
            if not arrays:
                self._writer.note(call, returned=type(output).__name__)
            elif self._is_chosen(name, module):
                self._writer.put(call, "outputs", _readable(iter(arrays)))

    def _is_chosen(self, name: str, module: Any) -> bool:
        return not self._layers or any(_fits(each, name, module) for each in self._layers)

    def _recognised(self, name: str, module: Any, rank: int) -> Recognised | None:
        for wanted, mapped in self._ops.items():
            if _fits(wanted, name, module):
                mapped = mapped(module) if callable(mapped) else mapped
                if mapped is None:
                    return None
                op, keywords = (mapped, {}) if isinstance(mapped, str) else mapped
                refuse_unknown(op, keywords, keywords_of(find_op(op)))
                return Recognised(op, module_keywords(module, op) | keywords)
        return recognise_module(module, rank)


def _fits(wanted: str | type, name: str, module: Any) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return fnmatchcase(name, wanted) or type(module).__name__ == wanted


def _by_name(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of the signature, however the caller passed them."""
    try:
        return dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {**{str(number): each for number, each in enumerate(args)}, **kwargs}


def _other_arguments(given: Mapping[str, Any]) -> dict[str, str]:
    plain = {name: each for name, each in given.items() if isinstance(each, _PLAIN)}
    left = (name for name in given if name not in plain and not isinstance(given[name], dict))
    objects = [name for name in left if not any(arrays_in(name, given[name]))]
    return {"arguments": json.dumps(plain), "objects": " ".join(objects)}


def _is_compiled(module: Any) -> bool:
    """Whether its code is, or that of a caller."""
    callers = (frame.f_code.co_name for frame, _ in walk_stack(None))
    return hasattr(module.forward, "get_compiler_config") or "compile_wrapper" in callers


def _likeness(module: Any) -> dict[str, str | int]:
    """What says whether a guess that held for one layer of a class must hold for another."""
    settings = {name: each for name, each in vars(module).items() if isinstance(each, _PLAIN)}
    is_stock = str(getattr(module.forward, "__module__", "")).startswith("transformers.")
    return {"settings": repr(sorted(settings.items())), "is_stock": int(is_stock)}


def _outputs_in(output: Any, is_models: bool) -> Iterator[tuple[str, Any]]:
    """A model may also give NumPy arrays, numbers, or an object of its own."""
    found = list(named_outputs(output))
    if found or not is_models:
        yield from found
    elif hasattr(output, "__dict__"):
        yield from arrays_in("", vars(output))
    else:
        parts = output.items() if isinstance(output, Mapping) else None
        for name, part in parts or enumerate(output if isinstance(output, tuple) else (output,)):
            with suppress(TypeError, ValueError, RuntimeError):
                yield str(name), sys.modules["torch"].tensor(part)


def named_outputs(output: Any) -> Iterator[tuple[str, Any]]:
    return arrays_in("", (output,) if FRAMEWORKS["torch"].owns(output) else output)


def arrays_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if FRAMEWORKS["torch"].owns(value):
        yield name, value
        return
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping | tuple | list) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays_in(f"{name}.{key}" if name else str(key), item, depth + 1)


def _corners(module: Any) -> Iterator[tuple[str, Any]]:
    for name, weight in chain(module.named_parameters("", False), module.named_buffers("", False)):
        # A lazy or a sparse one cannot be sliced.
        with suppress(RuntimeError, ValueError):
            yield name, corner_of(weight.detach()).contiguous()


def _readable(arrays: Iterator[tuple[str, Any]]) -> dict[str, Tensor]:
    """Sparse and quantised tensors are left out."""
    found = {}
    for name, array in arrays:
        with suppress(InputError):
            found[name] = as_tensor(name, _padded(array) if array.is_nested else array)
    return found


def _padded(nested: Any) -> Any:
    """The batch that nn.TransformerEncoder packed. Real rows pad it, so a norm's replay holds."""
    torch, parts = sys.modules["torch"], nested.detach().unbind()
    if len({each.shape[1:] for each in parts}) != 1 or parts[0].ndim < 2:
        raise InputError("only sequences of rows can be padded")
    lengths, rows = torch.tensor([len(each) for each in parts]), torch.cat(parts)
    starts = lengths.cumsum(0) - lengths
    return rows[(starts[:, None] + torch.arange(lengths.max())) % len(rows)]
