"""A run of a model, as an audit sees it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorop_cli.core.layout import Shape
from tensorop_cli.ops.op import Op
from tensorop_cli.tensors.tensor import Tensor

VERSION = 1
VERSION_ATTRIBUTE = "tensorop_trace"


class Recorded(NamedTuple):
    """A tensor in a trace. Two with one `identity` are the same."""

    identity: Hashable
    open: Callable[[], Tensor]
    strides: Callable[[], Shape | None] = lambda: None
    """Those that it had in the model, unless it was contiguous."""


Recordings = dict[str, Recorded]


class LayerOp(NamedTuple):
    op: Op
    params: Mapping[str, Any]
    by_name: bool = False
    """Only the name of its class says so."""
    settings: str | None = None
    """With `by_name`, the layer's plain attributes, if they were recorded."""
    is_stock: bool = False
    """With `by_name`, its code is transformers' own, so a mismatch is the guess's fault."""


@dataclass(eq=False)
class LayerCall:
    """The first of its inputs is an op's x, and the first of its outputs the main one."""

    layer: str
    kind: str = ""
    computes: LayerOp | None = None
    inputs: Recordings = field(default_factory=dict)
    outputs: Recordings = field(default_factory=dict)
    weights: Recordings = field(default_factory=dict)
    corners: Recordings = field(default_factory=dict)
    children: "list[LayerCall]" = field(default_factory=list)
    returned: str = ""
    """The type of what it gave, if that held no tensor."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Of a call that no other made: its numbers, switches and text."""
    objects: Sequence[str] = ()
    """Likewise, the names of the arguments that could not be recorded, such as a cache."""


def calls_within(calls: Iterable[LayerCall]) -> Iterator[LayerCall]:
    """These and all that they make, in the order in which they ended."""
    for call in calls:
        yield from calls_within(call.children)
        yield call


class Trace(NamedTuple):
    name: str
    calls: list[LayerCall]
    """All of them, in the order in which they began."""
    top: list[LayerCall]
    """Those that no other made."""
    is_dump: bool = False
    is_ordered: bool = True
    warnings: Sequence[str] = ()
    """What its capture could not see."""
