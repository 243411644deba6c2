"""The figures of a comparison, gathered a tile at a time."""

from math import prod
from typing import Any

import numpy as np

from tensorop_cli.analysis.judging import Judged
from tensorop_cli.analysis.places import Places
from tensorop_cli.analysis.precision import ulps_apart
from tensorop_cli.analysis.rows import index_of, positions, within
from tensorop_cli.analysis.subject import Piece, Subject
from tensorop_cli.core.layout import Box
from tensorop_cli.engine.record import Record
from tensorop_cli.store.tensor import HostArray

_LEAST_DECADE, _DECADES = -324, 635
_EXAMPLES = 1024
_LARGEST = ("max_abs", "max_rel", "max_ulp", "worst")


class Tally:
    def __init__(self, subject: Subject, channel_axis: int | None = None) -> None:
        self.subject = subject
        self.places = Places(subject.shape, channel_axis)
        self.mismatched_rows = 0
        self.largest: dict[str, Record | None] = dict.fromkeys(_LARGEST)
        self.examples: list[tuple[int, Any, Any, float]] = []
        """The first mismatches: position, value, right value and bound."""
        self.filler: float | None = None
        """The value that every mismatch holds, if they all hold one."""
        self._counts = dict.fromkeys(("nan_mismatches", "inf_mismatches", "shared_nan"), 0)
        self._decades = np.zeros(_DECADES, np.int64)
        self._block: Box | None = None
        self._rows_hit: HostArray = np.zeros((), bool)

    @property
    def mismatches(self) -> int:
        return self.places.count

    def add(self, piece: Piece, judged: Judged) -> None:
        got, want, error, excess = judged
        if got.dtype.kind in "fc" and not np.isfinite(got.sum() + want.sum()):
            error = self._count_non_finite(judged)
        if not error.any():
            self._decades[0] += error.size
        else:
            self._measure(piece, judged._replace(error=error))
        if excess.max() > 0:
            self._keep_largest("worst", excess, piece, judged)
        bad = excess > 1
        if bad.any():
            self._locate(piece, judged, bad)

    def record(self) -> Record:
        subject, decades = self.subject, np.flatnonzero(self._decades)
        in_rows = subject.model.reach == "element"
        return {
            "match": self.mismatches == 0,
            "elements": prod(subject.shape),
            "mismatches": self.mismatches,
            "rows": subject.rows.count if in_rows else None,
            "mismatched_rows": self.mismatched_rows if in_rows else None,
            **self.largest,
            **self._counts,
            "histogram": [
                {"up_to": float(f"1e{decade + _LEAST_DECADE}"), "count": int(self._decades[decade])}
                for decade in decades
            ],
            "where": self.places.record() if self.mismatches else None,
        }

    def _count_non_finite(self, judged: Judged) -> HostArray:
        """Returns the errors without those of NaNs and infinities, which no figure can hold."""
        got, want, error, _ = judged
        finite = np.isfinite(got) & np.isfinite(want)
        one_nan = np.isnan(got) != np.isnan(want)
        self._counts["nan_mismatches"] += int(one_nan.sum())
        self._counts["inf_mismatches"] += int((~finite & ~one_nan & (error > 0)).sum())
        self._counts["shared_nan"] += int((np.isnan(got) & np.isnan(want)).sum())
        self._decades[0] -= int((~finite & (error > 0)).sum())
        return np.where(finite, error, 0.0)

    def _measure(self, piece: Piece, judged: Judged) -> None:
        got, want, error, _ = judged
        decades = np.clip(np.ceil(np.log10(error)) - _LEAST_DECADE, 0, _DECADES - 1)
        self._decades += np.bincount(decades.astype(np.intp).ravel(), minlength=_DECADES)
        self._keep_largest("max_abs", error, piece, judged)
        relative = error / np.abs(want if want.dtype.kind in "fc" else want.astype(float))
        if not np.isfinite(relative.max()):
            relative[(want == 0) | (error == 0)] = 0
        self._keep_largest("max_rel", relative, piece, judged)
        if self.subject.dtype is not None:
            steps = ulps_apart(got, want, self.subject.dtype)
            steps[error == 0] = 0
            self._keep_largest("max_ulp", steps, piece, judged)

    def _keep_largest(self, name: str, errors: HostArray, piece: Piece, judged: Judged) -> None:
        """Of equal errors the first in C order is kept, so that the tile size has no say."""
        known, largest = self.largest[name], float(errors.max())
        if largest == 0 or (known and largest < known["error"]):
            return
        at = np.unravel_index(errors.argmax(), errors.shape)
        placed = [start + offset for (start, _), offset in zip(piece.box, at, strict=True)]
        index = index_of(int(np.ravel_multi_index(placed, self.subject.placed)), self.subject.shape)
        if not known or largest > known["error"] or index < known["index"]:
            got, want = _plain(judged.got[at]), _plain(judged.want[at])
            self.largest[name] = {"error": largest, "index": index, "got": got, "want": want}

    def _locate(self, piece: Piece, judged: Judged, bad: HostArray) -> None:
        where, got = positions(piece.box, self.subject.placed)[bad], judged.got[bad]
        if self.mismatches == 0 and got.dtype.kind != "c":
            self.filler = float(got[0])
        if self.filler is not None:
            same = np.isnan(got) if np.isnan(self.filler) else got == self.filler
            self.filler = self.filler if same.all() else None
        if (room := _EXAMPLES - len(self.examples)) > 0:
            columns = (where, got, judged.want[bad], piece.bound[bad])
            self.examples += zip(*(each[:room].tolist() for each in columns), strict=True)
        self.places.add(where)
        rows = self.subject.rows
        block, hit = within(piece.block, rows.one_a_row), bad.any(rows.reduced)
        before = self._rows_hit if block == self._block else np.zeros_like(hit)
        self.mismatched_rows += int((hit & ~before).sum())
        self._block, self._rows_hit = block, hit | before


def _plain(value: Any) -> Any:
    """As JSON can hold it: a complex number is its two parts."""
    plain = value.item()
    return [plain.real, plain.imag] if isinstance(plain, complex) else plain
