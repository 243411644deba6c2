"""Where outputs go: the rules of `-o [NAME=]REF`. Standard library only."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from tensorop_cli.core.dtypes import find_dtype
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.registry import OUTPUT_SUFFIXES, PIPE_FORMAT, WRITABLE, format_by_suffix
from tensorop_cli.store.reader import Reader
from tensorop_cli.store.references import cuts, parse_suffix, split_name, split_output

STDOUT = "-"


def resolve_targets(specs: Sequence[str], names: Sequence[str]) -> list[Target]:
    """The targets of these `-o` values, for an op whose main output is `names[0]`."""
    targets = list(dict.fromkeys(target for spec in specs for target in _resolve(spec, names)))
    if len(targets) > 1:
        _refuse_clashes(targets)
    return targets


def is_stream(path: str) -> bool:
    """Whether the path is a pipe or a device, which is written to and never replaced."""
    if path == STDOUT or path == "/dev/stdout" or path.startswith("/dev/fd/"):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _resolve(spec: str, names: Sequence[str]) -> list[Target]:
    if "\0" in spec:
        raise InputError(f"the output {spec!r} holds a NUL character")
    name, ref = split_name(spec, names)
    path, key = split_output(os.path.expanduser(ref))
    format = format_by_suffix(path) or (PIPE_FORMAT if is_stream(path) else None)
    if format is None:
        raise _unknown_suffix(path)
    if not format.keyed:
        if key is not None:
            keyed = sorted(each.suffixes[0] for each in WRITABLE if each.keyed)
            raise InputError(
                f"{path} holds one tensor, so takes no key ({key!r})",
                f"Leave out the key, or write to {format_list(keyed, 'or')}.",
            )
        return [Target(name or names[0], path, path, None, format)]
    key = key or ""
    if format.nested and {".", ".."} & set(key.split("/")):
        raise InputError(f"the key {key!r} cannot hold '.' or '..' as a part")
    _refuse_suffix(path, key)
    is_group = key == "" or key.endswith("/")
    key = (re.sub("/+", "/", key) if format.nested else key).lstrip("/")
    chosen = [name] if name else names if is_group else names[:1]
    keys = [key + each if is_group else key for each in chosen]
    return [
        Target(each, f"{path}:{full}", path, full, format)
        for each, full in zip(chosen, keys, strict=True)
    ]


def _refuse_suffix(path: str, key: str) -> None:
    """A new key that reads as a slice or a dtype of another would hide that reading for good."""
    for _, rest in cuts(key, "@["):
        try:
            suffix = parse_suffix(rest)
        except InputError:
            continue
        if not rest or _is_stored(path, key):
            continue
        if suffix.dtype is not None:
            raise InputError(f"the output key {key!r} ends in a dtype", "Use --out-dtype.")
        raise InputError(
            f"the output key {key!r} ends in a slice", "An output is a whole tensor: rename it."
        )


def _is_stored(path: str, key: str) -> bool:
    with suppress(InputError), Reader(memory=0) as reader:
        entry = reader.open(f"{path}:{key}").entry
        return entry is not None and entry.key.lstrip("/") == key.lstrip("/")
    return False


def _unknown_suffix(path: str) -> InputError:
    if os.path.isdir(path):
        return InputError(
            f"the output {path} is a folder", f"Name a file in it: {os.path.join(path, 'y.npy')}."
        )
    hint = f"End its name in {format_list(OUTPUT_SUFFIXES, 'or')}; '-' is standard output."
    if "@" in path and find_dtype(path.rpartition("@")[2].partition(":")[0]):
        hint = "An output takes no @DTYPE. Use --out-dtype."
    elif path.endswith("]"):
        hint = "An output takes no slice."
    return InputError(f"the suffix of the output {path!r} names no format", hint)


def _refuse_clashes(targets: Sequence[Target]) -> None:
    places: dict[tuple[str, str | None], Target] = {}
    for target in targets:
        path = target.path if target.path == STDOUT else os.path.realpath(target.path)
        first = places.setdefault((path, target.key), target)
        if first is not target:
            place = "standard output" if path == STDOUT else target.ref
            raise InputError(
                f"{first.name} and {target.name} would both be written to {place}",
                "Give each its own file or key.",
            )
    for (path, key), target in places.items():
        while key and target.format.nested and (key := key.rpartition("/")[0]):
            if (path, key) in places:
                raise InputError(
                    f"{places[path, key].ref} cannot be both a tensor and the group of {target.ref}"
                )
