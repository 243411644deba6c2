"""The error map as a picture."""

import io
import os
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from tensorop_cli.analysis.compare import Pair, judged_pair
from tensorop_cli.analysis.places import Grid
from tensorop_cli.analysis.rows import host_runtime, positions
from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.store.tensor import HostArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_PANELS = 6

_FORMATS = ("png", "svg", "pdf")
# Fewer cells than a panel has pixels, so that a lone mismatch is never lost in resampling.
_CELLS = (128, 384)
_DECADES = 3


def check_plot(path: str, force: bool) -> None:
    """Refuses now what would fail after the comparison."""
    if _format_of(path) not in _FORMATS:
        endings = format_list((f".{each}" for each in _FORMATS), "or")
        raise InputError(f"--plot: {path!r} names no picture format", f"End it in {endings}.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise InputError(f"cannot write {path}: there is no folder {folder}", "Make it first.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} already exists", "Pass --force to replace it.")
    if find_spec("matplotlib") is None:
        raise MachineError(
            "--plot needs matplotlib", "Install it with: pip install 'tensorop-cli[plot]'"
        )


def plot(path: str, pairs: list[Pair], tolerance: Tolerance, memory: int) -> None:
    # No pyplot: it keeps global state, and looks for a display.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.4 + 3 * len(pairs)), dpi=110, layout="constrained")
    for axes, pair in zip(figure.subplots(len(pairs), squeeze=False)[:, 0], pairs, strict=True):
        _draw(axes, pair, *worst_by_cell(pair, tolerance, memory))
    picture = io.BytesIO()
    figure.savefig(picture, format=_format_of(path))
    with open(path, "wb") as file:
        file.write(picture.getvalue())


def worst_by_cell(pair: Pair, tolerance: Tolerance, memory: int) -> tuple[Grid, HostArray]:
    """The largest error in each cell, as a multiple of what is allowed."""
    with host_runtime(memory) as runtime, np.errstate(all="ignore"):
        subject, pieces = judged_pair(pair, tolerance, runtime)
        grid = Grid(subject.shape, _CELLS)
        worst = np.zeros(prod(grid.shape))
        for piece, judged in pieces:
            cells = grid.cells_of(positions(piece.box, subject.placed))
            np.maximum.at(worst, cells.ravel(), judged.excess.ravel())
    return grid, worst.reshape(grid.shape)


def _draw(axes: "Axes", pair: Pair, grid: Grid, worst: HostArray) -> None:
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.ticker import MaxNLocator

    passing, failing = ["#f7f9fb", "#dce6f0", "#b4cbe0"], ["#fca55d", "#e03b2c", "#7a0a1e"]
    height, width = (cells * size for cells, size in zip(grid.shape, grid.cell, strict=True))
    limit = 10.0**_DECADES
    image = axes.imshow(
        # An error of exactly what is allowed passes, so must fall below the middle of the scale.
        np.clip(np.where(worst > 1, worst, np.minimum(worst, 0.999)), 1 / limit, limit),
        cmap=ListedColormap(passing + failing),
        norm=LogNorm(1 / limit, limit),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
    )
    assert pair.got and pair.want
    name = pair.key or f"{pair.got.ref} against {pair.want.ref}"
    legible = name.encode("ascii", "backslashreplace").decode()
    axes.set_title(f"{legible}  {format_shape(pair.want.layout.shape)}", parse_math=False, size=10)
    axes.set(xlabel="column (last axis)", ylabel="row (all other axes)")
    axes.set(xlim=(-0.5, grid.columns - 0.5), ylim=(grid.rows - 0.5, -0.5))
    # The frame must not hide the first and last rows and columns, where faults often sit.
    axes.spines[:].set_position(("outward", 4))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes, label="largest error / allowed")


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
