"""A short path for a small call that is like an earlier one in all but its arrays' values.

Only a call that the whole path has run, in one tile and with no warning, is remembered. So every
error and warning still comes from that path.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from tensorop_cli.api.frameworks import Framework, framework_of
from tensorop_cli.core.dtypes import FLOATS, DType
from tensorop_cli.engine.one_tile import OneTile
from tensorop_cli.jobs.execution import link_of
from tensorop_cli.jobs.inference import infer_in_memory
from tensorop_cli.jobs.job import OpJob
from tensorop_cli.jobs.op_result import OpRun
from tensorop_cli.jobs.result import Result
from tensorop_cli.ops.op import Op
from tensorop_cli.tensors.tensor import HostArray, Tensor

MOST_REMEMBERED = 64
"""For each op."""
_MOST_BYTES = 1 << 20
_UNCHANGING = frozenset((int, bool, str, type(None)))


class PlainCall(NamedTuple):
    """A call whose inputs are dense host arrays, and whose other keywords are plain values."""

    key: Hashable
    """All that its plan depends on."""
    arrays: dict[str, HostArray]
    framework: Framework
    """That of x, and so of the outputs."""


class _Remembered(NamedTuple):
    tile: OneTile
    dtypes: Mapping[str, DType]


class Repeats:
    def __init__(self, op: Op) -> None:
        self._inputs = {side.name for side in op.inputs}
        self._non_negative = [side.name for side in op.inputs if side.non_negative]
        self._remembered: dict[Hashable, _Remembered] = {}

    def read(self, x: Any, keywords: Mapping[str, Any]) -> PlainCall | None:
        key: list[tuple[Any, ...]] = []
        arrays, framework = {}, framework_of(x)
        for name, given in (("x", x), *keywords.items()):
            kind = type(given)
            if kind in _UNCHANGING:
                key.append((name, kind, given))
            elif name == "x" or name in self._inputs:
                own = framework if kind is type(x) else framework_of(given)
                if (array := own.plain(given)) is None:
                    return None
                arrays[name] = array
                key.append((name, given.dtype, array.shape, array.strides))
            elif kind is float:
                key.append((name, given.hex()))  # 0.0 equals -0.0.
            elif isinstance(given, tuple | list) and all(type(each) is int for each in given):
                key.append((name, kind, tuple(given)))
            else:
                return None
        return PlainCall(tuple(key), arrays, framework)

    def run(self, call: PlainCall) -> dict[str, Any] | None:
        """The outputs, or None if the call must take the whole path."""
        if (known := self._remembered.get(call.key)) is None:
            return None
        for name in self._non_negative:
            if name in call.arrays and _has_a_sign_bit(call.arrays[name]):
                return None
        if (outputs := known.tile.run(call.arrays)) is None:
            return None
        wrap = call.framework.from_plain
        return {name: wrap(array, known.dtypes[name]) for name, array in outputs.items()}

    def remember(self, call: PlainCall, job: OpJob, done: Result[OpRun]) -> None:
        outcome, (step,), x = done.found.outcome, job.steps, job.x
        assert isinstance(x, Tensor)
        tensors = {"x": x, **step.inputs}
        dtypes = {name: tensor.layout.dtype for name, tensor in tensors.items()}
        if (
            done.warnings
            or [plan.tiles for plan in outcome.plans] != [1]
            or job.settings.backend != "numpy"
            or outcome.kernel in (None, "array")
            or not 0 < x.layout.nbytes <= _MOST_BYTES
            or tensors.keys() != call.arrays.keys()
            or not all(dtype in FLOATS for dtype in dtypes.values())
        ):
            return
        outputs, _, work, _ = link_of(infer_in_memory(step, tensors))
        if work and OneTile.can_run(work):
            if len(self._remembered) >= MOST_REMEMBERED:
                self._remembered.clear()  # Unlike dropping the oldest, this needs no lock.
            tile = OneTile(work, dtypes, outputs, outcome.kernel)
            results = {name: layout.dtype for name, layout in outputs.items()}
            self._remembered[call.key] = _Remembered(tile, results)


def _has_a_sign_bit(floats: HostArray) -> bool:
    return bool(floats.view(f"i{floats.itemsize}").min() < 0)
