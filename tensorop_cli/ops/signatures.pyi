# Written by tests/api/signatures.py from the declarations. Do not edit.
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack, overload

from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import TypeVar

from tensorop_cli.ops.normalise.results import AddedNormalized as AddedNormalized
from tensorop_cli.ops.normalise.results import AddedRmsNormalized as AddedRmsNormalized
from tensorop_cli.ops.normalise.results import Gradients as Gradients
from tensorop_cli.ops.normalise.results import Normalized as Normalized
from tensorop_cli.ops.normalise.results import RmsGradients as RmsGradients
from tensorop_cli.ops.normalise.results import RmsNormalized as RmsNormalized
from tensorop_cli.ops.normalise.results import TrackedNormalized as TrackedNormalized
from tensorop_cli.ops.transformer.attention import Attended as Attended
from tensorop_cli.ops.transformer.attention import AttentionGradients as AttentionGradients

class _OnGpu(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class _Jax(Protocol):
    def block_until_ready(self) -> Any: ...

# A CuPy, PyTorch or JAX array gives its own kind, and anything else NumPy arrays: the default,
# where x is outside the bound.
_Array = TypeVar("_Array", bound=_OnGpu | _Jax, default=NDArray[Any])  # type: ignore[misc]
_Sizes: TypeAlias = int | Sequence[int] | NDArray[Any] | str

class _Options(TypedDict, total=False):
    like: Literal["torch", "megengine", "onnx", "ascend"] | None
    out_dtype: DTypeLike | None
    backend: Literal["numpy", "cupy"] | None
    device: int | None
    kernel: str
    threads: int | None
    memory: int | str | None
    out: Any

@overload
def layernorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    residual: _OnGpu | ArrayLike,
    eps: float = 1e-05,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> AddedNormalized[_Array]:
    """Normalise over the last axes, then scale and shift.
    y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps)."""

@overload
def layernorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    residual: Any = None,
    eps: float = 1e-05,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """Normalise over the last axes, then scale and shift.
    y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps)."""

@overload
def rmsnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    residual: _OnGpu | ArrayLike,
    eps: float | None = None,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> AddedRmsNormalized[_Array]:
    """Divide by the last axes' root mean square, then scale.
    y = x * rstd * weight, where rstd = 1 / sqrt(mean(x^2) + eps)."""

@overload
def rmsnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    residual: Any = None,
    eps: float | None = None,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> RmsNormalized[_Array]:
    """Divide by the last axes' root mean square, then scale.
    y = x * rstd * weight, where rstd = 1 / sqrt(mean(x^2) + eps)."""

def groupnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    groups: int = 1,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """Normalise groups of channels, then scale and shift.
    Each sample's group has one mean and rstd; each channel has one weight and bias."""

def instancenorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """Normalise each channel of each sample, then scale and shift.
    It is groupnorm with a group for each channel."""

@overload
def batchnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    running_mean: _OnGpu | ArrayLike,
    running_var: _OnGpu | ArrayLike,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    training: Literal[True],
    momentum: float | None = None,
    **options: Unpack[_Options],
) -> TrackedNormalized[_Array]:
    """Normalise each channel over all other axes, then scale and shift.
    It uses the running statistics if they are given without --training, else the batch's."""

@overload
def batchnorm(
    x: _Array | ArrayLike,
    *,
    weight: Any = None,
    bias: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    training: bool = False,
    momentum: float | None = None,
    **options: Unpack[_Options],
) -> Normalized[_Array]:
    """Normalise each channel over all other axes, then scale and shift.
    It uses the running statistics if they are given without --training, else the batch's."""

def layernorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    residual: Any = None,
    dsum: Any = None,
    eps: float = 1e-05,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of layernorm.
    It gives dx, and with --weight also dweight and dbias."""

def rmsnorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    rstd: Any = None,
    residual: Any = None,
    dsum: Any = None,
    eps: float | None = None,
    axis: int | None = None,
    normalized_shape: _Sizes | None = None,
    weight_offset: float = 0.0,
    **options: Unpack[_Options],
) -> RmsGradients[_Array]:
    """The gradients of rmsnorm.
    It gives dx, and with --weight also dweight."""

def groupnorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    groups: int = 1,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of groupnorm.
    It gives dx, and with --weight also dweight and dbias."""

def instancenorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of instancenorm.
    It gives dx, and with --weight also dweight and dbias."""

def batchnorm_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    weight: Any = None,
    mean: Any = None,
    rstd: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    eps: float = 1e-05,
    format: Literal["nchw", "nhwc"] = "nchw",
    training: bool = False,
    momentum: float | None = None,
    **options: Unpack[_Options],
) -> Gradients[_Array]:
    """The gradients of batchnorm.
    It gives dx, and with --weight also dweight and dbias."""

def softmax(
    x: _Array | ArrayLike,
    *,
    dim: int | None = None,
    scale: float = 1.0,
    **options: Unpack[_Options],
) -> _Array:
    """Turn logits into probabilities along an axis.
    y = exp(s) / sum(exp(s)), where s = scale * x."""

def softmax_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    dim: int | None = None,
    scale: float = 1.0,
    **options: Unpack[_Options],
) -> _Array:
    """The gradient of softmax, from its output.
    dx = scale * y * (dy - sum(dy * y))."""

def logsoftmax(
    x: _Array | ArrayLike,
    *,
    dim: int | None = None,
    scale: float = 1.0,
    **options: Unpack[_Options],
) -> _Array:
    """Turn logits into log probabilities along an axis.
    y = s - log(sum(exp(s))), where s = scale * x."""

def logsoftmax_backward(
    x: _Array | ArrayLike,
    *,
    dy: Any,
    dim: int | None = None,
    scale: float = 1.0,
    **options: Unpack[_Options],
) -> _Array:
    """The gradient of logsoftmax, from its output.
    dx = scale * (dy - exp(y) * sum(dy))."""

def norm(
    x: _Array | ArrayLike,
    *,
    p: float = 2.0,
    dim: _Sizes | None = None,
    keepdims: bool | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """The p-norm over any axes.
    y = sum(abs(x)^p)^(1/p)."""

def normalize(
    x: _Array | ArrayLike,
    *,
    p: float = 2.0,
    dim: _Sizes | None = None,
    eps: float | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """Divide by the p-norm over any axes.
    y = x / max(norm(x, p), eps)."""

def attention(
    x: _Array | ArrayLike,
    *,
    k: Any,
    v: Any,
    mask: Any = None,
    sinks: Any = None,
    causal: bool = False,
    align: Literal["top-left", "bottom-right"] = "top-left",
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    format: Literal["bhsd", "bshd"] = "bhsd",
    precision: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> Attended[_Array]:
    """Scaled dot-product attention, with masks and shared heads.
    y = softmax(scale * q @ k^T + mask) @ v. A query that sees no key gives zeros."""

def attention_backward(
    x: _Array | ArrayLike,
    *,
    k: Any,
    v: Any,
    mask: Any = None,
    sinks: Any = None,
    dy: Any,
    causal: bool = False,
    align: Literal["top-left", "bottom-right"] = "top-left",
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    format: Literal["bhsd", "bshd"] = "bhsd",
    precision: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> AttentionGradients[_Array]:
    """The gradients of attention."""

def rope(
    x: _Array | ArrayLike,
    *,
    positions: Any = None,
    cos: Any = None,
    sin: Any = None,
    theta: float | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    format: Literal["bhsd", "bshd"] = "bhsd",
    **options: Unpack[_Options],
) -> _Array:
    """Turn pairs of elements by their token's position.
    Pair i turns by position * theta ** (-2i / d), where d is the rotary width."""

def matmul(
    x: _Array | ArrayLike,
    *,
    weight: Any,
    bias: Any = None,
    x_scale: Any = None,
    weight_scale: Any = None,
    weight_zero: Any = None,
    transposed: bool = False,
    precision: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """Multiply matrices, which may be quantised in blocks.
    y = x @ weight + bias, where a code's value is (code - zero) * scale."""

def gelu(
    x: _Array | ArrayLike,
    *,
    up: Any = None,
    approximate: Literal["none", "tanh"] = "none",
    **options: Unpack[_Options],
) -> _Array:
    """The Gaussian error linear unit.
    y = 0.5 * x * (1 + erf(x / sqrt(2))) * up."""

def silu(x: _Array | ArrayLike, *, up: Any = None, **options: Unpack[_Options]) -> _Array:
    """The sigmoid linear unit.
    y = x * sigmoid(x) * up."""

def cross_entropy(
    x: _Array | ArrayLike,
    *,
    target: Any,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
    dim: int | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """The loss of logits against the right classes.
    loss = log(sum(exp(x))) - x[target]."""

def cross_entropy_backward(
    x: _Array | ArrayLike,
    *,
    target: Any,
    dy: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
    dim: int | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """The gradient of cross-entropy.
    dx = (softmax(x) - onehot(target)) * dy."""

def broadcast(
    x: _Array | ArrayLike,
    *,
    to_from: Any = None,
    to: _Sizes | None = None,
    **options: Unpack[_Options],
) -> _Array:
    """Stretch axes of size 1 to a larger shape, as a view."""

def reshape(
    x: _Array | ArrayLike,
    *,
    to_from: Any = None,
    to: _Sizes | None = None,
    copy: Literal["auto", "never"] = "auto",
    allowzero: bool = False,
    **options: Unpack[_Options],
) -> _Array:
    """Change the shape; say if it is a view or a copy, and why."""

def permute(
    x: _Array | ArrayLike, *, dims: _Sizes | None = None, **options: Unpack[_Options]
) -> _Array:
    """Reorder the axes, as a view."""
