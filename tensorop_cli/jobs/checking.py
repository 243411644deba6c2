"""`--check`: opening someone else's outputs, and having them judged."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

from tensorop_cli.check.chain import CheckedLink, ExactStep
from tensorop_cli.check.diagnosis.faults import OpCheck
from tensorop_cli.check.results import Verdict
from tensorop_cli.check.tolerance import Tolerance
from tensorop_cli.check.verdicts import Dump, judge_outputs
from tensorop_cli.core.errors import InputError
from tensorop_cli.core.layout import Layout
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.text import format_list
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.jobs.execution import link_of
from tensorop_cli.jobs.inference import InferredStep
from tensorop_cli.jobs.job import OpJob, open_source, split_check, with_values
from tensorop_cli.jobs.op_result import Checked
from tensorop_cli.jobs.result import Described
from tensorop_cli.ops.step import Step
from tensorop_cli.store.reader import Input, Reader
from tensorop_cli.tensors.memory import MemoryStorage
from tensorop_cli.tensors.tensor import Storage, Tensor

_KEYS_NAMED = 5
_Spec = str | tuple[str, Tensor]


def check_job(
    step: Step,
    inputs: Mapping[str, Tensor],
    dumps: Mapping[str, Tensor],
    settings: Settings,
    tolerance: Tolerance,
) -> OpJob:
    """For tensors in memory. `inputs` are x and the side inputs."""
    sides = dict(inputs)
    x, steps, checks = sides.pop("x"), (step._replace(inputs=sides),), tuple(dumps.items())
    return OpJob(
        step.op.name, x, steps, settings, checks=checks, tolerance=tolerance, checks_only=True
    )


def check_outputs(
    job: OpJob, x: Input, steps: Sequence[InferredStep], reader: Reader, progress: Progress | None
) -> tuple[dict[str, Checked], list[str]]:
    """The verdicts by output, and warnings. A dry run only opens the dumps."""
    warnings: list[str] = []
    opened = _open_dumps(job.checks, list(steps[-1].inference.outputs), reader, warnings)
    if job.dry_run:
        return {}, []
    inputs = (x, *(side for each in steps for side in each.sides.values()))
    wholes = {with_values(source).storage: _whole(source) for source in inputs}
    dumps = {name: Dump(each.ref, with_values(each)) for name, each in opened.items()}
    with Runtime(job.settings.on_host(), progress=progress) as runtime:
        verdicts = _verdicts(job, with_values(x), steps, dumps, runtime, wholes)
    empty = [n for n, each in dumps.items() if verdicts[n].match and not each.tensor.layout.size]
    if len(empty) == len(dumps):
        raise InputError(
            f"{format_list(empty)} {'hold' if empty[1:] else 'holds'} no values, "
            "so there is nothing to check",
            "Give the kernel an input that is not empty.",
        )
    warnings += [f"{name} is empty, so only its shape was checked" for name in empty]
    warnings += [text for each in opened.values() for text in each.warnings]
    warnings += [text for verdict in verdicts.values() for text in verdict.warnings]
    return {name: Checked(Described.of(opened[name]), verdicts[name]) for name in opened}, warnings


def _verdicts(
    job: OpJob,
    x: Tensor,
    steps: Sequence[InferredStep],
    dumps: Mapping[str, Dump],
    runtime: Runtime,
    wholes: Mapping[Storage, Layout],
) -> dict[str, Verdict]:
    """Steps that are formulas have a checker of their own. Both take and give an exact x."""
    links, slack, start, last = list(map(checked_link, steps)), None, 0, None
    for number, (_, _, inference) in enumerate(steps):
        if inference.applied is None:
            continue
        from tensorop_cli.ops.formulas.check import judging, recording, verdicts

        _, x, slack, _ = _exact_steps(links[start : number + 1], x, slack, runtime)[-1]
        recorded = recording.RecordedFormula(
            inference.applied, {"x": x, **links[number].link.sides}, slack
        )
        last = partial(
            verdicts.judge_formula, recorded, job.tolerance, runtime, wholes, job.explains
        )
        if (start := number + 1) == len(steps):
            return last({name: each.tensor for name, each in dumps.items()})
        x, slack = judging.exact_output(recorded, runtime)
    rest = links[start:]
    found = judge_outputs(x, rest, dumps, job.tolerance, runtime, wholes, job.explains, slack)
    (name, outer), *_ = found.items()
    if last is None or outer.problem or any(each.link.work or each.converts for each in rest):
        return found
    # Only layout steps follow, so the formula has the causes, and the tests of many values at once.
    got = dumps[name].tensor
    for step in reversed(_exact_steps(rest, x, None, runtime)):
        got = step.undo(got)
    (inner,) = last({steps[start - 1].step.op.outputs[0]: got}).values()
    if inner.match:
        return found
    place = f"in step {start} ({links[start - 1].name}), "
    causes = [each._replace(evidence=place + each.evidence) for each in inner.causes]
    return {name: (inner if outer.match else outer)._replace(causes=causes)}


def _exact_steps(
    links: Sequence[CheckedLink], x: Tensor, slack: Tensor | None, runtime: Runtime
) -> list[ExactStep]:
    return list(
        accumulate(links[1:], ExactStep.then, initial=ExactStep(links[0], x, slack, runtime))
    )


def checked_link(each: InferredStep) -> CheckedLink:
    op = (each.inference.check or OpCheck)()
    return CheckedLink(each.step.op.name, link_of(each), op, each.step.out_dtype is not None)


def _whole(source: Input) -> Layout:
    """All that its storage holds, of which it may be a slice."""
    storage, layout = with_values(source)
    if isinstance(storage, MemoryStorage):
        return Layout.dense(layout.dtype, storage.elements.shape)
    return (source.entry.layout or layout if source.entry else layout)._replace(dtype=layout.dtype)


def _open_dumps(
    specs: Sequence[_Spec], names: list[str], reader: Reader, warnings: list[str]
) -> dict[str, Input]:
    dumps: dict[str, Input] = {}
    for spec in specs:
        for name, dump in _opened(spec, names, reader, warnings).items():
            if name in dumps:
                raise InputError(
                    f"--check gives {name} twice: {dumps[name].ref} and {dump.ref}",
                    f"Name each output, as in --check {names[-1]}=FILE.",
                )
            dumps[name] = dump
    return {name: dumps[name] for name in names if name in dumps}


def _opened(spec: _Spec, names: list[str], reader: Reader, warnings: list[str]) -> dict[str, Input]:
    """As with `-o`, a tensor is the main output, and a container holds outputs by name."""
    if not isinstance(spec, str):
        return {spec[0]: open_source(spec[1], spec[0], reader)}
    name, ref = split_check(spec, names)
    listing = reader.listing(ref)
    entries = {e.key.removeprefix(listing.group): e for e in listing.entries} if listing else {}
    held = [each for each in ([name] if name else names) if each in entries]
    if listing and held:
        if not name and (others := [key for key in entries if key not in names]):
            more = f" and {len(others) - _KEYS_NAMED:,} more" * (len(others) > _KEYS_NAMED)
            warnings.append(
                f"of {ref}, {', '.join(others[:_KEYS_NAMED])}{more} went unchecked: "
                f"the outputs are named {format_list(names)}"
            )
        return {each: listing.open(entries[each]) for each in held}
    return {name or names[0]: reader.open(ref)}
