"""Exact normalisations, p-norms and layout ops, on NumPy and CuPy arrays."""

from tensorop_cli.core.errors import InputError, MachineError, NoViewError, TensorOpError
from tensorop_cli.core.version import VERSION as __version__

__all__ = [
    "Gradients",
    "InputError",
    "MachineError",
    "NoViewError",
    "Normalized",
    "RmsGradients",
    "RmsNormalized",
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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tensorop_cli.api import (
        Gradients,
        Normalized,
        RmsGradients,
        RmsNormalized,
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
else:

    def __getattr__(name: str) -> object:
        # The functions need NumPy, which a command on layouts alone must not wait for.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tensorop_cli import api

        found = globals()[name] = getattr(api, name)
        return found


def __dir__() -> list[str]:
    return __all__
