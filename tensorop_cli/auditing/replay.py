"""A layer's own output, judged by `--check` on the input that it really had."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorop_cli.auditing.drift import LEAST_ROUNDING, aligned, allowance, held_dtype, largest_of
from tensorop_cli.auditing.weights import parameter_differences, weight_differences
from tensorop_cli.check.results import UNKNOWN, Cause, Verdict
from tensorop_cli.check.rows import numbers
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, HALVES, DType, coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_share
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.checking import check_job
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.memory import MemoryStorage, empty_tensor
from tensorop_cli.tensors.tensor import HostArray, Storage, Tensor
from tensorop_cli.tracing.trace import LayerCall, Recorded


class Replayed(NamedTuple):
    op: str
    causes: Sequence[Cause]
    """Empty on a match."""
    differences: Sequence[Cause]
    not_shown: Sequence[str] | None
    """None unless it was asked for."""
    is_far: bool = False
    """Whether it is further off than rounding after each step would leave it."""


class Replayer(NamedTuple):
    """Its methods raise InputError for a layer whose tensors do not suit its op."""

    settings: Settings

    def replay(self, port: LayerCall, reference: LayerCall, finds_hidden: bool) -> Replayed:
        """With the op, parameters and weights of `reference`, which may be `port` itself."""
        step, differences = _step_of(reference), list[Cause]()
        if port is not reference:
            differences += parameter_differences(_step_of(port), step) if port.computes else ()
            differences += weight_differences(port.weights, reference.weights)
        jobs = self._jobs(port, reference, step, bool(differences))
        for job in jobs:
            if (verdict := _verdict(job, finds_hidden)).match:
                hidden = verdict.not_shown if finds_hidden else None
                return Replayed(step.op.name, (), differences, hidden)
        verdict = _verdict(jobs[0], True)
        named = [each for each in verdict.causes if each.id != UNKNOWN]
        named = self._rounded_input(port, reference, step, bool(differences)) or named
        causes = [*named, *differences] or list(verdict.causes)
        return Replayed(
            step.op.name,
            causes or [_unexplained(verdict)],
            differences,
            None,
            _is_far(verdict, port),
        )

    def confirms(self, call: LayerCall) -> bool:
        """Whether the layer computes what its trace says."""
        jobs = self._jobs(call, call, _step_of(call), False)
        return any(_verdict(job, False).match for job in jobs)

    def _rounded_input(
        self, port: LayerCall, reference: LayerCall, step: Step, differ: bool
    ) -> list[Cause]:
        """If the layer is right for its input in half precision."""
        if next(iter(port.inputs.values())).open().layout.dtype not in (FLOAT32, FLOAT64):
            return []
        for half in HALVES:
            if _verdict(self._jobs(port, reference, step, differ, half)[0], False).match:
                evidence = f"it rounds its input to {half} first"
                return [Cause("rounded-early", evidence, "remove the cast")]
        return []

    def _jobs(
        self,
        port: LayerCall,
        reference: LayerCall,
        step: Step,
        differ: bool,
        x_rounded_to: DType | None = None,
    ) -> list[OpJob]:
        """One for each precision that the port may hold its weights in, the likeliest first."""
        x, y = (next(iter(each.values())) for each in (port.inputs, port.outputs))
        data = {"x": self._as_it_lay(x)}
        if x_rounded_to:
            data["x"] = _converted(_converted(x.open(), x_rounded_to), data["x"].layout.dtype)
        names = [side.name for side in step.op.inputs]
        data |= {name: port.inputs[name].open() for name in names if name in port.inputs}
        got = y.open()
        if (pair := aligned(got, data["x"])) and pair[1].layout.shape == data["x"].layout.shape:
            got = pair[0]
        got = _narrowed(got, dtype := held_dtype(got))
        own = {} if differ else port.weights
        weights = {
            name: own.get(name, each).open()
            for name, each in reference.weights.items()
            if name in names
        }
        rounded = {n: each if n in own else _narrowed(each, dtype) for n, each in weights.items()}
        # Many norms compute in float32, whatever their input is.
        gots = [got, *[_converted(got, FLOAT32)] * (dtype == FLOAT64)]
        return [
            check_job(step, data | each, {step.op.outputs[0]: own}, self.settings, Tolerance())
            for own in gots
            for each in ([rounded, weights] if rounded != weights else [weights])
        ]

    def _as_it_lay(self, recorded: Recorded) -> Tensor:
        """With the strides that it had, so that a kernel which ignores them can be named."""
        tensor, strides = recorded.open(), recorded.strides()
        dtype, shape = tensor.layout.dtype, tensor.layout.shape
        if strides is None or len(strides) != len(shape) or min(strides, default=0) < 0:
            return tensor
        layout = Layout(dtype, shape, strides)
        if max(layout.bounds[1] * dtype.itemsize, layout.nbytes) > self.settings.memory // 4:
            return tensor
        storage = empty_tensor(dtype, (layout.bounds[1],)).storage
        assert isinstance(storage, MemoryStorage)
        storage.elements[:] = 0
        storage.write(layout, tensor.load())
        return Tensor(storage, layout)


class _Rounded(Storage):
    """Another storage's values in another dtype."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._dtype = tensor.storage, tensor.layout.dtype

    def read(self, layout: Layout, out: HostArray) -> None:
        wide = Tensor(self._storage, layout._replace(dtype=self._dtype))
        layout.dtype.round_into(out, numbers(wide))

    def write(self, layout: Layout, values: HostArray) -> None:
        raise TypeError("a trace is only read")


def _narrowed(tensor: Tensor, dtype: DType) -> Tensor:
    own = tensor.layout.dtype
    if not own.is_float or coarser(own, dtype) == own:
        return tensor
    return _converted(tensor, dtype)


def _converted(tensor: Tensor, dtype: DType) -> Tensor:
    return Tensor(_Rounded(tensor), tensor.layout._replace(dtype=dtype))


def _verdict(job: OpJob, explains: bool) -> Verdict:
    (checked,) = run_op(job._replace(explains=explains)).found.checks.values()
    return checked.verdict


def _step_of(call: LayerCall) -> Step:
    assert call.computes
    op, params = call.computes.op, call.computes.params
    if op.layout_only or any(side.required for side in op.inputs):
        raise InputError(f"{op.name} is not a forward op that computes")
    return Step.read(op, params)


def _is_far(verdict: Verdict, port: LayerCall) -> bool:
    figures = verdict.figures
    if not (figures and figures.max_abs) or figures.nan_mismatches or figures.inf_mismatches:
        return True
    y = next(iter(port.outputs.values())).open()
    rounding = max(held_dtype(y).bits.roundoff, LEAST_ROUNDING)
    return figures.max_abs.error > allowance(rounding) * largest_of(y)


def _unexplained(verdict: Verdict) -> Cause:
    wrong = verdict.figures and format_share(verdict.figures.mismatches / verdict.figures.elements)
    return Cause(UNKNOWN, f"its output {verdict.problem or f'is wrong in {wrong} of its values'}")
