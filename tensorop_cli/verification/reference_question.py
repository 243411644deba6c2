"""One call of a reference, and judging a kernel's outputs by it."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.api.references import ReferenceVerdict
from tensorop_cli.core.dtypes import coarser
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import format_list
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.program import Node, Program
from tensorop_cli.reference.verdicts import NOISY_REFERENCE
from tensorop_cli.tensors.tensor import HostArray, Tensor
from tensorop_cli.verification.attempt import Unjudgeable
from tensorop_cli.verification.calling import KernelCall
from tensorop_cli.verification.patterns import Sizes
from tensorop_cli.verification.reference_job import ReferenceJob

_NOT_FINITE = "the reference is not finite"


class ReferenceQuestion(NamedTuple):
    call: KernelCall
    sizes: Sizes
    reference: ReferenceCall
    program: Program
    job: ReferenceJob

    @property
    def params(self) -> Mapping[str, Any]:
        return self.call.params

    def accepted(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        names = list(self.program.outputs)
        # A lone array and a tuple of one are the same result.
        if len(outputs) == len(names) == 1 and {*outputs, *names} == {"y", "0"}:
            outputs = dict(zip(names, outputs.values(), strict=True))
        if outputs.keys() != set(names) and not self.job.takes_some_outputs:
            problem = f"the kernel returns {_form(outputs)}, and the reference {_form(names)}"
            raise InputError(problem, "return what the reference does, in the same form")
        given = (each.layout.dtype for each in self.call.tensors.values())
        floats = [each for each in given if each.is_float and each.itemsize > 1]
        for name, tensor in outputs.items():
            own, right = tensor.layout.dtype, self.program.nodes[self.program.outputs[name]].dtype
            # It would be judged by its own coarse steps. A reference's float64 asks for nothing.
            least = coarser(right, *floats) if floats and right.is_float else None
            if least and own.is_float and own.bits.digits < least.bits.digits:
                problem = f"the kernel's {name} is {own}, and the reference's is {right}"
                raise InputError(problem, "keep the dtype, or let the reference round to it too")
        return {name: outputs[name] for name in names if name in outputs}

    def wrong(self, outputs: Mapping[str, Tensor]) -> list[str]:
        failed = {n: each for n, each in self._verdict(outputs).rulings.items() if not each.match}
        wrong = [n for n, r in failed.items() if not (r.cause and r.cause.id == NOISY_REFERENCE)]
        if failed and not wrong:
            raise Unjudgeable("the reference's own roundings are as large as its result")
        return wrong

    def diagnosed(
        self, outputs: Mapping[str, Tensor], wrong: Collection[str]
    ) -> Mapping[str, Checked]:
        checks = self._verdict(outputs).result().found.checks
        return {name: checks[name] for name in wrong}

    def _verdict(self, outputs: Mapping[str, Tensor]) -> ReferenceVerdict:
        job = self.job
        return ReferenceVerdict(self.reference, self.program, outputs, job.precision, job.tolerance)


def require_finite(program: Program, is_plain: bool) -> None:
    """Where the reference leaves the range of its own dtypes, so may a sound kernel.

    On plain values, an infinite result is taken to be meant, and so is an overflow on the way.
    """
    results = set(program.outputs.values())
    ranged = {
        index: node._replace(run=partial(_in_range, node, is_plain and index not in results))
        for index, node in enumerate(program.nodes)
        if node.dtype.is_float and node.dtype.itemsize > 1 and node.args and node.kind != "move"
    }
    values = program.edited(ranged).run().values()
    if any((np.isnan(each) if is_plain else ~np.isfinite(each)).any() for each in values):
        raise Unjudgeable(_NOT_FINITE)
    if not any(each.size for each in values):
        raise Unjudgeable("the reference's result is empty")


def _in_range(node: Node, may_overflow: bool, *operands: HostArray) -> HostArray:
    value, bits = node.run(*operands), node.dtype.bits
    size = np.abs(value)
    if not may_overflow and ((size > bits.largest) & (size < np.inf)).any():
        raise Unjudgeable(_NOT_FINITE)
    return np.where(size < bits.smallest / 2, 0, value)


def _form(names: Collection[str]) -> str:
    return "one array" if list(names) == ["y"] else f"arrays {format_list(names)}"
