"""Casts between float dtypes on a GPU."""

import numpy as np

from tensorop_cli.core.dtypes import FLOATS
from tensorop_cli.kernels.cuda.launches import elements_grid
from tensorop_cli.kernels.cuda.programs import Launcher
from tensorop_cli.kernels.interface import Array

FORMATS = {np.dtype(dtype.carrier): code for code, dtype in enumerate(FLOATS)}


def convert(launcher: Launcher, source: Array, target: Array) -> None:
    """Round once, in C order, into a dense target of as many elements."""
    assert target.flags.c_contiguous and target.size == source.size
    numbers = {
        "count": source.size,
        "source_format": FORMATS[source.dtype],
        "target_format": FORMATS[target.dtype],
    }
    grid = elements_grid(source.size, launcher.limits)
    source = launcher.cupy.ascontiguousarray(source)
    launcher.launch("convert", grid, numbers, source=source, target=target)
