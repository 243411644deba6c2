"""The ops: their parameters, what they infer and check, and what they lower to."""

from tensorop_cli.ops.broadcast import BROADCAST
from tensorop_cli.ops.groupnorm import GROUPNORM, GROUPNORM_BACKWARD
from tensorop_cli.ops.layernorm import LAYERNORM, LAYERNORM_BACKWARD
from tensorop_cli.ops.norm import NORM
from tensorop_cli.ops.permute import PERMUTE
from tensorop_cli.ops.reshape import RESHAPE
from tensorop_cli.ops.rmsnorm import RMSNORM, RMSNORM_BACKWARD

OPS = {
    op.name: op
    for op in (
        LAYERNORM,
        RMSNORM,
        GROUPNORM,
        LAYERNORM_BACKWARD,
        RMSNORM_BACKWARD,
        GROUPNORM_BACKWARD,
        NORM,
        BROADCAST,
        RESHAPE,
        PERMUTE,
    )
}
