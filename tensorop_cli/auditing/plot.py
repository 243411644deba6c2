"""The drift by layer as a picture."""

import math
from collections.abc import Sequence

from tensorop_cli.auditing.job import AuditedLayer, layer_title
from tensorop_cli.check.plot import save_figure

_COLOURS = {"ok": "#3b75af", "inherited": "#fca55d", "fault": "#c4161c"}
_MOST_NAMES = 32


def plot_drift(path: str, layers: Sequence[AuditedLayer], first: AuditedLayer | None) -> None:
    from matplotlib.figure import Figure

    layers = [each for each in layers if each.verdict in _COLOURS]
    figure = Figure(figsize=(10, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    sizes = [n for each in layers for n in (each.drift, each.allowed) if n and n < math.inf]
    low, high = 10 ** math.floor(math.log10(min(sizes, default=1e-7))), 3 * max(sizes, default=1)
    if limits := [(at, each.allowed) for at, each in enumerate(layers) if each.allowed]:
        axes.scatter(*zip(*limits, strict=True), marker="_", color="#777777", label="limit")
    for verdict, colour in _COLOURS.items():
        points = [
            (at, min(each.drift or 0, high))
            for at, each in enumerate(layers)
            if each.verdict == verdict
        ]
        if points:
            places, heights = zip(*points, strict=True)
            size = 45 if verdict == "fault" else 9
            axes.scatter(places, heights, s=size, color=colour, label=verdict, clip_on=False)
    title = "no fault"
    if first:
        axes.axvline(layers.index(first), color=_COLOURS["fault"], linewidth=0.7)
        title = f"first fault: {_name(first)} ({first.causes[0].id})"
    axes.set_title(title, parse_math=False, size=10)
    axes.set_yscale("symlog", linthresh=low, linscale=0.5)
    axes.set(ylim=(0, high), ylabel="drift (relative L2)")
    named = _named(layers)
    axes.set_xticks(
        named, [_name(layers[at]) for at in named], rotation=90, size=7, parse_math=False
    )
    axes.legend()
    save_figure(figure, path)


def _named(layers: Sequence[AuditedLayer]) -> list[int]:
    """The faulty ones, and others as far as there is room."""
    named, gap = list[int](), len(layers) / _MOST_NAMES / 1.5
    faults = [at for at, each in enumerate(layers) if each.causes]
    for at in (*faults, *range(len(layers))):
        named += [at] * all(abs(at - other) >= gap for other in named)
    return sorted(set(named))


def _name(layer: AuditedLayer) -> str:
    return layer_title(layer.layer, layer.call).encode("ascii", "backslashreplace").decode()
