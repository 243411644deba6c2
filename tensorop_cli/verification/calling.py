"""One call of a kernel, in the process that holds it. What goes in and out can be pickled."""

import inspect
import os
from collections.abc import Mapping
from time import perf_counter
from traceback import extract_tb
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.api.arrays import as_tensor, by_output, elements_of
from tensorop_cli.api.frameworks import FRAMEWORKS, framework_of
from tensorop_cli.check.results import Cause
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import plural
from tensorop_cli.reference.recording.tape import named_parts
from tensorop_cli.tensors.memory import MemoryStorage, array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.verification.job import HuntJob
from tensorop_cli.verification.kernel import described, exception_type, load_kernel
from tensorop_cli.verification.signature import Binding, signature_of

_HOW_TO_RETURN = (
    "return the main output, a tuple of the outputs in their order, or a dict by name",
    "return what the reference does, in the same form",
)
_MARGIN_BYTES = 4096
# In every float dtype this makes an ordinary number, so a read that is masked later does no harm.
_MARGIN_FILL = 0x3C


class KernelCall(NamedTuple):
    tensors: Mapping[str, Tensor]
    params: Mapping[str, object]
    binding: Binding
    """A name in it that is neither a tensor nor a parameter is given as None."""
    outputs: tuple[str, ...]
    """What it may return, in order. An input of such a name may be updated where it lies.

    With none, its arrays are named as a reference's are.
    """


class Called(NamedTuple):
    outputs: Mapping[str, Tensor] = {}
    seconds: float = 0.0
    declined: str | None = None
    fault: Cause | None = None
    """Why there are no outputs, or else what the call did to its inputs."""


class LoadedKernel:
    def __init__(self, job: HuntJob) -> None:
        kernel = job.kernel
        function, module = (
            load_kernel(kernel) if isinstance(kernel, str) else (kernel, inspect.getmodule(kernel))
        )
        if not callable(function):
            raise InputError(f"the kernel is a {type(function).__name__}, which cannot be called")
        self._job, self._function, self.signature = job, function, signature_of(function)
        self._declines = tuple(
            exception_type(each, module) for each in (NotImplementedError, *job.declines)
        )
        self._framework = FRAMEWORKS[job.framework]
        try:
            self._device = self._framework.device_named(job.device)
        except ImportError as error:
            raise InputError(f"--framework: {error}", f"Install {job.framework}.") from None
        except Exception as error:  # Each library has its own errors for a missing device.
            raise InputError(f"--device: {job.framework} says {described(error)}") from None
        for dtype in job.dtypes:
            self._check_dtype(dtype)

    def call(self, call: KernelCall) -> Called:
        copies = {name: _Copy(each) for name, each in call.tensors.items()}
        arrays = {n: self._framework.array(c.tensor, self._device) for n, c in copies.items()}
        args, keywords = call.binding.arguments(self._function, {**call.params, **arrays})
        start = perf_counter()
        try:
            returned = self._function(*args, **keywords)
        except self._declines as error:
            return Called(declined=described(error))
        except (Exception, SystemExit) as error:
            return Called(fault=raised(error))
        try:
            outputs = _fetched(_named(returned, call.outputs))
        except InputError as error:
            return Called(
                fault=Cause("wrong-return", error.message, _HOW_TO_RETURN[not call.outputs])
            )
        seconds = perf_counter() - start
        for name, before in call.tensors.items() if self._framework.has_views else ():
            if cause := copies[name].overrun(name):
                return Called(outputs, seconds, fault=cause)
            if name in self._job.may_change or not (cause := _change(name, before, arrays[name])):
                continue
            if name not in call.outputs:
                return Called(outputs, seconds, fault=cause)
            outputs = _fetched({name: arrays[name]}) | outputs
        return Called(outputs, seconds)

    def _check_dtype(self, dtype: DType) -> None:
        array = self._framework.array(array_tensor(np.zeros(1, dtype.carrier), dtype), self._device)
        if (held := as_tensor("x", array).layout.dtype) != dtype:
            hint = "In JAX, set JAX_ENABLE_X64=1."
            raise InputError(f"{self._job.framework} turns {dtype} into {held}", hint)


def raised(error: BaseException) -> Cause:
    frames = [each for each in extract_tb(error.__traceback__) if each.filename != __file__]
    place = "".join(f" ({os.path.basename(f.filename)}, line {f.lineno})" for f in frames[-1:])
    return Cause(
        "raised",
        described(error) + place,
        "mend it; to refuse an input, raise NotImplementedError or name this type in declines",
        figures={"exception": type(error).__name__},
    )


def count_differences(a: HostArray, b: HostArray) -> int:
    """By their bits, so that NaN equals itself."""
    if a.shape != b.shape:
        return 0
    bits = f"u{min(a.itemsize, 8)}"
    return int(np.count_nonzero(a.ravel().view(bits) != b.ravel().view(bits)))


class _Copy:
    """An input between two margins, which show a write that would have spoilt other memory."""

    def __init__(self, tensor: Tensor) -> None:
        elements = elements_of(tensor)
        self._bytes = np.full(elements.nbytes + 2 * _MARGIN_BYTES, _MARGIN_FILL, np.uint8)
        # By way of a buffer, so that NumPy does not take the margins for part of the array.
        copy = np.frombuffer(self._bytes.data[_MARGIN_BYTES:-_MARGIN_BYTES], elements.dtype)
        copy[...] = elements
        self.tensor = Tensor(MemoryStorage(copy), tensor.layout)

    def overrun(self, name: str) -> Cause | None:
        before, after = self._bytes[:_MARGIN_BYTES], self._bytes[-_MARGIN_BYTES:]
        for where, margin in {"before the start": before, "past the end": after}.items():
            if (margin != _MARGIN_FILL).any():
                fix = "mask the stores of the last block, and check the offsets"
                return Cause("input-changed", f"the call wrote {where} of {name}", fix)
        return None


def _named(returned: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if names:
        return by_output("the kernel's result", returned, names)
    if arrays := {name: each for name, each in named_parts(returned) if hasattr(each, "shape")}:
        return arrays
    raise InputError(f"the kernel's result is a {type(returned).__name__}, and holds no array")


def _fetched(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies, since a kernel may use the same buffer for its next result."""
    tensors = {}
    for name, array in arrays.items():
        if not isinstance(array, np.generic) and not framework_of(array).owns(array):
            raise InputError(f"the kernel's {name} is a {type(array).__name__}, not an array")
        tensor = as_tensor(f"the kernel's {name}", array)
        tensors[name] = array_tensor(tensor.load(), tensor.layout.dtype)
    return tensors


def _change(name: str, before: Tensor, array: Any) -> Cause | None:
    after, fix = as_tensor(name, array), "write to new memory, or allow it with --may-change"
    if after.layout[:2] != before.layout[:2]:
        return Cause("input-changed", f"the call changed the shape or dtype of {name}", fix)
    if count := count_differences(before.load(), after.load()):
        return Cause("input-changed", f"the call changed {plural(count, 'element')} of {name}", fix)
    if after.layout == before.layout and (
        count := count_differences(elements_of(before), elements_of(after))
    ):
        evidence = f"the call changed {plural(count, 'element')} in the gaps of {name}, a view"
        return Cause("input-changed", evidence, "follow the view's strides")
    return None
