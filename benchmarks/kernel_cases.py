"""The cases of the in-memory benchmark: every op on 100 MB, and three at three sizes."""

import math
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import softmax_cases

BYTES = 100_000_000
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
GROUPS = 32
ROWS, WIDTH = (128, 1024, 10240), 2560


class Case(NamedTuple):
    op: str
    label: str
    dtype: str
    sizes: tuple[int, ...]
    """One may be -1: as many as make up the bytes."""
    flags: dict[str, object]
    more: tuple[str, ...] = ()
    """Further inputs in the shape of x."""

    @property
    def name(self) -> str:
        return f"{self.op.replace('_', '-')} {self.label}"

    @property
    def title(self) -> str:
        return f"{self.dtype} {self.name}"

    @property
    def family(self) -> str:
        if self.op == "norm":
            return "p-norm"
        return "backward" if self.op.endswith("_backward") else "forward"

    @property
    def rows(self) -> int | None:
        """Of the cases whose size is fixed."""
        return None if -1 in self.sizes else math.prod(self.sizes) // WIDTH

    @property
    def shape(self) -> tuple[int, ...]:
        elements = BYTES // np.dtype(DTYPES[self.dtype]).itemsize
        rest = round(elements / -math.prod(self.sizes))
        return tuple(rest if size == -1 else size for size in self.sizes)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"x": _values(self.dtype, 0)[: math.prod(self.shape)].reshape(self.shape)}
        if self.op == "norm":
            return arrays
        if self.op in softmax_cases.OPS:
            return self._gradient_inputs(arrays["x"]) if self.family == "backward" else arrays
        channels = self.shape[1 if self.flags.get("format") == "nchw" else -1]
        arrays["weight"] = _values(self.dtype, 0)[-channels:].copy()
        for seed, name in enumerate(("dy",) * (self.family == "backward") + self.more, 1):
            arrays[name] = _values(self.dtype, seed)[: arrays["x"].size].reshape(self.shape)
        if self.family == "forward" and self.op != "rmsnorm":
            arrays["bias"] = _values(self.dtype, 0)[:channels].copy()
        if "training" in self.flags:
            arrays["running_mean"] = np.linspace(0.3, 0.7, channels).astype(DTYPES[self.dtype])
            arrays["running_var"] = np.linspace(0.5, 2, channels).astype(DTYPES[self.dtype])
        return arrays

    def _gradient_inputs(self, x: np.ndarray) -> dict[str, np.ndarray]:
        forward = self.op.removesuffix("_backward")
        y = softmax_cases.formula(forward, self.flags["dim"], x.astype(np.float32))
        return {"x": y.astype(x.dtype), "dy": _values(self.dtype, 1)[: x.size].reshape(x.shape)}


@lru_cache(maxsize=3)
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
    added = {"layernorm": (768, 4096), "rmsnorm": (768, 4096)}
    cases += [
        Case(op, f"residual, width {width}", dtype, (-1, width), {}, ("residual",))
        for op in added
        for width in added[op]
    ]
    cases += [
        Case(f"{op}_backward", "residual and dsum", dtype, (-1, 4096), {}, ("residual", "dsum"))
        for op in added
    ]
    for order, sizes in {"nchw": (-1, 256, 56, 56), "nhwc": (-1, 56, 56, 256)}.items():
        for ending in ("", "_backward"):
            cases.append(Case(f"instancenorm{ending}", order, dtype, sizes, {"format": order}))
            for mode in ("training", "inference"):
                flags = {"format": order, "training": mode == "training"}
                cases.append(Case(f"batchnorm{ending}", f"{order}, {mode}", dtype, sizes, flags))
    for mode in ("training", "inference"):
        flags = {"format": "nchw", "training": mode == "training"}
        cases.append(Case("batchnorm", f"nchw 7x7, {mode}", dtype, (-1, 2048, 7, 7), flags))
    cases += [
        Case("norm", f"p {p}, axis {dim}", dtype, (-1, 256, 384), {"p": p, "dim": dim})
        for p in (1, 2, 2.5, math.inf)
        for dim in range(3)
    ]
    cases += [Case(op, label, dtype, *rest) for op, label, *rest in softmax_cases.shapes()]
    return sorted(cases, key=lambda case: ("forward", "backward", "p-norm").index(case.family))


def _cases_of(rows: int, dtype: str) -> list[Case]:
    label, images = f"{rows} rows", (rows // 128, 320, 32, 32)
    return [
        Case("layernorm", label, dtype, (rows, WIDTH), {}),
        Case("groupnorm", label, dtype, images, {"groups": GROUPS, "format": "nchw"}),
        Case("softmax", label, dtype, (rows, WIDTH), {"dim": -1}),
    ]


CASES = [
    case
    for dtype in DTYPES
    for case in (*(case for rows in ROWS for case in _cases_of(rows, dtype)), *_cases_in(dtype))
]
