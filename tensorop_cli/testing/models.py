"""Recording a model's run, and finding its bad layers."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensorop_cli.api.keywords import errors_in_keywords
from tensorop_cli.auditing.job import PRECISION, AuditJob
from tensorop_cli.cli.commands.audit import layer_ops
from tensorop_cli.cli.parsing import split_pairs
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import Settings
from tensorop_cli.testing.report import CheckReport

_Path = str | os.PathLike[str]
_Pairs = Mapping[str, str] | Sequence[str]


def capture(
    model: Any,
    path: _Path,
    *,
    layers: str | type | Sequence[str | type] = (),
    ops: Mapping[Any, Any] | None = None,
) -> AbstractContextManager[None]:
    """Records the calls of a torch.nn.Module's layers within a `with` block, replacing `path`.

    `layers` chooses some, by class or by a pattern of their names. `ops` maps the same to what
    they compute: an op's name, `(name, keywords)`, None, or a function from the module to one.
    """
    from tensorop_cli.tracing.pytorch import record_module

    chosen = [layers] if isinstance(layers, str | type) else layers
    return record_module(model, os.path.expanduser(path), chosen, ops or {})


def audit(
    trace: _Path,
    against: Any = None,
    *,
    inputs: Any = None,
    weights: _Path | Mapping[str, Any] | None = None,
    rename: _Pairs = (),
    keys: _Pairs = (),
    ops: _Pairs = (),
    precision: Any = None,
    partial: bool = False,
    plot: _Path | None = None,
    force: bool = False,
) -> CheckReport:
    """As `tensorop audit`. `against` is a torch.nn.Module, or the path of its trace.

    `inputs` are the module's keywords, or a tuple of its arguments, unless the trace holds them.
    `weights` are the port's own. `rename`, `keys` and `ops` hold what the repeatable flags would.
    """
    from tensorop_cli.auditing.run import run_audit

    is_live = not isinstance(against, str | os.PathLike | None)
    with errors_in_keywords():
        job = AuditJob(
            os.fspath(trace),
            type(against).__name__ if is_live else against and os.fspath(against),
            Settings.read({}),
            list(map(RenameRule.parse, _texts(rename))),
            split_pairs("--key", "ROLE=PATTERN", _texts(keys)),
            layer_ops(_texts(ops)),
            PRECISION.value(precision),
            partial,
            os.path.expanduser(plot) if plot else None,
            force,
            model=against if is_live else None,
            inputs=inputs,
            weights=os.fspath(weights) if isinstance(weights, os.PathLike) else weights,
        )
        return CheckReport.of(run_audit(job))


def _texts(given: _Pairs) -> Sequence[str]:
    if isinstance(given, Mapping):
        return [f"{left}={right}" for left, right in given.items()]
    return [given] if isinstance(given, str) else given
