"""`compare`: two tensors, or two containers key by key."""

import os
from time import perf_counter

from typer.core import TyperOption

from tensorop_cli.analysis.tolerance import Tolerance
from tensorop_cli.cli.command import (
    Command,
    Given,
    Progress,
    Report,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    switch,
)
from tensorop_cli.engine.record import Record, new_record
from tensorop_cli.engine.settings import DEFAULT_MEMORY, MEMORY
from tensorop_cli.ops.params import Param, non_negative_number
from tensorop_cli.store.reader import Reader

_TOLERANCES = (
    Param("rtol", non_negative_number, "NUMBER", "Allow this share of the wanted value."),
    Param("atol", non_negative_number, "NUMBER", "Allow this much error, on top of --rtol."),
    Param("ulps", non_negative_number, "NUMBER", "Allow this many steps of the coarser dtype."),
)


def tolerance_flags(panel: str) -> list[TyperOption]:
    return [option(param, panel) for param in _TOLERANCES]


def tolerance_of(given: Given) -> Tolerance:
    return Tolerance(*(param.value(given[param.name]) for param in _TOLERANCES))


def _run(given: Given, progress: Progress | None) -> Record:
    from tensorop_cli.analysis.compare import Pairing, compare
    from tensorop_cli.analysis.plot import MOST_PANELS, check_plot, plot

    start = perf_counter()
    tolerance, memory = tolerance_of(given), MEMORY.value(given["memory"]) or DEFAULT_MEMORY
    picture = given["plot"] and os.path.expanduser(given["plot"])
    if picture is not None:
        check_plot(picture, bool(given["force"]))
    with Reader(memory) as reader:
        pairing = Pairing(given["got"], given["want"], reader)
        found = compare(pairing, tolerance, memory, progress)
        drawable = [each for each in found["tensors"] if each.get("elements")]
        drawn = [each for each in drawable if not each["match"]] or drawable
        if picture and drawn:
            plot(picture, [pairing[each["key"]] for each in drawn[:MOST_PANELS]], tolerance, memory)
            if len(drawn) > MOST_PANELS:
                found["warnings"].append(f"{picture} shows {MOST_PANELS} of {len(drawn):,} tensors")
        elif picture:
            found["warnings"].append(f"{picture} was not drawn: no values were compared")
    return {
        **new_record("compare", "ok" if found["match"] else "mismatch"),
        "got": given["got"],
        "want": given["want"],
        **found,
        "plot": picture if drawn else None,
        "timing": {"total_s": perf_counter() - start},
    }


def _report(record: Record) -> Report:
    from tensorop_cli.cli.compare_report import compare_report

    return compare_report(record)


COMMAND = Command(
    make_parser(
        "compare",
        "Compare two tensors, or two containers key by key.",
        "device.npy reference.npy --ulps 2",
        [
            argument("got", "GOT", "The tensor, container or group to judge."),
            argument("want", "WANT", "What it should hold."),
            *tolerance_flags("Tolerance (default: that of torch.testing.assert_close)"),
            flag("--plot", "FILE", "Draw the error map into a .png, .svg or .pdf.", "Output"),
            switch("-f --force", "Replace a picture that exists.", "Output"),
            *report_switches("Output"),
            option(MEMORY, "Running"),
        ],
    ),
    _run,
    _report,
)
