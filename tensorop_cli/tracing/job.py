"""`capture`, from its job to its result."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.engine.settings import DEFAULT_MEMORY
from tensorop_cli.jobs.job import with_values
from tensorop_cli.jobs.result import Result, result
from tensorop_cli.store.reader import Reader


class Captured(NamedTuple):
    model: str
    output: str
    calls: int
    bytes: int


def run_capture(
    model: str, inputs: Mapping[str, str], output: str, force: bool
) -> Result[Captured]:
    if not output.endswith((".h5", ".hdf5")):
        raise InputError(f"a trace is an HDF5 file, and {output} is not named so", "End it in .h5.")
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} already exists", "Pass --force to replace it.")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        hint = "Install it with: pip install 'tensorop-cli[onnx]'"
        raise MachineError("capture needs ONNX Runtime", hint)
    from tensorop_cli.tracing.onnx import record_onnx

    with Reader(DEFAULT_MEMORY) as reader:
        opened = {name: reader.open(ref) for name, ref in inputs.items()}
        if os.path.exists(output) and any(
            each.path and os.path.samefile(each.path, output) for each in opened.values()
        ):
            raise InputError(
                f"{output} holds an input, and would be replaced", "Name another file."
            )
        calls = record_onnx(model, {n: with_values(each) for n, each in opened.items()}, output)
    warnings = [text for each in opened.values() for text in each.warnings]
    return result("capture", Captured(model, output, calls, os.path.getsize(output)), warnings)
