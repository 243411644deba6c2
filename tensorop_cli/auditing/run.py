"""An audit, from its job to its result."""

import os
from fnmatch import fnmatchcase
from itertools import count
from operator import itemgetter
from time import perf_counter

import numpy as np

from tensorop_cli.auditing.job import (
    Audited,
    AuditedLayer,
    AuditJob,
    Findings,
    LayerVerdict,
    layer_title,
    some_layers,
)
from tensorop_cli.auditing.pairing import Pairing, numbered, pair_calls, refuse_cut_short
from tensorop_cli.auditing.plot import plot_drift
from tensorop_cli.auditing.replay import Replayer
from tensorop_cli.auditing.results import BadResult, lost_results, unchecked_results
from tensorop_cli.auditing.trust import TrustedReplays
from tensorop_cli.auditing.walk import Observed, Walk
from tensorop_cli.check.plot import check_plot
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import plural
from tensorop_cli.jobs.result import Result, result
from tensorop_cli.store.reader import Reader
from tensorop_cli.tracing.dumps import read_dump
from tensorop_cli.tracing.reading import read_trace
from tensorop_cli.tracing.trace import LayerCall, LayerOp, Trace


def run_audit(job: AuditJob, progress: Progress | None = None) -> Result[Audited]:
    start = perf_counter()
    if job.against is None and (job.plot or job.renames):
        raise InputError(f"{'--plot' if job.plot else '--rename'} needs --against")
    if job.plot is not None:
        check_plot(job.plot, job.force)
    if job.model is None and (job.weights is not None or job.inputs is not None or job.input_refs):
        raise InputError(
            f"{'--input' if job.weights is None else '--weights'} needs a live model as --against",
            "Give --against FILE.py:FUNCTION, where the function returns the model.",
        )
    with Reader(job.settings.memory) as reader, np.errstate(all="ignore"):
        port = _opened(job.trace, job, reader)
        if job.model is None:
            found = _by_drift(job, port, reader, progress)
        else:
            from tensorop_cli.auditing.live.run import audit_live

            found = audit_live(job, port, reader, progress)
    layers, first, missing, warnings, notes = found
    if job.plot:
        plot_drift(job.plot, layers, first)
    timing, is_live = {"total_s": perf_counter() - start}, job.model is not None
    audited = Audited(
        job.trace, job.against, first, layers, missing, job.plot, timing, is_live, notes
    )
    return result("audit", audited, [*port.warnings, *warnings], first is None)


def _by_drift(job: AuditJob, port: Trace, reader: Reader, progress: Progress | None) -> Findings:
    if job.against is None:
        pairing = Pairing.alone(port)
    else:
        pairing = pair_calls(port, _opened(job.against, job, reader), job.renames)
    _assign_ops(job, pairing)
    replays, done, total = (
        TrustedReplays(Replayer(job.settings)),
        count(1),
        len(pairing.guide.calls),
    )
    walk = Walk(pairing, replays, job.precision, lambda: progress and progress(next(done), total))
    layers, first = _layers(pairing, _with_results(pairing, walk, job.partial))
    if all(each.verdict == "unpaired" for each in layers):
        raise _nothing_judged(job, [*walk.unfit, *replays.warnings()])
    if job.against and not first and not job.partial:
        refuse_cut_short(pairing)
    warnings = [*replays.warnings(), *(_warnings(pairing, walk, layers) if job.against else ())]
    return Findings(layers, first, pairing.missing, warnings)


def _opened(ref: str, job: AuditJob, reader: Reader) -> Trace:
    path = os.path.expanduser(ref)
    return (os.path.isfile(path) and read_trace(path, reader)) or read_dump(ref, job.keys, reader)


def _assign_ops(job: AuditJob, pairing: Pairing) -> None:
    """The first pattern that fits a layer of the port serves its partner too."""
    for pattern, step in reversed(job.ops):
        calls = [call for call in pairing.port.calls if fnmatchcase(call.layer, pattern)]
        if not calls:
            raise InputError(f"--op: no layer of {job.trace} fits {pattern!r}")
        for call in (*calls, *filter(None, map(pairing.partners.get, calls))):
            call.computes = LayerOp(step.op, {**step.params, "like": step.like})
            call.weights = call.weights or call.corners


def _with_results(pairing: Pairing, walk: Walk, partial: bool) -> dict[LayerCall, Observed]:
    """By the port's calls: what the walk found, and what is wrong with the run's results."""
    is_own = pairing.guide is pairing.port
    seen = {c if is_own else pairing.partners.get(c, c): each for c, each in walk.observed.items()}
    seen |= {call: Observed() for call in pairing.port.calls if call not in seen}
    ended = {
        call: each.drift is not None for call, each in seen.items() if call in pairing.partners
    }
    findings = list[BadResult]()
    # Where nothing at all fits, the likelier cause is another input.
    if walk.compared_inputs or any(ended.values()):
        findings += unchecked_results(pairing, ended, partial)
    if not (pairing.partners and any(each.causes for each in seen.values())):
        findings += lost_results(pairing)
    for call, cause, spoiled in findings:
        seen[call].causes = seen[call].causes or [cause]
        for each in spoiled:
            seen[each].is_wrong = True
    return seen


def _layers(
    pairing: Pairing, seen: dict[LayerCall, Observed]
) -> tuple[list[AuditedLayer], AuditedLayer | None]:
    """The port's, and the one whose fault showed first."""
    own = set(pairing.port.calls)
    listed = {call: each for call, each in seen.items() if each.causes or call in own}
    layers = []
    for (call, found), (_, number) in zip(
        listed.items(), numbered(c.layer for c in listed), strict=True
    ):
        replayed = found.replayed
        if call.outputs or found.causes:
            layer = AuditedLayer(
                call.layer,
                number,
                replayed and replayed.op,
                _verdict(found),
                found.drift,
                found.allowed,
                found.causes,
                [each.evidence for each in replayed.differences] if replayed else [],
                replayed.not_shown if replayed else None,
            )
            layers.append((found.when, layer))
    faults = [each for each in layers if each[1].causes]
    return [each for _, each in layers], min(faults, key=itemgetter(0))[1] if faults else None


def _verdict(found: Observed) -> LayerVerdict:
    if found.causes:
        return "fault"
    if found.drift is None and found.replayed is None:
        return "unpaired"
    return "inherited" if found.is_wrong else "ok"


def _warnings(pairing: Pairing, walk: Walk, layers: list[AuditedLayer]) -> list[str]:
    found = [f"--rename {rule} fits no layer of {pairing.port.name}" for rule in pairing.unused]
    if walk.unfit:
        found.append(f"{plural(len(walk.unfit), 'output')} not compared; {walk.unfit[0]}")
    if differing := [each for each in layers if each.differences and each.verdict != "fault"]:
        names = [layer_title(each.layer, each.call) for each in differing]
        found.append(
            f"{some_layers(names)} right on this input, though {differing[0].differences[0]}"
        )
    if not walk.compared_inputs:
        found.append("the model's inputs are not in both runs, so are assumed to be the same")
    if not pairing.guide.is_ordered:
        found.append(
            "neither run records its order, so the layers are taken in that of their names"
        )
    return found


def _nothing_judged(job: AuditJob, reasons: list[str]) -> InputError:
    why = f": {reasons[0]}" if reasons else ""
    if job.against:
        message = f"no layer of {job.trace} can be compared with {job.against}{why}"
        return InputError(message, "Run both on the same input.")
    return InputError(
        f"no layer of {job.trace} can be replayed{why}",
        "Give a reference with --against, or say what some layers compute with --op.",
    )
