"""Small pieces of wording that messages and reports share."""

from collections.abc import Iterable, Sequence


def format_shape(shape: Sequence[int | None] | None) -> str:
    """`(2, ?, 3)`; `(...)` for an unknown rank."""
    if shape is None:
        return "(...)"
    sizes = ", ".join("?" if size is None else str(size) for size in shape)
    return f"({sizes},)" if len(shape) == 1 else f"({sizes})"


def format_bytes(count: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    step = 0
    while count >= 1024 and step < len(units) - 1:
        count /= 1024
        step += 1
    return f"{count:.1f}".removesuffix(".0") + f" {units[step]}"


def format_list(items: Iterable[object], last: str = "and") -> str:
    """`1, 2 and 3`."""
    *head, tail = (str(item) for item in items)
    return f"{', '.join(head)} {last} {tail}" if head else tail


def format_few(names: Sequence[str], most: int) -> str:
    """`a, b and 7 more`."""
    more = len(names) - most
    return format_list([*names[:most], f"{more:,} more"] if more > 0 else names)


def format_axes(axes: Sequence[int]) -> str:
    return f"{'axis' if len(axes) == 1 else 'axes'} {format_list(axes)}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 1}f} ms"


def format_index(index: Sequence[int]) -> str:
    return f"[{','.join(map(str, index))}]"


def format_share(share: float) -> str:
    """`12%`, `0.35%`, or `2.1e-06` where a percentage would be all zeros."""
    if share < 1e-4:
        return f"{share:.1e}"
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
