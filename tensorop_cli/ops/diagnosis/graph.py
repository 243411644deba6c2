"""A formula, recorded so that each of its steps can be changed."""

from functools import cached_property

from tensorop_cli.check.results import Stage
from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.ops.diagnosis.formula import NamedFormula
from tensorop_cli.reference.calls import ReferenceCall
from tensorop_cli.reference.edits.graph import Graph, Nodes
from tensorop_cli.tensors.tensor import HostArray

_STAGES: dict[Stage, tuple[str, ...]] = {
    "affine": ("y",),
    "gradient": ("g", "shares", "first_sum", "second_sum", "terms", "dx", "dweight", "dbias"),
    "arithmetic": ("probabilities", "logarithms", "quotient"),
}
"""By the name that a line assigns to. Any other line belongs to the statistics."""


class NamedGraph(Graph):
    """A recorded formula, whose values are called what its lines call them."""

    def __init__(self, formula: NamedFormula, half: DType | None) -> None:
        call = ReferenceCall(formula.function, (), formula.keywords, "numpy")
        self._whole = whole = call.record()
        super().__init__(whole._replace(outputs={"": whole.outputs[formula.output]}), half, {})

    @cached_property
    def names(self) -> dict[int, str]:
        """Of the inputs and of each line's result, whether or not the output needs them."""
        results = {node.caller.source: i for i, node in enumerate(self.nodes) if node.args}
        inputs = {i: n.caller.function for i, n in enumerate(self.nodes) if n.kind == "input"}
        return inputs | {index: self.line(index)[0] for index in results.values()}

    @cached_property
    def named_values(self) -> dict[int, HostArray]:
        outputs = {str(index): index for index in self.names}
        found = self._whole._replace(outputs=outputs).run(self.values)
        return {int(index): value for index, value in found.items()}

    def line(self, index: int) -> tuple[str, str]:
        """The two sides of the assignment that took this step."""
        source = self.nodes[self.line_of(index)].caller.source
        name, _, expression = (source.text if source else "").partition(" = ")
        return name, expression.replace("np.", "").replace("total(", "sum(")

    def stage(self, index: int) -> Stage:
        name = self.line(index)[0]
        return next((stage for stage, names in _STAGES.items() if name in names), "statistics")

    def describe(self, index: int) -> str:
        name = self.names.get(index) or self.names.get(self.origin(index))
        return name or super().describe(index)

    def run(self, nodes: Nodes) -> HostArray | None:
        """The output with these nodes changed, or None if their shapes do not go together."""
        try:
            return self.value_under(nodes, self.output)
        except InputError:
            return None

    def value_under(self, nodes: Nodes, index: int) -> HostArray:
        program = self.program.edited(nodes)._replace(outputs={"": index})
        stale = program.descendants(nodes)
        return program.run({i: self.values[i] for i in self.live if i not in stale})[""]
