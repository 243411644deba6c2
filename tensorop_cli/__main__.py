"""Starts the command, after two settings that must come before the imports."""

import gc
import os
import sys
from typing import NoReturn


def start() -> NoReturn:
    # Imports and long listings make many objects that stay, and few cycles.
    gc.set_threshold(100_000)
    # Nothing here multiplies matrices, and BLAS's idle threads spin on the workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from tensorop_cli.cli.main import main

    try:
        main()
    finally:
        # Spares the interpreter a last collection. HDF5 crashes at exit if that leaves it handles.
        if "h5py" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    start()
