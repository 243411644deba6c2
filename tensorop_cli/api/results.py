"""What the functions with several outputs return. Each array is of the same kind as x."""

from typing import Generic, NamedTuple, TypeVar

_Array = TypeVar("_Array")


class Normalized(NamedTuple, Generic[_Array]):
    """From `layernorm` and `groupnorm`."""

    y: _Array
    mean: _Array
    rstd: _Array


class RmsNormalized(NamedTuple, Generic[_Array]):
    """From `rmsnorm`."""

    y: _Array
    rstd: _Array


class Gradients(NamedTuple, Generic[_Array]):
    """From `layernorm_backward` and `groupnorm_backward`. Without a weight, only dx is set."""

    dx: _Array
    dweight: _Array | None
    dbias: _Array | None


class RmsGradients(NamedTuple, Generic[_Array]):
    """From `rmsnorm_backward`. Without a weight, only dx is set."""

    dx: _Array
    dweight: _Array | None
