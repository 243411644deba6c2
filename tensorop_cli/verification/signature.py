"""A kernel's parameters, and which of our inputs each is given."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list

_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# The frameworks' own functions have these, and none stands for an operand.
_PLUMBING = ("out", "dtype", "device", "stream", "name")


class KernelParameter(NamedTuple):
    name: str
    is_required: bool
    default: object
    """None or a number. Any other is `...`, since it may not be able to leave its process."""
    is_bound: bool
    """By functools.partial."""


class Signature(NamedTuple):
    parameters: Sequence[KernelParameter]
    is_open: bool
    """Whether it has *args or **kwargs, or cannot be read."""
    needs_names: bool = False
    """Whether it has **kwargs and no *args."""


class Binding(NamedTuple):
    names: dict[str, str]
    """Our name for each parameter that we fill."""
    by_position: tuple[str, ...] = ()
    """Our names for what goes first, to a kernel that has no parameters of its own for it."""

    def arguments(
        self, function: Any, values: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        given = {theirs: values.get(ours) for theirs, ours in self.names.items()}
        unnamed = (p for p in declared_by(function) or () if p.kind == p.POSITIONAL_ONLY)
        first = [given.pop(each.name, each.default) for each in unnamed]
        return [*first, *map(values.get, self.by_position)], given


def declared_by(function: Any) -> list[inspect.Parameter] | None:
    # A torch.nn.Module is called with any arguments, and hands them on.
    called = function.forward if hasattr(function, "_call_impl") else function
    try:
        return list(inspect.signature(called).parameters.values())
    except ValueError:  # Many compiled functions have no signature.
        return None


def signature_of(function: Callable[..., Any]) -> Signature:
    declared, bound = declared_by(function), _bound_in(function)
    own = [
        KernelParameter(p.name, p.default is p.empty, _plain(p.default), p.name in bound)
        for p in declared or ()
        if p.kind not in _ANY_NUMBER
    ]
    kinds = tuple(p.kind for p in declared or () if p.kind in _ANY_NUMBER)
    return Signature(own, declared is None or bool(kinds), kinds == _ANY_NUMBER[1:])


def bind_by_name(
    signature: Signature,
    title: str,
    main: str,
    others: Sequence[str],
    required: Collection[str],
    stated: Collection[object] = (),
    usual: Collection[str] = (),
    in_order: bool = False,
) -> Binding:
    """`main` goes to the parameter of that name, or else to the first that has none of `others`.

    `stated` are values that the user says the kernel has built in. The `usual` and the
    `required` inputs also go to a kernel that takes any keyword. With `in_order` they may have
    other names, as in `(query, key, value)`, if just as many parameters are left that need one.
    """
    own = {each.name: each for each in signature.parameters}
    unknown = [p for p in own.values() if p.name not in (main, *others) and not p.is_bound]
    names = {name: name for name in (main, *others) if name in own}
    if signature.needs_names:
        names |= {name: name for name in (*usual, *required) if name not in own}
    if main not in own and unknown:
        names[unknown.pop(0).name] = main
    missing = [name for name in required if name not in names]
    if in_order and len(missing) == sum(each.is_required for each in unknown):
        names |= {unknown.pop(0).name: name for name in missing if unknown[0].is_required}
    hint = (
        f"Name its parameters {format_list([main, *others], 'or')}. "
        "Bind any other with functools.partial, or wrap the kernel in a lambda."
    )
    is_any_left = any(name not in own for name in others)
    for each in unknown:
        if each.is_required:
            raise InputError(f"the kernel needs {each.name!r}, which {title} does not have", hint)
        if is_any_left and _may_be_misnamed(each) and each.default not in stated:
            problem = f"{title} does not have, so it would only be tried as {each.default}"
            raise InputError(f"the kernel takes {each.name!r}, which {problem}", hint)
    if missing := [name for name in required if name not in names.values()]:
        raise InputError(f"the kernel does not take {missing[0]!r}", hint)
    if main in names.values():
        return Binding(names)
    if not signature.is_open:
        raise InputError(f"the kernel has no parameter for {main}", hint)
    return Binding(names, (main,))


def bind_in_order(
    signature: Signature, whose: str, inputs: Sequence[str], params: Sequence[str], may_mix: bool
) -> Binding:
    """Inputs go to the parameters of their names, or else in order to those that are left.

    Unless it `may_mix` the two ways, one name among others that fit is taken to be mistyped.
    """
    own = {each.name: each for each in signature.parameters}
    hint = f"Its parameters are {format_list(own)}." if own else None
    names = {name: name for name in own if name in inputs or name in params}
    unnamed = [name for name in inputs if name not in own]
    if may_mix or len(unnamed) == len(inputs):
        # One with a default such as a block size is a setting, and no input.
        free = (p for p in own.values() if p.is_required or p.default is None)
        left = [p.name for p in free if p.name not in names and not p.is_bound]
        names |= {theirs: unnamed.pop(0) for theirs in left[: len(unnamed)]}
    extra = [name for name in params if name not in own]
    if (unknown := unnamed + extra) and not signature.is_open:
        raise InputError(f"the {whose} does not take {unknown[0]!r}", hint)
    if missing := [name for name, each in own.items() if each.is_required and name not in names]:
        raise InputError(f"the {whose} needs {missing[0]!r}, which is not given", hint)
    names = {name: names[name] for name in own if name in names} | {name: name for name in extra}
    if len(unnamed) < len(inputs) or signature.needs_names:
        return Binding(names | {name: name for name in unnamed})
    return Binding(names, tuple(unnamed))


def _may_be_misnamed(parameter: KernelParameter) -> bool:
    """Whether its default is one that an input, a constant or an axis would have.

    Any other, such as a block size or a switch, is a setting that its author has chosen.
    """
    if parameter.name in _PLUMBING or parameter.name.startswith("_"):
        return False
    default = parameter.default
    return default is None or isinstance(default, float) or default in (-1, 0, 1, 2)


def _plain(default: object) -> object:
    if isinstance(default, Real) and not isinstance(default, bool):
        return int(default) if isinstance(default, Integral) else float(default)
    return None if default is None else ...


def _bound_in(function: Any) -> set[str]:
    if isinstance(function, partial):
        return {*function.keywords, *_bound_in(function.func)}
    return _bound_in(function.__wrapped__) if hasattr(function, "__wrapped__") else set()
