"""Every registered op passes its own `--check` on each of its samples, and a wrong dump fails."""

import shlex
from functools import partial

import numpy as np
import pytest

from tensorop_cli.core.params import flag_words
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.jobs.selftest import SAMPLE_CALLS
from tensorop_cli.ops import OPS
from tensorop_cli.tensors.memory import array_tensor

TINY = "48KiB"
"""A tile then has under a hundred elements, so only one sample of each op is tried."""
EXPLAINED_IN_TINY = ("groupnorm", "layernorm-backward", "norm", "softmax", "matmul")
"""Seeking a cause in such tiles is slow, so one op of each family does it."""
SMALL_ERRORS = {"bf16": 2.0**-3, "f32": 1e-4}


def sample_of(op, dtype):
    calls = (call for call in SAMPLE_CALLS if call.op is op and call.dtype.short == dtype)
    return min(calls, key=lambda call: abs(np.prod(call.sample.shape) - 2000))


IN_TINY_TILES = [sample_of(op, dtype) for op in OPS.values() for dtype in ("bf16", "f64")]


def outputs_and_verdicts(call, memory=None, change=lambda tensor: tensor, explains=True):
    job = call.job(Settings.read({"memory": memory, "threads": 1}))
    outputs = run_op(job).found.outcome.tensors
    dumps = tuple((name, change(tensor)) for name, tensor in outputs.items())
    checks = run_op(job._replace(checks=dumps, explains=explains)).found.checks
    return outputs, {name: each.verdict for name, each in checks.items()}


def one_value_changed(share, tensor):
    """The largest value, by a share of itself that only a tight bound would catch."""
    dtype, carried = tensor.layout.dtype, tensor.load()
    values = dtype.widened(carried)
    at = np.nan_to_num(np.abs(values), posinf=0).argmax()
    values.flat[at] *= 1 - share
    dtype.round_into(carried, values)
    return array_tensor(carried, dtype)


@pytest.mark.parametrize(
    ("call", "memory"),
    [*((call, None) for call in SAMPLE_CALLS), *((call, TINY) for call in IN_TINY_TILES)],
    ids=str,
)
def test_its_own_outputs_match(call, memory):
    outputs, verdicts = outputs_and_verdicts(call, memory)
    assert list(verdicts) == list(outputs)
    assert {name: each.causes for name, each in verdicts.items() if not each.match} == {}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("dtype", "memory"), [("f32", None), ("bf16", TINY)])
@pytest.mark.parametrize("op", OPS)
def test_one_wrong_value_is_found_in_each_output(op, dtype, memory):
    call = sample_of(OPS[op], dtype)
    change = partial(one_value_changed, SMALL_ERRORS[dtype])
    _, verdicts = outputs_and_verdicts(call, memory, change, not memory or op in EXPLAINED_IN_TINY)
    assert {each.figures.mismatches for each in verdicts.values()} == {1}


@pytest.mark.parametrize("op", OPS)
def test_it_has_probes_and_passes_on_them(cli, op):
    sample = OPS[op].samples[0]
    flags = [word for name, value in sample.params.items() for word in flag_words(name, value)]
    further = [side.name for side in OPS[op].inputs if side.on_request]
    flags += ["--with", ",".join(further)] * bool(further)
    shape = ",".join(map(str, sample.shape))
    for probe in cli("probe", op, "--shape", shape, *flags, "--json").record["probes"]:
        *words, _, results = shlex.split(probe["command"])[1:]
        assert cli(*words, "-o", results).code == 0
        assert cli(*words, "--check", results).code == 0
