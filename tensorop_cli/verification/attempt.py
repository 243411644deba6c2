"""One input given to a kernel, twice, and what came of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.api.arrays import as_tensor, by_output, cloned, elements_of
from tensorop_cli.api.frameworks import FRAMEWORKS, framework_of
from tensorop_cli.check.results import Cause
from tensorop_cli.check.rows import squeezed
from tensorop_cli.core.dtypes import DType, coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import plural
from tensorop_cli.jobs.checking import check_job
from tensorop_cli.jobs.op_result import Checked, OpRun
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.verification.job import VerifyJob
from tensorop_cli.verification.kernel import BoundKernel, described
from tensorop_cli.verification.trials import TrialInputs

_HOW_TO_RETURN = "return the main output, a tuple in the op's order, or a dict by name"


class Attempt(NamedTuple):
    """At most one of `declined`, `misconduct` and `wrong` is set."""

    inputs: TrialInputs
    outputs: Mapping[str, Tensor] = {}
    declined: str | None = None
    misconduct: Cause | None = None
    """A fault that is not in the values."""
    wrong: Mapping[str, Checked] = {}

    @property
    def causes(self) -> Sequence[Cause]:
        return [self.misconduct] if self.misconduct else next(iter(self.wrong.values()))[1].causes

    @property
    def fault(self) -> str | None:
        return self.misconduct.id if self.misconduct else "values" if self.wrong else None


class _Declined(Exception):
    pass


class _WrongReturn(Exception):
    pass


class Caller:
    def __init__(self, job: VerifyJob, kernel: BoundKernel) -> None:
        self._job, self._kernel, self.framework = job, kernel, FRAMEWORKS[job.framework]
        self.warnings: dict[str, None] = {}
        try:
            self._device = self.framework.device_named(job.device)
        except ImportError as error:
            raise InputError(f"--framework: {error}", f"Install {job.framework}.") from None
        except Exception as error:  # Each library has its own errors for a missing device.
            raise InputError(f"--device: {job.framework} says {described(error)}") from None

    def check_dtype(self, dtype: DType) -> None:
        array = self.framework.array(array_tensor(np.zeros(1, dtype.carrier), dtype), self._device)
        if (held := as_tensor("x", array).layout.dtype) != dtype:
            hint = "In JAX, set JAX_ENABLE_X64=1."
            raise InputError(f"{self._job.framework} turns {dtype} into {held}", hint)

    def attempt(self, inputs: TrialInputs) -> Attempt:
        try:
            (outputs, changed), (again, _) = self._call(inputs), self._call(inputs)
        except _Declined as raised:
            return Attempt(inputs, declined=str(raised))
        except _WrongReturn as raised:
            return Attempt(inputs, misconduct=Cause("wrong-return", *raised.args))
        checks = self._judged(inputs, outputs, explains=False).checks
        wrong = {name: each for name, each in checks.items() if not each.verdict.match}
        if wrong:
            return Attempt(inputs, outputs, wrong=wrong)
        return Attempt(inputs, outputs, misconduct=changed or _unrepeatable(outputs, again))

    def diagnosed(self, attempt: Attempt) -> Attempt:
        """With the causes of its wrong outputs."""
        if not attempt.wrong:
            return attempt
        outputs = {name: attempt.outputs[name] for name in attempt.wrong}
        return attempt._replace(wrong=self._judged(attempt.inputs, outputs, explains=True).checks)

    def _judged(self, inputs: TrialInputs, outputs: Mapping[str, Tensor], explains: bool) -> OpRun:
        step, settings = inputs.inferred.step, self._job.settings
        job = check_job(step, inputs.tensors, outputs, settings, self._job.tolerance)
        return run_op(job._replace(explains=explains)).found

    def _call(self, inputs: TrialInputs) -> tuple[dict[str, Tensor], Cause | None]:
        """The outputs, and the complaint if an input has changed."""
        arrays = {
            n: self.framework.array(cloned(t), self._device) for n, t in inputs.tensors.items()
        }
        try:
            returned = self._kernel(arrays["x"], inputs.params | arrays)
        except (Exception, SystemExit) as error:
            raise _Declined(described(error)) from None
        outputs = self._outputs(returned, inputs)
        for name, before in inputs.tensors.items() if self.framework.has_views else ():
            if name in self._job.may_change or not (cause := _change(name, before, arrays[name])):
                continue
            if name not in inputs.inferred.inference.outputs:
                return outputs, cause
            # An input that is also an output may be updated where it lies.
            outputs = self._outputs({name: arrays[name]}, inputs) | outputs
        return outputs, None

    def _outputs(self, returned: Any, inputs: TrialInputs) -> dict[str, Tensor]:
        wanted, outputs = inputs.inferred.inference.outputs, {}
        try:
            for name, array in by_output("the kernel's result", returned, wanted).items():
                if not isinstance(array, np.generic) and not framework_of(array).owns(array):
                    raise InputError(
                        f"the kernel's {name} is a {type(array).__name__}, not an array"
                    )
                tensor = as_tensor(f"the kernel's {name}", array)
                # A copy, since a kernel may use the same buffer for its next result.
                outputs[name] = array_tensor(tensor.load(), tensor.layout.dtype)
        except InputError as error:
            raise _WrongReturn(error.message, _HOW_TO_RETURN) from None
        main, x = next(iter(wanted)), inputs.tensors["x"].layout.dtype
        for name, (storage, (dtype, shape, *_)) in outputs.items():
            right = wanted[name]
            assert isinstance(right, Layout)
            least = right.dtype if name == main else coarser(right.dtype, x) or x
            if not dtype.is_float or dtype.bits.digits < least.bits.digits:
                evidence = (
                    f"the kernel's {name} is {dtype} for {x} input, and should be {right.dtype}"
                )
                raise _WrongReturn(evidence, "keep the dtype, or state it with --out-dtype")
            if name == main and dtype != right.dtype:
                self.warnings[
                    f"for {x} input the kernel's {name} is {dtype}, not {right.dtype}"
                ] = None
            # Frameworks differ on whether statistics keep their axes of size 1.
            if name != main and squeezed(shape) == squeezed(right.shape):
                outputs[name] = Tensor(storage, Layout.dense(dtype, right.shape))
        return outputs


def _change(name: str, before: Tensor, array: Any) -> Cause | None:
    after, fix = as_tensor(name, array), "write to new memory, or allow it with --may-change"
    if after.layout[:2] != before.layout[:2]:
        return Cause("input-changed", f"the call changed the shape or dtype of {name}", fix)
    if count := _differences(before.load(), after.load()):
        return Cause("input-changed", f"the call changed {plural(count, 'element')} of {name}", fix)
    if after.layout == before.layout and (
        count := _differences(elements_of(before), elements_of(after))
    ):
        evidence = f"the call changed {plural(count, 'element')} in the gaps of {name}, a view"
        return Cause("input-changed", evidence, "follow the view's strides")
    return None


def _unrepeatable(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Cause | None:
    for name, tensor in first.items():
        is_alike = name in second and second[name].layout == tensor.layout
        count = _differences(tensor.load(), second[name].load()) if is_alike else tensor.layout.size
        if count:
            return Cause(
                "not-repeatable",
                f"two calls on the same input differ in {plural(count, 'element')} of {name}",
                "look for memory that is never written, a race, atomics, or state between calls",
            )
    return None


def _differences(a: HostArray, b: HostArray) -> int:
    """By their bits, so that NaN equals itself."""
    bits = f"u{min(a.itemsize, 8)}"
    return (
        int(np.count_nonzero(a.ravel().view(bits) != b.ravel().view(bits)))
        if a.shape == b.shape
        else 0
    )
