"""Softmax on the compiled core."""

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.scaled import Scaled
from tensorop_cli.native.cpu.bands import BandKernel
from tensorop_cli.native.lines import Lines
from tensorop_cli.ops.softmax.kernels.interface import ExpSums, Form

# A longer row's terms would not stay in cache, so are computed twice instead.
_MOST_TERMS_KEPT = 1 << 18


class CpuSoftmax(BandKernel):
    def exp_sums(self, form: Form, x: Array) -> ExpSums:
        lines = Lines.of([x], None, (form.axis,))
        sums = ExpSums(self.doubles(lines.count), self.doubles(lines.count))
        self.call("softmax", lines, form.log, form.scale, sums)
        return sums

    def forward(self, form: Form, x: Array, out: Array, sums: ExpSums | None = None) -> Array:
        lines = Lines.of([x], out, (form.axis,))
        terms = self.doubles(min(x.size, _MOST_TERMS_KEPT))
        self.call("softmax", lines, form.log, form.scale, sums or (), terms)
        return lines.out

    def gradient_sums(self, form: Form, y: Array, dy: Array) -> Scaled:
        lines = Lines.of([y, dy], None, (form.axis,))
        totals = self.doubles(lines.count)
        self.call("softmax_backward", lines, form.log, form.scale, (totals,))
        return Scaled(totals, None)

    def backward(
        self, form: Form, y: Array, dy: Array, out: Array, sums: Scaled | None = None
    ) -> Array:
        lines = Lines.of([y, dy], out, (form.axis,))
        self.call("softmax_backward", lines, form.log, form.scale, (sums.values,) if sums else ())
        return lines.out


KERNEL = CpuSoftmax
