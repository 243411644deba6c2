"""Planning, running and committing inferred steps, with their outputs in files."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.progress import Progress
from tensorop_cli.core.records import as_record
from tensorop_cli.core.text import plural
from tensorop_cli.core.version import VERSION
from tensorop_cli.engine.chain import Link, run_chain
from tensorop_cli.engine.run_work import Destination
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.formats.base.format import Target
from tensorop_cli.jobs.inference import InferredStep
from tensorop_cli.jobs.job import OpJob, with_values
from tensorop_cli.jobs.op_result import ClusterSummary, Outcome, PlanSummary
from tensorop_cli.store.reader import Input
from tensorop_cli.store.transaction import PendingOutputs, Transaction
from tensorop_cli.tensors.tensor import Tensor

if TYPE_CHECKING:
    from tensorop_cli.engine.executors.cluster import Cluster

_MOST_BYTES_TIMED = 16 << 20


def link_of(each: InferredStep) -> Link:
    inference, outputs = each.inference, {}
    for name, layout in inference.outputs.items():
        assert isinstance(layout, Layout), "only resolved steps run"
        outputs[name] = Layout.dense(layout.dtype, layout.shape)
    sides = {name: side.tensor for name, side in each.sides.items() if side.tensor}
    return Link(outputs, sides, inference.work and inference.work(), inference.view)


class Execution(ExitStack):
    """Leaving it without `commit` changes no file."""

    def __init__(self, job: OpJob, x: Input, steps: Sequence[InferredStep]) -> None:
        super().__init__()
        assert x.tensor is not None
        self._job, self._x, self._steps = job, x.tensor, steps
        self._inputs = [x, *(side for each in steps for side in each.sides.values())]
        self._links = list(map(link_of, steps))
        self._destinations: dict[str, Destination] = {}
        self._warnings: list[str] = []
        self._repeats: list[float] = []
        self._runtime: Runtime | None = None
        self._transaction: Transaction | None = None
        self._cluster: Cluster | None = None

    def plan(
        self, targets: Sequence[Target], progress: Progress | None, pending: PendingOutputs | None
    ) -> None:
        """Settles where the work runs and where its outputs go. Each step then picks its tile."""
        job = self._job
        # A check has read the input already. To compute results and drop them would only time that.
        is_idle = bool(job.checks) and not (targets or job.repeat or job.settings.scheduler)
        is_idle &= job.settings.backend == "numpy" and self._x.layout.nbytes > _MOST_BYTES_TIMED
        runtime = Runtime(job.settings, dry_run=job.dry_run or is_idle, progress=progress)
        self._runtime, layouts = self.enter_context(runtime), self._links[-1].outputs
        params = [{"op": each.step.op.name, **each.params} for each in self._steps]
        params_used = {"steps": params} if job.is_chain else self._steps[0].params
        transaction = Transaction(
            [(target, layouts[target.name]) for target in targets],
            force=job.force,
            in_place=job.in_place,
            compress=job.compress,
            provenance={"op": job.command, "params": as_record(params_used), "version": VERSION},
            stagings=pending,
        )
        self._warnings = self.enter_context(transaction).check()
        self._transaction = transaction if targets else None
        if job.settings.scheduler is not None and not job.dry_run:
            self._join_cluster(job.settings.scheduler, transaction, runtime)

        def create(name: str, tile: Shape | None) -> list[Tensor]:
            return [transaction.create(each, tile) for each in targets if each.name == name]

        for name in (target.name for target in targets):
            dtype, shape, *_ = layouts[name]
            self._destinations[name] = Destination(dtype, shape, partial(create, name))

    def run(self) -> None:
        job, runtime = self._job, self._runtime
        assert runtime is not None
        for each in () if job.dry_run else self._inputs:
            with_values(each)
        if job.repeat and not job.dry_run:
            from tensorop_cli.engine.repeat import time_chain

            self._repeats = time_chain(
                self._x, self._links, self._destinations, job.repeat, runtime
            )
        else:
            run_chain(self._x, self._links, self._destinations, runtime)

    def commit(self) -> None:
        if self._transaction and self._runtime and not self._job.dry_run:
            start = perf_counter()
            self._transaction.commit()
            self._runtime.seconds["write"] += perf_counter() - start

    def outcome(self) -> Outcome:
        runtime, cluster = self._runtime, self._cluster
        assert runtime is not None
        moved = {phase: runtime.bytes[phase] for phase in ("read", "write", "compute")}
        if "transfer" in runtime.seconds:
            moved["transfer"] = moved["read"] + moved["write"]
        plans = [
            PlanSummary(
                plan.domain,
                plan.tile,
                plan.tiles,
                len(plan.passes),
                min(cluster.threads, plan.tiles) if cluster else plan.workers,
                plan.memory,
            )
            for plan in runtime.plans
        ]
        kernel, notices = _kernel_used(runtime)
        if {bool(link.work.code) for link in self._links if link.work} == {True}:
            kernel = "array"
        where = ClusterSummary(cluster.address, cluster.workers) if cluster else None
        warnings = [*notices, *self._warnings, *runtime.warnings]
        return Outcome(kernel, plans, runtime.seconds, moved, self._repeats, where, warnings)

    def _join_cluster(self, address: str, transaction: Transaction, runtime: Runtime) -> None:
        from tensorop_cli.engine.executors.cluster import open_cluster
        from tensorop_cli.engine.executors.dask import DaskExecutor, shared_inputs

        settings, shared = runtime.settings, shared_inputs(self._inputs)
        cluster = self._cluster = self.enter_context(open_cluster(address, settings.threads))
        cluster.check_inputs(each.path for each in shared.values())
        cluster.check_outputs(transaction.shared_markers())
        runtime.remote = partial(DaskExecutor, cluster, shared, settings)


def _kernel_used(runtime: Runtime) -> tuple[str, list[str]]:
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
