"""The report of `probe`."""

import shlex

from rich.text import Text

from tensorop_cli.cli.reports.tables import table
from tensorop_cli.cli.terminal import Report, printable, printable_command
from tensorop_cli.core.text import format_list, format_shape, plural
from tensorop_cli.jobs.probe import Probes
from tensorop_cli.ops import OPS


def report(found: Probes) -> Report:
    probes, op = found.probes, OPS[found.op]
    count, first = plural(len(probes), "probe"), probes[0]
    yield printable(f"wrote {found.output}: {count} of {op.name} in {found.dtype}")
    yield ""
    rows = ([each.name, format_shape(each.shape), each.purpose] for each in probes)
    yield table(("probe", "shape", "tests"), rows)
    if found.not_shown:
        yield Text(f"not shown by any of them: {', '.join(found.not_shown)}")
    main, *others = op.outputs
    too = (
        f", with {format_list(others)} if you have {'them' if others[1:] else 'it'}"
        if others
        else ""
    )
    inputs = (
        f"x (which holds {op.main_input})" if name == "x" != op.main_input else name
        for name in first.inputs
    )
    more = dict.fromkeys(
        name for each in probes for name in each.inputs if name not in first.inputs
    )
    some = f", and {format_list(more, 'or')} where it has one" if more and op.formula else ""
    advice = (
        f"Run your kernel on each probe's {format_list(list(inputs))}{some}. Save its {main}{too}, "
        f"under the probe's name, as in {first.results}{main}. Then check:"
    )
    yield ""
    yield Text(printable(advice))
    yield ""
    yield from (printable_command(shlex.split(each.command)) for each in probes)
