"""Files that the onnx and gguf packages wrote, against their own readers."""

import os
from pathlib import Path

import gguf
import ml_dtypes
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


def test_external_data_may_be_a_link_but_not_a_location_outside_the_folder():
    os.mkdir("m")
    save_model(
        {"a": X, "b": -X}, "m/m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    assert_same(load("m/m.onnx:b"), -X)
    os.rename("m/data", "data")
    assert "m/data, which is missing" in refusal("m/m.onnx:b")
    os.symlink("../data", "m/data")
    assert_same(load("m/m.onnx:b"), -X)
    model = onnx.load("m/m.onnx", load_external_data=False)
    for location in ("../data", "a/../../data", os.path.abspath("data")):
        model.graph.initializer[1].external_data[0].value = location
        Path("m/m.onnx").write_bytes(model.SerializeToString())
        assert "not under the model's folder" in refusal("m/m.onnx:b")


PACKED = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"]


@pytest.mark.parametrize("name", [*PACKED, "bfloat16"])
@pytest.mark.parametrize("shape", [(7, 9), (), (0, 2)], ids=str)
def test_narrow_types_in_raw_data_a_typed_field_and_an_external_file(name, shape):
    array = np.asarray(np.random.default_rng(0).integers(-8, 16, shape)).astype(name)
    raw = numpy_helper.from_array(array, "x")
    onnx.save_tensor(raw, "raw.pb")
    onnx.save_tensor(helper.make_tensor("x", raw.data_type, shape, array.ravel()), "typed.pb")
    save_model({"a": X, "x": array}, save_as_external_data=True, size_threshold=0)
    for ref in ("raw.pb", "typed.pb", "m.onnx:x"):
        opened, got = read(ref)
        assert_same(opened.layout.dtype.widened(got), array.astype("f8"))


def test_the_bits_of_e8m0():
    bits = np.arange(120, 132, dtype="u1").reshape(3, 4)
    raw = numpy_helper.from_array(bits.view(ml_dtypes.float8_e8m0fnu), "x")
    typed = onnx.TensorProto(dims=(3, 4), data_type=raw.data_type, int32_data=bits.ravel())
    for proto in (raw, typed):
        onnx.save_tensor(proto, "x.pb")
        assert_same(load("x.pb@u8"), bits)
        assert "e8m0" in refusal("x.pb") and "x.pb@u8" in refusal("x.pb")


def graph_of(*nodes, weights=(), **options):
    return helper.make_graph(nodes, "g", [], [], weights, **options)


def constant(**attribute):
    return helper.make_node("Constant", [], ["/c/out"], **attribute)


def sparse(x, as_coordinates=False):
    indices = np.argwhere(x) if as_coordinates else np.flatnonzero(x)
    parts = numpy_helper.from_array(x[x != 0], "s"), numpy_helper.from_array(indices)
    return helper.make_sparse_tensor(*parts, x.shape)


def branch(graph):
    return helper.make_node("If", ["c"], ["y"], then_branch=graph, else_branch=graph_of())


def function(*nodes, **options):
    made = helper.make_function("local", "f", [], [], nodes, [], **options)
    return helper.make_model(graph_of(), functions=[made])


def training(x):
    model = helper.make_model(graph_of())
    model.training_info.add(algorithm=graph_of(weights=[tensor(x)]))
    return model


def tensor(x):
    return numpy_helper.from_array(x, "t")


def node(domain="", **attributes):
    return graph_of(helper.make_node("Op", [], ["", "y"], domain=domain, **attributes))


PLACES = {
    "/c/out": lambda x: graph_of(constant(value=tensor(x))),
    "/c/out as floats": lambda x: graph_of(constant(value_floats=x.ravel().tolist())),
    "/c/out as sparse": lambda x: graph_of(constant(sparse_value=sparse(x))),
    "s": lambda x: graph_of(sparse_initializer=[sparse(x)]),
    "s by coordinates": lambda x: graph_of(sparse_initializer=[sparse(x, True)]),
    "y/value": lambda x: node(value=tensor(x)),
    "y/values/1": lambda x: node(values=[tensor(X), tensor(x)]),
    "y/coefficients": lambda x: node("ai.onnx.ml", coefficients=x.ravel().tolist()),
    "y/then_branch/t": lambda x: graph_of(branch(graph_of(weights=[tensor(x)]))),
    "y/then_branch/y/then_branch//c/out": lambda x: graph_of(
        branch(graph_of(branch(graph_of(constant(value=tensor(x))))))
    ),
    "local.f//c/out": lambda x: function(constant(value=tensor(x))),
    "local.f/w": lambda x: function(attribute_protos=[helper.make_attribute("w", tensor(x))]),
    "training_info/0/algorithm/t": training,
}


@pytest.mark.parametrize("place", PLACES)
def test_compare_finds_a_weight_wherever_a_model_keeps_it(place, cli):
    x, key = np.where(X > 0, X, 0), place.split()[0]
    for path, weight in (("a.onnx", x), ("b.onnx", x * 2)):
        made = PLACES[place](weight)
        model = made if isinstance(made, onnx.ModelProto) else helper.make_model(made)
        model.graph.initializer.append(numpy_helper.from_array(X, "w"))
        onnx.save(model, path)
    assert_same(load(f"a.onnx:{key}").reshape(x.shape), x)
    assert_same(load(f"a.onnx:{key}[::-2]").ravel(), load(f"a.onnx:{key}")[::-2].ravel())
    assert_same(load("a.onnx"), X)
    assert cli("compare", "a.onnx", "a.onnx", "--strict").code == 0
    compared = cli("compare", "a.onnx", "b.onnx", "--json").record["tensors"]
    assert [each["key"] for each in compared if not each["match"]] == [key]


@pytest.mark.parametrize(
    ("name", "value"), [("float", 0.5), ("float", 0.0), ("int", -3), ("ints", [2**40, -1])]
)
def test_constants_that_are_plain_numbers(name, value):
    nodes = constant(**{f"value_{name}": value}), helper.make_node("Softmax", [], ["y"], axis=1)
    onnx.save(helper.make_model(graph_of(*nodes)), "m.onnx")
    assert list(listed("m.onnx")) == ["/c/out"]
    assert_same(load("m.onnx:/c/out"), np.array(value, "f4" if name == "float" else "i8"))


def test_a_weight_of_an_unknown_type_does_not_pass(cli):
    unknown = onnx.TensorProto(name="u", dims=[2], data_type=99, raw_data=b"ab")
    onnx.save(helper.make_model(graph_of(weights=[tensor(X), unknown])), "m.onnx")
    outcome = cli("compare", "m.onnx", "m.onnx")
    assert outcome.code == 1 and "type 99" in outcome.stdout


def test_two_versions_that_link_to_one_graph(cli):
    """As a cache of downloads keeps them: each file once, and a link to it from each version."""
    os.mkdir("blobs")
    for version, weight in (("a", X), ("b", -X)):
        save_model({"w": weight}, save_as_external_data=True, location="data", size_threshold=0)
        os.rename("m.onnx", "blobs/graph")
        os.rename("data", f"blobs/{version}")
        os.mkdir(version)
        os.symlink("../blobs/graph", f"{version}/m.onnx")
        os.symlink(f"../blobs/{version}", f"{version}/data")
    assert_same(load("b/m.onnx:w"), -X)
    assert cli("compare", "a/m.onnx", "b/m.onnx").code == 1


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
