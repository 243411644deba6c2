"""The engine owns the threads. BLAS's own would crowd them, and would change a product's bits."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from tensorop_cli.engine.work import Work


def one_blas_thread(work: Work) -> AbstractContextManager[Any]:
    """Some libraries have a limit for each thread, and others one that only the first may change.

    So the thread that starts the workers takes it, and then each worker does.
    """
    limit: AbstractContextManager[Any] = (
        _libraries().limit(limits=1) if work.code else nullcontext()
    )
    return limit


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
