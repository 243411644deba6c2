"""What a check against a reference function gives. This imports no NumPy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorop_cli.check.results import Cause
from tensorop_cli.core.records import Record
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.result import Described


class ReferenceRun(NamedTuple):
    reference: str
    inputs: Mapping[str, Described]
    outputs: Mapping[str, Described]
    """As the reference gives them."""
    checks: Mapping[str, Checked]
    not_shown: Sequence[Cause]
    """On a match, the usual faults that would have passed too."""
    total_s: float

    @property
    def causes(self) -> list[Cause]:
        """Those of the first wrong output."""
        verdicts = (each.verdict for each in self.checks.values())
        return next((list(each.causes) for each in verdicts if not each.match), [])

    def fields(self) -> Record:
        fields = self._asdict()
        return {
            "check": fields.pop("checks"),
            "timing": {"total_s": fields.pop("total_s")},
        } | fields
