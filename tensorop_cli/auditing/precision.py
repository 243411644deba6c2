"""The precision that a port works in on purpose, and tensors that were rounded below it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from tensorop_cli.auditing.drift import Drift, aligned, drift_of, fitting_dtypes, rows_of
from tensorop_cli.auditing.pairing import Pairing, series_of
from tensorop_cli.check.results import Cause
from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.trace import LayerCall, Recordings, calls_within

# Coarsest first.
_FLOATS = sorted((e for e in DTYPES.values() if e.is_float), key=lambda each: each.bits.digits)
# Values fit a narrower dtype by chance once in 2^this tensors.
_BITS_OF_EVIDENCE = 32


class Precision:
    def __init__(self, pairing: Pairing, declared: DType | None) -> None:
        self._pairing, self._declared = pairing, declared
        self._meant: dict[DType, bool] = {}
        self._cast_layers: set[LayerCall] = set()

    def narrowing(self, got: Tensor, want: Tensor, drift: Drift | None) -> DType | None:
        """The dtype that the port's tensor was rounded to, if neither run works in one so coarse.

        Without a reference, `want` is the layer's input and there is no drift.
        """
        stored = got.layout.dtype
        if not (stored.is_float and want.layout.dtype.is_float and (not drift or drift.plain)):
            return None
        held, wanted = _narrowest(got), want.layout.dtype
        if held.bits.digits >= wanted.bits.digits or self.is_meant(held):
            return None
        # A value that saturates, as a softmax may, fits a narrow dtype without losing anything.
        if drift and drift.balanced < held.bits.roundoff / 16:
            return None
        if _narrowest(want).bits.digits <= held.bits.digits:
            return None
        return held if _is_no_chance(got, held, wanted if held == stored else stored) else None

    def of_weights(self, port: LayerCall, reference: LayerCall) -> DType | None:
        """Likewise for a layer's weights, unless half of the port's layers have such weights."""
        own, right = port.corners | port.weights, reference.corners | reference.weights
        for name in (name for name in own if name in right):
            pair = aligned(own[name].open(), right[name].open())
            if not (pair and (narrow := self.narrowing(*pair, drift := drift_of(*pair)))):
                continue
            if drift.plain <= narrow.bits.roundoff and not self.keeps_weights_in(narrow):
                return narrow
        return None

    def keeps_weights_in(self, dtype: DType) -> bool:
        """Whether most layers' weights fit it, as those that were loaded from such a file do."""
        held = [each <= dtype.bits.digits for each in self._digits_of_weights]
        return sum(held) >= max(2, len(held) / 2)

    @cached_property
    def _digits_of_weights(self) -> list[int]:
        weights = (_floats(call.corners | call.weights) for call in self._pairing.port.calls)
        return [max(_narrowest(e).bits.digits for e in each) for each in weights if each]

    def was_cast(self, call: LayerCall | None) -> bool:
        """Whether it is the one layer that the port casts to a narrow dtype and back."""
        return call in self._cast_layers

    def is_lookup(self, call: LayerCall) -> bool:
        """Whether its output may be narrow because it comes from a table that is kept so."""
        port, guide = self._pairing.port, self._pairing.guide
        inputs = call.inputs or self._pairing.partners.get(call, call).inputs
        may_be_first = guide.is_dump and (call is port.calls[0] or not guide.is_ordered)
        if _floats(inputs) or not (inputs or may_be_first):
            return False
        tables, outputs = _floats(call.corners), _floats(call.outputs)
        if not tables:
            return not call.children
        return any(_narrowest(t).bits.digits <= _narrowest(outputs[0]).bits.digits for t in tables)

    def is_meant(self, dtype: DType) -> bool:
        if dtype not in self._meant:
            self._meant[dtype] = (
                bool(self._declared and self._declared.bits.digits <= dtype.bits.digits)
                or self._is_widespread(dtype)
                or self._is_stored(dtype)
            )
        return self._meant[dtype]

    def _is_widespread(self, dtype: DType) -> bool:
        """In most of the layers with matrices, as under autocast, or in one of every block."""
        series, everywhere = defaultdict(list), {}
        for call in self._voters:
            first = next(iter(call.outputs.values()))
            holds = _narrowest(first.open()).bits.digits <= dtype.bits.digits
            everywhere[first.identity] = holds
            series[series_of(call.layer)].append(holds)
        # A dump may have been widened, so this is all that can show its precision.
        count, total = sum(everywhere.values()), len(everywhere)
        if count >= total / 3 if self._pairing.port.is_dump else count > max(1, total / 2):
            return True
        has_matrices = any(map(self._has_matrix, self._voters))
        is_in_every_block = any(len(each) > 1 and all(each) for each in series.values())
        return is_in_every_block and (has_matrices or self._pairing.port.is_dump)

    @cached_property
    def _voters(self) -> list[LayerCall]:
        calls = [call for call in self._pairing.port.calls if _first_is_float(call.outputs)]
        return [call for call in calls if self._has_matrix(call)] or calls

    def _has_matrix(self, call: LayerCall) -> bool:
        corners = call.corners or self._pairing.partners.get(call, call).corners
        return any(len(each.layout.shape) > 1 for each in _floats(corners))

    def _is_stored(self, dtype: DType) -> bool:
        """Tensors of the dtype show that it is meant, unless they lie in one layer of several."""

        def has(tensors: Recordings) -> bool:
            return any(e.layout.dtype.bits.digits <= dtype.bits.digits for e in _floats(tensors))

        port = self._pairing.port
        narrow = {call for call in port.calls if has(call.outputs) or has(call.inputs)}
        if not narrow or all(call in narrow for call in self._voters if not call.children):
            return bool(narrow)
        layer = next(_around(narrow, port.top), None)
        blocks = [call.kind for call in narrow if call.children]
        weighted = [call for call in narrow if _floats(call.corners) or _floats(call.weights)]
        # Autocast leaves the weights wide.
        is_autocast = any(has(c.outputs) and not has(c.corners | c.weights) for c in weighted)
        is_many = len(blocks) > len(set(blocks)) or (layer in port.top and len(weighted) > 1)
        is_cast_back = layer and _floats(layer.outputs) and not has(layer.outputs)
        if not (layer and is_cast_back) or is_autocast or is_many:
            return True
        self._cast_layers.add(layer)
        return False


def rounded_early(what: str, dtype: DType) -> Cause:
    return Cause(
        "rounded-early",
        f"{what} was rounded to {dtype}, which is coarser than the rest of the port",
        f"remove the cast or, if it is meant, pass --precision {dtype.short}",
    )


def _around(inner: set[LayerCall], calls: Sequence[LayerCall]) -> Iterator[LayerCall]:
    """The calls that hold all of `inner`, innermost first."""
    for call in calls:
        if inner <= set(calls_within([call])):
            yield from _around(inner, call.children)
            yield call


def _narrowest(tensor: Tensor) -> DType:
    own = tensor.layout.dtype
    coarser = [each for each in _FLOATS if each.bits.digits < own.bits.digits]
    return next(iter(fitting_dtypes(tensor, coarser)), own)


def _is_no_chance(tensor: Tensor, held: DType, wide: DType) -> bool:
    """Whether enough different values lack the digits of `wide`."""
    distinct, dropped = set[float](), wide.bits.digits - held.bits.digits
    for rows in rows_of(tensor):
        sizes = np.abs(rows)
        is_normal = (sizes >= 2.0**wide.bits.min_exponent) & np.isfinite(sizes)
        distinct.update(np.unique(sizes[is_normal])[: 2 * _BITS_OF_EVIDENCE].tolist())
        if len(distinct) >= max(_BITS_OF_EVIDENCE / dropped, min(8, tensor.layout.size / 2)):
            return True
    return False


def _floats(tensors: Recordings) -> list[Tensor]:
    opened = (each.open() for each in tensors.values())
    return [each for each in opened if each.layout.dtype.is_float and each.layout.size]


def _first_is_float(tensors: Recordings) -> bool:
    return bool(_floats(dict(list(tensors.items())[:1])))
