"""Running one piece of work: fit tensors to its operands, plan it, and deliver its outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.layout import Layout, Shape, box_shape, whole_box
from tensorop_cli.core.text import format_bytes
from tensorop_cli.core.views import reshaped
from tensorop_cli.engine.overflow import overflow_warning
from tensorop_cli.engine.passes import Passes
from tensorop_cli.engine.plan import Limits, Plan, make_plan
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.sums import Sum, WideSum
from tensorop_cli.engine.work import Work, copy_work
from tensorop_cli.engine.worker import has_kernel
from tensorop_cli.tensors.cached import keeping_tiles
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import Tensor


class Destination(NamedTuple):
    """`create` makes the dense tensors that take an output, given the tile shape if it has one."""

    dtype: DType
    shape: Shape
    create: Callable[[Shape | None], Sequence[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> "Destination":
        return cls(tensor.layout.dtype, tensor.layout.shape, lambda _: (tensor,))


def run_work(
    work: Work, inputs: Mapping[str, Tensor], outputs: Mapping[str, Destination], runtime: Runtime
) -> None:
    if 0 in work.domain:
        for name, destination in outputs.items():
            _fill(work.outputs[name].when_empty, destination, runtime)
        return
    operands = {
        name: in_shape(inputs[name], operand.shape, runtime)
        for name, operand in work.inputs.items()
    }
    plan = _plan(work, operands, outputs, runtime)
    runtime.plans.append(plan)
    if runtime.dry_run:
        return

    direct: dict[str, Sequence[Tensor]] = {}
    sums: dict[str, Sum | WideSum] = {}
    staged: list[tuple[Tensor, Destination]] = []
    for name, destination in outputs.items():
        operand = work.outputs[name]
        tile = box_shape(operand.box(whole_box(plan.tile)))
        if operand.summed and operand.is_shared(plan.domain, plan.tile):
            kind = WideSum if operand.wide else Sum
            sums[name] = kind(partial(runtime.scratch, FLOAT64, operand.shape))
            staged.append((_dense_in_shape(sums[name].total, destination.shape), destination))
            continue
        tensors = destination.create(_tile_in_shape(tile, operand.shape, destination.shape))
        direct[name] = [_dense_in_shape(tensor, operand.shape) for tensor in tensors]
        if not all(_takes_tiles(tensor, tile) for tensor in direct[name]):
            scratch = runtime.scratch(destination.dtype, destination.shape)
            direct[name] = [_dense_in_shape(scratch, operand.shape)]
            staged += [(scratch, Destination.of(tensor)) for tensor in tensors]
    Passes(work, plan, operands, direct, sums, runtime).run()
    if any(isinstance(each, WideSum) and each.overflowed for each in sums.values()):
        runtime.warnings[overflow_warning(FLOAT64)] = None
    for tensor, destination in staged:
        copy(tensor, destination, runtime)


def copy(source: Tensor, destination: Destination, runtime: Runtime) -> None:
    """Write the values in C order. The destination may have another shape and another dtype."""
    work = copy_work(source.layout.shape, destination.dtype)
    run_work(work, {"x": source}, {"y": destination}, runtime)


def densified(tensor: Tensor, runtime: Runtime) -> Tensor:
    """A contiguous copy in scratch space."""
    scratch = runtime.scratch(tensor.layout.dtype, tensor.layout.shape)
    copy(tensor, Destination.of(scratch), runtime)
    return scratch


def viewed(tensor: Tensor, view: Callable[[Layout], Layout | None]) -> Tensor | None:
    """None where the view does not exist, or cannot be read from this storage."""
    layout = view(tensor.layout)
    if layout is None or not tensor.storage.can_address(layout):
        return None
    return tensor.view(layout)


def in_shape(tensor: Tensor, shape: Shape, runtime: Runtime) -> Tensor:
    """The tensor's first values, in C order, in this shape. A view where there is one."""
    if tensor.layout.size > prod(shape):
        return densified(tensor, runtime).view(Layout.dense(tensor.layout.dtype, shape))
    as_view = viewed(tensor, lambda layout: reshaped(layout, shape))
    return as_view or _dense_in_shape(densified(tensor, runtime), shape)


def _dense_in_shape(dense: Tensor, shape: Shape) -> Tensor:
    layout = reshaped(dense.layout, shape)
    assert layout is not None
    return dense.view(layout)


def _plan(
    work: Work, operands: dict[str, Tensor], outputs: Mapping[str, Destination], runtime: Runtime
) -> Plan:
    """Replaces chunked operands by dense copies if no tile of whole chunks fits the budget."""
    backend, settings = runtime.backend, runtime.settings
    limits = Limits(
        settings.memory,
        settings.threads,
        work.tile_elements
        or backend.tile_elements(prod(work.domain), work.dtype.itemsize, runtime.in_memory),
        runtime.in_memory,
        array_code=backend.kernel == "array"
        or not has_kernel(work, "cuda" if backend.kernel == "cuda" else "cpu"),
    )
    dtypes = {name: operand.dtype for name, operand in work.outputs.items()}
    dtypes |= {name: destination.dtype for name, destination in outputs.items()}
    plan = make_plan(work, operands, dtypes, limits)
    if plan is None:
        for name, tensor in operands.items():
            if tensor.storage.grain(tensor.layout):
                operands[name] = densified(tensor, runtime)
        return _plan(work, operands, outputs, runtime)
    # Decoding once, into scratch space, costs less than decoding in every pass.
    packed = [name for name, tensor in operands.items() if tensor.storage.compressed]
    if packed and len(plan.passes) > 1 and settings.scheduler is None:
        for name in packed:
            room = runtime.scratch(operands[name].layout.dtype, operands[name].layout.shape)
            operands[name] = keeping_tiles(operands[name], room)
    if plan.memory > settings.memory:
        part = "the smallest piece of the work" if work.cut else "one chunk of the input"
        runtime.warnings[f"{part} needs {format_bytes(plan.memory)}, more than --memory"] = None
    return plan


def _fill(value: float, destination: Destination, runtime: Runtime) -> None:
    if 0 in destination.shape:
        if not runtime.dry_run:
            destination.create(None)
        return
    constant = array_tensor(np.array(value), FLOAT64)
    strides = (0,) * len(destination.shape)
    copy(constant.view(Layout(FLOAT64, destination.shape, strides)), destination, runtime)


def _tile_in_shape(tile: Shape, fine: Shape, coarse: Shape) -> Shape | None:
    """A tile of `fine` as a grid on `coarse`, if merging axes of the one gives the other."""
    axes = [(size, extent) for size, extent in zip(fine, tile, strict=True) if size > 1]
    grid = []
    for size in reversed(coarse):
        merged = step = 1
        while merged < size:
            inner, extent = axes.pop()
            step = merged * extent if step == merged else gcd(step, merged)
            merged *= inner
        if merged != size:
            return None
        grid.append(step)
    return tuple(reversed(grid))


def _takes_tiles(tensor: Tensor, tile: Shape) -> bool:
    """Whether each tile covers whole chunks of the output."""
    storage, layout = tensor
    if not storage.can_address(layout):
        return False
    sizes = zip(tile, storage.grain(layout) or tile, layout.shape, strict=True)
    return all(extent % grain == 0 or extent == size for extent, grain, size in sizes)
