"""Finding someone's kernel, and the exceptions that they name."""

import builtins
import os
import sys
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list


def load_kernel(spec: str) -> tuple[Any, ModuleType]:
    """And its module, from `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise InputError(f"{spec!r} names no kernel", "Write FILE.py:FUNCTION or MODULE:FUNCTION.")
    is_file, path = place.endswith(".py") or os.sep in place, os.path.expanduser(place)
    if is_file and not os.path.isfile(path):
        raise InputError(f"{place}: no such file")
    # It may import what lies beside it.
    sys.path.insert(0, os.path.abspath(os.path.dirname(path)))
    try:
        module = _run_file(path) if is_file else import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {place} raised {described(error)}") from None
    try:
        return reduce(getattr, name.split("."), module), module
    except AttributeError:
        own = [key for key, each in vars(module).items() if callable(each) and key[0] != "_"]
        hint = f"It has {format_list(own[:10])}." if own else None
        raise InputError(f"{place} has no {name!r}", hint) from None


def load_reference(given: Any) -> tuple[Any, str | None]:
    """From itself or its name. And the name by which a command can load it, if it has one."""
    reference = load_kernel(given)[0] if isinstance(given, str) else given
    if not callable(reference):
        raise InputError(f"the reference is a {type(reference).__name__}, which cannot be called")
    if isinstance(given, str):
        return reference, given
    module = sys.modules.get(getattr(reference, "__module__", None) or "")
    names = [name for name, each in vars(module).items() if each is reference] if module else []
    if module is None or not names:
        return reference, None
    is_in_package = module.__package__ and module.__name__ != "__main__"
    place = module.__name__ if is_in_package else getattr(module, "__file__", None)
    return reference, place and f"{place}:{names[0]}"


def _run_file(path: str) -> ModuleType:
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


def exception_type(given: Any, module: ModuleType | None) -> type[Exception]:
    """A name is looked up in the kernel's module, then among Python's own, then by importing."""
    found = given
    if isinstance(given, str):
        first, *others = given.split(".")
        start = getattr(module, first, None) or getattr(builtins, first, None)
        try:
            found = reduce(getattr, others, start) if start else resolve_name(given)
        except (ImportError, AttributeError, ValueError):
            found = None
    if not (isinstance(found, type) and issubclass(found, Exception)):
        hint = "Name one of Python's, one in the kernel's module, or MODULE.NAME."
        raise InputError(f"--declines: {given!r} is not a type of exception", hint)
    return found
