"""Saving a failing input with the kernel's outputs, for a command that judges them again."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from tensorop_cli.core.dtypes import FLOAT32, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.params import flag_words
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.jobs.probe import write_tensors
from tensorop_cli.store.targets import resolve_targets
from tensorop_cli.store.transaction import Transaction
from tensorop_cli.verification.attempt import Attempt
from tensorop_cli.verification.views import View


def check_output(
    output: str | None, force: bool, inputs: Iterable[str], outputs: Iterable[str]
) -> None:
    """Refuses now what would fail after the hunt."""
    if output is None:
        return
    names = [*inputs, *map(_key, outputs)]
    targets = resolve_targets([output], names)
    if len(targets) < len(names) or None in (each.key for each in targets):
        hint = "Name a container or a group: failure.h5, or failures.h5:first/."
        raise InputError(f"{output} takes one tensor, and a failure has several", hint)
    planned = [(each, Layout.dense(FLOAT32, (1,))) for each in targets]
    with Transaction(planned, force=force, in_place=False, compress=None, provenance={}) as plan:
        plan.check()


def write_failure(
    attempt: Attempt,
    viewed: tuple[str, View] | None,
    output: str,
    force: bool,
    title: str,
    runtime: Runtime,
    warnings: dict[str, None],
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the references that read back the inputs, and the outputs."""
    tensors, slices = dict(attempt.question.call.tensors), {}
    if viewed:
        name, view = viewed
        dtype, shape, strides, _ = tensors[name].layout
        if view.slice:
            tensors[name] = tensors[name].view(Layout.dense(dtype, view.base(shape)))
            slices[name] = view.slice
        else:
            warnings[f"the saved {name} is dense: the kernel had it with strides {strides}"] = None
    outputs = {_key(name): each for name, each in attempt.outputs.items()}
    refs, more = write_tensors(tensors | outputs, output, force, "verify", title, runtime)
    warnings |= dict.fromkeys(more)
    inputs = {name: refs[name] + slices.get(name, "") for name in tensors}
    return inputs, {name: refs[_key(name)] for name in attempt.outputs}


def command_line(
    first: Sequence[str], flags: Mapping[str, object], last: Sequence[str] = ()
) -> str:
    typed = {name: each.short if isinstance(each, DType) else each for name, each in flags.items()}
    words = (word for pair in typed.items() for word in flag_words(*pair))
    return shlex.join(["tensorop", *first, *words, *last])


def _key(output: str) -> str:
    """An output may have the name of an input."""
    return f"got_{output}"
