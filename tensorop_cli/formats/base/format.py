"""What is known of a format without importing its module, and a place to write in one."""

from typing import Literal, NamedTuple

from tensorop_cli.core.dtypes import DType


class Format(NamedTuple):
    name: str
    container: str
    """The class that reads it, as `module:Class` under `formats`."""
    output: str | None = None
    """The class that writes it, if any does."""
    suffixes: tuple[str, ...] = ()

    signatures: tuple[bytes, ...] = ()
    """One of these lies at `signature_offset` in each file."""
    signature_offset: int = 0
    has_user_block: bool = False
    """The signature may instead lie at 512 bytes, or at a higher power of two."""
    known_by_suffix: bool = False
    is_folder: bool = False
    markers: tuple[str, ...] = ()
    """One of these files lies in each folder. With none given, any folder fits."""

    keyed: bool = True
    nested: bool = False
    """A slash in a key makes a group, which cannot also be a tensor."""
    has_links: bool = False
    """A key may take its values from another key or file."""
    streams: bool = False
    """It can pass through a pipe."""
    recorded_dtypes: Literal["all", "numpy", "none"] = "all"
    compressions: tuple[str, ...] = ()
    adds_in_place: bool = False
    merges_many: bool = False
    """The staged files of many jobs can be added with one copy of the old file."""

    def records(self, dtype: DType) -> bool:
        """Whether a tensor of this dtype reads back without `@DTYPE`."""
        return self.recorded_dtypes == "all" or (self.recorded_dtypes == "numpy" and dtype.in_numpy)

    def __str__(self) -> str:
        return self.name


class Target(NamedTuple):
    """`name` is the op's name for the output, and `ref` reads it back."""

    name: str
    ref: str
    path: str
    key: str | None
    format: Format
