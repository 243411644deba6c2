"""Audits of small models, honest and with a fault planted in a known layer."""

import shutil
from xml.etree import ElementTree

import h5py
import pytest
from small_models import WIDTH, ConvNet, Decoder, built, one_plus_weight, setting, torch, traced

from tensorop_cli.core.errors import InputError
from tensorop_cli.testing import audit, capture

nn, functional = torch.nn, torch.nn.functional
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    return {kind: traced(folder / f"{kind.__name__}.h5", kind) for kind in (Decoder, ConvNet)}


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port.h5"


def verdicts(report):
    return {each["layer"]: each["verdict"] for each in report.record["layers"]}


def fused(model):
    for block in model.blocks:
        block.attention.is_fused = True


def channels_last(model):
    model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("kind", "change"), [(Decoder, fused), (ConvNet, channels_last)])
def test_an_honest_port_passes(references, port, kind, change, dtype):
    report = audit(traced(port, kind, dtype, change), references[kind])
    assert set(verdicts(report).values()) == {"ok"}, report
    assert report.record["first_fault"] is None and not report.record["warnings"]


def test_drift_is_the_relative_l2_distance(references, port):
    model, tokens = built(Decoder), Decoder.sample()
    want = model(tokens)["logits"].double()
    got = model.to(BF16)(tokens)["logits"].double()
    layers = audit(traced(port, dtype=BF16), references[Decoder]).record["layers"]
    assert [each["layer"] for each in layers[:3]] == ["embed", "rotary", "blocks.0.norm1"]
    assert [each["op"] for each in layers[:3]] == [None, None, "rmsnorm"]
    assert layers[-2]["drift"] == pytest.approx(float((got - want).norm() / want.norm()))


def weight_of(layer, change):
    return lambda model: (w := model.get_submodule(layer).weight).copy_(change(w.clone()))


FAULTS = [
    (Decoder, "blocks.1.norm1", one_plus_weight, "one-plus-weight"),
    (Decoder, "blocks.0.norm2", lambda at: setting(at, eps=0.1), "eps-value"),
    (Decoder, "blocks.2.norm2", lambda at: weight_of(at, torch.rand_like), "weights-differ"),
    (Decoder, "blocks.1.act", lambda at: setting(at, forward=functional.gelu), "unknown"),
    (Decoder, "blocks.1.act", lambda at: setting(at, forward=lambda x: x), "unknown"),
    (Decoder, "blocks.1.act", lambda at: setting(at, forward=lambda x: x / 0), "not-finite"),
    (Decoder, "blocks.0.attention.out", lambda at: weight_of(at, torch.t), "weight-transposed"),
    (Decoder, "blocks.2.attention", lambda at: setting(at, scale=1 / 16), "unknown"),
    (Decoder, "blocks.1.attention", lambda at: setting(at, sign=1), "unknown"),
    (Decoder, "blocks.1", lambda at: setting(at, kept=0), "unknown"),
    (Decoder, "rotary", lambda _: lambda m: m.rotary.frequencies.pow_(1.2), "weights-differ"),
    (Decoder, "embed", lambda at: weight_of(at, lambda w: w * 1.5), "wrong-scale"),
    (ConvNet, "bn2", lambda at: setting(at, training=True), "parameters-differ"),
]


@pytest.mark.parametrize(
    ("kind", "layer", "plant", "cause", "dtype"),
    [(*fault, (BF16, BF16, F32)[at % 3]) for at, fault in enumerate(FAULTS)],
)
def test_a_fault_is_blamed_on_its_own_layer(references, port, kind, layer, plant, cause, dtype):
    report = audit(traced(port, kind, dtype, plant(layer)), references[kind])
    assert [name for name, each in verdicts(report).items() if each == "fault"] == [layer]
    assert report.record["first_fault"]["layer"] == layer
    assert cause in [each.id for each in report.causes], report
    assert verdicts(report)[""] == "inherited"


def test_the_command_reports_draws_and_writes_junit(references, port, cli):
    def both(model):
        one_plus_weight("blocks.1.norm1")(model)
        one_plus_weight("blocks.2.norm1")(model)

    traced(port, change=both)
    done = cli(
        "audit", port, "--against", references[Decoder], "--plot", "d.svg", "--junit", "j.xml"
    )
    assert done.code == 1
    assert "first fault is in blocks.1.norm1" in done.stdout.splitlines()[0]
    assert "blocks.2.norm1 (one-plus-weight)" in done.stdout
    assert "^ blocks.1.norm1" in done.stdout
    assert "first fault: blocks.1.norm1" in (port.parent / "d.svg").read_text()
    failed = ElementTree.parse("j.xml").findall(".//testcase[failure]")
    assert [each.get("name") for each in failed] == ["blocks.1.norm1", "blocks.2.norm1"]


def test_without_a_reference_only_replays_are_judged(port):
    report = audit(traced(port, change=one_plus_weight("blocks.1.norm1")))
    assert [each.id for each in report.causes] == ["one-plus-weight"]
    found = verdicts(report)
    assert (found["blocks.1.norm2"], found["blocks.1.act"]) == ("ok", "unpaired")
    assert "eps-value" in audit(traced(port, dtype=BF16)).record["not_shown"]
    with pytest.raises(InputError, match="can be replayed"):
        audit(traced(port, layers="*.act"))


def test_a_difference_that_the_input_hides_is_a_warning(references, port, cli):
    traced(port, dtype=BF16, change=setting("blocks.2.norm1", eps=1e-6))
    done = cli("audit", port, "--against", references[Decoder])
    assert done.code == 0 and "eps is 1e-06, and 1e-05 in the reference" in done.stderr
    assert cli("audit", port, "--against", references[Decoder], "--strict").code == 1


def test_the_second_call_of_a_layer_pairs_with_the_second(references, port):
    acts = iter([functional.relu, functional.silu])
    traced(port, ConvNet, change=setting("relu", forward=lambda x: next(acts)(x)))
    first = audit(port, references[ConvNet]).record["first_fault"]
    assert (first["layer"], first["call"]) == ("relu", 1)


def test_rounded_frequencies_at_far_positions_are_no_fault(tmp_path, port):
    tokens = Decoder.sample(600)
    reference = traced(tmp_path / "long.h5", x=tokens, layers="rotary")
    report = audit(traced(port, dtype=BF16, x=tokens, layers="rotary"), reference)
    assert report.record["layers"][0]["drift"] > 0.05 and report.match


def test_chosen_layers_alone_are_judged(references, port):
    assert audit(traced(port, dtype=BF16, layers="blocks.2"), references[Decoder]).match
    traced(port, change=setting("blocks.1.attention", sign=1), layers="blocks.?")
    expected = {"blocks.0": "ok", "blocks.1": "fault", "blocks.2": "inherited"}
    assert verdicts(audit(port, references[Decoder])) == expected


def test_layers_pair_through_renames(references, port):
    model, tokens = built(Decoder), Decoder.sample()
    one_plus_weight("blocks.2.norm1")(model)
    with capture(wrapper := nn.Sequential(model), port):
        wrapper(tokens)
    with pytest.raises(InputError, match="share no layer"):
        audit(port, references[Decoder])
    report = audit(port, references[Decoder], rename={"0.": ""})
    assert report.record["first_fault"]["layer"] == "0.blocks.2.norm1"


class OddRMSNorm(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.full((WIDTH,), 0.5)), 1e-6, offset

    def forward(self, x):
        return functional.rms_norm(x, (WIDTH,), self.offset + self.weight, self.eps)


@pytest.mark.parametrize(
    ("own", "right", "op", "verdict"),
    [
        (0, 0, "rmsnorm", "ok"),
        (1, 0, "rmsnorm", "fault"),
        (1, 1, None, "ok"),
        (0, 1, None, "fault"),
    ],
)
def test_a_class_known_by_name_is_confirmed_on_the_reference(
    tmp_path, port, own, right, op, verdict
):
    for path, offset in ((port, own), (reference := tmp_path / "reference.h5", right)):
        traced(path, change=setting("blocks.1", norm1=OddRMSNorm(offset)), layers="*1.norm1")
    (layer,) = audit(port, reference).record["layers"]
    assert (layer["op"], layer["verdict"]) == (op, verdict)


def test_a_name_alone_blames_nothing_but_a_mapping_does(port):
    odd = setting("blocks.1", norm1=OddRMSNorm(1))
    report = audit(traced(port, change=odd))
    assert report.match and "only its name" in report.record["warnings"][0]
    assert not audit(traced(port, change=odd, ops={OddRMSNorm: "rmsnorm"})).match
    mapped = audit(traced(port, change=odd, ops={"*1.norm1": ("rmsnorm", {"weight_offset": 1})}))
    assert mapped.match and not mapped.record["warnings"]


def test_a_kernel_that_ignores_strides_is_named(port):
    norm = nn.LayerNorm(24)
    norm.forward = lambda x: functional.layer_norm(x.as_strided(x.shape, (24, 1)), (24,))
    with capture(norm, port):
        norm(torch.randn(24, 10).T)
    assert [each.id for each in audit(port).causes] == ["wrong-stride"]


@pytest.mark.parametrize(
    ("kind", "x"),
    [(Decoder, [[1] * 12]), (Decoder, [[1] * 5]), (ConvNet, torch.ones(2, 3, 8, 8).tolist())],
)
def test_different_inputs_are_refused(references, port, cli, kind, x):
    done = cli("audit", traced(port, kind, x=torch.tensor(x)), "--against", references[kind])
    assert done.code == 2 and "had different inputs" in done.stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.attrs.pop("calls"), "is truncated"),
        (lambda file: file["calls"].pop("000004"), "is truncated"),
        (lambda file: file.attrs.modify("tensorop_trace", 2), "version 2"),
        (lambda file: file["calls/000001"].attrs.pop("layer"), "damaged trace"),
        (lambda file: file["calls/000001"].attrs.modify("parent", 3), "damaged trace"),
        (None, "is truncated"),
    ],
)
def test_a_damaged_trace_is_refused(references, port, cli, damage, message):
    shutil.copy(references[ConvNet], port)
    if damage:
        with h5py.File(port, "r+") as file:
            damage(file)
    else:
        port.write_bytes(port.read_bytes()[:-999])
    for pair in ((port, references[ConvNet]), (references[ConvNet], port)):
        done = cli("audit", pair[0], "--against", pair[1])
        assert done.code == 2 and message in done.stderr
