"""Work that was one tile of dense floats in host memory, ready to run on other such arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType
from tensorop_cli.core.layout import Layout, whole_box
from tensorop_cli.engine.overflow import may_overflow, overflow_warnings
from tensorop_cli.engine.work import Arrays, Tile, Work
from tensorop_cli.engine.worker import kernel_for
from tensorop_cli.native.aligned import aligned_empty
from tensorop_cli.native.cpu.device import CpuDevice
from tensorop_cli.native.overflow_flag import note_overflow, take_overflow
from tensorop_cli.tensors.tensor import HostArray


class OneTile:
    """Runs the fused pass as a worker would, with no plan to make and nothing to measure.

    It keeps no array from one run to the next, so any number of threads may use it at once.
    """

    def __init__(
        self, work: Work, inputs: Mapping[str, DType], outputs: Mapping[str, Layout], build: str
    ) -> None:
        step = work.fused
        self._pass, self._box, self._dtype = step.run, whole_box(work.domain), work.dtype
        self._device, self._kernel = CpuDevice(build), kernel_for(work, "cpu")
        self._reads = [(name, inputs[name], *work.inputs[name][:2]) for name in step.reads]
        self._buffers = [
            (name, work.outputs[name].shape, work.outputs[name].dtype.carrier)
            for name in step.writes
            if name not in step.reads
        ]
        self._writes = [
            (name, work.outputs[name].dtype, layout.shape, layout.dtype)
            for name, layout in outputs.items()
        ]

    @staticmethod
    def can_run(work: Work) -> bool:
        return work.fused.merge is None and kernel_for(work, "cpu") is not None

    @np.errstate(all="ignore", over="call", call=note_overflow)
    def run(self, inputs: Mapping[str, HostArray]) -> dict[str, HostArray] | None:
        """Takes and gives carriers. None if the values need the array kernel, or a warning."""
        take_overflow()
        arrays: Arrays = {}
        for name, stored, shape, dtype in self._reads:
            values = inputs[name].reshape(shape)
            if stored is FLOAT64 and not self._device.is_ordinary(values):
                return None
            arrays[name] = values if stored is dtype else self._converted(values, stored, dtype)
        own = {name: aligned_empty(shape, carrier) for name, shape, carrier in self._buffers}
        arrays |= own
        self._pass(Tile(self._box, arrays, (), self._kernel(self._device, self._dtype)))
        outputs = {}
        for name, dtype, shape, wanted in self._writes:
            values = arrays[name]
            if wanted is not dtype:
                values = self._converted(np.ascontiguousarray(values), dtype, wanted)
            elif values is not own.get(name):
                values = values.copy()
            outputs[name] = values.reshape(shape)
        return None if take_overflow() else outputs

    def _converted(self, values: HostArray, dtype: DType, wanted: DType) -> Any:
        if dtype.itemsize >= FLOAT32.itemsize <= wanted.itemsize:
            # The same rounding, and quicker to call.
            return values.astype(wanted.name)
        converted = np.empty(values.shape, wanted.carrier)
        self._device.convert(values, dtype, converted, wanted)
        if may_overflow(dtype, wanted) and overflow_warnings(converted, wanted, [(values, dtype)]):
            note_overflow()
        return converted
