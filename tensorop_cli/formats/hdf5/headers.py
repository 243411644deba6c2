"""Telling that two HDF5 datasets have the same header, but for where their values lie.

Opening a dataset costs the library ten times as much as this. A large file repeats a few headers,
so a listing asks the library once about each. Nothing here interprets a type, a shape or a filter.
"""

import os
import re
import struct
from collections.abc import Collection, Iterator
from typing import Any

HeaderKey = tuple[object, ...]

_LAYOUT, _ATTRIBUTE, _CONTINUATION = 0x08, 0x0C, 0x10
_PADDING_TIMES_AND_LINK_COUNT = (0x00, 0x0E, 0x12, 0x16)
_SHARED = 0x02
_NOWHERE = b"\xff" * 8
_MAX_BLOCK_BYTES, _MAX_BLOCKS = 1 << 16, 16

# A message starts with its type, size and flags.
_VERSION_1 = struct.Struct("<HHB3x")
_VERSION_2 = struct.Struct("<BHB")
_VERSION_2_ORDERED = struct.Struct("<BHB2x")


class Headers:
    """`attributes` are the names of those that bear on how a dataset is described."""

    def __init__(self, file: Any, attributes: Collection[str]) -> None:
        creation = file.get_create_plist()
        self._descriptor = file.get_vfd_handle()
        self._base = creation.get_userblock()
        self._usual_sizes = creation.get_sizes() == (8, 8)
        self._matters = re.compile("|".join(attributes).encode()).search

    def key_of(self, address: int) -> HeaderKey | None:
        """Equal for datasets with the same header. None for all but an ordinary dataset."""
        parts: list[object] = []
        is_dataset = False
        try:
            for kind, flags, body, padded in self._messages(address) if self._usual_sizes else ():
                if kind == _LAYOUT:
                    is_dataset = True
                    parts.append(_without_address(body, padded))
                elif kind != _ATTRIBUTE or flags & _SHARED or self._matters(body):
                    parts += (kind, flags, body)
        except (ValueError, OverflowError, OSError, struct.error):
            return None
        return tuple(parts) if is_dataset else None

    def _messages(self, address: int) -> Iterator[tuple[int, int, bytes, bool]]:
        start, size, head = self._first_block(address)
        padded = head is _VERSION_1
        blocks = [(start, size)]
        for start, size in blocks:
            if size > _MAX_BLOCK_BYTES or len(blocks) > _MAX_BLOCKS:
                raise ValueError
            block, position = os.pread(self._descriptor, size, self._base + start), 0
            while position + head.size <= size:
                kind, length, flags = head.unpack_from(block, position)
                position += head.size + length
                body = block[position - length : position]
                if kind == _CONTINUATION:
                    place, count = struct.unpack_from("<QQ", body)
                    # In version 2, a signature comes before the messages and a checksum after.
                    blocks.append((place, count) if padded else (place + 4, count - 8))
                elif kind not in _PADDING_TIMES_AND_LINK_COUNT:
                    yield kind, flags, body, padded

    def _first_block(self, address: int) -> tuple[int, int, struct.Struct]:
        prefix = os.pread(self._descriptor, 40, self._base + address)
        if prefix.startswith(b"\x01\x00"):
            return address + 16, int.from_bytes(prefix[8:12], "little"), _VERSION_1
        signature, flags = struct.unpack_from("<5sB", prefix)
        if signature != b"OHDR\x02":
            raise ValueError
        # The flags say which optional fields precede the size, and how wide it is.
        first = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)
        end = first + (1 << (flags & 0x03))
        size = int.from_bytes(prefix[first:end], "little")
        return address + end, size, _VERSION_2_ORDERED if flags & 0x04 else _VERSION_2


def _without_address(layout: bytes, padded: bool) -> object:
    """A layout message, with only whether it has an address in place of the address."""
    version, storage = struct.unpack_from("<BB", layout)
    if version >= 3 and storage == 0:  # Compact: the values themselves follow.
        return layout[:4]
    if version >= 3 and storage == 1:
        start = 2
    elif version == 3 and storage == 2:
        start = 3
    elif version > 3 and storage == 2 and not padded:
        start = len(layout) - 8
    else:
        return layout
    return layout[:start], layout[start : start + 8] == _NOWHERE, layout[start + 8 :]
