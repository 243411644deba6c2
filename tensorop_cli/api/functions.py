"""Builds an op's Python function from its declaration."""

import warnings
from collections import namedtuple
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any

from tensorop_cli.api.arrays import as_array, as_tensor
from tensorop_cli.core.explain import broadcast_axes
from tensorop_cli.core.layout import check_limits
from tensorop_cli.engine.pipeline import Link, dense_outputs, run_chain
from tensorop_cli.engine.run import Destination, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import SETTINGS, Settings
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE, Step, shape_tensor_length


def function_for(op: Op) -> Callable[..., Any]:
    name = op.name.replace("-", "_")
    params = (*op.params, LIKE, OUT_DTYPE, *SETTINGS)
    defaults = {side.name: Parameter.empty if side.required else None for side in op.inputs}
    defaults |= {param.name: param.default for param in params}  # type: ignore[misc]
    result = namedtuple(f"{name.title().replace('_', '')}Result", op.outputs)  # type: ignore[misc]

    def function(x: Any, **keywords: Any) -> Any:
        if unknown := keywords.keys() - defaults.keys():
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        arrays = _call(op, x, keywords)
        values = [arrays.get(output) for output in op.outputs]
        return values[0] if len(values) == 1 else result._make(values)

    keyword_only = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=d) for key, d in defaults.items()
    ]
    signature = Signature([Parameter("x", Parameter.POSITIONAL_OR_KEYWORD), *keyword_only])
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__module__ = "tensorop_cli"
    described = [f"{each.name}: {each.help}" for each in (*op.inputs, *params)]
    function.__doc__ = "\n".join(
        [op.summary, "", *described, "", f"Returns {', '.join(op.outputs)}."]
    )
    return function


def _call(op: Op, given: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    step, settings = Step.read(op, keywords), Settings.read(keywords)
    x = as_tensor("x", given)
    sides = {name: as_tensor(name, array) for name, array in step.inputs.items()}
    shapes = {}
    for side in op.inputs:
        if side.gives and side.name in sides:
            shape_tensor_length(side.name, sides[side.name].layout)
            shapes[side.gives] = tuple(sides.pop(side.name).load().tolist())
    layouts = {name: tensor.layout for name, tensor in {"x": x, **sides}.items()}
    for layout in layouts.values():
        check_limits(layout.dtype, layout.shape)
    inference = step.infer(layouts, shapes)

    if inference.view and inference.is_view and (view := viewed(x, inference.view)):
        array = as_array(view)
        if broadcast_axes(view.layout):
            array.flags.writeable = False  # As NumPy does: one write would change many elements.
        return {op.outputs[0]: array}

    with Runtime(settings, in_memory=True) as runtime:
        results = {
            name: runtime.backend.empty(layout.dtype, layout.shape)
            for name, layout in dense_outputs(inference).items()
        }
        outputs = {name: Destination.of(tensor) for name, tensor in results.items()}
        run_chain(x, [Link(inference, sides)], outputs, runtime)
    for message in (*runtime.backend.notices, *inference.warnings, *runtime.warnings):
        warnings.warn(message, stacklevel=3)
    return {name: as_array(tensor) for name, tensor in results.items()}
