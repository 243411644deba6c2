"""Outputs to which every tile adds a share, such as a weight's gradient."""

from collections.abc import Callable

import numpy as np

from tensorop_cli.core.layout import Box
from tensorop_cli.core.scaled import Scaled, two_sum
from tensorop_cli.tensors.tensor import HostArray, Tensor


class Sum:
    """A float64 total, with Kahan's compensation. It has range to spare for narrower data."""

    def __init__(self, scratch: Callable[[], Tensor]) -> None:
        self.total, self._excess = scratch(), scratch()

    def add(self, box: Box, share: HostArray | Scaled, first: bool) -> None:
        assert not isinstance(share, Scaled)
        total, excess = self.total.tile(box), self._excess.tile(box)
        share = share.reshape(total.layout.shape)
        before = 0.0 if first else total.load()
        share = share if first else share - excess.load()
        after = before + share
        _write(total, after)
        _write(excess, np.where(np.isfinite(after), (after - before) - share, 0.0))


class WideSum:
    """The same for float64 data. The running sum is `(high + low) * 2^exponent`."""

    def __init__(self, scratch: Callable[[], Tensor]) -> None:
        self.total = scratch()
        self._running = scratch(), scratch(), scratch()
        self.overflowed: set[Box] = set()
        """Where the sum so far is finite, and too large for `total`."""

    def add(self, box: Box, share: HostArray | Scaled, first: bool) -> None:
        total, running = self.total.tile(box), [tensor.tile(box) for tensor in self._running]
        shape = total.layout.shape
        share = share if isinstance(share, Scaled) else Scaled.of(share)
        share = Scaled(share.values.reshape(shape), share.exponent.reshape(shape))
        high, low, exponent = (np.zeros(shape) if first else each.load() for each in running)
        before = Scaled(high, exponent.astype("int32"))
        common = np.maximum(before.magnitudes(), share.magnitudes())
        high, dropped = two_sum(before.at(common), share.at(common))
        high, low = two_sum(high, dropped + before._replace(values=low).at(common))
        for tensor, values in zip(running, (high, low, common.astype("float64")), strict=True):
            _write(tensor, values)
        rounded = np.ldexp(high, common)
        _write(total, rounded)
        self.overflowed.discard(box)
        if (np.isinf(rounded) & np.isfinite(high)).any():
            self.overflowed.add(box)


def _write(tensor: Tensor, values: HostArray) -> None:
    tensor.storage.write(tensor.layout, values)
