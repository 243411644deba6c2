"""Which elements share a normalisation's statistics, and which share a weight."""

from functools import lru_cache
from typing import NamedTuple

from tensorop_cli.core.layout import Shape

_ROLES = "NPGDS"


class Units(NamedTuple):
    """A shape, and the role of each axis. The roles come in this order, and any may be absent:

    N samples, P pixels before the channels, G groups, D a group's channels, S pixels after them.
    Statistics vary along N and G; weight and bias along G and D.
    """

    domain: Shape
    roles: str

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(axis for axis, role in enumerate(self.roles) if role not in "NG")

    def unit_shape(self, shape: Shape) -> Shape:
        return self._along("NG", shape)

    def channel_shape(self, shape: Shape) -> Shape:
        return self._along("GD", shape)

    def five_axes(self, shape: Shape) -> Shape:
        """The shape with the axes of each role merged into one."""
        return _five_axes(self.roles, shape)

    def _along(self, roles: str, shape: Shape) -> Shape:
        return tuple([n if role in roles else 1 for role, n in zip(self.roles, shape, strict=True)])


@lru_cache(maxsize=256)
def _five_axes(roles: str, shape: Shape) -> Shape:
    """Cached, since every operand of every tile asks."""
    sizes = dict.fromkeys(_ROLES, 1)
    for role, size in zip(roles, shape, strict=True):
        sizes[role] *= size
    return tuple(sizes.values())
