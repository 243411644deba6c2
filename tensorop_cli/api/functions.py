"""Builds an op's Python function from its declaration."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.api.frameworks import FRAMEWORKS, framework_of
from tensorop_cli.api.keywords import errors_in_keywords, in_keywords, refuse_unknown
from tensorop_cli.api.out import OutArrays
from tensorop_cli.api.repeats import Repeats
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.settings import BACKEND, SETTINGS, Settings
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import LIKE, OUT_DTYPE, Step

_WHERE_X_IS = BACKEND._replace(help="numpy or cupy. Default: where x is.", default=None)
_OUT_HELP = "An array for the main output, or a tuple or dict of arrays for several."


def function_for(op: Op) -> Callable[..., Any]:
    name = op.function_name
    settings = (_WHERE_X_IS if param is BACKEND else param for param in SETTINGS)
    params = (*op.params, LIKE, OUT_DTYPE, *settings)
    defaults: dict[str, object] = {
        side.name: Parameter.empty if side.required else None for side in op.inputs
    }
    defaults |= {param.name: param.default for param in params} | {"out": None}
    repeats = Repeats(op)

    def function(x: Any, **keywords: Any) -> Any:
        plain = repeats.read(x, keywords)
        if plain and (outputs := repeats.run(plain)):
            return op.result(outputs)
        refuse_unknown(name, keywords, defaults)
        with errors_in_keywords():
            return op.result(_call(op, x, keywords, plain and partial(repeats.remember, plain)))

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


def _call(
    op: Op, given: Any, keywords: Mapping[str, Any], remember: Callable[..., None] | None
) -> dict[str, Any]:
    step, framework = Step.read(op, keywords), framework_of(given)
    gpu = framework.gpu_of(given)
    if (
        framework is not FRAMEWORKS["cupy"]
        and _WHERE_X_IS.value(keywords.get("backend")) == "numpy"
    ):
        gpu = None
    settings = _settings(keywords, gpu)
    x = as_tensor("x", given, on_gpu=gpu is not None)
    sides = {name: as_tensor(name, array, gpu is not None) for name, array in step.inputs.items()}
    for name, array in step.inputs.items():
        is_operand = not any(side.gives for side in op.inputs if side.name == name)
        own = framework_of(array).gpu_of(array)
        if is_operand and own not in (None, framework.gpu_of(given)):
            place = "the host" if gpu is None else f"GPU {gpu}"
            raise InputError(f"{name} is on GPU {own}, but x is on {place}", "Move one of them.")
    job, out = OpJob(op.name, x, (step._replace(inputs=sides),), settings, in_memory=True), None
    if keywords.get("out") is not None:
        wanted = infer_in_memory(step, {"x": x, **sides}).inference.outputs
        out = OutArrays(keywords["out"], wanted, (x, *sides.values()), gpu)
        job = job._replace(into=tuple(out.direct.items()))
    done = run_op(job)
    if remember:
        remember(job, done)
    for message in done.warnings:
        warnings.warn(in_keywords(message), stacklevel=3)
    results, device = done.found.outcome.tensors, framework.device_of(given)
    if out:
        out.fill(results)
    filled = out.arrays if out else {}
    return {
        name: filled[name] if name in filled else framework.array(tensor, device)
        for name, tensor in results.items()
    }


def _settings(keywords: Mapping[str, Any], gpu: int | None) -> Settings:
    """An array on a GPU is worked on where it is."""
    if gpu is None:
        return Settings.read(keywords)
    if _WHERE_X_IS.value(keywords.get("backend")) == "numpy":
        raise InputError("x is on a GPU, and the backend is numpy", "Fetch it with x.get().")
    settings = Settings.read({**keywords, "backend": "cupy"})
    if settings.device not in (None, gpu):
        raise InputError(f"x is on GPU {gpu}, not {settings.device}", "Leave device out.")
    return settings._replace(device=gpu)
