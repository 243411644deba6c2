"""The runs of the reference that a trace stands for. Steps of decoding are joined into one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.api.frameworks import FRAMEWORKS
from tensorop_cli.auditing.live.hooks import parameters_of
from tensorop_cli.auditing.pairing import numbered
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.reference.recording.tape import call as called
from tensorop_cli.reference.recording.tape import mapped
from tensorop_cli.tensors.memory import array_tensor
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.tracing.pytorch import modules_of
from tensorop_cli.tracing.trace import LayerCall, Recorded, Recordings, calls_within

_POSITIONS = ("position_ids", "cache_position")
_INPUTS_HINT = "Give the model's arguments with --input NAME=REF."


class Run(NamedTuple):
    top: list[LayerCall]
    """The port's calls, which may be joined from several."""
    module: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    steps: Sequence[int] = ()
    """How many positions each step of decoding had."""

    @property
    def given(self) -> Recordings:
        tensors = {k: v for k, v in self.keywords.items() if isinstance(v, torch.Tensor)}
        return {k: Recorded(k, partial(as_tensor, k, v)) for k, v in tensors.items()}

    @property
    def may_search_beams(self) -> bool:
        """Whether it decodes one prompt in several rows, which may swap their caches."""
        given = (*self.args, *self.keywords.values())
        first = next((each for each in given if isinstance(each, torch.Tensor)), None)
        if first is None or not self.steps or first.ndim < 2:
            return False
        return len(torch.unique(first[:, : self.steps[0]], dim=0)) < len(first)

    def start(self) -> Any:
        """On copies, since a model may change its inputs."""
        given = mapped(_copied, (list(self.args), dict(self.keywords)))
        return called(self.module, *given)


def runs_of(top: list[LayerCall], is_dump: bool, model: Any, inputs: Any) -> list[Run]:
    """`inputs` are a dict of keywords, a tuple of arguments, one argument or None."""
    if is_dump or not any(call.layer == "" for call in top):
        if inputs is None and (is_dump or len(top) > 1):
            raise InputError("the trace does not hold the model's inputs", _INPUTS_HINT)
        if inputs is not None:
            calls, steps = _steps_of_dump(top)
            return [Run(calls, model, *_given(inputs, model), steps)]
    groups: list[list[LayerCall]] = []
    for call in top:
        if groups and _continues(groups[-1], call):
            groups[-1].append(call)
        else:
            groups.append([call])
    if inputs is not None and groups[1:]:
        hint = "Leave out the inputs, which the trace holds, or capture one run."
        raise InputError(f"the trace holds {len(groups)} separate runs", hint)
    return [_run(group, model, inputs) for group in groups]


def _steps_of_dump(top: list[LayerCall]) -> tuple[list[LayerCall], list[int]]:
    """The same layers over and over are steps of decoding, which are joined."""
    names = [call.layer for call in top]
    count = names.count(names[0])
    period = len(top) // count
    if count == 1 or names != names[:period] * count or not all(e.outputs for e in top[::period]):
        return top, []
    shapes = [next(iter(each.outputs.values())).open().layout.shape for each in top[::period]]
    steps = [shape[-2] if shape[1:] else 1 for shape in shapes]
    if set(steps[1:]) != {1}:
        return top, []
    roots = [LayerCall("", children=top[at : at + period]) for at in range(0, len(top), period)]
    return _joined(roots, steps).children, steps


def _refuse_later_step(call: LayerCall) -> None:
    """The cache that it was given holds what no trace does."""
    layout, inputs = _main_layout(call), (c.inputs.items() for c in calls_within([call]))
    if not (layout and layout.shape[1] == 1 and any(map(_is_cache, call.objects))):
        return
    positions = (each for items in inputs for name, each in items if name.endswith(_POSITIONS))
    if any(each.open().load().any() for each in positions):
        raise InputError("the trace begins after the prompt", "Capture the prompt's step too.")


def _is_cache(name: str) -> bool:
    return "cache" in name or "past" in name


def _continues(steps: list[LayerCall], call: LayerCall) -> bool:
    """Whether it is given a cache, or one position after a longer prompt."""
    first, own = (_main_layout(each) for each in (steps[0], call))
    if not (first and own) or call.layer != steps[0].layer or first.shape[0] != own.shape[0]:
        return False
    has_cache = any(map(_is_cache, (*call.inputs, *call.objects)))
    positions = next((each for name, each in call.inputs.items() if "pos" in name), None)
    if positions and not positions.open().load().any():
        return has_cache and own.shape[1] == 1
    return has_cache or own.shape[1] == 1 < first.shape[1]


def _main_layout(call: LayerCall) -> Layout | None:
    layout = next((each.open().layout for each in call.inputs.values()), None)
    return layout if layout and len(layout.shape) > 1 else None


def _run(group: list[LayerCall], model: Any, inputs: Any) -> Run:
    _refuse_later_step(group[0])
    steps = [each.shape[1] for each in map(_main_layout, group) if each] if group[1:] else []
    root = _joined(group, steps) if steps else group[0]
    if steps:
        # The reference counts its own positions, on from the prompt's.
        root.inputs = {k: v for k, v in root.inputs.items() if not k.endswith(_POSITIONS)}
    module = modules_of(model).get(root.layer, model)
    if inputs is not None:
        return Run([root], module, *_given(inputs, model), steps)
    tensors = {name: each.open() for name, each in root.inputs.items()}
    if steps:
        last = {name: each.open() for name, each in group[-1].inputs.items()}
        whole = (tensors[next(iter(tensors))].layout.shape[0], sum(steps))
        tensors |= {name: each for name, each in last.items() if each.layout.shape == whole}
    if not tensors:
        raise InputError("the trace does not hold the model's inputs", _INPUTS_HINT)
    given = {name.removeprefix("kwargs."): _for_model(e, model) for name, e in tensors.items()}
    if steps and (first := group[0].inputs.get("position_ids")):
        prompt = _for_model(first.open(), model)
        later = prompt[..., -1:] + torch.arange(1, sum(steps[1:]) + 1, device=prompt.device)
        given["position_ids"] = torch.cat([prompt, later], -1)
    declared = parameters_of(module)
    if next(iter(given)) not in declared:
        return Run([root], module, list(given.values()), {}, steps)
    # What chooses a cache or the last positions would leave the reference with less to compare.
    plain = {
        name: each
        for name, each in root.arguments.items()
        if name in declared and not (steps and ("cache" in name or "to_keep" in name))
    }
    return Run([root], module, (), plain | _nested(given), steps)


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Names such as `pair.0` and `batch.image` become tuples and dicts again."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in flat.items():
        head, _, rest = name.partition(".")
        groups[head][rest] = value
    found = {}
    for head, members in groups.items():
        inner = members[""] if "" in members else _nested(members)
        is_tuple = isinstance(inner, dict) and all(map(str.isdecimal, inner))
        found[head] = tuple(inner.values()) if is_tuple else inner
    return found


def _given(inputs: Any, model: Any) -> tuple[list[Any], dict[str, Any]]:
    change = partial(_for_model, model=model)
    if isinstance(inputs, Mapping):
        return [], mapped(change, dict(inputs))
    return mapped(change, list(inputs) if isinstance(inputs, tuple) else [inputs]), {}


def _for_model(given: Any, model: Any) -> Any:
    """An array on the model's device and, if it holds floats, in the model's dtype."""
    if isinstance(given, Tensor):
        framework = FRAMEWORKS["torch"]
        own = array_tensor(given.load().copy(), given.layout.dtype)
        given = framework.array(own, framework.device_named(None))
    elif isinstance(given, np.ndarray):
        given = torch.tensor(given)
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    if weight is None or not isinstance(given, torch.Tensor):
        return given
    return given.to(weight.device, weight.dtype if given.is_floating_point() else None)


def _copied(given: Any) -> Any:
    return given.detach().clone() if isinstance(given, torch.Tensor) else given


def _joined(calls: Sequence[LayerCall], steps: Sequence[int]) -> LayerCall:
    """One layer's call in each step, as if it had taken all the positions at once."""
    first = calls[0]
    joined = LayerCall(first.layer, first.kind, first.computes, arguments=first.arguments)
    joined.weights, joined.corners = first.weights, first.corners
    joined.inputs = _all_positions([each.inputs for each in calls], steps)
    joined.outputs = _all_positions([each.outputs for each in calls], steps)
    places = [
        dict(zip(numbered(c.layer for c in each.children), each.children, strict=True))
        for each in calls
    ]
    for place, child in places[0].items():
        if all(place in each for each in places):
            joined.children.append(_joined([each[place] for each in places], steps))
        elif not any(place in each for each in places[1:]):
            joined.children += [child] * all(not c.children for c in calls_within([child]))
    return joined


def _all_positions(tensors: Sequence[Recordings], steps: Sequence[int]) -> Recordings:
    """Those that lack an axis of positions, as a mask over a growing cache does, are left out."""
    found = Recordings()
    for name in (name for name in tensors[0] if all(name in each for each in tensors)):
        parts = [each[name] for each in tensors]
        shapes = [each.open().layout.shape for each in parts]
        for axis in (*range(1, len(shapes[0])), *range(len(shapes[0]))[:1]):
            rests = {(*shape[:axis], *shape[axis + 1 :], len(shape)) for shape in shapes}
            sizes = [shape[axis] for shape in shapes] if len(rests) == 1 else []
            # Of a prompt, a head often computes only the last position.
            if sizes in ([*steps], [1, *steps[1:]]):
                identity = tuple(each.identity for each in parts)
                found[name] = Recorded(identity, partial(_concatenated, parts, axis))
                break
    return found


def _concatenated(parts: Sequence[Recorded], axis: int) -> Tensor:
    tensors = [each.open() for each in parts]
    return array_tensor(np.concatenate([e.load() for e in tensors], axis), tensors[0].layout.dtype)
