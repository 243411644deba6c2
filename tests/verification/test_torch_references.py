"""`verify` with references in PyTorch, on faults that need a special shape or value."""

import numpy as np
import pytest

from tensorop_cli import InputError
from tensorop_cli.testing import verify
from tensorop_cli.verification import reference_trials, shapes, values

torch = pytest.importorskip("torch")
F = torch.nn.functional

import reference_kernels as kernels  # noqa: E402

ROWS = {"x": "m n"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(shapes, "EDGES", [130])
    monkeypatch.setattr(shapes.Axes, "together", lambda *_: [])
    monkeypatch.setattr(reference_trials, "MORE_EDGES", [])
    monkeypatch.setattr(reference_trials, "views_of", lambda *_: [])


@pytest.fixture
def only_values(monkeypatch):
    return lambda *names: monkeypatch.setattr(
        reference_trials, "HARD_VALUES", {name: values.HARD_VALUES[name] for name in names}
    )


def hunt(reference, kernel, inputs, **more):
    return verify(reference, kernel, inputs=inputs, **{"dtypes": ["bf16"], "isolate": False} | more)


def cause(report):
    return report.causes[0].id, report.causes[0].source.text


def test_a_compiled_function_takes_its_inputs_in_the_order_of_the_references_parameters():
    assert hunt(kernels.matmul, torch.matmul, {"b": "k n", "a": "m k"}).match


def test_a_reference_in_numpy_judges_a_kernel_in_pytorch(only_values):
    only_values()
    reference, more = lambda x: np.maximum(x, 0), {"framework": "torch", "dtypes": ["f16"]}
    assert hunt(reference, F.relu, ROWS, **more).match
    assert not hunt(reference, F.softplus, ROWS, **more).match


def test_a_module_is_tried_in_the_dtypes_and_sizes_that_it_takes(only_values):
    only_values()
    layer = torch.nn.Linear(20, 8)
    report = hunt(layer, lambda x: x @ layer.weight.T + layer.bias, {"x": "m 20"}, dtypes=None)
    assert report.match and {each["dtype"] for each in report.record["tried"]} == {"float32"}
    assert "bfloat16: the reference raised" in str(report)
    with pytest.raises(InputError, match=r"in float32 with m=\d+ n=\d+, the reference raised"):
        hunt(layer, layer, ROWS, dtypes=["f32"])


def test_heads_in_groups_show_a_wrong_pairing(only_values):
    only_values()
    inputs = {"q": "1 (h g) 4 8", "k": "1 h 6 8", "v": "1 h 6 8"}
    kernel = kernels.with_fault(kernels.flash, "tiled")
    found, line = cause(hunt(kernels.causal_attention, kernel, inputs))
    assert found == "wrong-pairing" and "repeat_interleave" in line


def test_large_values_overflow_a_tanh_made_of_exp(only_values):
    only_values("larger")
    kernel, expected, text = kernels.gelu_by_hand.faulty["overflow"]
    found, line = cause(hunt(kernels.gelu_by_hand, kernel, ROWS))
    assert found == expected and text in line


def test_a_masked_vocabulary_spares_the_targets_and_shows_an_unguarded_maximum(only_values):
    def reference(x, target):
        return F.cross_entropy(x, target)

    def kernel(x, target):
        by_block = [part.exp().sum(-1).log() for part in x.split(256, -1)]
        first = x[:, :256]
        by_block[0] = by_block[0] + (first - first.amax(-1, keepdim=True)).amax(-1)
        return (torch.stack(by_block).logsumexp(0) - x[torch.arange(len(x)), target]).mean()

    only_values()
    inputs = {"x": "16 v", "target": "16 @int64 0..v"}
    report = hunt(reference, kernel, inputs, dtypes=["f32"])
    assert report.causes[0].id == "not-finite"
    assert report.record["findings"][0]["found_on"] == "f32 values masked v=2056"


def test_gradients_by_autograd_on_both_sides(only_values):
    only_values("large")
    reference, inputs = kernels.gradients(F.silu, 1), {"x": "m 8", "dy": "m 8"}
    assert hunt(reference, kernels.gradients(lambda x: x * x.sigmoid(), 1), inputs, dtypes=["f32"])
    assert not hunt(reference, kernels.gradients(F.gelu, 1), inputs, dtypes=["f32"])
