"""An op's closed-form bound and the simulated noise of its formula give the same verdicts."""

import numpy as np
import pytest
import staged_kernels as staged
from device_kernels import BF16, F16, F32
from trials import VISIBLE

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.api.references import ReferenceVerdict, call_of, outputs_in
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.checking import check_job
from tensorop_cli.jobs.run_op import run_op
from tensorop_cli.ops import find_op
from tensorop_cli.ops.normalise.check import formulas as norms
from tensorop_cli.ops.pnorm import formulas as pnorms
from tensorop_cli.ops.softmax.check import formulas as softmaxes
from tensorop_cli.ops.step import Step

FORMULAS = {
    "layernorm": lambda **given: norms.forward(eps=1e-5, centres=True, **given)["y"],
    "rmsnorm": lambda **given: norms.forward(eps=1e-5, centres=False, **given)["y"],
    "layernorm-backward": lambda **given: norms.backward(eps=1e-5, centres=True, **given)["dx"],
    "rmsnorm-backward": lambda **given: norms.backward(eps=1e-5, centres=False, **given)["dx"],
    "softmax": lambda x: softmaxes.softmax(x, 1.0)["y"],
    "logsoftmax": lambda x: softmaxes.logsoftmax(x, 1.0)["y"],
    "softmax-backward": lambda x, dy: softmaxes.softmax_backward(x, dy, 1.0)["y"],
    "logsoftmax-backward": lambda x, dy: softmaxes.logsoftmax_backward(x, dy, 1.0)["y"],
    "normalize": lambda x: pnorms.normalize(x, 1e-12, p=2)["y"],
}
ROWWISE_FAULTS = [name for name, each in staged.FAULTS.items() if not each.output]


def by_the_bound(op, tensors, name, got):
    inputs = {key: as_tensor(key, each) for key, each in tensors.items()}
    step = Step.read(find_op(op), {key: each for key, each in tensors.items() if key != "x"})
    job = check_job(step, inputs, {name: as_tensor(name, got)}, Settings.read({}), Tolerance())
    return run_op(job._replace(explains=False)).status == "ok"


def by_the_noise(op, tensors, got):
    def in_float32(**given):
        return FORMULAS[op](**{name: each.astype(F32) for name, each in given.items()})

    program = (call := call_of(in_float32, (), tensors)).record()
    return ReferenceVerdict(call, program, outputs_in(got, program), None, Tolerance()).match


def verdicts(rng, op, dtype, fault=None):
    """With the largest error, in roundings of the largest value."""
    problem = staged.problem(rng, op, dtype, widths=(96, 256), rows=(5, 13))
    with np.errstate(all="ignore"):
        steps = staged.Steps(**fault.make(rng, problem)) if fault else staged.Steps()
        (name, got), (_, sound) = (
            next(iter(staged.run(problem, each).items())) for each in (steps, staged.Steps())
        )
    error = np.nan_to_num(np.abs(got.astype(float) - sound.astype(float)), nan=np.inf).max()
    size = error / np.abs(sound.astype(float)).max() / staged.ROUNDINGS[dtype]
    return (
        by_the_bound(op, problem.tensors, name, got),
        by_the_noise(op, problem.tensors, got),
        size,
    )


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_both_pass_a_sound_kernel(dtype):
    rng = np.random.default_rng(0)
    assert [op for op in FORMULAS if verdicts(rng, op, dtype) != (True, True, 0)] == []


@pytest.mark.parametrize("name", ROWWISE_FAULTS)
def test_both_fail_a_fault(name):
    rng, fault = np.random.default_rng(1), staged.FAULTS[name]
    ops = [op for op in fault.ops if op in FORMULAS]
    found = [verdicts(rng, staged.pick(rng, *ops), dtype, fault) for dtype in (F32, F16, BF16)]
    assert {each[:2] for each in found if each[2] > VISIBLE} == {(False, False)}
