"""Driving a plan: its passes over the tiles, and the merging of what they return."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box, box_shape, operand_box, whole_box
from tensorop_cli.engine.overflow import overflow_warnings
from tensorop_cli.engine.plan import Plan, boxes, tile_count
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.sums import Sum, WideSum
from tensorop_cli.engine.work import Pass, State, Work
from tensorop_cli.engine.worker import BoundPass, TileResult, TileTask
from tensorop_cli.native.overflow_flag import note_overflow, take_overflow
from tensorop_cli.tensors.tensor import HostArray, Tensor

# A result this large would not stay in any cache until it is next read.
_FAR_OUTPUT_BYTES = 16 << 20
_BLOCKS_PER_WORKER = 4


class Passes:
    """A block is the tiles that share their rows; a fused plan has one tile in each."""

    def __init__(
        self,
        work: Work,
        plan: Plan,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Sequence[Tensor]],
        sums: Mapping[str, Sum | WideSum],
        runtime: Runtime,
    ) -> None:
        self._work, self._plan, self._runtime = work, plan, runtime
        self._inputs, self._outputs, self._sums = inputs, outputs, sums
        far_output = runtime.in_memory and any(
            tensor.layout.nbytes >= _FAR_OUTPUT_BYTES
            and tensor.layout.dtype == work.outputs[name].dtype
            for name, tensors in outputs.items()
            for tensor in tensors
        )
        self._executor = runtime.executor(work, plan, far_output)
        self._itemsize = next(iter(inputs.values())).layout.dtype.itemsize
        self._bytes_done = 0

    def run(self) -> None:
        work, plan = self._work, self._plan
        block = tuple(
            size if axis in work.reduced else plan.tile[axis]
            for axis, size in enumerate(work.domain)
        )
        blocks = boxes(whole_box(work.domain), block)
        self._count_bytes()
        with np.errstate(all="ignore"):
            if len(plan.passes) == 1 and plan.passes[0].merge is None:
                tiles = blocks
                if block != plan.tile:
                    tiles = (box for each in blocks for box in boxes(each, plan.tile))
                self._run(plan.passes[0], (TileTask(box, ()) for box in tiles))
                return
            # A few blocks at a time: enough tiles for every worker, and little state to hold.
            wanted_tiles = _BLOCKS_PER_WORKER * self._executor.workers
            count = -(-wanted_tiles // tile_count(block, plan.tile))
            while batch := list(islice(blocks, count)):
                known: dict[Box, tuple[State, ...]] = dict.fromkeys(batch, ())
                for step in plan.passes:
                    self._run_split(step, known)

    def _run_split(self, step: Pass, known: dict[Box, tuple[State, ...]]) -> None:
        tile = self._plan.tile
        tasks = (
            TileTask(box, state) for block, state in known.items() for box in boxes(block, tile)
        )
        if step.merge is None:
            self._run(step, tasks)
            return
        folds = {block: _Fold(step.merge, step.left_to_right) for block in known}
        owners = (block for block in known for _ in boxes(block, tile))
        self._run(step, tasks, lambda partial: folds[next(owners)].add(partial))
        for block, fold in folds.items():
            take_overflow()
            with np.errstate(over="call", call=note_overflow):
                state, finished = step.conclude(fold.result())
            for values in finished.values() if take_overflow() else ():
                self._runtime.warnings |= dict.fromkeys(overflow_warnings(values, FLOAT64, ()))
            known[block] += (state,)
            for name, values in finished.items():
                self._write(name, block, values)

    def _run(
        self, step: Pass, tasks: Iterable[TileTask], collect: Callable[[State], None] | None = None
    ) -> None:
        bound = BoundPass(self._work, step, self._inputs, self._outputs, frozenset(self._sums))
        self._executor.run(bound, tasks, partial(self._take, collect or step.collect))

    def _take(self, collect: Callable[[State], None] | None, result: TileResult) -> None:
        runtime, work = self._runtime, self._work
        if collect:
            with np.errstate(all="ignore"):
                collect(result.partial)
        for name, share in result.shares.items():
            box, spans = work.outputs[name].box(result.box), work.outputs[name].spans(work.domain)
            first = not any(start % n for (start, _), n in zip(result.box, spans, strict=True))
            with np.errstate(all="ignore"):
                self._sums[name].add(box, share, first)
        for phase, seconds in result.seconds.items():
            side_by_side = phase not in runtime.backend.shared_phases
            runtime.seconds[phase] += seconds / self._executor.workers if side_by_side else seconds
        if work.kernels:
            runtime.kernels[result.kernel] += 1
        runtime.warnings |= dict.fromkeys(result.warnings)
        if runtime.progress:
            self._bytes_done += prod(box_shape(result.box)) * self._itemsize
            total = prod(work.domain) * self._itemsize * len(self._plan.passes)
            runtime.progress(self._bytes_done, total)

    def _write(self, name: str, block: Box, values: HostArray) -> None:
        space = self._runtime.between_tiles()
        for tensor in self._outputs.get(name, ()):
            tile = tensor.tile(operand_box(tensor.layout.shape, block))
            dtype, shape, *_ = tile.layout
            rounded = space.buffer(name, shape, dtype)
            space.device.convert(values.reshape(shape), FLOAT64, rounded, dtype)
            if space.may_wait:
                found = overflow_warnings(rounded, dtype, [(values, FLOAT64)])
                self._runtime.warnings |= dict.fromkeys(found)
            space.store(tile, rounded)

    def _count_bytes(self) -> None:
        counts = self._runtime.bytes
        for step in self._plan.passes:
            read = sum(self._inputs[name].layout.nbytes for name in step.reads)
            counts["read"] += read
            counts["compute"] += read
        # The kernels fill an output whether or not it is then written.
        for operand in self._work.outputs.values():
            counts["compute"] += prod(operand.shape) * operand.dtype.itemsize
        for tensors in self._outputs.values():
            counts["write"] += sum(tensor.layout.nbytes for tensor in tensors)


class _Fold:
    """Merges states from left to right, or in a fixed binary tree, whose rounding grows slowly."""

    def __init__(self, merge: Callable[[State, State], State], left_to_right: bool) -> None:
        self._merge, self._left_to_right = merge, left_to_right
        self._stack: list[tuple[int, State]] = []

    def add(self, state: State) -> None:
        depth = 0
        while self._stack and (self._left_to_right or self._stack[-1][0] == depth):
            state = self._merge(self._stack.pop()[1], state)
            depth += 1
        self._stack.append((depth, state))

    def result(self) -> State:
        _, state = self._stack.pop()
        while self._stack:
            state = self._merge(self._stack.pop()[1], state)
        return state
