"""Reading what `verify` is told of a reference's inputs, sizes and keywords."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tensorop_cli.core.errors import InputError
from tensorop_cli.core.params import positive_integer
from tensorop_cli.verification.kernel import load_kernel
from tensorop_cli.verification.patterns import Pattern, parse_pattern
from tensorop_cli.verification.reference_job import CallVariant, Maker

_EXAMPLE = "as in inputs={'a': 'm k'}, or from the shell 'a=m k'"


def read_variants(
    inputs: Any, params: Mapping[str, Any], variants: Sequence[Any]
) -> list[CallVariant]:
    """A variant's keys replace inputs or keywords. An input of None is given as None."""
    if not inputs or not isinstance(inputs, Mapping):
        raise InputError("a reference needs its inputs' axes", f"Name each, {_EXAMPLE}.")
    if both := inputs.keys() & params.keys():
        raise InputError(f"{min(both)} is given as both an input and a parameter")
    found: dict[str, CallVariant] = {}
    for changes in variants or [{}]:
        if not isinstance(changes, Mapping):
            raise InputError("each variant is a dict", "Write variants=[{}, {'causal': True}].")
        given = {**inputs, **params, **changes}
        made = {
            name: _input(name, each)
            for name, each in given.items()
            if each is not None and (name in inputs or len(getattr(each, "shape", ())) > 0)
        }
        label = " ".join(f"{name}={_shown(each)}" for name, each in changes.items()) or "defaults"
        if label in found:
            label += f" ({len(found) + 1})"
        others = {name: each for name, each in given.items() if name not in made}
        found[label] = CallVariant(made, others, label if variants else "")
    return list(found.values())


def read_sizes(sizes: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(sizes or {}, Mapping):
        raise InputError("sizes must be a dict", "Write sizes={'d': [64, 128]}.")
    found = {}
    for axis, given in (sizes or {}).items():
        listed = given.split(",") if isinstance(given, str) else given
        try:
            values = map(positive_integer, listed if isinstance(listed, Iterable) else [listed])
            found[axis] = tuple(dict.fromkeys(values))
        except InputError as error:
            raise InputError(f"the sizes of {axis}: {error.message}") from None
        if not found[axis]:
            raise InputError(f"no size is given for {axis}")
    return found


def _input(name: str, given: Any) -> Pattern | Maker:
    if isinstance(given, str) and ":" not in given:
        return parse_pattern(name, given)
    made = load_kernel(given)[0] if isinstance(given, str) else given
    if hasattr(made, "shape"):
        return lambda sizes, rng: made
    if isinstance(made, Pattern) or callable(made):
        return cast(Pattern | Maker, made)
    hint = f"Give its axes, {_EXAMPLE}, or a function of the sizes and a generator."
    raise InputError(f"the input {name} is a {type(made).__name__}", hint)


def _shown(value: Any) -> str:
    if hasattr(value, "shape") or isinstance(value, Pattern):
        return "array"
    return str(getattr(value, "__name__", value))
