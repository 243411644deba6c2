"""`probe`: write inputs that tell the causes of a mismatch apart."""

from typing import Any

from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    option,
    report_switches,
    switch,
)
from tensorop_cli.core.dtypes import FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape, check_limits
from tensorop_cli.core.params import Param, float_dtype, integers
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list, format_shape
from tensorop_cli.engine.settings import MEMORY, Settings
from tensorop_cli.jobs.op_params import OP_PARAMS, op_of
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops import OPS
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import LIKE, Step

_SHAPE = Param("shape", integers, "SHAPE", "Of x. Default: one that suits the op.")
_DTYPE = Param("dtype", float_dtype, "DTYPE", "That the kernel reads and writes.", FLOAT32)
_AFFINE = Param("affine", bool, "", "Write the op's optional inputs too. Default: yes.", True)
_WITH = Param("with", str, "INPUTS", "Further inputs to write, such as residual,dsum.", "")
_OUTPUT = Param("output", str, "REF", "The container or group to write.", "probes.h5")
_RESULTS = Param("results", str, "FILE", "Where the commands expect the results.", "results.h5")


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.jobs.probe import ProbeJob, run_probe

    op = op_of(given)
    step = Step.read(op, given | dict.fromkeys(_needed_sides(given, op), ""))
    dtype, shape = _DTYPE.value(given["dtype"]), _shape_of(given)
    check_limits(dtype, shape or ())
    typed = {
        each.name: given[each.name]
        for each in (*op.params, LIKE)
        if given.get(each.name) is not None
    }
    sides, output, results = (each.value(given[each.name]) for each in (_AFFINE, _OUTPUT, _RESULTS))
    settings = Settings.read(given)
    return run_probe(
        ProbeJob(step, typed, dtype, shape, sides, output, results, bool(given["force"]), settings)
    )


def _needed_sides(given: Given, op: Op) -> list[str]:
    asked = _WITH.value(given["with"]).replace("-", "_").replace(",", " ").split()
    offered = [side.name for side in op.inputs if side.on_request]
    for name in asked:
        if name not in offered:
            hint = f"Use {format_list(offered, 'or')}." if offered else "Leave it out."
            raise InputError(f"--with: {op.name} has no further input {name!r}", hint)
    return [*asked, *(side.name for side in op.inputs if side.required)]


def _shape_of(given: Given) -> Shape | None:
    shape: Shape | None = _SHAPE.value(given["shape"])
    if shape and min(shape) < 1:
        raise InputError(f"--shape {format_shape(shape)} holds no values", "Give sizes from 1 up.")
    return shape


COMMAND = Command(
    make_parser(
        "probe",
        "Write inputs that tell the causes of a mismatch apart.",
        f"{next(iter(OPS))} --shape 32,768 --dtype f16 -o probes.h5",
        [
            argument("op", "OP", "The op that your kernel computes."),
            *map(option, (_SHAPE, _DTYPE, _AFFINE, _WITH)),
            *(option(param, "The op's own flags") for param in (*OP_PARAMS.values(), LIKE)),
            flag("-o --output", _OUTPUT.metavar, f"{_OUTPUT.help} Default: probes.h5.", "Output"),
            switch("-f --force", "Replace tensors that exist.", "Output"),
            option(_RESULTS, "Output"),
            *report_switches("Output"),
            option(MEMORY, "Running"),
        ],
    ),
    _run,
)
