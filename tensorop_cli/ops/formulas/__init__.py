"""Ops that are a formula: docs/architecture.md shows how to declare one with these names."""

from tensorop_cli.ops.formulas.declaration import Convention as Convention
from tensorop_cli.ops.formulas.declaration import Formula as Formula
from tensorop_cli.ops.formulas.declaration import OpTrial as OpTrial
from tensorop_cli.ops.formulas.declaration import Terms as Terms
from tensorop_cli.ops.formulas.inference import formula_op as formula_op
from tensorop_cli.ops.formulas.inference import statistic_dtype as statistic_dtype
from tensorop_cli.ops.formulas.shapes import Shapes as Shapes
