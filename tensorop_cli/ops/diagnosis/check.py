"""What an op that has a formula tells `--check`. Only a mismatch loads the search."""

from collections.abc import Iterator
from functools import partial

from tensorop_cli.check.diagnosis.faults import Fit, OpCheck
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.diagnosis.formula import NamedFormula


class FormulaCheck(OpCheck):
    def formulas(self, sample: Sample) -> Iterator[NamedFormula]:
        """On the sample's rows. The first is the usual form."""
        raise NotImplementedError

    def other_blocks(self, sample: Sample) -> Iterator[int]:
        """Unusual sizes of block that the dump suggests."""
        yield from ()

    def edits_within_rows(self, sample: Sample) -> Iterator[Fit]:
        from tensorop_cli.ops.diagnosis.search import within_rows

        return within_rows(sample, self.formulas(sample), partial(self.other_blocks, sample))

    def edits_across_rows(self, window: Sample) -> Iterator[Fit]:
        from tensorop_cli.ops.diagnosis.search import across_rows

        return across_rows(window, self.formulas(window))
