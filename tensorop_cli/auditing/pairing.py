"""Which call of the reference each call of the port stands for."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.renames import RenameRule, renamed_keys
from tensorop_cli.core.text import format_shape, plural
from tensorop_cli.tracing.trace import LayerCall, Recorded, Trace


class Pairing(NamedTuple):
    port: Trace
    reference: Trace
    partners: dict[LayerCall, LayerCall]
    """In both directions."""
    unused: list[RenameRule]

    @classmethod
    def alone(cls, port: Trace) -> "Pairing":
        return cls(port, port._replace(calls=[], top=[]), {}, [])

    @property
    def guide(self) -> Trace:
        """The one that knows more of the order and the nesting of the calls."""
        return max(self.port, self.reference, key=lambda each: (not each.is_dump, each.is_ordered))

    @property
    def missing(self) -> list[str]:
        lacking = (call for call in self.reference.calls if call not in self.partners)
        return list(dict.fromkeys(call.layer for call in lacking if call.layer and call.outputs))


def numbered(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each name, with how often it came before."""
    counts = Counter[str]()
    for name in names:
        yield name, counts[name]
        counts[name] += 1


def pair_calls(port: Trace, reference: Trace, renames: Sequence[RenameRule]) -> Pairing:
    """By name, and a layer's nth call with the nth."""
    names, unused = renamed_keys({call.layer: None for call in port.calls if call.layer}, renames)
    renamed = {old: new for new, old in names.items()}
    places = numbered(renamed.get(call.layer, "") for call in port.calls)
    theirs = numbered(call.layer for call in reference.calls)
    by_place = dict(zip(theirs, reference.calls, strict=True))
    pairs = [(c, by_place[at]) for c, at in zip(port.calls, places, strict=True) if at in by_place]
    layers = [[call.layer for call in each.calls if call.layer] for each in (port, reference)]
    shared = [other for own, other in pairs if own.outputs and other.outputs]
    if any(own.layer for own, _ in pairs) and not shared:
        raise InputError(
            f"no layer has an output in both {port.name} and {reference.name}",
            "Capture the same layers in both. Sparse and quantised tensors are not recorded.",
        )
    if not shared or (all(layers) and not any(each.layer for each in shared)):
        own, other = (repr(each[len(each) // 2] if each else "") for each in layers)
        raise InputError(
            f"{port.name} and {reference.name} share no layer: "
            f"one has names such as {own}, and the other such as {other}",
            "Pair them with --rename OLD=NEW.",
        )
    return Pairing(port, reference, dict(pairs) | {other: own for own, other in pairs}, unused)


def refuse_cut_short(pairing: Pairing) -> None:
    """Where the port ends, and the reference goes on with more layers of the same series."""
    calls, is_paired = pairing.reference.calls, pairing.partners.__contains__
    last = max(number for number, call in enumerate(calls) if is_paired(call))
    series = {series_of(call.layer) for call in calls if is_paired(call)}
    if rest := [e.layer for e in calls[last + 1 :] if e.outputs and series_of(e.layer) in series]:
        raise cut_short(pairing.port.name, calls[last].layer, rest)


def cut_short(port: str, last: str, rest: Sequence[str]) -> InputError:
    return InputError(
        f"{port} looks truncated: it is right as far as {last}, "
        f"and lacks {plural(len(rest), 'later call')} of the reference, from {rest[0]}",
        "If it is meant to stop there, pass --partial.",
    )


def series_of(layer: str) -> str:
    """What its name shares with that of the same layer in another block."""
    return re.sub(r"\d+", "0", layer)


def shapes_of(got: Recorded, want: Recorded) -> str:
    own, right = (each.open().layout for each in (got, want))
    return (
        f"{own.dtype} {format_shape(own.shape)}, "
        f"against {right.dtype} {format_shape(right.shape)} in the reference"
    )
