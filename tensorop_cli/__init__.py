"""Exact tensor ops on NumPy, PyTorch, JAX and CuPy arrays. `__all__` lists the functions."""

from tensorop_cli.core.errors import InputError as InputError
from tensorop_cli.core.errors import MachineError as MachineError
from tensorop_cli.core.errors import NoViewError as NoViewError
from tensorop_cli.core.errors import TensorOpError as TensorOpError
from tensorop_cli.core.version import VERSION

__version__ = VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tensorop_cli.ops.signatures import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # The functions need NumPy, which a command on layouts alone must not wait for.
        from tensorop_cli.ops import OPS, is_op

        if name.islower() and not name.startswith("_"):
            is_op(name.replace("_", "-"))  # It may be another package's.
        functions = {op.function_name: op for op in OPS.values()}
        tuples = {each.__name__: each for op in OPS.values() for each in op.tuples}
        errors = ("InputError", "MachineError", "NoViewError", "TensorOpError")
        if name == "__all__":
            return sorted((*errors, "__version__", *functions, *tuples))
        if name in tuples:
            return tuples[name]
        if name not in functions:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tensorop_cli.api.functions import function_for

        return globals().setdefault(name, function_for(functions[name]))

    def __dir__() -> list[str]:
        return __getattr__("__all__")
