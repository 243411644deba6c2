"""Many short reads or writes of a file in one call."""

from ctypes import c_int, c_int64, c_void_p

from tensorop_cli.kernels.cpu import library
from tensorop_cli.kernels.interface import Array


def move_runs(descriptor: int, writing: bool, runs: Array, position: int, stride: int) -> int:
    """Moves the rows of a dense matrix, which lie `stride` bytes apart in the file.

    Returns how many it moved, which is none without the compiled core. It reports no error: the
    caller moves the rest, and meets it.
    """
    if "portable" not in library.runnable():
        return 0
    function = library.load("portable").tensorop_move_runs
    if function.argtypes is None:
        function.restype, function.argtypes = c_int64, [c_int, c_int, c_void_p, *[c_int64] * 4]
    sizes = (len(runs), runs[0].nbytes, position, stride)
    return int(function(descriptor, writing, runs.ctypes.data, *sizes))
