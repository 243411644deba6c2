"""What `verify` is asked of a kernel and its reference function. This imports no NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.verification.job import HuntJob
from tensorop_cli.verification.patterns import Pattern, Sizes

Maker = Callable[[Sizes, Any], Any]
"""From the sizes and a NumPy generator it gives an array, or a number that depends on the sizes."""


class CallVariant(NamedTuple):
    """One way to call both functions."""

    inputs: Mapping[str, Pattern | Maker]
    params: Mapping[str, Any] = {}
    label: str = ""
    """What sets it apart from the first."""


class ReferenceJob(NamedTuple):
    reference: Callable[..., Any]
    title: str
    hunt: HuntJob
    variants: Sequence[CallVariant]
    """The first is tried the most."""
    sizes: Mapping[str, Sequence[int]] = {}
    """No other is tried for these axes."""
    library: Literal["numpy", "torch"] | None = None
    precision: DType | None = None
    tolerance: Tolerance = Tolerance()
    output: str | None = None
    force: bool = False
    spec: str | None = None
    """By which a command loads the reference."""
    needs_every_dtype: bool = False
    """If not, one that the reference refuses is left out."""
    takes_some_outputs: bool = False
    """The reference gives a dict. The kernel may give just its first item, or as an op's does."""
