"""Exact normalisations, p-norms and layout ops, on NumPy and CuPy arrays."""

from tensorop_cli.core.errors import InputError, MachineError, NoViewError, TensorOpError
from tensorop_cli.core.version import VERSION as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tensorop_cli.api import (
        broadcast,
        groupnorm,
        groupnorm_backward,
        layernorm,
        layernorm_backward,
        norm,
        permute,
        reshape,
        rmsnorm,
        rmsnorm_backward,
    )

__all__ = [
    "InputError",
    "MachineError",
    "NoViewError",
    "TensorOpError",
    "__version__",
    "broadcast",
    "groupnorm",
    "groupnorm_backward",
    "layernorm",
    "layernorm_backward",
    "norm",
    "permute",
    "reshape",
    "rmsnorm",
    "rmsnorm_backward",
]


def __getattr__(name: str) -> object:
    # The functions need NumPy, which a command on layouts alone must not wait for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorop_cli import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
