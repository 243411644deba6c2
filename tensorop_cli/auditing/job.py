"""What an audit is asked, and what it finds. This imports no NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tensorop_cli.check.results import Cause
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.params import Param, float_dtype
from tensorop_cli.core.records import Record
from tensorop_cli.core.renames import RenameRule
from tensorop_cli.core.text import plural
from tensorop_cli.engine.settings import Settings
from tensorop_cli.ops.step import Step

LayerVerdict = Literal["ok", "inherited", "fault", "unpaired"]
QUANTISED = "weights-quantised"
PRECISION = Param(
    "precision",
    float_dtype,
    "DTYPE",
    "What it computes in, if coarser than its tensors: TF32 is f16.",
)


class AuditJob(NamedTuple):
    trace: str
    against: str | None
    settings: Settings
    renames: Sequence[RenameRule] = ()
    keys: Mapping[str, str] = {}
    """For a dump, the pattern of the keys in each role."""
    ops: Sequence[tuple[str, Step]] = ()
    """A pattern of layers, and what they compute."""
    precision: DType | None = None
    partial: bool = False
    plot: str | None = None
    force: bool = False
    model: Any = None
    """The reference as a torch.nn.Module, which `against` then only names."""
    inputs: Any = None
    input_refs: Mapping[str, str] = {}
    weights: Any = None
    """The port's own: a state dict, or the path of a file."""


class AuditedLayer(NamedTuple):
    """docs/auditing.md describes each field."""

    layer: str
    call: int
    op: str | None
    verdict: LayerVerdict
    drift: float | None
    allowed: float | None
    causes: Sequence[Cause]
    differences: Sequence[str]
    not_shown: Sequence[str] | None
    counterpart: str | None = None
    quantisation: float | None = None


class Findings(NamedTuple):
    layers: list[AuditedLayer]
    first: AuditedLayer | None
    missing: list[str]
    warnings: list[str]
    notes: Sequence[str] = ()


class Audited(NamedTuple):
    trace: str
    against: str | None
    first_fault: AuditedLayer | None
    layers: list[AuditedLayer]
    missing: list[str]
    """The reference's layers that the trace lacks."""
    plot: str | None
    timing: dict[str, float]
    live: bool = False
    """Whether the reference's own code was replayed."""
    notes: Sequence[str] = ()

    @property
    def causes(self) -> Sequence[Cause]:
        return self.first_fault.causes if self.first_fault else ()

    @property
    def not_shown(self) -> dict[str, int]:
        """For each fault that some replay could not have shown, how many."""
        hidden = [name for each in self.layers for name in each.not_shown or ()]
        return {name: hidden.count(name) for name in dict.fromkeys(hidden)}

    def fields(self) -> Record:
        return self._asdict() | {"not_shown": self.not_shown}


def layer_title(layer: str, call: int = 0) -> str:
    """The model's own module has no name."""
    return (layer or "(the model)") + f" (call {call + 1})" * bool(call)


def some_layers(layers: Sequence[str]) -> str:
    """The start of a sentence about them."""
    others = len(layers) - 1
    return f"{layers[0]} and {plural(others, 'other')} are" if others else f"{layers[0]} is"
