"""What `verify` is asked, and what it finds. This imports no NumPy."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from tensorop_cli.check.results import Cause
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.records import Record
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.result import Described
from tensorop_cli.ops.op import Op


class VerifyJob(NamedTuple):
    op: Op
    kernel: Callable[..., Any]
    fixed: Mapping[str, object]
    """The parameters that have one value throughout."""
    framework: str
    dtypes: tuple[DType, ...]
    device: str | None
    widths: tuple[int, ...]
    """If any, no other is tried."""
    may_change: tuple[str, ...]
    seed: int
    strict: bool
    tolerance: Tolerance
    output: str | None
    force: bool
    settings: Settings


class Tried(NamedTuple):
    """One input. `reason` is what the kernel raised, or the cause that its failure is put under."""

    name: str
    group: str
    detail: str
    dtype: DType
    shape: Shape
    outcome: Literal["ok", "mismatch", "declined"]
    reason: str | None
    seconds: float


class Finding(NamedTuple):
    """One fault, on the smallest input that was found to give the same causes."""

    found_on: str
    causes: list[Cause]
    inputs: Mapping[str, Described]
    params: Mapping[str, object]
    check: Mapping[str, Checked]
    """The wrong outputs."""


class Saved(NamedTuple):
    output: str
    command: str


class Verified(NamedTuple):
    op: str
    framework: str
    seed: int
    strict: bool
    match: bool
    tried: list[Tried]
    not_tried: list[str]
    findings: list[Finding]
    saved: Saved | None
    timing: dict[str, float]

    @property
    def causes(self) -> list[Cause]:
        return self.findings[0].causes if self.findings else []

    def fields(self) -> Record:
        return {**self._asdict(), "causes": self.causes}
