"""Writing an op's probes, with the commands that check a kernel's results on them."""

import shlex
from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.params import flag_of, flag_words
from tensorop_cli.core.text import format_list
from tensorop_cli.core.version import VERSION
from tensorop_cli.engine.run_work import Destination, copy
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.jobs.probe_design import Designer, Probe, not_shown_by
from tensorop_cli.jobs.result import Result, result
from tensorop_cli.ops.formulas.drawing import drawn, trials_for
from tensorop_cli.ops.step import Step
from tensorop_cli.store.targets import resolve_targets
from tensorop_cli.store.transaction import Transaction
from tensorop_cli.tensors.tensor import Tensor


class ProbeJob(NamedTuple):
    step: Step
    typed: Mapping[str, object]
    """The op's parameters as they were typed, for the commands."""
    dtype: DType
    shape: Shape | None
    optional_sides: bool
    output: str
    results: str
    force: bool
    settings: Settings


class WrittenProbe(NamedTuple):
    name: str
    purpose: str
    shape: Shape
    inputs: dict[str, str]
    results: str
    command: str


class Probes(NamedTuple):
    op: str
    dtype: DType
    params: Mapping[str, object]
    output: str
    probes: list[WrittenProbe]
    not_shown: list[str]
    timing: dict[str, float]


def run_probe(job: ProbeJob) -> Result[Probes]:
    start, op = perf_counter(), job.step.op.name
    with Runtime(job.settings) as runtime, np.errstate(all="ignore"):
        probes, params, pinned = (_drawn if job.step.op.formula else _designed)(job, runtime)
        tensors = {f"{each.name}/{name}": t for each in probes for name, t in each.tensors.items()}
        refs, warnings = write_tensors(tensors, job.output, job.force, "probe", op, runtime)
    # A parameter that fits only one width is replaced by one that fits every probe.
    typed = dict(job.typed)
    if any(name in typed and value is None for name, value in pinned.items()):
        typed |= pinned
    flags = [word for name, value in typed.items() for word in flag_words(name, value)]
    written = []
    for name, purpose, own, _ in probes:
        inputs, results = {each: refs[f"{name}/{each}"] for each in own}, f"{job.results}:{name}/"
        sides = (
            word for side, ref in inputs.items() if side != "x" for word in (flag_of(side), ref)
        )
        command = shlex.join(["tensorop", op, inputs["x"], *sides, *flags, "--check", results])
        written.append(WrittenProbe(name, purpose, own["x"].layout.shape, inputs, results, command))
    timing = {"total_s": perf_counter() - start}
    found = Probes(op, job.dtype, params, job.output, written, not_shown_by(probes), timing)
    return result("probe", found, warnings)


_Design = tuple[list[Probe], Mapping[str, object], Mapping[str, object]]
"""The probes, the parameters as they take effect, and those that every probe must have."""


def _designed(job: ProbeJob, runtime: Runtime) -> _Design:
    shape = job.step.op.probe_shape if job.shape is None else job.shape
    designer = Designer(job.step, job.dtype, shape, job.optional_sides, runtime)
    return designer.probes(), designer.params, designer.op.probe_params


def _drawn(job: ProbeJob, runtime: Runtime) -> _Design:
    """The op's own trials. Its parameters stay as they were typed."""
    step, op = job.step, job.step.op
    offered = [side.name for side in op.inputs if job.optional_sides and not side.on_request]
    fixed = {name: step.params[name] for name in job.typed if name in step.params}
    trials = trials_for(op, offered, fixed, step.inputs)
    if job.shape is not None:
        applied = infer_in_memory(step, drawn(op, trials[0], job.dtype)).inference.applied
        assert applied is not None
        if len(axes := applied.inputs["x"].axes) != len(job.shape):
            raise InputError(f"--shape: the probes of {op.name} have the axes {format_list(axes)}")
        trials = trials_for(
            op, offered, fixed, step.inputs, dict(zip(axes, job.shape, strict=True))
        )
    assert op.formula is not None
    # Those that aim at a mask or a softcap that the kernel does not have.
    idle = {
        t.name for t in op.formula.trials if not all(map(step.params.get, t.params)) and not t.sides
    }
    wanted = (each for each in trials if each.purpose and each.name not in idle)
    probes = [Probe(each.name, each.purpose, drawn(op, each, job.dtype), {}) for each in wanted]
    params = infer_in_memory(step, probes[0].tensors).inference.params
    return [each for each in probes if _is_taken(step, each)], params, {}


def _is_taken(step: Step, probe: Probe) -> bool:
    try:
        infer_in_memory(step, probe.tensors)
    except InputError:
        return False
    return True


def write_tensors(
    tensors: Mapping[str, Tensor], output: str, force: bool, command: str, op: str, runtime: Runtime
) -> tuple[dict[str, str], list[str]]:
    """Returns the reference that reads each tensor back, and warnings."""
    targets = {target.name: target for target in resolve_targets([output], list(tensors))}
    if len(targets) < len(tensors) or None in (each.key for each in targets.values()):
        raise InputError(
            f"{output} takes one tensor, and the probes have {len(tensors)}",
            f"Name a container or a group: probes.h5, or probes.h5:{op}/.",
        )
    with Transaction(
        [(targets[name], tensor.layout) for name, tensor in tensors.items()],
        force=force,
        in_place=False,
        compress=None,
        provenance={"op": command, "params": {"op": op}, "version": VERSION},
    ) as transaction:
        warnings, refs = transaction.check(), {}
        for name, tensor in tensors.items():
            target, dtype = targets[name], tensor.layout.dtype
            copy(tensor, Destination.of(transaction.create(target, None)), runtime)
            refs[name] = target.ref + f"@{dtype.short}" * (not target.format.records(dtype))
        transaction.commit()
    return refs, warnings
