"""The drift by layer as a picture."""

import math
from collections.abc import Sequence

from tensorop_cli.auditing.job import AuditedLayer, layer_title
from tensorop_cli.check.plot import save_figure

_COLOURS = {"ok": "#3b75af", "inherited": "#fca55d", "fault": "#c4161c"}


def plot_drift(path: str, layers: Sequence[AuditedLayer], first: AuditedLayer | None) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    drifts = [each.drift for each in layers if each.drift and each.drift < math.inf] or [1e-7]
    low, high = min(drifts) / 3, max(drifts) * 3
    for verdict, colour in _COLOURS.items():
        points = [
            (number, min(max(each.drift or 0, low), high))
            for number, each in enumerate(layers)
            if each.verdict == verdict
        ]
        if points:
            size = 45 if verdict == "fault" else 9
            places, heights = zip(*points, strict=True)
            axes.scatter(places, heights, s=size, color=colour, label=verdict)
    title = "no fault"
    if first:
        axes.axvline(layers.index(first), color=_COLOURS["fault"], linewidth=0.7)
        title = f"first fault: {layer_title(first.layer, first.call)} ({first.causes[0].id})"
    axes.set_title(title.encode("ascii", "backslashreplace").decode(), parse_math=False, size=10)
    axes.set(yscale="log", xlabel="layer, in the order of execution", ylabel="drift (relative L2)")
    axes.legend()
    save_figure(figure, path)
