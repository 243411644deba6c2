"""Writes the functions' signatures for editors and type checkers, from the ops' declarations."""

import subprocess
import sys
from pathlib import Path

from tensorop_cli import ops
from tensorop_cli.engine.settings import BACKEND
from tensorop_cli.ops.step import LIKE

PATH = Path(ops.__file__).with_name("signatures.pyi")
TYPES = {"INT": "int", "NUMBER": "float", "": "bool", "SHAPE": "_Sizes", "AXES": "_Sizes"}
TYPES["DTYPE"] = "DTypeLike"

HEAD = """\
# Written by tests/api/signatures.py from the declarations. Do not edit.
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack, overload

from numpy.typing import ArrayLike, DTypeLike, NDArray
from typing_extensions import TypeVar

{imports}

class _OnGpu(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

class _Jax(Protocol):
    def block_until_ready(self) -> Any: ...

# A CuPy, PyTorch or JAX array gives its own kind, and anything else NumPy arrays: the default,
# where x is outside the bound.
_Array = TypeVar("_Array", bound=_OnGpu | _Jax, default=NDArray[Any])  # type: ignore[misc]
_Sizes: TypeAlias = int | Sequence[int] | NDArray[Any] | str

class _Options(TypedDict, total=False):
    like: {like} | None
    out_dtype: DTypeLike | None
    backend: {backend} | None
    device: int | None
    kernel: str
    threads: int | None
    memory: int | str | None
    out: Any
"""


def annotation(param):
    return f"Literal{list(param.choices)}" if param.choices else TYPES[param.metavar]


def signature(op):
    keywords = [f"{side.name}: Any{'' if side.required else ' = None'}" for side in op.inputs]
    keywords += [
        f"{each.name}: {annotation(each)}{' | None' * (each.default is None)} = {each.default!r}"
        for each in op.params
    ]
    keywords = ["*", *keywords] if keywords else []
    given = ", ".join(["x: _Array | ArrayLike", *keywords, "**options: Unpack[_Options]"])
    returns = f"{op.returns.__name__}[_Array]" if op.returns else "_Array"
    summary = op.summary.replace("\n", "\n    ")
    return f'def {op.function_name}({given}) -> {returns}:\n    """{summary}"""\n'


def signatures(op):
    """A call that has more outputs comes first, with the keywords that make it one."""
    if not op.longer:
        return signature(op)
    longer = signature(op._replace(returns=op.longer.returns))
    for name in op.longer.keywords:
        longer = longer.replace(f"{name}: Any = None", f"{name}: _OnGpu | ArrayLike")
        longer = longer.replace(f"{name}: bool = False", f"{name}: Literal[True]")
    return f"@overload\n{longer}\n@overload\n{signature(op)}"


def text():
    tuples = sorted({(t.__module__, t.__name__) for op in ops.OPS.values() for t in op.tuples})
    imports = "\n".join(f"from {module} import {name} as {name}" for module, name in tuples)
    head = HEAD.format(imports=imports, like=annotation(LIKE), backend=annotation(BACKEND))
    return "\n".join([head, *map(signatures, ops.OPS.values())])


if __name__ == "__main__":
    PATH.write_text(text())
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", PATH], check=True)
