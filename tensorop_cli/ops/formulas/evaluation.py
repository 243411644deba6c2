"""Running a formula on one piece of its tensors."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.ops.formulas.declaration import Applied, Placed, Terms


class Library:
    """NumPy or CuPy, with SciPy's special functions under `special`.

    With `is_judged`, the formula's steps say what a sound kernel may round. Where kernels take
    other steps to the same value, and lose more by them, it should then take those.
    """

    def __init__(self, module: Any, is_judged: bool = False) -> None:
        self._module, self.is_judged = module, is_judged

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property
    def special(self) -> Any:
        return import_module("cupyx." * (self._module.__name__ == "cupy") + "scipy.special")


def evaluate(applied: Applied, xp: Library, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """`arrays` are the inputs' pieces and the positions. All have their axes as they are stored."""
    inputs, order = applied.inputs, list(applied.sizes)
    extents: dict[str, int] = {}
    for name, placed in inputs.items():
        for axis, size in zip(placed.axes, arrays[name].shape, strict=True):
            extents[axis] = size and max(size, extents.get(axis, 1)) * (extents.get(axis) != 0)
    terms = dict(arrays)
    for name, placed in inputs.items():
        if not placed.dtype.is_float and name not in applied.formula.as_stored:
            terms[name] = terms[name].astype("float64")
        for number, (axis, size) in enumerate(zip(placed.axes, arrays[name].shape, strict=True)):
            if 1 < size < extents[axis]:
                terms[name] = xp.repeat(terms[name], extents[axis] // size, number)
        terms[name] = _moved(terms[name], placed.axes, sorted(placed.axes, key=order.index))
    results = applied.formula.function(xp, Terms(**{**applied.terms, **terms}))
    results = results if isinstance(results, tuple) else (results,)
    return {
        name: _as_stored(result, placed, order, arrays)
        for (name, placed), result in zip(applied.outputs.items(), results, strict=True)
    }


def _as_stored(
    result: Array, placed: Placed, order: list[str], arrays: Mapping[str, Array]
) -> Array:
    result = _moved(result, sorted(placed.axes, key=order.index), placed.axes)
    for number, size in enumerate(arrays[placed.like].shape if placed.like else ()):
        if size != (own := result.shape)[number]:
            split = (*own[:number], size, own[number] // size, *own[number + 1 :])
            result = result.reshape(split).sum(number + 1)
    return result


def _moved(array: Array, axes: Any, wanted: Any) -> Array:
    return array if list(axes) == list(wanted) else array.transpose([*map(axes.index, wanted)])
