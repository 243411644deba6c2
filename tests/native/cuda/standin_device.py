"""The part of `cupy.cuda` that tensorop uses, on a pretended machine with two GPUs.

Work is done at once, but whatever would go wrong if it were not is an error: using memory from
two streams with no wait between, or a pinned buffer while its copy may be in flight.
"""

import mmap
import threading
import weakref
from typing import NamedTuple

import numpy as np

COMPILE_SECONDS, KERNEL_SECONDS, TRANSFER_SECONDS = 1000.0, 1e-3, 1e-5
ALIGNMENT = 256


class Operation(NamedTuple):
    kind: str
    device: int
    stream: "Stream"


class Machine(threading.local):
    """Its current device and streams belong to each thread. The class holds all that is shared."""

    def __init__(self):
        self.devices, self.streams = [0], []

    @classmethod
    def reset(cls, harness, multiprocessors=132, shared_bytes=232448):
        cls.harness, cls.multiprocessors, cls.shared_bytes = harness, multiprocessors, shared_bytes
        cls.memory_bytes, cls.log, cls.compiled = 80 << 30, [], set()
        cls.null_streams = [Stream(), Stream()]
        cls.null_streams[1].device_id = 1
        cls.allocations, cls.pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()

    def stream(self):
        own = [stream for stream in self.streams if stream.device_id == self.devices[-1]]
        return own[-1] if own else self.null_streams[self.devices[-1]]

    def enqueue(self, kind, memories, seconds=KERNEL_SECONDS):
        stream = self.stream()
        for memory in memories:
            assert memory.device.id == stream.device_id, "an array of a GPU that is not current"
            other, position = memory.last_use or (stream, 0)
            assert position <= other.finished or stream.follows(other), "a race between streams"
            memory.last_use = stream, stream.queued + 1
        stream.queued += 1
        stream.clock += seconds
        self.log.append(Operation(kind, stream.device_id, stream))
        return stream

    def compile(self, key):
        """The GPU stands idle meanwhile, and events on either side see that."""
        if (key, self.devices[-1]) not in self.compiled:
            self.compiled.add((key, self.devices[-1]))
            self.stream().clock += COMPILE_SECONDS

    def is_pinned(self, host):
        # Other workers may be allocating, and `valuerefs` copies in one step.
        alive = ((reference.key, reference()) for reference in self.pinned.valuerefs())
        return any(
            each is not None and 0 <= host.ctypes.data - at < each.size for at, each in alive
        )


MACHINE = Machine()


class Device:
    def __init__(self, device):
        self.id = device

    def __enter__(self):
        MACHINE.devices.append(self.id)
        return self

    def __exit__(self, *args):
        MACHINE.devices.pop()

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": MACHINE.multiprocessors,
            "MaxSharedMemoryPerBlockOptin": MACHINE.shared_bytes,
        }


class Stream:
    def __init__(self, *, non_blocking=False):
        self.device_id, self._non_blocking = MACHINE.devices[-1], non_blocking
        self.queued = self.finished = self.clock = 0
        self._landings = []

    def __enter__(self):
        assert self.device_id == MACHINE.devices[-1], "a stream of a GPU that is not current"
        MACHINE.streams.append(self)
        return self

    def __exit__(self, *args):
        MACHINE.streams.pop()

    def synchronize(self):
        self.finish(self.queued)

    def follows(self, other):
        """The null stream takes turns with every blocking one."""
        pair = (self, other)
        null = MACHINE.null_streams[self.device_id]
        return self is other or (null in pair and not any(each._non_blocking for each in pair))

    def when_finished(self, action):
        self._landings.append((self.queued, action))

    def finish(self, position):
        MACHINE.log.append(Operation("wait", self.device_id, self))
        self.finished = max(self.finished, position)
        while self._landings and self._landings[0][0] <= position:
            self._landings.pop(0)[1]()


class Event:
    def record(self):
        self._stream = stream = MACHINE.stream()
        self._position, self._clock = stream.queued, stream.clock

    def synchronize(self):
        self._stream.finish(self._position)


def get_elapsed_time(start_event, end_event):
    assert end_event._position <= end_event._stream.finished, "an event that may not have happened"
    return (end_event._clock - start_event._clock) * 1000


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """Full of NaN at first. A vast one is left as untouched pages, which cost nothing."""

    def __init__(self, size):
        if size > MACHINE.memory_bytes:
            raise OutOfMemoryError
        if size < 1 << 30:
            raw = np.full(size + ALIGNMENT, 0xFF, np.uint8)
        else:
            no_reserve = 0x4000
            raw = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve), np.uint8)
        self.bytes = raw[-raw.ctypes.data % ALIGNMENT :][:size]
        self.ptr, self.size = self.bytes.ctypes.data, size
        self.device, self.last_use = Device(MACHINE.devices[-1]), None
        MACHINE.allocations[self.ptr] = self


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc_pinned_memory(size):
    memory = np.full(size, 0xFF, np.uint8)
    MACHINE.pinned[memory.ctypes.data] = memory
    return memory


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class CompileException(Exception):
    pass


def device_properties(device):
    return {"name": b"Stand-in", "major": 9, "minor": 0, "totalGlobalMem": MACHINE.memory_bytes}
