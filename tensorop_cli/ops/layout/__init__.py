"""Ops that move values and compute none."""

from tensorop_cli.ops.layout.broadcast import BROADCAST
from tensorop_cli.ops.layout.permute import PERMUTE
from tensorop_cli.ops.layout.reshape import RESHAPE

OPS = (BROADCAST, RESHAPE, PERMUTE)
