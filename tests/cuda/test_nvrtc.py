"""Every variant compiles with NVRTC, which needs no driver, as CuPy would have it do."""

import re
import sys

import pytest

from tensorop_cli.kernels.cuda import programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CuPy is tested on Linux only")

# What cupy/cuda/compiler.py adds to every kernel's options.
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
FLUSHING_CAST = re.compile(r"cvt\S*\.ftz\S*\.f(32\.f64|64\.f32)")


def compiled(source, architecture):
    """The PTX, once it has been assembled without a warning."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        options = [*programs.OPTIONS, *ADDED_BY_CUPY, f"-arch=sm_{architecture}"]
        try:
            nvrtc.compileProgram(program, options)
        finally:
            assert not nvrtc.getProgramLog(program).strip("\0 \n")
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        return nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("name", programs.VARIANTS)
def test_variant_compiles(name, architecture):
    ptx = compiled(programs.source(name), architecture)
    assert f".entry {programs.ENTRY.format(name)}(" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx), "an atomic sum has no fixed order"
    assert not FLUSHING_CAST.search(ptx)
    if re.search("_(rows|boxes|columns)_", name):
        assert re.search(r"ld\.global\S*\.(v4\..32|v2\..64)", ptx), "no 16-byte load"
    if name.startswith(("normalise", "backward")):
        assert re.search(r"st\.global\S*\.(v4\..32|v2\..64)", ptx), "no 16-byte store"


def test_a_plain_cast_would_flush_subnormal_values():
    """Why ptx.cuh and conversion.py exist."""
    assert FLUSHING_CAST.search(compiled("__global__ void f(double* a, float* b) { *a = *b; }", 90))


def test_python_packs_each_field_where_the_compiler_puts_it():
    kinds = {"q": "Index", "d": "double", "Q": "const void*"}
    source = "".join(map(programs.file_text, (*programs.HEADERS, "norms.cu", "elementwise.cu")))
    for argument in (programs.TILE, programs.LINES, programs.ELEMENTS):
        fields = argument.fields
        # Braces refuse to narrow, so this compiles only if every field has its kind.
        copies = "".join(
            f"{{ {kinds[code]} value{{a.{name}}}; out[{place}] = *(const Index*)&value; }}"
            for place, (name, code) in enumerate(fields.items())
        )
        kernel = f"__global__ void f(const {argument.name} a, volatile Index* out) {{ {copies} }}"
        size = f"static_assert(sizeof({argument.name}) == {8 * len(fields)});"
        ptx = compiled(source + kernel + size, 90)
        loads = re.findall(r"ld\.param\.\w64\s+(%\w+), \[\w+_param_0(?:\+(\d+))?\]", ptx)
        offsets = {register: int(offset or 0) for register, offset in loads}
        stores = re.findall(r"st\.volatile\.global\.\w64\s+\[%\w+(?:\+(\d+))?\], (%\w+)", ptx)
        assert [offsets[register] for _, register in stores] == list(range(0, 8 * len(fields), 8))
