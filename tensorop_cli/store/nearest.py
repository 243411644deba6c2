"""The names to offer someone whose own was not found."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from heapq import nlargest

_SHOWN = 12
_COMPARED = 200


def list_nearest(wanted: str, names: Sequence[str]) -> str:
    """`a, b, c and 5 more`, the most like `wanted` first."""
    wanted = wanted.lower()
    pairs = {wanted[start : start + 2] for start in range(len(wanted) - 1)}

    def rough(name: str) -> tuple[int, int]:
        lowered = name.lower()
        return sum(pair in lowered for pair in pairs), -abs(len(name) - len(wanted))

    def likeness(name: str) -> tuple[bool, float]:
        lowered = name.lower()
        return lowered.endswith(f"/{wanted}"), SequenceMatcher(None, lowered, wanted).ratio()

    # The careful measure is too slow for a hundred thousand names.
    shown = nlargest(_SHOWN, nlargest(_COMPARED, names, rough), likeness) if wanted else names
    listed = ", ".join(shown[:_SHOWN])
    return f"{listed} and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else listed
