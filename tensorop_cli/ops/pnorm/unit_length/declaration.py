"""The flags and the inference of normalize."""

import math
from typing import TYPE_CHECKING

from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.layout import dense_layout, is_known
from tensorop_cli.core.params import Param, non_negative_number
from tensorop_cli.ops.op import Call, Inference, Op, OpSample
from tensorop_cli.ops.pnorm.norm import DIM, P, axes_of

if TYPE_CHECKING:
    from tensorop_cli.check.diagnosis.faults import OpCheck
    from tensorop_cli.engine.work import Work
    from tensorop_cli.ops.pnorm.unit_length.passes import Normalize

DEFAULT_EPS = 1e-12


def _infer(call: Call) -> Inference:
    x, p, dims, eps = call.inputs["x"], call.params["p"], call.params["dim"], call.params["eps"]
    notes = []
    if dims is None and call.like == "torch":
        dims = (1,)
        notes.append(call.note("the norm is taken along axis 1"))
    keeps_zeros = call.like == "onnx"
    if eps is None and keeps_zeros:
        eps = 0.0
        notes.append(call.note("there is no eps, and a zero norm gives zeros"))
    eps = DEFAULT_EPS if eps is None else eps
    axes = axes_of(dims or (-1,), x.shape)

    def passes() -> "Normalize":
        from tensorop_cli.ops.pnorm.passes import PNorm
        from tensorop_cli.ops.pnorm.unit_length.passes import Normalize

        return Normalize(PNorm(axes or (0,), p), eps, keeps_zeros)

    def work() -> "Work":
        assert is_known(x.shape)
        return passes().work(x.shape or (1,), call.working_dtype())

    def check() -> "OpCheck":
        from tensorop_cli.ops.pnorm.unit_length.causes import NormalizeCheck

        return NormalizeCheck(passes())

    y = dense_layout(call.result_dtype(), x.shape)
    return Inference({"y": y}, {"p": p, "dim": axes, "eps": eps}, work, check, notes=tuple(notes))


NORMALIZE = Op(
    name="normalize",
    summary="Divide by the p-norm over any axes.\ny = x / max(norm(x, p), eps).",
    example="x.npy --p 2 --dim -1 -o unit.npy",
    inputs=(),
    params=(
        P,
        DIM,
        Param("eps", non_negative_number, "NUMBER", "The least divisor. Default: 1e-12."),
    ),
    outputs=("y",),
    infer=_infer,
    samples=(
        OpSample((3, 701)),
        OpSample((70, 24), {"p": 1, "dim": 0}),
        OpSample((3, 101), {"p": 2.5}),
        OpSample((9, 24), {"p": math.inf, "dim": 0}),
        OpSample((2, 9000), dtypes=(FLOAT32,), memory=128 << 10),
    ),
)
