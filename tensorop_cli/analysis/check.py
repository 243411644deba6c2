"""`--check`: someone else's outputs of an op or a chain, judged and explained."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.causes.cause import UNKNOWN
from tensorop_cli.analysis.compare import tolerance_record, with_data
from tensorop_cli.analysis.diagnosis import diagnose, not_shown
from tensorop_cli.analysis.judging import Rule
from tensorop_cli.analysis.model import Given
from tensorop_cli.analysis.precision import coarser
from tensorop_cli.analysis.rows import host_runtime, in_shape
from tensorop_cli.analysis.subject import Subject, given_subject, op_subject, sweep
from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.core.dtypes import FLOAT64, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.core.views import indexed, permuted
from tensorop_cli.engine.job import Inferred, InferredStep
from tensorop_cli.engine.record import Record, input_record
from tensorop_cli.engine.run import densified, viewed
from tensorop_cli.engine.runtime import Progress, Runtime
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.tensor import Tensor


class _Stage(NamedTuple):
    """A step, with its exact input and a bound on how far a sound kernel's input is from that."""

    step: InferredStep
    x: Tensor
    slack: Tensor | None

    @property
    def computes(self) -> bool:
        return self.step.inference.view is None

    def layout(self, name: str | None = None) -> Layout:
        outputs = self.step.inference.outputs
        layout = outputs[name or next(iter(outputs))]
        assert isinstance(layout, Layout)
        return layout


def check(
    inferred: Inferred,
    reader: Reader,
    specs: Sequence[str],
    tolerance: Tolerance,
    progress: Progress | None,
) -> Record:
    """The fields that `--check` adds to a job's record."""
    dumps, warnings = open_dumps(specs, list(inferred.outputs), reader)
    x = [with_data(each) for each in inferred.inputs][0].tensor
    assert x is not None
    done, found = 0, {}

    def advance(elements: int) -> None:
        nonlocal done
        done += elements
        if progress:
            progress(done, max(done, x.layout.size * len(dumps)))

    with host_runtime(inferred.job.settings.memory) as runtime, np.errstate(all="ignore"):
        stages = [_Stage(inferred.steps[0], x, None)]
        for step in inferred.steps[1:]:
            stages.append(_Stage(step, *_carried(stages[-1], runtime)))
        narrowest = coarser(
            stages[-1].layout().dtype,
            *(d.layout.dtype for name, d in dumps.items() if name == next(iter(inferred.outputs))),
        )
        for name, dump in dumps.items():
            found[name] = _check_one(stages, name, dump, narrowest, tolerance, runtime, advance)
    warnings += [warning for dump in dumps.values() for warning in dump.warnings]
    status = "ok" if all(each["match"] for each in found.values()) else "mismatch"
    return {"status": status, "check": found, "warnings": warnings}


def open_dumps(
    specs: Sequence[str], names: list[str], reader: Reader
) -> tuple[dict[str, Input], list[str]]:
    """As with `-o`: a tensor is the main output, and a container holds outputs under their names."""
    dumps: dict[str, Input] = {}
    warnings = []
    for spec in specs:
        for name, dump in _opened(spec, names, reader, warnings).items():
            if name in dumps:
                raise InputError(
                    f"--check gives {name} twice: {dumps[name].ref} and {dump.ref}",
                    f"Name each output, as in --check {names[-1]}={spec}.",
                )
            dumps[name] = with_data(dump)
    return {name: dumps[name] for name in names if name in dumps}, warnings


def _opened(spec: str, names: list[str], reader: Reader, warnings: list[str]) -> dict[str, Input]:
    name, equals, ref = spec.partition("=")
    is_path = any(
        os.path.lexists(path) for path in (spec, spec.partition(":")[0], os.path.dirname(spec))
    )
    if not equals or not name.isidentifier() or is_path:
        name, ref = "", spec
    elif name not in names:
        raise InputError(f"--check: there is no output named {name!r}, only {format_list(names)}")
    listing = reader.listing(ref)
    entries = {e.key.removeprefix(listing.group): e for e in listing.entries} if listing else {}
    wanted = [each for each in ([name] if name else names) if each in entries]
    if listing is None or not wanted:
        return {name or names[0]: reader.open(ref)}
    if not name and (missing := [each for each in names if each not in entries]):
        warnings.append(f"{ref} holds no {format_list(missing, 'or')} to check")
    return {each: listing.open(entries[each]) for each in wanted}


def _check_one(
    stages: list[_Stage],
    name: str,
    dump: Input,
    narrowest: DType | None,
    tolerance: Tolerance,
    runtime: Runtime,
    advance: Callable[[int], None],
) -> Record:
    got = dump.tensor
    assert got is not None

    def examine(stage: _Stage, name: str, got: Tensor, inputs_as: DType | None = None) -> Case:
        dtype = coarser(stage.layout(name).dtype, got.layout.dtype)
        subject = _subject(stage, name, dtype, runtime)._replace(inputs_as=inputs_as)
        rule = Rule(
            tolerance if tolerance.given else None, subject.model != Given() or bool(stage.slack)
        )
        origin = Origin(stage.step, stage.x.layout.shape, name, dump.ref)
        return Case(subject, origin, got, rule, runtime, advance)

    last, notes = stages[-1], []
    case = examine(last, name, got)
    causes = None
    stored = last.x.layout.dtype
    if (
        last.computes
        and not case.values_match
        and not tolerance.given
        and narrowest
        and not last.slack
        and coarser(stored, narrowest) != stored
    ):
        # A kernel that gives half precision was most likely given it too.
        other = examine(last, name, got, narrowest)
        causes = [] if other.values_match else diagnose(case)
        if not causes or causes[0]["id"] == UNKNOWN:
            others = diagnose(other)
            if other.values_match or others[0]["id"] != UNKNOWN:
                case, causes = other, others
                notes.append(
                    f"the kernel is taken to have rounded its {stored} input to {narrowest}"
                )
    causes = diagnose(case) if causes is None else causes
    hidden = not_shown(case)

    computing = [number for number, stage in enumerate(stages) if stage.computes]
    if not last.computes and computing and got.layout.shape == last.layout().shape:
        stage, earlier = stages[computing[-1]], got
        for later in reversed(stages[computing[-1] + 1 :]):
            earlier = _undone(later, earlier, runtime)
        inner = examine(stage, stage.step.step.op.outputs[0], earlier)
        hidden = not_shown(inner)
        if causes and causes[0]["id"] == UNKNOWN and not inner.values_match:
            place = f"in step {computing[-1] + 1} ({stage.step.step.op.name}), "
            causes = [each | {"evidence": place + each["evidence"]} for each in diagnose(inner)]

    subject, shape = case.subject, got.layout.shape
    record: Record = {"match": False, "got": input_record(dump), "problem": None}
    if case.tally:
        record |= case.tally.record() | {"tolerance": _tolerance(tolerance, subject)}
    if shape != subject.shape:
        problem = f"has shape {format_shape(shape)}, not {format_shape(subject.shape)}"
        record |= {"match": False, "problem": problem}
    named = {each["id"] for each in causes}
    hidden = [each for each in hidden if each not in named]
    return record | {"causes": causes, "not_shown": hidden, "notes": notes}


def _tolerance(tolerance: Tolerance, subject: Subject) -> Record:
    if tolerance.given or subject.dtype is None:
        return tolerance_record(tolerance, subject)
    is_exact = subject.model == Given() and "slack" not in subject.operands
    record = {"source": "exact" if is_exact else "derived", "dtype": subject.dtype.name}
    return record | Tolerance()._asdict()


def _subject(stage: _Stage, name: str, dtype: DType | None, runtime: Runtime) -> Subject:
    if stage.computes:
        assert dtype is not None
        return op_subject(stage.step, stage.x, stage.slack, name, dtype, runtime)
    want, slack = (
        _moved(stage, stage.x, runtime),
        stage.slack and _moved(stage, stage.slack, runtime),
    )
    subject = given_subject(want, slack, dtype, runtime)
    rounds = dtype not in (None, coarser(want.layout.dtype))
    return subject._replace(model=Given(dtype if rounds else None))


def _carried(stage: _Stage, runtime: Runtime) -> tuple[Tensor, Tensor | None]:
    """The step's exact result, and its bound: the next step's input and slack."""
    layout = stage.layout()
    if not stage.computes and not stage.step.step.out_dtype:
        return _moved(stage, stage.x, runtime), stage.slack and _moved(stage, stage.slack, runtime)
    subject = _subject(stage, stage.step.step.op.outputs[0], layout.dtype, runtime)
    tensors = [runtime.scratch(FLOAT64, subject.placed) for _ in range(2)]
    for piece in sweep(subject, {}, runtime):
        for tensor, values in zip(tensors, (piece.want, piece.bound), strict=True):
            tensor.storage.write(tensor.layout.tile(piece.box), np.ascontiguousarray(values, float))
    want, slack = (in_shape(each, layout.shape, runtime) for each in tensors)
    return want, slack


def _moved(stage: _Stage, tensor: Tensor, runtime: Runtime) -> Tensor:
    view = stage.step.inference.view
    assert view is not None
    moved = viewed(tensor, view) or viewed(densified(tensor, runtime), view)
    assert moved is not None, "a dense tensor has every view"
    return moved


def _undone(stage: _Stage, tensor: Tensor, runtime: Runtime) -> Tensor:
    """What a layout step must have been given. Of a broadcast's copies, the first is taken."""
    view, shape = stage.step.inference.view, stage.x.layout.shape
    assert view is not None
    taken = view(Layout.dense(FLOAT64, shape))
    assert taken is not None
    first = indexed(tensor.layout, tuple(slice(None if step else 1) for step in taken.strides))
    order = sorted(range(len(taken.shape)), key=lambda axis: -taken.strides[axis])
    return in_shape(tensor.view(permuted(first, order)), shape, runtime)
