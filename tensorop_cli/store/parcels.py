"""Outputs that one process finishes, and another publishes later.

A batch's workers only make parcels, so a job can be run twice, or given up, without a trace.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from tensorop_cli.core.layout import Layout
from tensorop_cli.store.staging import Staging
from tensorop_cli.store.targets import Target

Slot = tuple[str, str | None]
"""A target's path with its links resolved, and its key."""


class Options(NamedTuple):
    force: bool
    in_place: bool
    compress: str | None
    provenance: Mapping[str, object]
    replaceable: frozenset[Slot] = frozenset()
    """What may be replaced even without `force`."""


class Parcel(NamedTuple):
    """`staged` is a whole file of the target's format, with this job's tensors alone."""

    path: str
    staged: str
    layouts: Mapping[Target, Layout]
    options: Options

    @property
    def format(self) -> str:
        return next(iter(self.layouts)).format


class Outbox:
    """Where a job leaves its parcels: under the publisher's marker in each folder."""

    def __init__(self) -> None:
        self.markers: dict[str, str] = {}
        self.replaceable: frozenset[Slot] = frozenset()
        self.parcels: list[Parcel] = []

    def beside(self, path: str) -> Staging:
        parent = os.path.dirname(path)
        return Staging(parent, self.markers[parent])
