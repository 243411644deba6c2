"""Softmax on the CUDA kernels."""

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.scaled import Scaled
from tensorop_cli.native.cuda.device import CudaDevice
from tensorop_cli.native.cuda.launches import Launch, softmax_launch
from tensorop_cli.native.cuda.programs import variant_name
from tensorop_cli.native.device import TYPE_CODES
from tensorop_cli.native.lines import Lines
from tensorop_cli.ops.softmax.kernels.interface import ExpSums, Form, merged_sums


class CudaSoftmax:
    """Lines too few to fill the GPU are cut into slices, whose sums are merged between launches."""

    dtypes = TYPE_CODES

    def __init__(self, device: CudaDevice, dtype: DType) -> None:
        self._device, self._dtype = device, dtype

    def exp_sums(self, form: Form, x: Array) -> ExpSums:
        lines = Lines.of([x], None, (form.axis,))
        tops, rests = self._for_each_slice(lines), self._for_each_slice(lines)
        self._launch("softmax", form, lines, top=tops, sum=rests)
        return merged_sums(tops, rests, form.scale)

    def forward(self, form: Form, x: Array, out: Array, sums: ExpSums | None = None) -> Array:
        lines = Lines.of([x], out, (form.axis,))
        if sums is None and self._plan(lines).numbers["slices"] > 1:
            sums = self.exp_sums(form, lines.inputs[0])
        top, rest = sums or (None, None)
        self._launch("softmax", form, lines, top=top, sum=rest)
        return lines.out

    def gradient_sums(self, form: Form, y: Array, dy: Array) -> Scaled:
        lines = Lines.of([y, dy], None, (form.axis,))
        totals = self._for_each_slice(lines)
        self._launch("softmax_backward", form, lines, sum=totals)
        return Scaled(totals.sum(axis=-1), None)

    def backward(
        self, form: Form, y: Array, dy: Array, out: Array, sums: Scaled | None = None
    ) -> Array:
        lines = Lines.of([y, dy], out, (form.axis,))
        if sums is None and self._plan(lines).numbers["slices"] > 1:
            sums = self.gradient_sums(form, *lines.inputs)
        self._launch("softmax_backward", form, lines, sum=sums.values if sums else None)
        return lines.out

    def _plan(self, lines: Lines) -> Launch:
        return softmax_launch(lines.sizes, self._device.launcher.limits)

    def _for_each_slice(self, lines: Lines) -> Array:
        return self._device.empty(lines.count, self._plan(lines).numbers["slices"])

    def _launch(self, kernel: str, form: Form, lines: Lines, **per_line: Array | None) -> None:
        plan, tensors = self._plan(lines), dict(zip(("x", "dy"), lines.inputs, strict=False))
        numbers = {"block_stride": lines.block_stride, "row_stride": lines.row_stride}
        self._device.launcher.launch(
            variant_name(kernel, self._dtype),
            plan.grid,
            {**plan.numbers, **numbers, "logarithm": form.log, "scale": form.scale},
            **tensors,
            **per_line,
            out=lines.out,
        )


KERNEL = CudaSoftmax
