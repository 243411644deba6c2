"""What was found at each tensor, gathered by the port's layer whose code made it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorop_cli.auditing.job import QUANTISED, AuditedLayer, Findings, layer_title, some_layers
from tensorop_cli.auditing.live.causes import JudgedSite
from tensorop_cli.auditing.live.endings import refuse_stopped_early, unfit_outputs
from tensorop_cli.auditing.live.hooks import ModuleCall
from tensorop_cli.auditing.live.judge import Judge, SiteVerdict
from tensorop_cli.auditing.live.partners import Partners, first_of
from tensorop_cli.auditing.live.runs import Run
from tensorop_cli.auditing.live.segments import Segment
from tensorop_cli.auditing.live.tape import Recording, Site
from tensorop_cli.auditing.pairing import numbered
from tensorop_cli.check.results import Cause
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import plural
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
        self._judged: dict[int, tuple[int, JudgedSite]] = {}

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

    def holder(self, site: Site, judge: Judge, segment: Segment, outcome: SiteVerdict) -> LayerCall:
        """The port's call that has the tensor or, of several, the most errors."""
        calls = self._partners[site.call.place].calls
        if not calls[1:] or outcome.unfollowed or site.role == "inputs":
            return calls[0]
        ends = np.cumsum([first_of(each.outputs).open().layout.shape[-1] for each in calls])
        if outcome.match:
            columns = site.source.columns
            moved = 0 if columns is None else np.argmax(columns != np.arange(columns.size))
            return calls[int(np.searchsorted(ends, moved, "right"))]
        trials = judge.trials(site, segment, outcome.form)
        errors = [np.abs(each.got.values - each.judgement.want) for each in trials]
        by_column = np.concatenate([e.reshape(-1, e.shape[-1]).mean(0) for e in errors])
        return calls[int(np.argmax([each.mean() for each in np.split(by_column, ends[:-1])]))]

    def enter(self, judged: JudgedSite, cost: float | None) -> None:
        site, _, outcome, port = judged
        self._judged[id(site)] = len(self._judged), judged
        if site.maker is None:
            return
        owners = self._partners[site.call.place].calls if site.role == "outputs" else ()
        for owner in owners or [self._owner(judged)]:
            entry = self._entries[owner]
            if outcome.drift >= (entry.drift or 0):
                entry.drift, entry.allowed = outcome.drift, outcome.allowed
            entry.quantisation = cost if cost is not None else entry.quantisation
        if outcome.unfollowed:
            self._unfollowed[outcome.unfollowed].append(layer_title(port.layer))

    def judged_at(self, site: Site) -> JudgedSite:
        return self._judged[id(site)][1]

    def is_blamed(self, judged: JudgedSite) -> bool:
        causes = self._entries[self._owner(judged)].causes
        return bool(causes) and causes[0].id != QUANTISED

    def blame(self, judged: JudgedSite, causes: Sequence[Cause]) -> None:
        owner, site = self._owner(judged), judged.site
        if self.is_blamed(judged):
            return
        if site.role == "inputs" and owner is judged.port and site.maker:
            made = f"its input, which {layer_title(site.maker.layer)} makes in the reference,"
            causes = [c._replace(evidence=c.evidence.replace(judged.what, made)) for c in causes]
        entry = self._entries[owner]
        entry.causes, entry.when = causes, self._judged[id(site)][0]

    def blame_lost(self, call: LayerCall, cause: Cause) -> None:
        entries = (e for own, e in self._entries.items() if own is call or own.layer == call.layer)
        entry = self._entries.get(call) or next(entries)
        entry.causes, entry.when = [cause], len(self._judged)

    def blame_results(self, partial: bool) -> None:
        for call, cause, is_final in unfit_outputs(self.recording, self._partners, self._run):
            if not is_final:
                self.warnings.append(
                    f"{layer_title(call.layer)} was not compared: {cause.evidence}"
                )
            elif not (self._entries[call].causes or (partial and call in self._run.top)):
                self.blame_lost(call, cause)

    def refuse_unjudged(self, partial: bool) -> None:
        """A run that has no fault so far passes only if what it ends with was judged."""
        name, entries = self.port.name, [self._entries[each] for each in self._calls]
        if not any(each.maker for each in self.recording.sites):
            raise InputError(
                f"no layer of {name} has the name or the values of one of the model's",
                "Run both on the same input, or pair some layers with --rename OLD=NEW.",
            )
        if partial or any(each.causes for each in entries):
            return
        refuse_stopped_early(name, self.recording, self._partners)
        last = [each for each in self._calls if each.outputs][-1]
        if self.port.is_ordered and self._entries[last].drift is None:
            raise InputError(
                f"{name} ends with {layer_title(last.layer)}, which pairs with no layer",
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

    def _owner(self, judged: JudgedSite) -> LayerCall:
        """A flat dump lacks the callers of its layers. If names are shared, it gets the model's."""
        site, port = judged.site, judged.port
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
