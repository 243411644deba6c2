"""Judging every piece of a formula's outputs, on the engine's threads."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorop_cli.check.judging import Rule
from tensorop_cli.check.model import Expected, Unchanged
from tensorop_cli.check.rows import Rows, numbers
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sweep import Piece
from tensorop_cli.check.tally import Tally
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.core.layout import Box, box_shape
from tensorop_cli.engine.plan import tile_count
from tensorop_cli.engine.run_work import Destination, in_shape, run_work
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.work import Pass, Tile
from tensorop_cli.ops.formulas.check.recording import SPREAD_OF_A_HALF_SUM, RecordedFormula
from tensorop_cli.ops.formulas.check.shares import Share, shares_of, total_call
from tensorop_cli.ops.formulas.pieces import operand_of
from tensorop_cli.reference.figures import NO_CHANNELS
from tensorop_cli.reference.judging import Allowance, Got, simulated
from tensorop_cli.reference.narrowing import Narrowing
from tensorop_cli.reference.verdicts import ReferenceCheck, Ruling, rulings
from tensorop_cli.tensors.tensor import Tensor


class PieceFinding(NamedTuple):
    """On one piece of one output."""

    box: Box
    """Of the domain."""
    tally: Tally
    ruling: Ruling
    """Without its judgement, which is as large as the piece."""
    bias: float | None
    scatter: float | None
    total: ReferenceCheck | None = None
    """What was judged, if it is a wrong total of several pieces."""

    @property
    def is_wrong(self) -> bool:
        return bool(self.tally.mismatches or self.bias or self.scatter)

    @property
    def excess(self) -> float:
        return worst.error if (worst := self.tally.largest.get("worst")) else 0.0


class OutputFindings:
    """On all of one output."""

    def __init__(self, subject: Subject) -> None:
        self.tally = Tally(subject, NO_CHANNELS)
        self.worst: PieceFinding | None = None
        """Of the wrong pieces."""
        self.unjudged: list[Ruling] = []
        self.pieces = 0
        self.rounding: str | None = None
        self.warnings: dict[str, None] = {}

    @property
    def match(self) -> bool:
        return self.worst is None and len(self.unjudged) < self.pieces

    def add(self, found: PieceFinding) -> None:
        self.pieces += 1
        self.unjudged += [found.ruling] * bool(found.ruling.problem)
        self.rounding = self.rounding or found.ruling.rounding
        self.warnings |= dict.fromkeys(found.ruling.warnings)
        if found.is_wrong and (self.worst is None or found.excess > self.worst.excess):
            self.worst = found
        self.tally.merge(found.tally)


class FormulaJudge:
    """`dumps` have the shapes of the outputs."""

    def __init__(
        self,
        recorded: RecordedFormula,
        dumps: Mapping[str, Tensor],
        tolerance: Tolerance,
        memory: int,
    ) -> None:
        self.recorded, self.dumps, self.tolerance = recorded, dumps, tolerance
        applied = recorded.applied
        self._cut = recorded.cutter(*dumps).cut(memory)
        self.tile, self.found, self._operands, self._pieces = self._cut[0], {}, {}, {}
        self.dtypes = {n: recorded.got(n, np.zeros(1), each).dtype for n, each in dumps.items()}
        for name in dumps:
            shape = applied.outputs[name].shape
            subject = Subject(Rows.lines(shape), {}, Unchanged(), shape, self.dtypes[name])
            self.found[name] = OutputFindings(subject)
            self._operands[name] = operand_of(applied, applied.outputs[name])
            self._pieces[name] = tile_count(self._operands[name].spans(applied.domain), self.tile)
        self._summed = [name for name, count in self._pieces.items() if count > 1]
        self._totals: dict[tuple[str, Box], tuple[int, Share]] = {}

    def run(self, runtime: Runtime) -> dict[str, OutputFindings]:
        whole = [name for name in self.dumps if name not in self._summed]
        operands = {f"got {name}": self._operands[name] for name in whole}
        step = Pass((), (), self._examine, collect=self._collect)
        tensors = {**self.recorded.tensors, **{f"got {name}": self.dumps[name] for name in whole}}
        run_work(self.recorded.work(lambda _: self._cut, step, operands), tensors, {}, runtime)
        return self.found

    def got_in(self, name: str, box: Box) -> Got:
        dump = self.dumps[name]
        values = numbers(dump.tile(self.recorded.box_of(name, box))).astype(float, copy=False)
        return self.recorded.got(name, values, dump)

    @np.errstate(all="ignore")
    def _examine(self, tile: Tile[Any]) -> dict[str, Any]:
        """A finding on each output that lies whole in the piece, and a share of each other."""
        recorded, call = self.recorded, self.recorded.call_on(tile)
        program, found = recorded.program(call), dict[str, Any]()
        gots = {
            name: recorded.got(name, tile.arrays[f"got {name}"], each)
            for name, each in self.dumps.items()
            if name not in self._summed
        }
        if gots:
            check = ReferenceCheck(call, program, gots, recorded.stated, self.tolerance)
            found |= self._findings(check, tile.box)
        if self._summed:
            precision = Narrowing.of(program, self.dtypes.values(), recorded.stated)
            pieces = min(self._pieces[name] for name in self._summed)
            shares = shares_of(program, self._summed, precision, pieces)
            found |= {name: (tile.box, each, precision) for name, each in shares.items()}
        return found

    def _collect(self, found: dict[str, Any]) -> None:
        for name, each in found.items():
            if finding := self._added(name, *each) if name in self._summed else each:
                self.found[name].add(finding)

    def _added(
        self, name: str, box: Box, share: Share, precision: Narrowing
    ) -> PieceFinding | None:
        """A total is judged when its last share comes."""
        key = name, self.recorded.box_of(name, box)
        count, total = self._totals.pop(key, (0, None))
        total = share if total is None else total.plus(share)
        if count + 1 < self._pieces[name]:
            self._totals[key] = count + 1, total
            return None
        terms = prod(self._operands[name].spans(self.recorded.applied.domain))
        if half := self.recorded.summed_in.get(name):
            spread = SPREAD_OF_A_HALF_SUM * half.bits.roundoff * total.value
            total = total._replace(variance=total.variance + spread**2)
        call = total_call(name, total, terms, precision)
        got = self.got_in(name, box)
        # The total's own dtype must not make the arithmetic seem finer than the formula's.
        call = call._replace(dtypes={"total": precision.working})
        check = ReferenceCheck(call, call.record(), {name: got}, None, self.tolerance)
        finding = self._findings(check, box)[name]
        return finding._replace(total=check) if finding.is_wrong else finding

    def _findings(self, check: ReferenceCheck, box: Box) -> dict[str, PieceFinding]:
        found = {}
        for name, ruling in rulings(check).items():
            judgement = ruling.judgement
            assert judgement is not None
            own, want = check.gots[name].values.reshape(-1), judgement.want.reshape(-1)
            bound = np.nan_to_num(judgement.allowance.bound(want, slice(None)))
            # What passes for another reason than its bound counts as equal.
            is_excused = ~(np.abs(own - want) <= bound) & (not self.tolerance.given)
            is_excused[judgement.bad] = False
            tally, part = self.found[name].tally, self._operands[name].box(box)
            values, right, bound = (
                each.reshape(-1, box_shape(part)[-1])
                for each in (own, np.where(is_excused, own, want), bound)
            )
            piece = Piece(part, tally.subject.rows, values, Expected(right, bound), None)
            rule = Rule(self.tolerance if self.tolerance.given else None, computed=False)
            found[name] = PieceFinding(
                box,
                tally.of_piece(piece, rule)[0],
                ruling._replace(judgement=None),
                judgement.bias,
                judgement.scatter,
            )
        return found


def exact_output(recorded: RecordedFormula, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """For the next step of a chain: the main output in float64, and how far a kernel's may be."""
    name, placed = next(iter(recorded.applied.outputs.items()))

    @np.errstate(all="ignore")
    def run(tile: Tile[Any]) -> None:
        program = recorded.program(recorded.call_on(tile))
        program = program._replace(outputs={name: program.outputs[name]})
        precision = Narrowing.of(program, [placed.dtype], recorded.stated)
        want, none = program.run()[name].reshape(-1), np.zeros(0)
        allowance = simulated(
            program, precision, Allowance(placed.dtype, precision, 0, none, none, none)
        )
        tile.arrays["exact"], tile.arrays["bound"] = want, allowance.bound(want, slice(None))

    operand = operand_of(recorded.applied, placed)._replace(summed=True)
    tensors = {each: runtime.scratch(FLOAT64, operand.shape) for each in ("exact", "bound")}
    work = recorded.work(
        recorded.cutter(name).cut, Pass((), (), run), {}, dict.fromkeys(tensors, operand)
    )
    run_work(work, recorded.tensors, {n: Destination.of(t) for n, t in tensors.items()}, runtime)
    exact, bound = (in_shape(each, placed.shape, runtime) for each in tensors.values())
    return exact, bound
