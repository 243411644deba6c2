"""What would go wrong if a tensor's last axis were normalised in half precision."""

from collections.abc import Iterator

import numpy as np

from tensorop_cli.analysis.normalisation import Measures, Normalisation
from tensorop_cli.analysis.precision import PRECISIONS
from tensorop_cli.analysis.rows import Rows, host_runtime, in_shape, index_of, positions
from tensorop_cli.analysis.subject import Subject, sweep
from tensorop_cli.analysis.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.engine.record import Record
from tensorop_cli.store.tensor import HostArray, Tensor

LOST_SHARE = 0.1
"""An error of this share of a row's spread, or of its variance, counts as losing it."""

IDS = ("value-overflow", "square-overflow", "sum-overflow", "variance-lost", "variance-cancels")


def assess(tensor: Tensor, dtype: DType, memory: int) -> Record:
    """Each risk has the rows that run it, the worst of them, and that row's figure and limit."""
    layout = tensor.layout
    record: Record = {"dtype": dtype.name, "rows": 0, "at_risk": False, "risks": []}
    if not layout.dtype.is_float or layout.size == 0:
        return record
    tensor.storage.fetch()
    rows, found, unusable = Rows.lines(layout.shape), dict[str, Record](), 0
    model = Normalisation("mean", 0.0, True, Arithmetic(FLOAT32))
    with host_runtime(memory) as runtime, np.errstate(all="ignore"):
        subject = Subject(rows, {"x": in_shape(tensor, rows.domain, runtime)}, model, (), FLOAT32)
        for piece in sweep(subject, {}, runtime):
            finite = np.isfinite(piece.measures.low) & np.isfinite(piece.measures.high)
            unusable += int((~finite).sum())
            for name, figures, limit in _figures(piece.measures, dtype, layout.dtype == dtype):
                over = (finite & (figures > limit)).ravel()
                # A vector is nearly always a weight, whose mean is meant to outweigh its spread.
                if not over.any() or (name == "variance-cancels" and len(layout.shape) < 2):
                    continue
                risk = found.setdefault(name, {"id": name, "rows": 0, "value": 0.0, "limit": limit})
                risk["rows"] += int(over.sum())
                worst = int(np.where(over, figures.ravel(), 0).argmax())
                if figures.flat[worst] > risk["value"]:
                    row = int(positions(piece.box, rows.one_a_row).flat[worst])
                    risk["value"] = float(figures.flat[worst])
                    risk["row"] = index_of(row, layout.shape[:-1])
    risks = [found[name] for name in IDS if name in found]
    summary = {"rows": rows.count, "non_finite_rows": unusable, "at_risk": bool(risks)}
    return record | summary | {"risks": risks}


def _figures(m: Measures, dtype: DType, already: bool) -> Iterator[tuple[str, HostArray, float]]:
    """A row counts only under the first overflow, and the first loss, that it runs into."""
    largest, roundoff = PRECISIONS[dtype].largest, PRECISIONS[dtype].roundoff
    peak = np.maximum(m.high, -m.low)
    yield "value-overflow", peak, largest
    yield "square-overflow", np.where(peak > largest, 0, peak), largest**0.5
    squares = m.width * (m.variance + m.mean**2)
    yield "sum-overflow", np.where(peak > largest**0.5, 0, squares), largest
    # A constant row has no variance to lose.
    condition = np.where(m.high > m.low, np.abs(m.mean) / m.spread, 0)
    lost = np.inf if already else LOST_SHARE / roundoff
    yield "variance-lost", condition, lost
    yield (
        "variance-cancels",
        np.where(condition > lost, 0, condition),
        (LOST_SHARE / roundoff) ** 0.5,
    )
