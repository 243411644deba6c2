"""Builds an op's Python function from its declaration."""

import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache, lru_cache
from inspect import Parameter, Signature
from typing import Any

from tensorop_cli.api.arrays import as_array, as_tensor, gpu_of
from tensorop_cli.api.results import Gradients, Normalized, RmsGradients, RmsNormalized
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.explain import broadcast_axes
from tensorop_cli.core.layout import Layout, check_limits
from tensorop_cli.engine.in_memory import compute
from tensorop_cli.engine.pipeline import Link
from tensorop_cli.engine.run import viewed
from tensorop_cli.engine.settings import BACKEND, SETTINGS, Settings
from tensorop_cli.ops import OPS
from tensorop_cli.ops.conventions import Conventions
from tensorop_cli.ops.op import Inference, Op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE, Step, shape_tensor_length

_RESULTS: dict[tuple[str, ...], Any] = {
    kind._fields: kind for kind in (Normalized, RmsNormalized, Gradients, RmsGradients)
}
_WHERE_X_IS = BACKEND._replace(help="numpy or cupy. Default: where x is.", default=None)


def function_for(op: Op) -> Callable[..., Any]:
    name = op.name.replace("-", "_")
    settings = (_WHERE_X_IS if param is BACKEND else param for param in SETTINGS)
    params = (*op.params, LIKE, OUT_DTYPE, *settings)
    defaults: dict[str, object] = {
        side.name: Parameter.empty if side.required else None for side in op.inputs
    }
    defaults |= {param.name: param.default for param in params}

    def function(x: Any, **keywords: Any) -> Any:
        if unknown := keywords.keys() - defaults.keys():
            meant = get_close_matches(min(unknown), defaults, 1)
            advice = f". Did you mean {meant[0]!r}?" if meant else ""
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}{advice}")
        arrays = _call(op, x, keywords)
        values = [arrays.get(output) for output in op.outputs]
        return values[0] if len(values) == 1 else _RESULTS[op.outputs]._make(values)

    keyword_only = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=d) for key, d in defaults.items()
    ]
    signature = Signature([Parameter("x", Parameter.POSITIONAL_OR_KEYWORD), *keyword_only])
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__module__ = "tensorop_cli"
    described = [f"{side.name}: {side.help}" for side in op.inputs]
    described += [f"{param.name}: {param.help}" for param in params]
    function.__doc__ = "\n".join(
        [op.summary, "", *described, "", f"Returns {', '.join(op.outputs)}."]
    )
    return function


def _call(op: Op, given: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    step, gpu = Step.read(op, keywords), gpu_of(given)
    settings = _settings(keywords, gpu)
    x = as_tensor("x", given)
    sides = {name: as_tensor(name, array) for name, array in step.inputs.items()}
    shapes = {}
    for side in op.inputs:
        if side.gives and side.name in sides:
            shape_tensor_length(side.name, sides[side.name].layout)
            shapes[side.gives] = tuple(sides.pop(side.name).load().tolist())
    for name in sides:
        if (own := gpu_of(step.inputs[name])) not in (None, gpu):
            place = "the host" if gpu is None else f"GPU {gpu}"
            raise InputError(f"{name} is on GPU {own}, but x is on {place}", "Move one of them.")
    layouts = tuple([(name, tensor.layout) for name, tensor in {"x": x, **sides}.items()])
    params = tuple({**step.params, **shapes}.items())
    inference = _inferred(op.name, layouts, params, step.like, step.out_dtype)

    if inference.view and inference.is_view and (view := viewed(x, inference.view)):
        array = as_array(view)
        if gpu is None and broadcast_axes(view.layout):
            array.flags.writeable = False  # As NumPy does: one write would change many elements.
        return {op.outputs[0]: array}

    results, messages = compute(x, Link(inference, sides), settings, on_gpu=gpu is not None)
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return {name: as_array(tensor) for name, tensor in results.items()}


@lru_cache(maxsize=256)
def _inferred(
    name: str,
    layouts: tuple[tuple[str, Layout], ...],
    params: tuple[tuple[str, object], ...],
    like: Conventions,
    out_dtype: DType | None,
) -> Inference:
    """Kept, with its work, because a loop makes the same call over and over."""
    for _, layout in layouts:
        check_limits(layout.dtype, layout.shape)
    inference = Step(OPS[name], {}, dict(params), like, out_dtype).infer(dict(layouts), {})
    return inference._replace(work=inference.work and cache(inference.work))


def _settings(keywords: Mapping[str, Any], gpu: int | None) -> Settings:
    """A CuPy array is worked on where it is."""
    if gpu is None:
        return Settings.read(keywords)
    if _WHERE_X_IS.value(keywords.get("backend")) == "numpy":
        raise InputError("x is on a GPU, and the backend is numpy", "Fetch it with x.get().")
    settings = Settings.read({**keywords, "backend": "cupy"})
    if settings.device not in (None, gpu):
        raise InputError(f"x is on GPU {gpu}, not {settings.device}", "Leave device out.")
    return settings._replace(device=gpu)
