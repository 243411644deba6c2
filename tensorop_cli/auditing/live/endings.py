"""What a run ends with. No later layer shows a fault there, so it must have been compared."""

from collections.abc import Iterator, Mapping

from tensorop_cli.auditing.live.hooks import ModuleCall
from tensorop_cli.auditing.live.partners import Partners, first_of
from tensorop_cli.auditing.live.runs import Run
from tensorop_cli.auditing.live.tape import Recording
from tensorop_cli.auditing.pairing import cut_short, series_of
from tensorop_cli.auditing.results import SHAPE_FIX, missing_output
from tensorop_cli.check.results import Cause
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import format_shape
from tensorop_cli.tracing.trace import LayerCall


def unfit_outputs(
    recording: Recording, partners: Partners, run: Run
) -> Iterator[tuple[LayerCall, Cause, bool]]:
    """The port's calls that have one, and whether nothing after it was judged."""
    last = _last_judged(recording)
    for number, call in enumerate(recording.calls):
        if call in recording.unfit:
            own = partners[call.place].calls[0]
            if cause := _cause(call, own, recording.unfit[call], is_joined=bool(run.steps)):
                yield own, cause._replace(source=call.line), number >= last or not call.parent


def refuse_stopped_early(name: str, recording: Recording, partners: Partners) -> None:
    """Where the port ends, and the reference goes on with more layers of the same series."""
    calls, last = recording.calls, _last_judged(recording)
    paired = {series_of(each.layer) for each in calls if each.place in partners}
    unpaired = (each.layer for each in calls[last + 1 :] if each.place not in partners)
    rest = [layer for layer in unpaired if series_of(layer) in paired]
    if rest and calls[-1] not in recording.passed_on:
        raise cut_short(name, calls[last].layer, rest)


def _last_judged(recording: Recording) -> int:
    judged = {site.call for site in recording.sites if site.maker}
    return max((at for at, call in enumerate(recording.calls) if call in judged), default=0)


def _cause(
    call: ModuleCall, own: LayerCall, shapes: Mapping[str, Shape], is_joined: bool
) -> Cause | None:
    """All of the model's outputs count, and of a layer's only the main one."""
    for name, shape in shapes.items():
        is_main = name == call.main_output
        if own.returned and is_main and (own.returned == "NoneType" or not call.parent):
            return missing_output(name, own)
        if not own.outputs or (call.parent and not is_main):
            continue
        # A run without labels has no loss, and an export may have only some of the outputs.
        if (
            name not in own.outputs
            and (not shape or own.kind == "module")
            and own.outputs.keys() - shapes.keys()
        ):
            continue
        if name in own.outputs or is_main:
            layout = own.outputs.get(name, first_of(own.outputs)).open().layout
            sizes = f"{layout.dtype} {format_shape(layout.shape)}, against {format_shape(shape)}"
            return Cause("wrong-shape", f"its output is {sizes} in the reference", SHAPE_FIX)
        if call.main_output in own.outputs and not (is_joined or name[0].isdecimal()):
            return missing_output(name, own)
    return None
