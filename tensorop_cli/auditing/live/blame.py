"""What was found at each tensor, gathered by the port's layer whose code made it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorop_cli.auditing.job import QUANTISED, AuditedLayer, Findings, layer_title, some_layers
from tensorop_cli.auditing.live.causes import Failure
from tensorop_cli.auditing.live.hooks import ModuleCall
from tensorop_cli.auditing.live.judge import Judge, Outcome
from tensorop_cli.auditing.live.partners import Partners, first_of
from tensorop_cli.auditing.live.runs import Run
from tensorop_cli.auditing.live.segments import Segment
from tensorop_cli.auditing.live.tape import Recording, Site
from tensorop_cli.auditing.pairing import numbered, series_of
from tensorop_cli.check.results import Cause
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.tracing.trace import LayerCall, Trace, calls_within


@dataclass
class _Entry:
    causes: Sequence[Cause] = ()
    when: float = math.inf
    """The number of the tensor at which its fault showed."""
    drift: float | None = None
    allowed: float | None = None
    counterpart: str | None = None
    quantisation: float | None = None


class Ledger:
    recording: Recording

    def __init__(self, port: Trace) -> None:
        self.port, self.warnings, self.notes = port, list[str](), list[str]()
        self._entries: dict[LayerCall, _Entry] = {}
        self._missing: dict[str, None] = {}
        self._unfollowed: dict[str, list[str]] = defaultdict(list)
        self._failures: dict[int, tuple[int, Failure]] = {}

    @property
    def has_fault(self) -> bool:
        return any(each.causes for each in self._entries.values())

    def begin(self, run: Run, recording: Recording, partners: Partners) -> None:
        self.recording, self._partners, self._run = recording, partners, run
        self._calls = list(calls_within(run.top))
        self._parents = {child: call for call in self._calls for child in call.children}
        self._callers: dict[ModuleCall, LayerCall] = {}
        self._entries |= {call: _Entry() for call in self._calls}
        by_values = []
        for call in recording.calls:
            if not (partner := partners.get(call.place)):
                self._missing |= {call.layer: None} if call.layer and call.is_leaf else {}
                continue
            by_values += [each.layer for each in partner.calls if not partner.by_name]
            for entry in (self._entries[each] for each in partner.calls):
                entry.counterpart = ", ".join(filter(None, (entry.counterpart, call.layer)))
                entry.drift = 0.0 if call in recording.passed_on else entry.drift
        if by_values:
            self.notes.append(f"{some_layers(list(dict.fromkeys(by_values)))} paired by values")
        if run.steps:
            self.notes.append(
                f"{plural(len(run.steps), 'step')} of decoding are lined up with one run "
                f"on all {sum(run.steps):,} positions"
            )

    def holder(self, site: Site, judge: Judge, segment: Segment, outcome: Outcome) -> LayerCall:
        """The port's call that has the tensor or, of several, the most errors."""
        calls = self._partners[site.call.place].calls
        if not calls[1:] or outcome.match or outcome.unfollowed or site.role == "inputs":
            return calls[0]
        trials = judge.trials(site, segment, outcome.form)
        errors = [np.abs(each.got.values - each.judgement.want) for each in trials]
        by_column = np.concatenate([e.reshape(-1, e.shape[-1]).mean(0) for e in errors])
        ends = np.cumsum([first_of(each.outputs).open().layout.shape[-1] for each in calls])
        return calls[int(np.argmax([each.mean() for each in np.split(by_column, ends[:-1])]))]

    def enter(self, failure: Failure, cost: float | None) -> None:
        site, _, outcome, port = failure
        self._failures[id(site)] = len(self._failures), failure
        if site.maker is None:
            return
        owners = self._partners[site.call.place].calls if site.role == "outputs" else ()
        for owner in owners or [self._owner(failure)]:
            entry = self._entries[owner]
            if outcome.drift >= (entry.drift or 0):
                entry.drift, entry.allowed = outcome.drift, outcome.allowed
            entry.quantisation = cost if cost is not None else entry.quantisation
        if outcome.unfollowed:
            self._unfollowed[outcome.unfollowed].append(layer_title(port.layer))

    def failure_at(self, site: Site) -> Failure:
        return self._failures[id(site)][1]

    def is_blamed(self, failure: Failure) -> bool:
        causes = self._entries[self._owner(failure)].causes
        return bool(causes) and causes[0].id != QUANTISED

    def blame(self, failure: Failure, causes: Sequence[Cause]) -> None:
        owner, site = self._owner(failure), failure.site
        if self.is_blamed(failure):
            return
        if site.role == "inputs" and owner is failure.port and site.maker:
            made = f"its input, which {layer_title(site.maker.layer)} makes in the reference,"
            causes = [c._replace(evidence=c.evidence.replace(failure.what, made)) for c in causes]
        entry = self._entries[owner]
        entry.causes, entry.when = causes, self._failures[id(site)][0]

    def blame_lost(self, call: LayerCall, cause: Cause) -> None:
        entries = (e for own, e in self._entries.items() if own is call or own.layer == call.layer)
        entry = self._entries.get(call) or next(entries)
        entry.causes, entry.when = [cause], len(self._failures)

    def check_results(self, partial: bool) -> None:
        """No later layer shows a fault in what a run ends with, so that must have been judged."""
        recording, port = self.recording, self.port
        judged = [each for each in recording.sites if each.maker]
        if not judged:
            raise InputError(
                f"no layer of {port.name} has the name or the values of one of the model's",
                "Run both on the same input, or pair some layers with --rename OLD=NEW.",
            )
        last = max(map(recording.calls.index, (each.call for each in judged[-8:])))
        for number, call in enumerate(recording.calls):
            own = self._partners[call.place].calls[0] if call in recording.unfit else None
            if own and (cause := _unfit(call, own, recording.unfit[call])):
                if (number >= last and call.parent) or not (call.parent or partial):
                    self.blame_lost(own, cause) if not self._entries[own].causes else None
                elif call.parent:
                    self.warnings.append(
                        f"{layer_title(own.layer)} was not compared: {cause.evidence}"
                    )
        if partial or any(self._entries[each].causes for each in self._calls):
            return
        paired = {
            series_of(LayerCall(e.layer)) for e in recording.calls if e.place in self._partners
        }
        later = recording.calls[last + 1 :]
        rest = [
            e
            for e in later
            if e.place not in self._partners and series_of(LayerCall(e.layer)) in paired
        ]
        if rest and not any(each in recording.passed_on for each in later[-1:]):
            raise InputError(
                f"{port.name} looks truncated: it is right as far as {recording.calls[last].layer}, "
                f"and lacks {plural(len(rest), 'later call')} of the reference, from {rest[0].layer}",
                "If it is meant to stop there, pass --partial.",
            )
        ending = [each for each in self._calls if each.outputs][-1]
        if port.is_ordered and self._entries[ending].drift is None:
            raise InputError(
                f"the last layer of {port.name}, {layer_title(ending.layer)}, pairs with none of the model's",
                "Pair it with --rename OLD=NEW or, to judge only the others, pass --partial.",
            )

    def findings(self) -> Findings:
        listed = {call: e for call, e in self._entries.items() if call.outputs or e.causes}
        numbers = numbered(call.layer for call in listed)
        layers = [
            _layer(call, e, n) for (call, e), (_, n) in zip(listed.items(), numbers, strict=True)
        ]
        faults = [
            (each.causes[0].id == QUANTISED, each.when, number)
            for number, each in enumerate(listed.values())
            if each.causes
        ]
        unfollowed = [
            f"{some_layers(names)} judged only by distance: {why}"
            for why, names in self._unfollowed.items()
        ]
        first = layers[min(faults)[2]] if faults else None
        notes = list(dict.fromkeys(self.notes))
        return Findings(layers, first, list(self._missing), [*self.warnings, *unfollowed], notes)

    def _owner(self, failure: Failure) -> LayerCall:
        """A flat dump lacks the callers of its layers. If names are shared, it gets the model's."""
        site, port = failure.site, failure.port
        if site.role == "outputs" or site.maker is None:
            return port
        if port in self._parents:
            return self._parents[port]
        if partner := self._partners.get(site.maker.place):
            return partner.calls[0]
        if port.layer != site.call.layer:
            return port
        caller = self._callers.setdefault(site.maker, LayerCall(site.maker.layer))
        self._entries.setdefault(caller, _Entry(counterpart=site.maker.layer))
        return caller


def _unfit(call: ModuleCall, own: LayerCall, shapes: dict[str, tuple[int, ...]]) -> Cause | None:
    """For a main output, or one of the model's that the port has by the same name."""
    named = [name for name in shapes if name in own.outputs and not call.parent]
    name = next(iter([call.main_output] * (call.main_output in shapes) + named), None)
    if name is None or not (own.outputs or own.returned):
        return None
    if not own.outputs:
        evidence = f"it returns a {own.returned} with no tensor, unlike the reference"
        return Cause("output-missing", evidence, "return what that does", source=call.line)
    # A run without labels has no loss.
    if name not in own.outputs and not math.prod(shapes[name]) > 1 and len(shapes) == 1:
        return None
    layout = own.outputs.get(name, first_of(own.outputs)).open().layout
    evidence = (
        f"its output is {layout.dtype} {format_shape(layout.shape)}, "
        f"against {format_shape(shapes[name])} in the reference"
    )
    fix = "give it the reference's sizes and axes or, if the port stops early, pass --partial"
    return Cause("wrong-shape", evidence, fix, source=call.line)


def _layer(call: LayerCall, entry: _Entry, number: int) -> AuditedLayer:
    return AuditedLayer(
        call.layer,
        number,
        call.computes and call.computes.op.name,
        "fault" if entry.causes else "unpaired" if entry.drift is None else "ok",
        entry.drift,
        entry.allowed,
        entry.causes,
        [],
        None,
        entry.counterpart,
        entry.quantisation,
    )
