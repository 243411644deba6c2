"""`--check`: someone else's outputs of an op or a chain, judged and explained."""

import os
from collections.abc import Sequence

import numpy as np

from tensorop_cli.analysis.blind_spots import not_shown
from tensorop_cli.analysis.case import Case, Origin
from tensorop_cli.analysis.causes.cause import UNKNOWN
from tensorop_cli.analysis.compare import tolerance_record, with_data
from tensorop_cli.analysis.diagnosis import diagnose
from tensorop_cli.analysis.judging import Rule
from tensorop_cli.analysis.precision import HALVES, PRECISIONS, coarser
from tensorop_cli.analysis.rows import host_runtime
from tensorop_cli.analysis.stages import Stage
from tensorop_cli.analysis.subject import Subject
from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.engine.job import Inferred
from tensorop_cli.engine.record import Record, input_record
from tensorop_cli.engine.runtime import Progress, Runtime
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.tensor import Tensor

_KEYS_NAMED = 5


def check(
    inferred: Inferred,
    reader: Reader,
    specs: Sequence[str],
    tolerance: Tolerance,
    progress: Progress | None,
) -> Record:
    """The fields that `--check` adds to a job's record."""
    warnings: list[str] = []
    dumps = _open_dumps(specs, list(inferred.outputs), reader, warnings)
    for each in (*inferred.inputs, *dumps.values()):
        with_data(each)
    with host_runtime(inferred.job.settings.memory) as runtime, np.errstate(all="ignore"):
        checker = _Checker(inferred, dumps, tolerance, runtime, progress)
        found = {name: checker.verdict(name) for name in dumps}
    warnings += [text for each in dumps.values() for text in each.warnings]
    warnings += [_leniency(name, each) for name, each in found.items() if _is_lenient(name, each)]
    return {
        "status": "ok" if all(each["match"] for each in found.values()) else "mismatch",
        "check": found,
        "warnings": list(dict.fromkeys(warnings)),
    }


def _is_lenient(name: str, verdict: Record) -> bool:
    """Whether a half-precision sum over rows passed with an error of several ULP."""
    if name not in ("dweight", "dbias") or not verdict["match"] or not verdict["max_abs"]:
        return False
    tolerance, largest = verdict["tolerance"], verdict["max_abs"]
    dtype = DTYPES[tolerance["dtype"]]
    if tolerance["source"] != "derived" or dtype not in HALVES:
        return False
    return bool(largest["error"] > 8 * PRECISIONS[dtype].roundoff * abs(largest["want"]))


def _leniency(name: str, verdict: Record) -> str:
    return (
        f"{name} is off by up to {verdict['max_abs']['error']:.3g}, and passes because the bound "
        f"allows for sums kept in {verdict['tolerance']['dtype']}; for a kernel that sums in "
        "float32, set a tighter limit with --rtol and --atol"
    )


class _Checker:
    def __init__(
        self,
        inferred: Inferred,
        dumps: dict[str, Input],
        tolerance: Tolerance,
        runtime: Runtime,
        progress: Progress | None,
    ) -> None:
        assert inferred.x.tensor is not None
        self.dumps, self.tolerance, self.progress = dumps, tolerance, progress
        self.stages = [Stage(inferred.steps[0], inferred.x.tensor, None, runtime)]
        for step in inferred.steps[1:]:
            self.stages.append(self.stages[-1].then(step))
        self.done = 0

    def verdict(self, name: str) -> Record:
        dump, last = self.dumps[name], self.stages[-1]
        assert dump.tensor is not None
        case = self._examine(last, name, dump.tensor, dump.ref)
        if last.computes:
            case, causes = self._with_inputs_as_given(case)
            hidden = not_shown(case)
        else:
            causes, hidden = self._looking_back(case)
        shape, subject = dump.tensor.layout.shape, case.subject
        record: Record = {"match": False, "got": input_record(dump), "problem": None}
        if case.tally:
            record |= case.tally.record() | {"tolerance": self._tolerance_record(subject)}
        if shape != subject.shape:
            problem = f"has shape {format_shape(shape)}, not {format_shape(subject.shape)}"
            record |= {"match": False, "problem": problem}
        named = {each["id"] for each in causes}
        return record | {
            "inputs_rounded_to": subject.inputs_as and subject.inputs_as.name,
            "ill_conditioned_rows": case.ill_conditioned_rows,
            "causes": causes,
            "not_shown": [each for each in hidden if each not in named],
        }

    def _examine(
        self, stage: Stage, name: str, got: Tensor, ref: str, inputs_as: DType | None = None
    ) -> Case:
        dtype = coarser(stage.layout(name).dtype, got.layout.dtype)
        subject = stage.subject(name, dtype)._replace(inputs_as=inputs_as)
        rule = Rule(self.tolerance if self.tolerance.given else None, not subject.is_exact)
        origin = Origin(stage.step, stage.x.layout.shape, name, ref)
        return Case(subject, origin, got, rule, stage.runtime, self._advance)

    def _with_inputs_as_given(self, case: Case) -> tuple[Case, list[Record]]:
        """A kernel whose result is narrower than the stored x may have been given x rounded."""
        last = self.stages[-1]
        stored, main = last.x.layout.dtype, self.dumps.get(last.main_output)
        narrow = coarser(stored, last.layout().dtype, main.layout.dtype if main else stored)
        if case.values_match or narrow == stored or last.slack or self.tolerance.given:
            return case, diagnose(case)
        other = self._examine(last, case.origin.output, case.got, case.origin.ref, narrow)
        if other.values_match:
            return other, diagnose(other)
        causes = diagnose(case)
        if causes[0]["id"] == UNKNOWN and (others := diagnose(other))[0]["id"] != UNKNOWN:
            return other, others
        return case, causes

    def _looking_back(self, case: Case) -> tuple[list[Record], list[str]]:
        """After layout steps, the causes and blind spots are those of the last that computes."""
        causes, got = diagnose(case), case.got
        if got.layout.shape != case.subject.shape or not any(s.computes for s in self.stages):
            return causes, []
        number = len(self.stages)
        while not (stage := self.stages[number - 1]).computes:
            number, got = number - 1, stage.undo(got)
        inner = self._examine(stage, stage.main_output, got, case.origin.ref)
        if causes and causes[0]["id"] == UNKNOWN and not inner.values_match:
            place = f"in step {number} ({stage.step.step.op.name}), "
            causes = [each | {"evidence": place + each["evidence"]} for each in diagnose(inner)]
        return causes, not_shown(inner)

    def _tolerance_record(self, subject: Subject) -> Record:
        if self.tolerance.given or subject.dtype is None:
            return tolerance_record(self.tolerance, subject)
        source = "exact" if subject.is_exact else "derived"
        return {"source": source, "dtype": subject.dtype.name, **Tolerance()._asdict()}

    def _advance(self, elements: int) -> None:
        self.done += elements
        if self.progress:
            self.progress(
                self.done, max(self.done, self.stages[-1].x.layout.size * len(self.dumps))
            )


def _open_dumps(
    specs: Sequence[str], names: list[str], reader: Reader, warnings: list[str]
) -> dict[str, Input]:
    dumps: dict[str, Input] = {}
    for spec in specs:
        for name, dump in _opened(spec, names, reader, warnings).items():
            if name in dumps:
                raise InputError(
                    f"--check gives {name} twice: {dumps[name].ref} and {dump.ref}",
                    f"Name each output, as in --check {names[-1]}=FILE.",
                )
            dumps[name] = dump
    return {name: dumps[name] for name in names if name in dumps}


def _opened(spec: str, names: list[str], reader: Reader, warnings: list[str]) -> dict[str, Input]:
    """As with `-o`, a tensor is the main output, and a container holds outputs by name."""
    name, equals, ref = spec.partition("=")
    paths = (spec, spec.partition(":")[0], os.path.dirname(spec))
    if not equals or not name.isidentifier() or any(map(os.path.lexists, paths)):
        name, ref = "", spec
    elif name not in names:
        raise InputError(f"--check: there is no output named {name!r}, only {format_list(names)}")
    listing = reader.listing(ref)
    entries = {e.key.removeprefix(listing.group): e for e in listing.entries} if listing else {}
    held = [each for each in ([name] if name else names) if each in entries]
    if listing and held:
        if not name and (others := [key for key in entries if key not in names]):
            more = f" and {len(others) - _KEYS_NAMED:,} more" * (len(others) > _KEYS_NAMED)
            warnings.append(
                f"of {ref}, {', '.join(others[:_KEYS_NAMED])}{more} went unchecked: "
                f"the outputs are named {format_list(names)}"
            )
        return {each: listing.open(entries[each]) for each in held}
    return {name or names[0]: reader.open(ref)}
