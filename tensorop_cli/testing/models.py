"""Recording a model's run, and finding its first bad layer."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensorop_cli.api.keywords import errors_in_keywords
from tensorop_cli.cli.commands.audit import audit_job
from tensorop_cli.testing.report import CheckReport

_Path = str | os.PathLike[str]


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
    against: _Path | None = None,
    *,
    rename: Mapping[str, str] | Sequence[str] = (),
    keys: Mapping[str, str] | Sequence[str] = (),
    ops: Mapping[str, str] | Sequence[str] = (),
    precision: Any = None,
    partial: bool = False,
    plot: _Path | None = None,
    force: bool = False,
) -> CheckReport:
    """As `tensorop audit`. `rename`, `keys` and `ops` hold what its repeatable flags would."""
    from tensorop_cli.auditing.run import run_audit

    paths = {"trace": trace, "against": against, "plot": plot}
    given: dict[str, Any] = {name: each and os.fspath(each) for name, each in paths.items()}
    for name, pairs in {"rename": rename, "key": keys, "op": ops}.items():
        if isinstance(pairs, Mapping):
            pairs = [f"{left}={right}" for left, right in pairs.items()]
        given[name] = [pairs] if isinstance(pairs, str) else pairs
    with errors_in_keywords():
        job = audit_job(given | {"precision": precision, "partial": partial, "force": force})
        return CheckReport.of(run_audit(job))
