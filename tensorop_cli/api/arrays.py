"""The caller's arrays as tensors, and the outputs that the caller gives or wants filled."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tensorop_cli.api.frameworks import framework_of
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list, plural
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import Tensor


def as_tensor(name: str, given: Any, on_gpu: bool = False) -> Tensor:
    """It shares the array's memory, unless that is on a device and must be fetched to the host."""
    framework = framework_of(given)
    try:
        if on_gpu and framework.gpu_of(given) is not None:
            return framework.on_gpu(name, given)
        return framework.on_host(name, given)
    except InputError:
        raise
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        hint = "Give a NumPy, PyTorch, JAX, CuPy or DLPack array that holds its values."
        raise InputError(f"{name} cannot be read as an array: {error}", hint) from None


def cloned(tensor: Tensor) -> Tensor:
    """A host tensor with the same layout, over a copy of its whole storage."""
    return Tensor(MemoryStorage(elements_of(tensor).copy()), tensor.layout)


def elements_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    assert isinstance(tensor.storage, MemoryStorage)
    return tensor.storage.elements


def by_output(what: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """From the main output, a tuple in the op's order, or a dict. None stands for no output."""
    if hasattr(given, "_asdict") and set(given._fields) >= set(names):
        given = given._asdict()
    if not isinstance(given, Mapping):
        values = given if isinstance(given, tuple) else (given,)
        if any(each is not None for each in values[len(names) :]):
            raise InputError(
                f"{what} is a tuple of {plural(len(values), 'item')}, "
                f"and the outputs are {format_list(names)}"
            )
        given = dict(zip(names, values, strict=False))
    found = {name: each for name, each in given.items() if each is not None}
    if unknown := [name for name in found if name not in names]:
        raise InputError(
            f"{what} has {unknown[0]!r}, and with these inputs the outputs are {format_list(names)}"
        )
    if not found:
        hint = f"Give {next(iter(names))}, a tuple in the op's order, or a dict."
        raise InputError(f"{what} holds no array", hint)
    return found
