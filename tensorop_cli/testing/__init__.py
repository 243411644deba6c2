"""Checking a kernel from its own tests, on NumPy, PyTorch, JAX or CuPy arrays."""

from tensorop_cli.testing.checks import assert_correct, check, compare
from tensorop_cli.testing.kernels import verify
from tensorop_cli.testing.models import audit, capture
from tensorop_cli.testing.report import CheckReport

__all__ = ["CheckReport", "assert_correct", "audit", "capture", "check", "compare", "verify"]
