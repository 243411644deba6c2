"""The error map as a picture."""

import io
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorop_cli.check.compare import Comparison
from tensorop_cli.check.places import Cells
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.store.whole_file import write_whole_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 6

_FORMATS = ("png", "svg", "pdf")
# Fewer cells than a panel has pixels, so that a lone mismatch is never lost in resampling.
_CELLS = (128, 384)
_DECADES = 3


class Panel(NamedTuple):
    title: str
    comparison: Comparison


def check_plot(path: str, force: bool) -> None:
    """Refuses now what would fail after the comparison."""
    if _format_of(path) not in _FORMATS:
        endings = format_list((f".{each}" for each in _FORMATS), "or")
        raise InputError(f"--plot: {path!r} names no picture format", f"End it in {endings}.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise InputError(f"cannot write {path}: there is no folder {folder}", "Make it first.")
    if os.path.isdir(path):
        raise InputError(f"cannot write {path}: it is a folder", "Name a file.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} already exists", "Pass --force to replace it.")
    if find_spec("matplotlib") is None:
        raise MachineError(
            "--plot needs matplotlib", "Install it with: pip install 'tensorop-cli[plot]'"
        )


def plot(path: str, panels: list[Panel]) -> None:
    # No pyplot: it keeps global state, and looks for a display.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.4 + 3 * len(panels)), dpi=110, layout="constrained")
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        _draw(axes, panel)
    save_figure(figure, path)


def save_figure(figure: "Figure", path: str) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=_format_of(path))
    write_whole_file(path, picture.getvalue())


def _draw(axes: "Axes", panel: Panel) -> None:
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.ticker import MaxNLocator

    grid = Cells(panel.comparison.shape, _CELLS)
    worst = panel.comparison.worst_by_cell(grid)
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
    legible = panel.title.encode("ascii", "backslashreplace").decode()
    axes.set_title(f"{legible}  {format_shape(panel.comparison.shape)}", parse_math=False, size=10)
    axes.set(xlabel="column (last axis)", ylabel="row (all other axes)")
    axes.set(xlim=(-0.5, grid.columns - 0.5), ylim=(grid.rows - 0.5, -0.5))
    # The frame must not hide the first and last rows and columns, where faults often sit.
    axes.spines[:].set_position(("outward", 4))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes, label="largest error / allowed")


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
