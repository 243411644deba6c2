"""`probe`: write inputs that tell the causes of a mismatch apart."""

import shlex
from time import perf_counter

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
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT32
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape, check_limits
from tensorop_cli.core.text import format_list, format_shape, plural
from tensorop_cli.engine.record import Record, new_record
from tensorop_cli.engine.settings import DEFAULT_MEMORY, MEMORY
from tensorop_cli.ops import OPS
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.params import Param, float_dtype, integers
from tensorop_cli.ops.step import LIKE, Step

_SHAPE = Param("shape", integers, "SHAPE", "Of x. Default: 8,768; for groupnorm 2,32,8,8.")
_DTYPE = Param("dtype", float_dtype, "DTYPE", "That the kernel reads and writes.", FLOAT32)
_AFFINE = Param("affine", bool, "", "Write a weight and a bias too. Default: yes.", True)
_OUTPUT = Param("output", str, "REF", "The container or group to write.", "probes.h5")
_RESULTS = Param("results", str, "FILE", "Where the commands expect the results.", "results.h5")
_OP_PARAMS = {param.name: param for op in reversed(OPS.values()) for param in op.params}


def _run(given: Given, progress: Progress | None) -> Record:
    from tensorop_cli.analysis.probes import not_shown_by, write_probes

    start, op = perf_counter(), _op_of(given)
    step = Step.read(op, given | {side.name: "" for side in op.inputs if side.required})
    dtype, shape = _DTYPE.value(given["dtype"]), _shape_of(given, op)
    check_limits(dtype, shape)
    output, memory = _OUTPUT.value(given["output"]), MEMORY.value(given["memory"]) or DEFAULT_MEMORY
    params, probes, targets, warnings = write_probes(
        step, dtype, shape, _AFFINE.value(given["affine"]), output, bool(given["force"]), memory
    )
    records = []
    for probe in probes:
        inputs = {}
        for name, tensor in probe.tensors.items():
            target = targets[f"{probe.name}/{name}"]
            untyped = target.format == "NPZ" and tensor.layout.dtype == BFLOAT16
            inputs[name] = target.ref + "@bf16" * untyped
        result = f"{_RESULTS.value(given['results'])}:{probe.name}/"
        sides = (word for name, ref in inputs.items() if name != "x" for word in (f"--{name}", ref))
        words = [op.name, inputs["x"], *sides, *_op_flags(given, op, params), "--check", result]
        records.append(
            {
                "name": probe.name,
                "purpose": probe.purpose,
                "shape": probe.tensors["x"].layout.shape,
                "inputs": inputs,
                "results": result,
                "command": f"tensorop {shlex.join(words)}",
            }
        )
    return new_record("probe") | {
        "op": op.name,
        "dtype": dtype.name,
        "params": params,
        "output": output,
        "probes": records,
        "not_shown": not_shown_by(probes),
        "timing": {"total_s": perf_counter() - start},
        "warnings": warnings,
    }


def _op_of(given: Given) -> Op:
    if given["op"] not in OPS:
        raise InputError(f"{given['op']!r} is not an op", f"Use {format_list(OPS, 'or')}.")
    op = OPS[given["op"]]
    own = {param.name for param in op.params}
    for name, param in _OP_PARAMS.items():
        if given[name] is not None and name not in own:
            raise InputError(f"{op.name} has no {param.flag}", f"See tensorop {op.name} --help.")
    return op


def _shape_of(given: Given, op: Op) -> Shape:
    shape: Shape | None = _SHAPE.value(given["shape"])
    if shape is None:
        return (2, 32, 8, 8) if "group" in op.name else (8, 768)
    if min(shape, default=1) < 1:
        raise InputError(f"--shape {format_shape(shape)} holds no values", "Give sizes from 1 up.")
    return shape


def _op_flags(given: Given, op: Op, params: Record) -> list[str]:
    """As they were typed, but for a normalised shape, which fits only probes of one width."""
    words = []
    for param in (*op.params, LIKE):
        if (text := given[param.name]) is None:
            continue
        if param.name == "normalized_shape":
            words += ["--axis", str(params["axis"])]
        elif param.metavar:
            words += [param.flag, text]
        else:
            words.append(param.flag if text else f"--no-{param.flag[2:]}")
    return words


def _report(record: Record) -> Report:
    from rich.text import Text

    from tensorop_cli.cli.tables import table
    from tensorop_cli.cli.terminal import printable

    probes, op = record["probes"], OPS[record["op"]]
    count, first = plural(len(probes), "probe"), probes[0]
    yield printable(f"wrote {record['output']}: {count} of {op.name} in {record['dtype']}")
    yield ""
    rows = ([each["name"], format_shape(each["shape"]), each["purpose"]] for each in probes)
    yield table(("probe", "shape", "tests"), rows)
    if record["not_shown"]:
        yield Text(f"not shown by any of them: {', '.join(record['not_shown'])}")
    main, *others = op.outputs
    too = (
        f", with {format_list(others)} if you have {'them' if others[1:] else 'it'}"
        if others
        else ""
    )
    advice = (
        f"Run your kernel on each probe's {format_list(first['inputs'])}. Save its {main}{too}, "
        f"under the probe's name, as in {first['results']}{main}. Then check:"
    )
    yield ""
    yield Text(printable(advice))
    yield ""
    yield from (printable(each["command"]) for each in probes)


COMMAND = Command(
    make_parser(
        "probe",
        "Write inputs that tell the causes of a mismatch apart.",
        "layernorm --shape 32,768 --dtype f16 -o probes.h5",
        [
            argument("op", "OP", "The op that your kernel computes."),
            *map(option, (_SHAPE, _DTYPE, _AFFINE)),
            *(option(param, "The op's own flags") for param in (*_OP_PARAMS.values(), LIKE)),
            flag("-o --output", _OUTPUT.metavar, f"{_OUTPUT.help} Default: probes.h5.", "Output"),
            switch("-f --force", "Replace tensors that exist.", "Output"),
            option(_RESULTS, "Output"),
            *report_switches("Output"),
            option(MEMORY, "Running"),
        ],
    ),
    _run,
    _report,
)
