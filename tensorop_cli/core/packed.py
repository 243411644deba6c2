"""A list for more results than should be held as objects."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_BLOCK_ITEMS = 128


class PackedList(Generic[_Item]):
    """Items that are alike take some tens of bytes each. Reading one gives a copy."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._blocks: list[bytes] = []
        self._last: list[_Item] = []
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        if len(self._last) == _BLOCK_ITEMS:
            import pickle
            import zlib

            self._blocks.append(zlib.compress(pickle.dumps(self._last), 1))
            self._last = []
        self._last.append(item)

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK_ITEMS + len(self._last)

    def __iter__(self) -> Iterator[_Item]:
        import pickle
        import zlib

        for block in self._blocks:
            yield from pickle.loads(zlib.decompress(block))
        yield from self._last

    def __getitem__(self, index: int) -> _Item:
        return next(islice(self, range(len(self))[index], None))
