"""A GPU's conversions, and the reduction of lines that several kernels end with."""

import math

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.scaled import ORDINARY_EXPONENT
from tensorop_cli.native.cuda import launches
from tensorop_cli.native.cuda.launches import PACK_BYTES
from tensorop_cli.native.cuda.programs import Launcher, variant_name
from tensorop_cli.native.device import TYPE_CODES, Device


class CudaDevice(Device):
    """`name` is cuda or array. Both convert here, since CuPy's casts flush subnormals to zero."""

    def __init__(self, launcher: Launcher, name: str) -> None:
        self.launcher = launcher
        self.name = self.kind = name

    def is_ordinary(self, values: Array) -> bool:
        flag = self.launcher.cupy.zeros(1, "int32")
        grid = launches.elements_grid(values.size, self.launcher.limits)
        numbers = {"count": values.size, "limit": 2.0**ORDINARY_EXPONENT}
        self.launcher.launch("flag_extremes", grid, numbers, source=values, target=flag)
        return not flag.get()[0]

    def convert(self, source: Array, dtype: DType, target: Array, target_dtype: DType) -> None:
        assert target.flags.c_contiguous and target.size == source.size
        if dtype not in TYPE_CODES:
            source, dtype = dtype.widened(source), FLOAT64
        numbers = {
            "count": source.size,
            "source_format": TYPE_CODES[dtype],
            "target_format": TYPE_CODES[target_dtype],
        }
        grid = launches.elements_grid(source.size, self.launcher.limits)
        source = self.launcher.cupy.ascontiguousarray(source)
        self.launcher.launch("convert", grid, numbers, source=source, target=target)

    def reduced(
        self,
        term: str,
        x: Array,
        dtype: DType,
        p: float = 0.0,
        scale: Array | None = None,
        target: Array | None = None,
    ) -> Array:
        """(before, after), from (before, length, after). `term` names a struct of norms.cu."""
        before, _, after = x.shape
        walk, grid, sizes, _ = launches.lines_launch(x.shape, x.itemsize, self.launcher.limits)
        slices, strides = sizes["slices"], x.strides[:2]
        numbers = sizes | {"p": p}
        numbers["before_stride"], numbers["row_stride"] = (step // x.itemsize for step in strides)
        if not on_pack_boundaries(x) or math.gcd(*strides) % PACK_BYTES:
            numbers["aligned"] = False
        out = target if slices == 1 and target is not None else self.empty(before * slices, after)
        name = variant_name(f"{term}_{walk}", dtype)
        self.launcher.launch(name, grid, numbers, x=x, scale=scale, out=out)
        if slices == 1:
            return out
        finishing = "Extreme" if term == "Extreme" else "Signed"
        return self.reduced(
            finishing, out.reshape(before, slices, after), FLOAT64, p, target=target
        )

    def empty(self, *shape: int) -> Array:
        return self.launcher.cupy.empty(shape, FLOAT64.carrier)


def on_pack_boundaries(*arrays: Array | None) -> bool:
    return not any(array.data.ptr % PACK_BYTES for array in arrays if array is not None)
