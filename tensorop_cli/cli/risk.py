"""`inspect --risk`: its flag, its record and its part of the report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorop_cli.analysis.wording import format_index
from tensorop_cli.cli.command import Report
from tensorop_cli.core.dtypes import BFLOAT16, FLOAT16, DType
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.text import plural
from tensorop_cli.engine.record import Record
from tensorop_cli.ops.params import Param, float_dtype

if TYPE_CHECKING:
    from tensorop_cli.store.tensor import Tensor

# What the worst row does, and what to do about it.
_WORDING = {
    "value-overflow": (
        "holds {value:.4g}, and {dtype} ends at {limit:.5g}",
        "keep the tensor in a wider dtype",
    ),
    "square-overflow": (
        "holds {value:.4g}; squares overflow from {limit:.3g}",
        "convert to float32 before squaring",
    ),
    "sum-overflow": (
        "has squares that sum to {value:.3g}, past {limit:.5g}",
        "sum in float32",
    ),
    "variance-lost": (
        "has a mean {value:.3g} times its spread, which rounding to {dtype} blurs",
        "subtract the mean before converting",
    ),
    "variance-cancels": (
        "has a mean {value:.3g} times its spread, so E[x^2] - mean^2 cancels",
        "subtract the mean before squaring",
    ),
}


def _half_dtype(given: object) -> DType:
    dtype = float_dtype(given)
    if dtype not in (FLOAT16, BFLOAT16):
        raise InputError(f"{dtype} is not a half-precision dtype", "Use f16 or bf16.")
    return dtype


RISK = Param(
    "risk",
    _half_dtype,
    "DTYPE",
    "Say which tensors would overflow or lose their variance if normalised in f16 or bf16.",
)


def risk_record(tensor: "Tensor", dtype: DType, memory: int) -> Record:
    from tensorop_cli.analysis.risk import assess

    return assess(tensor, dtype, memory)


def risk_report(record: Record) -> Report:
    from tensorop_cli.cli.tables import facts
    from tensorop_cli.cli.terminal import printable

    assessed = [each for each in record["tensors"] if each.get("risk") and each["risk"]["rows"]]
    if not assessed:
        yield "risk: there are no floating-point values to assess"
        return
    risky = [each for each in assessed if each["risk"]["at_risk"]]
    yield (
        f"{len(risky):,} of {plural(len(assessed), 'tensor')} at risk if the last axis is "
        f"normalised in {assessed[0]['risk']['dtype']}"
    )
    for tensor in assessed:
        if lines := list(_lines(tensor["risk"])):
            yield ""
            yield printable(tensor["ref"])
            yield facts(lines)
    if met := {risk["id"] for each in risky for risk in each["risk"]["risks"]}:
        yield ""
        yield facts(("fix", f"{name}: {fix}") for name, (_, fix) in _WORDING.items() if name in met)


def _lines(assessed: Record) -> Iterator[tuple[str, str]]:
    rows = plural(assessed["rows"], "row")
    for risk in assessed["risks"]:
        # A record that has been through JSON holds infinity as a string.
        value, limit = float(risk["value"]), risk["limit"]
        does = _WORDING[risk["id"]][0].format(value=value, limit=limit, dtype=assessed["dtype"])
        row = f"row {format_index(risk['row'])}" if risk["row"] else "it"
        yield f"  {risk['id']}", f"{risk['rows']:,} of {rows}: {row} {does}"
    if assessed["non_finite_rows"]:
        yield "  not assessed", f"{assessed['non_finite_rows']:,} of {rows}: NaN or infinity"
