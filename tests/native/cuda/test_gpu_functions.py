"""The Python functions on CuPy arrays."""

import numpy as np
import oracle
import pytest
from cuda_support import to_gpu, to_host
from standin_device import Machine

import tensorop_cli
from tensorop_cli import (
    InputError,
    broadcast,
    layernorm,
    layernorm_backward,
    norm,
    permute,
    reshape,
)
from tensorop_cli.testing import check, verify

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
WEIGHT = X[0] + 2


def test_results_stay_on_the_gpu_and_a_host_weight_is_sent_there(cupy):
    result = layernorm(to_gpu(cupy, X), weight=WEIGHT)
    assert all(isinstance(each, cupy.ndarray) and each.flags.c_contiguous for each in result)
    oracle.check("layernorm", X, {"weight": WEIGHT}, to_host(result))


def test_numpy_arrays_come_back_as_numpy_arrays(cupy):
    result = layernorm(X, weight=WEIGHT, backend="cupy")
    assert all(type(each) is np.ndarray for each in result)
    oracle.check("layernorm", X, {"weight": WEIGHT}, result)


def test_work_is_in_order_on_the_callers_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = to_gpu(cupy, X) * 2
        result = to_host(layernorm(x))
    oracle.check("layernorm", X * 2, {}, result)


@pytest.mark.parametrize("op", ["layernorm", "groupnorm_backward", "norm"])
def test_nothing_waits_for_the_gpu_or_leaves_the_callers_stream(standin, op):
    with standin.cuda.Device(1), standin.cuda.Stream(non_blocking=True) as stream:
        x, weight = to_gpu(standin, X), to_gpu(standin, WEIGHT)
        keywords = {"p": 2.5} if op == "norm" else {"weight": weight}
        keywords |= {"dy": x} if op.endswith("backward") else {}
        Machine.log.clear()
        with standin.cuda.Device(0):
            getattr(tensorop_cli, op)(x, **keywords)
    assert {each.stream for each in Machine.log} == {stream}
    assert not {each.kind for each in Machine.log} & {"wait", "upload", "download"}


def test_a_large_tensor_is_one_launch(standin, monkeypatch):
    monkeypatch.setattr(Machine.harness, "launch", lambda *arguments, **keywords: None)
    x = standin.empty((1 << 17, 4096), "float32")
    layernorm_backward(x, dy=x)
    assert [each.kind for each in Machine.log] == ["backward_rows_f32"]


def test_layout_ops_give_views_where_numpy_would(cupy):
    x = to_gpu(cupy, X)
    flipped = permute(x[::-1], dims=(1, 0))
    wide = broadcast(x[:, :1], to_from=to_gpu(cupy, np.array([2, 6, 3])))
    assert (flipped.data.ptr, flipped.strides) == (x[-1].data.ptr, (4, -160))
    assert (wide.data.ptr, wide.strides) == (x.data.ptr, (0, 160, 0))
    assert reshape(x, to=-1).data.ptr == x.data.ptr
    np.testing.assert_array_equal(to_host(reshape(flipped, to=-1)), X[::-1].T.reshape(-1))


def test_scalars(cupy):
    assert to_host(norm(to_gpu(cupy, np.array(-3, np.float32)))) == np.float32(3)
    assert to_host(norm(to_gpu(cupy, X), p=0, dim="all", keepdims=False)) == np.float32(X.size)


def test_arrays_in_the_wrong_place_are_refused(standin):
    x = to_gpu(standin, X)
    with standin.cuda.Device(1):
        elsewhere = to_gpu(standin, WEIGHT)
    misaligned = standin.ndarray((3,), "float32", x.data + 2)
    for message, given, keywords in [
        ("weight is on GPU 1, but x is on GPU 0", x, {"weight": elsewhere}),
        ("weight is on GPU 1, but x is on the host", X, {"weight": elsewhere}),
        ("x is on a GPU, and the backend is numpy", x, {"backend": "numpy"}),
        ("x is on GPU 0, not 1", x, {"device": 1}),
        ("x is not aligned", misaligned, {}),
    ]:
        with pytest.raises(InputError, match=message):
            layernorm(given, **keywords)


def test_out_on_the_gpu_is_filled(cupy):
    for out in (cupy.empty(X.shape, X.dtype), cupy.empty(X.shape[::-1], X.dtype).transpose(1, 0)):
        assert layernorm(cupy.asarray(X), out=out).y is out
        np.testing.assert_allclose(out.get(), layernorm(X).y, rtol=3e-7)


def test_gpu_arrays_are_checked_on_the_host_with_their_strides(cupy):
    x, y = cupy.asarray(X)[1:, ::2], np.linalg.norm(X[1:, ::2], axis=1, keepdims=True)
    report = check("norm", x, got=cupy.asarray(y))
    assert report.match and report.record["inputs"]["x"]["strides"] == [X.shape[1], 2]
    assert not check("norm", x, got=cupy.asarray(2 * y))


def test_verify_gives_a_kernel_gpu_arrays(cupy):
    def kernel(x):
        values = x.get().astype(float)
        return cupy.asarray(np.linalg.norm(values, axis=-1, keepdims=True).astype(x.dtype))

    verify("norm", kernel, framework="cupy", dtypes=["f32"], widths=[3], strict=True).assert_match()
