"""What the functions with several outputs return. Each array is of the same kind as x."""

from typing import Generic, NamedTuple, TypeVar

_Array = TypeVar("_Array")


class Normalized(NamedTuple, Generic[_Array]):
    """From `layernorm`, `groupnorm`, `instancenorm` and `batchnorm`."""

    y: _Array
    mean: _Array
    rstd: _Array


class RmsNormalized(NamedTuple, Generic[_Array]):
    """From `rmsnorm`."""

    y: _Array
    rstd: _Array


class Gradients(NamedTuple, Generic[_Array]):
    """From the gradients of all but `rmsnorm`. Without a weight, only dx is set."""

    dx: _Array
    dweight: _Array | None
    dbias: _Array | None


class RmsGradients(NamedTuple, Generic[_Array]):
    """From `rmsnorm_backward`. Without a weight, only dx is set."""

    dx: _Array
    dweight: _Array | None


class AddedNormalized(NamedTuple, Generic[_Array]):
    """From `layernorm` with a residual."""

    y: _Array
    mean: _Array
    rstd: _Array
    sum: _Array


class AddedRmsNormalized(NamedTuple, Generic[_Array]):
    """From `rmsnorm` with a residual."""

    y: _Array
    rstd: _Array
    sum: _Array


class TrackedNormalized(NamedTuple, Generic[_Array]):
    """From `batchnorm` in training, with running statistics."""

    y: _Array
    mean: _Array
    rstd: _Array
    running_mean: _Array
    running_var: _Array
