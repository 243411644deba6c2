"""An op with its parameters read: one command, one link of a chain, or one function call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_RANK, AnyLayout, Layout, PartialShape
from tensorop_cli.core.params import Param, choice, flag_of, float_dtype
from tensorop_cli.core.text import format_shape
from tensorop_cli.ops.op import Call, Inference, Op

LIKE = choice(
    "like", ("torch", "megengine", "onnx", "ascend"), "Follow this framework's conventions."
)
OUT_DTYPE = Param(
    "out_dtype", float_dtype, "DTYPE", "Round the main output, once, to f16, bf16, f32 or f64."
)


class Step(NamedTuple):
    op: Op
    inputs: Mapping[str, Any]
    """The side inputs that were given: references from a command, tensors from Python."""
    params: Mapping[str, Any]
    like: str | None
    out_dtype: DType | None

    @classmethod
    def read(cls, op: Op, given: Mapping[str, object]) -> "Step":
        """`given` holds flags or keywords by name, None or absent where left out."""
        for side in op.inputs:
            if side.required and given.get(side.name) is None:
                raise InputError(
                    f"{op.name} needs {flag_of(side.name)}", f"For example: {op.name} {op.example}"
                )
            if side.gives and all(given.get(name) is not None for name in (side.name, side.gives)):
                raise InputError(
                    f"give {flag_of(side.gives)} or {flag_of(side.name)}, not both",
                    "Each gives the whole shape.",
                )
        return cls(
            op,
            {side.name: given[side.name] for side in op.inputs if given.get(side.name) is not None},
            {param.name: param.value(given.get(param.name)) for param in op.params},
            LIKE.value(given.get("like")),
            OUT_DTYPE.value(given.get("out_dtype")),
        )

    def infer(
        self, operands: Mapping[str, AnyLayout], shapes: Mapping[str, PartialShape | None]
    ) -> Inference:
        """`shapes` holds the parameters that came as tensors; None is one of unknown length."""
        params = {**self.params, **{name: ... if s is None else s for name, s in shapes.items()}}
        inference = self.op.infer(Call(operands, params, self.like, self.out_dtype))
        # Data may stand behind inputs that are wholly known, and it cannot take an open shape.
        if not shapes and all(isinstance(layout, Layout) for layout in operands.values()):
            for name, layout in inference.outputs.items():
                if not isinstance(layout, Layout):
                    raise InputError(
                        f"{name} would have shape {format_shape(layout.shape)}, though every size "
                        "of x is known",
                        "Write a size in place of each ?.",
                    )
        return inference


def keywords_of(op: Op) -> list[str]:
    """All that `Step.read` reads."""
    return [side.name for side in op.inputs] + [p.name for p in (*op.params, LIKE, OUT_DTYPE)]


def shape_tensor_length(name: str, layout: AnyLayout) -> int | None:
    """Checks that a tensor can stand for a shape, before any of it is read."""
    if layout.dtype.kind != "int" or (layout.shape is not None and len(layout.shape) != 1):
        raise InputError(
            f"{flag_of(name)} is {layout.dtype} of shape {format_shape(layout.shape)}",
            "It must be a 1-D tensor of integers.",
        )
    length = layout.shape[0] if layout.shape else None
    if length is not None and length > MAX_RANK:
        raise InputError(f"{flag_of(name)} has {length:,} sizes, past the limit of {MAX_RANK} axes")
    return length
