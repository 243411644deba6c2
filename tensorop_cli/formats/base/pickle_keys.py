"""The keys of what a pickle describes: dicts, lists and tuples are groups."""

from collections.abc import Iterator
from typing import Any

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import MAX_BYTES, MAX_RANK
from tensorop_cli.core.text import plural
from tensorop_cli.formats.base.pickles import DICT, LIST, PERSISTENT, Global, Made

MAX_DEPTH = 64
# A pickle can name one list twice at each level, and so describe more keys than any memory holds.
_MAX_KEYS, _MAX_KEY_CHARACTERS = 500_000, 50_000_000


def leaves(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """All that is not a dict or a list, in the order of writing. A str says what is left out."""
    keys = characters = 0

    def walk(key: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal keys, characters
        value = _unwrapped(value)
        children = _children(value)
        keys, characters = keys + 1 + len(children or ()) // 64, characters + len(key)
        if keys > _MAX_KEYS or characters > _MAX_KEY_CHARACTERS:
            raise InputError(f"{name} describes more keys than the limit of {_MAX_KEYS:,}")
        if children is None:
            yield key, value if isinstance(value, Made) else _what_is(value)
        elif id(value) in above:
            yield key, "a reference to what holds it"
        elif len(above) == MAX_DEPTH:
            yield key, f"unreadable: nested past the limit of {MAX_DEPTH} levels"
        elif _is_list_of_plain_values(value, children):
            yield key, f"a Python list of {plural(len(children), 'value')}"
        else:
            for label, child in children:
                inner = f"{key}/{_label(label)}" if above else _label(label)
                yield from walk(inner, child, (*above, id(value)))

    return walk("", root, ())


def _unwrapped(value: Any) -> Any:
    """The plain tuple, list or dict that a named tuple or one of libtorch's wrappers stands for."""
    for _ in range(2):  # A type's tag may lie around a typed list.
        if not isinstance(value, Made) or type(args := value.args) is not tuple or not args:
            break
        maker = name_of(value.maker)
        if maker.startswith(("torch.jit._pickle.", "torch.return_types.")):
            value = args[0]
        elif value.state is not None or value.items or value.pairs:
            break
        elif value.by_new and any(isinstance(each, Made | tuple) for each in args):
            return args  # The names of the fields are in the class, and not in the file.
        elif maker.endswith("._reconstructor") and type(args[-1]) is tuple:
            return args[-1]  # The same, before protocol 2.
    return value


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """Of a dict or a list, or of any class that is filled as they are."""
    if type(value) is tuple:
        return list(enumerate(value))
    if not isinstance(value, Made):
        return None
    is_dict = value.maker is DICT or name_of(value.maker) == "collections.OrderedDict"
    if is_dict and not value.pairs and type(value.args) is tuple and value.args:
        # Python 2 gives an OrderedDict a list of pairs.
        pairs: list[Any] = [
            getattr(each, "items", ()) for each in getattr(value.args[0], "items", ())
        ]
        return [(pair[0], pair[1]) for pair in pairs if len(pair) == 2]
    if is_dict or value.pairs:
        return value.pairs
    return list(enumerate(value.items)) if value.items or value.maker is LIST else None


def _is_list_of_plain_values(value: Any, children: list[tuple[Any, Any]]) -> bool:
    is_list = type(value) is tuple or bool(value.items)
    return is_list and not any(isinstance(child, Made | tuple) for _, child in children)


def _label(key: Any) -> str:
    parts = key[:MAX_RANK] if type(key) is tuple else (key,)
    return ",".join(map(_plain_text, parts)) or "''"


def _plain_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    is_short_number = isinstance(value, int | float) and not abs(value) > MAX_BYTES
    return str(value) if is_short_number or isinstance(value, str | None | Global) else "object"


def _what_is(value: Any) -> str:
    if isinstance(value, Global):
        return f"the Python name {str(value)[:200]}"
    return "Python's None" if value is None else f"a Python {type(value).__name__}"


def name_of(maker: Any) -> str:
    if isinstance(maker, Made) and maker.maker is PERSISTENT and type(maker.args) is tuple:
        maker = maker.args[1:2] and maker.args[1]  # The stream keeps a module's class so.
    return str(maker)[:200] if isinstance(maker, Global) else "an unnamed class"
