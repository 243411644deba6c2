"""The command `check`: a reference function from one file, on tensors from others."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from tensorop_cli.api.references import ReferenceVerdict, arrays_for, library_of
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.job import with_values
from tensorop_cli.jobs.reference_result import ReferenceRun
from tensorop_cli.jobs.result import Result
from tensorop_cli.reference.calls import Library, ReferenceCall
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.references import possible_paths
from tensorop_cli.tensors.memory import MemoryStorage, array_tensor
from tensorop_cli.tensors.tensor import Tensor
from tensorop_cli.verification.kernel import load_kernel


def check_files(
    spec: str,
    inputs: Mapping[str, str],
    params: Mapping[str, Any],
    got: Sequence[str],
    library: Library | None,
    precision: DType | None,
    tolerance: Tolerance,
) -> Result[ReferenceRun]:
    if both := inputs.keys() & params.keys():
        raise InputError(f"{min(both)} is given as both --input and --param")
    # What the reference prints must not run into the record.
    with Reader(Settings.read({}).memory) as reader, redirect_stdout(sys.stderr):
        sources = {name: reader.open(ref) for name, ref in inputs.items()}
        reference, _ = load_kernel(spec)
        library = library or library_of(reference)
        arrays = arrays_for({name: _in_memory(each) for name, each in sources.items()}, library)
        call = bound_call(reference, arrays | dict(params), library)
        program = call.record()
        dumps = _dumps(got, list(program.outputs), reader)
        refs = {name: each.ref for name, each in sources.items()}
        refs |= {f"got {name}": each.ref for name, each in dumps.items()}
        outputs = {name: with_values(each) for name, each in dumps.items()}
        found = ReferenceVerdict(call, program, outputs, precision, tolerance, refs).result()
    of_files = [text for each in (*sources.values(), *dumps.values()) for text in each.warnings]
    return found._replace(warnings=[*dict.fromkeys(of_files), *found.warnings])


def bound_call(
    reference: Callable[..., Any], given: Mapping[str, Any], library: Library
) -> ReferenceCall:
    """Arguments go by name, or in their order to a function whose parameters have none."""
    if not callable(reference):
        raise InputError(f"the reference is a {type(reference).__name__}, which cannot be called")
    try:
        signature = inspect.signature(getattr(reference, "forward", reference))
    except (ValueError, TypeError):  # A compiled function has no signature.
        signature = inspect.signature(lambda *args, **keywords: None)
    declared, keywords = list(signature.parameters.values()), dict(given)
    args = [
        keywords.pop(p.name) for p in declared if p.kind == p.POSITIONAL_ONLY and p.name in given
    ]
    if declared and declared[0].kind == declared[0].VAR_POSITIONAL:
        args = [keywords.pop(name) for name, each in given.items() if hasattr(each, "shape")]
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        hint = f"Its parameters are {format_list(signature.parameters)}." if declared else None
        raise InputError(f"the reference cannot take these arguments: {error}", hint) from None
    return ReferenceCall(reference, args, keywords, library)


def _in_memory(source: Input) -> Tensor:
    """A slice keeps its strides and the values around it, which a kernel may have read."""
    tensor, layout = with_values(source), with_values(source).layout
    span = (
        Layout.dense(layout.dtype, (source.entry.layout.size,))
        if source.entry and source.entry.layout
        else None
    )
    is_view = (
        span and not layout.contiguous and min(layout.strides) >= 0 and span.size <= 8 * layout.size
    )
    if span and is_view and layout.bounds[1] <= span.size and tensor.storage.can_address(span):
        return Tensor(MemoryStorage(tensor.view(span).load()), layout)
    return array_tensor(tensor.load(), layout.dtype)


def _dumps(specs: Sequence[str], names: list[str], reader: Reader) -> dict[str, Input]:
    """One with no name is a container of outputs by name, or else the next output in order."""
    dumps: dict[str, Input] = {}
    for spec in specs:
        name, equals, ref = spec.partition("=")
        if equals and name in names:
            found = {name: reader.open(ref)}
        elif equals and name.isalnum() and not any(map(os.path.lexists, possible_paths(spec))):
            raise InputError(
                f"--got: the reference has no output {name!r}", f"It gives {format_list(names)}."
            )
        else:
            listing = reader.listing(spec)
            entries = (
                {e.key.removeprefix(listing.group): e for e in listing.entries} if listing else {}
            )
            found = {
                each: listing.open(entries[each]) for each in names if listing and each in entries
            }
            found = found or {
                next((each for each in names if each not in dumps), names[-1]): reader.open(spec)
            }
        if twice := dumps.keys() & found.keys():
            raise InputError(
                f"--got gives {min(twice)} twice", f"The reference gives {format_list(names)}."
            )
        dumps |= found
    return {name: dumps[name] for name in names if name in dumps}
