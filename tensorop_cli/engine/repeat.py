"""Timing the kernels alone, on data that is held on the device."""

from collections.abc import Mapping, Sequence
from statistics import median

from tensorop_cli.engine.chain import Link, run_chain
from tensorop_cli.engine.recording.record import record, run_program
from tensorop_cli.engine.run_work import Destination, copy
from tensorop_cli.engine.runtime import Runtime, resident_runtime
from tensorop_cli.tensors.tensor import Tensor


def time_chain(
    x: Tensor,
    links: Sequence[Link],
    outputs: Mapping[str, Destination],
    runs: int,
    runtime: Runtime,
) -> list[float]:
    """Hold everything on the device, warm up, time `runs` runs, then write the outputs.

    Returns the seconds of each run, in rising order.
    """

    def held(tensor: Tensor) -> Tensor:
        own = runtime.backend.empty(tensor.layout.dtype, tensor.layout.shape)
        copy(tensor, Destination.of(own), runtime)
        return own

    x = held(x)
    links = [
        link._replace(sides={name: held(side) for name, side in link.sides.items()})
        for link in links
    ]
    results = {
        name: runtime.backend.empty(layout.dtype, layout.shape)
        for name, layout in links[-1].outputs.items()
    }
    destinations = {name: Destination.of(tensor) for name, tensor in results.items()}
    read_bytes = runtime.bytes["read"]

    inputs = [{name: side.layout for name, side in link.sides.items()} for link in links]
    recorded = record(links, [{"x": x.layout} | inputs[0], *inputs[1:]], runtime.settings)
    program, counted = recorded or (None, runtime)
    tensors = [x, *(side for link in links for side in link.sides.values()), *results.values()]

    seconds: list[float] = []
    for _ in range(1 + runs):
        with resident_runtime(runtime.settings) as resident, resident.backend.stopwatch(seconds):
            if not run_program(program, tensors, runtime):
                program, counted = None, resident
                run_chain(x, links, destinations, resident)
    runtime.plans, runtime.kernels = counted.plans, counted.kernels
    runtime.warnings |= counted.warnings

    with Runtime(runtime.settings, progress=runtime.progress) as writing:
        for name, destination in outputs.items():
            copy(results[name], destination, writing)
    transfers = [each.seconds.pop("transfer", 0.0) for each in (runtime, writing)]
    read_s, write_s = (sum(each.seconds.values()) for each in (runtime, writing))
    runtime.seconds.clear()
    runtime.seconds.update(read=read_s, compute=median(seconds[1:]), write=write_s)
    if any(transfers):
        runtime.seconds["transfer"] = sum(transfers)
    runtime.bytes["read"], runtime.bytes["write"] = read_bytes, writing.bytes["write"]
    runtime.bytes["compute"] = counted.bytes["compute"]
    return sorted(seconds[1:])
