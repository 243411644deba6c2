"""Softmax, logsoftmax and their gradients."""

from tensorop_cli.ops.softmax.declarations import OPS as OPS
