"""What several of these ops declare alike."""

from collections.abc import Iterator
from typing import Any

from tensorop_cli.core.arrays import Array
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import Param, choice, non_negative_number
from tensorop_cli.ops.formulas import Convention, Shapes, Terms

FORMAT = choice(
    "format", ("bhsd", "bshd"), "The axes: batch, heads, sequence and width.", "bhsd"
)._replace(tries=("bhsd", "bshd"))
SOFTCAP = Param(
    "softcap", non_negative_number, "NUMBER", "Each score s becomes softcap * tanh(s / softcap)."
)


def batch_and_heads(s: Shapes, t: Terms) -> tuple[list[str], list[str]]:
    """The names of x's axes before its last two. Either list may be empty."""
    rank = s.rank("x", 2 if t.format == "bhsd" else 3)
    return ["batch"] if rank == 4 else s.leading(rank - 3), ["heads"] * (rank > 2)


def in_format(t: Terms, batch: list[str], heads: list[str], sequence: str, width: str) -> str:
    middle = [*heads, sequence] if t.format == "bhsd" else [sequence, *heads]
    return " ".join([*batch, *middle, width])


def require_integers(s: Shapes, name: str, meaning: str) -> None:
    if name in s.inputs and (dtype := s.inputs[name].dtype).kind != "int":
        raise InputError(f"{s.label(name)} is {dtype}, and must hold integers", meaning)


def capped(xp: Any, scores: Array, softcap: float | None) -> tuple[Array, Array | None]:
    """With the tanh, for a gradient."""
    if not softcap:
        return scores, None
    squashed = xp.tanh(scores / softcap)
    return squashed * softcap, squashed


def softcap_conventions(t: Terms) -> Iterator[Convention]:
    if t.softcap:
        fix = "take softcap * tanh(s / softcap) of each score, in every path through the kernel"
        yield Convention("step-skipped", "it left out the softcap", fix, {"softcap": None})
