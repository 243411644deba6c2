"""`capture`: a trace of an ONNX Runtime run."""

import os
from typing import Any

from tensorop_cli.cli.parsing import (
    Command,
    Given,
    argument,
    flag,
    make_parser,
    report_switches,
    split_pairs,
    switch,
)
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.progress import Progress
from tensorop_cli.jobs.result import Result


def _run(given: Given, progress: Progress | None) -> Result[Any]:
    from tensorop_cli.tracing.job import run_capture

    if given["output"] is None:
        raise InputError("capture needs --output", "As in -o trace.h5.")
    inputs = split_pairs("--input", "NAME=REF", given["input"])
    model, output = map(os.path.expanduser, (given["model"], given["output"]))
    return run_capture(model, inputs, output, bool(given["force"]))


COMMAND = Command(
    make_parser(
        "capture",
        "Run an ONNX model, and record each node's inputs and outputs for audit.",
        "model.onnx --input input_ids=tokens.npy -o trace.h5",
        [
            argument("model", "MODEL", "An .onnx file."),
            flag("--input", "NAME=REF", "An input of the model. Repeatable.", many=True),
            flag("-o --output", "TRACE", "The .h5 file to write. Required."),
            switch("-f --force", "Replace a file that exists."),
            *report_switches(),
        ],
    ),
    _run,
)
