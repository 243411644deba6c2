"""The part of a report that `inspect --risk` adds."""

from collections.abc import Iterator, Sequence

from tensorop_cli.check.results import Risks
from tensorop_cli.cli.reports.tables import facts
from tensorop_cli.cli.terminal import Report, printable
from tensorop_cli.core.text import format_index, plural
from tensorop_cli.jobs.inspect import InspectedTensor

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
    "value-underflow": (
        "has an RMS of {value:.3g}; {dtype} blurs values below {limit:.3g}",
        "scale the tensor up, or keep it in a wider dtype",
    ),
    "square-underflow": (
        "has an RMS of {value:.3g}; squares underflow below {limit:.3g}",
        "convert to float32 before squaring",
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


def risk_report(tensors: Sequence[InspectedTensor]) -> Report:
    assessed = [(each.ref, each.risk) for each in tensors if each.risk and each.risk.rows]
    if not assessed:
        yield "risk: there are no floating-point values to assess"
        return
    yield (
        f"{sum(risks.at_risk for _, risks in assessed):,} of {plural(len(assessed), 'tensor')} "
        f"at risk if the last axis is normalised in {assessed[0][1].dtype}"
    )
    for ref, risks in assessed:
        if lines := list(_lines(risks)):
            yield ""
            yield printable(ref)
            yield facts(lines)
    if met := {risk.id for _, risks in assessed for risk in risks.risks}:
        yield ""
        yield facts(("fix", f"{name}: {fix}") for name, (_, fix) in _WORDING.items() if name in met)


def _lines(assessed: Risks) -> Iterator[tuple[str, str]]:
    rows = plural(assessed.rows, "row")
    for risk in assessed.risks:
        does = _WORDING[risk.id][0].format(value=risk.value, limit=risk.limit, dtype=assessed.dtype)
        row = f"row {format_index(risk.row)}" if risk.row else "it"
        yield f"  {risk.id}", f"{risk.rows:,} of {rows}: {row} {does}"
    if assessed.non_finite_rows:
        yield "  not assessed", f"{assessed.non_finite_rows:,} of {rows}: NaN or infinity"
