"""Running an inferred job from its input files to its output files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from tensorop_cli.core.layout import Shape
from tensorop_cli.core.text import plural
from tensorop_cli.core.version import VERSION
from tensorop_cli.engine.job import Inferred, Outcome
from tensorop_cli.engine.pipeline import Link, dense_outputs, run_chain
from tensorop_cli.engine.plan import Plan
from tensorop_cli.engine.record import effective_params, strict
from tensorop_cli.engine.run import Destination
from tensorop_cli.engine.runtime import Progress, Runtime
from tensorop_cli.store.parcels import Outbox
from tensorop_cli.store.tensor import Tensor
from tensorop_cli.store.transaction import Transaction

if TYPE_CHECKING:
    from tensorop_cli.engine.cluster import Cluster


def execute(inferred: Inferred, progress: Progress | None, outbox: Outbox | None = None) -> Outcome:
    job, x = inferred.job, inferred.x.tensor
    assert x is not None
    timing: dict[str, object] = {}
    with (
        Runtime(job.settings, dry_run=job.dry_run, progress=progress) as runtime,
        _transaction(inferred, outbox) as transaction,
        ExitStack() as leaving,
    ):
        warnings = transaction.check()
        cluster = None
        if job.settings.scheduler is not None and not job.dry_run:
            cluster = leaving.enter_context(_on_a_cluster(inferred, transaction, runtime))
        outputs = _destinations(inferred, transaction)
        for each in () if job.dry_run else inferred.inputs:
            assert each.tensor is not None
            each.tensor.storage.fetch()
        if job.repeat and not job.dry_run:
            from tensorop_cli.engine.repeat import time_chain

            repeats = time_chain(x, links_of(inferred), outputs, job.repeat, runtime)
            timing["repeat"] = repeats._asdict()
        else:
            run_chain(x, links_of(inferred), outputs, runtime)
        if inferred.targets and not job.dry_run:
            start = perf_counter()
            transaction.commit()
            runtime.seconds["write"] += perf_counter() - start

    phases = {"read": 0.0, "compute": 0.0, "write": 0.0} | runtime.seconds
    timing = {f"{phase}_s": seconds for phase, seconds in phases.items()} | timing
    timing |= {"read_bytes": runtime.bytes["read"], "write_bytes": runtime.bytes["write"]}
    timing["compute_bytes"] = runtime.bytes["compute"]
    if "transfer" in runtime.seconds:
        timing["transfer_bytes"] = runtime.bytes["read"] + runtime.bytes["write"]
    kernel, notices = kernel_used(runtime)
    plans = [_plan_record(plan, cluster) for plan in runtime.plans]
    where = {"scheduler": cluster.address, "workers": cluster.workers} if cluster else None
    return Outcome(kernel, plans, timing, [*notices, *warnings, *runtime.warnings], where)


def links_of(inferred: Inferred) -> list[Link]:
    return [
        Link(
            each.inference, {name: side.tensor for name, side in each.sides.items() if side.tensor}
        )
        for each in inferred.steps
    ]


def kernel_used(runtime: Runtime) -> tuple[str, list[str]]:
    """The kernel that did the arithmetic, and what the user should know of that."""
    chosen, tiles = runtime.backend.kernel, runtime.kernels
    notices = list(runtime.backend.notices)
    if tiles and not tiles[chosen]:
        # Array code took every tile, or a cluster's CPUs are not like this one.
        chosen = max(tiles, key=lambda kernel: (kernel != "array", tiles[kernel]))
    if chosen != "array" and tiles["array"]:
        notices.append(
            f"{plural(tiles['array'], 'tile')} of {tiles.total():,} ran on the array kernel, "
            f"which takes what {chosen} does not"
        )
    return chosen, notices


@contextmanager
def _on_a_cluster(
    inferred: Inferred, transaction: Transaction, runtime: Runtime
) -> Iterator["Cluster"]:
    from tensorop_cli.engine.cluster import open_cluster
    from tensorop_cli.engine.dask_executor import DaskExecutor, shared_inputs

    settings, shared = runtime.settings, shared_inputs(inferred.inputs)
    assert settings.scheduler is not None
    with open_cluster(settings.scheduler, settings.threads) as cluster:
        cluster.check_inputs(each.path for each in shared.values())
        cluster.check_outputs(transaction.shared_markers())
        runtime.remote = partial(DaskExecutor, cluster, shared, settings)
        yield cluster


def _transaction(inferred: Inferred, outbox: Outbox | None) -> Transaction:
    job, layouts = inferred.job, dense_outputs(inferred.steps[-1].inference)
    params = strict(effective_params(inferred))
    return Transaction(
        [(target, layouts[target.name]) for target in inferred.targets],
        force=job.force,
        in_place=job.in_place,
        compress=job.compress,
        provenance={"op": job.command, "params": params, "version": VERSION},
        stagings=outbox,
    )


def _destinations(inferred: Inferred, transaction: Transaction) -> dict[str, Destination]:
    def destination(name: str) -> Destination:
        def create(tile: Shape | None) -> list[Tensor]:
            return [
                transaction.create(each, tile) for each in inferred.targets if each.name == name
            ]

        return Destination(layouts[name].dtype, layouts[name].shape, create)

    layouts = dense_outputs(inferred.steps[-1].inference)
    return {target.name: destination(target.name) for target in inferred.targets}


def _plan_record(plan: Plan, cluster: "Cluster | None") -> dict[str, object]:
    return {
        "shape": plan.domain,
        "tile": plan.tile,
        "tiles": plan.tiles,
        "passes": len(plan.passes),
        "workers": min(cluster.threads, plan.tiles) if cluster else plan.workers,
        "memory_bytes": plan.memory,
    }
