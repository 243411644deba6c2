"""`--check`: its flags, and its part of an op's report."""

from typer.core import TyperOption

from tensorop_cli.cli.command import Given, Progress, Report, flag
from tensorop_cli.cli.compare import tolerance_flags, tolerance_of
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.job import Inferred
from tensorop_cli.engine.record import Record
from tensorop_cli.engine.runner import Review
from tensorop_cli.store.reader import Reader

_PANEL = "Checking"
_HELP = (
    "Judge someone else's output, and name the cause of a mismatch. References are as for -o. "
    "Repeatable. The tolerance is derived from the dtype and the data, unless these set it:"
)


def check_flags() -> list[TyperOption]:
    return [flag("--check", "[NAME=]REF", _HELP, _PANEL, many=True), *tolerance_flags(_PANEL)]


def review_of(given: Given, progress: Progress | None) -> Review | None:
    specs, tolerance = given["check"], tolerance_of(given)
    if not specs:
        if tolerance.given:
            raise InputError("a tolerance was given, and nothing to check", "Add --check FILE.")
        return None
    if given["dry_run"]:
        raise InputError("--check must read the values, and --dry-run reads none", "Leave one out.")

    def review(inferred: Inferred, reader: Reader) -> Record:
        from tensorop_cli.analysis.check import check

        return check(inferred, reader, specs, tolerance, progress)

    return review


def check_report(record: Record) -> Report:
    from tensorop_cli.cli.check_report import verdicts

    return verdicts(record)
