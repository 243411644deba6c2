"""An audit against a live model of a port that has other names, and another order of things."""

import pytest
from small_llama import (
    TOKENS,
    Rewritten,
    captured,
    faults_in,
    interleaved,
    llama,
    port_of,
    quantised,
    torch,
)

from tensorop_cli.testing import audit


@pytest.fixture
def audited(tmp_path):
    return lambda port, **more: audit(captured(tmp_path / "port.h5", port), llama(), **more)


def counterparts(report):
    return {each["layer"]: each["counterpart"] for each in report.record["layers"]}


def test_layers_pair_by_their_values(audited):
    report = audited(Rewritten(llama()).bfloat16())
    report.assert_match()
    assert counterparts(report)["stages.1.w3"] == "model.layers.1.mlp.up_proj"
    assert counterparts(report)["stages.0.mix"] == "model.layers.0.self_attn"


def test_a_fused_layer_is_split_and_a_permutation_is_undone(audited):
    port = Rewritten(llama(), fused=True, permuted=True)
    for weight in (each for each in port.stages.parameters() if each.ndim == 2):
        weight.copy_(quantised(weight))
    report = audited(port, weights=port.state_dict(), inputs={"input_ids": TOKENS})
    report.assert_match()
    assert counterparts(report)["stages.1.mix.wqkv"].count("_proj") == 3
    assert "halves interleaved, in each head of 16, which a later layer undoes" in str(report)


def test_a_split_layer_is_joined(tmp_path):
    port = Rewritten(llama())
    port.stages[1].mix.wk.weight.mul_(1.02)
    report = audit(captured(tmp_path / "port.h5", port), Rewritten(llama(), fused=True))
    assert list(faults_in(report)) == ["stages.1.mix.wk"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("neighbours", True, "wrong-pairing"),
        ("tiled", True, "wrong-pairing"),
        ("reach", 1, "mask-misplaced"),
    ],
)
def test_a_fault_in_every_attention_is_named(audited, name, value, cause):
    port = Rewritten(llama()).bfloat16()
    for stage in port.stages:
        setattr(stage.mix, name, value)
    assert faults_in(audited(port)) == {"stages.0.mix": cause, "stages.1.mix": cause}


@pytest.mark.parametrize("fused", [False, True])
def test_a_layer_that_is_far_off_in_every_block_still_pairs(audited, fused):
    port, name = Rewritten(llama(), fused), "wqkv" if fused else "wq"
    for weight in (getattr(stage.mix, name).weight for stage in port.stages):
        weight[:96] = weight[:96].T.clone()
    assert list(faults_in(audited(port))) == [f"stages.{number}.mix.{name}" for number in (0, 1)]


def test_a_permutation_must_be_undone(audited):
    port = port_of(llama())
    mlp, order = port.model.layers[0].mlp, torch.randperm(128)
    for weight in mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T:
        weight.copy_(weight[order])
    assert "in another order, which a later layer undoes" in str(audited(port))
    query = port.model.layers[1].self_attn.q_proj
    query.weight.copy_(interleaved(query.weight))
    assert faults_in(audited(port)) == {"model.layers.1.self_attn.q_proj": "wrong-pairing"}
