"""What a run ends with must be there, in the reference's shape, and finite."""

import numpy as np
import pytest
from small_models import Decoder, built, setting, torch, traced

from tensorop_cli import InputError
from tensorop_cli.testing import audit, capture

nn = torch.nn


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("reference") / "reference.h5")


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port.h5"


def faults(report):
    return {e["layer"]: e["causes"][0]["id"] for e in report.record["layers"] if e["causes"]}


def giving(layer, change):
    def plant(model):
        right = model.get_submodule(layer).forward
        setting(layer, forward=lambda *given: change(right(*given)))(model)

    return plant


@pytest.mark.parametrize(
    ("layer", "change", "cause"),
    [
        ("head", lambda y: y[..., :-1], "wrong-shape"),
        ("head", lambda y: y[:, 1:], "wrong-shape"),
        ("head", lambda y: y[:, :0], "wrong-shape"),
        ("head", lambda y: y.repeat(2, 1, 1), "wrong-shape"),
        ("head", lambda y: y.mT, "wrong-shape"),
        ("head", lambda y: y.long(), "wrong-shape"),
        ("head", lambda y: y[:, :1], "unknown"),
        ("head", lambda y: None, "output-missing"),
        ("", lambda y: None, "output-missing"),
        ("", lambda y: {}, "output-missing"),
        ("", lambda y: y["logits"][..., 1:], "wrong-shape"),
        ("", lambda y: y["logits"].numpy() * 2, "wrong-scale"),
    ],
)
def test_a_wrong_result_is_blamed_on_its_maker(reference, port, layer, change, cause):
    assert faults(audit(traced(port, change=giving(layer, change)), reference)) == {layer: cause}


class Logits:
    def __init__(self, y):
        self.logits = y["logits"]


def padded_and_cut(model):
    giving("head", lambda y: nn.functional.pad(y, (0, 14)))(model)
    giving("", lambda y: y["logits"][..., :50])(model)


@pytest.mark.parametrize(
    "change",
    [
        padded_and_cut,
        giving("head", lambda y: y[:, -1:]),
        giving("", Logits),
        giving("", lambda y: y["logits"].tolist()),
        giving("", lambda y: (y["logits"].sum(), y["logits"])),
    ],
)
def test_a_right_result_may_take_another_form(reference, port, change):
    report = audit(traced(port, change=change), reference)
    assert report.match, report


def test_the_last_layer_that_was_recorded_stands_for_the_model(reference, port, tmp_path):
    cut = giving("head", lambda y: y[..., :-1])
    assert audit(traced(port, layers=nn.Linear), reference).match
    assert faults(audit(traced(port, change=cut, layers=nn.Linear), reference)) == {
        "head": "wrong-shape"
    }
    model, tokens = built(Decoder), Decoder.sample()
    np.savez(tmp_path / "d.npz", embed=model.embed(tokens), head=model(tokens)["logits"][..., 1:])
    assert faults(audit(tmp_path / "d.npz", reference)) == {"head": "wrong-shape"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y, z: y, "output-missing"),
        (lambda y, z: (y, None), "output-missing"),
        (lambda y, z: (y, z[:, 1:]), "wrong-shape"),
        (lambda y, z: (z, y), "wrong-shape"),
        (lambda y, z: {"a": y, "b": z[:, 1:]}, "wrong-shape"),
        (lambda y, z: {"a": y, "b": z + 9}, "unknown"),
        (lambda y, z: {"a": y, "b": z}, None),
        (lambda y, z: (y, z, z.sum()), None),
        (lambda y, z: (z.sum(), y, z), None),
    ],
)
def test_every_output_of_the_model_counts(tmp_path, port, change, cause):
    def pair(change):
        return giving("", lambda y: change(y["logits"], y["logits"].sum(-1)))

    kept = ["", "head"]
    reference = traced(tmp_path / "reference.h5", change=pair(lambda *both: both), layers=kept)
    report = audit(traced(port, change=pair(change), layers=kept), reference)
    assert faults(report) == ({"": cause} if cause else {})


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        ("embed", lambda y: y * torch.nan),
        ("blocks.1.up", lambda y: y / 0),
        ("blocks.1", lambda y: y.index_fill(1, torch.tensor(11), torch.nan)),
        ("head", lambda y: y.index_fill(2, torch.tensor(3), torch.inf)),
        ("head", lambda y: y - torch.inf),
    ],
)
def test_without_a_reference_nan_is_blamed_where_it_begins(port, layer, change):
    assert faults(audit(traced(port, change=giving(layer, change)))) == {layer: "not-finite"}


def test_two_runs_that_are_both_nan_do_not_match(tmp_path, port):
    nan = giving("embed", lambda y: y * torch.nan)
    report = audit(traced(port, change=nan), traced(tmp_path / "reference.h5", change=nan))
    assert faults(report) == {"embed": "not-finite"}


def test_masked_logits_and_a_nan_that_is_removed_are_no_fault(port):
    def change(model):
        giving("blocks.0.act", lambda y: y.sqrt())(model)
        giving("blocks.0.down", torch.nan_to_num)(model)
        giving("head", lambda y: y.index_fill(2, torch.tensor(3), -torch.inf))(model)

    assert audit(traced(port, change=change)).match
    late = giving("blocks.2.up", lambda y: y * torch.nan)
    report = audit(traced(port, change=lambda model: (change(model), late(model))))
    assert faults(report) == {"blocks.2.up": "not-finite"}


def test_an_input_that_is_all_nan_is_refused(port):
    with capture(model := nn.Sequential(nn.LayerNorm(8)), port):
        model(torch.full((2, 8), torch.nan))
    with pytest.raises(InputError, match="from its input on"):
        audit(port)
