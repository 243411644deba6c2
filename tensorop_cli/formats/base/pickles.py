"""What a pickle describes, as inert data. Nothing that it names is imported, called or hashed.

Python's own unpickler is not used, even with stand-ins: a few crafted bytes make it allocate
gigabytes for its memo, or hash a tuple without end.
"""

import pickletools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorop_cli.core.errors import InputError

MAX_STEPS = 5_000_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# Those that only put their argument on the stack: numbers, text and bytes.
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg
    and not opcode.stack_before
    and opcode.stack_after not in ([], [pickletools.anyobject])
}


class Global(NamedTuple):
    """The name of a class, a function or a constant."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(slots=True, eq=False, repr=False)
class Made:
    """What calling `maker` would give, with what is then added to it."""

    maker: Any
    args: Any = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None
    by_new: bool = False
    """`maker` is a class, and `args` go to its `__new__`, as a named tuple's fields do."""


DICT, LIST, SET = (Global("builtins", name) for name in ("dict", "list", "set"))
PERSISTENT = Global("pickle", "persistent_id")
"""The maker of what is kept outside the pickle. Its `args` are the id."""


class InertUnpickler:
    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name
        self.persistent: list[Made] = []
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        """The file's next pickle."""
        self._stack, self._below_marks, self._memo = [], [], {}
        try:
            with warnings.catch_warnings(action="ignore"):  # Of bad escapes in old strings.
                for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):
                    if count == MAX_STEPS:
                        raise InputError(
                            f"{self._name} has a pickle past the limit of {MAX_STEPS:,} steps"
                        )
                    self._step(opcode.name, argument)
            return self._stack.pop()
        except InputError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            raise InputError(
                f"{self._name} is truncated or damaged: its pickle cannot be read"
            ) from None

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        if opcode in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif opcode == "MARK":
            self._below_marks.append(stack)
            self._stack = []
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            items = [stack.pop()] if opcode == "APPEND" else self._since_mark()
            self._stack[-1].items += items
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._top(2) if opcode == "SETITEM" else self._since_mark()
            self._stack[-1].pairs += _paired(items)
        elif opcode == "POP_MARK" or (opcode == "POP" and not stack):
            self._since_mark()
        elif opcode in ("POP", "BUILD"):
            state = stack.pop()
            if opcode == "BUILD" and isinstance(stack[-1], Made):
                stack[-1].state = state
        elif opcode not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            value = self._value(opcode, argument)
            self._stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _TUPLES:
            return tuple(self._top(_TUPLES[opcode]))
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._since_mark())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args = self._top(3 if opcode == "NEWOBJ_EX" else 2)[:2]
                return Made(maker, args, by_new=opcode != "REDUCE")
            case "BINPERSID":
                self.persistent.append(Made(PERSISTENT, self._stack.pop()))
                return self.persistent[-1]
            case "GLOBAL":
                return Global(*argument.split(" ", 1))
            case "STACK_GLOBAL" if all(isinstance(each, str) for each in self._stack[-2:]):
                return Global(*self._top(2))
            case "EMPTY_DICT" | "DICT":
                return Made(DICT, pairs=_paired(self._since_mark()) if opcode == "DICT" else [])
            case "EMPTY_LIST" | "LIST":
                return Made(LIST, items=self._since_mark() if opcode == "LIST" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Made(SET, items=self._since_mark() if opcode == "FROZENSET" else [])
            case "OBJ":
                return Made(self._since_mark()[0])
            case "INST":
                return Made(Global(*argument.split(" ", 1)), tuple(self._since_mark()))
            case "DUP":
                return self._stack[-1]
        raise ValueError(opcode)

    def _top(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items


def holders(root: Any, is_wanted: Callable[[Made], bool]) -> set[int]:
    """The ids of all that is wanted, or holds what is at any depth."""
    parents: dict[int, list[int]] = {id(root): []}
    waiting, found = [root], []
    while waiting:
        parts = value = waiting.pop()
        if isinstance(value, Made):
            found += [id(value)] * is_wanted(value)
            parts = (value.args, value.state, *value.items, *(each for _, each in value.pairs))
        for part in parts if type(parts) is tuple else ():
            if isinstance(part, Made | tuple):
                waiting += [part] * (id(part) not in parents)
                parents.setdefault(id(part), []).append(id(value))
    for each in found:  # It grows meanwhile.
        found += parents.pop(each, ())
    return set(found)


def _paired(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))
