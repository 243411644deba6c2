"""Causes under which the kernel is right, and its dump is being read wrongly."""

from collections.abc import Iterator
from itertools import combinations, permutations
from math import prod

import numpy as np

from tensorop_cli.check.case import Case
from tensorop_cli.check.diagnosis.alternatives import Alternative
from tensorop_cli.check.diagnosis.faults import OpCheck
from tensorop_cli.check.float8 import last_rounding
from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import index_of, numbers, squeezed
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, DType, coarser
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.views import permuted
from tensorop_cli.engine.run_work import in_shape
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor

_MOST_AXES_PERMUTED = 5
_EXAMPLES_TRIED = 8
_NARROWER = {FLOAT32: (FLOAT16, BFLOAT16), FLOAT64: (FLOAT32, FLOAT16, BFLOAT16)}


def other_dtypes(case: Case) -> Iterator[Alternative]:
    subject, got, ref = case.subject, case.got, case.origin.ref
    first, x = next(iter(subject.operands.items()))
    stored = got.layout.dtype
    for dtype in HALVES:
        if stored.itemsize == 2 and stored != dtype:
            evidence = f"the values are right if the bits are read as {dtype}, not {stored}"
            fix = f"name the dump as {'FILE' if '@' in ref else ref}@{dtype.short}"
            held = subject.held_to(coarser(dtype, x.layout.dtype) or dtype)
            yield Alternative(
                Cause("wrong-dtype", evidence, fix, stage="dump"), held, _read_as(got, dtype)
            )
        if x.layout.dtype.itemsize == 2 and x.layout.dtype != dtype:
            every = {name: _read_as(each, dtype) for name, each in subject.operands.items()}
            only_x = {**subject.operands, first: every[first]}
            for what, operands in (("every input", every), ("x", only_x)):
                what += " and the dump" * (stored.itemsize == 2 and stored != dtype)
                evidence = f"the values are right if the bits of {what} are read as {dtype}"
                cause = Cause(
                    "wrong-dtype", evidence, f"add @{dtype.short} to their names", stage="dump"
                )
                held = subject.held_to(dtype)._replace(operands=operands)
                yield Alternative(cause, held, _read_as(got, dtype))
    # NumPy has no bfloat16, so results are often widened before they are saved.
    for dtype in _NARROWER.get(subject.dtype or stored, ()):
        way = (
            f"pass --out-dtype {dtype.short}"
            if case.origin.is_main_output
            else "save the dump in it"
        )
        cause = Cause(
            "wrong-dtype",
            f"the dump is {stored}, but every value is a {dtype}, and as that it is right",
            f"if the kernel is meant to work in {dtype}, {way}",
            stage="dump",
        )
        for inputs_as in (None, dtype):
            yield Alternative(
                cause, subject.held_to(dtype)._replace(inputs_as=inputs_as), got, dtype
            )


def widened_from(case: Case) -> DType | None:
    """The half dtype that has every value of a wider dump, as far as the sample shows."""
    sample = case.sample
    if not sample or case.subject.dtype not in _NARROWER or len(np.unique(sample.got)) < 4:
        return None
    for dtype in reversed(HALVES):
        holds_dump, holds_right = (
            np.array_equal(dtype.rounded(values), values, equal_nan=True)
            for values in (sample.got, sample.right.value)
        )
        if holds_dump and not holds_right:
            return dtype
    return None


def other_orders(case: Case) -> Iterator[Alternative]:
    """The values lie in the order of a permutation of the output, whatever the dump's shape."""
    shape, got = case.subject.shape, case.got
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if got.layout.size != prod(shape) or got.layout.size == 0:
        return
    for order in _orders(len(moving)):
        stored = in_shape(got, tuple(shape[moving[axis]] for axis in order), case.runtime)
        restored = stored.view(permuted(stored.layout, np.argsort(order).tolist()))
        if not _holds_examples(case, restored):
            continue
        dims = list(range(len(shape)))
        for place, axis in zip(moving, order, strict=True):
            dims[place] = moving[axis]
        fix = f"put them back with tensorop permute --dims {','.join(map(str, np.argsort(dims)))}"
        if (true_shape := tuple(shape[axis] for axis in dims)) != got.layout.shape:
            fix = f"reshape the dump to {format_shape(true_shape)}, then {fix}"
        evidence = f"the values are right, with the axes in the order {format_shape(dims)}"
        yield Alternative(Cause("transposed", evidence, fix, stage="dump"), case.subject, restored)


def other_shape(case: Case, op: OpCheck) -> Cause:
    """The same number of values, in the same order."""
    got, want = case.got.layout.shape, case.subject.shape
    fix, alike = f"reshape the dump to {format_shape(want)}", squeezed(got) == squeezed(want)
    if alike and (flags := op.flags_for_shape(case)):
        fix += f", or pass {flags}"
    right = "the values are right, but " * (case.values_match or not alike)
    evidence = f"{right}the shape is {format_shape(got)}, not {format_shape(want)}"
    return Cause(
        "transposed" if alike and len(got) == len(want) else "wrong-shape",
        evidence,
        fix,
        stage="dump",
    )


def _orders(rank: int) -> Iterator[Shape]:
    same = tuple(range(rank))
    if rank <= _MOST_AXES_PERMUTED:
        return (order for order in permutations(same) if order != same)
    swaps = ((*same[:a], b, *same[a + 1 : b], a, *same[b + 1 :]) for a, b in combinations(same, 2))
    return iter([same[::-1], *swaps])


def _holds_examples(case: Case, got: Tensor) -> bool:
    """A few single reads rule out most orders before any row is computed."""
    examples = case.tally.examples if case.tally and not case.rule.tolerance else []
    for position, _, want, bound in examples[:: len(examples) // _EXAMPLES_TRIED + 1]:
        box = tuple((at, 1) for at in index_of(position, got.layout.shape))
        bound += float(last_rounding(abs(want) + bound, case.subject.dtype))
        if bound < abs(numbers(got.tile(box)).item() - want) < np.inf:
            return False
    return True


def _read_as(tensor: Tensor, dtype: DType) -> Tensor:
    """The same bits as a half dtype. A tensor of another size of element stays as it is."""
    if tensor.layout.dtype.itemsize != 2:
        return tensor
    return Tensor(_Retyped(tensor), tensor.layout._replace(dtype=dtype))


class _Retyped(Storage):
    def __init__(self, tensor: Tensor) -> None:
        self.storage, self.stored = tensor.storage, tensor.layout.dtype

    def read(self, layout: Layout, out: HostArray) -> None:
        self.storage.read(layout._replace(dtype=self.stored), out.view(self.stored.carrier))

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("an input is only read")

    def can_address(self, layout: Layout) -> bool:
        return self.storage.can_address(layout)

    def grain(self, layout: Layout) -> Shape | None:
        return self.storage.grain(layout)
