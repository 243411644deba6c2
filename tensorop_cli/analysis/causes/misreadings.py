"""Causes under which the kernel is right, and its dump is being read wrongly."""

from collections.abc import Iterator
from itertools import combinations, permutations
from math import prod

import numpy as np

from tensorop_cli.analysis.case import Case, squeezed
from tensorop_cli.analysis.causes.cause import Cause
from tensorop_cli.analysis.causes.rivals import Rival
from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.normalisation import Normalisation
from tensorop_cli.analysis.p_norm import PNorm
from tensorop_cli.analysis.precision import HALVES, coarser
from tensorop_cli.analysis.rows import in_shape, index_of, numbers
from tensorop_cli.analysis.subject import Subject
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_shape
from tensorop_cli.core.views import permuted
from tensorop_cli.store.tensor import HostArray, Storage, Tensor

_MOST_AXES_PERMUTED = 5
_EXAMPLES_TRIED = 8
_NARROWER = {FLOAT32: (FLOAT16, BFLOAT16), FLOAT64: (FLOAT32, FLOAT16, BFLOAT16)}


def other_dtypes(case: Case) -> Iterator[Rival]:
    subject, got, ref = case.subject, case.got, case.origin.ref
    first, x = next(iter(subject.operands.items()))
    stored = got.layout.dtype
    for dtype in HALVES:
        if stored.itemsize == 2 and stored != dtype:
            evidence = f"the values are right if the bits are read as {dtype}, not {stored}"
            fix = f"name the dump as {'FILE' if '@' in ref else ref}@{dtype.short}"
            held = _held_to(subject, coarser(dtype, x.layout.dtype) or dtype)
            yield Rival(Cause("wrong-dtype", evidence, fix), held, _read_as(got, dtype))
        if x.layout.dtype.itemsize == 2 and x.layout.dtype != dtype:
            every = {name: _read_as(each, dtype) for name, each in subject.operands.items()}
            only_x = {**subject.operands, first: every[first]}
            for what, operands in (("every input", every), ("x", only_x)):
                what += " and the dump" * (stored.itemsize == 2 and stored != dtype)
                evidence = f"the values are right if the bits of {what} are read as {dtype}"
                cause = Cause("wrong-dtype", evidence, f"add @{dtype.short} to their names")
                held = _held_to(subject, dtype)._replace(operands=operands)
                yield Rival(cause, held, _read_as(got, dtype))
    # NumPy has no bfloat16, so results are often widened before they are saved.
    for dtype in _NARROWER.get(subject.dtype or stored, ()):
        is_main = case.origin.output == case.origin.step.step.op.outputs[0]
        way = f"pass --out-dtype {dtype.short}" if is_main else "save the dump in it"
        cause = Cause(
            "wrong-dtype",
            f"the dump is {stored}, but every value is a {dtype}, and as that it is right",
            f"if the kernel is meant to work in {dtype}, {way}",
        )
        for inputs_as in (None, dtype):
            yield Rival(cause, _held_to(subject, dtype)._replace(inputs_as=inputs_as), got, dtype)


def other_orders(case: Case) -> Iterator[Rival]:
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
        yield Rival(Cause("transposed", evidence, fix), case.subject, restored)


def other_shape(case: Case) -> Cause:
    """The same number of values, in the same order."""
    got, want, params = case.got.layout.shape, case.subject.shape, case.origin.step.inference.params
    fix, alike = f"reshape the dump to {format_shape(want)}", squeezed(got) == squeezed(want)
    if alike and "keepdims" in params and len(got) != len(want):
        fix += f", or pass --{'no-' * bool(params['keepdims'])}keepdims"
    elif alike and "axis" in params and case.subject.model.reach == "row" and len(got) > len(want):
        fix += ", or pass --like torch, which keeps the normalised axes"
    right = "the values are right, but " * (case.values_match or not alike)
    evidence = f"{right}the shape is {format_shape(got)}, not {format_shape(want)}"
    return Cause("transposed" if alike and len(got) == len(want) else "wrong-shape", evidence, fix)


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
        if bound < abs(numbers(got.tile(box)).item() - want) < np.inf:
            return False
    return True


def _held_to(subject: Subject, dtype: DType) -> Subject:
    model = subject.model
    if isinstance(model, Normalisation | PNorm):
        return subject._replace(model=model._replace(arithmetic=Arithmetic(dtype)), dtype=dtype)
    return subject._replace(model=Given(dtype), dtype=dtype)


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
