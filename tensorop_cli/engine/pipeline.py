"""Running inferred steps on tensors. A lone op is a chain of one step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorop_cli.core.layout import Layout
from tensorop_cli.engine.plan import reads_like_dense
from tensorop_cli.engine.run import Destination, copy, densified, run_work, viewed
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.ops.op import Inference
from tensorop_cli.store.tensor import Tensor


class Link(NamedTuple):
    inference: Inference
    sides: Mapping[str, Tensor]


def dense_outputs(inference: Inference) -> dict[str, Layout]:
    """Each output as a file holds it."""
    layouts = {}
    for name, layout in inference.outputs.items():
        assert isinstance(layout, Layout), "only resolved steps run"
        layouts[name] = Layout.dense(layout.dtype, layout.shape)
    return layouts


def run_chain(
    x: Tensor, links: Sequence[Link], outputs: Mapping[str, Destination], runtime: Runtime
) -> None:
    """Each step takes the main output of the one before. `outputs` are those of the last."""
    for index, (inference, sides) in enumerate(links):
        last = index == len(links) - 1
        name, result = next(iter(dense_outputs(inference).items()))
        if inference.view is not None:
            as_view = viewed(x, inference.view)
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
        assert inference.work is not None
        # Run alone, this step would read a dense file. The same plan gives the same bits.
        inputs = {"x": x if index == 0 or reads_like_dense(x) else densified(x, runtime), **sides}
        if not last:
            x = runtime.scratch(result.dtype, result.shape)
        run_work(inference.work(), inputs, outputs if last else {name: Destination.of(x)}, runtime)
