"""What the limit on drift makes of single rows and of indices."""

import pytest
from small_models import torch

from tensorop_cli import InputError
from tensorop_cli.testing import audit, capture

nn = torch.nn


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def first_fault(folder, x, reference, port):
    for functions, name in (reference, "reference.h5"), (port, "port.h5"):
        with capture(model := nn.Sequential(*map(Applying, functions)), folder / name):
            model(x)
    found = audit(folder / "port.h5", folder / "reference.h5").record["first_fault"]
    return found and found["layer"]


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def rounded(x):
    return x.bfloat16().float()


@pytest.mark.parametrize(("rows", "error", "layer"), [(1, 0.15, None), (1, 2, "2"), (64, 0.1, "2")])
def test_one_row_may_drift_as_far_as_the_worst_before_it_explains(tmp_path, rows, error, layer):
    def spoiling(rows, error):
        return lambda x: rounded(x * (1 + error * (torch.arange(64) < rows)[:, None]))

    def growing(x):
        return x * (1 + 3 * (torch.arange(64) == 0)[:, None])

    reference = [torch.clone, torch.clone, growing]
    port = [rounded, spoiling(1, 0.03), lambda x: spoiling(rows, error)(growing(x))]
    assert first_fault(tmp_path, seeded(64, 32), reference, port) == layer


def test_a_relu_may_leave_little_of_a_row_but_its_errors(tmp_path):
    x = seeded(256, 64)
    x[0, :32], x[0, 32:] = -100, 1
    noise = 0.6 * seeded(64) * (torch.arange(256) == 0)[:, None]
    reference = [torch.clone, torch.clone, torch.relu]
    port = [torch.Tensor.bfloat16, lambda x: (x + noise).bfloat16(), torch.relu]
    assert first_fault(tmp_path, x, reference, port) is None
    port[2] = lambda x: (x.relu() + 2 * noise).bfloat16()
    assert first_fault(tmp_path, x, reference, port) == "2"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("experts", "chosen"), [(8, 2), (128, 8)])
@pytest.mark.parametrize("tokens", [8, 256])
def test_near_ties_in_a_router_are_no_fault(tmp_path, dtype, experts, chosen, tokens):
    def route(x):
        return x.topk(chosen).indices

    reference, port = [torch.clone, route], [lambda x: x.to(dtype), route]
    assert first_fault(tmp_path, seeded(tokens, experts), reference, port) is None


def test_more_wrong_indices_than_ties_explain_are_a_fault(tmp_path):
    reference = [torch.clone, lambda x: x.topk(2).indices]
    port = [torch.Tensor.half, lambda x: x[:, :-1].topk(2).indices]
    assert first_fault(tmp_path, seeded(256, 10), reference, port) == "1"


@pytest.mark.filterwarnings("error")
def test_values_where_the_reference_is_all_zeros_are_a_fault(tmp_path):
    assert first_fault(tmp_path, seeded(8, 4), [torch.zeros_like], [torch.clone]) == "0"


def test_layers_whose_outputs_were_not_recorded_are_refused(tmp_path):
    with pytest.raises(InputError, match="no layer has an output in both"):
        first_fault(tmp_path, seeded(8, 4), [torch.clone], [torch.Tensor.to_sparse])


@pytest.mark.parametrize(
    ("shape", "part", "factor"),
    [
        ((1, 4096, 32), (0, -1), 0),
        ((1, 4096, 32), (0, 99), 1.3),
        ((1, 8192, 32), (0, 7, slice(8)), 0),
        ((1, 4, 2048, 16), (0, 2, 1000), -1),
        ((1, 16, 8192), (..., 5000), 0),
        ((1, 64, 2048), (..., -1), 1.5),
        ((1, 4096, 4, 4), (0, -1), 0),
    ],
)
def test_one_wrong_token_head_or_channel_of_many_is_a_fault(tmp_path, shape, part, factor):
    def spoiled(x):
        x = x.clone()
        x[part] *= factor
        return x

    x, reference = seeded(*shape), [torch.clone, torch.clone]
    assert first_fault(tmp_path, x, reference, [torch.Tensor.bfloat16, spoiled]) == "1"
    assert first_fault(tmp_path, x, reference, [torch.Tensor.bfloat16, torch.clone]) is None


def test_a_near_tie_among_experts_is_no_fault(tmp_path):
    from small_llama import captured, port_of, random_model

    model = random_model("mixtral", num_local_experts=8)
    tokens = torch.randint(99, (1, 64))
    port = captured(tmp_path / "port.h5", port_of(model, torch.bfloat16), tokens)
    audit(port, captured(tmp_path / "reference.h5", model, tokens)).assert_match()


def test_a_norm_may_compute_in_float32_in_a_float64_port(tmp_path):
    from small_llama import captured, llama, port_of

    port = captured(tmp_path / "port.h5", port_of(llama(), torch.float64))
    audit(port, captured(tmp_path / "reference.h5", llama())).assert_match()
    audit(port).assert_match()
