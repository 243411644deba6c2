"""Finding someone's kernel, and calling it with what its signature names."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.ops.op import Op

_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def load_kernel(spec: str) -> Any:
    """From `FILE.py:FUNCTION` or `MODULE:FUNCTION`. Either may import what lies beside it."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise InputError(f"{spec!r} names no kernel", "Write FILE.py:FUNCTION or MODULE:FUNCTION.")
    is_file, path = place.endswith(".py") or os.sep in place, os.path.expanduser(place)
    if is_file and not os.path.isfile(path):
        raise InputError(f"{place}: no such file")
    sys.path.insert(0, os.path.abspath(os.path.dirname(path)))
    try:
        module = _run_file(path) if is_file else import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} raised {described(error)}") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, each in vars(module).items() if callable(each) and key[0] != "_"]
        hint = f"It has {format_list(own[:10])}." if own else None
        raise InputError(f"{place} has no {name!r}", hint) from None


def _run_file(path: str) -> Any:
    name = f"_kernel_{os.path.splitext(os.path.basename(path))[0]}"
    loader = SourceFileLoader(name, path)
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    # Dataclasses and compilers look a function's module up by its name.
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


def described(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


class BoundKernel:
    """x goes to the parameter of that name, or else to the first that is no keyword of the op."""

    def __init__(self, function: Callable[..., Any], op: Op) -> None:
        if not callable(function):
            raise InputError(f"the kernel is a {type(function).__name__}, which cannot be called")
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Many compiled functions have no signature.
            declared = []
        own = {each.name: each for each in declared if each.kind not in _ANY_NUMBER}
        known = [each.name for each in op.inputs] + [each.name for each in op.params]
        others = [name for name in own if name not in known]
        self._function, self._own = function, own
        self._x = "x" if "x" in own else next(iter(others), None)
        self.named = [name for name in known if name in own]
        self.optional = [name for name in self.named if own[name].default is None]
        hint = f"Name its parameters {format_list(['x', *known], 'or')}, or wrap it in a lambda."
        for name in others:
            if name != self._x and own[name].default is inspect.Parameter.empty:
                raise InputError(f"the kernel needs {name!r}, which {op.name} does not have", hint)
        for side in op.inputs:
            if side.required and side.name not in own:
                raise InputError(f"the kernel does not take {side.name!r}", hint)
        if self._x is None and declared and len(own) == len(declared):
            raise InputError("the kernel has no parameter for x", hint)

    def __call__(self, x: Any, keywords: Mapping[str, Any]) -> Any:
        given = {name: keywords.get(name) for name in self.named}
        if self._x is None:
            return self._function(x, **given)
        given[self._x] = x
        by_position = (each for each in self._own.values() if each.kind == each.POSITIONAL_ONLY)
        return self._function(
            *[given.pop(each.name, each.default) for each in by_position], **given
        )
