"""What a hunt for a kernel's faults is asked, and what it finds. This imports no NumPy."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from tensorop_cli.check.results import Cause
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.records import Record
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.result import Described


class HuntJob(NamedTuple):
    """All that does not depend on what the kernel computes."""

    kernel: Callable[..., Any] | str
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION` is loaded in a process of its own."""
    framework: str
    dtypes: tuple[DType, ...]
    device: str | None
    may_change: tuple[str, ...]
    declines: tuple[type[Exception] | str, ...]
    """Besides NotImplementedError."""
    max_elements: int | None
    timeout: float | None
    isolate: bool
    seed: int
    strict: bool


class Tried(NamedTuple):
    """One input. `reason` is why it was declined, or the cause that its failure is put under."""

    name: str
    group: str
    detail: str
    dtype: DType
    shape: Shape
    outcome: Literal["ok", "mismatch", "declined"]
    reason: str | None
    evidence: str | None
    seconds: float


class Finding(NamedTuple):
    """One fault, on the smallest input that was found to give the same causes."""

    found_on: str
    causes: list[Cause]
    inputs: Mapping[str, Described]
    params: Mapping[str, object]
    check: Mapping[str, Checked]
    """The wrong outputs."""
    sizes: Mapping[str, int]
    """Of a reference's axes."""


class Saved(NamedTuple):
    output: str
    command: str
    """Empty if none would show the fault."""


class Verified(NamedTuple):
    op: str
    framework: str
    seed: int
    strict: bool
    match: bool
    tried: list[Tried]
    not_tried: list[str]
    left_out: dict[str, str]
    """Why, for each input past a limit or with no right answer. `not_tried` sums them up."""
    findings: list[Finding]
    saved: Saved | None
    timing: dict[str, float]

    @property
    def causes(self) -> list[Cause]:
        return self.findings[0].causes if self.findings else []

    def fields(self) -> Record:
        return {**self._asdict(), "causes": self.causes}
