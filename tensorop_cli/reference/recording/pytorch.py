"""Recording a function of PyTorch tensors, from the operations that reach the dispatcher."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tensorop_cli.core.layout import Layout
from tensorop_cli.reference.program import CallSite, Kind, Program
from tensorop_cli.reference.recording.pytorch_steps import (
    PLAIN_FORMS,
    axes_of,
    kind_of,
    name_of,
    replay,
    result_name,
    stays_whole,
)
from tensorop_cli.reference.recording.tape import Memory, Slot, Tape, call, mapped, named_parts

_FILLS = {"zeros", "ones", "full", "zero", "fill", "scalar_tensor", "empty"}
_CASTS = {"_to_copy", "convert_element_type"}
_WAYS_OUT = {"numpy", "__array__", "__dlpack__", "data_ptr"}


def record_torch(
    function: Callable[..., Any], named: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Program:
    """`named` are given by position. It gets copies, and what else it changes is put back."""
    tape = Tape()
    with ExitStack() as stack:
        steps = TorchSteps(tape, stack)
        args = [steps.copied(name, each) for name, each in named.items()]
        keywords = {name: steps.copied(name, each) for name, each in keywords.items()}
        if isinstance(module := getattr(function, "__self__", function), torch.nn.Module):
            own = chain(module.named_parameters(), module.named_buffers())
            steps.names = {id(tensor): name for name, tensor in own}
        with plain_pytorch(), TorchCalls(steps), steps:
            result = call(function, args, keywords)
        return tape.program(result, lambda each: steps.node_of(each) if _is_tensor(each) else None)


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Nothing compiled or fused by a backend, one thread, and the random state put back."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


class TorchCalls(TorchFunctionMode):
    """Sees the functions that the reference calls, before they become operations."""

    def __init__(self, steps: "TorchSteps") -> None:
        self._steps = steps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, steps, kwargs = getattr(func, "__name__", ""), self._steps, kwargs or {}
        if name == "__get__":  # A property, such as shape or T.
            name = func.__self__.__name__
            if name == "grad":
                steps.set_gradient_aside(args[0])
            elif name not in ("T", "mT", "H", "mH", "real", "imag"):
                return func(*args, **kwargs)
        steps.tape.begin(name.strip("_"))
        if name in _WAYS_OUT:
            raise steps.tape.refusal(f"{name}() hands a tensor to code outside PyTorch")
        if name == "tolist":
            steps.tape.take(steps.node_of(args[0]))
        first = torch._C._autograd._get_sequence_nr()
        result = PLAIN_FORMS.get(func, func)(*args, **kwargs)
        for number in range(first, torch._C._autograd._get_sequence_nr()):
            steps.forward_callers[number] = steps.tape.caller
        return result


class TorchSteps(TorchDispatchMode):
    """Tensors are known by their storage and layout, which autograd's copies of them share."""

    def __init__(self, tape: Tape, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self._undo = tape, undo
        self.names: dict[int, str] = {}
        self.forward_callers: dict[int, CallSite] = {}
        """By the number that autograd gave the step."""
        self._memories: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()
        self._empty: WeakSet[Any] = WeakSet()
        self._set_aside: set[int] = set()
        self._opening: list[Any] = []
        self._in_gradient_of: int | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def copied(self, name: str, given: Any) -> Any:
        names = {id(each): key for key, each in named_parts(given, name)}

        def copy(each: Any) -> Any:
            if not _is_tensor(each):
                return each
            own = each.detach().clone().requires_grad_(each.requires_grad)
            self.bind(own, self.input_node(names[id(each)], own))
            return own

        return mapped(copy, given)

    def node_of(self, tensor: Any) -> int:
        self._settle_empty(tensor)
        memory, place = self._locate(tensor)
        if not memory.writes and place not in memory.views:
            memory.views[place] = self.input_node(self.names.get(id(tensor), ""), tensor)
        return self.tape.read(memory, place)

    def set_gradient_aside(self, tensor: Any) -> None:
        """A weight's gradient must start from nothing, and be the caller's own afterwards."""
        is_ours = not tensor.requires_grad or not tensor.is_leaf or self._locate(tensor)[0].writes
        if not is_ours and id(tensor) not in self._set_aside:
            self._set_aside.add(id(tensor))
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            self._follow_gradient()
            return self._step(func, args, kwargs or {})

    def _follow_gradient(self) -> None:
        """A step of a backward pass belongs to the line that it is the gradient of."""
        node: Any = torch._C._current_autograd_node()
        number = node and node._sequence_nr()
        if number != self._in_gradient_of and (forward := self.forward_callers.get(number)):
            self.tape.begin(
                "", forward._replace(site=(forward.site, node.name()), in_gradient=True)
            )
        self._in_gradient_of = number

    def _step(self, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self.tape, name_of(func)
        tensors = [each for _, each in named_parts((args, kwargs)) if _is_tensor(each)]
        for each in tensors:
            self.set_gradient_aside(each)
        if torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            for each in tensors:
                self.node_of(each)
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_composite(func):
            return self._made(func, args, kwargs, lambda t: tape.random(t.shape, self._dtype(t)))
        if _fills(func) and "empty" in name:
            return self._left_empty(func(*args, **kwargs))
        if _fills(func):
            value = 0 if "zero" in name else 1 if "ones" in name else args[-1]
            return self._made(func, args, kwargs, lambda t: tape.filled(value, *self.form_of(t)))
        if name == "copy_" and _is_tensor(args[1]):
            return self._assign(args[0], args[1])
        if name == "_conj":  # Its result has the storage and layout of its operand.
            return self._record(torch.ops.aten.conj_physical.default, args, kwargs, tensors)
        if name in _CASTS:
            cast = partial(tape.cast, self.node_of(args[0]))
            return self._made(func, args, kwargs, lambda t: cast(self._dtype(t)))
        if self._opening and name == "mul" and type(args[1]) is int and args[1] == 1:
            return args[0]  # As addmm's alpha and beta mostly are.
        if form := self._opened(func, kwargs):
            return self._open(func, form, args, kwargs, tensors)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        return self._record(func, args, kwargs, tensors)

    def _opened(self, func: Any, kwargs: Any) -> Callable[..., Any] | None:
        """The plainer steps that a fused one stands for."""
        if func in self._opening:
            return None
        if func.namespace == "prims":
            return func.impl_aten
        if _is_composite(func):
            return func.decompose
        is_in_place = name_of(func).endswith("_") or any(a.is_out for a in func._schema.arguments)
        if is_in_place or stays_whole(func, kwargs):
            return None
        return PLAIN_FORMS.get(func.overloadpacket) or decomposition_table.get(func)

    def _open(self, func: Any, form: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        self._opening.append(func)
        try:
            with self:
                result = form(*args, **kwargs)
                if result is NotImplemented:
                    return func(*args, **kwargs)
                if func.is_view or func._schema.is_mutable or _is_composite(func):
                    return result
                # The fused step's result is new memory, even where the plain steps change nothing.
                return mapped(lambda t: t.clone() if _shares(t, tensors) else t, result)
        finally:
            self._opening.pop()

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        """As the same step out of place, and then an assignment."""
        outs = [each.name for each in func._schema.arguments if each.is_out]
        name = func.overloadpacket.__name__
        plain = getattr(getattr(torch.ops, func.namespace), name.removesuffix("_"), None)
        if plain is None or not (outs or name.endswith("_")):
            raise self.tape.refusal(
                f"{name} writes to its arguments, and has no form that does not"
            )
        targets = itemgetter(*outs)(kwargs) if outs else args[0]
        with self:
            result = plain(*args, **{key: each for key, each in kwargs.items() if key not in outs})
        for (_, target), (_, each) in zip(named_parts(targets), named_parts(result), strict=True):
            self._assign(
                target.resize_(each.shape) if outs and not target.numel() else target, each
            )
        return targets if func._schema.returns else None

    def _assign(self, target: Any, source: Any) -> Any:
        node = self.tape.spread(self.node_of(source), *self.form_of(target))
        self._before_writing(target)
        self.tape.write(*self._locate(target), node)
        return target.copy_(source)

    def _before_writing(self, target: Any) -> None:
        """Memory that the reference did not make is recorded whole, and later put back."""
        self._settle_empty(target)
        memory, _ = self._locate(target)
        if not memory.writes:
            whole = _whole(target)
            self._undo.callback(whole.copy_, whole.clone())
            memory.writes.append((self._locate(whole)[1], self.input_node("", whole)))

    def _made(self, func: Any, args: Any, kwargs: Any, node_for: Callable[[Any], int]) -> Any:
        """Runs a step that needs no replay of its own."""
        if func._schema.is_mutable:
            self._before_writing(kwargs.get("out", args[0]))
        result = func(*args, **kwargs)
        for _, each in named_parts(result):
            self.bind(each, node_for(each))
        return result

    def _record(self, func: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        kind, tape = kind_of(func, args, kwargs), self.tape
        result = _run(func, kind, args, kwargs)
        if not isinstance(result, torch.Tensor | tuple | list):
            if tensors and isinstance(result, float):
                tape.take(self.node_of(tensors[0]))
            return result
        parts: Any = [result] if _is_tensor(result) else result
        if func.is_view and _shares(parts and parts[0], tensors):
            self._settle_empty(tensors[0])
            memory, place = self._locate(tensors[0])
            if name_of(func) == "as_strided":
                self._before_writing(tensors[0])
            if name_of(func) == "as_strided" or (memory.writes and place not in memory.views):
                return result  # It is read from the memory's writes, if it is used.
        operands: list[int] = []

        def slot(each: Any) -> Any:
            if _is_tensor(each):
                operands.append(self.node_of(each))
            elif torch.Tag.pointwise in func.tags and type(each) in (int, float):
                operands.append(tape.number(each, self._dtype(parts[0])))
            else:
                return each
            return Slot(len(operands) - 1, not _is_tensor(each))

        slots = (
            mapped(slot, args),
            {k: mapped(slot, v) if _holds_tensor(v) else v for k, v in kwargs.items()},
        )
        for number, each in enumerate(parts):
            if not _is_tensor(each):
                continue
            shape, dtype = self.form_of(each)
            if func is torch.ops.aten.view.dtype and each.dtype != args[0].dtype:
                node = tape.bitcast(operands[0], shape, dtype)
            else:
                to_floats = dtype.is_float and (kind == "elementwise" or not tensors)
                run = partial(replay, func, *slots, None if each is result else number, to_floats)
                axes = axes_of(func, args, kwargs)
                node = tape.add(
                    result_name(func, kwargs, number),
                    kind,
                    run,
                    tuple(operands),
                    shape,
                    dtype,
                    axes,
                )
            if _shares(each, tensors):
                memory, place = self._locate(each)
                memory.views.setdefault(place, node)
            else:
                self.bind(each, node)
        return result

    def _left_empty(self, tensor: Any) -> Any:
        """What no step writes is NaN, so that it cannot pass unseen."""
        self._empty.add(tensor.untyped_storage())
        return tensor.fill_(_blank(tensor))

    def _settle_empty(self, tensor: Any) -> None:
        """Before its first use. PyTorch makes some constants by writing straight into one."""
        if tensor.untyped_storage() in self._empty:
            self._empty.discard(tensor.untyped_storage())
            whole = _whole(tensor)
            is_blank = whole.float().isnan().all() if whole.is_floating_point() else not whole.any()
            node = (
                self.tape.filled(_blank(whole), *self.form_of(whole))
                if is_blank
                else self.input_node("", whole)
            )
            self.bind(whole, node)

    def bind(self, tensor: Any, node: int) -> None:
        self.tape.write(*self._locate(tensor), node)

    def input_node(self, name: str, tensor: Any) -> int:
        dtype, plain = self._dtype(tensor), tensor.detach().resolve_conj().resolve_neg().cpu()
        carried = plain if dtype.in_numpy else plain.view(getattr(torch, dtype.carrier))
        return self.tape.input(name, carried.numpy(), dtype)

    def _locate(self, tensor: Any) -> tuple[Memory, Layout]:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise self.tape.refusal("it has a sparse, nested or meta tensor")
        place = Layout(
            self._dtype(tensor), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        )
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = Memory()
        return self._memories[storage], place

    def _dtype(self, tensor: Any) -> Any:
        return self.tape.dtype_named(str(tensor.dtype).removeprefix("torch."))

    def form_of(self, tensor: Any) -> tuple[Any, Any]:
        return tuple(tensor.shape), self._dtype(tensor)


def _run(func: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
    """Most CPUs multiply half-precision matrices many times slower than float32 ones."""
    half = args and _is_tensor(args[0]) and args[0].is_cpu and args[0].dtype
    if kind != "product" or half not in (torch.float16, torch.bfloat16) or kwargs:
        return func(*args, **kwargs)
    result = func(*mapped(lambda t: t.float() if _is_tensor(t) and t.dtype == half else t, args))
    return mapped(lambda t: t.to(half) if _is_tensor(t) else t, result)


@cache
def _fills(func: Any) -> bool:
    words = set(func.overloadpacket.__name__.split("_")) - {
        "",
        "new",
        "like",
        "strided",
        "permuted",
    }
    name = "scalar_tensor" if words == {"scalar", "tensor"} else "_".join(words)
    return func.namespace == "aten" and name in _FILLS and func._overloadname != "Tensor"


@cache
def _is_composite(func: Any) -> bool:
    """Autograd opens these before the dispatcher sees them, unless it is off."""
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def _whole(tensor: Any) -> Any:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.data.as_strided((count,), (1,), 0)


def _blank(tensor: Any) -> float:
    return np.nan if tensor.is_floating_point() else 0


def _is_tensor(given: Any) -> bool:
    return isinstance(given, torch.Tensor)


def _holds_tensor(given: Any) -> bool:
    return any(_is_tensor(each) for _, each in named_parts(given))


def _shares(given: Any, tensors: list[Any]) -> bool:
    storage = _is_tensor(given) and given.untyped_storage()
    return any(each.untyped_storage() is storage for each in tensors)
