"""A formula's trials as tensors, for `probe` and `verify`."""

from collections.abc import Collection, Mapping

import numpy as np

from tensorop_cli.core.dtypes import DTYPES, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.ops.formulas.declaration import OpTrial, Terms
from tensorop_cli.ops.op import Op
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import Tensor


def trials_for(
    op: Op,
    offered: Collection[str],
    fixed: Mapping[str, object],
    always: Collection[str],
    usual: Mapping[str, int] = {},
) -> list[OpTrial]:
    """Each with all its sizes, and only the `offered` inputs and parameters. None comes twice.

    Every one has the `fixed` parameters and the inputs in `always`. `usual` replaces sizes.
    """
    if op.formula is None or not op.formula.trials:
        raise InputError(f"{op.name} declares no inputs to try")
    found: dict[str, OpTrial] = {}
    for trial in op.formula.trials:
        sizes = {**op.formula.trials[0].sizes, **usual, **(trial.sizes if found else {})}
        params = {name: each for name, each in trial.params.items() if name in offered} | dict(
            fixed
        )
        sides = tuple(
            side.name
            for side in op.inputs
            if side.required
            or side.name in always
            or (side.name in trial.sides and side.name in offered)
        )
        special = {side.name for side in op.inputs if side.on_request}.intersection(trial.sides)
        if special and special.isdisjoint(sides):
            continue
        key = repr((sizes, sorted(params.items()), sides, trial.values))
        found.setdefault(key, trial._replace(sizes=sizes, params=params, sides=sides))
    return list(found.values())


def drawn(op: Op, trial: OpTrial, dtype: DType, seed: int = 0) -> dict[str, Tensor]:
    """x and the trial's sides. What is drawn in float64 is rounded to the dtype."""
    assert op.formula is not None and op.formula.draw is not None
    params = {each.name: each.default for each in op.params} | dict(trial.params)
    terms = Terms(
        **params, name=trial.name, sizes=trial.sizes, sides=trial.sides, values=trial.values
    )
    arrays, tensors = op.formula.draw(np.random.default_rng(seed), terms), {}
    for name in ("x", *trial.sides):
        values = np.array(arrays[name], order="C")
        if values.dtype != np.float64:
            tensors[name] = array_tensor(values, DTYPES[values.dtype.name])
            continue
        carried = np.empty(values.shape, dtype.carrier)
        dtype.round_into(carried.reshape(-1), values.reshape(-1))
        tensors[name] = array_tensor(carried, dtype)
    return tensors
