"""Whatever a reference does, its recording gives what the function itself gives in float64."""

import pytest
from following import passes_only_its_own_result

from tensorop_cli import InputError
from tensorop_cli.testing import assert_correct, check

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


def writes_through_views(x, y):
    out = x.clone()
    top, row = out[:2], out[1]
    top.mul_(y[:2])
    out[:, ::2] += row[::2].clone()
    out.t()[3].zero_()
    out[torch.tensor([0, 5])] = y[:2].exp()
    out[y > 1] = 7
    return out, row


def fills_rows_in_a_loop(x, y):
    out = torch.zeros(20, 8, dtype=x.dtype)
    for step in range(20):
        out[step] += x[step % 6] * y[step % 5]
        out[step // 2] -= out[step] / 3
    return out


def writes_to_out(x, y):
    out = torch.empty_like(x)
    torch.add(x, y, alpha=0.3, out=out)
    return out.unsqueeze_(0).clamp_(-1, 1)


def branches(x, y):
    return x / x.abs().max().item() if (x > 0).any() else y * int((y > 0).sum())


def calls_backward(x, y):
    x = x.requires_grad_()
    (F.softplus(x @ y.T) * y[:, :6]).sum().backward()
    return {"dx": x.grad}


def experts(x, y):
    weights, chosen = y[:, :4].softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert in range(4):
        tokens, slot = torch.where(chosen == expert)
        out.index_add_(0, tokens, F.silu(x[tokens] * (expert + 1)) * weights[tokens, slot, None])
    return out


def grouped(x, y):
    if x.dtype == torch.float64:  # PyTorch has no such kernel.
        return torch.cat([x[:2] @ y[:4].T, x[2:] @ y[2:].T])
    groups = torch.stack([y[:4].T, y[1:5].T, y[2:].T])
    return torch._grouped_mm(x, groups, torch.tensor([2, 2, 6], dtype=torch.int32))


def gradient_of(function):
    def backward(x, y):
        out = function(x.requires_grad_(), y.requires_grad_())
        return torch.autograd.grad(out, x, out.detach().cos())

    return backward


def image(x):
    return x.reshape(1, 2, 4, 6)


IN_PYTORCH = {
    "constants made in C++": lambda x, y: F.ctc_loss(
        x.log_softmax(-1)[:, None], torch.tensor([[1, 2]]), [6], [2]
    ),
    "compiled": torch.compile(lambda x, y: F.gelu(x) * y, backend="eager"),
    "transforms": torch.func.grad(lambda x, y: torch.vmap(torch.dot)(x.tanh(), y).square().sum()),
    "views": writes_through_views,
    "loop": fills_rows_in_a_loop,
    "out": writes_to_out,
    "branches": branches,
    "backward": calls_backward,
    "experts": experts,
    "grouped product": grouped,
    "strided": lambda x, y: (x * y).as_strided((3, 3), (2, 5), 1) + x.unfold(1, 3, 2)[0],
    "statistics": lambda x, y: (
        x.var(0),
        *torch.std_mean(y, 1),
        x.norm(3, 1),
        y.median(),
        x.prod(1),
    ),
    "einsum": lambda x, y: torch.einsum("ik,jk,jl->il", x, y, y),
    "fourier": lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y).conj()),
    "complex": lambda x, y: torch.complex(x, y).exp(),
    "solve": lambda x, y: torch.linalg.solve(x @ x.T + 8 * torch.eye(6), y),
    "scans": lambda x, y: (x.cumsum(1), y.logcumsumexp(0), x.sigmoid().cumprod(1), x.sort(1)),
    "resize": lambda x, y: F.interpolate(image(x), scale_factor=1.5, mode="bilinear"),
    "pools": lambda x, y: F.max_pool2d(image(x), 2) + F.avg_pool2d(image(y), 2),
    "norms": lambda x, y: (
        F.group_norm(image(x), 2) + F.instance_norm(image(y)) + F.rms_norm(image(x), (6,), eps=1e-6)
    ),
    "losses": lambda x, y: (
        F.mse_loss(x, y),
        F.huber_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    ),
    "activations": lambda x, y: (
        F.mish(x) + F.elu(y) + F.hardswish(x) + F.logsigmoid(y) + F.relu6(x) + F.glu(x).sum()
    ),
    "distances": lambda x, y: torch.cdist(x, y) + F.cosine_similarity(x, y) + F.normalize(x).sum(1),
    "lookups": lambda x, y: (
        F.embedding(torch.tensor([[1, 4]]), x) + y.gather(1, x.argsort(1))[:2] + x.tril(1)[:2]
    ),
    "transposed convolution": lambda x, y: F.conv_transpose2d(
        image(x), y.reshape(2, 4, 2, 3), stride=2
    ),
    "convolution's gradient": gradient_of(
        lambda x, y: F.conv2d(image(x), y.reshape(4, 2, 2, 3)).relu()
    ),
    "pool's gradient": gradient_of(lambda x, y: F.max_pool2d(image(x * y), 2) + x.amax()),
    "attention's gradient": gradient_of(
        lambda x, y: F.scaled_dot_product_attention(x[None], y[None], x[None], is_causal=True)
    ),
    "lookup's gradient": gradient_of(
        lambda x, y: F.embedding(torch.tensor([1, 1, 3]), x)[:, 2:] * x[:3, :6]
    ),
}


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_a_function_passes_its_own_result_and_no_other(name):
    passes_only_its_own_result(IN_PYTORCH[name], torch.tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
        lambda: nn.LSTM(8, 5),
    ],
)
def test_a_module_is_a_reference_and_is_left_as_it_was(make):
    torch.manual_seed(0)
    module, x = make(), torch.randn(3, 6, 8)
    got = module(x)
    before = {name: each.clone() for name, each in module.state_dict().items()}
    assert_correct(module, x, got=got)
    assert not check(module, x + 1e-3 * x.flip(2), got=got)
    assert all(torch.equal(each, before[name]) for name, each in module.state_dict().items())


def test_the_callers_inputs_gradients_and_random_state_are_left_alone():
    weight, x = torch.randn(8, requires_grad=True), torch.randn(4, 8)

    def reference(x):
        torch.rand(3)
        (x.mul_(2) * weight).sum().backward()
        return weight.grad

    weight.grad = got = 2 * x.sum(0)
    before, state = (x.clone(), got.clone()), torch.get_rng_state()
    assert_correct(reference, x, got=got)
    assert weight.grad is got
    assert torch.equal(x, before[0])
    assert torch.equal(got, before[1])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_it_works_in_the_callers_mode(mode):
    layer, x = nn.Linear(16, 8), torch.randn(5, 16)
    with mode():
        assert_correct(lambda x: layer(x).softmax(-1), x, got=layer(x).softmax(-1))
        assert not check(lambda x: layer(x).softmax(-1), x, got=layer(x).softmax(0))


@torch.library.custom_op("tensorop_tests::in_float32", mutates_args=())
def in_float32(x: torch.Tensor) -> torch.Tensor:
    return x.float().sin()


@torch.library.custom_op("tensorop_tests::fill", mutates_args=("out",))
def fill(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x)


def fills(x):
    out = torch.zeros_like(x)
    fill(x, out)
    return out


@pytest.mark.parametrize(
    ("reference", "x", "words"),
    [
        (lambda x: in_float32(x), torch.zeros(9), "cannot be run in float64"),
        (fills, torch.zeros(9), "writes to its arguments"),
        (lambda x: F.dropout(x), torch.zeros(9), "random numbers"),
        (lambda x: torch.from_numpy(x.numpy()), torch.zeros(9), "outside PyTorch"),
        (lambda x: torch.tensor(x.tolist()), torch.zeros(99), "Python's floats"),
        (lambda x: x.nothing, torch.zeros(9), "raised AttributeError"),
    ],
)
def test_what_cannot_be_followed_is_an_error_that_names_the_line(reference, x, words):
    with pytest.raises(InputError, match=r"line \d+ of test_following_pytorch.py, `") as raised:
        check(reference, x, got=x)
    assert words in str(raised.value)
