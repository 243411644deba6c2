"""The rest of a transformer, beside its norms and softmax. Each op is a formula."""

from tensorop_cli.ops.transformer import activations, attention, loss, matmul, rope

OPS = (*attention.OPS, *rope.OPS, *matmul.OPS, *activations.OPS, *loss.OPS)
