"""Files that the onnx and gguf packages wrote, against their own readers."""

import os
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from store_support import assert_same, in_tmp_path, listed, load, read, refusal, values  # noqa: F401

from tensorop_cli.core.dtypes import DTYPES

X = values(3, 4)


def save_model(tensors, path="m.onnx", **options):
    initialisers = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    onnx.save(helper.make_model(helper.make_graph([], "g", [], [], initialisers)), path, **options)


def save_gguf(tensors, **options):
    writer = gguf.GGUFWriter("m.gguf", "llama", **options)
    writer.add_token_list(["a", "bc"])
    writer.add_custom_alignment(64)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(3, 4), (), (0, 2)], ids=str)
def test_a_tensor_in_raw_data_and_in_its_typed_field(name, shape):
    array = np.asarray(values(*shape, dtype="float64"))
    array = (np.abs(array) if name[0] == "u" else array).astype(name)
    raw = numpy_helper.from_array(array, "x")
    for proto in (raw, helper.make_tensor("x", raw.data_type, shape, array.ravel())):
        onnx.save_tensor(proto, "input_0.pb")
        opened, got = read("input_0.pb")
        assert (opened.layout.dtype.name, got.shape) == (name, shape)
        assert got.tobytes() == numpy_helper.to_array(proto).tobytes()


def test_varints_across_blocks_and_fields_that_are_not_packed():
    wide = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 70_000)
    onnx.save_tensor(helper.make_tensor("x", onnx.TensorProto.INT64, wide.shape, wide), "a.pb")
    assert_same(load("a.pb"), wide)
    Path("b.pb").write_bytes(b"\x08\x04\x10\x01" + b"".join(b"\x25" + v.tobytes() for v in X[0]))
    assert_same(load("b.pb"), numpy_helper.to_array(onnx.load_tensor("b.pb")))


def test_a_models_initialisers():
    save_model({"w.10": X, "w.2": -X, "words": np.array(["a"], object)})
    assert list(listed("m.onnx")) == ["w.10", "w.2", "words"]
    assert_same(load("m.onnx:w.2[1:]"), -X[1:])
    assert "strings" in refusal("m.onnx:words")


def test_external_data_must_lie_under_the_models_folder():
    os.mkdir("m")
    save_model(
        {"a": X, "b": -X}, "m/m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    assert_same(load("m/m.onnx:b"), -X)
    os.rename("m/data", "data")
    assert "m/data, which is missing" in refusal("m/m.onnx:b")
    os.symlink("../data", "m/data")
    model = onnx.load("m/m.onnx", load_external_data=False)
    for location in ("data", "../data", os.path.abspath("data")):
        model.graph.initializer[1].external_data[0].value = location
        Path("m/m.onnx").write_bytes(model.SerializeToString())
        assert "not under the model's folder" in refusal("m/m.onnx:b")


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_gguf_tensors(order):
    arrays = {
        f"blk.{n}": values(2, 3, 4, dtype=n) for n in ("f4", "f2", "f8", "i1", "i2", "i4", "i8")
    }
    save_gguf({key: (array.copy(), None) for key, array in arrays.items()}, endianess=order)
    assert list(listed("m.gguf:blk")) == list(arrays)
    for key, array in arrays.items():
        assert_same(load(f"m.gguf:{key}"), array)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_1", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4"])
def test_quantised_tensors_give_their_dequantised_values(name, cli):
    kind = gguf.GGMLQuantizationType[name]
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 64, (2, 5, 3 * nbytes), np.uint8)
    save_gguf({"w": (data, kind)})
    want = gguf.dequantize(gguf.GGUFReader("m.gguf").tensors[0].data, kind)
    opened, got = read("m.gguf:w")
    assert_same(got, want)
    assert name in opened.warnings[0]
    assert_same(load(f"m.gguf:w[1,::-2,{elements + 3}:-5:7]"), want[1, ::-2, elements + 3 : -5 : 7])
    assert (
        cli("permute", "m.gguf:w", "--dims", "2,0,1", "-o", "y.npy", "--memory", "8KiB").code == 0
    )
    assert_same(np.load("y.npy"), want.transpose(2, 0, 1))


def test_a_gguf_file_that_was_cut_short():
    save_gguf({"w": (values(64, 4), None)})
    os.truncate("m.gguf", os.path.getsize("m.gguf") - 100)
    assert "is truncated: 'w' ends at byte" in refusal("m.gguf:w")
