"""The p-norms, and dividing by one."""

from tensorop_cli.ops.pnorm.norm import NORM
from tensorop_cli.ops.pnorm.unit_length.declaration import NORMALIZE

OPS = (NORM, NORMALIZE)
