"""From a formula to an `Op`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.core.layout import dense_layout, is_known
from tensorop_cli.ops.formulas.declaration import Applied, Formula, Placed, Terms
from tensorop_cli.ops.formulas.shapes import Shapes, UnknownRank
from tensorop_cli.ops.op import Call, Inference, Op

if TYPE_CHECKING:
    from tensorop_cli.engine.work import Work
    from tensorop_cli.tensors.tensor import Tensor


def formula_op(formula: Formula, name: str, summary: str, example: str, **fields: Any) -> Op:
    """`fields` are those of an `Op`, but for `infer`."""
    fields = {"inputs": (), "params": (), "outputs": ("y",), "samples": ()} | fields
    op = Op(name, summary, example, infer=lambda call: _infer(op, call), formula=formula, **fields)
    return op


def statistic_dtype(dtype: DType) -> DType:
    """Of a loss or a statistic, which half precision would not hold well."""
    return dtype if dtype == FLOAT64 else FLOAT32


def _infer(op: Op, call: Call) -> Inference:
    assert op.formula is not None
    shapes, terms = Shapes(call.inputs, op.main_input), Terms(**call.params)
    usual = call._replace(out_dtype=None).result_dtype()
    with suppress(UnknownRank):
        op.formula.rule(shapes, terms)
    shapes.validate()
    dtypes = dict.fromkeys(op.outputs, usual) | shapes.dtypes
    dtypes[op.outputs[0]] = call.out_dtype or dtypes[op.outputs[0]]
    outputs = {
        name: dense_layout(dtypes[name], shapes.shape_of(name) if name in shapes.outputs else None)
        for name in op.outputs
    }
    values = {each.name: getattr(terms, each.name) for each in op.params}
    params = {name: v.short if isinstance(v, DType) else v for name, v in values.items()}
    inference = Inference(outputs, params, notes=tuple(shapes.notes))
    if not all(is_known(each.shape) for each in call.inputs.values()):
        return inference
    known: Any = {**call.inputs, **outputs}
    applied = Applied(
        op.formula,
        op.main_input,
        dict.fromkeys(side.name for side in op.inputs) | vars(terms),
        {
            name: Placed(shapes.axes[name], known[name].shape, known[name].dtype)
            for name in call.inputs
        },
        {
            name: Placed(
                shapes.outputs[name].axes,
                known[name].shape,
                dtypes[name],
                shapes.outputs[name].like,
            )
            for name in op.outputs
        },
        {axis: shapes.size(axis) or 0 for axis in shapes.order},
        shapes.independent,
        tuple(shapes.held),
    )
    surveyed = op.formula.survey and partial(_surveyed, inference, applied)
    return inference._replace(applied=applied, work=partial(_work, applied), surveyed=surveyed)


def _surveyed(inference: Inference, applied: Applied, tensors: Mapping[str, "Tensor"]) -> Inference:
    from tensorop_cli.ops.survey import Survey

    assert applied.formula.survey is not None
    terms = applied.described()
    applied.formula.survey(Survey(tensors), terms)
    applied = applied._replace(terms={name: getattr(terms, name) for name in applied.terms})
    return inference._replace(applied=applied, work=partial(_work, applied))


def _work(applied: Applied) -> "Work":
    from tensorop_cli.ops.formulas.pieces import work_of

    return work_of(applied)
