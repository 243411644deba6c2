"""Every storage gives what NumPy gives for the same chain of views."""

import os
from math import prod

import h5py
import numpy as np
import pytest
from store_support import MEMORY, assert_same, in_tmp_path  # noqa: F401

from tensorop_cli.core import views
from tensorop_cli.core.dtypes import DTYPES, FLOAT32
from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout
from tensorop_cli.formats.hdf5 import data as hdf5_data
from tensorop_cli.store.reader import Reader
from tensorop_cli.tensors import flat
from tensorop_cli.tensors.chunked import ChunkedStorage, choose_chunks
from tensorop_cli.tensors.flat import FileStorage
from tensorop_cli.tensors.memory import MemoryStorage, aligned_empty, array_tensor, copy_array
from tensorop_cli.tensors.scratch import Scratch
from tensorop_cli.tensors.tensor import Tensor

INT32 = DTYPES["int32"]
TRIALS = 600


class ArrayChunks(ChunkedStorage):
    def __init__(self, array, chunks):
        super().__init__(array.shape, chunks)
        self.array = array

    def read_selection(self, selection, out):
        assert out.flags.c_contiguous and out.shape == self.array[selection].shape
        out[...] = self.array[selection]

    def write_selection(self, selection, values):
        assert values.flags.c_contiguous and values.shape == self.array[selection].shape
        self.array[selection] = values


def random_shape(rng, least_rank=0):
    return tuple(int(n) for n in rng.choice([1, 2, 3, 4, 6, 8, 12], rng.integers(least_rank, 5)))


def random_position(rng, size):
    if size and rng.random() < 0.15:
        return int(rng.integers(-size, size))
    start, stop = (int(rng.integers(-size, size + 1)) if rng.random() < 0.3 else None for _ in "ab")
    return slice(start, stop, int(rng.choice([1, 1, 1, 2, 3, -1, -2])))


def random_view(rng, array, moves=("slice", "permute", "broadcast", "split", "merge")):
    """One chain of views, made by NumPy on the array and by the product on its layout."""
    layout = Layout.dense(INT32, array.shape)
    for move in rng.choice(moves, rng.integers(0, 4)):
        shape = array.shape
        if move == "slice":
            index = (*(random_position(rng, size) for size in shape), ...)
            array, layout = array[index], views.indexed(layout, index)
        elif move == "permute":
            order = [int(axis) for axis in rng.permutation(len(shape))]
            array, layout = array.transpose(order), views.permuted(layout, order)
        elif move == "broadcast":
            to = (2, *(3 if size == 1 else size for size in shape))
            array, layout = np.broadcast_to(array, to), views.broadcast_to(layout, to)
        elif shape and array.size:
            axis = int(rng.integers(len(shape)))
            to = (*shape[:axis], prod(shape[axis : axis + 2]), *shape[axis + 2 :])
            if move == "split":
                part = int(rng.choice([n for n in range(1, 13) if shape[axis] % n == 0]))
                to = (*shape[:axis], part, shape[axis] // part, *shape[axis + 1 :])
            if (reshaped := views.reshaped(layout, to)) is not None:
                array, layout = array.reshape(to), reshaped
    return array, layout


def numbered(shape):
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


@pytest.fixture
def descriptor():
    with open("data", "w+b") as file:
        yield file.fileno()


@pytest.mark.parametrize(("gap", "window"), [(4096, 1 << 18), (0, 1 << 18), (16, 64)])
def test_file_reads(descriptor, monkeypatch, gap, window):
    monkeypatch.setattr(flat, "_MAX_GAP_BYTES", gap)
    monkeypatch.setattr(flat, "_WINDOW_BYTES", window)
    rng = np.random.default_rng(gap)
    for trial in range(TRIALS):
        base, swapped = numbered(random_shape(rng)), bool(trial % 2)
        os.pwrite(descriptor, b"abc" + base.astype(">i4" if swapped else "<i4").tobytes(), 0)
        want, layout = random_view(rng, base)
        assert_same(Tensor(FileStorage(descriptor, "data", 3, swapped), layout).load(), want)


def test_overlapping_strides(descriptor):
    base, rng = numbered((400,)), np.random.default_rng(1)
    os.pwrite(descriptor, base.tobytes(), 0)
    for _ in range(TRIALS):
        shape = tuple(int(n) for n in rng.integers(1, 6, rng.integers(1, 4)))
        strides = tuple(int(n) for n in rng.integers(-9, 10, len(shape)))
        want = np.lib.stride_tricks.as_strided(base[200:], shape, [4 * step for step in strides])
        for storage in (FileStorage(descriptor, "data"), MemoryStorage(base)):
            assert_same(Tensor(storage, Layout(INT32, shape, strides, 200)).load(), want)
        chunks = ArrayChunks(base.reshape(20, 20), (3, 3))
        if chunks.can_address(layout := Layout(INT32, shape, strides, 200)):
            assert_same(Tensor(chunks, layout).load(), want)


def test_memory_and_chunked_reads():
    rng = np.random.default_rng(2)
    for _ in range(3 * TRIALS):
        base = numbered(random_shape(rng))
        want, layout = random_view(rng, base)
        assert_same(Tensor(MemoryStorage(base.reshape(-1)), layout).load(), want)
        assert_same(array_tensor(want, INT32).load(), want)
        chunked = ArrayChunks(base, (2,) * base.ndim)
        if chunked.can_address(layout):
            assert_same(Tensor(chunked, layout).load(), want)


def test_chunks_address_every_view_but_a_merge():
    rng = np.random.default_rng(3)
    for _ in range(3 * TRIALS):
        base = numbered(random_shape(rng))
        want, layout = random_view(rng, base, ("slice", "permute", "broadcast", "split"))
        storage = ArrayChunks(base, (2,) * base.ndim)
        assert storage.can_address(layout)
        grain = storage.grain(layout)
        assert all(1 <= step <= max(n, 1) for step, n in zip(grain, want.shape, strict=True))
    assert not ArrayChunks(numbered((4, 6)), (2, 2)).can_address(Layout.dense(INT32, (24,)))


def test_grain_follows_the_chunks():
    storage, layout = ArrayChunks(numbered((40, 60)), (8, 12)), Layout.dense(INT32, (40, 60))
    assert storage.grain(layout) == (8, 12)
    assert storage.grain(views.permuted(layout, (1, 0))) == (12, 8)
    assert storage.grain(views.indexed(layout, (3, slice(None, None, 2)))) == (6,)
    assert storage.grain(views.reshaped(layout, (40, 15, 4))) == (8, 3, 4)
    # Rows of 20 meet a chunk's edge only at every third one.
    assert storage.grain(views.reshaped(layout, (40, 3, 20))) == (8, 3, 20)


@pytest.mark.parametrize("kind", ["file", "memory", "chunked"])
def test_writes_touch_only_their_elements(descriptor, kind):
    rng = np.random.default_rng(4)
    for trial in range(TRIALS):
        base = numbered(random_shape(rng))
        places, layout = random_view(rng, base, ("slice", "permute", "split"))
        new = np.array(-1 - places, order="F" if trial % 2 else "C")
        want, held = base.flatten(), base.copy()
        want[places.ravel()] = new.ravel()
        if kind == "file":
            os.pwrite(descriptor, base.tobytes(), 5)
            FileStorage(descriptor, "data", 5).write(layout, new)
            held = np.frombuffer(os.pread(descriptor, base.nbytes, 5), np.int32)
        elif kind == "memory":
            MemoryStorage(held.reshape(-1)).write(layout, new)
        else:
            ArrayChunks(held, (2,) * base.ndim).write(layout, new)
        assert_same(held.reshape(-1), want)


@pytest.mark.parametrize("least_inflated", [0, 1 << 30])
def test_hdf5_chunks(monkeypatch, least_inflated):
    monkeypatch.setattr(hdf5_data, "_MIN_INFLATED_BYTES", least_inflated)
    monkeypatch.setattr(hdf5_data, "_CHUNKS_PER_CALL", 4)
    rng, bases = np.random.default_rng(5), []
    with h5py.File("x.h5", "w") as file:
        for key in range(24):
            bases.append(base := numbered(random_shape(rng, 1)))
            chunks = tuple(int(rng.integers(size // 3, size) + 1) for size in base.shape)
            stored = base.astype(">i4" if key % 3 else "<i4")
            file.create_dataset(
                str(key), data=stored, chunks=chunks, compression="gzip", shuffle=key % 2 == 0
            )
    with Reader(MEMORY) as reader:
        for key, base in enumerate(bases):
            storage = reader.open(f"x.h5:{key}").tensor.storage
            for _ in range(20):
                want, layout = random_view(rng, base, ("slice", "permute", "broadcast", "split"))
                assert_same(Tensor(storage, layout).load(), want)


def test_chosen_chunks_divide_the_tile():
    rng = np.random.default_rng(6)
    for _ in range(TRIALS):
        shape = tuple(int(2 ** rng.uniform(0, 14)) for _ in range(rng.integers(1, 4)))
        tile = tuple(size if rng.random() < 0.5 else int(rng.integers(size) + 1) for size in shape)
        chunks = choose_chunks(Layout.dense(FLOAT32, shape), tile)
        for size, step, chunk in zip(shape, tile, chunks, strict=True):
            assert chunk <= size and (step == size or step % chunk == 0)
        assert min(prod(tile), 2000) <= prod(chunks) < 2**25


def test_transposed_copies_in_strips():
    source = numbered((3, 150, 130))
    for order in [(0, 2, 1), (2, 1, 0), (1, 2, 0)]:
        target = aligned_empty(source.transpose(order).shape, "int32")
        copy_array(source.transpose(order), target)
        assert_same(target, source.transpose(order))
        assert target.ctypes.data % 64 == 0


def test_offsets_past_32_bits(descriptor):
    storage, layout = FileStorage(descriptor, "data"), Layout(INT32, (2, 3), (2**31, 1), 2**31)
    storage.write(layout, numbered((2, 3)))
    assert os.pread(descriptor, 4, 4 * 2**32) == (3).to_bytes(4, "little")
    assert_same(Tensor(storage, layout).load(), numbered((2, 3)))


def test_a_file_that_shrinks_is_an_error(descriptor):
    os.pwrite(descriptor, bytes(10), 0)
    with pytest.raises(InputError, match="ends at byte 10"):
        Tensor(FileStorage(descriptor, "data"), Layout.dense(INT32, (3,))).load()


def test_scratch_moves_to_disk_past_its_budget():
    with Scratch(100) as scratch:
        tensors = [scratch.tensor(INT32, (4, 5)) for _ in range(2)]
        assert [type(tensor.storage) for tensor in tensors] == [MemoryStorage, FileStorage]
        for tensor in tensors:
            tensor.storage.write(tensor.layout, numbered((4, 5)))
            assert_same(tensor.load(), numbered((4, 5)))
        with pytest.raises(MachineError, match="4 PiB"):
            scratch.tensor(INT32, (2**50,))
