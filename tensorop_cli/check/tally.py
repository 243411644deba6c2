"""The figures of a comparison. Each tile has its own tally, and they are merged in order."""

from collections import Counter
from math import prod
from typing import Any

import numpy as np

from tensorop_cli.check.judging import Judged, Rule, judge_piece, ulps_apart
from tensorop_cli.check.lazy import Lazy
from tensorop_cli.check.places import Places
from tensorop_cli.check.results import Decade, Figures, Largest
from tensorop_cli.check.rows import index_of, positions
from tensorop_cli.check.scan import DECADES, LEAST_DECADE, Scan, scan
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece
from tensorop_cli.check.tolerance import Allowed
from tensorop_cli.core.layout import Box
from tensorop_cli.tensors.tensor import HostArray

_EXAMPLES = 1024


class Tally:
    def __init__(self, subject: Subject, channel_axis: int | None = None) -> None:
        self.subject, self._channel_axis = subject, channel_axis
        self.places: Places | None = None
        self.largest: dict[str, Largest] = {}
        self.examples: list[tuple[int, Any, Any, float]] = []
        """The first mismatches: position, value, right value and bound."""
        self.filler: float | None = None
        """The value that every mismatch holds, if they all hold one."""
        self._counts: Counter[str] = Counter()
        self._decades = np.zeros(DECADES, np.int64)
        self._block: Box | None = None
        self._rows_hit: Any = np.zeros((), bool)

    @property
    def mismatches(self) -> int:
        return self.places.count if self.places else 0

    @property
    def zeros_for_nan(self) -> int:
        return self._counts["zeros for NaN"]

    def of_piece(self, piece: Piece, rule: Rule) -> tuple["Tally", Judged]:
        """A new tally, to be merged into this one. Any thread may call this.

        Of what was judged, the excess may be only each row's largest, and the rest lazy.
        """
        own = Tally(self.subject, self._channel_axis)
        if found := scan(piece, self.subject, rule):
            own._add_scan(found)
            if found.row_excess.max() > 1:
                own._locate(piece, found.bad, found.row_excess > 1, self)
            got, want, _ = piece.as_rows
            return own, Judged(got, want, np.abs(got - want), found.row_excess)
        judged = judge_piece(piece, self.subject, rule)
        got, want, error, excess = judged
        if got.dtype.kind in "fc" and not np.isfinite(got.sum() + want.sum()):
            error = own._count_non_finite(judged)
        if self.subject.model.undefined:
            own._counts["zeros for NaN"] += int((np.isnan(piece.want) & (want == 0)).sum())
        if not error.any():
            own._decades[0] += error.size
        else:
            own._measure(piece, judged._replace(error=error))
        own._find_largest("worst", excess, piece, judged)
        if (bad := excess > 1).any():
            own._locate(piece, bad, bad.any(self.subject.rows.reduced), self)
        return own, judged

    def merge(self, other: "Tally") -> None:
        self._counts.update(other._counts)
        self._decades += other._decades
        for name, found in other.largest.items():
            # Of equal errors the first in C order is taken, so that the tile size has no say.
            both = (found, self.largest.get(name, found))
            self.largest[name] = min(both, key=lambda each: (-each.error, each.index))
        if other.places is None:
            return
        if self.places is None:
            self.filler, self.places = other.filler, other.places
        else:
            self.places.merge(other.places)
            self.filler = self.filler if _are_one_value([self.filler, other.filler]) else None
        self.examples += other.examples[: _EXAMPLES - len(self.examples)]
        hit = other._rows_hit
        before = self._rows_hit if other._block == self._block else np.zeros_like(hit)
        self._counts["rows"] += int((hit & ~before).sum())
        self._block, self._rows_hit = other._block, hit | before

    def figures(self, allowed: Allowed) -> Figures:
        subject, counts, largest = self.subject, self._counts, self.largest.get
        in_rows = subject.model.reach == "element"
        return Figures(
            prod(subject.shape),
            self.mismatches,
            subject.rows.count if in_rows else None,
            counts["rows"] if in_rows else None,
            largest("absolute"),
            largest("relative"),
            largest("ulps"),
            largest("worst"),
            counts["one NaN"],
            counts["infinities"],
            counts["both NaN"],
            [
                Decade(float(f"1e{decade + LEAST_DECADE}"), int(self._decades[decade]))
                for decade in np.flatnonzero(self._decades)
            ],
            self.places.where() if self.places else None,
            allowed,
        )

    def _add_scan(self, found: Scan) -> None:
        self._decades = found.decades
        for kind, (error, position, got, want) in found.largest.items():
            self.largest[kind] = Largest(error, index_of(position, self.subject.shape), got, want)

    def _count_non_finite(self, judged: Judged) -> HostArray:
        """Returns the errors without those of NaNs and infinities, which no figure can hold."""
        got, want, error, _ = judged
        finite = np.isfinite(got) & np.isfinite(want)
        one_nan = np.isnan(got) != np.isnan(want)
        self._counts["one NaN"] += int(one_nan.sum())
        self._counts["infinities"] += int((~finite & ~one_nan & (error > 0)).sum())
        self._counts["both NaN"] += int((np.isnan(got) & np.isnan(want)).sum())
        self._decades[0] -= int((~finite & (error > 0)).sum())
        return np.where(finite, error, 0.0)

    def _measure(self, piece: Piece, judged: Judged) -> None:
        got, want, error, _ = judged
        decades = np.clip(np.ceil(np.log10(error)) - LEAST_DECADE, 0, DECADES - 1)
        self._decades += np.bincount(decades.astype(np.intp).ravel(), minlength=DECADES)
        self._find_largest("absolute", error, piece, judged)
        relative = error / np.abs(want if want.dtype.kind in "fc" else want.astype(float))
        if not np.isfinite(relative.max()):
            relative[(want == 0) | (error == 0)] = 0
        self._find_largest("relative", relative, piece, judged)
        if self.subject.dtype is not None:
            steps = ulps_apart(got, want, self.subject.dtype)
            steps[error == 0] = 0
            self._find_largest("ulps", steps, piece, judged)

    def _find_largest(self, name: str, errors: HostArray, piece: Piece, judged: Judged) -> None:
        at = np.unravel_index(errors.argmax(), errors.shape)
        if errors[at] > 0:
            placed = [start + offset for (start, _), offset in zip(piece.box, at, strict=True)]
            position = int(np.ravel_multi_index(placed, self.subject.placed))
            index = index_of(position, self.subject.shape)
            got, want = (
                _shown(piece.got[at], judged.got[at]),
                _shown(piece.want[at], judged.want[at]),
            )
            self.largest[name] = Largest(float(errors[at]), index, got, want)

    def _locate(self, piece: Piece, bad: HostArray, rows_hit: Any, so_far: "Tally") -> None:
        subject, got = self.subject, piece.as_rows[0]
        self.places = Places(subject.shape, self._channel_axis)
        if isinstance(got, Lazy):
            self.places.add_marked(bad, piece.box, subject.placed, got.recorder.build)
        else:
            self.places.add(positions(piece.box, subject.placed)[bad])
        self._block, self._rows_hit = subject.rows.block_of(piece.box), rows_hit
        # These two need the values themselves, but most mismatches soon settle both.
        if got.dtype.kind != "c" and (so_far.places is None or so_far.filler is not None):
            wrong = piece.got[bad]
            self.filler = float(wrong[0]) if _are_one_value(wrong) else None
        if (room := _EXAMPLES - len(so_far.examples)) > 0:
            at = np.unravel_index(np.flatnonzero(bad)[:room], bad.shape)
            placed = [start + each for (start, _), each in zip(piece.box, at, strict=True)]
            where = np.ravel_multi_index(placed, subject.placed)
            columns = (where, piece.got[at], piece.want[at], piece.bound[at])
            self.examples += zip(*(each.tolist() for each in columns), strict=True)


def _are_one_value(values: Any) -> bool:
    if isinstance(values, list) and None in values:
        return False
    first = values[0]
    return bool(np.all(np.isnan(values) if np.isnan(first) else np.equal(values, first)))


def _shown(stored: Any, judged: Any) -> Any:
    """An integer that float64 cannot hold is shown as it is stored."""
    is_rounded = stored.dtype.kind in "iu" and stored.item() != judged.item()
    return _plain(stored if is_rounded else judged)


def _plain(value: Any) -> Any:
    plain = value.item()
    return [plain.real, plain.imag] if isinstance(plain, complex) else plain
