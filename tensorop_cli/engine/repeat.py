"""Timing the kernels alone, on data that is held on the device."""

from collections.abc import Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import NamedTuple

from tensorop_cli.engine.pipeline import Link, dense_outputs, run_chain
from tensorop_cli.engine.run import Destination, copy
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.store.tensor import Tensor


class Repeats(NamedTuple):
    runs: int
    min_s: float
    median_s: float
    max_s: float


def time_chain(
    x: Tensor,
    links: Sequence[Link],
    outputs: Mapping[str, Destination],
    runs: int,
    runtime: Runtime,
) -> Repeats:
    """Hold everything on the device, warm up, time `runs` runs, then deliver the outputs."""

    def held(tensor: Tensor) -> Tensor:
        own = runtime.backend.empty(tensor.layout.dtype, tensor.layout.shape)
        copy(tensor, Destination.of(own), runtime)
        return own

    x = held(x)
    links = [
        Link(each, {name: held(side) for name, side in sides.items()}) for each, sides in links
    ]
    results = {
        name: runtime.backend.empty(layout.dtype, layout.shape)
        for name, layout in dense_outputs(links[-1].inference).items()
    }
    destinations = {name: Destination.of(tensor) for name, tensor in results.items()}
    read_s, read_bytes = sum(runtime.seconds.values()), runtime.bytes["read"]

    seconds = []
    for _ in range(1 + runs):
        with Runtime(runtime.settings, in_memory=True) as resident:
            start = perf_counter()
            run_chain(x, links, destinations, resident)
            seconds.append(perf_counter() - start)
    runtime.plans, runtime.kernels = resident.plans, resident.kernels
    runtime.warnings |= resident.warnings

    with Runtime(runtime.settings, progress=runtime.progress) as writing:
        for name, destination in outputs.items():
            copy(results[name], destination, writing)
        repeats = Repeats(runs, min(seconds[1:]), median(seconds[1:]), max(seconds[1:]))
    runtime.seconds.clear()
    runtime.seconds.update(
        read=read_s, compute=repeats.median_s, write=sum(writing.seconds.values())
    )
    runtime.bytes["read"], runtime.bytes["write"] = read_bytes, writing.bytes["write"]
    runtime.bytes["compute"] = resident.bytes["compute"]
    return repeats
