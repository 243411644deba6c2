"""What `capture` writes, read back with h5py."""

import json
import os
import resource
from contextlib import suppress

import h5py
import numpy as np
import pytest
from small_models import ConvNet, Decoder, built, torch, traced

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.testing import audit, capture

nn = torch.nn


def calls_of(file, layer):
    return [each for each in file["calls"].values() if each.attrs["layer"] == layer]


def has_hooks(model):
    return any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_values_are_kept_as_they_were_before_in_place_ops(tmp_path):
    model, image = built(ConvNet).to(memory_format=torch.channels_last), ConvNet.sample()
    with torch.inference_mode(), capture(model, tmp_path / "t.h5"):
        output = model(image)
    assert not has_hooks(model) and os.listdir(tmp_path) == ["t.h5"]
    before = model.bn1(model.conv1(image))
    with h5py.File(tmp_path / "t.h5") as file:
        (norm,), (first, second) = calls_of(file, "bn1"), calls_of(file, "relu")
        np.testing.assert_array_equal(first["inputs/input"], before)
        np.testing.assert_array_equal(second["outputs/0"], output)
        assert first["inputs/input"] == norm["outputs/0"]
        assert tuple(norm["outputs/0"].attrs["strides"]) == before.stride()
        np.testing.assert_array_equal(norm["weights/running_var"], model.bn1.running_var)
        assert (norm.attrs["op"], json.loads(norm.attrs["params"])["eps"]) == ("batchnorm", 1e-5)


def test_keywords_tuples_and_dicts_are_kept(tmp_path, cli):
    with h5py.File(traced(tmp_path / "t.h5", dtype=torch.bfloat16)) as file:
        (attention,) = calls_of(file, "blocks.0.attention")
        assert list(attention["inputs"]) == ["x", "angles.0", "angles.1", "mask"]
        assert list(calls_of(file, "")[0]["outputs"]) == ["logits"]
    assert "bfloat16" in cli("inspect", "t.h5:calls/000001/outputs").stdout


def test_a_failed_run_leaves_the_old_file_and_no_hook(tmp_path):
    model, path = built(Decoder), tmp_path / "t.h5"
    path.write_text("old")
    with pytest.raises(IndexError), capture(model, path):
        model(torch.tensor([[99]]))
    with (
        pytest.raises(InputError, match="did not finish"),
        capture(model, path),
        suppress(IndexError),
    ):
        model(torch.tensor([[99]]))
    with pytest.raises(InputError, match="did not run"), capture(model, path):
        pass
    with pytest.raises(InputError, match="no module fits"), capture(model, path, layers="nrom"):
        pass
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["t.h5"] and not has_hooks(model)


def _randomised(module):
    torch.manual_seed(0)
    for each in module.state_dict().values():
        if each.is_floating_point():
            each.uniform_(0.5, 1.5)
    return module


@pytest.mark.parametrize(
    ("module", "op"),
    [
        (nn.LayerNorm((5, 6), eps=0.1), "layernorm"),
        (nn.LayerNorm(6, elementwise_affine=False), "layernorm"),
        (nn.RMSNorm(6), "rmsnorm"),
        (nn.GroupNorm(2, 4), "groupnorm"),
        (nn.BatchNorm2d(4), "batchnorm"),
        (nn.BatchNorm2d(4, track_running_stats=False).eval(), "batchnorm"),
        (nn.InstanceNorm2d(4, affine=True), "instancenorm"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "instancenorm"),
        (nn.InstanceNorm2d(4, track_running_stats=True).eval(), "batchnorm"),
        (nn.Softmax(1), "softmax"),
        (nn.LogSoftmax(-1), "logsoftmax"),
    ],
    ids=str,
)
def test_stock_modules_replay(tmp_path, module, op):
    with capture(_randomised(module), tmp_path / "t.h5"):
        module(torch.randn(3, 4, 5, 6))
    (layer,) = audit(tmp_path / "t.h5").record["layers"]
    assert (layer["op"], layer["verdict"]) == (op, "ok")


@pytest.mark.parametrize("name", ["llama.LlamaRMSNorm", "gemma.GemmaRMSNorm", "t5.T5LayerNorm"])
def test_the_norms_of_transformers_replay(tmp_path, name):
    family, kind = name.split(".")
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    module = _randomised(getattr(modeling, kind)(48, eps=0.01)).bfloat16()
    with capture(module, tmp_path / "t.h5"):
        module(torch.randn(5, 48).bfloat16())
    (layer,) = audit(tmp_path / "t.h5").record["layers"]
    assert (layer["op"], layer["verdict"]) == ("rmsnorm", "ok")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3n.Gemma3nRMSNorm", [{"with_scale": False}, {}]),
        ("gemma4.Gemma4RMSNorm", [{"with_scale": False}, {}]),
        ("convnext.ConvNextLayerNorm", [{}, {"data_format": "channels_first"}]),
    ],
)
def test_a_stock_class_that_computes_two_things_is_not_blamed(tmp_path, name, settings):
    family, kind = name.split(".")
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    model = _randomised(nn.Sequential(*(getattr(modeling, kind)(8, **each) for each in settings)))
    with capture(model, tmp_path / "t.h5"):
        model(torch.randn(2, 8, 8, 8))
    report = audit(tmp_path / "t.h5")
    assert report.match and report.record["layers"][0]["op"], report


class OwnRMSNorm(nn.Module):
    def __init__(self, offset=0):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.ones(8)), 1e-6, offset

    def forward(self, x):
        return torch.rms_norm(x, (8,), self.offset + self.weight, self.eps)


def test_a_guess_is_trusted_only_for_layers_that_are_built_alike(tmp_path):
    model = nn.Sequential(OwnRMSNorm(), OwnRMSNorm(offset=1), OwnRMSNorm())
    model[2].forward = lambda x: x / x.norm()
    with capture(model, tmp_path / "t.h5"):
        model(torch.randn(4, 8))
    layers = audit(tmp_path / "t.h5").record["layers"]
    assert [each["verdict"] for each in layers] == ["ok", "unpaired", "fault", "unpaired"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("room", [0, 0.3, 0.999])
@pytest.mark.parametrize("swallowed", [(), (Exception,)])
@pytest.mark.usefixtures("no_bytecode")
def test_a_full_disk_gives_one_error_and_keeps_the_old_trace(tmp_path, room, swallowed):
    """A limit on file size stands in for a full disk."""
    path, model, tokens = traced(tmp_path / "t.h5"), built(Decoder), Decoder.sample()
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(MachineError, match=r"cannot write .*t\.h5: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * len(old)), limits[1]))
        try:
            with capture(model, path), suppress(*swallowed):
                model(tokens)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old and os.listdir(tmp_path) == ["t.h5"] and not has_hooks(model)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_model_is_recorded_whole_and_says_what_was_not_seen(tmp_path, is_warm):
    model, x = built(ConvNet), ConvNet.sample()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    if is_warm:
        compiled(x)
    for given in (compiled, model):
        with pytest.warns(UserWarning, match="ran uncompiled"), capture(given, tmp_path / "t.h5"):
            compiled(x)
        report = audit(tmp_path / "t.h5", model)
        assert report.match
        assert {"conv1", "bn2"} < {each["layer"] for each in report.record["layers"]}
        assert "compiler's own kernels were not seen" in str(report)


@pytest.mark.filterwarnings("error:compiled", "ignore:None of the inputs")
@pytest.mark.parametrize("reenters", [False, True])
def test_checkpointing_records_each_layer_once(tmp_path, reenters):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=reenters)

    model = Checkpointed(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    with capture(model, tmp_path / "t.h5"):
        model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    report = audit(tmp_path / "t.h5", model)
    assert [(e["layer"], e["verdict"]) for e in report.record["layers"]] == [
        (name, "ok") for name in ("0", "1", "2", "")
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_refused(tmp_path):
    model = torch.nn.Sequential(torch.jit.script(torch.nn.ReLU()))
    with pytest.raises(InputError, match="0 is scripted"), capture(model, tmp_path / "t.h5"):
        model(torch.ones(2))
