"""Many short reads or writes of a file in one call."""

from ctypes import c_int, c_int64, c_void_p

from tensorop_cli.core.arrays import Array
from tensorop_cli.native.cpu import library


def move_runs(descriptor: int, writing: bool, runs: Array, position: int, stride: int) -> int:
    """Moves the rows of a dense matrix, which lie `stride` bytes apart in the file.

    Returns how many it moved, which is none without the compiled core. It reports no error: the
    caller moves the rest, and meets it.
    """
    if "portable" not in library.runnable():
        return 0
    move = library.function(
        "portable", "move_runs", c_int64, c_int, c_int, c_void_p, *[c_int64] * 4
    )
    sizes = (len(runs), runs[0].nbytes, position, stride)
    return int(move(descriptor, writing, runs.ctypes.data, *sizes))
