"""The functions as editors and type checkers see them. A test holds this to their declarations."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack

from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import TypeVar

from tensorop_cli.api.results import Gradients as Gradients
from tensorop_cli.api.results import Normalized as Normalized
from tensorop_cli.api.results import RmsGradients as RmsGradients
from tensorop_cli.api.results import RmsNormalized as RmsNormalized

class _OnGpu(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

# A CuPy array gives CuPy arrays, and anything else NumPy arrays: the default, where x is
# outside the bound.
_Array = TypeVar("_Array", bound=_OnGpu, default=NDArray[Any])  # type: ignore[misc]
_Sizes: TypeAlias = int | Sequence[int] | NDArray[Any] | str

class _Options(TypedDict, total=False):
    like: Literal["torch", "megengine", "onnx", "ascend"] | None
    out_dtype: DTypeLike | None
    backend: Literal["numpy", "cupy"] | None
    device: int | None
    kernel: str
    threads: int | None
    memory: int | str | None

def layernorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """`(x - mean) * rstd * weight + bias` over the axes from `axis` on (the last by default)."""

def rmsnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    eps: float | None = None,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    **options: Unpack[_Options],
) -> RmsNormalized[_Array]:
    """`x / sqrt(mean(x^2) + eps) * weight` over the axes from `axis` on. eps defaults to 1e-5."""

def groupnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    groups: int = 1,
    eps: float = 1e-5,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """Layernorm over each sample's groups of channels, with a weight and bias for each channel."""

def layernorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    eps: float = 1e-5,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of `layernorm`. `mean` and `rstd` are used as given, or else recomputed."""

def rmsnorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    rstd: Any = None,
    eps: float | None = None,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    **options: Unpack[_Options],
) -> RmsGradients[_Array]:
    """The gradients of `rmsnorm`. `rstd` is used as given, or else recomputed."""

def groupnorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    groups: int = 1,
    eps: float = 1e-5,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of `groupnorm`. `mean` and `rstd` are used as given, or else recomputed."""

def norm(
    x: _Array | ArrayLike,
    *,
    p: float = 2.0,
    dim: _Sizes | None = None,
    keepdims: bool | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """`(sum abs(x)^p)^(1/p)` over `dim`: an axis, several, or "all". By default the last, kept."""

def broadcast(
    x: _Array | ArrayLike,
    *,
    to_from: Any = None,
    to: _Sizes | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """A view of x with its axes of size 1 stretched to the shape `to`."""

def reshape(
    x: _Array | ArrayLike,
    *,
    to_from: Any = None,
    to: _Sizes | None = None,
    copy: Literal["auto", "never"] = "auto",
    allowzero: bool = False,
    **options: Unpack[_Options],
) -> _Array:
    """A view if the strides allow one. Otherwise a copy, or `NoViewError` with `copy="never"`."""

def permute(
    x: _Array | ArrayLike, *, dims: _Sizes | None = None, **options: Unpack[_Options]
) -> _Array:
    """A view whose axis i is the axis `dims[i]` of x."""
