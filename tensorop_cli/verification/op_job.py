"""What `verify` is asked of an op's kernel. This imports no NumPy."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.engine.settings import Settings
from tensorop_cli.ops.op import Op
from tensorop_cli.verification.job import HuntJob


class VerifyJob(NamedTuple):
    op: Op
    hunt: HuntJob
    fixed: Mapping[str, object]
    """The parameters that have one value throughout."""
    widths: tuple[int, ...]
    """If any, no other is tried."""
    tolerance: Tolerance
    output: str | None
    force: bool
    settings: Settings
