"""Builds an op's Python function from its declaration."""

import warnings
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from tensorop_cli.api.calls import WHERE_X_IS, Calls
from tensorop_cli.api.keywords import in_keywords
from tensorop_cli.engine.settings import BACKEND, SETTINGS
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE

_OUT_HELP = "An array for the main output, or a tuple or dict of arrays for several."


def function_for(op: Op) -> Callable[..., Any]:
    name = op.function_name
    settings = (WHERE_X_IS if param is BACKEND else param for param in SETTINGS)
    params = (*op.params, LIKE, OUT_DTYPE, *settings)
    defaults: dict[str, object] = {
        side.name: Parameter.empty if side.required else None for side in op.inputs
    }
    defaults |= {param.name: param.default for param in params} | {"out": None}
    calls = Calls(op, defaults)

    def function(x: Any, **keywords: Any) -> Any:
        outputs, messages = calls.run(x, keywords)
        for message in messages:
            warnings.warn(in_keywords(message), stacklevel=2)
        return op.result(outputs)

    keyword_only = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=d) for key, d in defaults.items()
    ]
    signature = Signature([Parameter("x", Parameter.POSITIONAL_OR_KEYWORD), *keyword_only])
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__module__ = "tensorop_cli"
    described = [f"{side.name}: {side.help}" for side in op.inputs]
    described += [f"{param.name}: {param.help}" for param in params]
    described += [f"out: {_OUT_HELP}"]
    function.__doc__ = in_keywords(
        "\n".join([op.summary, "", *described, "", f"Returns {', '.join(op.outputs)}."])
    )
    return function
