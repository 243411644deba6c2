"""Normalisations by a mean and a variance, or a root mean square, and their gradients."""

from tensorop_cli.ops.normalise.batchnorm import BATCHNORM, BATCHNORM_BACKWARD
from tensorop_cli.ops.normalise.groupnorm import (
    GROUPNORM,
    GROUPNORM_BACKWARD,
    INSTANCENORM,
    INSTANCENORM_BACKWARD,
)
from tensorop_cli.ops.normalise.layernorm import LAYERNORM, LAYERNORM_BACKWARD
from tensorop_cli.ops.normalise.rmsnorm import RMSNORM, RMSNORM_BACKWARD

OPS = (
    LAYERNORM,
    RMSNORM,
    GROUPNORM,
    INSTANCENORM,
    BATCHNORM,
    LAYERNORM_BACKWARD,
    RMSNORM_BACKWARD,
    GROUPNORM_BACKWARD,
    INSTANCENORM_BACKWARD,
    BATCHNORM_BACKWARD,
)
