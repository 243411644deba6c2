"""Why an output is wrong, and what a right one could not have shown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from tensorop_cli.check.places import Places
from tensorop_cli.check.results import UNKNOWN, Cause, Stage
from tensorop_cli.core.text import format_list, plural
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.edits import (
    addressing,
    arithmetic,
    constants,
    masks,
    online,
    precision,
    sums,
    wiring,
)
from tensorop_cli.reference.edits.graph import Edit, Graph
from tensorop_cli.reference.figures import NO_CHANNELS
from tensorop_cli.reference.fitting import fitted
from tensorop_cli.reference.judging import assess
from tensorop_cli.reference.search import Guess, Search
from tensorop_cli.tensors.tensor import HostArray

# Where two edits give the same values, the earlier one names the cause.
_LIKELY = (
    masks.misplaced_masks,
    masks.shifted_positions,
    sums.wrong_counts,
    addressing.wrong_strides,
    arithmetic.other_activations,
    addressing.wrong_pairings,
    arithmetic.skipped_steps,
    wiring.swapped_operands,
    arithmetic.other_functions,
    arithmetic.repeated_steps,
)
_OTHERS = (
    precision.scaled_operands,
    sums.counted_padding,
    online.stale_maxima,
    sums.partial_sums,
    sums.wrong_axes,
    addressing.wrong_rows,
    constants.whole_numbers,
    constants.offset_weights,
    wiring.other_operands,
    wiring.reordered_steps,
)
_ROUNDINGS = (precision.half_sums, precision.early_roundings)

_FIXES: dict[str, tuple[Stage, str]] = {
    "step-skipped": ("arithmetic", "add that step, in every path through the kernel"),
    "steps-reordered": ("arithmetic", "take the two steps in the reference's order"),
    "wrong-dtype": ("addressing", "load the codes with the sign that they have"),
    "applied-twice": (
        "arithmetic",
        "apply it once: outside the loop, and in the kernel or its caller but not both",
    ),
    "wrong-constant": ("arithmetic", "pass the reference's number to the kernel, and use it once"),
    "one-plus-weight": ("affine", "multiply by the weight itself, or store weight - 1"),
    "wrong-temperature": (
        "arithmetic",
        "scale the logits as the reference does; exp2 needs a factor of log2(e)",
    ),
    "wrong-function": ("arithmetic", "use the function that the reference does"),
    "operands-swapped": (
        "addressing",
        "check the order of the arguments, and of the parts of a fused tensor",
    ),
    "rounded-early": (
        "arithmetic",
        "keep that value in float32; if it may be rounded, cast it in the reference too",
    ),
    "half-overflow": ("arithmetic", "convert to float32 before that step"),
    "max-not-subtracted": ("statistics", "subtract each row's maximum before exp"),
    "not-finite": (
        "arithmetic",
        "use a form that cannot overflow, and guard rows and blocks that are all masked",
    ),
    "mask-misplaced": (
        "addressing",
        "compare the mask's test, its offset and its fill value with the reference's",
    ),
    "wrong-pairing": ("addressing", "index the partner of each element as the reference does"),
    "index-shifted": ("addressing", "check the offset of that index, and where it starts"),
    "scale-misplaced": ("addressing", "load each block's own scale, inside the loop over blocks"),
    "mixed-rows": ("addressing", "add each row's offset to that load"),
    "wrong-stride": (
        "addressing",
        "pass the strides and use them in every load, or make the tensor contiguous",
    ),
    "partial-sum": (
        "statistics",
        "loop over every block, and mask the last one where it runs past the end",
    ),
    "padding-counted": (
        "statistics",
        "mask the padding out of the sum, and count only real elements",
    ),
    "wrong-count": ("statistics", "divide by the number of elements that count"),
    "wrong-axis": ("statistics", "reduce along the reference's axis, and broadcast back along it"),
    "stale-maximum": (
        "statistics",
        "when the maximum rises, multiply the sum and the output so far by exp(old - new)",
    ),
    "half-accumulation": ("accumulation", "accumulate in float32, and round once at the end"),
    "tail-unwritten": (
        "coverage",
        "round the grid up, and handle what is left after the last whole block",
    ),
}


def fitting(search: Search, alternatives: Sequence[tuple[Cause, ReferenceCall]]) -> list[Cause]:
    """The causes of the other calls whose output the kernel's is."""
    graph, edits = search.graph, []
    (name,) = graph.program.outputs
    for number, (cause, call) in enumerate(alternatives):
        program = call.record()
        value = program._replace(outputs={name: program.outputs[name]}).run()[name]
        edits.append(Edit(cause.id, cause.evidence, number, graph.fixed(graph.output, value)))
    chosen = search.explaining(list(search.tried(edits)))
    return [alternatives[each.edit.at][0]._replace(tie=len(chosen) > 1) for each in chosen]


def evident_causes(search: Search, part: Search) -> list[Cause]:
    """Those that show in the wrong values themselves: one value in a tail, or NaN."""
    got, bad = search.got.values, _marked(search)
    wrong = got[bad]
    # One wrong value is always the same as itself.
    is_filled = (
        (wrong.size > 1 or not wrong.any())
        and np.isfinite(wrong[:1]).all()
        and (wrong == wrong[:1]).all()
    )
    if wrong.size and (np.isnan(wrong).all() or is_filled):
        is_nan = bool(np.isnan(wrong[0]))
        # A NaN that arithmetic made may lie in a tail too.
        if not (is_nan and (found := _overflow(part))):
            found = _unwritten(
                search, np.isnan(got) if is_nan else got == wrong[0], f"{wrong[0]:g}"
            )
        if found:
            return found
    if (count := int((~np.isfinite(wrong)).sum())) == 0:
        return []
    evidence = f"NaN or infinity stands in {plural(count, 'element')}; the errors lie"
    return _overflow(part) or [named_cause("not-finite", f"{evidence} {where(search)}")]


def explained_causes(search: Search, roundings: bool = True) -> list[Cause]:
    """Each round of guesses is dearer or less likely than the last."""
    graph, start = search.graph, search.budget
    rounds: list[Callable[[], Iterable[Guess]]] = [
        lambda: search.tried_in_turn(_LIKELY),
        lambda: fitted(search, constants.constants(graph)),
        lambda: search.tried_in_turn(_OTHERS),
        lambda: fitted(search, (each._replace(is_new=True) for each in constants.factors(graph))),
        lambda: search.tried_in_turn(_ROUNDINGS * roundings),
    ]
    guesses: list[Guess] = []
    for number, found in enumerate(rounds):
        # A part of the budget is held back for the later rounds.
        search.budget -= (held := search.budget / 2)
        guesses += found()
        search.budget += held
        # Where runs are cheap, every rival but a rounding is heard first.
        if (number >= 3 or search.budget < 0.8 * start) and (chosen := search.explaining(guesses)):
            return _causes(graph, chosen)
    return _causes(graph, search.imitating(guesses))


def misread_causes(search: Search) -> list[Cause]:
    """Only the guesses that relate one row or head to another."""
    search.budget /= 2
    families = (
        addressing.wrong_strides,
        addressing.wrong_pairings,
        addressing.wrong_rows,
        sums.wrong_axes,
    )
    for family in families:
        if chosen := search.explaining(list(search.tried(family(search.graph)))):
            return _causes(search.graph, chosen)
    return []


def unexplained_cause(search: Search) -> Cause:
    """Values that have nothing to do with the right ones, in a tail, were never written."""
    got, want, bad = search.got.values, search.judgement.want, _marked(search)
    if found := _in_masked_rows(search):
        return found[0]
    if 16 <= bad.sum() <= bad.size / 2:
        ranks = [np.argsort(np.argsort(each[bad][: 1 << 16].real)) for each in (got, want)]
        if abs(np.corrcoef(np.array(ranks)).flat[1]) < 0.05 + 3 / bad.sum() ** 0.5 and (
            found := _unwritten(search, bad, "values unrelated to the right ones")
        ):
            return found[0]
    return Cause(
        UNKNOWN,
        f"no change to one step gives these values; the errors lie {where(search)}",
    )


def usual_faults(search: Search) -> Iterator[tuple[Cause, bool]]:
    """Each with whether it would have passed on this input."""
    graph, (want, allowance, *_) = search.graph, search.judgement
    families = (arithmetic.other_activations, arithmetic.skipped_steps, precision.half_sums)
    for edit in chain.from_iterable(search.affordable(family(graph)) for family in families):
        if edit.is_usual and (output := search.output(edit.nodes)) is not None:
            passes = (
                assess(output, want, allowance).match
                if allowance.dtype
                else np.array_equal(output, want)
            )
            yield _cause(graph, edit), passes
    if sizes := {sums.summed_axis(graph, node)[1] for _, node in graph.steps("sum", "product")} - {
        0,
        1,
    }:
        yield (
            named_cause("partial-sum", "no sum has terms left over after blocks of 32"),
            not any(n % 32 for n in sizes),
        )
    if want.ndim:
        yield (
            named_cause("tail-unwritten", "the output's rows are a multiple of 32 long"),
            not want.shape[-1] % 32,
        )
    if graph.stored:
        yield (
            named_cause("wrong-stride", "every input is contiguous"),
            all(each.layout.contiguous for each in graph.stored.values()),
        )


def where(search: Search) -> str:
    bad = _marked(search)
    if not bad.any():
        return "throughout"
    places = Places(bad.shape, NO_CHANNELS)
    places.add(np.flatnonzero(bad))
    return places.describe()


def _marked(search: Search) -> HostArray:
    want = search.judgement.want
    bad = np.zeros(want.shape, bool)
    bad.flat[search.judgement.bad // (2 if want.dtype.kind == "c" else 1)] = True
    return bad


def _overflow(search: Search) -> list[Cause]:
    """The edit whose NaNs lie where the kernel's do. Of equals, one that a mask sets off."""
    graph, wrong, found = search.graph, ~np.isfinite(search.got.values), []
    # An output that is all NaN may never have been written, so nearly all is not enough.
    best = (0.999 if wrong.all() else 0.7, True)
    for edit in search.affordable(precision.overflows(graph)):
        if (output := search.output(edit.nodes)) is not None:
            own = ~np.isfinite(output)
            is_masked = edit.id == "not-finite" and graph.nodes[edit.at].name == "max"
            if (rank := ((own & wrong).sum() / (own | wrong).sum(), is_masked)) > best:
                best, found = rank, [_cause(graph, edit)]
    return found


def _in_masked_rows(search: Search) -> list[Cause]:
    """If only rows of zeros are wrong, and the reference has rows that are all masked."""
    graph, want = search.graph, search.judgement.want
    if want.ndim < 2 or not search.judgement.bad.size or want[_marked(search).any(-1)].any():
        return []
    for index, node in graph.named("max"):
        if node.is_float and node.axes and (graph.values[index] == -np.inf).any():
            evidence = f"only rows that are all masked are wrong; they lie {where(search)}"
            fix = "store zeros for such a row, also where the loop over its blocks never runs"
            cause = named_cause("mask-misplaced", evidence)
            return [cause._replace(fix=fix, source=node.caller.source)]
    return []


def _unwritten(search: Search, filled: HostArray, holds: str) -> list[Cause]:
    """If the wrong elements all lie in the ends of some axes, which `filled` marks nearly whole."""
    source, left = (
        search.graph.nodes[search.graph.origin(search.graph.output)].caller.source,
        _marked(search),
    )
    if filled.all() and filled.size > 1 and "unrelated" not in holds:
        fix = "see that the kernel ran, and that this is the buffer it wrote"
        return [named_cause("tail-unwritten", f"the whole output holds {holds}")._replace(fix=fix)]
    for marks, rest in ((filled, left), (filled.reshape(-1), left.reshape(-1).copy())):
        tails = []
        for axis, size in enumerate(marks.shape):
            shares = np.moveaxis(marks, axis, 0).reshape(size, -1).mean(axis=1)
            length = int(np.cumprod(shares[::-1] > 0.9).sum())
            if 0 < length < size and np.moveaxis(rest, axis, 0)[size - length :].any():
                np.moveaxis(rest, axis, 0)[size - length :] = False
                noun = f"indices of axis {axis}" if marks.ndim > 1 else "elements"
                tails.append(f"the last {length:,} of {size:,} {noun}")
        if tails and not rest.any():
            return [
                named_cause("tail-unwritten", f"{format_list(tails)} hold {holds}")._replace(
                    source=source
                )
            ]
    return []


def _causes(graph: Graph, chosen: list[Guess]) -> list[Cause]:
    return [_cause(graph, each.edit)._replace(tie=len(chosen) > 1) for each in chosen]


def _cause(graph: Graph, edit: Edit) -> Cause:
    caller = graph.nodes[edit.at].caller
    evidence = "in the gradient, " * caller.in_gradient + f"as if {edit.evidence}"
    return named_cause(edit.id, evidence)._replace(figures=edit.figures, source=caller.source)


def named_cause(name: str, evidence: str) -> Cause:
    stage, fix = _FIXES[name]
    return Cause(name, evidence, fix, stage=stage)


def general_fix(name: str) -> str:
    """Empty for an id that the search never gives."""
    return _FIXES[name][1] if name in _FIXES else ""
