"""The figures of a judgement, as `--check` gives them."""

import numpy as np

from tensorop_cli.check.judging import Rule
from tensorop_cli.check.model import Expected, Unchanged
from tensorop_cli.check.results import Figures
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece
from tensorop_cli.check.tally import Tally
from tensorop_cli.check.tolerance import Allowed, Tolerance
from tensorop_cli.core.dtypes import coarser
from tensorop_cli.reference.judging import Got, Judgement
from tensorop_cli.reference.rounding import parts

NO_CHANNELS = -1
_TILE = 1 << 16


def figures_of(got: Got, judgement: Judgement, tolerance: Tolerance) -> Figures:
    """A complex output has a last axis of its two parts."""
    own, want, allowance = parts(got.values), parts(judgement.want), judgement.allowance
    shape = got.values.shape + (2,) * (got.dtype.kind == "complex")
    dtype = allowance.dtype or coarser(got.dtype)
    width = shape[-1] if shape else 1
    rows = Rows((own.size // max(width, 1), width), (1,))
    tally = Tally(Subject(rows, {}, Unchanged(), shape, dtype), NO_CHANNELS)
    passes = np.ones(own.size, bool)
    passes[judgement.bad] = False
    rule = Rule(tolerance if tolerance.given else None, computed=False)
    step = max(_TILE // max(width, 1), 1)
    for start in range(0, rows.domain[0], step):
        at = slice(start * width, (start + step) * width)
        bound = allowance.bound(want[at], at) if allowance.dtype else np.zeros(want[at].shape)
        # What passes for another reason than its bound, such as a near tie, counts as equal.
        is_excused = (
            passes[at]
            & ~(np.abs(own[at] - want[at].astype(float)) - bound <= 0)
            & (not tolerance.given)
        )
        arrays = own[at], np.where(is_excused, own[at], want[at]), np.nan_to_num(bound)
        values, right, bound = (each.reshape(-1, width) for each in arrays)
        if dtype is None and values.dtype.kind + right.dtype.kind in ("bf", "if", "uf"):
            right = right.astype(np.int64)
        piece = Piece(
            ((start, len(values)), (0, width)), rows, values, Expected(right, bound), None
        )
        tally.merge(tally.of_piece(piece, rule)[0])
    return tally.figures(
        tolerance.allowed(dtype) if tolerance.given or dtype is None else Allowed("derived", dtype)
    )
