"""What the pieces of work in one job share: device, budget, scratch space and measurements."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack

from tensorop_cli.core.dtypes import DType
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.progress import Progress
from tensorop_cli.engine.backends.choice import open_backend
from tensorop_cli.engine.backends.host import HostWorkspace
from tensorop_cli.engine.backends.interface import Workspace
from tensorop_cli.engine.executors.threads import Executor, ThreadExecutor
from tensorop_cli.engine.plan import BUDGET_SHARES, Plan
from tensorop_cli.engine.settings import DEFAULT_MEMORY, Settings
from tensorop_cli.engine.work import Work
from tensorop_cli.native.device import Device
from tensorop_cli.tensors.memory import empty_tensor
from tensorop_cli.tensors.scratch import Scratch
from tensorop_cli.tensors.tensor import Tensor

_NO_BUDGET = 1 << 62


class Runtime(ExitStack):
    """With `in_memory`, tensors are held on the device. A dry run makes plans and nothing else."""

    def __init__(
        self,
        settings: Settings,
        *,
        in_memory: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.backend = open_backend(settings, in_memory)
        self.in_memory = in_memory
        self.dry_run = dry_run
        self.progress = progress
        self.plans: list[Plan] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """By phase, as a mean over the workers."""
        self.bytes: Counter[str] = Counter()
        self.kernels: Counter[str] = Counter()
        """How many tiles of arithmetic each kernel ran."""
        self.warnings: dict[str, None] = {}
        self.remote: Callable[[Plan], Executor] | None = None
        """Makes the executors, if the tiles are to run on other machines."""
        self._scratch = self.enter_context(Scratch(settings.memory // BUDGET_SHARES))

    def scratch(self, dtype: DType, shape: Shape) -> Tensor:
        if self.dry_run:
            return empty_tensor(dtype, ()).view(Layout.dense(dtype, shape))
        if self.in_memory:
            return self.backend.empty(dtype, shape)
        return self._scratch.tensor(dtype, shape)

    def executor(self, work: Work, plan: Plan, far_output: bool) -> Executor:
        if self.remote is not None:
            return self.remote(plan)
        return ThreadExecutor(self.backend, work, plan.workers, far_output)

    def between_tiles(self) -> Workspace:
        """Where the merged results of tiles are finished."""
        return HostWorkspace(Device())


def resident_runtime(settings: Settings) -> Runtime:
    """For tensors that are held on the backend's device."""
    if settings.backend == "cupy":
        # One stream takes all the work. The default budget is for streaming: here it would
        # only cut one launch into many.
        memory = _NO_BUDGET if settings.memory == DEFAULT_MEMORY else settings.memory
        settings = settings._replace(threads=1, memory=memory)
    return Runtime(settings, in_memory=True)
