"""The report of `capture`."""

from tensorop_cli.cli.terminal import Report, printable
from tensorop_cli.core.text import format_bytes, plural
from tensorop_cli.tracing.job import Captured


def report(found: Captured) -> Report:
    yield printable(
        f"wrote {found.output}: {plural(found.calls, 'call')}, {format_bytes(found.bytes)}"
    )
