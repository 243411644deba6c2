"""A layer that rounds early is at fault, and a port that is mixed on purpose is not."""

import numpy as np
import pytest
from small_models import Decoder, built, torch, traced

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.auditing.drift import held_dtype
from tensorop_cli.testing import audit, capture

nn = torch.nn
F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("reference") / "reference.h5", dtype=F64)


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port.h5"


def faults(report):
    layers = report.record["layers"]
    return {each["layer"]: [c["id"] for c in each["causes"]] for each in layers if each["causes"]}


def giving(layer, change):
    return lambda model: model.get_submodule(layer).register_forward_hook(
        lambda _, __, y: change(y)
    )


def rounding(layer, dtype):
    return giving(layer, lambda y: y.to(dtype).to(y.dtype))


def casting(layer, dtype):
    def change(model):
        module = model.get_submodule(layer).to(dtype)
        module.register_forward_pre_hook(lambda _, given: tuple(narrowed(given, dtype)))
        giving(layer, torch.Tensor.float)(model)

    return change


def rounding_weights(layer, dtype):
    return lambda model: model.get_submodule(layer).to(dtype).float()


def rounding_input(layer, dtype):
    def change(model):
        right = (module := model.get_submodule(layer)).forward
        module.forward = lambda x: right(x.to(dtype).float())

    return change


def narrowed(values, dtype):
    return [e.to(dtype) if torch.is_tensor(e) else narrowed(e, dtype) for e in values]


def each_of(*changes):
    return lambda model: [change(model) for change in changes]


def in_linears(make, dtype):
    names = [n for n, each in built(Decoder).named_modules() if isinstance(each, nn.Linear)]
    return each_of(*(make(name, dtype) for name in names))


@pytest.mark.parametrize(
    ("layer", "dtype", "plant", "narrow"),
    [
        ("blocks.1.up", F32, rounding, BF16),
        ("blocks.1.norm1", F32, rounding, F16),
        ("blocks.0", F32, rounding, BF16),
        ("embed", F32, rounding, F16),
        ("head", F32, rounding, BF16),
        ("blocks.1.act", F32, rounding, torch.float8_e5m2),
        ("blocks.0.up", F16, rounding, BF16),
        ("blocks.2.down", BF16, rounding, torch.float8_e4m3fn),
        ("blocks.1.up", F64, rounding, F32),
        ("blocks.1.up", F32, casting, BF16),
        ("blocks.1", F32, casting, F16),
        ("blocks.1.norm2", F32, rounding_weights, BF16),
        ("blocks.1.down", F32, rounding_weights, F16),
        ("blocks.1.norm2", F32, rounding_input, BF16),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_one_layer_that_narrows_is_rounded_early(reference, port, layer, dtype, plant, narrow):
    report = audit(traced(port, dtype=dtype, change=plant(layer, narrow)), reference)
    assert faults(report) == {layer: ["rounded-early"]}, report
    assert f" to {str(narrow).removeprefix('torch.')}" in report.causes[0].evidence
    assert report.record["layers"][-1]["verdict"] == "inherited"


def test_a_fault_behind_it_is_found_too(reference, port):
    change = each_of(rounding("blocks.0.up", BF16), giving("blocks.2.up", lambda y: y * 1.02))
    found = faults(audit(traced(port, change=change), reference))
    assert found == {"blocks.0.up": ["rounded-early"], "blocks.2.up": ["wrong-scale"]}


def test_narrowing_may_be_declared_and_shows_without_a_reference(reference, port):
    traced(port, change=each_of(*(rounding(f"blocks.{n}.norm2", BF16) for n in range(3))))
    expected = {f"blocks.{n}.norm2": ["rounded-early"] for n in range(3)}
    assert faults(audit(port)) == faults(audit(port, reference)) == expected
    assert audit(port, precision="bf16").match and audit(port, reference, precision="bf16").match


def test_a_reference_may_narrow_in_the_same_place(tmp_path, port):
    reference = traced(tmp_path / "reference.h5", change=rounding("blocks.1.up", BF16))
    change = each_of(giving("embed", lambda y: y * (1 + 2**-20)), rounding("blocks.1.up", BF16))
    assert audit(traced(port, change=change), reference).match


def under_autocast(layer):
    def change(model):
        module = model.get_submodule(layer)
        module.forward = torch.autocast("cpu", BF16)(module.forward)

    return change


MIXED = {
    "autocast": under_autocast(""),
    "autocast in one block": under_autocast("blocks.1"),
    "every product cast": in_linears(casting, BF16),
    "every product rounded": in_linears(rounding, F16),
    "one product in each block": each_of(*(rounding(f"blocks.{n}.up", BF16) for n in range(3))),
    "two blocks of three": each_of(casting("blocks.1", BF16), casting("blocks.2", BF16)),
    "weights stored in half": lambda model: model.half().float(),
    "a table in half": each_of(lambda m: m.embed.half(), giving("embed", torch.Tensor.float)),
    "a head in half": each_of(casting("head", F16), giving("head", torch.Tensor.half)),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_port_that_is_mixed_on_purpose_passes(reference, port, name):
    report = audit(traced(port, change=MIXED[name]), reference)
    assert report.match, report


def test_a_port_may_cast_its_only_product(tmp_path, port):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)
    with capture(model, tmp_path / "reference.h5"):
        model(x)
    casting("0", BF16)(model)
    with capture(model, port):
        model(x)
    assert audit(port, tmp_path / "reference.h5").match


def test_a_value_that_fits_by_chance_is_no_fault(tmp_path, port):
    for path, value in (port, 1.5), (tmp_path / "reference.h5", 1.5004):
        model = nn.Identity()
        model.forward = lambda x, value=value: x.sum() * 0 + value
        with capture(model, path):
            model(torch.ones(3, dtype=F16 if path == port else F32))
    assert audit(port, tmp_path / "reference.h5").match


@pytest.mark.parametrize(
    ("first", "last", "dtype"),
    [
        (2.0**20, 1 + 2.0**-10, "float32"),
        (1 + 2.0**-10, 2.0**20, "float32"),
        (1 + 2.0**-10, 1, "float16"),
        (2.0**20, np.nan, "bfloat16"),
    ],
)
def test_a_held_dtype_holds_every_tile(first, last, dtype):
    values = np.ones((3, 1 << 15), np.float32)
    values[0, 0], values[-1, -1] = first, last
    with np.errstate(over="ignore"):
        assert held_dtype(as_tensor("x", values)).name == dtype
