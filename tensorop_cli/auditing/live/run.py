"""An audit against a live model: pair its layers, record it, and judge the port's tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.auditing.drift import held_dtype
from tensorop_cli.auditing.job import AuditJob, Findings
from tensorop_cli.auditing.live.blame import Ledger
from tensorop_cli.auditing.live.causes import STALE_CACHE, Diagnoser, JudgedSite
from tensorop_cli.auditing.live.judge import Judge, SiteVerdict
from tensorop_cli.auditing.live.matching import matched
from tensorop_cli.auditing.live.partners import Partners, partners_by_name
from tensorop_cli.auditing.live.port_weights import PortWeights, StoredWeights, stored_weights
from tensorop_cli.auditing.live.rewrites import Quantisation, cost_of, undone_orders
from tensorop_cli.auditing.live.runs import Run, runs_of
from tensorop_cli.auditing.live.segments import segment_of
from tensorop_cli.auditing.live.tape import Recording, recorded
from tensorop_cli.auditing.padding import padding_in
from tensorop_cli.auditing.pairing import Pairing, series_of
from tensorop_cli.auditing.precision import Precision
from tensorop_cli.auditing.replay import Replayer
from tensorop_cli.auditing.results import lost_results
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress, part_of
from tensorop_cli.core.renames import renamed_keys
from tensorop_cli.core.text import format_share
from tensorop_cli.jobs.job import with_values
from tensorop_cli.reference.calls import work_of
from tensorop_cli.store.reader import Reader
from tensorop_cli.tracing.pytorch import followable, modules_of
from tensorop_cli.tracing.trace import Trace, calls_within
from tensorop_cli.tracing.writer import corner_of

# A search for a cause runs the layer some hundreds of times. Besides the first of each series,
# layers are searched until one run of them all comes to this many elements.
_WORK_SEARCHED = 3e7
_MOST_SERIES_SEARCHED = 12


def audit_live(job: AuditJob, port: Trace, reader: Reader, progress: Progress | None) -> Findings:
    stored = StoredWeights({}) if job.weights is None else stored_weights(job.weights, reader)
    names, unused = renamed_keys(
        {call.layer: None for call in port.calls if call.layer}, job.renames
    )
    renamed = {old: new for new, old in names.items()}
    ledger = Ledger(port)
    ledger.warnings += [f"--rename {rule} fits no layer of {port.name}" for rule in unused]
    ledger.warnings += ["--op has no use against a live model"] * bool(job.ops)
    inputs = job.inputs
    if job.input_refs:
        inputs = {name: with_values(reader.open(ref)) for name, ref in job.input_refs.items()}
    with followable(job.model) as model:
        runs = runs_of(port.top, port.is_dump, model, inputs)
        for number, run in enumerate(runs):
            # Recording takes about a third of the time.
            first, rest = (part_of(progress, 3 * number + n, n + 1, 3 * len(runs)) for n in (0, 1))
            partners, recording = _followed(model, run, renamed, port.is_ordered, first)
            ledger.begin(run, recording, partners)
            weights = PortWeights(stored, model, recording, partners)
            judge = _judge_for(job, port, run, weights, stored)
            diagnoser = Diagnoser(judge, recording, weights, Replayer(job.settings), run.steps)
            _diagnose(ledger, _judged(ledger, diagnoser, rest), diagnoser, run)
            ledger.blame_results(job.partial)
            ledger.refuse_unjudged(job.partial)
            ledger.warnings += weights.warnings() if job.weights is not None else []
    if not ledger.has_fault:
        for call, cause, _ in lost_results(Pairing.alone(port)):
            ledger.blame_lost(call, cause)
    return ledger.findings()


def _followed(
    model: Any, run: Run, renamed: dict[str, str], is_ordered: bool, progress: Progress | None
) -> tuple[Partners, Recording]:
    calls, modules = list(calls_within(run.top)), modules_of(model)
    partners = {p: each for p, each in partners_by_name(calls, renamed).items() if p[0] in modules}
    named = {each.calls[0]: modules[layer] for (layer, _), each in partners.items()}
    # What a paired layer with no layers of its own calls, as an export's nodes, is its own code.
    leaves = [call for call, module in named.items() if not list(module.children())]
    known = {*named, *calls_within(leaves)}
    try:
        with torch.random.fork_rng([]):
            if strangers := [call for call in calls if call not in known and call.outputs]:
                partners = matched(model, run, partners, strangers, is_ordered)
            return partners, recorded(model, run, partners, progress)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The model's own code may raise anything.
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        hint = "See that the model runs on these inputs, and that the port had the same."
        raise InputError(f"the reference raised {reason}", hint) from error


def _judge_for(
    job: AuditJob, port: Trace, run: Run, weights: PortWeights, stored: StoredWeights
) -> Judge:
    padding = padding_in(run.given)
    for call in calls_within(run.top):
        padding |= padding_in(call.inputs)
    # ggml keeps keys and values in float16, and rounds a product's operands to it.
    stated = job.precision or (FLOAT16 if stored.is_gguf else None)
    precision = Precision(Pairing.alone(port), stated)
    matrices = [each for each in weights.reference.values() if each.ndim > 1][:1]
    own = coarser(*(held_dtype(as_tensor("a weight", corner_of(e.detach()))) for e in matrices))
    narrower = (e for e in (BFLOAT16, FLOAT16) if own not in (e, BFLOAT16))
    checkpoint = next(filter(precision.keeps_weights_in, narrower), None)
    return Judge(weights.at, precision, stated, padding, stored.has_blocks, checkpoint)


def _judged(ledger: Ledger, diagnoser: Diagnoser, progress: Progress | None) -> list[JudgedSite]:
    """Those that need a diagnosis. The rest are written in the ledger."""
    recording, judge, weights = ledger.recording, diagnoser.judge, diagnoser.weights
    failures, quantisation = [], Quantisation(weights.are_given)
    for number, site in enumerate(recording.sites):
        segment = segment_of(recording, site)
        if segment.unknown and site.call.module.training and "random" in segment.unknown:
            raise InputError(segment.unknown, "Put the model in eval mode.")
        if quantisation.explains(site, segment):
            outcome = SiteVerdict(False, site.distance, None)
        else:
            outcome = judge.outcome(site, segment)
        judged = JudgedSite(site, segment, outcome, ledger.holder(site, judge, segment, outcome))
        if site.maker is None and not outcome.match:
            raise _different_inputs(ledger.port, judged)
        quantisation.add(judged)
        causes = [c for name in segment.weights.values() for c in weights.faults(site, name)]
        cost = cost_of(site, segment, weights) if weights.used and segment.matrices else None
        ledger.enter(judged, cost)
        if causes:
            ledger.blame(judged, [each._replace(source=judged.line) for each in causes])
        elif not outcome.match:
            failures.append(judged)
        if progress:
            progress(number + 1, len(recording.sites))
    return quantisation.settled(ledger, undone_orders(ledger, judge, failures), diagnoser)


def _diagnose(
    ledger: Ledger, failures: Sequence[JudgedSite], diagnoser: Diagnoser, run: Run
) -> None:
    work, searched = 0.0, Counter[str]()
    for judged in failures:
        if ledger.is_blamed(judged):
            continue
        series = series_of(judged.site.call.layer)
        is_first = not searched[series] and len(searched) < _MOST_SERIES_SEARCHED
        if searches := is_first or work < _WORK_SEARCHED:
            searched[series] += 1
            work += work_of(judged.segment.program)
        causes = diagnoser.causes(judged, searches)
        if causes[0].id == STALE_CACHE and run.may_search_beams:
            raise InputError(
                f"{ledger.port.name} may hold a beam search, whose rows cannot be lined up",
                "Capture decoding with one beam, and a different prompt in each row.",
            )
        ledger.blame(judged, causes)


def _different_inputs(port: Trace, judged: JudgedSite) -> InputError:
    site, drift = judged.site, judged.outcome.drift
    how = f"is {format_share(drift)} off" if site.source.dtype.is_float else "differs"
    return InputError(
        f"{port.name} and the reference had different inputs: {site.name} {how}",
        "Run both on the same input.",
    )
