"""A reference with its arguments: recording the call, and cutting it down to a part."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import gcd, prod
from traceback import walk_tb
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.reference.program import Program
from tensorop_cli.reference.recording.tape import is_library, line_of, mapped, named_parts
from tensorop_cli.tensors.tensor import HostArray

Library = Literal["numpy", "torch"]


class ReferenceCall(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    library: Library
    """Whose arrays the arguments are."""
    dtypes: Mapping[str, DType] = {}
    """Those in which a kernel had some arguments, which are given here in a wider one."""

    @property
    def named_args(self) -> dict[str, Any]:
        """Under the names of the function's parameters, where it has any."""
        try:
            declared = inspect.signature(
                getattr(self.function, "forward", self.function)
            ).parameters
        except (ValueError, TypeError):  # A compiled function has no signature.
            declared = {}  # type: ignore[assignment]
        names = [name for name, each in declared.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names += [f"argument {number + 1}" for number in range(len(names), len(self.args))]
        return dict(zip(names, self.args, strict=False))

    def arrays(self) -> dict[str, Any]:
        found = named_parts(self.named_args | dict(self.keywords))
        return {
            name: each
            for name, each in found
            if getattr(each, "ndim", None) is not None and not np.isscalar(each)
        }

    def record(self) -> Program:
        try:
            program = self._recorded()
        except (InputError, MemoryError):
            raise
        except Exception as error:
            frames = [each for each in walk_tb(error.__traceback__) if not is_library(each[0])]
            place = f" at {line_of(*frames[-1])}" if frames else ""
            reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
            hint = "It was given NumPy arrays. Any other reference needs PyTorch tensors."
            is_of_types = self.library == "numpy" and isinstance(error, TypeError | AttributeError)
            message = f"the reference raised {reason[:200]}{place}"
            raise InputError(message, hint if is_of_types else None) from error
        narrower = {
            index: node._replace(dtype=self.dtypes[node.caller.function])
            for index, node in enumerate(program.nodes)
            if node.kind == "input" and node.caller.function in self.dtypes
        }
        return program.edited(narrower)

    def _recorded(self) -> Program:
        if self.library == "torch":
            from tensorop_cli.reference.recording.pytorch import record_torch

            return record_torch(self.function, self.named_args, self.keywords)
        from tensorop_cli.reference.recording.numpy import record_numpy

        return record_numpy(self.function, self.named_args, self.keywords)


class Part(NamedTuple):
    """A smaller call, with what a kernel and the reference give for it."""

    call: ReferenceCall
    program: Program
    got: HostArray
    want: HostArray


def narrowed(whole: Part, worst: Sequence[int], most_work: float) -> Part:
    """Keeps the index `worst` of the one output, and some others, along each axis but the last.

    An axis is cut only if the reference, given the cut inputs, gives just that part of its output.
    """
    part = whole
    for axis in range(whole.want.ndim - 1):
        if (share := most_work / work_of(part.program)) < 0.5:
            part = next(_cuts(part, axis, worst[axis], share), part)
    return part


def _cuts(part: Part, axis: int, worst: int, share: float) -> Iterator[Part]:
    size, (name,) = part.want.shape[axis], part.program.outputs
    sizes = {id(each): each.shape[axis] for each in part.call.arrays().values() if each.ndim > axis}
    equal = tuple(key for key in sizes if sizes[key] == size)
    # Fewer heads of keys may each serve several heads of queries.
    dividing = tuple(key for key in sizes if sizes[key] > 1 and size % sizes[key] == 0)
    for chosen in filter(None, dict.fromkeys((equal, dividing, equal[:1]))):
        count = gcd(*(sizes[key] for key in chosen))
        spaced = np.linspace(0, count - 1, int(count * share)).astype(int)
        if (kept := np.union1d(spaced, [0, worst * count // size])).size == count:
            continue
        cut = partial(_cut, axis, count, kept)
        given = list(part.call.args), dict(part.call.keywords)
        args, keywords = mapped(partial(_changed_if, chosen, cut), given)
        call = part.call._replace(args=args, keywords=keywords)
        try:
            program = call.record()
            program = program._replace(outputs={name: program.outputs[name]})
            want, own = program.run()[name], cut(part.want)
        except InputError:
            continue
        if want.shape == own.shape and np.allclose(want, own, 1e-7, 1e-300, equal_nan=True):
            yield Part(call, program, cut(part.got), want)


def _cut(axis: int, count: int, kept: HostArray, array: Any) -> Any:
    """Keeps some of so many equal blocks."""
    at = np.arange(array.shape[axis]).reshape(count, -1)[kept].ravel()
    return array[(slice(None),) * axis + (at.tolist(),)]


def _changed_if(chosen: tuple[int, ...], change: Callable[[Any], Any], given: Any) -> Any:
    return change(given) if id(given) in chosen else given


def work_of(program: Program, steps: Iterable[int] | None = None) -> float:
    """In elements, of these steps or all. Python's part in any step counts as 8,192."""
    total, nodes = 0.0, program.nodes
    for index in program.ancestors(program.outputs.values()) if steps is None else steps:
        node, operands = nodes[index], [nodes[arg] for arg in nodes[index].args]
        total += 1 << 13
        if operands and (node.axes or operands[1:] or node.kind not in ("move", "cast")):
            total += max(prod(each.shape) for each in (node, *operands))
        if node.kind == "product":
            terms = operands[0].shape[node.axes[0]] if node.axes else prod(operands[-1].shape[1:])
            total += prod(node.shape) * max(terms, 32) / 32
    return total
