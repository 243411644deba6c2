"""One recording of the reference, which goes on from the port's tensor wherever it has one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorop_cli.auditing.live.hooks import (
    ModuleCall,
    Place,
    Tensors,
    holding,
    values_of,
    visiting,
)
from tensorop_cli.auditing.live.partners import Partners, input_fits, output_fits
from tensorop_cli.auditing.live.runs import Run
from tensorop_cli.auditing.live.sources import Fitted, PortTensor
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Shape
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_shape
from tensorop_cli.reference.program import CallSite, Node, Unfollowable
from tensorop_cli.reference.recording.pytorch import TorchCalls, TorchSteps, plain_pytorch
from tensorop_cli.reference.recording.tape import Tape
from tensorop_cli.tensors.tensor import HostArray
from tensorop_cli.tracing.trace import Recordings

Role = Literal["inputs", "outputs"]
_MOST_OPAQUE = 8


class Site(NamedTuple):
    """A tensor of the port, and the step of the reference that should give it."""

    call: ModuleCall
    role: Role
    name: str
    is_main: bool
    node: int
    source: PortTensor
    distance: float
    """From what the reference gave as it ran, with its own weights."""

    @property
    def maker(self) -> ModuleCall | None:
        """The call whose own code made it. None for the model's inputs."""
        return self.call if self.role == "outputs" else self.call.parent

    @property
    def title(self) -> str:
        """What a cause calls the tensor."""
        if self.role == "inputs":
            return self.name
        layer = self.call.layer.rpartition(".")[2]
        layer = self.call.layer if layer.isdecimal() else layer
        return f"the output of {layer}" if self.is_main else f"output {self.name} of {layer}"


class Recording:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.sites: list[Site] = []
        self.calls: list[ModuleCall] = []
        """In the order in which they ended."""
        self.given: dict[int, Site] = {}
        """The nodes that hold the port's tensors, and where each first showed."""
        self.replaced: dict[int, int] = {}
        """For a node, that of the port's tensor which later steps read in its place."""
        self.weights: dict[int, str] = {}
        self.unknown: dict[int, str] = {}
        """The nodes that cannot be computed, and why."""
        self.passed_on: set[ModuleCall] = set()
        """Calls whose output is a tensor that was judged before."""
        self.unfit: dict[ModuleCall, dict[str, Shape]] = {}
        """The outputs of paired calls that none of the port's fits."""
        self.orders: dict[tuple[str, Role], HostArray | None] = {}
        """For a layer's main input and output, the port's columns that stand for it."""


def recorded(model: Any, run: Run, partners: Partners, progress: Progress | None) -> Recording:
    """A class of layers whose code cannot be followed is left out, and the run made again."""
    opaque: dict[type, str] = {}
    while True:
        tape = Tape()
        with ExitStack() as stack:
            steps = _LazySteps(tape, stack, Recording(tape.nodes), model)
            cutter = _Cutter(steps, partners, opaque, progress)
            running = stack.enter_context(visiting(model, cutter))
            try:
                with plain_pytorch(), TorchCalls(steps), steps, cutter.pauses:
                    run.start()
            except Unfollowable as error:
                if not running or len(opaque) == _MOST_OPAQUE:
                    raise
                opaque[type(running[-1].module)] = error.message
                continue
        steps.recording.unknown |= {n: each.message for n, each in tape.refusals.items()}
        return steps.recording


class _LazySteps(TorchSteps):  # type: ignore[no-untyped-call]
    """Weights and the port's tensors are read when a step needs them, and are not kept."""

    def __init__(self, tape: Tape, undo: ExitStack, recording: Recording, model: Any) -> None:
        super().__init__(tape, undo)
        self.recording = recording
        own = chain(model.named_parameters(), model.named_buffers())
        self.names = {id(tensor): name for name, tensor in own}

    def input_node(self, name: str, tensor: Any) -> int:
        if not name or not tensor.is_floating_point():
            return super().input_node(name, tensor)
        node = self.new_input(name, partial(values_of, tensor), tensor)
        self.recording.weights[node] = name
        return node

    def new_input(self, name: str, run: Any, like: Any) -> int:
        nodes = self.tape.nodes
        caller = CallSite(self.tape.caller.source, name, len(nodes))
        nodes.append(Node("input", "input", run, (), *self.form_of(like), caller))
        return len(nodes) - 1


class _Cutter:
    def __init__(
        self,
        steps: _LazySteps,
        partners: Partners,
        opaque: dict[type, str],
        progress: Progress | None,
    ) -> None:
        self._progress, self._paired = progress, 0
        self._steps, self._partners, self._opaque = steps, partners, opaque
        self._recording = steps.recording
        self._unfollowed: Place | None = None
        self.pauses = ExitStack()

    def enter(self, call: ModuleCall, inputs: Tensors) -> Tensors:
        partner = self._partners.get(call.place)
        with _paused():
            fits = input_fits(call, inputs, partner) if partner else {}
            if partner and not call.parent:
                _refuse_other_shapes(inputs, partner.calls[0].inputs, fits)
            new = self._cut(call, "inputs", inputs, fits)
        if self._unfollowed is None and type(call.module) in self._opaque:
            self._unfollowed = call.place
            self.pauses.enter_context(_paused())
        return new

    def leave(self, call: ModuleCall, outputs: Tensors) -> Tensors:
        partner, recording = self._partners.get(call.place), self._recording
        recording.calls.append(call)
        self._paired += bool(partner)
        if self._progress and partner:
            self._progress(self._paired, len(self._partners))
        with _paused():
            fits = output_fits(call, outputs, partner) if partner else {}
            if partner and (unfit := [name for name in outputs if name not in fits]):
                recording.unfit[call] = {name: tuple(outputs[name].shape) for name in unfit}
            new = self._cut(call, "outputs", outputs, fits)
            if self._unfollowed == call.place:
                for name in outputs.keys() - new.keys():
                    new[name] = outputs[name].clone()
                    self._steps.bind(new[name], self._unknown(outputs[name]))
        if self._unfollowed == call.place:
            self._unfollowed = None
            self.pauses.close()
        return new

    def _cut(
        self, call: ModuleCall, role: Role, tensors: Tensors, fits: dict[str, Fitted]
    ) -> Tensors:
        steps, recording, new = self._steps, self._recording, {}
        for name, (source, distance, values) in fits.items():
            tensor, is_main = tensors[name], name == next(iter(tensors))
            if is_main:
                recording.orders[call.layer, role] = source.columns
            node = self._unknown(tensor) if self._unfollowed else steps.node_of(tensor)
            given = recording.replaced.get(node, node)
            if (
                given in recording.given
                and recording.given[given].source.identity == source.identity
            ):
                if role == "outputs":
                    recording.passed_on.add(call)
                if given == node:
                    continue
            else:
                site = Site(call, role, name, is_main, node, source, distance)
                given = steps.new_input(site.title, source.values, tensor)
                recording.sites.append(site)
                if node not in recording.given and node not in recording.weights:
                    recording.replaced.setdefault(node, given)
                recording.given[given] = site
            new[name] = holding(values, tensor)
            steps.bind(new[name], given)
        return new

    def _unknown(self, tensor: Any) -> int:
        node = self._steps.new_input("", partial(np.zeros, tuple(tensor.shape)), tensor)
        self._recording.unknown[node] = list(self._opaque.values())[-1]
        return node


def _refuse_other_shapes(inputs: Tensors, own: Recordings, fits: dict[str, Fitted]) -> None:
    for name in (name for name in inputs if name in own):
        if name not in fits or fits[name].source.earlier is not None:
            got, want = map(format_shape, (own[name].open().layout.shape, inputs[name].shape))
            raise InputError(
                f"the port and the reference had different inputs: {name} is {got} and {want}",
                "Run both on the same input. Of decoding, capture the prompt's step too.",
            )


@contextmanager
def _paused() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
