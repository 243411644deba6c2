"""Whether one of the port's tensors is what the reference's code gives for its earlier ones."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.auditing.drift import LEAST_ROUNDING, allowance, held_dtype
from tensorop_cli.auditing.live.segments import OUTPUT, Segment, WeightOf, blocks_of, in_half
from tensorop_cli.auditing.live.sources import PortTensor
from tensorop_cli.auditing.live.tape import Site
from tensorop_cli.auditing.padding import Padding, padded_rows
from tensorop_cli.auditing.precision import Precision
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, HALVES, DType, coarser
from tensorop_cli.reference.judging import Got, Judgement, judge
from tensorop_cli.reference.narrowing import Narrowing
from tensorop_cli.reference.program import Unfollowable
from tensorop_cli.reference.rounding import parts
from tensorop_cli.tensors.tensor import HostArray

_MASKED = -9e3
# The errors of a whole tensor may be so many times those of a simulated run.
_MOST_SCATTER = 2.0


class Holding(NamedTuple):
    """One way in which a sound port may hold its numbers."""

    weights: DType | None = None
    """What it rounds the weights to."""
    block: int = 0
    """It quantises a product's activations to 8 bits, in blocks of so many, as ggml does."""


class JudgedPart(NamedTuple):
    """Of a whole tensor, or of some of its columns."""

    segment: Segment
    got: Got
    precision: Narrowing
    judgement: Judgement
    part: Any


class SiteVerdict(NamedTuple):
    match: bool
    drift: float
    """The relative L2 distance from the reference's result."""
    allowed: float | None
    form: Holding = Holding()
    unfollowed: str | None = None
    """Why it was judged only by its distance."""
    factor: float | None = None
    """How many times the reference's result it is, if that is most of its error."""


class Judge:
    def __init__(
        self,
        weights_at: Callable[[Site], WeightOf],
        precision: Precision,
        stated: DType | None,
        padding: Padding,
        quantises_activations: bool,
        checkpoint: DType | None,
    ) -> None:
        """`checkpoint` is a dtype that the port's weights went through, unlike the reference's."""
        self._checkpoint = checkpoint
        self._weights_at, self._precision, self._padding = weights_at, precision, padding
        self._blocks = (0, 32, 256) if quantises_activations else (0,)
        self._stated, self._dtypes = stated, dict[Hashable, DType]()
        self._half = next((each for each in (BFLOAT16, *HALVES) if precision.is_meant(each)), None)
        self._preferred: dict[Any, Holding] = {}
        """For each class of layer, the form that last passed."""

    def outcome(self, site: Site, segment: Segment, held_to: DType | None = None) -> SiteVerdict:
        """`held_to` stands for the dtype of the port's tensor."""
        why, failed = segment.unknown, []
        kind = type(site.call.module), site.role
        forms = self._forms(site, segment)
        try:
            for form in (
                sorted(forms, key=lambda f: f != self._preferred.get(kind)) if not why else ()
            ):
                found = _summed(self.trials(site, segment, form, held_to))._replace(form=form)
                if found.match:
                    self._preferred[kind] = form
                    return found
                failed.append(found)
                # Another rounding of the weights cannot undo so large an error.
                if found.drift > 0.05 and segment.matrices:
                    break
        except Unfollowable as error:
            why = error.message
        if not why:
            return min(failed, key=lambda each: each.drift)
        dtype = coarser(self.dtype_of(site.source), *filter(None, [self._half]))
        allowed = allowance(2 * max(dtype.bits.roundoff if dtype else 0, LEAST_ROUNDING))
        return SiteVerdict(site.distance <= allowed, site.distance, allowed, unfollowed=why)

    def trials(
        self, site: Site, segment: Segment, form: Holding, held_to: DType | None = None
    ) -> Iterator[JudgedPart]:
        values, dtype = site.source.values(), held_to or self.dtype_of(site.source)
        ignored = self._ignored(site.source)
        segment, precision = self._prepared(segment, dtype, form)
        for block, part in blocks_of(segment, self._weights_at(site), form.weights):
            got = values[part]
            if got.dtype.kind == "f" and got.min() < _MASKED:
                want = block.program.run()[OUTPUT]
                got = np.where((got < _MASKED) & (want < _MASKED), want, got)
            if ignored is not None:
                got, block = np.where(ignored[part], 0, got), block.zeroed(ignored[part])
            own = Got(np.asarray(got, order="C"), dtype)
            found = judge(block.program, {OUTPUT: own}, precision)[OUTPUT]
            yield JudgedPart(block, own, precision, found, part)

    def dtype_of(self, source: PortTensor) -> DType:
        """A half precision counts only if the port works in it."""
        if source.identity not in self._dtypes:
            self._dtypes[source.identity] = self._dtype_of(source)
        return self._dtypes[source.identity]

    def _dtype_of(self, source: PortTensor) -> DType:
        if not (stored := source.dtype).is_float:
            return stored
        held = held_dtype(source.parts[0].open())
        if held not in HALVES or self._precision.is_meant(held):
            return held
        return stored if stored != held else FLOAT32

    def _forms(self, site: Site, segment: Segment) -> list[Holding]:
        half = self._half_of(segment, self.dtype_of(site.source)) or self._half
        halves = dict.fromkeys(filter(None, (half, self._checkpoint)))
        roundings = [*halves, None] if segment.weights else [None]
        blocks = self._blocks if segment.matrices else (0,)
        return [
            Holding(each, block) for block in blocks for each in roundings if not (block and each)
        ]

    def _half_of(self, segment: Segment, result: DType) -> DType | None:
        dtypes = [result, *(self.dtype_of(each.source) for each in segment.given.values())]
        # Under autocast a product is in half precision, whatever comes before and after it.
        has_product = any(node.kind == "product" for node in segment.nodes)
        dtypes += filter(None, [self._half] * has_product)
        dtypes += filter(None, [self._stated])
        return coarser(*(each for each in dtypes if each in HALVES))

    def _prepared(
        self, segment: Segment, result: DType, form: Holding
    ) -> tuple[Segment, Narrowing]:
        changed = {}
        for at, site in segment.given.items():
            node, source = segment.nodes[at], site.source
            dtype = self.dtype_of(source) if node.dtype.is_float else node.dtype
            changed[at] = node._replace(
                run=cache(partial(_loaded, source, node.dtype)), dtype=dtype
            )
        for at, node in enumerate(segment.nodes):
            if form.block and node.name == "mm":
                changed[at] = node._replace(run=partial(_on_codes, form.block, node.run))
        # A value that falls to the other code costs about as much as bfloat16 does.
        half = BFLOAT16 if form.block else self._half_of(segment, result)
        floats = [result, *(node.dtype for node in changed.values())]
        working = FLOAT64 if coarser(*floats) == FLOAT64 and result == FLOAT64 else FLOAT32
        segment = segment.changed(changed)
        return in_half(segment, half) if half else segment, Narrowing(
            working, half, self._stated, None
        )

    def _ignored(self, source: PortTensor) -> HostArray | None:
        """True at padding, and at positions that the port lacks."""
        ignored = padded_rows(self._padding, source.shape) if source.dtype.is_float else None
        if source.earlier is None:
            return ignored
        lacking = (np.arange(source.shape[1]) < source.earlier.shape[1])[:, None]
        return np.broadcast_to(lacking if ignored is None else lacking | ignored, source.shape)


def _summed(parts_judged: Iterator[JudgedPart]) -> SiteVerdict:
    match, is_single = True, True
    error = size = noise = shared = 0.0
    for _, got, _, found, _ in parts_judged:
        match &= found.match
        own, want = parts(got.values), parts(found.want)
        if not got.dtype.float_format:
            error, size, is_single = error + float((own != want).sum()), size + want.size, False
            continue
        counts = np.isfinite(want) & (want > _MASKED)
        is_single &= got.dtype == FLOAT32 and bool(counts[found.bad].all())
        own, want = (own, want) if counts.all() else (own[counts], want[counts])
        error += float(np.nan_to_num((own - want) @ (own - want), nan=np.inf))
        size += float(want @ want)
        shared += float((own - want) @ want)
        if found.allowance.dtype:  # Values that only move have no noise.
            spread = found.allowance.spread[counts]
            noise += float(spread @ spread + np.square(found.allowance.floor(want)).sum())
    drift = float((error / size) ** 0.5 if size else np.inf if error else 0.0)
    # A kernel may regroup its steps, as a batchnorm does that folds its mean into its bias.
    least = LEAST_ROUNDING if is_single else 0.0
    allowed = max(_MOST_SCATTER * (noise / size) ** 0.5, least) if noise and size else None
    factor = 1 + shared / size if shared * shared > error * size / 2 else None
    return SiteVerdict(bool(match) or drift < least, drift, allowed, factor=factor)


def _loaded(source: PortTensor, dtype: DType) -> HostArray:
    values = source.values()
    return np.asarray(values if dtype.float_format else values.astype(dtype.name), order="C")


def _on_codes(block: int, run: Any, x: HostArray, weight: HostArray) -> HostArray:
    if x.shape[-1] % block:
        return np.asarray(run(x, weight))
    blocks = x.reshape(-1, block)
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-300) / 127
    return np.asarray(run((np.rint(blocks / steps) * steps).reshape(x.shape), weight))
