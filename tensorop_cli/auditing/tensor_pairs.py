"""Which tensor of a partner each of the guide's stands for, and its drift."""

from collections.abc import Hashable, Iterator
from typing import Literal, TypeVar

from tensorop_cli.auditing.drift import NEAR, Drift, aligned, drift_of, last_position
from tensorop_cli.auditing.padding import Padding, padded_rows
from tensorop_cli.auditing.pairing import Pairing
from tensorop_cli.tracing.trace import LayerCall, Recorded, Recordings

_T = TypeVar("_T")
_Role = Literal["inputs", "outputs"]


class TensorPairs:
    def __init__(self, pairing: Pairing) -> None:
        self.follows_port = pairing.guide is pairing.port
        self.has_dump = pairing.port.is_dump or pairing.reference.is_dump
        self.padding = Padding()
        self._models = set() if self.has_dump else set(pairing.guide.top)
        self._drifts: dict[tuple[Hashable, Hashable], Drift | None] = {}

    def of(
        self, call: LayerCall, other: LayerCall | None, role: _Role
    ) -> Iterator[tuple[str, Recorded, Recorded | None, Drift | None]]:
        """By name. Of the rest, the first pairs with the nearest, and others only if near."""
        mine: Recordings = getattr(call, role)
        theirs: Recordings = getattr(other, role) if other else {}
        spare = {name: each for name, each in theirs.items() if name not in mine}
        # A model's results all count, so as many as the reference's pair however far off.
        all_pair = role == "outputs" and len(mine) == len(theirs) and call in self._models
        for name, own in mine.items():
            if name in theirs:
                drift, is_main = self._drift(own, theirs[name], role), name == first_name(mine)
                yield name, own, theirs[name] if drift or is_main else None, drift
                continue
            are_main = name == first_name(mine) and first_name(theirs) in spare
            drifts = {key: drift for key in spare if (drift := self._drift(own, spare[key], role))}
            best = min(drifts, key=lambda key: drifts[key].balanced, default=None)
            is_near = best is not None and drifts[best].balanced < NEAR
            if best is not None and (are_main or all_pair or is_near):
                yield name, own, spare.pop(best), drifts[best]
            else:
                yield name, own, spare[first_name(theirs)] if are_main else None, None

    def _drift(self, own: Recorded, partner: Recorded, role: _Role) -> Drift | None:
        got, want = self.sides(own, partner)
        key = own.identity, partner.identity
        if key not in self._drifts:
            pair = aligned(got.open(), want.open())
            ignored = pair and padded_rows(self.padding, pair[0].layout.shape)
            self._drifts[key] = pair and drift_of(*pair, ignored)
        if self._drifts[key] or role == "inputs":
            return self._drifts[key]
        pair = last_position(got.open(), want.open())
        return pair and drift_of(*pair)

    def sides(self, own: _T, other: _T) -> tuple[_T, _T]:
        """From the guide's and its partner, the port's and the reference's."""
        return (own, other) if self.follows_port else (other, own)


def first_name(tensors: Recordings) -> str:
    return next(iter(tensors), "")
