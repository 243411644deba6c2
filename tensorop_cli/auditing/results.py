"""What a run ends with. No later layer shows a fault there, so it must be present and finite."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorop_cli.auditing.drift import NEAR, aligned, drift_of, last_position, rows_of
from tensorop_cli.auditing.padding import Padding, padded_rows, padding_in
from tensorop_cli.auditing.pairing import Pairing, shapes_of
from tensorop_cli.check.results import Cause
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import plural
from tensorop_cli.tracing.trace import LayerCall, Recorded, calls_within

SHAPE_FIX = "give it the reference's sizes and axes or, if the port stops early, pass --partial"


class BadResult(NamedTuple):
    call: LayerCall
    """The port's."""
    cause: Cause
    spoiled: Sequence[LayerCall] = ()


def unchecked_results(
    pairing: Pairing, ended: Mapping[LayerCall, bool], partial: bool
) -> Iterator[BadResult]:
    """Outputs that could not be compared, where nothing after them shows that they were right.

    `ended` has the port's paired calls as they ended, and whether an output of each was compared.
    """
    port, tail = pairing.port, list[BadResult]()
    for call, was_compared in ended.items():
        if call in port.top and not port.is_dump:
            causes = list(_of_model(call, pairing.partners[call], partial))
            if causes or not was_compared:
                yield from tail[:1] or [BadResult(call, each) for each in causes[:1]]
            tail = []
        elif cause := _of_layer(call, pairing, was_compared):
            tail.append(BadResult(call, cause))
        elif was_compared and pairing.guide.is_ordered:
            tail = []
    yield from tail[:1]


def _of_layer(call: LayerCall, pairing: Pairing, was_compared: bool) -> Cause | None:
    reference = pairing.partners[call]
    if was_compared or not reference.outputs:
        return None
    name, want = next(iter(reference.outputs.items()))
    if not call.outputs:
        return missing_output(name, call) if call.returned == "NoneType" else None
    got = next(iter(call.outputs.values()))
    # Without an order, a later layer may have undone another layout, though not another size.
    is_excused = not pairing.guide.is_ordered and got.open().layout.size == want.open().layout.size
    return None if is_excused or _fits(got, want) else _misshapen("its output", got, want)


def _of_model(port: LayerCall, reference: LayerCall, partial: bool) -> Iterator[Cause]:
    if partial or not (port.outputs or port.returned):
        return
    own, wanted = port.outputs, reference.outputs
    # An export, or a run without labels, has only some of the outputs, or has them by other names.
    is_alike = own.keys() <= wanted.keys() and len(port.inputs) >= len(reference.inputs)
    is_alike &= (port.kind == "module") == (reference.kind == "module")
    fitting = [n for n, want in wanted.items() if any(_fits(got, want) for got in own.values())]
    for name, want in wanted.items():
        if name in own and not _fits(own[name], want):
            is_moved = len(own) != len(wanted) and any(_is_near(e, want) for e in own.values())
            if not is_moved:
                what = f"its output {name}" if len(wanted) > 1 else "its output"
                yield _misshapen(what, own[name], want)
        elif name not in own and (is_alike or not own):
            yield missing_output(name, port)
        elif name not in own and (not fitting or (name not in fitting and len(own) == len(wanted))):
            place = min(list(wanted).index(name), len(own) - 1)
            yield _misshapen("its output", list(own.values())[place], want)


def _fits(got: Recorded, want: Recorded) -> bool:
    own, right = got.open(), want.open()
    are_empty = not own.layout.size and not right.layout.size
    return are_empty or bool(aligned(own, right) or last_position(own, right))


def _is_near(got: Recorded, want: Recorded) -> bool:
    pair = aligned(got.open(), want.open())
    return bool(pair and drift_of(*pair).balanced < NEAR)


def missing_output(name: str, port: LayerCall) -> Cause:
    returned = "None" if port.returned == "NoneType" else f"a {port.returned} with no tensor"
    evidence = f"it returns {returned}" if port.returned else f"it lacks the output {name}"
    return Cause("output-missing", f"{evidence}, unlike the reference", "return what that does")


def _misshapen(what: str, got: Recorded, want: Recorded) -> Cause:
    return Cause("wrong-shape", f"{what} is {shapes_of(got, want)}", SHAPE_FIX)


def lost_results(pairing: Pairing) -> Iterator[BadResult]:
    """Where NaN or infinity begins, if the run ends with some.

    A reference that has them too excuses them, unless they leave nothing to compare.
    """
    port = pairing.port
    for run in [port.top] if port.is_dump else [[each] for each in port.top]:
        calls = list(calls_within(run))
        scan = _Scan(calls)
        last = [call for call in calls if call.outputs][-1:] if not run[-1].outputs else run[-1:]
        ends = calls if not pairing.guide.is_ordered else last
        is_lost = scan.leaves_nothing if pairing.partners else scan.gives_some
        if not any(map(is_lost, ends)):
            continue
        if (origin := scan.origin(run, None)) is None:
            if any(map(scan.leaves_nothing, ends)):
                hint = "Run the model on a finite input."
                raise InputError(f"{port.name} has NaN or infinity from its input on", hint)
            continue
        counts = [scan.lost(each) for each in origin.outputs.values()]
        what = f"gives {plural(sum(counts), 'NaN or inf')}" if any(counts) else "makes NaN or inf"
        evidence = f"it {what} from finite inputs, and the run ends with them"
        fix = "look for a weight that is not finite, an overflow, or 0 / 0"
        spoiled = [call for call in calls if scan.gives_some(call)]
        yield BadResult(origin, Cause("not-finite", evidence, fix), spoiled)


class _Scan:
    def __init__(self, calls: Sequence[LayerCall]) -> None:
        self._padding = Padding()
        for call in calls:
            self._padding |= padding_in(call.inputs)

    def lost(self, recorded: Recorded) -> int:
        """How many are NaN or +inf. A mask leaves -inf."""
        return sum(int((~(rows < np.inf)).sum()) for rows in self._rows(recorded))

    def gives_some(self, call: LayerCall) -> bool:
        outputs = list(call.outputs.values())
        # Besides its main output a model may give a distance or a bound, which may be infinite.
        has_nan = any(np.isnan(rows).any() for each in outputs[1:] for rows in self._rows(each))
        return has_nan or any(map(self.lost, outputs[:1])) or self.leaves_nothing(call)

    def leaves_nothing(self, call: LayerCall) -> bool:
        tiles = (np.isfinite(rows).any() for e in call.outputs.values() for rows in self._rows(e))
        return not next(tiles, True) and not any(tiles)

    def origin(self, calls: Sequence[LayerCall], caller: LayerCall | None) -> LayerCall | None:
        """The call that made them, unless it was `caller`. None stands for the model's input."""
        found, is_open = caller, False
        for call in calls:
            is_given = any(map(self.lost, call.inputs.values()))
            if call.outputs and not self.gives_some(call):
                # If this got rid of them, the next to make some is the one that matters.
                is_open &= not is_given
            elif is_given:
                is_open = True
            elif not is_open and any(map(self.gives_some, calls_within([call]))):
                found, is_open = self.origin(call.children, call), True
        return found

    def _rows(self, recorded: Recorded) -> Iterator[np.ndarray]:
        tensor = recorded.open()
        if tensor.layout.dtype.float_format and tensor.layout.size:
            yield from rows_of(tensor, padded_rows(self._padding, tensor.layout.shape))
