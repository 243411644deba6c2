"""The indexes of the files last read, so that a batch does not parse one again for each job."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tensorop_cli.formats.base.source import Source

_Index = TypeVar("_Index")
_FILES_REMEMBERED = 16
_SECOND_NS = 10**9

_indexes: dict[tuple[object, str], tuple[object, Any]] = {}
_lock = threading.Lock()


def remembered(parse: Callable[[Source], _Index], source: Source) -> _Index:
    """`parse(source)`, which must hold no descriptor, and which every caller shares."""
    status, now = os.fstat(source.descriptor), time.time_ns()
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with _lock:
        known = _indexes.pop((parse, source.path), None)
    index: _Index = known[1] if known and known[0] == stamp else parse(source)
    # A second change within one tick of the file system's clock would leave the same stamp.
    tick = _SECOND_NS // 50 if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    if abs(now - status.st_ctime_ns) > tick:
        with _lock:
            _indexes[parse, source.path] = stamp, index
            if len(_indexes) > _FILES_REMEMBERED:
                del _indexes[next(iter(_indexes))]
    return index
