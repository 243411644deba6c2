"""Padded batches, whose padding each kernel fills in its own way."""

import pytest
from small_models import torch

from tensorop_cli.testing import audit, capture

nn = torch.nn
MASK = torch.arange(9) >= torch.tensor([[0], [4]])


class Spoiling(nn.Module):
    """Takes the last 7 positions, as if the first 2 were in a cache."""

    def __init__(self, arrange, spoiled=None):
        super().__init__()
        self.arrange, self.spoiled, self.last = arrange, spoiled, nn.Tanh()

    def forward(self, x, attention_mask):
        x = x.clone()
        if self.spoiled:
            x[self.spoiled] = torch.nan
        return self.last(self.arrange(x))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.flatten(0, 1),
        lambda x: x.transpose(0, 1),
        lambda x: x.unflatten(2, (3, 4)).transpose(1, 2),
    ],
)
@pytest.mark.parametrize("mask", [MASK, MASK.long(), MASK.float().log()])
def test_only_padding_may_differ(tmp_path, arrange, mask):
    x, paths = torch.randn(2, 7, 12), [tmp_path / f"{n}.h5" for n in range(3)]
    for path, spoiled in zip(paths, [None, (1, slice(2)), (1, 2)], strict=True):
        with capture(model := Spoiling(arrange, spoiled), path):
            model(x, mask)
    assert audit(paths[1], paths[0]).match
    assert not audit(paths[2], paths[0]).match


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("eps", "faults"), [(1e-5, []), (0.1, ["layers.1.norm2"])])
@pytest.mark.parametrize("nests", [True, False])
def test_an_encoder_that_packs_its_batch_is_recorded(tmp_path, nests, eps, faults):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 9, 16)
    reference = nn.TransformerEncoder(layer, 2).eval()
    port = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nests).eval()
    port.layers[1].norm2.eps = eps
    for model, name in (reference, "reference.h5"), (port, "port.h5"):
        with torch.no_grad(), capture(model, tmp_path / name):
            model(x, src_key_padding_mask=~MASK.flip(1))
    layers = audit(tmp_path / "port.h5", tmp_path / "reference.h5").record["layers"]
    assert [each["layer"] for each in layers if each["verdict"] in ("fault", "unpaired")] == faults
    assert sum(each["op"] == "layernorm" for each in layers) == 4


class Masking(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill, self.softmax = fill, nn.Softmax(-1)

    def forward(self, x):
        return self.softmax(x + torch.full_like(x, self.fill).triu(1))


def audit_of_fills(tmp_path, port, reference):
    x, paths = torch.randn(9, 9), (tmp_path / "port.h5", tmp_path / "reference.h5")
    for path, fill in zip(paths, (port, reference), strict=True):
        with capture(model := Masking(fill), path):
            model(x)
    return audit(*paths)


@pytest.mark.parametrize(
    ("port", "reference"), [(-1e4, -torch.inf), (-1e9, -1e4), (-5e4, torch.finfo().min)]
)
def test_masks_may_use_different_values(tmp_path, port, reference):
    assert audit_of_fills(tmp_path, port, reference).match


@pytest.mark.parametrize(
    ("port", "reference", "fix"), [(0, -torch.inf, "a mask"), (-torch.inf, -7e4, "an overflow")]
)
def test_an_infinity_on_one_side(tmp_path, port, reference, fix):
    assert f"look for {fix}" in str(audit_of_fills(tmp_path, port, reference))
