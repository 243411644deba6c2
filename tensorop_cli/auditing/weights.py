"""Where a layer's parameters and weights differ from the reference's by more than rounding."""

import math
from collections.abc import Iterator

from tensorop_cli.auditing.drift import Drift, aligned, drift_of, largest_of
from tensorop_cli.check.results import Cause
from tensorop_cli.core.text import format_shape, format_share
from tensorop_cli.core.views import permuted
from tensorop_cli.ops.step import Step
from tensorop_cli.tracing.trace import LayerCall, Recordings

WEIGHTS_FIX = "see how this layer's weights are converted and loaded"


def parameter_differences(own: Step, right: Step) -> Iterator[Cause]:
    fix = "build this layer as the reference does"
    if own.op.name != right.op.name:
        evidence = f"it is {own.op.name}, and the reference's is {right.op.name}"
        yield Cause("parameters-differ", evidence, fix)
        return
    for name, wanted in right.params.items():
        value = own.params[name]
        are_floats = isinstance(value, float) and isinstance(wanted, float)
        # An export keeps them as float32. One that is left out may mean the same as the other.
        if None in (value, wanted) or (are_floats and math.isclose(value, wanted, rel_tol=1e-6)):
            continue
        if value != wanted:
            evidence = f"{name} is {_shown(value)}, and {_shown(wanted)} in the reference"
            yield Cause("parameters-differ", evidence, fix)


def weight_differences(own: Recordings, right: Recordings) -> Iterator[Cause]:
    """Of those that both have."""
    for name in (name for name in right if name in own):
        got, want = own[name].open(), right[name].open()
        if (pair := aligned(got, want)) is None:
            shapes = [format_shape(each.layout.shape) for each in (got, want)]
            if shapes[0] != shapes[1]:
                evidence = f"{name} is {shapes[0]}, and {shapes[1]} in the reference"
                yield Cause("weights-differ", evidence, WEIGHTS_FIX)
        elif not is_rounding(drift := drift_of(*pair)) and drift.dtype:
            is_square = len(got.layout.shape) == 2 and len(set(got.layout.shape)) == 1
            turned = is_square and aligned(got.view(permuted(got.layout, (1, 0))), want)
            if turned and is_rounding(drift_of(*turned)):
                evidence = f"{name} is the transpose of the reference's"
                yield Cause("weight-transposed", evidence, "transpose it when it is loaded")
            else:
                evidence = f"{name} is {format_share(drift.plain)} from the reference's"
                yield Cause("weights-differ", evidence, WEIGHTS_FIX)


def drift_from_positions(port: LayerCall, reference: LayerCall) -> float:
    """Positions multiply the rounding of frequencies, as in a rotary embedding cast to a half."""
    if not (port.corners and reference.corners):
        return 0.0
    inputs = [each.open() for each in port.inputs.values()]
    counts = [each for each in inputs if each.layout.dtype.kind == "int" and each.layout.size]
    return max(map(largest_of, counts)) * _rounding_of_vectors(port, reference) if counts else 0.0


def _rounding_of_vectors(port: LayerCall, reference: LayerCall) -> float:
    """The largest absolute error, as a root mean square, that rounding has left in one."""
    errors = [0.0]
    for name in port.corners.keys() & reference.corners.keys():
        pair = aligned(port.corners[name].open(), reference.corners[name].open())
        if pair and len(pair[0].layout.shape) == 1 and is_rounding(drift := drift_of(*pair)):
            errors.append(drift.plain * drift.size)
    return max(errors)


def is_rounding(drift: Drift) -> bool:
    return drift.plain <= drift.rounding


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
