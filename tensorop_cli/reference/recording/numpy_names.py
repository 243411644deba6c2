"""Seeing the calls for which NumPy has no hook, such as np.zeros and np.asarray.

While a reference runs, the global names by which its code reaches them stand for watched ones.
NumPy itself is left alone, since compiled code relies on getting real arrays from it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensorop_cli.core.dtypes import DTYPES
from tensorop_cli.reference.recording.tape import LIBRARIES

MAKERS = (np.arange, np.linspace, np.zeros, np.ones, np.empty, np.full, np.eye, np.tri, np.indices)
CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_WATCHED = {id(each) for each in MAKERS + CONVERTERS}
_REBINDING = threading.RLock()

Handler = Callable[[Any, Any, dict[str, Any]], Any]
"""Takes a function, and the arguments and keywords of a call to it."""


@contextmanager
def watching(function: Any, handler: Handler, traced: Callable[[str, Any], Any]) -> Iterator[None]:
    """In the modules of this function and of those that it names, on this thread only.

    Each global array is replaced by what `traced` makes of its name and itself.
    """
    thread = threading.get_ident()

    def on_this_thread(called: Any, args: Any, keywords: dict[str, Any]) -> Any:
        is_ours = threading.get_ident() == thread
        return handler(called, args, keywords) if is_ours else called(*args, **keywords)

    with _REBINDING, ExitStack() as undo:
        for scope, name in _global_names(function):
            is_array = type(scope[name]) is np.ndarray and scope[name].dtype.name in DTYPES
            replaced = (
                traced(name, scope[name]) if is_array else watched(scope[name], on_this_thread)
            )
            if replaced is not scope[name]:
                undo.callback(scope.__setitem__, name, scope[name])
                scope[name] = replaced
        yield


def watched(given: Any, handler: Handler) -> Any:
    """A function of SciPy's is one step, since it would turn its arguments into plain arrays."""
    if isinstance(given, ModuleType):
        is_watched = given is np or f"{given.__name__}.".startswith("scipy.")
        return _Module(given, handler) if is_watched else given
    if given is np.vectorize:
        return lambda *args, **keywords: watched(np.vectorize(*args, **keywords), handler)
    is_scipys = isinstance(given, FunctionType) and str(given.__module__).startswith("scipy.")
    if is_scipys or id(given) in _WATCHED or isinstance(given, np.vectorize):
        return lambda *args, **keywords: handler(given, args, keywords)
    return given


class _Module:
    def __init__(self, module: ModuleType, handler: Handler) -> None:
        self._module, self._handler = module, handler

    def __getattr__(self, name: str) -> Any:
        return watched(getattr(self._module, name), self._handler)


def _global_names(function: Any) -> list[tuple[dict[str, Any], str]]:
    """Those that its code uses, and the code of the functions, classes and modules so named."""
    found, seen, waiting = [], {}, [function]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, partial | MethodType):
            waiting += [each.func] if isinstance(each, partial) else [each.__func__, each.__self__]
        elif f"{getattr(each, '__module__', 'builtins')}.".startswith((*LIBRARIES, "builtins.")):
            continue
        elif isinstance(each, FunctionType):
            scope, names = each.__globals__, _names_in(each.__code__)
            own = [name for name in names if name in scope]
            found += [(scope, name) for name in own]
            waiting += [scope[name] for name in own]
            modules = (vars(scope[name]) for name in own if isinstance(scope[name], ModuleType))
            waiting += [module[name] for module in modules for name in names if name in module]
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # It is not yet filled.
                    waiting.append(cell.cell_contents)
        else:
            classes = (each if isinstance(each, type) else type(each)).__mro__
            waiting += [
                getattr(member, "__func__", member)
                for own in classes
                for member in vars(own).values()
            ]
    return found


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
