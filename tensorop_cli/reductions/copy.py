"""Writing a tensor's values densely, and rounding them on the way if the dtype changes."""

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.kernels.interface import Kernels
from tensorop_cli.reductions.work import Arrays, Operand, Pass, State, Work


def copy_work(shape: Shape, dtype: DType) -> Work:
    operand = Operand(shape or (1,), dtype)
    inputs = {"x": operand._replace(any_strides=True)}
    return Work(operand.shape, (), inputs, {"y": operand}, Pass(("x",), ("y",), _hand_on))


def _hand_on(kernels: Kernels, arrays: Arrays, known: tuple[State, ...]) -> None:
    arrays["y"] = arrays["x"]
