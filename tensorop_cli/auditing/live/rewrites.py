"""Differences that a port may have on purpose: quantised weights, and columns in another order."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from tensorop_cli.auditing.job import QUANTISED, some_layers
from tensorop_cli.auditing.live.blame import Ledger
from tensorop_cli.auditing.live.causes import Diagnoser, JudgedSite
from tensorop_cli.auditing.live.judge import Judge
from tensorop_cli.auditing.live.port_weights import PortWeights
from tensorop_cli.auditing.live.segments import OUTPUT, Segment, blocks_of, segment_of
from tensorop_cli.auditing.live.sources import ALIKE
from tensorop_cli.auditing.live.tape import Site
from tensorop_cli.check.reordering import described
from tensorop_cli.check.results import Cause
from tensorop_cli.core.text import format_share
from tensorop_cli.tensors.tensor import HostArray

_FAULTS_OF_SUMS = ("half-accumulation", "partial-sum", "rounded-early", "step-skipped")
_FEWEST_QUANTISED = 3
_ENOUGH_TO_KNOW = 12
_SPREAD = 3
"""How many times the usual error quantisation may leave in one layer."""


class Quantisation:
    """Many layers with matrices that are all a little off, and by no common factor."""

    def __init__(self, has_weights: bool) -> None:
        self._has_weights = has_weights
        self._off: dict[int, float] = {}
        self._count = 0

    def add(self, judged: JudgedSite) -> None:
        site, segment, outcome, _ = judged
        if segment.matrices and any(node.kind == "product" for node in segment.nodes):
            self._count += 1
            if not outcome.match and site.distance < ALIKE and outcome.factor is None:
                self._off[id(site)] = site.distance

    def explains(self, site: Site, segment: Segment) -> bool:
        """Once it is plain, later layers that are as far off need no replay."""
        is_plain = len(self._off) >= max(_ENOUGH_TO_KNOW, self._count / 2)
        if self._has_weights or not (is_plain and segment.matrices):
            return False
        return 1 / _SPREAD < site.distance / median(self._off.values()) < _SPREAD

    def settled(
        self, ledger: Ledger, failures: Sequence[JudgedSite], diagnoser: Diagnoser
    ) -> list[JudgedSite]:
        """Gives the failures that it does not explain."""
        off = [each for each in failures if id(each.site) in self._off]
        if len(off) < max(_FEWEST_QUANTISED, self._count / 3):
            return list(failures)
        usual, left = median(self._off.values()), []
        # A fault in the one kernel that all these layers call looks the same from afar.
        typical = min(off, key=lambda each: abs(each.site.distance - usual))
        if any(each.id in _FAULTS_OF_SUMS for each in diagnoser.searched(typical)[:1]):
            return list(failures)
        evidence = (
            f"the weights look quantised: {len(self._off):,} of {self._count:,} layers with "
            f"matrices are off, by about {format_share(usual)}, so their code could not be judged"
        )
        fix = "pass --weights with the port's own: its GGUF file, or its dequantised state dict"
        if self._has_weights:
            fix = (
                "see that --weights has the port's own, dequantised and under its layers' names; "
                "if activations are quantised too, pass --precision"
            )
        for each in failures:
            is_near = (
                each.site.distance < min(_SPREAD * usual, ALIKE) and each.outcome.factor is None
            )
            if each.segment.matrices and is_near:
                ledger.blame(each, [Cause(QUANTISED, evidence, fix)])
            else:
                left.append(each)
        return left


def cost_of(site: Site, segment: Segment, weights: PortWeights) -> float:
    """How far the port's weights move the result from that of the reference's."""
    if segment.unknown:
        return site.distance
    error = size = 0.0
    both = (
        blocks_of(segment, of, None) for of in (weights.at(site), weights.reference.__getitem__)
    )
    for blocks in zip(*both, strict=True):
        own, right = (np.nan_to_num(b.program.run()[OUTPUT] * 1.0, neginf=0) for b, _ in blocks)
        error += float(np.linalg.norm(own - right)) ** 2
        size += float(np.linalg.norm(right)) ** 2
    return float((error / size) ** 0.5) if size else 0.0


def undone_orders(ledger: Ledger, judge: Judge, failures: Sequence[JudgedSite]) -> list[JudgedSite]:
    """Blames each reordering that no later layer undoes, and gives the other failures."""
    recording, left = ledger.recording, []
    reordered = {id(site): site for site in recording.sites if site.source.is_reordered}
    if not reordered:
        return list(failures)
    readers = [segment_of(recording, site) for site in recording.sites]
    read = {id(each) for segment in readers for each in segment.given.values()}
    kept = [site for key, site in reordered.items() if key not in read]
    for judged in failures:
        given = {at: s for at, s in judged.segment.given.items() if id(s) in reordered}
        raw = {at: s._replace(source=s.source.as_it_lay()) for at, s in given.items()}
        segment = judged.segment._replace(given=judged.segment.given | raw)
        if given and judge.outcome(judged.site, segment).match:
            kept += given.values()
        else:
            left.append(judged)
    for site in kept:
        assert site.source.columns is not None
        # An elementwise layer passes its input's order on.
        while earlier := [
            each
            for each in segment_of(recording, site).given.values()
            if id(each) in reordered and np.array_equal(each.source.columns, site.source.columns)  # type: ignore[arg-type]
        ]:
            site = earlier[0]
        judged = ledger.judged_at(site)
        ledger.blame(judged, [_not_undone(judged, site.source.columns)])  # type: ignore[arg-type]
    if not kept and not any(id(s) in reordered for f in left for s in f.segment.given.values()):
        sites = list(reordered.values())
        layers = list(dict.fromkeys(ledger.judged_at(each).port.layer for each in sites))
        order = described(sites[0].source.columns)  # type: ignore[arg-type]
        ledger.notes.append(f"{some_layers(layers)} permuted, {order}, which a later layer undoes")
    return left


def _not_undone(judged: JudgedSite, columns: HostArray) -> Cause:
    """A few long runs of columns are the parts of a fused tensor, such as gate and up."""
    runs = np.diff([0, *np.flatnonzero(np.diff(columns) != 1) + 1, columns.size])
    if runs.size <= 3 and runs.min() > max(columns.size / 16, 1):
        name, what = "operands-swapped", "the parts of a fused tensor in another order"
    else:
        name, what = "wrong-pairing", f"the reference's columns {described(columns)}"
    fix = "keep the reference's order, or make the code that reads it follow the new one"
    evidence = f"{judged.what} has {what}, and nothing undoes that"
    return Cause(name, evidence, fix, source=judged.line)
