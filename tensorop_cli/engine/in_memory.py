"""Running one step from tensors in memory to new ones."""

from tensorop_cli.engine.pipeline import Link, dense_outputs, run_chain
from tensorop_cli.engine.run import Destination
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import DEFAULT_MEMORY, Settings
from tensorop_cli.store.memory import empty_tensor
from tensorop_cli.store.tensor import Tensor

_NO_BUDGET = 1 << 62


def resident_runtime(settings: Settings) -> Runtime:
    """For tensors that are held on the backend's device."""
    if settings.backend == "cupy":
        # One stream takes all the work. The default budget is for streaming: here it would
        # only cut one launch into many.
        memory = _NO_BUDGET if settings.memory == DEFAULT_MEMORY else settings.memory
        settings = settings._replace(threads=1, memory=memory)
    return Runtime(settings, in_memory=True)


def compute(
    x: Tensor, link: Link, settings: Settings, on_gpu: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    """The outputs, where x is, and the warnings. From the host, tiles stream through a GPU."""
    resident = on_gpu or settings.backend == "numpy"
    with resident_runtime(settings) if resident else Runtime(settings) as runtime:
        empty = runtime.backend.empty if resident else empty_tensor
        results = {
            name: empty(layout.dtype, layout.shape)
            for name, layout in dense_outputs(link.inference).items()
        }
        outputs = {name: Destination.of(tensor) for name, tensor in results.items()}
        run_chain(x, [link], outputs, runtime)
    return results, [*runtime.backend.notices, *link.inference.warnings, *runtime.warnings]
