"""How the work of each kernel is shared among blocks and threads. Plain arithmetic on shapes."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from tensorop_cli.core.layout import Shape

WARP = 32
PACK_BYTES = 16
THREADS = 256
ROW_THREADS = 512
"""The most in a block of a normalisation. One such block of rows.cu takes all the registers."""
SLOT_BYTES = 256
"""Shared memory for sums across warps, as in sums.cuh."""

# A box of this size leaves room for several blocks on a multiprocessor, so that some copy
# while others compute.
_BOX_BYTES = 32 << 10
_BOX_ELEMENTS_A_THREAD = 32
_BOXES_A_MULTIPROCESSOR = 2
_POSITIONS_A_SHARE = 256
# With the channels last: the run of each pixel that a box should take, and the least worth reading.
_LINE_BYTES, _SECTOR_BYTES = 128, 32
# A block adds its samples' shares of dweight plainly, which float64 would show if they were many.
_FLOAT64_SAMPLES_A_BLOCK = 16
# What a multiprocessor needs to keep its memory busy, with some to spare for an even finish.
_THREADS_A_MULTIPROCESSOR = 4096
_SHORTEST_SLICE = 32
_MAX_BLOCKS = 2**31 - 1


class GpuLimits(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most that one block may have."""


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = SLOT_BYTES


class Launch(NamedTuple):
    kernel: str
    grid: Grid
    numbers: dict[str, int]
    """Fields of the kernel's argument. `aligned` is true if the shape allows it."""
    parts: int = 0
    """How many shares of the weight's gradients it leaves."""


class RowKernel(NamedTuple):
    name: str
    held: int
    """The elements of a row that each thread takes."""
    in_shared_memory: int = 0
    """The doubles that it keeps there for each of them: the bias, or the weight and two sums."""


def row_kernels(itemsize: int, backward: bool) -> tuple[RowKernel, ...]:
    """Those of rows.cu, best first."""
    held = 8 if itemsize == 8 else 16
    if not backward:
        return (RowKernel("normalise_rows", held, 1),)
    narrow = RowKernel("backward_rows", held // 2)
    return (narrow,) if itemsize == 8 else (narrow, RowKernel("backward_wide_rows", held, 3))


@lru_cache(maxsize=256)
def fused_launch(
    shape: Shape, itemsize: int, backward: bool, limits: GpuLimits, more: int = 0
) -> Launch | None:
    """Takes whole units with one read. None if they do not fit on chip.

    `more` counts the tensors that are read beside x and dy.
    """
    for kernel in () if more else row_kernels(itemsize, backward):
        if launch := _rows_launch(kernel, shape, itemsize, limits):
            return launch
    launch = _boxes_launch(shape, itemsize, backward, True, limits, more)
    return launch if launch.numbers["pieces"] == 1 else None


@lru_cache(maxsize=256)
def split_launch(
    shape: Shape, itemsize: int, backward: bool, limits: GpuLimits, more: int = 0
) -> Launch:
    """Cuts units into pieces of the best size."""
    return _boxes_launch(shape, itemsize, backward, False, limits, more)


def _rows_launch(
    kernel: RowKernel, shape: Shape, itemsize: int, limits: GpuLimits
) -> Launch | None:
    samples, pixels, groups, width, plane = shape
    needed = _divided_up(width, kernel.held)
    team = _power_of_two(needed) if needed <= WARP else _rounded_up(needed, WARP)
    threads = team if team > WARP else min(4 * WARP, _rounded_up(samples * team, WARP))
    doubles = kernel.in_shared_memory * kernel.held
    shared = SLOT_BYTES + threads * (doubles and doubles | 1) * 8
    if (pixels, groups, plane) != (1, 1, 1) or team > ROW_THREADS or shared > limits.shared_bytes:
        return None
    teams = threads // team
    blocks = min(_divided_up(samples, teams), limits.multiprocessors * (ROW_THREADS // threads))
    numbers = {"samples": samples, "channels": width, "team": team}
    numbers["aligned"] = width * itemsize % PACK_BYTES == 0
    return Launch(kernel.name, Grid(blocks, threads, shared), numbers, blocks * teams)


def _boxes_launch(
    shape: Shape, itemsize: int, backward: bool, fused: bool, limits: GpuLimits, more: int
) -> Launch:
    """`fused`: take whole units if a block can hold them at all. `pieces` is then 1."""
    samples, pixels, groups, channels, plane = shape
    if pooled := pixels > 1 and plane > 1:
        samples, pixels = pixels, 1
    positions, channels_last, operands = pixels * plane, pixels > 1, 1 + backward + more
    pack = PACK_BYTES // itemsize
    most = (limits.shared_bytes - SLOT_BYTES) // (PACK_BYTES * operands) * pack
    best = min(most, _BOX_BYTES // (itemsize * operands))
    choose = _box_with_channels_last if channels_last else _box_with_channels_first
    box = choose(groups, channels, positions, itemsize, best, most if fused else best)

    # Every run in global memory starts at a multiple of these, and so does its length.
    inner = 1 if channels_last else positions
    steps = [
        groups * channels * inner,
        box.groups * box.channels * (inner if channels_last else box.positions),
    ]
    steps += [channels * inner] * (box.channels < channels) + [inner] * (box.positions < inner)
    pitch = _pitch(box.groups * box.channels, pack)
    stage = _rounded_up(pitch * box.positions if channels_last else steps[1], pack)

    wanted = _power_of_two(_divided_up(box.channels * box.positions, _BOX_ELEMENTS_A_THREAD))
    team = max(wanted, _power_of_two(_divided_up(WARP, box.groups)))
    while team * box.groups > ROW_THREADS:
        team //= 2
    threads = _rounded_up(team * box.groups, WARP)

    position_blocks = _divided_up(positions, box.positions)
    pieces = position_blocks * _divided_up(channels, box.channels)
    per_sample = pieces * _divided_up(groups, box.groups)
    sample_blocks = min(samples, _MAX_BLOCKS // per_sample)
    if backward:
        # Each block leaves a share of the weight's gradients, which must stay small beside x.
        small = samples * box.positions // _POSITIONS_A_SHARE
        busy = _divided_up(_BOXES_A_MULTIPROCESSOR * limits.multiprocessors, per_sample)
        exact = _divided_up(samples, _FLOAT64_SAMPLES_A_BLOCK) if itemsize == 8 else 1
        sample_blocks = min(sample_blocks, max(small, busy, exact))
    numbers = {
        "samples": samples,
        "groups": groups,
        "channels": channels,
        "positions": positions,
        "channels_last": channels_last,
        **{f"box_{name}": size for name, size in box._asdict().items()},
        "sample_blocks": sample_blocks,
        "pieces": pieces * samples if pooled else pieces,
        "pooled": pooled,
        "pitch": pitch,
        "stage": stage,
        "team": team,
        "channel_team": _channel_team(box, team, channels_last),
        "aligned": gcd(*steps) % pack == 0,
    }
    grid = Grid(sample_blocks * per_sample, threads, SLOT_BYTES + operands * stage * itemsize)
    kernel = "backward_boxes" if backward else "normalise_boxes"
    return Launch(kernel, grid, numbers, sample_blocks * position_blocks)


class _Box(NamedTuple):
    groups: int
    channels: int
    positions: int


def _box_with_channels_first(
    groups: int, channels: int, positions: int, itemsize: int, best: int, most: int
) -> _Box:
    """Always one run of memory: whole groups, whole planes, or a part of one plane."""
    pack, unit = PACK_BYTES // itemsize, channels * positions
    if unit <= most:
        count = _even_share(groups, min(max(1, best // unit), THREADS), pack // gcd(pack, unit))
        return _Box(count, channels, positions)
    if positions <= best:
        count = _even_share(channels, best // positions, pack // gcd(pack, positions))
        return _Box(1, count, positions)
    return _Box(1, 1, _even_share(positions, best, pack))


def _box_with_channels_last(
    groups: int, channels: int, positions: int, itemsize: int, best: int, most: int
) -> _Box:
    """Groups go side by side until each pixel's run is long enough to be read without waste."""
    pack = PACK_BYTES // itemsize
    multiple = pack // gcd(pack, channels)

    def side_by_side(run_bytes: int) -> int:
        return min(groups, _rounded_up(_divided_up(run_bytes, channels * itemsize), multiple))

    line, sector = side_by_side(_LINE_BYTES), side_by_side(_SECTOR_BYTES)
    many = _even_share(groups, min(max(1, best // (channels * positions)), THREADS), multiple)
    for count, room in ((max(many, line), best), (line, best), (sector, most)):
        if _pitch(count * channels, pack) * positions <= min(most, 2 * room):
            return _Box(count, channels, positions)
    # Enough pixels that a box's partial results are small beside it.
    widest = max(pack, best // min(positions, 64))
    if line * channels > widest:
        line, channels = 1, _even_share(channels, widest, pack)
    rows = max(1, best // _pitch(line * channels, pack))
    return _Box(line, channels, _even_share(positions, rows, 1))


def _pitch(run: int, pack: int) -> int:
    """An odd number of packs from pixel to pixel spreads a column over shared memory's banks."""
    return run + pack if run % (2 * pack) == 0 else run


def _channel_team(box: _Box, team: int, channels_last: bool) -> int:
    """The threads for each channel that get a unit done in the fewest steps."""

    def steps(size: int) -> int:
        each = _divided_up(box.positions, size)
        # Neighbouring threads should read neighbouring elements, or they meet in one bank.
        clashes = (size > 8) if channels_last else (size < WARP and box.positions % WARP == 0)
        return _divided_up(box.channels, team // size) * (
            each * (1 + clashes) + 2 + size.bit_length()
        )

    return min((1 << power for power in range(team.bit_length())), key=steps)


def merge_launch(units: int, pieces: int) -> Launch:
    team = min(THREADS, _power_of_two(_divided_up(pieces, 4)))
    numbers = {"samples": units, "groups": 1, "pieces": pieces, "team": team}
    return Launch("merge_moments", _grid_of(units * team), numbers)


@lru_cache(maxsize=256)
def lines_launch(shape: Shape, itemsize: int, limits: GpuLimits) -> Launch:
    """Lines are cut into slices only where there are too few of them to fill the GPU."""
    before, length, after = shape
    pack = PACK_BYTES // itemsize
    if after == 1:
        packs = _divided_up(length, pack)
        team = min(WARP, _power_of_two(_divided_up(packs, 4)))
        team = min(THREADS, max(team, _power_of_two(packs // _SHORTEST_SLICE)))
        threads, steps = before * team, packs // team
    else:
        team = min(WARP, _divided_up(after, pack))
        threads, steps = before * team * _divided_up(after, team * pack), length
    slices = max(1, min(_busy_threads(limits) // threads, steps // _SHORTEST_SLICE))
    slices = _divided_up(length, _divided_up(length, slices))
    numbers = {"before": before, "length": length, "after": after, "slices": slices, "team": team}
    numbers["aligned"] = after % pack == 0
    return Launch("rows" if after == 1 else "columns", _grid_of(threads * slices), numbers)


@lru_cache(maxsize=256)
def softmax_launch(shape: Shape, limits: GpuLimits) -> Launch:
    """A line that is not cut into slices takes one launch."""
    before, length, after = shape
    team = min(THREADS, _power_of_two(_divided_up(length, 8))) if after == 1 else 1
    threads = before * after * team
    slices = max(1, min(_busy_threads(limits) // threads, length // team // _SHORTEST_SLICE))
    slices = _divided_up(length, _divided_up(length, slices))
    numbers = {"before": before, "length": length, "after": after, "slices": slices, "team": team}
    return Launch("softmax", _grid_of(threads * slices), numbers)


def elements_grid(count: int, limits: GpuLimits) -> Grid:
    return _grid_of(min(count, _busy_threads(limits)))


def _busy_threads(limits: GpuLimits) -> int:
    return limits.multiprocessors * _THREADS_A_MULTIPROCESSOR


def _grid_of(threads: int) -> Grid:
    return Grid(_divided_up(threads, THREADS), min(THREADS, _rounded_up(threads, WARP)))


def _even_share(total: int, most: int, multiple: int) -> int:
    """A size up to `most` that cuts `total` into near-equal parts: a multiple, if it can be."""
    if total <= most:
        return total
    if most < multiple:
        multiple = 1
    parts = _divided_up(total, most // multiple * multiple)
    return _rounded_up(_divided_up(total, parts), multiple)


def _divided_up(count: int, size: int) -> int:
    return -(-count // size)


def _rounded_up(count: int, multiple: int) -> int:
    return _divided_up(count, multiple) * multiple


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
