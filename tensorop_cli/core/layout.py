"""Where a tensor's elements lie in its storage. Strides and offsets count elements."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeGuard

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_shape

MAX_RANK = 32
MAX_BYTES = 2**63 - 1

Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...]
Box = tuple[tuple[int, int], ...]
"""A block of a tensor: for each axis, its first index and its size."""


class Layout(NamedTuple):
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, dtype: DType, shape: Sequence[int]) -> "Layout":
        """The C-contiguous layout."""
        return cls(dtype, tuple(shape), dense_strides(shape))

    @classmethod
    def fortran(cls, dtype: DType, shape: Sequence[int]) -> "Layout":
        return cls(dtype, tuple(shape), dense_strides(shape[::-1])[::-1])

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the values when held densely."""
        return self.size * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        return _is_dense(self.shape[::-1], self.strides[::-1])

    @property
    def fortran_contiguous(self) -> bool:
        return _is_dense(self.shape, self.strides)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest storage element that is read, and the one after the highest."""
        if self.size == 0:
            return self.offset, self.offset
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low = self.offset + sum(reach for reach in reaches if reach < 0)
        return low, self.offset + sum(reach for reach in reaches if reach > 0) + 1

    def tile(self, box: Box) -> "Layout":
        offset = self.offset
        for (start, _), stride in zip(box, self.strides, strict=True):
            offset += start * stride
        return Layout(self.dtype, box_shape(box), self.strides, offset)

    def collapsed(self) -> "Layout":
        """The same elements in the same order, on as few axes as possible."""
        if self.size == 0:
            return Layout(self.dtype, (0,), (1,), self.offset)
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if strides and strides[-1] == stride * size:
                shape[-1] *= size
                strides[-1] = stride
            else:
                shape.append(size)
                strides.append(stride)
        return Layout(self.dtype, tuple(shape), tuple(strides), self.offset)


class PartialLayout(NamedTuple):
    """A layout of which something is unknown: a size, the rank (`shape` is None) or a stride."""

    dtype: DType
    shape: PartialShape | None
    strides: Shape | None = None
    offset: int = 0
    contiguous: bool | None = None


AnyLayout = Layout | PartialLayout


def is_known(shape: PartialShape | None) -> TypeGuard[Shape]:
    return shape is not None and None not in shape


def dense_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def dense_layout(dtype: DType, shape: PartialShape | None) -> AnyLayout:
    """The C-contiguous layout, as far as the shape tells it."""
    check_limits(dtype, shape)
    if is_known(shape):
        return Layout.dense(dtype, shape)
    # No stride depends on the first size.
    inner = None if shape is None else shape[1:]
    strides = dense_strides((1, *inner)) if is_known(inner) else None
    return PartialLayout(dtype, shape, strides, contiguous=True)


def strided_layout(
    dtype: DType, shape: PartialShape | None, strides: PartialShape | None, offset: int = 0
) -> AnyLayout:
    check_limits(dtype, shape)
    if not is_known(strides):
        return PartialLayout(dtype, shape, None, offset)
    if is_known(shape):
        return Layout(dtype, shape, strides, offset)
    return PartialLayout(dtype, shape, strides, offset)


def check_limits(dtype: DType, shape: PartialShape | None) -> None:
    if shape is None:
        return
    if len(shape) > MAX_RANK:
        raise InputError(f"a tensor of {len(shape)} axes is past the limit of {MAX_RANK}")
    if prod(size for size in shape if size) * dtype.itemsize > MAX_BYTES:
        raise InputError(
            f"a {dtype} tensor of shape {format_shape(shape)} is past the limit of 2^63 - 1 bytes"
        )


def whole_box(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([size for _, size in box])


def operand_box(shape: Shape, box: Box) -> Box:
    """The part that a box touches of a tensor which is broadcast along its axes of size 1."""
    return tuple([(0, 1) if size == 1 else part for size, part in zip(shape, box, strict=True)])


def _is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the axes, fastest first, leave no gaps. A size-1 axis's stride means nothing."""
    expected = 1
    for size, stride in zip(shape, strides, strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True
