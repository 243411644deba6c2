"""Builds CUDA C++ for the CPU, and launches it there. harness/runtime.cpp says what is checked."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

from tensorop_cli.native.cuda import programs

FOLDER = Path(__file__).parent / "harness"
COMMON = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", f"-I{FOLDER}"]
CHECKED = ["-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0"]
AS_ON_A_GPU = ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]


class KernelFault(AssertionError):
    pass


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "argument", "ranges")),
        *(
            (name, ctypes.c_uint)
            for name in ("size", "range_count", "first_block", "blocks", "threads", "shared_bytes")
        ),
    )


def product_source():
    """Every variant, from the files that NVRTC gets. Only ptx.cuh is left out."""
    names = [*programs.HEADERS, *(variant.file for variant in programs.VARIANTS.values())]
    texts = [programs.file_text(name) for name in dict.fromkeys(names) if name != "ptx.cuh"]
    return "".join([*texts, *map(programs.entry_point, programs.VARIANTS)])


class Harness:
    """`kernels` names the entry points of `source`, each of which takes one struct by value."""

    def __init__(self, source, kernels, folder):
        exported = 'extern "C" __attribute__((visibility("default")))'
        text = f'#include "cuda.h"\n{source}\ntemplate <class A> A taken_by(void (*)(A));\n'
        for name in kernels:
            argument = f"decltype(taken_by({name}))"
            text += f"{exported} void run_{name}(const void* a) {{ {name}(*({argument}*)a); }}\n"
            text += f"{exported} const int size_{name} = sizeof({argument});\n"
        # PyDLL keeps the GIL, since the harness runs one launch at a time.
        self._library = ctypes.PyDLL(_built(text, folder))
        self._library.launch.restype = ctypes.c_char_p

    def launch(self, name, blocks, threads, shared_bytes, argument, allocations, first_block=0):
        """`argument` is bytes; `allocations` are the (address, size) that it may touch."""
        size = ctypes.c_int.in_dll(self._library, f"size_{name}").value
        assert len(argument) == size, f"{name} takes {size} bytes, not {len(argument)}"
        ranges = (ctypes.c_size_t * (2 * len(allocations)))(*sum(allocations, ()))
        pointers = getattr(self._library, f"run_{name}"), argument, ranges
        launch = _Launch(
            *(ctypes.cast(each, ctypes.c_void_p) for each in pointers),
            *(size, len(allocations), first_block, blocks, threads, shared_bytes),
        )
        if fault := self._library.launch(ctypes.byref(launch)):
            raise KernelFault(f"{name}: {fault.decode()}")


def _built(text, folder):
    inputs = [text, *(path.read_text() for path in (*sorted(FOLDER.iterdir()), Path(__file__)))]
    library = folder / f"{hashlib.sha256(''.join(inputs).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        # Test processes may build side by side.
        compiled, linked = (library.with_suffix(f".{os.getpid()}.{end}") for end in ("o", "so"))
        kernels = [*COMMON, "-O1", *CHECKED, *AS_ON_A_GPU, "-c", "-xc++", "-", "-o", compiled]
        subprocess.run(kernels, input=text, text=True, check=True)
        runtime = [*COMMON, "-O2", "-shared", FOLDER / "runtime.cpp", compiled, "-o", linked]
        subprocess.run([*runtime, "-Wl,-z,defs"], check=True)
        compiled.unlink()
        linked.rename(library)
    return str(library)
