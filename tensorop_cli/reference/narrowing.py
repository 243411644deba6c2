"""What a sound kernel may round to, apart from the dtypes of the reference's own steps."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorop_cli.core.dtypes import FLOAT32, FLOAT64, DType, coarser
from tensorop_cli.reference.program import Program


class Narrowing(NamedTuple):
    working: DType
    """Of its arithmetic and its sums."""
    half: DType | None
    """The narrowest 16-bit float among the inputs and the reference's outputs."""
    stated: DType | None
    """What the user lets it round a product's operands to."""
    eighth: DType | None
    """That of the input matrices, if they are all 8-bit floats."""
    every_step: bool = False
    """It rounds each step to `half`, as plain code in that dtype does."""

    @classmethod
    def of(cls, program: Program, results: Iterable[DType], stated: DType | None) -> "Narrowing":
        used = [program.nodes[i] for i in program.ancestors(program.outputs.values())]
        inputs = [node for node in used if node.kind == "input" and node.is_float]
        given, floats = [node.dtype for node in inputs], [r for r in results if r.float_format]
        is_double = coarser(*(given or floats)) == FLOAT64 and coarser(*floats, FLOAT64) == FLOAT64
        # Codes are turned into the kernel's dtype. Otherwise it does not set its own tolerance.
        has_codes = any(
            node.kind == "input" and node.dtype.itemsize == 1 and node.dtype.kind != "bool"
            for node in used
        )
        results = (
            floats if has_codes else [program.nodes[i].dtype for i in program.outputs.values()]
        )
        half = coarser(
            *(each for each in (*given, *results) if each.is_float and each.itemsize == 2)
        )
        wider = [node for node in inputs if node.dtype.itemsize == 2 and len(node.shape) > 1]
        eighth = None if wider else coarser(*(each for each in given if each.itemsize == 1))
        return cls(FLOAT64 if is_double else FLOAT32, half, stated, eighth)

    @property
    def digits(self) -> int:
        """One bit fewer than `working` has, for the other forms that a step may take."""
        return min(self.working.bits.digits - 1, 50)

    @property
    def roundoff(self) -> float:
        return 2.0 ** -(self.digits + 1)


def steps_in_half(program: Program) -> set[int]:
    """Those that follow from a 16-bit input, and their operands. Tables of positions stay wide."""
    nodes = program.nodes
    halves = (
        i
        for i, node in enumerate(nodes)
        if node.kind == "input" and node.is_float and node.dtype.itemsize == 2
    )
    steps = program.descendants(halves)
    waiting = [arg for index in steps for arg in nodes[index].args]
    while waiting:
        if (index := waiting.pop()) not in steps:
            steps.add(index)
            waiting += nodes[index].args if nodes[index].kind in ("move", "cast") else ()
    return steps
