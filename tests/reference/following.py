import numpy as np

from tensorop_cli.testing import assert_correct, check


def changed(result, change):
    if isinstance(result, dict):
        return {name: changed(each, change) for name, each in result.items()}
    return (
        tuple(changed(each, change) for each in result)
        if isinstance(result, tuple)
        else change(result)
    )


def passes_only_its_own_result(reference, made):
    x, y = np.random.default_rng(1).normal(size=(2, 6, 8)).astype("f4")
    own = reference(made(x), made(y))
    assert_correct(reference, made(x), made(y), got=own)
    assert_correct(
        reference, made(x), made(y), got=reference(made(x.astype("f8")), made(y.astype("f8")))
    )
    wrong = changed(own, lambda each: each * 1.001 if "int" not in str(each.dtype) else each)
    assert not check(reference, made(x), made(y), got=wrong)
