"""Whatever a reference does, its recording gives what the function itself gives in float64."""

import copy
import math

import numpy as np
import pytest
from following import passes_only_its_own_result
from numpy import zeros

from tensorop_cli import InputError
from tensorop_cli.testing import check


def assigns(x, y):
    out = zeros((6, 8), x.dtype)
    out[1:] = x[:-1] * 2
    view = out.T
    view[2] += y[:, 0]
    out[y > 1] = -1
    out[[0, 2], [1, 1]] = x[0, :2]
    np.add.at(out, np.array([0, 0, 3]), y[:3])
    np.exp(out, out=out)
    return out


def scans(x, y):
    state, states = np.zeros_like(x[0]), []
    for row, gate in zip(x, y, strict=True):
        state = state * np.tanh(gate) + row
        states.append(state)
    return np.array(states), np.stack(states, 1)


TABLE = np.linspace(-6, 6, 16, dtype="f4")
TABLES = [TABLE]

IN_NUMPY = {
    "copies": lambda x, y: copy.deepcopy(x * 3 + y) - copy.copy(x) * 3,
    "lookups": lambda x, y: TABLE[x.argsort(1)] * y + TABLES[0][y.argsort(0)],
    "assignments": assigns,
    "loop": scans,
    "statistics": lambda x, y: (
        x.var(0, ddof=1),
        y.std(),
        np.mean(x, axis=(0, 1)),
        np.linalg.norm(x, axis=1),
        x.max(),
    ),
    "products": lambda x, y: (
        np.einsum("ik,jk->ij", x, y)
        + x.dot(y.T)
        + np.tensordot(x, y, (1, 1))
        + np.outer(x[:, 0], y[:, 0])
    ),
    "erf": lambda x, y: (
        np.vectorize(math.erf)(x) + np.frompyfunc(math.erf, 1, 1)(y).astype(x.dtype)
    ),
    "masks": lambda x, y: (
        np.where(np.tril(np.ones((6, 8), bool), 1), x, 0) + np.triu(y) + x.clip(-1, 1)
    ),
    "orders": lambda x, y: (
        np.take_along_axis(y, x.argsort(1), 1),
        x.argmax(0),
        np.sort(y),
        np.cumsum(x, 1),
    ),
    "shapes": lambda x, y: np.concatenate(
        [*np.split(x, 2, 1), np.pad(y, ((0, 0), (1, 2)))], -1
    ).reshape(3, -1)[::-1, None],
    "fourier": lambda x, y: np.fft.ifft(np.fft.fft(x) * np.exp(1j * y)).real,
    "tables": lambda x, y: (
        x * np.cos(np.arange(8) / 3) + np.full(8, 0.1) + np.eye(6, 8) + np.linspace(0, 1, 8)
    ),
    "scalars": lambda x, y: (
        x / float(np.abs(x).max()) + (y if isinstance(y, np.ndarray) and y[0, 0] < 9 else 0)
    ),
}


@pytest.mark.parametrize("name", IN_NUMPY)
def test_a_function_passes_its_own_result_and_no_other(name):
    passes_only_its_own_result(IN_NUMPY[name], np.array)


def test_scipys_functions_are_steps():
    scope = {"special": pytest.importorskip("scipy.special")}
    scope["logsumexp"] = scope["special"].logsumexp
    reference = eval("lambda x, y: special.softmax(x, 1) * special.erf(y) + logsumexp(y, 0)", scope)
    passes_only_its_own_result(reference, np.array)


BUFFERS = [np.zeros(9)]


def stores_elsewhere(x):
    BUFFERS[0][:] = x
    return BUFFERS[0]


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x + np.random.normal(size=x.shape) + np.empty(9) * 0, "random numbers"),
        (stores_elsewhere, "made elsewhere"),
        (lambda x: x.nothing, "raised AttributeError"),
    ],
)
def test_what_cannot_be_followed_is_an_error_that_names_the_line(reference, words):
    state = np.random.get_state()[1:3]
    with pytest.raises(InputError, match=r"line \d+ of test_following_numpy.py, `") as raised:
        check(reference, np.zeros(9), got=np.zeros(9))
    assert words in str(raised.value)
    assert np.__class__.__name__ == "module"
    np.testing.assert_equal(np.random.get_state()[1:3], state)
