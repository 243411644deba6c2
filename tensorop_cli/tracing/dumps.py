"""A trace pieced together from the keys of any container."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.natural_order import natural_key
from tensorop_cli.core.text import format_list
from tensorop_cli.formats.base.container import Entry
from tensorop_cli.jobs.job import with_values
from tensorop_cli.ops import OPS
from tensorop_cli.store.reader import Listing, Reader
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.trace import LayerCall, Recorded, Trace

# A formula's inputs have the names of layers: k, v, up.
_SIDES = tuple(dict.fromkeys(s.name for op in OPS.values() if not op.formula for s in op.inputs))
_ROLES = ("input", "output", *_SIDES)
_USUAL_ENDS = {"input": "input|in|x", "output": "output|out|y"} | {name: name for name in _SIDES}
_USUAL = [
    *((role, re.compile(rf"(?P<layer>.+)[./_](?:{ends})")) for role, ends in _USUAL_ENDS.items()),
    ("output", re.compile("(?P<layer>.+)")),
]


def read_dump(ref: str, keys: Mapping[str, str], reader: Reader) -> Trace:
    """`keys` gives a pattern for each role. Without any, a key's last word gives its role."""
    patterns = [(role, _compiled(role, pattern)) for role, pattern in keys.items()] or _USUAL
    if (listing := reader.listing(ref)) is None:
        reader.open(ref)
        raise InputError(f"{ref} is one tensor", "Name a trace, or a file or folder of dumps.")
    calls: dict[tuple[str, str], LayerCall] = {}
    for entry in listing.entries:
        key = entry.key.removeprefix(listing.group)
        fits = ((role, found) for role, each in patterns if (found := each.fullmatch(key)))
        role, found = next(fits, ("", None))
        if found is None or (entry.layout is None and not entry.is_broken):
            continue
        layer, step = found["layer"].replace("/", "."), found.groupdict().get("step", "")
        call = calls.setdefault((step, layer), LayerCall(layer))
        held = {"input": call.inputs, "output": call.outputs}.get(role, call.weights)
        if role in held:
            raise InputError(f"{held[role].identity} and {key} are both the {role} of {layer}")
        held[role] = Recorded(key, partial(_open, listing, entry))
    if not any(call.outputs for call in calls.values()):
        raise InputError(
            f"no key of {ref} is a layer's output",
            "Give its pattern, as in --key 'output={layer}.out'. tensorop inspect lists the keys.",
        )
    return _in_order(ref, calls, listing.container.records_order)


def _in_order(ref: str, calls: Mapping[tuple[str, str], LayerCall], is_recorded: bool) -> Trace:
    places: Sequence[tuple[str, str]] = list(calls)
    if has_steps := any(step for step, _ in places):
        places = sorted(places, key=lambda place: natural_key(place[0]))
    ordered = [calls[place] for place in places if calls[place].inputs or calls[place].outputs]
    # Weights, and inputs that have a count of their own, join their layer's next output.
    waiting: dict[str, LayerCall] = {}
    weights = {call.layer: call.weights for call in calls.values() if call.weights}
    for call in ordered:
        call.weights = call.weights or weights.get(call.layer, {})
        if not call.outputs:
            waiting[call.layer] = call
        elif not call.inputs and call.layer in waiting:
            call.inputs = waiting.pop(call.layer).inputs
    ordered = [call for call in ordered if call.outputs or call in waiting.values()]
    return Trace(ref, ordered, ordered, is_dump=True, is_ordered=has_steps or is_recorded)


def _compiled(role: str, pattern: str) -> re.Pattern[str]:
    if role not in _ROLES:
        raise InputError(f"--key: {role!r} is not a role", f"Use {format_list(_ROLES, 'or')}.")
    if "{layer}" not in pattern:
        pattern = pattern.replace("*", "{layer}", 1)
    if pattern.count("{layer}") != 1 or pattern.count("{step}") > 1:
        raise InputError(f"--key: {pattern!r} needs one {{layer}}", "As in 'output={layer}.out'.")
    meanings = {"{layer}": "(?P<layer>.+?)", "{step}": r"(?P<step>\d+)", "*": ".*?"}
    parts = re.split(r"(\{layer\}|\{step\}|\*)", pattern)
    return re.compile("".join(meanings.get(part) or re.escape(part) for part in parts))


def _open(listing: Listing, entry: Entry) -> Tensor:
    return with_values(listing.open(entry))
