"""What kind of step each of PyTorch's operations is, and running one again in float64."""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tensorop_cli.core.layout import Shape
from tensorop_cli.reference.program import INDICES, Kind
from tensorop_cli.reference.recording.tape import Slot, mapped, reduced_axes, words
from tensorop_cli.tensors.tensor import HostArray

aten = torch.ops.aten

_NAMES = {"amax": "max", "amin": "min", "_unsafe_view": "view"}
_MOVES = words(
    """view cat stack clone repeat flip roll index index_select gather take embedding masked_select
    where masked_fill masked_scatter constant_pad_nd slice_scatter select_scatter max min
    topk sort kthvalue median cummax cummin maximum minimum clamp clamp_min clamp_max relu
    abs neg complex max_pool2d_with_indices max_pool3d_with_indices conj_physical"""
)
_SUMS = words(
    """sum cumsum index_add scatter_add scatter index_put _unsafe_index_put avg_pool2d avg_pool3d
    embedding_dense_backward"""
)
_ORDERS = {"argmax", "argmin", "sort", "topk", "kthvalue", "median", "max", "min"}
_CONTRACTED = {"mm": (1, 0), "bmm": (2, 1), "mv": (1, 0), "dot": (0, 0), "_int_mm": (1, 0)}
_PRODUCTS = {*_CONTRACTED, "convolution", "convolution_backward"}
_UNFUSED = words(
    """add sub mul div pow reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tanh
    sigmoid erf erfc round floor ceil trunc sign remainder fmod floor_divide lt le gt ge eq
    ne isnan isinf polar any all arange prod cumprod logical_and logical_or logical_not
    bitwise_and bitwise_or bitwise_not bitwise_xor"""
)
# These take any strides, where a view needs those that the reference's tensor had.
_REPLAYED_AS: dict[str, Any] = {
    "view": aten.reshape,
    "view_as_complex": lambda x: torch.view_as_complex(x.contiguous()),
}
_WIDE = {True: torch.complex128, False: torch.float64}


@cache
def name_of(func: Any) -> str:
    name: str = func.overloadpacket.__name__
    return _NAMES.get(name, name)


def kind_of(func: Any, args: Any, kwargs: Any) -> Kind:
    name = name_of(func) if func.namespace == "aten" else ""
    if func.is_view or name in _MOVES:
        return "move"
    if name in ("index_put", "_unsafe_index_put", "scatter"):
        return "sum" if args[-1] is True or kwargs else "move"
    if name in _SUMS or name in _PRODUCTS:
        return "sum" if name in _SUMS else "product"
    return "elementwise" if torch.Tag.pointwise in func.tags or name == "arange" else "other"


def stays_whole(func: Any, kwargs: Any) -> bool:
    name = name_of(func)
    if name in _UNFUSED:
        return not kwargs or torch.Tag.pointwise not in func.tags
    return bool(func.is_view or name in _MOVES or name in _SUMS or name in _PRODUCTS)


def result_name(func: Any, kwargs: Any, part: int) -> str:
    """The step's own name, unless this result of it is indices."""
    name = name_of(func)
    if name not in _ORDERS or not (part or name.startswith("arg")):
        return name
    return "stable sort" if kwargs.get("stable") else INDICES


def axes_of(func: Any, args: Any, kwargs: Any) -> Shape:
    name = name_of(func)
    if name in ("sum", "max", "min") and func._overloadname != "other":
        return reduced_axes(args[1] if args[1:] else kwargs.get("dim"), args[0].ndim)
    if name in _ORDERS and func._overloadname != "other":
        declared = func._schema.arguments
        given = {each.name: each.default_value for each in declared}
        given |= dict(zip(given, args, strict=False)) | kwargs
        return reduced_axes(given.get("dim"), args[0].ndim)
    return _CONTRACTED.get(name, ())


def replay(
    func: Any, args: Any, kwargs: Any, part: int | None, to_floats: bool, *operands: HostArray
) -> HostArray:
    """`to_floats` widens integer operands, from which PyTorch would compute in float32."""

    def filled(each: Any) -> Any:
        if isinstance(each, torch.dtype) and (each.is_floating_point or each.is_complex):
            return _WIDE[each.is_complex]
        if not isinstance(each, Slot):
            return torch.device("cpu") if isinstance(each, torch.device) else each
        values = operands[each.position]
        if each.is_number:
            return values.item()
        if to_floats and values.dtype.kind in "biu":
            values = values.astype(np.float64)
        if not values.flags.writeable or min(values.strides, default=0) < 0:
            values = values.copy()
        return torch.from_numpy(values)

    args, kwargs = mapped(filled, args), mapped(filled, kwargs)
    if to_floats and not operands:
        kwargs["dtype"] = torch.float64
    result = _REPLAYED_AS.get(name_of(func), func)(*args, **kwargs)
    result = (result if part is None else result[part]).resolve_conj().resolve_neg()
    if result.is_floating_point() and result.dtype != torch.float64:
        raise TypeError(f"it gives {result.dtype}")
    values: HostArray = result.numpy()
    return values


def _plain_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own plain form splits the scale in two, so a wrong one could not be recovered."""
    wide = torch.promote_types(query.dtype, torch.float32)
    q, k, v = query.to(wide), key.to(wide), value.to(wide)
    if enable_gqa:
        k, v = (each.repeat_interleave(q.size(-3) // each.size(-3), -3) for each in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.mT * (1 / math.sqrt(q.size(-1)) if scale is None else scale)
        if is_causal:
            scores = scores.masked_fill(
                ~torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(), -math.inf
            )
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        weights = torch.dropout(aten._safe_softmax(scores, -1), dropout_p, True)
        return (weights @ v).to(query.dtype)


def _plain_variance(
    x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """PyTorch's own decomposition ends in a variance again."""
    wide, axes = x.to(torch.promote_types(x.dtype, torch.float32)), reduced_axes(dim, x.ndim)
    count = math.prod(x.size(axis) for axis in axes)
    centred = wide - wide.sum(axes, keepdim=True) / count
    squares = (centred * centred).sum(axes, keepdim=keepdim)
    return (squares / (count - (1 if correction is None else correction))).to(x.dtype)


def _plain_grouped_product(
    a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """As a mixture of experts takes it. `offs` are where the groups end; zeros follow the last."""
    if offs is None or a.ndim == b.ndim == 3:
        result = a @ b
    else:
        ends = offs.tolist()
        groups = [slice(*each) for each in pairwise([0, *ends])]
        if a.ndim == b.ndim:
            result = torch.stack([a[:, each] @ b[each] for each in groups])
        elif a.ndim == 2:
            parts = [a[each] @ b[at] for at, each in enumerate(groups) if each.stop > each.start]
            result = torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[-1])])
        else:
            parts = [a[at] @ b[:, each] for at, each in enumerate(groups) if each.stop > each.start]
            result = torch.cat([*parts, a.new_zeros(a.shape[1], b.shape[1] - ends[-1])], 1)
    return (result if bias is None else result + bias).to(out_dtype or a.dtype)


PLAIN_FORMS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.scaled_dot_product_attention: _plain_attention,
    aten.var: _plain_variance,
}
if hasattr(aten, "_grouped_mm"):
    PLAIN_FORMS[aten._grouped_mm] = _plain_grouped_product
