"""How verdicts write indices and numbers. This imports no NumPy."""

from collections.abc import Sequence


def format_index(index: Sequence[int]) -> str:
    return f"[{','.join(map(str, index))}]"


def format_share(share: float) -> str:
    """`12%`, `0.35%`, or `2.1e-06` where a percentage would be all zeros."""
    if share < 1e-4:
        return f"{share:.1e}"
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
