"""norm and normalize as formulas, whose lines a cause quotes."""

import math
from typing import Any

import numpy as np

from tensorop_cli.ops.diagnosis.formula import largest, smallest, total


def pnorm(x: Any, p: float, powers: Any = None) -> dict[str, Any]:
    """`powers` is their sum, if that is known."""
    magnitudes = np.abs(x)
    if math.isinf(p):
        norm = largest(magnitudes) if p > 0 else smallest(magnitudes)
        return {"y": norm}
    if powers is None:
        powers = total(magnitudes**p)
    norm = powers ** (1 / p)
    return {"y": norm}


def normalize(x: Any, eps: float, **given: Any) -> dict[str, Any]:
    norm = pnorm(x, **given)["y"]
    quotient = x / np.maximum(norm, eps)
    return {"y": quotient}
