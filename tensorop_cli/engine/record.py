"""The record of a job: what `--json` prints, and what the report is drawn from."""

import math
from typing import Any

from tensorop_cli.core.errors import TensorOpError
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.engine.job import Inferred, InferredStep, Outcome
from tensorop_cli.store.reader import Input

SCHEMA = 1

Record = dict[str, Any]


def new_record(command: str | None, status: str = "ok") -> Record:
    return {"schema": SCHEMA, "command": command, "status": status}


def error_record(command: str | None, error: TensorOpError) -> Record:
    details = {"message": error.message, "hint": error.hint, "exit_code": error.exit_code}
    return new_record(command, "error") | {"error": details, "warnings": []}


def exit_code(record: Record) -> int:
    if "error" in record:
        return int(record["error"]["exit_code"])
    return int(record.get("exit_code", record["status"] == "mismatch"))


def job_record(inferred: Inferred, outcome: Outcome | None, total_s: float) -> Record:
    job, steps = inferred.job, inferred.steps
    is_chain = job.command != steps[0].step.op.name
    inputs = {"x": inferred.x} | ({} if is_chain else dict(steps[0].sides))
    outputs: dict[str, Record] = {
        name: {"ref": None, **each} for name, each in _output_records(steps[-1]).items()
    }
    # An output is a view of x only if every step on the way to it is one.
    verdicts = [each.inference.is_view for each in steps]
    for output in outputs.values():
        output["view"] = False if False in verdicts else None if None in verdicts else True
    for target in inferred.targets:
        output = outputs[target.name]
        if output["ref"] is None:
            output["ref"] = target.ref
        else:
            output.setdefault("other_refs", []).append(target.ref)

    warnings = [warning for each in inferred.inputs for warning in each.warnings]
    warnings += [warning for each in steps for warning in each.inference.warnings]
    layouts = [each.layout for each in inferred.inputs] + list(inferred.outputs.values())
    timing = outcome.timing if outcome else {"read_s": 0.0, "compute_s": 0.0, "write_s": 0.0}
    record = new_record(job.command) | {
        "backend": job.settings.backend,
        "kernel": outcome and outcome.kernel,
        "params": {} if is_chain else effective_params(inferred),
        "resolved": all(isinstance(layout, Layout) for layout in layouts),
        "dry_run": job.dry_run or outcome is None,
        "inputs": {name: input_record(each) for name, each in inputs.items()},
        "outputs": outputs,
        "plans": outcome.plans if outcome else [],
        "timing": timing | {"total_s": total_s},
        "notes": [] if is_chain else list(steps[0].inference.notes),
        "warnings": list(dict.fromkeys(warnings + (outcome.warnings if outcome else []))),
    }
    if outcome and outcome.cluster:
        record["cluster"] = outcome.cluster
    if is_chain:
        record["steps"] = [_step_record(each) for each in steps]
    return record


def effective_params(inferred: Inferred) -> Record:
    steps = inferred.steps
    if inferred.job.command == steps[0].step.op.name:
        return _step_params(steps[0])
    return {"steps": [{"op": each.step.op.name, **_step_params(each)} for each in steps]}


def layout_record(layout: AnyLayout) -> Record:
    return {
        "dtype": layout.dtype.name,
        "shape": layout.shape,
        "strides": layout.strides,
        "offset": layout.offset,
        "contiguous": layout.contiguous,
        "bytes": layout.nbytes if isinstance(layout, Layout) else None,
    }


def input_record(source: Input) -> Record:
    return {"ref": source.ref, **layout_record(source.layout), "view": source.view}


def strict(value: Any) -> Any:
    """The value with each NaN and infinity as a string, as strict JSON needs."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def _step_params(each: InferredStep) -> Record:
    step = each.step
    optional = {"like": step.like.name, "out_dtype": step.out_dtype and step.out_dtype.name}
    return {**each.inference.params, **{key: value for key, value in optional.items() if value}}


def _output_records(each: InferredStep) -> dict[str, Record]:
    return {
        name: layout_record(layout) | {"view": each.inference.is_view}
        for name, layout in each.inference.outputs.items()
    }


def _step_record(each: InferredStep) -> Record:
    inference = each.inference
    return {
        "command": each.step.op.name,
        "params": _step_params(each),
        "inputs": {name: input_record(side) for name, side in each.sides.items()},
        "outputs": _output_records(each),
        "forces_copy": inference.view is not None and inference.is_view is False,
        "notes": inference.notes,
    }
