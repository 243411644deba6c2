"""A kernel's tests, to copy: put in your own reference and kernel, and run pytest."""

import pytest
import torch

from tensorop_cli.testing import assert_correct, verify

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def reference(gate, up):
    return torch.nn.functional.silu(gate.float()).mul(up.float()).to(gate.dtype)


def my_swiglu(gate, up):
    wide = gate.float()
    return (wide * up.float() / (1 + torch.exp(-wide))).to(gate.dtype)


def my_rmsnorm(x, weight, eps):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * rstd).to(x.dtype) * weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_one_input(dtype):
    torch.manual_seed(0)
    gate, up = torch.randn(2, 32, 768, dtype=dtype, device=DEVICE)
    assert_correct(reference, gate, up, got=my_swiglu(gate, up))


def test_the_inputs_that_kernels_get_wrong():
    axes = {"gate": "rows width", "up": "rows width"}
    options = {"framework": "torch", "dtypes": ["bf16"], "device": DEVICE}
    verify(reference, my_swiglu, inputs=axes, **options).assert_match()


def test_an_op_that_tensorop_has_needs_no_reference():
    verify("rmsnorm", my_rmsnorm, framework="torch", dtypes=["bf16"], device=DEVICE).assert_match()
