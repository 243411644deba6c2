"""`like="torch"` against PyTorch itself."""

import math

import numpy as np
import pytest
from op_support import assert_near_peer, bits, call, normal, outputs_of

torch = pytest.importorskip("torch")
F = torch.nn.functional

both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_matches(result, tensors):
    outputs = outputs_of(result)
    for (name, got), want in zip(outputs.items(), tensors, strict=True):
        assert_near_peer(got, want.detach().numpy(), name)


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


@both_widths
@pytest.mark.parametrize("trailing", [(9,), (4, 9), (3, 4, 9)])
def test_layernorm(dtype, trailing):
    x, dy = (normal(3, 4, 9, dtype=dtype, seed=seed) for seed in (0, 1))
    weight, bias = (normal(*trailing, dtype=dtype, seed=seed) for seed in (2, 3))
    inputs = leaves(x, weight, bias)
    y, mean, rstd = torch.native_layer_norm(inputs[0], trailing, *inputs[1:], 1e-5)
    flags = {"weight": weight, "normalized_shape": trailing, "like": "torch"}
    assert_matches(call("layernorm", x, bias=bias, **flags), (y, mean, rstd))
    gradients = torch.autograd.grad(y, inputs, torch.tensor(dy))
    for saved in ({}, {"mean": mean.detach().numpy(), "rstd": rstd.detach().numpy()}):
        assert_matches(call("layernorm_backward", x, dy=dy, **saved, **flags), gradients)


@both_widths
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_groupnorm(dtype, groups):
    x, dy = (normal(2, 6, 3, 5, dtype=dtype, seed=seed) for seed in (0, 1))
    weight, bias = (normal(6, dtype=dtype, seed=seed) for seed in (2, 3))
    inputs = leaves(x, weight, bias)
    y, mean, rstd = torch.native_group_norm(*inputs, 2, 6, 15, groups, 1e-5)
    flags = {"weight": weight, "groups": groups, "like": "torch"}
    assert_matches(call("groupnorm", x, bias=bias, **flags), (y, mean, rstd))
    gradients = torch.autograd.grad(y, inputs, torch.tensor(dy))
    for saved in ({}, {"mean": mean.detach().numpy(), "rstd": rstd.detach().numpy()}):
        assert_matches(call("groupnorm_backward", x, dy=dy, **saved, **flags), gradients)


@both_widths
@pytest.mark.parametrize("trailing", [(9,), (4, 9)])
def test_rmsnorm_with_its_default_eps(dtype, trailing):
    x, dy = (normal(3, 4, 9, dtype=dtype, seed=seed) for seed in (0, 1))
    x *= np.sqrt(np.finfo(dtype).eps)  # so that eps matters
    weight = normal(*trailing, dtype=dtype, seed=2)
    inputs = leaves(x, weight)
    y = F.rms_norm(inputs[0], trailing, inputs[1])
    flags = {"weight": weight, "normalized_shape": trailing, "like": "torch"}
    assert_matches(call("rmsnorm", x, **flags).y, [y])
    gradients = torch.autograd.grad(y, inputs, torch.tensor(dy))
    assert_matches(call("rmsnorm_backward", x, dy=dy, **flags), gradients)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rmsnorm_default_eps_in_half_precision(dtype):
    # The mean square is 2^-20: float32's epsilon lowers y by 6%, and a half's by 97% or more.
    x = torch.full((1, 8), 2.0**-10, dtype=getattr(torch, dtype))
    got = call("rmsnorm", x.float().numpy().astype(dtype), like="torch").y
    np.testing.assert_allclose(got.astype(np.float32), F.rms_norm(x, (8,)).float(), rtol=2**-7)


@pytest.mark.parametrize("p", [0, 1, 2, 3, 0.5, -1, -2.5, math.inf, -math.inf])
def test_norm(p):
    x = normal(3, 4, 5)
    x[1, 2, 3] = 0
    for flags in ({}, {"dim": 1}, {"dim": (0, 2)}, {"dim": -1, "keepdim": True}):
        want = torch.linalg.vector_norm(torch.tensor(x), p, **flags)
        ours = {name.replace("keepdim", "keepdims"): value for name, value in flags.items()}
        assert_matches(call("norm", x, p=p, like="torch", **ours), [want])


@pytest.mark.parametrize("to", [(-1, 4), (2, -1, -1), (2, 3, 5), (-1, 3, 1), (4, 4), (3,)])
def test_expand(to):
    x = normal(3, 1)
    try:
        want = torch.tensor(x).expand(to).numpy()
    except RuntimeError:
        with pytest.raises(ValueError, match="3"):
            call("broadcast", x, to=to, like="torch")
    else:
        assert bits(call("broadcast", x, to=to, like="torch")) == bits(want)


@pytest.mark.parametrize("to", [(24,), (4, 6), (2, 2, 6), (4, 3, 2), (12, 2), (4, 1, 3, 2, 1)])
@pytest.mark.parametrize("dims", [(0, 1, 2), (1, 0, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)])
def test_view_verdicts(cli, dims, to):
    x = torch.empty(2, 3, 4).permute(dims)
    outcome = cli(
        "reshape", f"f32{list(x.shape)}:{x.stride()}", "--to", to, "--copy", "never", "-q"
    )
    try:
        x.view(to)
    except RuntimeError:
        assert outcome.code == 1, outcome.stderr
    else:
        assert outcome.code == 0, outcome.stderr
