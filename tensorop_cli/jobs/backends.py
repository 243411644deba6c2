"""What can run here, why the rest cannot, and whether each gives the right answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorop_cli.core.errors import MachineError
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.backends.gpu_support import Gpu, list_gpus
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.result import Result, result
from tensorop_cli.native.cpu import library

_GPU_KERNELS = ("cuda", "array")


class SelfTest(NamedTuple):
    cases: int
    failed: int
    failures: Sequence[Any]


class KernelState(NamedTuple):
    backend: str
    device: int | None
    kernel: str
    available: bool = True
    default: bool = False
    reason: str | None = None
    hint: str | None = None
    test: SelfTest | None = None

    @property
    def is_reference(self) -> bool:
        return (self.backend, self.kernel) == ("numpy", "array")


class Backends(NamedTuple):
    tested: bool
    kernels: list[KernelState]
    gpus: list[Gpu]


def run_backends(
    backend: str | None, device: int | None, test: bool, progress: Progress | None = None
) -> Result[Backends]:
    """None asks for every backend, or every GPU."""
    kernels, gpus = [], []
    default = next(iter(library.runnable()), "array")
    for name in (*library.BUILDS, "array") if backend != "cupy" else ():
        reason = None if name == "array" else library.why_not(name)
        kernels.append(KernelState("numpy", None, name, not reason, name == default, reason))
    if backend != "numpy":
        try:
            gpus = [gpu for gpu in list_gpus(device) if device in (None, gpu.device)]
        except MachineError as error:
            if backend == "cupy":
                raise
            why = error.message, error.hint
            kernels += [
                KernelState("cupy", None, name, False, False, *why) for name in _GPU_KERNELS
            ]
    for gpu in gpus:
        kernels += [KernelState("cupy", gpu.device, n, True, n == "cuda") for n in _GPU_KERNELS]
    kernels = _tested(kernels, progress) if test else kernels
    passed = not any(each.test and each.test.failed for each in kernels)
    return result("backends", Backends(test, kernels, gpus), (), passed)


def _tested(kernels: list[KernelState], progress: Progress | None) -> list[KernelState]:
    from tensorop_cli.jobs.selftest import CASES, check_kernels

    chosen = [each for each in kernels if each.available and not each.is_reference]
    found = check_kernels([Settings.read(each._asdict()) for each in chosen], progress)
    tests = [SelfTest(len(CASES), len({each.case for each in own}), own) for own in found]
    return [k._replace(test=tests[chosen.index(k)]) if k in chosen else k for k in kernels]
