"""A Python call, prepared once for its keywords and its arrays' layouts."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from tensorop_cli.api.arrays import as_tensor, by_output
from tensorop_cli.api.frameworks import FRAMEWORKS, framework_of
from tensorop_cli.api.keywords import errors_in_keywords, refuse_unknown
from tensorop_cli.api.out import OutArrays, byte_reach
from tensorop_cli.core.errors import InputError
from tensorop_cli.engine.overflow import overflow_warning
from tensorop_cli.engine.settings import BACKEND, Settings
from tensorop_cli.jobs.prepared import PreparedJob
from tensorop_cli.ops.op import Op
from tensorop_cli.ops.step import Step
from tensorop_cli.tensors.tensor import Tensor

WHERE_X_IS = BACKEND._replace(help="numpy or cupy. Default: where x is.", default=None)
MOST_PREPARED = 64
"""For each op."""
_UNCHANGING = frozenset((int, bool, str, type(None)))

_Done = tuple[dict[str, Any], Sequence[str]]
"""The outputs and the warnings."""


class Calls:
    """Runs the calls of one op's function, and keeps the latest that were prepared."""

    def __init__(self, op: Op, keywords: Collection[str]) -> None:
        self._op, self._keywords = op, keywords
        self._arrays = {"x", *(side.name for side in op.inputs)}
        self._prepared: dict[Hashable, _PreparedCall] = {}

    def run(self, x: Any, keywords: Mapping[str, Any]) -> _Done:
        key, addresses = self._read(x, keywords)
        call = self._prepared.get(key)
        if call and (done := call.run_at(addresses, keywords.get("out"))):
            return done
        with errors_in_keywords():
            if call:
                return call.run(x, keywords, _tensors(self._op, x, keywords, None))
            refuse_unknown(self._op.function_name, keywords, self._keywords)
            step, gpu = Step.read(self._op, keywords), _gpu_for(x, keywords)
            settings, tensors = _settings(keywords, gpu), _tensors(self._op, x, keywords, gpu)
            call = _PreparedCall(PreparedJob(step, tensors, settings), x, tensors, addresses)
            if key and call.is_reusable:
                if len(self._prepared) >= MOST_PREPARED:
                    self._prepared.clear()  # Unlike dropping the oldest, this needs no lock.
                self._prepared[key] = call
            return call.run(x, keywords, tensors, gpu)

    def _read(self, x: Any, keywords: Mapping[str, Any]) -> tuple[Hashable, dict[str, int]]:
        """All that preparing depends on, or None if that is slow to find, and where arrays are."""
        key: list[object] = []
        addresses, framework = {}, framework_of(x)
        for name, given in (("x", x), *keywords.items()):
            kind = type(given)
            if kind in _UNCHANGING:
                key += name, kind, given
            elif name in self._arrays:
                own = framework if kind is type(x) else framework_of(given)
                if (located := own.locate(given)) is None:
                    return None, {}
                description, addresses[name] = located
                key += name, description
            elif kind is float:
                key += name, given.hex()  # 0.0 equals -0.0.
            elif name == "out":
                key.append(name)
            elif isinstance(given, tuple | list) and all(type(each) is int for each in given):
                key += name, kind, tuple(given)
            else:
                return None, {}
        return tuple(key), addresses


class _PreparedCall:
    def __init__(
        self, job: PreparedJob, x: Any, tensors: Mapping[str, Tensor], addresses: Mapping[str, int]
    ) -> None:
        self._job, self._framework = job, framework_of(x)
        self._reaches = {name: byte_reach(tensor.layout) for name, tensor in tensors.items()}
        self._allocators = {
            name: self._framework.allocator(layout) for name, layout in job.outputs.items()
        }
        self._dense: dict[str, Hashable] = {}
        # An array that had to be copied, as for its byte order, is not where the program looks.
        found = {name: each.storage.address(each.layout) for name, each in tensors.items()}
        self.is_reusable = job.is_reusable and found == addresses
        self._program = None if job.surveys else job.program

    def run(
        self,
        x: Any,
        keywords: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        gpu: int | None = None,
    ) -> _Done:
        job, device, out = self._job, self._framework.device_of(x), keywords.get("out")
        given = None if out is None else OutArrays(out, job.outputs, tensors.values(), gpu)
        outcome = job.run(tensors, given.direct if given else {})
        if given:
            given.fill(outcome.tensors)
        filled = given.arrays if given else {}
        outputs = {
            name: filled[name] if name in filled else self._framework.array(tensor, device)
            for name, tensor in outcome.tensors.items()
        }
        return outputs, [*job.warnings, *outcome.warnings]

    def run_at(self, addresses: Mapping[str, int], out: Any) -> _Done | None:
        """The same job, on arrays that need not be made tensors. None if `run` is needed."""
        given = {} if out is None else self._located(out, addresses)
        if given is None or self._program is None:
            return None
        outputs, starts = {}, [addresses[name] for name in self._reaches]
        for name, allocate in self._allocators.items():
            outputs[name], start = given[name] if name in given else allocate()
            starts.append(start)
        if (overflowed := self._program.run(starts)) is None:
            return None
        for array, _ in given.values():
            self._framework.mark_changed(array)
        return outputs, [*self._job.warnings, *map(overflow_warning, overflowed)]

    def _located(self, out: Any, addresses: Mapping[str, int]) -> dict[str, tuple[Any, int]] | None:
        """None unless each is like a new output, and shares no memory with another array."""
        framework, found = self._framework, {}
        taken = [(addresses[n] + a, addresses[n] + b) for n, (a, b) in self._reaches.items()]
        for name, array in by_output("out", out, self._allocators).items():
            if (located := framework.locate(array)) is None or framework.unwritable(array):
                return None
            if name not in self._dense:
                self._dense[name], _ = framework.locate(self._allocators[name]()[0]) or (None, 0)
            description, start = located
            end = start + self._job.outputs[name].nbytes
            if description != self._dense[name] or any(a < end and start < b for a, b in taken):
                return None
            found[name] = array, start
            taken.append((start, end))
        return found


def _gpu_for(x: Any, keywords: Mapping[str, Any]) -> int | None:
    framework = framework_of(x)
    on_host = WHERE_X_IS.value(keywords.get("backend")) == "numpy"
    return None if on_host and framework is not FRAMEWORKS["cupy"] else framework.gpu_of(x)


def _settings(keywords: Mapping[str, Any], gpu: int | None) -> Settings:
    """An array on a GPU is worked on where it is."""
    if gpu is None:
        return Settings.read(keywords)
    if WHERE_X_IS.value(keywords.get("backend")) == "numpy":
        raise InputError("x is on a GPU, and the backend is numpy", "Fetch it with x.get().")
    settings = Settings.read({**keywords, "backend": "cupy"})
    if settings.device not in (None, gpu):
        raise InputError(f"x is on GPU {gpu}, not {settings.device}", "Leave device out.")
    return settings._replace(device=gpu)


def _tensors(op: Op, x: Any, keywords: Mapping[str, Any], gpu: int | None) -> dict[str, Tensor]:
    tensors = {"x": as_tensor("x", x, on_gpu=gpu is not None)}
    for side in op.inputs:
        if (array := keywords.get(side.name)) is None:
            continue
        tensors[side.name] = as_tensor(side.name, array, on_gpu=gpu is not None)
        own = framework_of(array).gpu_of(array)
        if not side.gives and own not in (None, framework_of(x).gpu_of(x)):
            place = "the host" if gpu is None else f"GPU {gpu}"
            message = f"{side.name} is on GPU {own}, but x is on {place}"
            raise InputError(message, "Move one of them.")
    return tensors
