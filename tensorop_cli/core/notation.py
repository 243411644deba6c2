"""Shapes, layouts, slices and byte sizes, read as people type and paste them."""

import re
from types import EllipsisType

from tensorop_cli.core.dtypes import find_dtype, parse_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import (
    MAX_BYTES,
    MAX_RANK,
    AnyLayout,
    Layout,
    PartialShape,
    Shape,
    dense_layout,
    is_known,
    strided_layout,
)
from tensorop_cli.core.text import plural
from tensorop_cli.core.views import Index, indexed

MAX_TEXT = 4096

_BRACKETS = ("()", "[]", "{}")
_WRAPPERS = ("torch.Size", "TensorShape", "Shape")
_UNKNOWN = ("?", "None")
_MINUS_SIGN, _TIMES_SIGN = "\u2212", "\u00d7"
_LAYOUT = r"([\w.]+) ?\[([^\]]*)\](?: ?: ?(\([^)]*\)|\[[^\]]*\]))?(?: ?\+ ?([^ \[]+))?"
_SLICES = r"((?: ?\[[^\[\]]*\])*)"
_MEGENGINE_AXIS = r" ?(\S+?) ?\( ?(\S+?) ?\) ?"


def parse_integer(text: str) -> int:
    digits = text.strip().replace(_MINUS_SIGN, "-")
    if not re.fullmatch(r"[+-]?[0-9]+(_[0-9]+)*", digits):
        raise InputError(f"{text.strip()[:40]!r} is not a whole number")
    if len(digits) > 40 or abs(int(digits)) > MAX_BYTES:
        raise InputError(f"{digits[:40]} is past the limit of 2^63 - 1")
    return int(digits)


def parse_sizes(text: str) -> PartialShape:
    """`2,3`, `2x3`, `(2, 3)`, `torch.Size([2, 3])`; `?` is unknown. Negative numbers pass."""
    body = _tidy(text)
    if not body:
        raise InputError("the shape is empty", "Write sizes such as 2,3, or () for a scalar.")
    for wrapper in _WRAPPERS:
        body = body.removeprefix(wrapper)
    while len(body) > 1 and body[0] + body[-1] in _BRACKETS:
        body = body[1:-1].strip()
    if not body:
        return ()
    items = re.split(f" ?[,xX{_TIMES_SIGN}] ?| ", body.removesuffix(",").strip())
    if len(items) > MAX_RANK:
        raise InputError(f"a shape of {len(items)} axes is past the limit of {MAX_RANK}")
    if re.search(r"[0-9],0[0-9]{2}\b", body):
        raise InputError(
            f"{text!r} seems to have a comma between thousands",
            "A comma parts axes: write 1024, not 1,024.",
        )
    try:
        return tuple(None if item in _UNKNOWN else parse_integer(item) for item in items)
    except InputError as error:
        raise InputError(
            f"cannot read {text!r} as a list of numbers: {error.message}",
            "Write it as 2,3 or 2x3 or '(2, 3)'.",
        ) from None


def parse_integers(text: str) -> tuple[int, ...]:
    sizes = parse_sizes(text)
    if not is_known(sizes):
        raise InputError(f"every number in {text!r} must be known")
    return sizes


def parse_shape(text: str) -> Shape:
    """A shape whose sizes are all known and not negative."""
    shape = parse_integers(text)
    _reject_negative(shape, text)
    return shape


def is_layout_text(text: str) -> bool:
    """Whether the text sets out to be a layout, such as `f32[2,3]`, and not a file's name."""
    head, bracket, _ = text.partition("[")
    return text.lstrip().startswith("{") or bool(bracket and (find_dtype(head) or head == "float"))


def parse_layout(text: str) -> AnyLayout:
    """`f32[2,3]`, `f32[2,3]:(1,2)+4`, `f32[?,3]`, `f32[...]` or `{2(3),3(1) Float32}`.

    NumPy slices may follow any but the last: `f32[2,3][:,::2]`.
    """
    tidy = _tidy(text)
    if tidy.startswith("{"):
        return _parse_megengine(tidy)
    match = re.fullmatch(_LAYOUT + _SLICES, tidy)
    if match is None:
        raise InputError(
            f"cannot read {text!r} as a layout",
            "Write DTYPE[SHAPE], then :(STRIDES) and +OFFSET if needed: 'f32[2,3]:(1,2)+4'.",
        )
    name, sizes, steps, start, slices = match.groups()
    layout = _unsliced_layout(text, name, sizes, steps, start)
    for index in re.findall(r"\[([^\]]*)\]", slices):
        if not isinstance(layout, Layout):
            raise InputError(f"cannot slice {text!r}", "Give every size and stride.")
        layout = indexed(layout, parse_index(index))
    return layout


def format_layout(layout: AnyLayout) -> str:
    """The text that `parse_layout` reads back."""
    if layout.shape is None:
        return f"{layout.dtype.short}[...]"
    text = f"{layout.dtype.short}[{_commas(layout.shape)}]"
    if not layout.contiguous:
        unknown = (None,) * len(layout.shape)
        text += f":({_commas(layout.strides or unknown)})"
    return f"{text}+{layout.offset}" if layout.offset else text


def parse_index(text: str) -> Index:
    """What stands between the brackets of a NumPy basic slice: `0, :, ::2`."""
    body = _tidy(text)
    if body == "()":
        return ()
    try:
        return tuple(_parse_position(item.strip()) for item in body.removesuffix(",").split(","))
    except InputError as error:
        raise InputError(
            f"cannot read the slice [{text}]: {error.message}",
            "Use integers, start:stop:step, ... and None, as in NumPy.",
        ) from None


def parse_bytes(text: str) -> int:
    """`256MiB`, `2G`, `1.5 GB`, `4096`. KB, MB and GB are decimal; the rest are binary."""
    match = re.fullmatch(
        r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(ib|i|b)?|b)?", _tidy(text).lower()
    )
    if match is None:
        raise InputError(f"cannot read {text!r} as a size", "Write it as 256MiB or 2GiB.")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def _parse_position(text: str) -> int | slice | EllipsisType | None:
    if text == "...":
        return ...
    if text == "None":
        return None
    if ":" not in text:
        return parse_integer(text)
    parts = [
        None if part.strip() in ("", "None") else parse_integer(part) for part in text.split(":")
    ]
    if len(parts) > 3:
        raise InputError(f"{text!r} has too many colons")
    if parts[2:] == [0]:
        raise InputError("a step cannot be 0")
    return slice(*parts)


def _unsliced_layout(
    text: str, name: str, sizes: str, steps: str | None, start: str | None
) -> AnyLayout:
    dtype = parse_dtype(name)
    shape = None if sizes.strip() in ("...", "\u2026") else parse_sizes(f"[{sizes}]")
    _reject_negative(shape or (), text, "Write ? for an unknown size.")
    offset = parse_integer(start) if start else 0
    if offset < 0:
        raise InputError(
            f"the offset in {text!r} is negative", "Count it from the start of the storage."
        )
    if steps is None:
        return _within_limits(dense_layout(dtype, shape)._replace(offset=offset))
    strides = parse_sizes(steps)
    if shape is None:
        raise InputError(f"{text!r} has strides but no rank", "Write ? for each unknown size.")
    if len(strides) != len(shape):
        raise InputError(
            f"{text!r} has {plural(len(shape), 'size')} but {plural(len(strides), 'stride')}",
            "Give one stride for each axis, in elements.",
        )
    return _within_limits(strided_layout(dtype, shape, strides, offset))


def _parse_megengine(text: str) -> AnyLayout:
    match = re.fullmatch(r"\{(.*?) ?([A-Za-z]\w*) ?\}", text)
    items = match[1].split(",") if match and match[1] else []
    axes = [axis for item in items if (axis := re.fullmatch(_MEGENGINE_AXIS, item))]
    if match is None or len(axes) != len(items):
        raise InputError(
            f"cannot read {text!r} as a MegEngine layout",
            "It gives SIZE(STRIDE) for each axis, then the dtype: '{2(3),3(1) Float32}'.",
        )
    shape = tuple(parse_integer(axis[1]) for axis in axes)
    _reject_negative(shape, text)
    strides = tuple(parse_integer(axis[2]) for axis in axes)
    return _within_limits(strided_layout(parse_dtype(match[2]), shape, strides))


def _within_limits(layout: AnyLayout) -> AnyLayout:
    if isinstance(layout, Layout):
        low, high = layout.bounds
        if max(high, high - low) * layout.dtype.itemsize > MAX_BYTES:
            raise InputError(f"{format_layout(layout)} spans more than the limit of 2^63 - 1 bytes")
    return layout


def _reject_negative(shape: PartialShape, text: str, hint: str | None = None) -> None:
    if any(size is not None and size < 0 for size in shape):
        raise InputError(f"{text!r} has a negative size", hint)


def _commas(numbers: PartialShape) -> str:
    return ",".join("?" if number is None else str(number) for number in numbers)


def _tidy(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise InputError(f"a text of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    return " ".join(text.split())
