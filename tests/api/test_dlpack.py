"""Arrays that offer DLPack and nothing else."""

import ml_dtypes
import numpy as np
import oracle
import pytest

from tensorop_cli import InputError, layernorm, permute, testing

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)


class Only:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Only):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class OnDevice:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, dl_device=None, **options):
        assert dl_device == (1, 0)
        return X.copy().__dlpack__(**options)


def test_inputs_and_out():
    x, weight = X[::-1, ::2], X[0, :20]
    result = layernorm(Only(x), weight=Only(weight))
    oracle.check("layernorm", x, {"weight": weight}, result)
    layernorm(x, weight=weight, out=Only(out := np.zeros(x.shape, "f4")))
    np.testing.assert_array_equal(out, result.y)
    out.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        layernorm(x, out=Only(out))


@pytest.mark.parametrize("wrap", [Only, Unversioned])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
def test_floats_that_numpy_lacks(wrap, name):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).to(getattr(torch, name))[1:, ::3]
    y = permute(wrap(x), dims=(1, 0))
    assert y.dtype == getattr(ml_dtypes, name)
    np.testing.assert_array_equal(y.astype("f4"), x.float().T)


def test_an_array_on_a_device_is_fetched_and_never_written():
    np.testing.assert_array_equal(permute(OnDevice(), dims=(1, 0)), X.T)
    with pytest.raises(InputError, match="on a device"):
        layernorm(X, out=OnDevice())


def test_the_functions_for_test_suites():
    y = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    testing.assert_correct("softmax", Only(X), got=Only(y))
    assert not testing.check("softmax", Only(X), got=Only(2 * y))
    assert testing.compare(Only(X), X) and not testing.compare(X, Only(-X))
