"""An audit against a live model."""

import json

import numpy as np
import pytest
from small_llama import (
    HIDDEN,
    TOKENS,
    captured,
    faults_in,
    functional,
    llama,
    port_of,
    quantised,
    random_model,
    torch,
)
from small_models import ConvNet, Decoder, built, setting, traced

from tensorop_cli.cli.main import run
from tensorop_cli.core.errors import InputError
from tensorop_cli.testing import audit, capture

BLOCK = "model.layers.1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "port.h5"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_cast_port_passes(path, dtype):
    port, mask = port_of(llama(), dtype), torch.ones(2, 10, dtype=torch.long)
    port.set_attn_implementation("eager")
    # In float64 this attention gives NaN for a row that sees no key.
    mask[1, 7:] = mask[0, : 3 * (dtype != torch.float64)] = 0
    report = audit(captured(path, port, TOKENS.view(2, 10), attention_mask=mask), llama())
    assert {each["verdict"] for each in report.record["layers"]} == {"ok"}


def test_weights_from_a_half_checkpoint_pass(path):
    audit(captured(path, port_of(llama(), torch.float16).float()), llama()).assert_match()


def test_a_batchnorm_that_folds_its_mean_passes(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(16)).eval().requires_grad_(False)
    model[0].running_mean.normal_()
    model[0].running_var.uniform_(0.5, 2)
    audit(captured(path, model, torch.randn(2, 16, 32, 32)), model).assert_match()


def test_autocast_passes_and_experts_are_followed(path):
    with torch.autocast("cpu", torch.bfloat16):
        traced(path, ConvNet)
    audit(path, built(ConvNet)).assert_match()
    model = random_model("mixtral", num_local_experts=4, num_hidden_layers=1)
    # Its table of embeddings stays in float32, and does not fit bfloat16.
    with torch.autocast("cpu", torch.bfloat16):
        captured(path, model)
    audit(path, model).assert_match()
    port = port_of(model, torch.bfloat16)
    port.model.layers[0].mlp.experts.register_forward_hook(lambda *given: given[2] * 1.02)
    report = audit(captured(path, port), model)
    assert faults_in(report) == {"model.layers.0.mlp.experts": "wrong-constant"}
    assert "only by distance" not in str(report)


def test_a_beam_search_is_refused(path):
    with capture(llama(), path):
        llama().generate(TOKENS[:, :6], max_new_tokens=4, num_beams=3)
    with pytest.raises(InputError, match="beam search"):
        audit(path, llama())


def test_every_faulty_layer_is_found_with_its_line(path):
    port = port_of(llama(), torch.bfloat16)
    first, second = port.model.layers
    first.self_attn.scaling *= 0.9
    first.mlp.down_proj.register_forward_hook(lambda *given: given[2] * 1.015)
    first.mlp.act_fn.forward = functional.gelu
    second.input_layernorm.weight.add_(1)
    second.self_attn.o_proj.weight.copy_(second.self_attn.o_proj.weight.T.clone())
    mlp = second.mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))
    report = audit(captured(path, port), llama(), inputs={"input_ids": TOKENS})
    assert faults_in(report) == {
        "model.layers.0.self_attn": "wrong-constant",
        "model.layers.0.mlp.act_fn": "wrong-function",
        "model.layers.0.mlp.down_proj": "wrong-constant",
        f"{BLOCK}.input_layernorm": "one-plus-weight",
        f"{BLOCK}.self_attn.o_proj": "weight-transposed",
        f"{BLOCK}.mlp": "operands-swapped",
    }
    assert report.record["first_fault"]["layer"] == "model.layers.0.self_attn"
    assert "scaled_dot_product_attention" in report.causes[0].source.text
    assert report.causes[0].figures["estimate"] == pytest.approx(0.225, rel=0.01)


def test_faults_of_wiring_are_named(path):
    model = random_model("phi3", pad_token_id=0)
    port = port_of(model, torch.bfloat16)
    first, second = port.model.layers
    first.mlp.gate_up_proj.weight.copy_(first.mlp.gate_up_proj.weight.roll(HIDDEN, 0))
    first.register_forward_hook(lambda _, given, output: given[0])

    def normed_residual(x, **keywords):
        x = second.input_layernorm(x)
        x = x + second.self_attn(x, **keywords)[0]
        return x + second.mlp(second.post_attention_layernorm(x))

    second.forward = normed_residual
    assert faults_in(audit(captured(path, port), model)) == {
        "model.layers.0.mlp.gate_up_proj": "operands-swapped",
        "model.layers.0": "step-skipped",
        BLOCK: "operands-swapped",
    }


def test_a_fault_is_named_beside_padding(path):
    port, mask = port_of(llama()), (torch.arange(10) < torch.tensor([[10], [4]])).long()
    port.model.layers[1].mlp.up_proj.register_forward_hook(lambda *given: given[2] * 1.01)
    captured(path, port, TOKENS.view(2, 10), attention_mask=mask)
    assert faults_in(audit(path, llama())) == {f"{BLOCK}.mlp.up_proj": "wrong-constant"}


def test_a_rounding_that_the_port_does_not_work_in_is_a_fault(path):
    def change(model):
        model.blocks[1].up.register_forward_hook(lambda *given: given[2].half().float())

    assert faults_in(audit(traced(path, change=change), built(Decoder))) == {
        "blocks.1.up": "rounded-early"
    }


def test_a_large_weight_is_judged_in_every_block(path, monkeypatch):
    monkeypatch.setattr("tensorop_cli.auditing.live.segments._LARGE_WEIGHT", 1000)
    audit(traced(path), built(Decoder)).assert_match()
    traced(path, change=lambda model: model.head.weight[-1].mul_(1.01))
    assert list(faults_in(audit(path, built(Decoder)))) == ["head"]


def test_a_result_must_be_there_and_finite(path):
    def returning(change):
        return lambda model: model.register_forward_hook(lambda *given: change(given[2]["logits"]))

    traced(path, change=returning(lambda logits: {"logits": logits[..., :7]}))
    assert faults_in(audit(path, built(Decoder))) == {"": "wrong-shape"}
    broken = built(Decoder)
    broken.head.bias.fill_(torch.nan)
    traced(path, change=lambda model: model.head.bias.fill_(torch.nan))
    assert faults_in(audit(path, broken)) == {"head": "not-finite"}


def test_code_that_cannot_be_followed_is_judged_by_distance(path):
    class Outside(torch.nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.tanh(x.numpy()))

    model = built(Decoder)
    model.blocks[1].act = Outside()
    report = audit(traced(path, change=setting("blocks.1", act=Outside())), model)
    assert report.match
    assert "blocks.1.act is judged only by distance" in str(report)
    assert list(faults_in(audit(traced(path), model))) == ["blocks.1.act"]


def test_other_inputs_and_a_missing_block_are_refused_or_blamed(path):
    with pytest.raises(InputError, match="had different inputs"):
        audit(captured(path, llama()), llama(), inputs={"input_ids": TOKENS.flip(1)})
    with pytest.raises(InputError, match="had different inputs"):
        audit(path, llama(), inputs={"input_ids": TOKENS[:, :7]})
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid())
    captured(path, model[:1], torch.linspace(-2, 2, 16))
    assert list(faults_in(audit(path, model))) == [""]


def test_a_dump_of_outputs_is_enough(tmp_path):
    port, held = port_of(llama()), {}
    port.model.layers[1].self_attn.scaling *= 2
    for name, module in port.named_modules():
        if name.endswith(("proj", "norm", "tokens", "head")):
            module.register_forward_hook(lambda *a, name=name: held.update({name: a[2].numpy()}))
    port(TOKENS)
    np.savez(tmp_path / "dump.npz", **held)
    report = audit(tmp_path / "dump.npz", llama(), inputs={"input_ids": TOKENS})
    assert faults_in(report) == {f"{BLOCK}.self_attn.o_proj": "wrong-constant"}
    np.savez(tmp_path / "dump.npz", **{k: v for k, v in held.items() if "layers.0" in k})
    with pytest.raises(InputError, match="looks truncated"):
        audit(tmp_path / "dump.npz", llama(), inputs={"input_ids": TOKENS})


def quantised_port(bits=4):
    port = port_of(llama())
    for layer in (each for each in port.modules() if isinstance(each, torch.nn.Linear)):
        layer.weight.copy_(quantised(layer.weight, bits))
    return port


@pytest.mark.parametrize(("bits", "cost"), [(4, 0.1), (8, 0.0055)])
def test_a_quantised_port_is_judged_on_its_own_weights(path, bits, cost):
    port = quantised_port(bits)
    report = audit(captured(path, port), llama(), weights=port.state_dict())
    report.assert_match()
    head = next(each for each in report.record["layers"] if each["layer"] == "lm_head")
    assert head["quantisation"] == pytest.approx(cost, rel=0.2)
    report = audit(path, llama())
    assert set(faults_in(report).values()) == {"weights-quantised"}
    assert "weights" in report.causes[0].fix


def test_faults_of_a_quantised_port_are_told_from_its_cost(path):
    port = quantised_port()
    first, second = port.model.layers
    second.mlp.up_proj.weight.copy_(first.mlp.up_proj.weight)
    second.self_attn.q_proj.weight.mul_(8 / 7)
    second.self_attn.k_proj.register_forward_hook(lambda *given: given[2] * 1.01)
    second.mlp.act_fn.forward = functional.gelu
    report = audit(captured(path, port), llama(), weights=port.state_dict())
    assert faults_in(report) == {
        f"{BLOCK}.self_attn.q_proj": "weights-differ",
        f"{BLOCK}.self_attn.k_proj": "wrong-constant",
        f"{BLOCK}.mlp.act_fn": "wrong-function",
        f"{BLOCK}.mlp.up_proj": "weights-differ",
    }
    assert "equals its model.layers.0.mlp.up_proj.weight" in json.dumps(report.record)
    assert audit(path, llama()).causes[0].id != "weights-quantised"


def test_a_lost_block_of_a_quantised_weight_is_a_fault(path):
    port = port_of(llama())
    weight = port.model.layers[1].mlp.down_proj.weight
    weight.copy_(quantised(weight))[:, :16] = 0
    report = audit(captured(path, port), llama(), weights=port.state_dict())
    assert faults_in(report) == {f"{BLOCK}.mlp.down_proj": "weights-differ"}


def test_a_fault_in_every_product_is_not_taken_for_quantisation(path):
    port = port_of(llama())
    for layer in (each for each in port.modules() if isinstance(each, torch.nn.Linear)):
        layer.forward = lambda x, w=layer.weight: x[..., :-1] @ w[:, :-1].T
    assert next(iter(faults_in(audit(captured(path, port), llama())).values())) == "partial-sum"


def test_weights_that_are_not_the_quantised_ones_are_pointed_out(path):
    port = port_of(llama())
    for weight in (each for name, each in port.named_parameters() if "proj" in name):
        weight.copy_(quantised(weight))
    report = audit(captured(path, port), llama(), weights=llama().state_dict())
    assert report.causes[0].id == "weights-quantised"
    assert "see that --weights" in report.causes[0].fix


def decoded(path, port, before_step=lambda cache, at: {}):
    with capture(port, path):
        cache = port(TOKENS[:, :16], logits_to_keep=1).past_key_values
        for at in range(16, 20):
            port(TOKENS[:, at : at + 1], cache=cache, **before_step(cache, at))
    return path


def test_decoding_is_lined_up_with_prefill(path):
    port = port_of(llama(), torch.bfloat16)
    report = audit(decoded(path, port), llama(), inputs={"input_ids": TOKENS})
    assert {each["verdict"] for each in report.record["layers"]} == {"ok"}
    with capture(port, path):
        mask = (torch.arange(10) >= torch.tensor([[0], [3]])).long()
        port.generate(TOKENS.view(2, 10), attention_mask=mask, max_new_tokens=4, min_new_tokens=4)
    audit(path, llama()).assert_match()


def test_a_dump_of_decoding_is_lined_up_and_a_lone_step_is_refused(tmp_path, path):
    port, held = port_of(llama()), []
    for name, module in port.named_modules():
        if name.endswith(("proj", "norm", "tokens", "head")):
            module.register_forward_hook(lambda *a, name=name: held.append((name, a[2].numpy())))
    decoded(path, port)
    np.savez(tmp_path / "dump.npz", **{f"{n}_{name}": x for n, (name, x) in enumerate(held)})
    keys, inputs = {"output": "{step}_{layer}"}, {"input_ids": TOKENS}
    audit(tmp_path / "dump.npz", llama(), inputs=inputs, keys=keys).assert_match()
    captured(path, port, TOKENS[:, 3:4], cache=port(TOKENS[:, :3]).past_key_values)
    with pytest.raises(InputError, match="begins after the prompt"):
        audit(path, llama())


def test_a_wrong_position_and_a_stale_cache_are_found(path):
    def stale(cache, at):
        cache.layers[1].values[:, :, -1] = cache.layers[1].values[:, :, -2]
        return {}

    decoded(path, llama(), lambda cache, at: {"position_ids": torch.tensor([[at - 16]])})
    assert faults_in(audit(path, llama())) == {"model": "index-shifted"}
    decoded(path, llama(), lambda cache, at: {"position_ids": torch.tensor([[0]])})
    assert faults_in(audit(path, llama())) == {"model": "index-shifted"}
    decoded(path, llama(), stale)
    assert faults_in(audit(path, llama())) == {f"{BLOCK}.self_attn": "stale-cache"}


def test_the_command_loads_the_model_from_a_function(tmp_path, path, capsys):
    (tmp_path / "model.py").write_text(
        "from small_models import Decoder, built\ndef load():\n    return built(Decoder)\n"
    )
    np.save(tmp_path / "tokens.npy", TOKENS % 50)
    traced(path, x=TOKENS % 50, change=setting("blocks.1.attention", scale=0.2))
    words = ["audit", str(path), "--against", f"{tmp_path}/model.py:load", "--json"]
    words += ["--input", f"tokens={tmp_path}/tokens.npy", "--plot", f"{tmp_path}/drift.svg"]
    assert run(words) == 1
    fault = json.loads(capsys.readouterr().out)["first_fault"]
    assert fault["layer"] == "blocks.1.attention"
    assert "self.scale" in fault["causes"][0]["source"]["text"]
