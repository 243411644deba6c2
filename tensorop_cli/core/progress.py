"""Telling how far a piece of work has come."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the amount done and the amount in all."""


def part_of(progress: Progress | None, start: int, size: int, total: int) -> Progress | None:
    """For a part of the work, which is `size` of the `total` and begins at `start`."""
    if progress is None:
        return None
    return lambda done, of: progress(start + size * done // of, total)
