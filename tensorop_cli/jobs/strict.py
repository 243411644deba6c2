"""`--strict`: what would be a warning or a note makes the answer no."""

from collections.abc import Iterator
from typing import Any

from tensorop_cli.core.text import format_list, plural
from tensorop_cli.jobs.inspect import Inspected
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Result


def strictly(result: Result[Any]) -> Result[Any]:
    reasons = [plural(len(result.warnings), "warning")] * bool(result.warnings)
    reasons += _notes(result.found)
    if result.status != "ok" or not reasons:
        return result
    warnings = [*result.warnings, f"--strict fails on {format_list(reasons)}"]
    return result._replace(status="mismatch", warnings=warnings)


def _notes(found: object) -> Iterator[str]:
    if isinstance(found, Inspected):
        tensors = [each for source in found.sources for each in source.tensors]
        if at_risk := sum(bool(each.risk and each.risk.at_risk) for each in tensors):
            yield f"{plural(at_risk, 'tensor')} at risk"
        if unassessed := sum(bool(each.risk and each.risk.non_finite_rows) for each in tensors):
            yield f"{plural(unassessed, 'tensor')} with rows not assessed"
        if broken := sum(
            each.entry.is_damaged for source in found.sources for each in source.others
        ):
            yield f"{plural(broken, 'tensor')} that cannot be read"
    for name, checked in found.checks.items() if isinstance(found, OpRun) else ():
        if checked.verdict.ill_conditioned_rows or checked.verdict.inputs_rounded_to:
            yield f"the note on {name}"
