"""What every job gives. `as_record` makes its JSON of it, and `cli.reports` its report."""

from collections.abc import Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

from tensorop_cli.core.errors import TensorOpError
from tensorop_cli.core.layout import AnyLayout, Layout
from tensorop_cli.core.records import Record, fields_of
from tensorop_cli.store.reader import Input

SCHEMA = 1
_Found = TypeVar("_Found", covariant=True)
_Any = TypeVar("_Any")


class Failure(NamedTuple):
    message: str
    hint: str | None
    exit_code: int

    def fields(self) -> Record:
        return {"error": self._asdict()}


class Result(NamedTuple, Generic[_Found]):
    command: str | None
    status: Literal["ok", "mismatch", "skipped", "error"]
    found: _Found
    warnings: list[str]

    @property
    def exit_code(self) -> int:
        return int(getattr(self.found, "exit_code", self.status == "mismatch"))

    def fields(self) -> Record:
        head = {"schema": SCHEMA, "command": self.command, "status": self.status}
        return {**head, **fields_of(self.found), "warnings": self.warnings}


def result(command: str, found: _Any, warnings: Iterable[str], match: bool = True) -> Result[_Any]:
    return Result(command, "ok" if match else "mismatch", found, list(dict.fromkeys(warnings)))


def failure(command: str | None, error: TensorOpError) -> Result[Failure]:
    return Result(command, "error", Failure(error.message, error.hint, error.exit_code), [])


class Described(NamedTuple):
    """A tensor as results name it. `view` is None where that depends on something unknown."""

    ref: str | None
    layout: AnyLayout
    view: bool | None

    @classmethod
    def of(cls, source: Input) -> "Described":
        return cls(source.ref, source.layout, source.view)

    def fields(self) -> Record:
        return {"ref": self.ref, **layout_fields(self.layout), "view": self.view}


def layout_fields(layout: AnyLayout) -> Record:
    return {
        "dtype": layout.dtype.name,
        "shape": layout.shape,
        "strides": layout.strides,
        "offset": layout.offset,
        "contiguous": layout.contiguous,
        "bytes": layout.nbytes if isinstance(layout, Layout) else None,
    }
