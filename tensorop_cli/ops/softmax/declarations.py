"""`exp(s) / sum(exp(s))` along an axis, its logarithm, and their gradients."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import dense_layout, is_known
from tensorop_cli.core.params import Param, integer, number
from tensorop_cli.ops.op import (
    Call,
    Inference,
    Op,
    OpSample,
    SideInput,
    agreed_shape,
    check_any_rank_has,
    positive_axis,
)

if TYPE_CHECKING:
    from tensorop_cli.check.diagnosis.faults import OpCheck
    from tensorop_cli.engine.work import Work
    from tensorop_cli.ops.softmax.kernels.interface import Form


def _read_scale(given: Any) -> float:
    value = number(given)
    if math.isinf(value):
        raise InputError(f"{value:g} is out of range", "Give a finite number, such as 0.125.")
    return value


def _axis(call: Call, rank: int | None, log: bool) -> tuple[int | None, list[str]]:
    """None while it depends on a rank that is unknown."""
    dim, notes = call.params["dim"], []
    if dim is None and call.like == "megengine" and not log:
        if rank is None:
            return None, []
        dim = 0 if rank in (0, 1, 3) else 1
        notes.append(call.note(f"a tensor of rank {rank} is taken along axis {dim}"))
    dim = -1 if dim is None else dim
    if rank is None:
        check_any_rank_has(dim, "--dim")
        return dim, notes
    # A scalar is taken as one element along axis 0.
    return 0 if rank == 0 and dim in (0, -1) else positive_axis(dim, rank, "--dim"), notes


def _infer(log: bool, call: Call) -> Inference:
    shape, scale, is_gradient = call.inputs["x"].shape, call.params["scale"], "dy" in call.inputs
    if is_gradient:
        shape = agreed_shape("--dy", call.inputs["dy"].shape, shape, "the shape of y")
    axis, notes = _axis(call, None if shape is None else len(shape), log)
    result = dense_layout(call.result_dtype(), shape)

    def form() -> "Form":
        from tensorop_cli.ops.softmax.kernels.interface import Form

        assert axis is not None
        return Form(axis, scale, log)

    def work() -> "Work":
        from tensorop_cli.ops.softmax.passes import GradientPasses, SoftmaxPasses

        assert is_known(shape)
        passes = GradientPasses(form()) if is_gradient else SoftmaxPasses(form())
        return passes.work(shape or (1,), call.working_dtype())

    def check() -> "OpCheck":
        from tensorop_cli.ops.softmax.check.faults import GradientCheck, SoftmaxCheck

        return GradientCheck(form()) if is_gradient else SoftmaxCheck(form())

    outputs = {"dx" if is_gradient else "y": result}
    return Inference(outputs, {"dim": axis, "scale": scale}, work, check, notes=tuple(notes))


_PARAMS = (
    Param(
        "dim", integer, "INT", "The axis whose values share a sum. Default: -1.", tries=(-1, 0, 1)
    ),
    Param(
        "scale",
        _read_scale,
        "NUMBER",
        "Multiplies the logits: 1 / temperature.",
        1.0,
        tries=(1.0, 0.125, 3.0),
    ),
)
_DY = SideInput("dy", "The gradient of y, in its shape.", required=True)
_SAMPLES = (
    OpSample((3, 701)),
    OpSample((70, 24), {"dim": 0, "scale": 0.3}),
    OpSample((2, 9000), dtypes=(FLOAT32,), memory=128 << 10),
    OpSample((700, 20), {"dim": 0}, dtypes=(FLOAT32,), memory=128 << 10),
)


def _pair(name: str, summary: str, gradient: str) -> tuple[Op, Op]:
    infer = partial(_infer, name == "logsoftmax")
    example = "x.npy --dim -1 --scale 0.125 -o y.npy"
    forward = Op(name, summary, example, (), _PARAMS, ("y",), infer, _SAMPLES)
    return forward, forward._replace(
        name=f"{name}-backward",
        summary=f"The gradient of {name}, from its output.\ndx = {gradient}.",
        example="output.npy --dy dy.npy -o dx.npy",
        inputs=(_DY,),
        outputs=("dx",),
        samples=tuple(each._replace(sides={"dy": each.shape}) for each in _SAMPLES),
        forward=forward,
        main_input="y",
    )


OPS = (
    *_pair(
        "softmax",
        "Turn logits into probabilities along an axis.\n"
        "y = exp(s) / sum(exp(s)), where s = scale * x.",
        "scale * y * (dy - sum(dy * y))",
    ),
    *_pair(
        "logsoftmax",
        "Turn logits into log probabilities along an axis.\n"
        "y = s - log(sum(exp(s))), where s = scale * x.",
        "scale * (dy - exp(y) * sum(dy))",
    ),
)
