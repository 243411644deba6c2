"""Which of the port's tensors stand for the inputs and outputs of a call of the reference."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorop_cli.auditing.live.hooks import ModuleCall, Place, Tensors, values_of
from tensorop_cli.auditing.live.sources import Fitted, fitted
from tensorop_cli.auditing.pairing import numbered
from tensorop_cli.core.dtypes import BFLOAT16
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.trace import LayerCall, Recorded, Recordings


class Partner(NamedTuple):
    calls: tuple[LayerCall, ...]
    """Several where the port splits a fused layer."""
    by_name: bool = True
    takes_input: bool = False
    """Whether its first input is known to be the reference's, however far off that is."""
    columns: HostArray | None = None
    """Those of its output that stand for the reference's, unless the values show others."""


Partners = dict[Place, Partner]


def partners_by_name(calls: Sequence[LayerCall], renamed: Mapping[str, str]) -> Partners:
    """A layer's nth call pairs with the nth. `calls` are in the order in which they ended."""
    places = numbered(renamed.get(call.layer, call.layer) for call in calls)
    return {place: Partner((call,)) for place, call in zip(places, calls, strict=True)}


def is_same(fit: Fitted) -> bool:
    """Within what a few roundings leave, even those of a product's operands."""
    return fit.distance < (0.03 if fit.source.dtype == BFLOAT16 else 0.01)


def input_fits(call: ModuleCall, inputs: Tensors, partner: Partner) -> dict[str, Fitted]:
    """By the name of the argument. The first may have another name in the port."""
    port, found = partner.calls[0], {}
    own = {name.removeprefix("kwargs."): each for name, each in port.inputs.items()}
    for name, tensor in inputs.items():
        is_named, is_first = partner.by_name and name in own, name == next(iter(inputs))
        spare = [each for key, each in own.items() if key not in inputs or not partner.by_name]
        if not (is_named or (is_first and spare)):
            continue
        candidates = [own[name]] if is_named else spare
        fit = nearest(candidates, values_of(tensor), call.parent is not None)
        # An export orders a module's inputs by their first use.
        is_only = len(own) == 1 or (len(own) == len(inputs) and port.kind != "module")
        is_first_of_both = fit and fit.source.parts[0] is next(iter(own.values()))
        is_meant = partner.takes_input or (partner.by_name and is_only and is_first_of_both)
        if fit and (is_named or is_meant or is_same(fit)):
            found[name] = fit
    return found


def output_fits(call: ModuleCall, outputs: Tensors, partner: Partner) -> dict[str, Fitted]:
    """Likewise. Only the model's own must lie in the reference's order."""
    own, found, reorders = partner.calls[0].outputs, {}, call.parent is not None
    for name, tensor in outputs.items() if own else ():
        is_first = name == next(iter(outputs))
        if is_first and (partner.calls[1:] or partner.columns is not None):
            parts = [first_of(each.outputs) for each in partner.calls]
            fit = fitted(parts, values_of(tensor), reorders, partner.columns)
        elif name in own and partner.by_name:
            fit = fitted([own[name]], values_of(tensor), reorders)
        elif is_first or not call.parent:
            spare = [each for key, each in own.items() if key not in outputs or not partner.by_name]
            fit = nearest(spare, values_of(tensor), reorders)
            is_main = is_first or len(own) == len(outputs)
            fit = fit if fit and (is_main or is_same(fit)) else None
        else:
            continue
        if fit:
            found[name] = fit
    return found


def nearest(tensors: Sequence[Recorded], want: HostArray, reorders: bool = True) -> Fitted | None:
    fits = filter(None, (fitted([each], want, reorders) for each in tensors))
    return min(fits, key=lambda fit: fit.distance, default=None)


def first_of(tensors: Recordings) -> Recorded:
    return next(iter(tensors.values()))
