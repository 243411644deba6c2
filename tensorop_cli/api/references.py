"""A check against a reference function, on the caller's arrays."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from tensorop_cli.api.arrays import as_tensor
from tensorop_cli.api.frameworks import FRAMEWORKS, NUMPY, framework_of
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType, coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_list
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.reference_result import ReferenceRun
from tensorop_cli.jobs.result import Described, Result, result
from tensorop_cli.reference.calls import Library, ReferenceCall
from tensorop_cli.reference.judging import Got
from tensorop_cli.reference.program import Program, widened
from tensorop_cli.reference.recording.tape import mapped, named_parts
from tensorop_cli.reference.verdicts import ReferenceCheck, rulings, verdicts
from tensorop_cli.tensors.tensor import Tensor


def library_of(reference: Any) -> Library:
    """For inputs that come from files: PyTorch, if the function's code names it or nothing else."""
    torch = sys.modules.get("torch")
    while isinstance(reference, partial):
        reference = reference.func
    code, scope = getattr(reference, "__code__", None), getattr(reference, "__globals__", {})
    if torch is None or code is None:
        return (
            "torch"
            if torch
            and not str(getattr(reference, "__module__", "numpy")).startswith(("numpy", "scipy"))
            else "numpy"
        )
    for names in (code.co_names, scope):
        used = (scope.get(name, sys.modules.get(name)) for name in names)
        roots = {
            str(getattr(each, "__module__", None) or getattr(each, "__name__", "")).partition(".")[
                0
            ]
            for each in used
        }
        if roots & {"torch", "numpy"}:
            return "torch" if "torch" in roots else "numpy"
    return "torch"


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def call_of(
    reference: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> ReferenceCall:
    """JAX's and CuPy's arrays are given to the reference as NumPy's."""
    if not callable(reference):
        hint = "Give an op's name, a function or a torch.nn.Module."
        raise InputError(
            f"the reference is a {type(reference).__name__}, which cannot be called", hint
        )
    owners = {
        framework_of(each).module
        for _, each in named_parts((args, keywords))
        if framework_of(each).owns(each)
    }
    library: Library = (
        "torch" if "torch" in owners else "numpy" if owners else library_of(reference)
    )

    def on_host(given: Any) -> Any:
        is_foreign = framework_of(given).module in ("jax", "cupy")
        return NUMPY.array(as_tensor("an input", given), None) if is_foreign else given

    return ReferenceCall(
        reference, mapped(on_host, list(args)), mapped(on_host, dict(keywords)), library
    )


def arrays_for(tensors: Mapping[str, Tensor], library: Library) -> dict[str, Any]:
    """Tensors in memory, as the arrays that a reference takes."""
    framework = FRAMEWORKS[library]
    return {
        name: framework.array(each, framework.device_named(None)) for name, each in tensors.items()
    }


def outputs_in(got: Any, program: Program) -> dict[str, Tensor]:
    """`got` must have the form of the reference's result, since what is missing goes unchecked."""
    given, names = dict(named_parts(got)), list(program.outputs)
    if isinstance(got, list) and names == ["y"]:
        given = {"y": got}
    # A lone array and a tuple of one are the same result.
    if len(given) == len(names) == 1 and {*given, *names} == {"y", "0"}:
        given = dict(zip(names, given.values(), strict=True))
    arrays = {
        name: each for name, each in given.items() if name in names or framework_of(each).owns(each)
    }
    if arrays.keys() != set(names):

        def form(keys: Any) -> str:
            return (
                "one array"
                if list(keys) == ["y"]
                else f"arrays {format_list(keys)}"
                if keys
                else "no array"
            )

        raise InputError(
            f"got has {form(arrays)}, and the reference returns {form(names)}",
            "Give all of the kernel's outputs, in the form of the reference's result.",
        )
    return {name: as_tensor(f"got's {name}", arrays[name]) for name in names}


class ReferenceVerdict:
    """The verdict is known at once. `result` says why, from copies of the arrays."""

    def __init__(
        self,
        call: ReferenceCall,
        program: Program,
        outputs: Mapping[str, Tensor],
        precision: DType | None,
        tolerance: Tolerance,
        refs: Mapping[str, str] = {},
    ) -> None:
        """`refs` has where inputs came from by their names, and outputs by `got NAME`."""
        self._start, self._refs = perf_counter(), refs
        self._layouts = {name: each.layout for name, each in outputs.items()}
        gots = {
            name: Got(widened(each.load(), each.layout.dtype), each.layout.dtype)
            for name, each in outputs.items()
        }
        self._check = ReferenceCheck(call, program, gots, precision, tolerance)
        self.rulings = rulings(self._check)
        self.match = all(each.match for each in self.rulings.values())
        self._seconds = perf_counter() - self._start

    def result(self) -> Result[ReferenceRun]:
        start, (call, program, *_) = perf_counter(), self._check
        stored = {name: as_tensor(name, each) for name, each in call.arrays().items()}
        found, not_shown = verdicts(self._check._replace(stored=stored), self.rulings)
        right = {name: program.nodes[index] for name, index in program.outputs.items()}
        run = ReferenceRun(
            name_of(call.function),
            {name: self._described(name, name, each.layout) for name, each in stored.items()},
            {
                name: Described(None, Layout.dense(node.dtype, node.shape), False)
                for name, node in right.items()
            },
            {
                name: Checked(
                    self._described(f"got {name}", name, self._layouts[name]), found[name]
                )
                for name in found
            },
            not_shown,
            self._seconds + perf_counter() - start,
        )
        warnings = [text for each in found.values() for text in each.warnings]
        for name, layout in self._layouts.items():
            given = (each.layout.dtype for each in stored.values())
            expected = coarser(right[name].dtype, *(each for each in given if each.itemsize > 1))
            if expected and coarser(expected, layout.dtype) != expected:
                warnings.append(
                    f"{name} is {layout.dtype}, and was held to that, not to {expected}"
                )
        if unchecked := [name for name in right if name not in found]:
            warnings.append(
                f"the reference also gives {format_list(unchecked)}, which went unchecked"
            )
        return result("check", run, warnings, self.match)

    def _described(self, key: str, name: str, layout: Layout) -> Described:
        return Described(self._refs.get(key, name), layout, not layout.contiguous)
