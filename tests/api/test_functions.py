"""How the Python functions take their arguments, and what they tell editors."""

import ast
import inspect
import pickle

import numpy as np
import oracle
import pytest
import signatures

import tensorop_cli
from tensorop_cli import InputError, TensorOpError, broadcast, layernorm, norm, permute
from tensorop_cli.ops import OPS

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def test_the_signatures_are_those_of_the_declarations():
    written, wanted = (
        ast.dump(ast.parse(text)) for text in (signatures.PATH.read_text(), signatures.text())
    )
    assert written == wanted, "Run: python tests/api/signatures.py"


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_the_signature_says_what_the_function_takes_and_returns(op):
    declared = {
        node.name: node for node in ast.parse(signatures.text()).body if hasattr(node, "name")
    }
    keywords = [each.arg for each in declared[op.function_name].args.kwonlyargs]
    options = [field.target.id for field in declared["_Options"].body]
    function = getattr(tensorop_cli, op.function_name)
    assert list(inspect.signature(function).parameters) == ["x", *keywords, *options]
    assert len(op.outputs) == 1 or op.tuples[-1]._fields == op.outputs
    assert op.function_name in tensorop_cli.__all__


def test_everything_public_exists_and_nothing_else_does():
    assert all(getattr(tensorop_cli, name) for name in dir(tensorop_cli))
    with pytest.raises(AttributeError):
        _ = tensorop_cli.convolution


def test_functions_and_results_pickle():
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(layernorm))(X)))
    assert isinstance(result, tensorop_cli.Normalized)
    oracle.check("layernorm", X, {}, result)


def test_every_default_may_be_passed_back():
    defaults = {name: p.default for name, p in inspect.signature(layernorm).parameters.items()}
    oracle.check("layernorm", X, {}, layernorm(**defaults | {"x": X}))


def test_a_misspelt_keyword_is_named_with_its_neighbour():
    with pytest.raises(TypeError, match=r"'keepdim'\. Did you mean 'keepdims'\?"):
        norm(X, keepdim=True)


@pytest.mark.parametrize(
    "given",
    [X.tolist(), X.astype(">f4"), memoryview(X), np.broadcast_to(X, X.shape)],
    ids=["list", "big-endian", "buffer", "read-only"],
)
def test_anything_that_numpy_reads_as_numbers(given):
    values = np.asarray(given)
    oracle.check("norm", values.astype(values.dtype.name), {}, norm(given))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ma.masked_less(X, 0), "masked"),
        ([[1.0], [1.0, 2.0]], "cannot be read as an array"),
        ("x.npy", "has dtype"),
        (None, "has dtype"),
    ],
)
def test_anything_else_is_refused(given, message):
    with pytest.raises(InputError, match=message) as raised:
        layernorm(given)
    assert isinstance(raised.value, TensorOpError)


def test_inputs_are_left_alone_and_views_share_their_memory():
    x = X.copy()
    assert not np.shares_memory(layernorm(x, weight=x[0]).y, x)
    np.testing.assert_array_equal(x, X)
    assert np.shares_memory(permute(x, dims=(1, 0)), x)
    assert not broadcast(x, to=(2, 3, 8)).flags.writeable


def test_a_warning_points_at_the_caller():
    with pytest.warns(UserWarning, match="past 2") as caught:
        norm(np.array([2**60]))
    assert caught[0].filename == __file__


def test_a_repeated_call_still_sees_what_changed():
    for keywords in ({"p": 1}, {"p": 3}, {"p": 1, "dim": 0}, {"p": 1, "out_dtype": "float16"}):
        for x in (X, X + 1, X.T.copy().T, X[:2]):
            oracle.check("norm", x, keywords, norm(x, **keywords))
