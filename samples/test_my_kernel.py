"""A kernel's tests, to copy: put your kernel in place of `my_rmsnorm`, and run pytest."""

import pytest
import torch

from tensorop_cli.testing import assert_correct, verify

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def my_rmsnorm(x, weight, eps):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * rstd).to(x.dtype) * weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_one_input(dtype):
    torch.manual_seed(0)
    x = torch.randn(32, 768, dtype=dtype, device=DEVICE)
    weight = torch.randn(768, dtype=dtype, device=DEVICE)
    assert_correct("rmsnorm", x, weight=weight, eps=1e-6, got=my_rmsnorm(x, weight, 1e-6))


def test_the_inputs_that_kernels_get_wrong():
    report = verify("rmsnorm", my_rmsnorm, framework="torch", dtypes=["bf16"], device=DEVICE)
    report.assert_match()
