"""The order in which people count names: layer 7 comes before layer 10."""

import re

_DIGITS = re.compile("[0-9]+")


def natural_key(name: str) -> str:
    """A key to sort by. The names of a group stay together."""
    return _DIGITS.sub(_padded, name).replace("/", "\0")


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
