"""What kind of step each of NumPy's functions is, and running one again in float64."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.reference.program import INDICES, Kind, converted
from tensorop_cli.reference.recording.tape import Slot, mapped, reduced_axes, words
from tensorop_cli.tensors.tensor import HostArray

# PyTorch's names, which the rest of the package uses.
_RENAMED = words(
    """subtract:sub multiply:mul divide:div power:pow negative:neg absolute:abs rint:round
    around:round less:lt less_equal:le greater:gt greater_equal:ge equal:eq not_equal:ne
    amax:max amin:min clip:clamp expit:sigmoid __getitem__:index add.reduce:sum
    maximum.reduce:max minimum.reduce:min add.accumulate:cumsum take_along_axis:gather
    concatenate:cat"""
)
_NAMES = dict(pair.split(":") for pair in _RENAMED)
_MOVES = words(
    """index gather take reshape ravel transpose matrix_transpose swapaxes moveaxis expand_dims
    squeeze broadcast_to broadcast_arrays cat stack hstack vstack split array_split unstack
    repeat tile flip roll pad copy array asarray where max min maximum minimum clamp abs neg
    sort partition real imag conjugate diagonal sliding_window_view atleast_1d atleast_2d"""
)
_ORDERS = {
    "argmax": (1, None),
    "argmin": (1, None),
    "argsort": (1, -1),
    "sort": (1, -1),
    "argpartition": (2, -1),
}
"""The place of the axis among the arguments of each, and its default."""
_SUMS = {"sum", "cumsum", "nansum", "trace", "add.reduceat"}
_PRODUCTS = {"matmul", "dot", "vecdot", "einsum", "tensordot", "inner", "convolve", "correlate"}
_ELEMENTWISE = {"arange", "round", "outer"}


def name_of(function: Any) -> str:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "function")
    name = f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name
    return str(_NAMES.get(name, name))


def kind_of(function: Any, args: Any) -> Kind:
    name = name_of(function)
    if name in _MOVES:
        return "move"
    if name in _SUMS or (name == "einsum" and len(args) == 2):
        return "sum"
    if name in _PRODUCTS:
        return "product"
    return (
        "elementwise"
        if isinstance(function, np.ufunc | np.vectorize) or name in _ELEMENTWISE
        else "other"
    )


def result_name(function: Any, keywords: Any) -> str:
    """The function's own name, unless it gives indices."""
    if (name := name_of(function)) not in _ORDERS or name == "sort":
        return name
    is_stable = keywords.get("stable") or keywords.get("kind") in ("stable", "mergesort")
    return "stable sort" if is_stable else INDICES


def axes_of(function: Any, args: Any, keywords: Any) -> Shape:
    name = name_of(function)
    if name in ("sum", "max", "min"):
        usual = 0 if function.__name__ == "reduce" else None
        return reduced_axes(args[1] if args[1:] else keywords.get("axis", usual), np.ndim(args[0]))
    if name in _ORDERS:
        place, usual = _ORDERS[name]
        return reduced_axes(
            args[place] if args[place:] else keywords.get("axis", usual), np.ndim(args[0])
        )
    if name in ("matmul", "dot") and np.ndim(args[0]) and np.ndim(args[1]):
        return np.ndim(args[0]) - 1, max(np.ndim(args[1]) - 2, 0)
    if name == "einsum" and len(args) == 3 and "->" in args[0]:
        operands, result = args[0].replace(" ", "").split("->")
        left, right = operands.split(",")
        if len(summed := set(left) & set(right) - set(result) - {"."}) == 1:
            letter = summed.pop()
            return _axis_of(letter, left, args[1].ndim), _axis_of(letter, right, args[2].ndim)
    return ()


def _axis_of(letter: str, subscripts: str, rank: int) -> int:
    place = subscripts.index(letter)
    return rank - len(subscripts) + place if "." in subscripts[:place] else place


def run_quickly(function: Any, kind: Kind, args: Any, keywords: Any) -> Any:
    """Products of half-precision matrices, and a plain einsum, do not use BLAS."""
    keywords = keywords | {"optimize": True} if function is np.einsum else keywords
    arrays = [each for each in args if isinstance(each, np.ndarray)]
    halves = {each.dtype for each in arrays if each.dtype.name in ("float16", "bfloat16")}
    if kind != "product" or not halves or "dtype" in keywords:
        return function(*args, **keywords)
    singles = [each.astype("f4") if getattr(each, "dtype", 0) in halves else each for each in args]
    result = function(*singles, **keywords)
    return result.astype(arrays[0].dtype) if len({each.dtype for each in arrays}) == 1 else result


def replay(
    function: Any,
    slots: Any,
    part: int | None,
    dtype: DType,
    kind: Kind,
    *operands: HostArray,
) -> HostArray:
    def filled(each: Any) -> Any:
        if isinstance(each, Slot):
            values = operands[each.position]
            # From a narrow integer, NumPy would compute in a narrow float.
            if dtype.is_float and kind == "elementwise" and values.dtype.kind in "biu":
                return values.astype(np.float64)
            return values.item() if each.is_number else values
        return np.float64 if dtype.is_float and isinstance(each, type | np.dtype) else each

    args, keywords = mapped(filled, slots)
    if dtype.is_float and keywords.get("dtype"):
        keywords["dtype"] = np.float64
    result = run_quickly(function, kind, args, keywords)
    values = np.asarray(result if part is None else result[part])
    return converted(values, dtype) if dtype.float_format and dtype.itemsize > 1 else values


def assigned(assign: Callable[..., None], target: Any, *args: Any) -> Any:
    changed = target.copy()
    assign(changed, *args)
    return changed


def _mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """NumPy sums half-precision values in float32 here, and integers in float64."""
    result = dtype or (np.float64 if x.dtype.kind in "biu" else x.dtype)
    wide = x.astype(np.float32 if np.dtype(result).itemsize < 4 else result)
    count = prod(x.shape[each] for each in reduced_axes(axis, x.ndim))
    return (np.sum(wide, axis, keepdims=keepdims) / count).astype(result)


def _variance(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    centred = x - _mean(x, axis, dtype, keepdims=True)
    count = prod(x.shape[each] for each in reduced_axes(axis, x.ndim))
    return np.sum(centred * centred, axis, keepdims=keepdims) / (count - ddof)


def _length(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if (ord is not None and (ord != 2 or not isinstance(axis, int))) or x.dtype.kind == "c":
        return NotImplemented
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


def _triangle(compare: Any, x: Any, k: int = 0) -> Any:
    """By a comparison of positions, which is what a misplaced mask changes."""
    ones = np.ones_like(x, np.int64, shape=x.shape[-2:])
    rows, columns = (np.cumsum(ones[:, :1], 0) - 1, np.cumsum(ones[:1], 1) - 1)
    kept = compare(columns - rows, k)
    return kept & x if x.dtype == bool else np.where(kept, x, np.zeros_like(x, shape=()))


PLAIN_FORMS: dict[Any, Callable[..., Any]] = {
    np.mean: _mean,
    np.var: _variance,
    np.std: lambda *args, **keywords: np.sqrt(_variance(*args, **keywords)),
    np.linalg.norm: _length,
    np.tril: lambda *args, **keywords: _triangle(np.less_equal, *args, **keywords),
    np.triu: lambda *args, **keywords: _triangle(np.greater_equal, *args, **keywords),
    np.astype: lambda x, dtype, **_: x.astype(dtype),
}
