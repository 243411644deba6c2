"""Builds the CPU kernels once for each instruction set. All else is in pyproject.toml."""

import os
import platform
from glob import glob

from setuptools import Extension, setup

SOURCES = "tensorop_cli/native/cpu/src"

# No contraction and no fast-math: the exact sums depend on each rounding being the one written.
COMMON_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fno-rtti",
    "-pthread",
    "-fvisibility=hidden",
    "-Wno-uninitialized",  # GCC 12 warns about its own intrinsics.
    "-Wno-maybe-uninitialized",
    *os.environ.get("TENSOROP_CXXFLAGS", "").split(),  # Last, so that they win. For sanitizers.
]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mbmi2"]

builds = {"portable": []}
if platform.machine() == "x86_64":
    builds["avx2"] = AVX2_FLAGS
    builds["avx512"] = [*AVX2_FLAGS, *AVX512_FLAGS, "-mprefer-vector-width=512"]

setup(
    ext_modules=[
        Extension(
            f"tensorop_cli.native.cpu._{name}",
            sources=[f"{SOURCES}/{name}.cpp"],
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=COMMON_FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,  # They are loaded with ctypes, and use no Python API at all.
            optional=True,  # Without a compiler, the array kernels take over.
        )
        for name, flags in builds.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": 3}},
)
