"""Which elements a kernel read, and where it put its results."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from tensorop_cli.check.diagnosis.faults import Change, Fit, OpCheck
from tensorop_cli.check.model import Expected
from tensorop_cli.check.results import UNKNOWN, Cause, Freedom
from tensorop_cli.check.sample import FIT, Sample, Stored
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout, Shape, dense_strides
from tensorop_cli.core.text import format_list, format_shape, plural
from tensorop_cli.engine.run_work import densified
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.tensors.tensor import HostArray, Tensor

# A chunked input must be copied to be read with other strides.
_MOST_ELEMENTS_COPIED = 1 << 22
_LONGEST_GAP = 64
_PASSES = {
    "both": "",
    "values": " for the values, but not for the statistics",
    "statistics": " for the statistics only",
}


def other_strides(sample: Sample, runtime: Runtime) -> Iterator[Change]:
    """`wrong-stride`: the op on an input's storage under other strides."""
    stored = sample.stored_data
    for name, own in stored.items() if sample.has_whole_rows else ():
        layout, flat = own.tensor.layout, cache(partial(_flat, own, runtime))
        # Among so many layouts, one would give a lone value by chance.
        if sample.got.size < 3 and layout.strides == dense_strides(layout.shape):
            continue
        others = [each.tensor.layout.strides for each in stored.values()]
        for strides, offset in _likely_layouts(layout, others):
            as_read = layout._replace(strides=strides, offset=offset)
            how = f"with strides {format_shape(strides)}, not {format_shape(layout.strides)}"
            fix = f"pass the strides of {name} and use them in every load, or make it contiguous"
            if strides == layout.strides:
                distance = plural(abs(offset - layout.offset), "element")
                how = f"starting {distance} too {'late' if offset > layout.offset else 'early'}"
                fix = f"start each load of {name} at its own offset"
            for passes, text in _PASSES.items():
                if passes == "statistics" and 0 in strides:  # That is `mixed-rows`.
                    continue
                freedom = Freedom.NONE if passes == "both" else Freedom.ROUND_NUMBER
                figures = {"strides": list(strides), "input": name}
                cause = Cause(
                    "wrong-stride",
                    f"{name} was read {how}{text}",
                    fix,
                    # What is read past the storage could be anything, and so always fits.
                    Freedom.ANY_NUMBER if as_read.bounds[1] > own.whole.bounds[1] else freedom,
                    figures,
                    "addressing",
                )
                yield Change(cause, partial(_reading, name, flat, as_read, passes))


def sides_as_dense(sample: Sample, runtime: Runtime) -> Iterator[Change]:
    """`wrong-stride`: weights and the like that are not contiguous, read as if they were."""
    strided = {
        name: each
        for name, each in sample.origin.stored.items()
        if name not in sample.model.data and not each.tensor.layout.contiguous
    }
    flats = {name: cache(partial(_flat, each, runtime)) for name, each in strided.items()}

    def reading(names: list[str], of: Sample) -> Sample | None:
        arrays, unknown = of.arrays, np.zeros((1, 1), bool)
        for name in names:
            addresses = strided[name].tensor.layout.offset + of.places_in(name)
            if (flat := flats[name]()) is None or (found := _gather(flat, addresses)) is None:
                return None
            values = found[0][:, : arrays[name].shape[1]]
            arrays, unknown = of.model.with_operand(arrays, name, values), unknown | found[1]
        read = of.reading(arrays)
        if not 0 < unknown.mean() <= 0.6 or unknown.shape != of.got.shape:
            return read
        value = np.where(unknown, of.got, read.right.value)
        return read.changed(right=read.right._replace(value=value))

    for names in [[name] for name in strided] + [list(strided)] * (len(strided) > 1):
        layout = strided[names[0]].tensor.layout
        dense, which = dense_strides(layout.shape), format_list(names)
        how = f"with strides {format_shape(dense)}, not {format_shape(layout.strides)}"
        evidence = f"{which} were read as if contiguous" if names[1:] else f"{which} was read {how}"
        fix = f"pass the strides of {which} and use them in every load, or make it contiguous"
        figures = {"strides": list(dense), "input": names[0]}
        cause = Cause("wrong-stride", evidence, fix, figures=figures, stage="addressing")
        yield Change(cause, partial(reading, names))


def displaced_results(sample: Sample, op: OpCheck) -> Iterator[Fit]:
    """Right values in other places. The sample's rows must be neighbours."""
    (want, bound, _), got = sample.right, sample.got
    if sample.model.reach == "element" and not sample.has_whole_rows:
        return
    fix = "look at the index of each load and store"

    def fit(order: HostArray, evidence: str) -> Iterator[Fit]:
        """`order` has the place that each value of the dump came from."""
        if misfit := sample.misfit(Expected(want.ravel()[order], bound.ravel()[order])):
            yield Fit(
                misfit, Cause(UNKNOWN, evidence, fix, Freedom.UNNAMED_PLACES, stage="addressing")
            )

    yield from _written_with_another_pitch(sample)
    if got.shape[1] > 1:
        starts = np.arange(len(got))[:, None] * got.shape[1]
        within = _matching_order(got, want) + starts
        yield from fit(
            within, f"each {sample.origin.row_noun} holds the right values, in another order"
        )
        yield from _read_in_another_order(sample, op)
    sources = _source_rows(sample)
    if sources is not None and got.shape[1] > 3:
        moved = np.flatnonzero(sources != np.arange(len(got)))
        row, source = (sample.row_numbers[each] for each in (moved[0], sources[moved[0]]))
        evidence = (
            f"{moved.size:,} of {len(got):,} rows looked at hold another row's right values: "
            f"row {row:,} those of row {source:,}"
        )
        yield from fit(sources[:, None] * got.shape[1] + np.arange(got.shape[1]), evidence)
    # Sorted, any two large sets of half-precision values from one distribution nearly agree.
    order = _matching_order(got.reshape(1, -1), want.reshape(1, -1)).reshape(got.shape)
    if got.size > 3 and _are_equal(sample, want.ravel()[order]):
        yield from fit(order, "the dump holds the right values, in another order")


def _likely_layouts(layout: Layout, others: list[Shape]) -> Iterator[tuple[Shape, int]]:
    shape, own, offset = layout.shape, layout.strides, layout.offset
    if not shape:
        return
    n, step = shape[-1], own[-1]

    def with_pitch(pitch: int, last: int) -> Shape:
        return (*(each * pitch for each in dense_strides(shape[:-1])), last)

    pitches = [n, *own[-2:-1], *(-(-n // block) * block for block in (4, 8, 16, 32, 64, 128, 256))]
    pitches += [1 << (n - 1).bit_length(), n - 1, n + 1, n // 2, 2 * n, 4 * n, *shape[-2:-1], 1, 0]
    candidates = [dense_strides(shape), *others, (*own[:-1], 1), dense_strides(shape[::-1])[::-1]]
    candidates += [with_pitch(pitch, last) for pitch in pitches for last in (step, 1)]
    candidates += [(*own[:-2], own[-1], own[-2])] if len(own) > 1 else []
    candidates += [(*own[:-1], 2 * step)]
    for axis, dense in enumerate(dense_strides(shape)[:-1]):
        candidates += [
            (*own[:axis], each, *own[axis + 1 :])
            for each in (dense, 0, own[axis + 1] * shape[axis + 1])
        ]
    seen: set[Shape] = set()
    placed = [(own, offset), *((each, offset) for each in candidates), (dense_strides(shape), 0)]
    for strides, start in placed + [(own, each) for each in (0, offset + step, offset - step)]:
        key = (*(each for each, size in zip(strides, shape, strict=True) if size > 1), start)
        if key not in seen and seen:
            yield strides, start
        seen.add(key)


def _flat(stored: Stored, runtime: Runtime) -> Tensor | None:
    tensor, whole = stored
    line = Layout(tensor.layout.dtype, (whole.bounds[1],), (1,))
    if tensor.storage.grain(whole) is None and tensor.storage.can_address(line):
        return tensor.view(line)
    if tensor.layout == whole and whole.size > _MOST_ELEMENTS_COPIED:
        return None
    return densified(tensor.view(whole), runtime).view(line)


def _reading(
    name: str, flat: Callable[[], Tensor | None], layout: Layout, passes: str, sample: Sample
) -> Sample | None:
    index, storage = np.unravel_index(sample.positions, layout.shape), flat()
    steps = (at * step for at, step in zip(index, layout.strides, strict=True))
    if (
        storage is None
        or (found := _gather(storage, np.asarray(sum(steps, layout.offset)))) is None
    ):
        return None
    values, outside = found
    # What lies past the storage is unknown, and spoils the statistics of its row.
    lost = outside if passes == "values" else outside.any(axis=1, keepdims=True) | outside
    if lost.mean() > 0.6 or (lost.any() and sample.model.reach == "channel"):
        return None
    if sample.subject.inputs_as:
        values = sample.subject.inputs_as.rounded(values)
    other = sample.model.with_operand(sample.arrays, name, values)
    arrays = sample.arrays if passes == "statistics" else other
    read = sample.reading(arrays, sample.arrays if passes == "values" else other)
    if not lost.any():
        return read
    unknown = lost[:, : sample.got.shape[1]]
    return read.changed(
        right=read.right._replace(value=np.where(unknown, sample.got, read.right.value))
    )


def _gather(flat: Tensor, addresses: HostArray) -> tuple[HostArray, HostArray] | None:
    """The values, and which addresses lie outside the storage."""
    outside = (addresses < 0) | (addresses >= flat.layout.size)
    try:
        return flat.layout.dtype.widened(_at(flat, np.where(outside, 0, addresses))), outside
    except InputError:  # A compressed member is unpacked only as far as its slice reaches.
        return None


def _at(flat: Tensor, addresses: HostArray) -> HostArray:
    """Read a row at a time where each has one long stride, and otherwise in runs."""
    steps, (dtype, _, _, start) = np.diff(addresses), flat.layout
    if steps.size and steps.flat[0] > _LONGEST_GAP and (steps == steps.flat[0]).all():
        line = Layout(dtype, addresses.shape[1:], (int(steps.flat[0]),))
        lines = [line._replace(offset=start + int(first)) for first in addresses[:, 0]]
        if all(map(flat.storage.can_address, lines)):
            return np.stack([flat.view(each).load() for each in lines])
    wanted, places = np.unique(addresses, return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > _LONGEST_GAP) + 1)
    parts = [flat.tile(((int(r[0]), int(r[-1] - r[0]) + 1),)).load()[r - r[0]] for r in runs]
    return np.concatenate(parts)[places].reshape(addresses.shape)


def _written_with_another_pitch(sample: Sample) -> Iterator[Fit]:
    """The second row's first values say where that row was put."""
    (want, bound, _), got, shape = sample.right, sample.got.ravel(), sample.subject.shape
    n = shape[-1] if shape else 1
    in_order = np.array_equal(sample.positions.ravel(), np.arange(got.size))
    if sample.model.reach != "element" or not in_order or got.size < 2 * n or got.size % n or n < 4:
        return
    want, bound = want.reshape(-1, n), bound.reshape(-1, n)
    places = np.arange(got.size - min(n, 8))
    for column in range(min(n // 2, 8)):
        places = places[np.abs(got[places + column] - want[1, column]) <= FIT * bound[1, column]]
    for pitch in (int(each) for each in places[:3] if each not in (0, n)):
        # Later rows overwrite earlier ones, and what no row reached is not judged.
        targets = (np.arange(len(want))[:, None] * pitch + np.arange(n)).ravel()
        inside, value, allowed = targets < got.size, got.copy(), np.ones(got.size)
        value[targets[inside]], allowed[targets[inside]] = (
            want.ravel()[inside],
            bound.ravel()[inside],
        )
        if misfit := sample.misfit(
            Expected(value.reshape(sample.got.shape), allowed.reshape(sample.got.shape))
        ):
            strides = [each // n * pitch for each in dense_strides(shape)[:-1]] + [1]
            evidence = f"the rows of the output were written {pitch:,} apart, not {n:,}"
            fix = "store with the output's own strides, not those of an input"
            yield Fit(
                misfit,
                Cause(
                    "wrong-stride", evidence, fix, figures={"strides": strides}, stage="addressing"
                ),
            )


def _read_in_another_order(sample: Sample, op: OpCheck) -> Iterator[Fit]:
    """Each column has its own side inputs, but another column's element of x."""
    terms = op.column_terms(sample)
    if not terms or len(sample.stored_data) > 1:
        return
    (want, bound, _), term = sample.right, terms.terms[0]
    read = term.values + (sample.got - want) / term.right
    order = _matching_order(read, term.values)
    # A column that is weighed lightly shows little of what it read, so may be out of order.
    order = np.median(order, axis=0, keepdims=True) if len(order) > 2 else order
    moved = np.take_along_axis(term.values, np.broadcast_to(order.astype(int), want.shape), axis=1)
    value = want + (moved - term.values) * term.right
    wider = bound + 4 * sample.model.arithmetic.v * np.abs(value - want)
    if _are_equal(sample, value) and (
        misfit := sample.misfit(Expected(value, wider + bound.mean()))
    ):
        evidence = f"each {sample.origin.row_noun} of x was read in another order"
        fix = "look at the index of each load"
        yield Fit(misfit, Cause(UNKNOWN, evidence, fix, Freedom.UNNAMED_PLACES, stage="addressing"))


def _matching_order(got: HostArray, want: HostArray) -> HostArray:
    """For each value in a row of `got`, the column of `want` that has the same rank."""
    ranks = np.argsort(np.argsort(got, axis=1), axis=1)
    return np.take_along_axis(np.argsort(want, axis=1), ranks, axis=1)


def _are_equal(sample: Sample, values: HostArray) -> bool:
    """Whether the errors were large, and these values leave no more than one rounding would."""
    got, v = sample.got, sample.model.arithmetic.v
    left, before = (np.abs(got - each) for each in (values, sample.right.value))
    return bool(
        np.mean(left <= 1.5 * v * np.abs(got) + sample.right.bound / 4) > 0.9
        and before.sum() > 30 * left.sum()
    )


def _source_rows(sample: Sample) -> HostArray | None:
    """For each row of the dump, the right row that is most like it. None if that is its own."""
    wrong = np.flatnonzero(sample.bad.any(axis=1))
    if len(wrong) * len(sample.got) > 1 << 22:
        return None
    got, want = (np.nan_to_num(each[:, :64]) for each in (sample.got, sample.right.value))
    sources = np.arange(len(got))
    sources[wrong] = (np.square(want).sum(axis=1) - 2 * got[wrong] @ want.T).argmin(axis=1)
    return sources if (sources[wrong] != wrong).all() and wrong.size else None
