"""Softmax and its relatives as formulas, whose lines a cause quotes."""

from typing import Any

import numpy as np

from tensorop_cli.ops.diagnosis.formula import largest, total


def _shifted(x: Any, scale: float) -> tuple[Any, Any]:
    logits = x * scale
    maximum = largest(logits)
    shifted = logits - maximum
    divisor = total(np.exp(shifted))
    return shifted, divisor


def softmax(x: Any, scale: float) -> dict[str, Any]:
    shifted, divisor = _shifted(x, scale)
    probabilities = np.exp(shifted) / divisor
    return {"y": probabilities}


def logsoftmax(x: Any, scale: float) -> dict[str, Any]:
    shifted, divisor = _shifted(x, scale)
    logarithms = shifted - np.log(divisor)
    return {"y": logarithms}


def softmax_backward(y: Any, dy: Any, scale: float) -> dict[str, Any]:
    first_sum = total(dy * y)
    dx = (dy * y - y * first_sum) * scale
    return {"y": dx}


def logsoftmax_backward(y: Any, dy: Any, scale: float) -> dict[str, Any]:
    shares = np.exp(y)
    first_sum = total(dy)
    dx = (dy - shares * first_sum) * scale
    return {"y": dx}
