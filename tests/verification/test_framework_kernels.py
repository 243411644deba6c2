"""`verify` on PyTorch's and JAX's kernels. docs/testing.md has what their source confirms."""

import pytest
from framework_kernels import jax_kernels, torch_kernels

from tensorop_cli import InputError
from tensorop_cli.ops import OPS
from tensorop_cli.testing import verify
from tensorop_cli.verification import trials

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(trials, "WIDTHS", [1, 33])
    monkeypatch.setattr(trials, "MANY_ROWS", 100)


@pytest.mark.parametrize("op", [name for name in OPS if name in torch_kernels()])
def test_pytorch_is_sound_in_float32(op):
    # Its instance_norm refuses a single pixel with a ValueError.
    declines = [ValueError] * (op == "instancenorm")
    kernel = torch_kernels()[op]
    verify(op, kernel, framework="torch", dtypes=[torch.float32], declines=declines).assert_match()


def test_outputs_that_update_an_input_are_checked():
    def biased(x, running_mean, running_var, momentum):
        axes = [0, *range(2, x.dim())]
        running_mean.lerp_(x.mean(axes), momentum)
        running_var.lerp_(x.var(axes, correction=0), momentum)
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    report = verify(
        "batchnorm", biased, framework="torch", dtypes=["f32"], training=True, widths=[12]
    )
    assert list(report.record["findings"][0]["check"]) == ["running_var"]


def test_a_kernel_may_take_saved_statistics_and_a_residual():
    def backward(x, dy, residual, dsum, rstd):
        normal = (x + residual) * rstd[..., None]
        return (dy - normal * (dy * normal).mean(-1, keepdim=True)) * rstd[..., None] + dsum

    verify("rmsnorm-backward", backward, framework="torch", dtypes=["f32"]).assert_match()


def test_jax_standardize_has_a_one_pass_variance():
    pytest.importorskip("jax")
    kernel = jax_kernels()["layernorm"]
    report = verify("layernorm", kernel, framework="jax", dtypes=["f32"], widths=[64])
    assert report.causes[0].id == "one-pass-variance"
    with pytest.raises(InputError, match="turns float64 into float32"):
        verify("layernorm", kernel, framework="jax", dtypes=["f64"])
