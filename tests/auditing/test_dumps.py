"""Audits of what hooks of someone's own have dumped."""

import numpy as np
import pytest
from small_models import Decoder, built, one_plus_weight, setting, torch, traced

from tensorop_cli.testing import audit

NORM = "blocks.1.norm1"


def dumped(change=None, dtype=torch.float32, x="{layer}.input", y="{layer}.output"):
    """By key, widened to float32, in the order of execution."""
    model, tokens, arrays = built(Decoder).to(dtype), Decoder.sample(), {}
    if change:
        change(model)

    def keep(pattern, layer, values):
        if pattern and isinstance(values, torch.Tensor):
            key = pattern.format(layer=layer, step=len(arrays))
            arrays[key] = (values.float() if values.is_floating_point() else values).numpy().copy()

    for name, module in model.named_modules():
        if name and not list(module.children()):
            module.register_forward_pre_hook(lambda _, args, name=name: keep(x, name, args[0]))
            module.register_forward_hook(lambda _, __, out, name=name: keep(y, name, out))
        if "norm1" in name:
            keep("{layer}.weight", name, module.weight)
    model(tokens)
    return arrays


def as_npz(path, arrays):
    np.savez(path, **arrays)
    return f"{path}.npz"


def as_folder(path, arrays):
    path.mkdir()
    for key, values in arrays.items():
        np.save(path / f"{key}.npy", values)
    return path


@pytest.mark.parametrize("save", [as_npz, as_folder])
def test_outputs_alone_take_their_order_and_ops_from_a_trace(tmp_path, save):
    reference, options = traced(tmp_path / "reference.h5"), {"x": None, "y": "{layer}"}
    honest = audit(save(tmp_path / "a", dumped(dtype=torch.bfloat16, **options)), reference)
    assert honest.match, honest
    arrays = dumped(one_plus_weight("blocks.0.norm1"), torch.bfloat16, **options)
    first = audit(save(tmp_path / "b", arrays), reference).record["first_fault"]
    assert (first["layer"], first["causes"][0]["id"]) == ("blocks.0.norm1", "one-plus-weight")


def test_a_dump_alone_is_replayed_through_patterns(tmp_path, cli):
    as_npz(tmp_path / "d", dumped(one_plus_weight(NORM), x="pre-{layer}", y="post-{layer}"))
    keys = ["--key=input=pre-{layer}", "--key=output=post-*", "--key=weight={layer}.weight"]
    done = cli("audit", "d.npz", *keys, "--op", "*.norm1=rmsnorm --eps 1e-5", "--json")
    first = done.record["first_fault"]
    assert (done.code, first["layer"], first["causes"][0]["id"]) == (1, NORM, "one-plus-weight")


@pytest.mark.parametrize("prefix", ["", "{step}_"])
def test_two_folders_give_the_layer_that_ran_first(tmp_path, prefix):
    """By name, `act` comes before `up`."""
    keys = {"input": prefix + "{layer}.in", "output": prefix + "{layer}.out"}
    patterns = {"x": keys["input"], "y": keys["output"]}
    reference = as_folder(tmp_path / "a", dumped(**patterns))
    fault = setting("blocks.1.up", forward=lambda x: x.repeat(1, 1, 2))
    report = audit(as_folder(tmp_path / "b", dumped(fault, **patterns)), reference, keys=keys)
    assert report.record["first_fault"]["layer"] == "blocks.1.up"
    assert any("records its order" in each for each in report.record["warnings"]) == (not prefix)


def test_a_widened_dump_may_be_mixed_but_not_in_one_layer(tmp_path):
    def autocast(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)

    reference = traced(tmp_path / "reference.h5")
    assert audit(as_npz(tmp_path / "mixed", dumped(autocast)), reference).match
    narrow = setting("blocks.1.act", forward=lambda x: (x * x.sigmoid()).half().float())
    first = audit(as_npz(tmp_path / "one", dumped(narrow)), reference).record["first_fault"]
    assert (first["layer"], first["causes"][0]["id"]) == ("blocks.1.act", "rounded-early")


def test_a_dump_of_another_input_is_refused(tmp_path, cli):
    as_npz(tmp_path / "d", dumped())
    traced(tmp_path / "t.h5", x=torch.ones(1, 12, dtype=torch.int64))
    for pair in (("d.npz", "t.h5"), ("t.h5", "d.npz")):
        done = cli("audit", pair[0], "--against", pair[1])
        assert done.code == 2 and "had different inputs" in done.stderr


def test_a_dump_that_stops_early_does_not_pass(tmp_path, cli):
    arrays = dumped()
    as_npz(tmp_path / "whole", arrays)
    as_npz(tmp_path / "cut", dict(list(arrays.items())[:25]))
    done = cli("audit", "cut.npz", "--against", "whole.npz")
    assert done.code == 2 and "looks truncated" in done.stderr
    assert cli("audit", "cut.npz", "--against", "whole.npz", "--partial").code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--key", "outptu={layer}"], "is not a role"),
        (["--key", "output=y"], "needs one {layer}"),
        (["--key", "output={layer}.result"], "no key of"),
        (["--op", "b=rmsnorm"], "no layer of"),
        (["--op", "a=mish"], "is not an op"),
        (["--plot", "a.png"], "needs --against"),
        ([], "can be replayed"),
    ],
)
def test_bad_patterns_are_refused(cli, words, message):
    np.savez("d.npz", **{"a.x": np.ones(3), "a.y": np.ones(3)})
    done = cli("audit", "d.npz", *words)
    assert done.code == 2 and message in done.stderr
