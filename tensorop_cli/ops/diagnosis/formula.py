"""An op's formula on some rows, and the reductions that it is written with."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.tensors.tensor import HostArray

total, mean, largest, smallest = (
    partial(each, axis=1, keepdims=True) for each in (np.sum, np.mean, np.max, np.min)
)
"""Of each row. They add no frame, so a step keeps the line of the formula that called them."""


class NamedFormula(NamedTuple):
    """`function` takes arrays of (rows, width), has one assignment a line, and returns a dict."""

    function: Callable[..., Mapping[str, Any]]
    keywords: Mapping[str, Any]
    output: str = "y"
    is_other_form: bool = False
    """It is tried only across rows: within a row, an earlier formula has the same edits."""

    def with_arrays(self, change: Callable[[HostArray], HostArray]) -> "NamedFormula":
        arrays = {n: change(a) for n, a in self.keywords.items() if isinstance(a, np.ndarray)}
        return self._replace(keywords={**self.keywords, **arrays})
