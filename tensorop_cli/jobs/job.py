"""What can be asked for. Each tensor is a reference, as typed, or is already in memory."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.engine.settings import Settings
from tensorop_cli.ops.step import Step
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.store.references import split_name

if TYPE_CHECKING:
    from tensorop_cli.tensors.tensor import Tensor

TensorSource: TypeAlias = "str | Tensor"
Rename = Callable[[str], str]


class OpJob(NamedTuple):
    """An op, or a chain of them."""

    command: str
    x: TensorSource
    steps: tuple[Step, ...]
    settings: Settings
    outputs: tuple[str, ...] = ()
    """Each is `[NAME=]REF`."""
    in_memory: bool = False
    """The result holds the outputs, where x is."""
    checks: "tuple[str | tuple[str, Tensor], ...]" = ()
    """Someone else's outputs: each is `[NAME=]REF`, or a name and a tensor."""
    tolerance: Tolerance = Tolerance()
    checks_only: bool = False
    """The op's own outputs are not computed."""
    explains: bool = True
    """If not, a check looks for no causes, and for no faults that its input hides."""
    force: bool = False
    in_place: bool = False
    compress: str | None = None
    dry_run: bool = False
    repeat: int | None = None

    @property
    def is_chain(self) -> bool:
        return self.command != self.steps[0].op.name

    @property
    def reads(self) -> list[str]:
        sides = [source for step in self.steps for source in step.inputs.values()]
        checked = [self._split(each)[1] for each in self.checks if isinstance(each, str)]
        return [each for each in (self.x, *sides, *checked) if isinstance(each, str)]

    def renamed(self, read: Rename, write: Rename) -> "OpJob":
        def in_spec(spec: str, rename: Rename) -> str:
            name, ref = self._split(spec)
            return f"{name}={rename(ref)}" if name else rename(ref)

        steps = [
            step._replace(inputs={name: _renamed(each, read) for name, each in step.inputs.items()})
            for step in self.steps
        ]
        return self._replace(
            x=_renamed(self.x, read),
            steps=tuple(steps),
            outputs=tuple(in_spec(each, write) for each in self.outputs),
            checks=tuple(in_spec(c, read) if isinstance(c, str) else c for c in self.checks),
        )

    def _split(self, spec: str) -> tuple[str | None, str]:
        return split_check(spec, self.steps[-1].op.outputs)


class CompareJob(NamedTuple):
    got: TensorSource
    want: TensorSource
    settings: Settings
    tolerance: Tolerance = Tolerance()
    plot: str | None = None
    force: bool = False
    renames: tuple[RenameRule, ...] = ()

    @property
    def reads(self) -> list[str]:
        return [each for each in (self.got, self.want) if isinstance(each, str)]

    def renamed(self, read: Rename, write: Rename) -> "CompareJob":
        got, want = _renamed(self.got, read), _renamed(self.want, read)
        return self._replace(got=got, want=want, plot=self.plot and write(self.plot))


class InspectJob(NamedTuple):
    reads: list[str]
    settings: Settings
    stats: bool = False
    risk: DType | None = None

    def renamed(self, read: Rename, write: Rename) -> "InspectJob":
        return self._replace(reads=list(map(read, self.reads)))


Job: TypeAlias = OpJob | CompareJob | InspectJob


def open_source(source: TensorSource, name: str, reader: Reader) -> Input:
    """`name` stands for the reference of a tensor in memory."""
    if isinstance(source, str):
        return reader.open(source)
    return Input(name, source.layout, source, False, (), None)


def with_values(source: Input) -> "Tensor":
    if source.tensor is None:
        raise InputError(f"{source.ref} is a layout with no values to compare", "Name a file.")
    source.tensor.storage.fetch()
    return source.tensor


def split_check(spec: str, names: Sequence[str]) -> tuple[str | None, str]:
    try:
        return split_name(spec, names)
    except InputError as error:
        raise InputError(f"--check: {error.message}") from None


def _renamed(source: TensorSource, rename: Rename) -> TensorSource:
    return rename(source) if isinstance(source, str) else source
