"""Running steps one after another. A lone op is a chain of one step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.plan import reads_like_dense
from tensorop_cli.engine.run_work import Destination, copy, densified, run_work, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Work
from tensorop_cli.tensors.tensor import Tensor


class Link(NamedTuple):
    """One step, which has either `work` or `view`."""

    outputs: Mapping[str, Layout]
    """Dense, and the main one first."""
    sides: Mapping[str, Tensor]
    """Its inputs besides x."""
    work: Work | None
    view: Callable[[Layout], Layout | None] | None


def run_chain(
    x: Tensor, links: Sequence[Link], outputs: Mapping[str, Destination], runtime: Runtime
) -> None:
    """Each step takes the main output of the one before. `outputs` are those of the last."""
    for index, (layouts, sides, work, view) in enumerate(links):
        last = index == len(links) - 1
        name, result = next(iter(layouts.items()))
        if view is not None:
            as_view = viewed(x, view)
            if last:
                # Where there is no view, the values in their old shape fill the new one.
                if name in outputs:
                    copy(as_view or x, outputs[name], runtime)
            elif as_view and result.dtype == x.layout.dtype:
                x = as_view
            else:
                source, x = as_view or x, runtime.scratch(result.dtype, result.shape)
                copy(source, Destination.of(x), runtime)
            continue
        assert work is not None
        # Run alone, this step would read a dense file. The same plan gives the same bits.
        inputs = {"x": x if index == 0 or reads_like_dense(x) else densified(x, runtime), **sides}
        if not last:
            x = runtime.scratch(result.dtype, result.shape)
        run_work(work, inputs, outputs if last else {name: Destination.of(x)}, runtime)
