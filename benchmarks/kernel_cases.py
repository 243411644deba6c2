"""The cases of the in-memory benchmark, each with about 100 MB of input."""

import math
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

BYTES = 100_000_000
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
GROUPS = 32


class Case(NamedTuple):
    op: str
    label: str
    dtype: str
    sizes: tuple[int, ...]
    """One is -1: as many as make up the bytes."""
    flags: dict[str, object]

    @property
    def name(self) -> str:
        return f"{self.op.replace('_', '-')} {self.label}"

    @property
    def family(self) -> str:
        if self.op == "norm":
            return "p-norm"
        return "backward" if self.op.endswith("_backward") else "forward"

    @property
    def shape(self) -> tuple[int, ...]:
        elements = BYTES // np.dtype(DTYPES[self.dtype]).itemsize
        rest = round(elements / -math.prod(self.sizes))
        return tuple(rest if size == -1 else size for size in self.sizes)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"x": _values(self.dtype, 0)[: math.prod(self.shape)].reshape(self.shape)}
        if self.op == "norm":
            return arrays
        channels = self.shape[1 if self.flags.get("format") == "nchw" else -1]
        arrays["weight"] = _values(self.dtype, 0)[-channels:].copy()
        if self.family == "backward":
            arrays["dy"] = _values(self.dtype, 1)[: arrays["x"].size].reshape(self.shape)
        elif self.op != "rmsnorm":
            arrays["bias"] = _values(self.dtype, 0)[:channels].copy()
        return arrays


@lru_cache(maxsize=2)
def _values(dtype: str, seed: int) -> np.ndarray:
    """Normal, with mean 0.5 and spread 1. There are some to spare, for shapes that round up."""
    count = BYTES * 21 // 20 // np.dtype(DTYPES[dtype]).itemsize
    values = np.random.default_rng(seed).standard_normal(count, np.float32) + np.float32(0.5)
    return values.astype(DTYPES[dtype])


def _cases_in(dtype: str) -> list[Case]:
    widths = {
        "layernorm": (64, 127, 768, 4096, 5001, 16384),
        "rmsnorm": (768, 4096),
        "layernorm_backward": (64, 768, 16384),
        "rmsnorm_backward": (4096,),
    }
    cases = [
        Case(op, f"width {width}", dtype, (-1, width), {}) for op in widths for width in widths[op]
    ]
    images = [
        ("groupnorm", "nchw", "", (-1, 256, 56, 56)),
        ("groupnorm", "nhwc", "", (-1, 56, 56, 256)),
        ("groupnorm", "nchw", ", 1 sample", (1, 128, -1, 512)),
        ("groupnorm", "nhwc", ", 1 sample", (1, -1, 512, 128)),
        ("groupnorm_backward", "nchw", "", (-1, 256, 56, 56)),
        ("groupnorm_backward", "nhwc", "", (-1, 56, 56, 256)),
    ]
    cases += [
        Case(op, order + remark, dtype, sizes, {"groups": GROUPS, "format": order})
        for op, order, remark, sizes in images
    ]
    cases += [
        Case("norm", f"p {p}, axis {dim}", dtype, (-1, 256, 384), {"p": p, "dim": dim})
        for p in (1, 2, 2.5, math.inf)
        for dim in range(3)
    ]
    return sorted(cases, key=lambda case: ("forward", "backward", "p-norm").index(case.family))


CASES = [case for dtype in DTYPES for case in _cases_in(dtype)]
