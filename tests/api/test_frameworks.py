"""Any array in, the same kind out, and `out=`."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import oracle
import pytest

import tensorop_cli
from tensorop_cli import InputError, groupnorm, layernorm, layernorm_backward, norm, permute
from tensorop_cli.api.arrays import as_tensor, elements_of

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_a_torch_parameter_gives_tensors(torch, name):
    dtype, in_numpy = getattr(torch, name), getattr(ml_dtypes, name, name)
    x = torch.nn.Parameter(torch.from_numpy(X).to(dtype))[1:, ::2]
    result = layernorm(x, weight=x[0])
    assert all(type(each) is torch.Tensor for each in result) and result.y.dtype == dtype

    def plain(tensor):
        kind = in_numpy if tensor.dtype == dtype else np.float32
        return tensor.detach().double().numpy().astype(kind)

    oracle.check("layernorm", plain(x), {"weight": plain(x[0])}, result._make(map(plain, result)))


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_a_jax_array_gives_jax_arrays(jax, name):
    x = jax.numpy.asarray(X, name)
    y = norm(x)
    assert isinstance(y, jax.Array) and y.dtype == x.dtype and y.devices() == x.devices()
    oracle.check("norm", np.asarray(x), {}, np.asarray(y))


def test_a_view_of_a_tensor_shares_its_memory(torch):
    x = torch.from_numpy(X)[2:, 3:]
    y = permute(x, dims=(1, 0))
    assert (y.data_ptr(), y.stride()) == (x.data_ptr(), x.T.stride())


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_tensors_without_axes_or_elements(torch, shape):
    x = torch.full(shape, -2.0)
    assert torch.equal(norm(x), torch.linalg.vector_norm(x, dim=-1, keepdim=True))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_view_keeps_its_strides_and_all_of_its_base(library):
    base = X.copy()
    whole = base if library == "numpy" else pytest.importorskip("torch").from_numpy(base)
    tensor = as_tensor("x", whole[1:4, 2:30:2].T)
    assert tensor.layout[1:] == ((14, 3), (2, 40), 42)
    assert np.shares_memory(elements_of(tensor), base)
    np.testing.assert_array_equal(elements_of(tensor), X.ravel())


@pytest.mark.parametrize(
    "view",
    [X[::-1, ::-3], np.asfortranarray(X)[1:], X.view(np.uint8).ravel()[1:41].view(np.int32)],
    ids=["reversed", "fortran", "unaligned"],
)
def test_any_view_has_its_own_values(view):
    np.testing.assert_array_equal(as_tensor("x", view).load(), view)


def test_tensors_without_plain_values_are_refused(torch, jax):
    for x in (torch.eye(3).to_sparse(), torch.ones(3, device="meta")):
        with pytest.raises(InputError, match="sparse, nested or meta"):
            norm(x)
    with pytest.raises(InputError, match="cannot be read as an array"):
        jax.jit(norm)(X)


def test_no_framework_is_imported():
    code = (
        "import sys, tensorop_cli, tensorop_cli.testing as t; y = tensorop_cli.norm([[3.0, 4.0]]);"
        "t.assert_correct('norm', [[3.0, 4.0]], got=y);"
        "assert not {'torch', 'jax', 'cupy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "make",
    [
        np.empty_like,
        lambda x: np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape),
        lambda x: np.empty(x.shape[::-1], x.dtype).T,
        lambda x: np.empty(x.shape, ">f4"),
        lambda x: x,
        lambda x: x.base[1:],
    ],
    ids=["dense", "unaligned", "transposed", "big-endian", "x itself", "overlapping x"],
)
def test_out_takes_the_main_output(make):
    x = np.concatenate([X, X[:1]])[:-1]
    out = make(x)
    result = layernorm(x, out=out, memory=4096)
    assert result.y is out
    oracle.check("layernorm", X, {}, result._replace(y=out.astype(np.float32)))


def test_out_takes_several_outputs():
    y, rstd = np.empty_like(X), np.empty(6, np.float32)
    for out in ((y, None, rstd), {"rstd": rstd, "y": y}):
        y[...] = rstd[...] = 0
        result = layernorm(X, out=out)
        assert result.y is y and result.rstd is rstd
        oracle.check("layernorm", X, {}, result)


def test_out_takes_a_copy_of_a_view():
    np.testing.assert_array_equal(permute(X, dims=(1, 0), out=np.empty((40, 6), "f4")), X.T)


@pytest.mark.parametrize("transposed", [False, True])
def test_autograd_knows_that_out_has_changed(torch, transposed):
    out = torch.zeros(40, 6).T if transposed else torch.zeros(6, 40)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    result = layernorm(torch.from_numpy(X), out=out)
    oracle.check("layernorm", X, {}, result._make(each.numpy() for each in result))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.zeros(6), r"out's mean is float64 \(6,\), and the result is float32 \(6,\)"),
        (np.zeros(5, "f4"), r"float32 \(5,\)"),
        (np.broadcast_to(np.zeros(6, "f4"), 6), "read-only"),
        ([0.0] * 6, "is a list"),
    ],
)
def test_a_bad_out_is_refused_before_any_is_written(second, message):
    y = np.zeros_like(X)
    with pytest.raises(InputError, match=message):
        layernorm(X, out=(y, second))
    assert not y.any()


def test_an_out_that_its_framework_protects_is_refused(torch, jax):
    for out, message in (
        (jax.numpy.asarray(X), "cannot be changed"),
        (torch.zeros(6, 40, requires_grad=True), "requires a gradient"),
        (torch.zeros(40).expand(6, 40), "expanded"),
    ):
        with pytest.raises(InputError, match=message):
            layernorm(X, out=out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layernorm(X, weight=X[0, :3]), "^weight has shape"),
        (lambda: layernorm(X, normalized_shape=(3, 4)), r"^normalized_shape=\(3, 4\) is not"),
        (lambda: layernorm(X, out_dtype="int8"), "^out_dtype: "),
        (lambda: layernorm(X, bias=X[0], like="megengine"), "^like='megengine': "),
        (lambda: layernorm_backward(X), "needs dy$"),
        (lambda: groupnorm(X, groups=7), "^groups=7 does not divide"),
        (lambda: groupnorm(X[0]), r"such as x\[None\]"),
        (lambda: permute(X), r"dims=\(0,2,1\)"),
        (lambda: tensorop_cli.reshape(X, to=(7,)), "240"),
    ],
)
def test_errors_name_keywords(call, message):
    with pytest.raises(InputError, match=message) as raised:
        call()
    assert "--" not in str(raised.value)
