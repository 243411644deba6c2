"""Where a job runs, and with how much of the machine."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.notation import parse_bytes
from tensorop_cli.core.params import Param, choice, integer, positive_integer
from tensorop_cli.core.text import format_list

DEFAULT_MEMORY = 256 << 20
MIN_MEMORY = 1024
MAX_THREADS = 1024


def _read_memory(given: Any) -> int:
    count = parse_bytes(given) if isinstance(given, str) else integer(given)
    if count < MIN_MEMORY:
        raise InputError(
            f"{count} bytes is less than the least budget, {MIN_MEMORY}",
            "Give a unit, as in 256MiB.",
        )
    return count


def _read_threads(given: Any) -> int:
    count = positive_integer(given)
    if count > MAX_THREADS:
        raise InputError(f"{count} is past the limit of {MAX_THREADS}")
    return count


def _read_device(given: Any) -> int:
    index = integer(given)
    if index < 0:
        raise InputError(f"{index} is below 0", "tensorop backends lists the GPUs.")
    return index


BACKEND = choice("backend", ("numpy", "cupy"), "Where it runs.", "numpy")
KERNEL = Param("kernel", str, "NAME", "auto, array, or one that tensorop backends lists.", "auto")
THREADS = Param("threads", _read_threads, "INT", "Workers. Default: the cores allowed.")
MEMORY = Param("memory", _read_memory, "SIZE", "The budget for buffers. Default: 256MiB.")
DEVICE = Param(
    "device", _read_device, "INT", "Which GPU, for the cupy backend. Default: the first."
)
SETTINGS = (BACKEND, DEVICE, KERNEL, THREADS, MEMORY)
SCHEDULER = Param("scheduler", str, "ADDRESS", "Run on this Dask cluster; local starts one.")


class Settings(NamedTuple):
    backend: str
    kernel: str
    threads: int
    memory: int
    device: int | None = None
    scheduler: str | None = None

    def on_host(self) -> "Settings":
        """Values are judged on this machine's CPU, wherever the job runs."""
        return Settings("numpy", "auto", self.threads, self.memory)

    @classmethod
    def read(cls, given: Mapping[str, object]) -> "Settings":
        values = {
            param.name: param.value(given.get(param.name)) for param in (*SETTINGS, SCHEDULER)
        }
        if values["device"] is not None and values["backend"] != "cupy":
            raise InputError("--device picks a GPU", "Add --backend cupy.")
        if values["kernel"] not in ("auto", "array"):
            _check_kernel_name(values["backend"], values["kernel"])
        values["threads"] = values["threads"] or allowed_cores()
        values["memory"] = values["memory"] or DEFAULT_MEMORY
        return cls(**values)


def _check_kernel_name(backend: str, kernel: str) -> None:
    """Here, since a job on layouts or views opens no backend."""
    from tensorop_cli.native.cpu import library

    if kernel not in (library.BUILDS if backend == "numpy" else ("cuda",)):
        compiled = library.runnable() if backend == "numpy" else ("cuda",)
        raise InputError(
            f"--kernel: the {backend} backend has no kernel {kernel!r}",
            f"Use {format_list(('auto', *compiled, 'array'), 'or')}.",
        )


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
