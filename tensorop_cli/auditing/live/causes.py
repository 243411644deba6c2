"""Why one of the port's tensors is not what the reference's code gives."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np
import torch

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.auditing.drift import held_dtype
from tensorop_cli.auditing.job import layer_title
from tensorop_cli.auditing.live.heads import head_causes
from tensorop_cli.auditing.live.judge import Judge, JudgedPart, SiteVerdict
from tensorop_cli.auditing.live.port_weights import PortWeights, equal_weight
from tensorop_cli.auditing.live.segments import OUTPUT, Segment, by_heads
from tensorop_cli.auditing.live.tape import Recording, Site
from tensorop_cli.auditing.precision import rounded_early
from tensorop_cli.auditing.replay import Replayer
from tensorop_cli.auditing.weights import weight_differences
from tensorop_cli.check.results import UNKNOWN, Cause, SourceLine
from tensorop_cli.check.rows import numbers
from tensorop_cli.core.dtypes import HALVES
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_share
from tensorop_cli.ops import find_op
from tensorop_cli.ops.foreign import recognise_module
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.edits.graph import Graph
from tensorop_cli.reference.search import Search
from tensorop_cli.reference.verdicts import ReferenceCheck, diagnosed
from tensorop_cli.tracing.trace import LayerCall, LayerOp, Recorded
from tensorop_cli.tracing.writer import corner_of

STALE_CACHE = "stale-cache"
_BUDGET = 2e8
_NEARBY = 6
"""How many earlier tensors are tried in place of an operand."""
_REWIRE = "pass each tensor where the reference does"


class JudgedSite(NamedTuple):
    site: Site
    segment: Segment
    outcome: SiteVerdict
    port: LayerCall
    """The call that has the tensor."""

    @property
    def line(self) -> SourceLine | None:
        """Of the last step that computes, or else of the call."""
        steps = [each for each in self.segment.nodes if each.args]
        computing = [each for each in steps if each.kind not in ("move", "cast")] or steps
        return next((e.caller.source for e in reversed(computing)), None) or self.site.call.line

    @property
    def what(self) -> str:
        site = self.site
        if site.role == "outputs":
            return "its output" if site.is_main else f"its output {site.name}"
        return f"what it passes to {self.port.layer}" + f" as {site.name}" * (not site.is_main)

    def unexplained(self, why: str) -> Cause:
        how = f"is {format_share(self.outcome.drift)} from"
        if not self.site.source.dtype.float_format:
            how = "differs from"
        evidence = f"{self.what} {how} what the reference's code gives; {why}"
        return Cause(UNKNOWN, evidence, "compare its code with the reference's", source=self.line)


class Diagnoser(NamedTuple):
    judge: Judge
    recording: Recording
    weights: PortWeights
    replayer: Replayer
    steps: Sequence[int]
    """Of decoding."""

    def causes(self, judged: JudgedSite, searches: bool) -> list[Cause]:
        """The quick guesses come first. Without `searches` they are the only ones."""
        if judged.outcome.unfollowed:
            return [judged.unexplained(judged.outcome.unfollowed)]
        found = (
            self._other_tensor(judged)
            or self._rounding(judged)
            or self._of_op(judged)
            or self._other_weights(judged)
            or (self.searched(judged) if searches else [])
            or [judged.unexplained("only the first layers with such errors are diagnosed")]
        )
        return [each._replace(source=each.source or judged.line) for each in found]

    def _other_tensor(self, judged: JudgedSite) -> list[Cause]:
        """The reference passes one layer's output on unchanged, and the port passes another's."""
        site, nodes = judged.site, judged.segment.nodes
        if len(nodes) > 1 or not judged.segment.given:
            return []
        for other in self.recording.sites:
            if other.source.identity == site.source.identity and other.role == "outputs":
                if other is site:
                    break
                evidence = (
                    f"{judged.what} is the output of {other.call.layer}, "
                    f"and in the reference {nodes[0].caller.function}"
                )
                return [Cause("operands-swapped", evidence, _REWIRE, stage="addressing")]
        return []

    def _rounding(self, judged: JudgedSite) -> list[Cause]:
        site, segment, *_ = judged
        held = held_dtype(site.source.parts[0].open())
        is_new = held in HALVES and held != self.judge.dtype_of(site.source)
        if is_new and self.judge.outcome(site, segment, held).match:
            return [rounded_early(judged.what, held)]
        return []

    def _of_op(self, judged: JudgedSite) -> list[Cause]:
        """A norm or a softmax has causes of its own, if the reference's layer is that op."""
        site, segment, _, port = judged
        inputs = list(segment.given.values())
        if site.role != "outputs" or len(inputs) != 1 or site.source.columns is not None:
            return []
        x, known = inputs[0].source, recognise_module(site.call.module, len(site.source.shape))
        if not known or x.columns is not None or x.earlier is not None or x.axes:
            return []
        arrays = {n: each for n, each in known.keywords.items() if isinstance(each, torch.Tensor)}
        params = {name: each for name, each in known.keywords.items() if name not in arrays}
        right = LayerCall(port.layer, computes=LayerOp(find_op(known.op), params))
        right.weights = {name: _recorded(name, each) for name, each in arrays.items()}
        right.inputs = {"x": _recorded("x", x.values())}
        right.outputs = {"y": _recorded("y", segment.program.run()[OUTPUT].astype(np.float32))}
        own = LayerCall(port.layer, computes=port.computes, weights=port.weights)
        own.inputs, own.outputs = {"x": x.parts[0]}, {"y": site.source.parts[0]}
        try:
            is_that_op = self.replayer.confirms(right)
            found = self.replayer.replay(own, right, False).causes if is_that_op else []
        except InputError:
            return []
        return [each for each in found if each.id != UNKNOWN]

    def _other_weights(self, judged: JudgedSite) -> list[Cause]:
        """From the corners that a trace keeps."""
        site, segment, _, port = judged
        if self.weights.used or site.role != "outputs" or site.source.columns is not None:
            return []
        weights, prefix = self.weights.reference, f"{site.call.layer}.".lstrip(".")
        used = (name.removeprefix(prefix) for name in segment.weights.values())
        for name in (name for name in used if name in port.corners):
            right = _recorded(name, corner_of(weights[prefix + name].detach()))
            for cause in weight_differences({name: port.corners[name]}, {name: right}):
                own = torch.tensor(numbers(port.corners[name].open()))
                is_alike = own.shape == right.open().layout.shape
                other = is_alike and equal_weight(own, weights, prefix + name)
                evidence = cause.evidence + f", and equals its {other}" * bool(other)
                return [cause._replace(evidence=evidence)]
        return []

    def searched(self, judged: JudgedSite) -> list[Cause]:
        site, segment, outcome, _ = judged
        trials = self.judge.trials(site, segment, outcome.form)
        if (trial := next((each for each in trials if not each.judgement.match), None)) is None:
            return []
        if not trial.got.dtype.is_float and (late := list(self._in_decoding(judged, trial))):
            return late
        call = ReferenceCall(site.call.module, (), {}, "torch")
        check = ReferenceCheck(call, by_heads(trial.segment).program, {OUTPUT: trial.got})
        graph = Graph(check.program, trial.precision.half, {})
        found = head_causes(Search(graph, trial.got, trial.judgement, _BUDGET))
        found = found or diagnosed(check, OUTPUT, trial.judgement)
        # The steps of decoding are the tail of the joined tensor.
        if found[0].id in (UNKNOWN, "tail-unwritten") and (
            late := list(self._in_decoding(judged, trial))
        ):
            return late
        if found[0].id == UNKNOWN:
            return self._other_operand(judged) or [judged.unexplained(found[0].evidence)]
        return [_for_model(judged, each) for each in found]

    def _other_operand(self, judged: JudgedSite) -> list[Cause]:
        """It passes an earlier tensor on, or reads one for another, as for a residual."""
        site, segment, *_ = judged
        before = takewhile(lambda each: each is not site, self.recording.sites)
        earlier = [each for each in before if each.source.shape == site.source.shape]
        for other in (each for each in earlier if each.source.identity == site.source.identity):
            evidence = f"{judged.what} is {_described(other)}, unchanged"
            return [Cause("step-skipped", evidence, "take the reference's steps between the two")]
        if any(node.kind == "product" for node in segment.nodes):
            return []
        for (at, own), other in product(segment.given.items(), earlier[-_NEARBY:]):
            changed = segment._replace(given=segment.given | {at: other})
            is_alike = own.source.shape == other.source.shape and other.source.dtype.is_float
            if is_alike and own is not other and self.judge.outcome(site, changed).match:
                evidence = (
                    f"{judged.what} is as if it read {_described(other)} for {_described(own)}"
                )
                return [Cause("operands-swapped", evidence, _REWIRE, stage="addressing")]
        return []

    def _in_decoding(self, judged: JudgedSite, trial: JudgedPart) -> Iterator[Cause]:
        shape, bad = trial.got.values.shape, trial.judgement.bad
        if not (self.steps and bad.size and sum(self.steps) in shape[1:]):
            return
        positions = np.unravel_index(bad, shape)[shape.index(sum(self.steps), 1)]
        if (first := int(positions.min())) < self.steps[0]:
            return
        evidence = f"{judged.what} is right for the prompt, and wrong from position {first:,} on"
        if any(node.kind == "product" for node in trial.segment.nodes):
            fix = (
                "see that each step writes its keys and values, at its own position, and reads all"
            )
            yield Cause(STALE_CACHE, f"{evidence}, where it reads the cache", fix)
        else:
            fix = "count each step's positions on from the length of the cache"
            yield Cause("index-shifted", evidence, fix, stage="addressing")


def _for_model(judged: JudgedSite, cause: Cause) -> Cause:
    """With the ids that an audit has for the same faults."""
    # Beside the noise of half precision, a small factor may fit some rounding too.
    if cause.id == "rounded-early" and (factor := judged.outcome.factor):
        evidence = f"{judged.what} is {factor:.4g} times what the reference's code gives"
        return Cause("wrong-constant", evidence, "look for a factor", figures={"estimate": factor})
    if cause.id == "wrong-stride" and cause.figures.get("input") in judged.segment.matrices:
        return cause._replace(id="weight-transposed", fix="transpose it when it is loaded")
    return (
        cause._replace(evidence=f"{judged.what} is {cause.evidence}")
        if cause.evidence.startswith("as if")
        else cause
    )


def _described(site: Site) -> str:
    return site.title if site.role == "outputs" else f"the input of {layer_title(site.call.layer)}"


def _recorded(name: str, array: object) -> Recorded:
    return Recorded(id(array), partial(as_tensor, name, array))
