"""Timing the kernels alone, on data that is held on the device."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from tensorop_cli.engine.in_memory import resident_runtime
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
    read_bytes = runtime.bytes["read"]

    seconds: list[float] = []
    for _ in range(1 + runs):
        with resident_runtime(runtime.settings) as resident, resident.backend.stopwatch(seconds):
            run_chain(x, links, destinations, resident)
    runtime.plans, runtime.kernels = resident.plans, resident.kernels
    runtime.warnings |= resident.warnings

    with Runtime(runtime.settings, progress=runtime.progress) as writing:
        for name, destination in outputs.items():
            copy(results[name], destination, writing)
        repeats = Repeats(runs, min(seconds[1:]), median(seconds[1:]), max(seconds[1:]))
    transfers = [each.seconds.pop("transfer", 0.0) for each in (runtime, writing)]
    read_s, write_s = (sum(each.seconds.values()) for each in (runtime, writing))
    runtime.seconds.clear()
    runtime.seconds.update(read=read_s, compute=repeats.median_s, write=write_s)
    if any(transfers):
        runtime.seconds["transfer"] = sum(transfers)
    runtime.bytes["read"], runtime.bytes["write"] = read_bytes, writing.bytes["write"]
    runtime.bytes["compute"] = resident.bytes["compute"]
    return repeats
