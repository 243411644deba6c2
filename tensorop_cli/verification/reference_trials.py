"""The inputs to try on a kernel, made from the axes of its reference's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.api.arrays import cloned
from tensorop_cli.api.frameworks import FRAMEWORKS
from tensorop_cli.api.references import library_of
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.reference.calls import Library, ReferenceCall, work_of
from tensorop_cli.reference.program import Program
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.verification.attempt import Unjudgeable
from tensorop_cli.verification.calling import KernelCall
from tensorop_cli.verification.kernel import described
from tensorop_cli.verification.patterns import Pattern, Sizes
from tensorop_cli.verification.reference_job import CallVariant, ReferenceJob
from tensorop_cli.verification.reference_question import ReferenceQuestion, require_finite
from tensorop_cli.verification.shapes import (
    MORE_EDGES,
    Axes,
    Growth,
    Measure,
    format_sizes,
    is_too_costly,
)
from tensorop_cli.verification.signature import Signature, bind_in_order, signature_of
from tensorop_cli.verification.values import (
    EMPTY,
    HARD_VALUES,
    MASKED,
    PLAIN,
    WatchedSizes,
    is_normal,
    made_inputs,
)
from tensorop_cli.verification.views import View, as_view, views_of

_MOST_ELEMENTS = 1 << 27


class ReferenceTrial(NamedTuple):
    group: str
    detail: str
    dtype: DType
    sizes: Sizes
    trials: "ReferenceTrials"
    shape: Shape = ()
    """Of the first input that has a pattern."""
    elements: int = 0
    values: str = PLAIN
    view: tuple[str, View] | None = None

    @property
    def name(self) -> str:
        return f"{self.dtype.short} {self.group} {self.detail}"


class ReferenceTrials:
    """Those of one variant. Making it calls the reference, to find sizes that it takes."""

    def __init__(self, job: ReferenceJob, variant: CallVariant, kernel: Signature) -> None:
        self._job, self._variant, self._is_thorough = job, variant, variant is job.variants[0]
        self._patterns = [each for each in variant.inputs.values() if isinstance(each, Pattern)]
        self.axes = Axes(self._patterns, job.sizes)
        self.asked_axes: set[str] = set()
        """By the inputs' functions and patterns."""
        self.not_tried: dict[str, None] = {}
        names, params = list(variant.inputs), list(variant.params)
        own = signature_of(job.reference)
        self.binding = bind_in_order(own, "reference", names, params, may_mix=False)
        in_order = [*self.binding.by_position, *self.binding.names.values()]
        names.sort(key=in_order.index)
        self._kernel_binding = bind_in_order(kernel, "kernel", names, params, may_mix=True)
        self.library: Library = job.library or library_of(job.reference)
        self._dtype, sizes = self._first_accepted()
        self._stated = self._accepted_combinations(sizes)
        self._cost = self._measured_cost(sizes)
        smaller = self.axes.affordable_plain(sizes, self._cost, job.hunt.max_elements)
        self._plain = sizes if self._refusal(smaller, self._dtype) else smaller

    def planned(self, dtype: DType) -> list[ReferenceTrial]:
        """The first is the plainest. There are none if the reference refuses the dtype."""
        if error := self._refusal(self._plain, dtype):
            if self._job.needs_every_dtype and self._is_thorough:
                raise self._explained(error, self._plain, dtype)
            self.not_tried[f"{dtype} {self._variant.label}".strip() + f": {error.message}"] = None
            return []
        first = self.resized(ReferenceTrial("values", PLAIN, dtype, {}, self), self._plain)
        found = [first, *self._sizes(first), *self._values(first), *self._views(first)]
        label = f" with {self._variant.label}" * (not self._is_thorough)
        return [each._replace(group=each.group + label) for each in found]

    def resized(self, trial: ReferenceTrial, sizes: Sizes) -> ReferenceTrial:
        shape = self._patterns[0].shape(sizes) if self._patterns else ()
        return trial._replace(sizes=sizes, shape=shape, elements=self._cost.of(sizes)[0])

    def question(self, trial: ReferenceTrial) -> ReferenceQuestion:
        try:
            tensors, params = self._inputs(trial.sizes, trial.dtype, trial.values)
            if trial.view:
                tensors[trial.view[0]] = as_view(tensors[trial.view[0]], trial.view[1])
            # The reference need not take a view, though a cause may lie in its strides.
            dense = {n: array_tensor(t.load().copy(), t.layout.dtype) for n, t in tensors.items()}
            program = self._call(dense, params).record()
            require_finite(program, trial.values == PLAIN)
        except InputError as error:
            raise Unjudgeable(re.sub(r"\s+", " ", error.message)) from error
        outputs = tuple(program.outputs) if self._job.takes_some_outputs else ()
        call = KernelCall(tensors, params, self._kernel_binding, outputs)
        return ReferenceQuestion(call, trial.sizes, self._call(tensors, params), program, self._job)

    def _sizes(self, first: ReferenceTrial) -> Iterator[ReferenceTrial]:
        seen, axes = [self._plain], self.axes
        dtypes, turn = self._job.hunt.dtypes, self._job.hunt.dtypes.index(first.dtype)
        more = MORE_EDGES[turn :: len(dtypes)] if self._is_thorough else []
        together = axes.together(6 if self._is_thorough else 2, self._job.hunt.seed + turn)
        for group, changes in {
            "size": [*self._stated, *axes.edges(more)],
            "sizes": list(together),
        }.items():
            for change in changes:
                sizes = self._affordable({**self._plain, **change}, change)
                if change not in self._stated and is_too_costly(self._cost, sizes, self._plain):
                    self.not_tried[f"{format_sizes(change)}: too costly to judge"] = None
                elif sizes not in seen:
                    seen.append(sizes)
                    trial = first._replace(group=group, detail=format_sizes(change))
                    yield self.resized(trial, sizes)

    def _values(self, first: ReferenceTrial) -> Iterator[ReferenceTrial]:
        if any(each.dtype and each.dtype.kind == "bool" for each in self._patterns):
            yield first._replace(detail=EMPTY, values=EMPTY)
        if not (normal := [each for each in self._patterns if is_normal(each)]):
            self.not_tried["hard values, since a range or a function sets each input's"] = None
            return
        yield from (first._replace(detail=n, values=n) for n in HARD_VALUES if n != MASKED)
        # A short row's peak is often at its target. A long row has whole blocks to mask.
        last = [axis for axis in normal[0].axes[-1][-1:] if axis in self.axes.free]
        for values, size in {"peaked": 8, "large": 514, MASKED: 2056}.items():
            change = {str(axis): size for axis in last}
            if (change or values == MASKED) and (values != MASKED or self._has_softmax()):
                detail = f"{values} {format_sizes(change)}".strip()
                trial = first._replace(detail=detail, values=values)
                yield self.resized(trial, self._affordable({**self._plain, **change}, change))

    def _has_softmax(self) -> bool:
        """Minus infinity is a usual input only to a reference that adds up exponentials."""
        nodes = self._recorded(self._plain, self._dtype).nodes
        has_exp = any("exp" in node.name for node in nodes)
        return has_exp and any(node.axes for node in nodes)

    def _views(self, first: ReferenceTrial) -> Iterator[ReferenceTrial]:
        if self._is_thorough and FRAMEWORKS[self._job.hunt.framework].has_views:
            for name, tensor in self._inputs(first.sizes, first.dtype)[0].items():
                is_written = name in self._job.hunt.may_change
                for view in views_of(name, tensor.layout, is_written, self.not_tried):
                    detail = f"{view.name} {name}"
                    yield first._replace(group="view", detail=detail, view=(name, view))

    def _affordable(self, sizes: Sizes, kept: Sizes) -> Sizes:
        return self.axes.affordable(sizes, kept, self._cost, self._job.hunt.max_elements)

    def _first_accepted(self) -> tuple[DType, Sizes]:
        """A reference's code may not show its library, so the other one is tried too."""
        other: Library = "numpy" if self.library == "torch" else "torch"
        may_be_other = not self._job.library and other in ("numpy", self._job.hunt.framework)
        refusals = []
        for self.library in (self.library, other)[: 1 + may_be_other]:  # noqa: B020
            for free in self.axes.plain():
                for stated in self.axes.combinations():
                    sizes = {axis: {**free, **stated}[axis] for axis in self.axes.names}
                    for dtype in self._job.hunt.dtypes:
                        if (error := self._refusal(sizes, dtype)) is None:
                            return dtype, sizes
                        refusals.append(self._explained(error, sizes, dtype))
        raise refusals[0]

    def _accepted_combinations(self, plain: Sizes) -> list[Sizes]:
        """A stated size must be of use in one at least."""
        accepted, errors = [], dict[tuple[str, int], InputError]()
        for each in self.axes.combinations():
            try:
                self._recorded({**plain, **each}, self._dtype)
                accepted.append(each)
            except InputError as error:
                explained = self._explained(error, {**plain, **each}, self._dtype)
                errors |= dict.fromkeys(each.items(), explained)
        for pair, refusal in errors.items():
            if not any(pair in each.items() for each in accepted):
                raise refusal
        return accepted

    def _measured_cost(self, sizes: Sizes) -> Growth:
        doubled: dict[str, Measure | None] = {}
        for axis in (a for a in sizes if len(self.axes.stated.get(a, ())) != 1):
            doubled[axis] = None
            with suppress(InputError):
                doubled[axis] = self._measure({**sizes, axis: 2 * sizes[axis]})
        return Growth(sizes, self._measure(sizes), doubled)

    def _measure(self, sizes: Sizes) -> Measure:
        tensors, params = self._inputs(sizes, self._dtype)
        program = self._call(tensors, params).record()
        steps = program.ancestors(program.outputs.values())
        work = np.array([work_of(program, [index]) for index in steps])
        # A step's work is that of its largest operand, which need not be the one that grows.
        made = np.array([prod(program.nodes[index].shape) for index in steps])
        elements = np.array([each.layout.size for each in tensors.values()])
        return Measure(elements, np.stack([work - work.min(), made]) / 2)

    def _refusal(self, sizes: Sizes, dtype: DType) -> InputError | None:
        try:
            call = self._call(*self._inputs(sizes, dtype))
            require_finite(call.record(), is_plain=True)
            if not self._job.needs_every_dtype:
                _require_dtypes(call)
        except Unjudgeable as error:
            return InputError(
                str(error), "Give an input a range, as in 'm n 0.1..2', or a function."
            )
        except InputError as error:
            return error
        return None

    def _explained(self, error: InputError, sizes: Sizes, dtype: DType) -> InputError:
        place = f"in {dtype} with {format_sizes(sizes)} {self._variant.label}"
        hint = error.hint or "Check the inputs' axes, and state the sizes and dtypes that it takes."
        return InputError(f"{place.removesuffix(' with  ').strip()}, {error.message}", hint)

    def _recorded(self, sizes: Sizes, dtype: DType) -> Program:
        return self._call(*self._inputs(sizes, dtype)).record()

    def _inputs(
        self, sizes: Sizes, dtype: DType, values: str = PLAIN
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if (
            most := max((prod(p.shape(sizes)) for p in self._patterns), default=0)
        ) > _MOST_ELEMENTS:
            problem = f"an input has {most:,} elements, past the limit of {_MOST_ELEMENTS:,}"
            raise InputError(problem, "State smaller sizes.")
        watched = WatchedSizes(sizes, self.asked_axes)
        made = made_inputs(self._variant.inputs, watched, dtype, values, self._job.hunt.seed)
        if not (tensors := {n: each for n, each in made.items() if isinstance(each, Tensor)}):
            raise InputError("no input is an array", "Give the axes of one at least.")
        others = {name: each for name, each in made.items() if name not in tensors}
        return tensors, {**self._variant.params, **others}

    def _call(self, tensors: dict[str, Tensor], params: dict[str, Any]) -> ReferenceCall:
        hunt, framework = self._job.hunt, FRAMEWORKS[self.library]
        # A PyTorch reference may hold weights on the kernel's device.
        device = framework.device_named(hunt.device if hunt.framework == self.library else None)
        values = params | {n: framework.array(cloned(t), device) for n, t in tensors.items()}
        args, keywords = self.binding.arguments(self._job.reference, values)
        return ReferenceCall(self._job.reference, args, keywords, self.library)


def _require_dtypes(call: ReferenceCall) -> None:
    """A recording lets bfloat16 meet a module's float32 weights, though the library does not."""
    try:
        call.function(*call.args, **call.keywords)
    except Exception as error:
        raise InputError(f"the reference raised {described(error)}") from error
