"""Which layers may be replayed as the op that their trace names."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from tensorop_cli.auditing.job import layer_title, some_layers
from tensorop_cli.auditing.replay import Replayed, Replayer
from tensorop_cli.core.errors import InputError
from tensorop_cli.tracing.trace import LayerCall, LayerOp


class TrustedReplays:
    """Replays a layer only if its op can be trusted, and remembers why some could not."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._counts = Counter[str]()
        self._guesses: dict[Hashable, bool] = {}
        """For layers that are built alike, whether their class's name was right for the first."""
        self._left: dict[str, list[str]] = defaultdict(list)

    def __call__(self, port: LayerCall, reference: LayerCall) -> Replayed | None:
        model = reference if reference.computes else port
        if not (model.computes and port.inputs and port.outputs):
            return None
        self._counts[model.computes.op.name] += 1
        # Finding what an input hides costs more than the check, so only the 1st, 2nd, 4th, ... do.
        finds_hidden = self._counts[model.computes.op.name].bit_count() == 1
        try:
            found = self._replayer.replay(port, model, finds_hidden)
            doubt = self._doubt(port, reference, model.computes, found)
        except InputError as error:
            doubt = error.message
        if doubt:
            self._left[doubt].append(layer_title(port.layer))
        return None if doubt else found

    def _doubt(
        self, port: LayerCall, reference: LayerCall, computes: LayerOp, found: Replayed
    ) -> str | None:
        if reference is not port and reference.computes and reference.inputs and reference.outputs:
            if (found.causes or computes.by_name) and not self._replayer.confirms(reference):
                return f"the reference's {reference.kind or 'layer'} does not compute {found.op}"
        elif computes.by_name and not self._is_trusted(port, computes, found):
            return (
                f"only its name says that {port.kind} is {found.op}, and it is not "
                f"({found.causes[0].id}); name its op to hold it to that"
            )
        return None

    def _is_trusted(self, port: LayerCall, computes: LayerOp, found: Replayed) -> bool:
        """One class may compute several things, and may round where a kernel would not."""
        rank = len(next(iter(port.inputs.values())).open().layout.shape)
        alike = port.kind, computes.settings, rank, tuple(port.inputs), tuple(port.weights)
        was_right = self._guesses.setdefault(alike, not found.causes)
        can_blame = computes.settings is not None and not computes.is_stock and found.is_far
        return not found.causes or (was_right and can_blame)

    def warnings(self) -> list[str]:
        return [f"{some_layers(layers)} not replayed: {why}" for why, layers in self._left.items()]
