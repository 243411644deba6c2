"""The benchmark's cases of softmax, logsoftmax and normalize, which work along one axis."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

OPS = ("softmax", "logsoftmax", "softmax_backward", "logsoftmax_backward", "normalize")
ONNX_NODES = {"softmax": "Softmax", "logsoftmax": "LogSoftmax", "normalize": "LpNormalization"}

_WIDTHS = {
    "softmax": (64, 127, 1024, 50257),
    "logsoftmax": (64, 1024, 50257),
    "softmax_backward": (64, 1024, 50257),
    "logsoftmax_backward": (1024, 50257),
    "normalize": (64, 768),
}


def shapes() -> Iterator[tuple[str, str, tuple[int, ...], dict[str, object]]]:
    """Each op, label, sizes and flags."""
    for op, widths in _WIDTHS.items():
        yield from ((op, f"width {width}", (-1, width), {"dim": -1}) for width in widths)
        inner = (1,) if op.startswith("log") else (0, 1)
        yield from ((op, f"axis {dim}", (-1, 256, 384), {"dim": dim}) for dim in inner)


def formula(op: str, dim: Any, x: np.ndarray, dy: Any = None) -> Any:
    """For a gradient, x is the forward op's output."""
    if op == "normalize":
        return x / np.maximum(np.linalg.norm(x, axis=dim, keepdims=True), 1e-12)
    if op == "softmax_backward":
        return x * (dy - (dy * x).sum(dim, keepdims=True))
    if op == "logsoftmax_backward":
        return dy - np.exp(x) * dy.sum(dim, keepdims=True)
    apart = x - x.max(dim, keepdims=True)
    terms = np.exp(apart)
    total = terms.sum(dim, keepdims=True)
    return terms / total if op == "softmax" else apart - np.log(total)


def torch_call(torch: Any, op: str, dim: Any, x: Any, dy: Any = None) -> Callable[[], Any]:
    return {
        "softmax": lambda: torch.softmax(x, dim),
        "logsoftmax": lambda: torch.log_softmax(x, dim),
        "softmax_backward": lambda: torch._softmax_backward_data(dy, x, dim, x.dtype),
        "logsoftmax_backward": lambda: torch._log_softmax_backward_data(dy, x, dim, x.dtype),
        "normalize": lambda: torch.nn.functional.normalize(x, dim=dim),
    }[op]
