"""Every variant of the kernels: its source, its argument, and how it is launched."""

import struct
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.native.cuda.launches import ROW_THREADS, THREADS, GpuLimits, Grid, row_kernels
from tensorop_cli.native.device import TYPE_CODES

# No contraction: the exact sums depend on each rounding being the one written.
OPTIONS = ("--std=c++17", "--fmad=false")
HEADERS = ("ptx.cuh", "elements.cuh", "sums.cuh", "units.cuh")
ENTRY = "tensorop_{}"


class Argument:
    """A struct that a kernel takes by value: integers, then doubles, then pointers."""

    def __init__(self, name: str, integers: str, doubles: str, pointers: str) -> None:
        self.name = name
        codes = {"q": integers, "d": doubles, "Q": pointers}
        self.fields = {field: code for code, names in codes.items() for field in names.split()}
        self._layout = struct.Struct("=" + "".join(self.fields.values()))
        self._zeros = dict.fromkeys(self.fields, 0)
        self._dtype = np.dtype((np.void, self._layout.size))

    def packed(self, numbers: dict[str, Any], arrays: dict[str, Array | None]) -> Array:
        """CuPy passes a NumPy array of one element by value. What is left out is 0, or null."""
        pointers = {name: array.data.ptr for name, array in arrays.items() if array is not None}
        values = self._zeros | numbers | pointers
        return np.frombuffer(self._layout.pack(*values.values()), self._dtype)


TILE = Argument(
    "Tile",
    "samples groups channels positions channels_last box_groups box_channels box_positions "
    "sample_blocks pieces pitch stage team channel_team aligned centred wide_statistics pooled",
    "eps share",
    "x dy residual dsum weight bias shift offset gain sum_g sum_gh out sum mean rstd variance "
    "partials merged dweight dbias",
)
LINES = Argument(
    "Lines", "before length after before_stride row_stride slices team aligned", "p", "x scale out"
)
SOFTMAX = Argument(
    "Softmax",
    "before length after block_stride row_stride slices team logarithm",
    "scale",
    "x dy out top sum",
)
ELEMENTS = Argument("Elements", "count source_format target_format", "limit", "source target")


class Variant(NamedTuple):
    file: str
    function: str
    argument: Argument
    bounds: tuple[int, int]
    """The most threads in a block, and how many such blocks must fit a multiprocessor."""


def _variants() -> dict[str, Variant]:
    found = {
        "merge_moments": Variant("boxes.cu", "merge_moments", TILE, (THREADS, 1)),
        "convert": Variant("elementwise.cu", "convert", ELEMENTS, (THREADS, 1)),
        "flag_extremes": Variant("elementwise.cu", "flag_extremes", ELEMENTS, (THREADS, 1)),
    }
    for dtype in TYPE_CODES:
        format = dtype.name.replace("float", "Float").replace("b", "B")
        for step, backward in (("normalise", False), ("backward", True)):
            for name, held, shared in row_kernels(dtype.itemsize, backward):
                kept = f", {'InSharedMemory' if shared else 'InRegisters'}" * backward
                found[variant_name(name, dtype)] = Variant(
                    "rows.cu", f"{step}_rows<{format}, {held}{kept}>", TILE, (ROW_THREADS, 1)
                )
            found[variant_name(f"{step}_boxes", dtype)] = Variant(
                "boxes.cu", f"{step}_boxes<{format}>", TILE, (ROW_THREADS, 2)
            )
        for step in ("softmax", "softmax_backward"):
            found[variant_name(step, dtype)] = Variant(
                "softmax.cu", f"{step}<{format}>", SOFTMAX, (THREADS, 4)
            )
        terms = ["Square", "WholePower", "RelativePower", "Extreme"]
        terms += ["Signed"] * (dtype == FLOAT64)
        for term in terms:
            for walk in ("rows", "columns"):
                found[variant_name(f"{term}_{walk}", dtype)] = Variant(
                    "norms.cu", f"reduce_{walk}<{format}, {term}>", LINES, (THREADS, 4)
                )
    return found


def variant_name(kernel: str, dtype: DType) -> str:
    return f"{kernel}_{dtype.short}"


VARIANTS = _variants()


def entry_point(name: str) -> str:
    _, function, argument, (threads, blocks) = VARIANTS[name]
    return (
        f'extern "C" __global__ void __launch_bounds__({threads}, {blocks})\n'
        f"{ENTRY.format(name)}(const {argument.name} argument) {{ {function}(argument); }}\n"
    )


@cache
def file_text(name: str) -> str:
    return f'#line 1 "{name}"\n' + files(__package__).joinpath(name).read_text()


def source(name: str) -> str:
    """One text with no #include, because CuPy's cache would not notice a header changing."""
    return "".join(map(file_text, (*HEADERS, VARIANTS[name].file))) + entry_point(name)


class Launcher:
    """Runs kernels on the current stream of one GPU, which must be the current one."""

    def __init__(self, cupy: Any, device: int) -> None:
        self.cupy = cupy
        attributes = cupy.cuda.Device(device).attributes
        self._shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        self.limits = GpuLimits(attributes["MultiProcessorCount"], self._shared_bytes)
        self._kernels: dict[str, Any] = {}

    def launch(
        self, name: str, grid: Grid, numbers: dict[str, Any], /, **arrays: Array | None
    ) -> None:
        kernel = self._kernels.get(name) or self._compiled(name)
        argument = VARIANTS[name].argument.packed(numbers, arrays)
        kernel((grid.blocks,), (grid.threads,), (argument,), shared_mem=grid.shared_bytes)

    def _compiled(self, name: str) -> Any:
        kernel = self.cupy.RawKernel(source(name), ENTRY.format(name), OPTIONS)
        # A block gets more than 48 KiB only on request.
        kernel.max_dynamic_shared_size_bytes = self._shared_bytes
        self._kernels[name] = kernel
        return kernel


@cache
def launcher_for(cupy: Any, device: int) -> Launcher:
    return Launcher(cupy, device)
