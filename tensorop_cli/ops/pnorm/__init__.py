"""The p-norms, and dividing by one."""

from tensorop_cli.ops.pnorm.norm import NORM
from tensorop_cli.ops.pnorm.normalize.declaration import NORMALIZE

OPS = (NORM, NORMALIZE)
