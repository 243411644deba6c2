"""Running the reference, with some of its layers' inputs and outputs replaced."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from tensorop_cli.check.results import SourceLine
from tensorop_cli.reference.recording.tape import is_library, line_of
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.pytorch import arrays_in, modules_of, named_outputs

Tensors = dict[str, Any]
Place = tuple[str, int]
"""A layer's name, and how often it ran before."""


@dataclass(eq=False)
class ModuleCall:
    """Of the reference."""

    place: Place
    module: Any
    parent: "ModuleCall | None"
    line: SourceLine | None
    """That which made the call."""
    main_output: str | None = None

    @property
    def layer(self) -> str:
        return self.place[0]

    @property
    def is_leaf(self) -> bool:
        return not any(True for _ in self.module.children())


class Visitor(Protocol):
    """Each method gives the tensors that are to replace some of those it is shown."""

    def enter(self, call: ModuleCall, inputs: Tensors) -> Tensors: ...

    def leave(self, call: ModuleCall, outputs: Tensors) -> Tensors: ...


@contextmanager
def visiting(model: Any, visitor: Visitor) -> Iterator[list[ModuleCall]]:
    """Gives the calls that are running, innermost last."""
    running, counts = list[ModuleCall](), Counter[str]()

    def before(name: str, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = ModuleCall((name, counts[name]), module, running[-1] if running else None, _line())
        counts[name] += 1
        running.append(call)
        declared = parameters_of(module)
        names = [key for key, each in declared.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = [*names, *(f"args.{number}" for number in range(len(args)))][: len(args)]
        given = dict(zip(names, args, strict=True)) | kwargs
        ordered = {key: given[key] for key in declared if key in given} | given
        _swapped(given, "", visitor.enter(call, _dense(arrays_in("", ordered))))
        return tuple(given[key] for key in names), {key: given[key] for key in kwargs}

    def after(_module: Any, _args: Any, output: Any) -> Any:
        outputs = _dense(named_outputs(output))
        running[-1].main_output = next(iter(outputs), None)
        new = visitor.leave(running[-1], outputs)
        running.pop()
        return (
            new.get("0", output) if isinstance(output, torch.Tensor) else _swapped(output, "", new)
        )

    with ExitStack() as hooks, torch.no_grad():
        for name, module in modules_of(model).items():
            hook = partial(before, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield running


def parameters_of(module: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):  # A built-in function has no signature.
        return {}


def values_of(tensor: Any) -> HostArray:
    """Floats come as float64."""
    plain = tensor.detach().cpu().resolve_conj()
    return np.asarray((plain.double() if plain.is_floating_point() else plain).numpy())


def holding(values: HostArray, like: Any) -> Any:
    """A new tensor with the dtype, device and order of axes of `like`."""
    return torch.empty_like(like).copy_(torch.from_numpy(np.asarray(values, order="C")))


def _dense(tensors: Iterator[tuple[str, Any]]) -> Tensors:
    with torch._C.DisableTorchFunction():
        return {
            name: each
            for name, each in tensors
            if each.layout == torch.strided and not each.is_nested and each.numel()
        }


def _swapped(value: Any, name: str, new: Tensors) -> Any:
    """Lists, dicts and dataclasses are changed in place, since others may hold them too."""
    if name in new:
        return new[name]
    prefix = f"{name}." * bool(name)
    if not any(key.startswith(prefix) for key in new):
        return value
    if isinstance(value, tuple):
        items = [_swapped(each, f"{prefix}{key}", new) for key, each in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    held: Any = vars(value) if is_dataclass(value) and not isinstance(value, Mapping) else value
    for key, each in list(held.items() if isinstance(held, Mapping) else enumerate(held)):
        if (changed := _swapped(each, f"{prefix}{key}", new)) is not each:
            held[key] = changed
    return value


def _line() -> SourceLine | None:
    """The innermost line of a model's own code."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    while frame and (is_library(frame) or frame.f_code.co_name == "__call__"):
        frame = frame.f_back
    is_ours = not frame or str(frame.f_globals.get("__name__")).startswith("tensorop_cli.")
    return None if frame is None or is_ours else line_of(frame, frame.f_lineno)
