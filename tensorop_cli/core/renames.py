"""`--rename OLD=NEW`: pairing keys that differ between two files."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorop_cli.core.errors import InputError

_GROUP_ENDS = "/."


class RenameRule(NamedTuple):
    """OLD names a key, or a group of keys. What each `*` of it fits goes to that of NEW."""

    old: str
    new: str

    @classmethod
    def parse(cls, text: str) -> "RenameRule":
        old, equals, new = text.partition("=")
        if not (old and equals):
            raise InputError(
                f"--rename: {text!r} is not OLD=NEW", "As in 'blk.*.norm=layers.*.ln'."
            )
        if new.count("*") > old.count("*"):
            raise InputError(f"--rename: {new!r} has a * that {old!r} does not fill")
        return cls(old, new)

    def applied(self, key: str) -> str | None:
        """None where it does not fit. Each `*` takes as little as it can."""
        first, *parts = self.old.split("*")
        if not key.startswith(first):
            return None
        position, taken = len(first), []
        for number, part in enumerate(parts, 1):
            start = key.find(part, position)
            while start >= 0 and number == len(parts) and not self._ends(key, start + len(part)):
                start = key.find(part, start + 1)
            if start < 0:
                return None
            taken.append(key[position:start])
            position = start + len(part)
        if not self._ends(key, position):
            return None
        head, *tails = self.new.split("*")
        filled = head + "".join(each + tail for each, tail in zip(taken, tails, strict=False))
        return filled + key[position:] if filled else key[position:].lstrip(_GROUP_ENDS)

    def _ends(self, key: str, position: int) -> bool:
        """Whether OLD may end here: at the end of the key, or of one of its groups."""
        if position == len(key) or self.old[-1] in _GROUP_ENDS:
            return True
        return self.old[-1] != "*" and key[position] in _GROUP_ENDS

    def __str__(self) -> str:
        return f"{self.old}={self.new}"


def renamed_keys(
    keys: Iterable[str], rules: Sequence[RenameRule]
) -> tuple[dict[str, str], list[RenameRule]]:
    """Each key by its new name, and the rules that fit none. The rules apply one after another."""
    renamed: dict[str, str] = {}
    unused = dict.fromkeys(rules)
    for key in keys:
        name = key
        for rule in rules:
            if (new := rule.applied(name)) is not None:
                name = new
                unused.pop(rule, None)
        if renamed.setdefault(name, key) != key:
            raise InputError(f"--rename gives both {renamed[name]} and {key} the name {name!r}")
    return renamed, list(unused)
