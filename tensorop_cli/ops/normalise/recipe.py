"""One call of a normalisation, as its passes and its model need it."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.normalise.units import Units


class Update(NamedTuple):
    """Of the running statistics: `old * kept + new * taken`."""

    kept: float
    taken: float
    unbiased: bool


class Recipe(NamedTuple):
    units: Units
    eps: float
    centred: bool
    affine: Mapping[str, Shape]
    """The shape of each weight or bias in the units' domain."""
    inputs: Mapping[str, DType]
    outputs: Mapping[str, DType]
    rstd_holds_variance: bool
    weight_offset: float
    update: Update | None
    frozen: bool
    """The statistics do not depend on x: batchnorm in inference."""
    weighs_rows: bool
    """A layernorm's or rmsnorm's weight or bias differs from row to row."""
