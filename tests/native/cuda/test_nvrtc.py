"""Every variant compiles with NVRTC, which needs no driver, as CuPy would have it do."""

import re
from functools import cache
from importlib.util import find_spec

import pytest

from tensorop_cli.native.cuda import programs

pytestmark = pytest.mark.skipif(
    find_spec("cupy") is None, reason="needs the cuda12 or cuda13 extra"
)

# What cupy/cuda/compiler.py adds to every kernel's options.
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
FLUSHING_CAST = re.compile(r"cvt\S*\.ftz\S*\.f(32\.f64|64\.f32)")
# A result from the driver's cache would come with no report.
REPORTING = ("--ptxas-options=-v", "--no-cache")
SPILLS = re.compile(r"(\d+) bytes spill stores")
# The most bytes that each may spill on sm_90. native/cuda/README.md says why.
MAY_SPILL = {
    r"backward_boxes_\w+": 384,
    r"RelativePower_\w+": 64,
    "normalise_boxes_f64": 16,
}


@cache
def assembled(source, architecture):
    """The PTX and ptxas's report, once it has been assembled without a warning."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        options = [*programs.OPTIONS, *ADDED_BY_CUPY, *REPORTING, f"-arch=sm_{architecture}"]
        try:
            nvrtc.compileProgram(program, options)
        finally:
            log = nvrtc.getProgramLog(program)
            assert not re.search("warning|error|remark", log, re.IGNORECASE), log
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        return nvrtc.getPTX(program).decode(), log
    finally:
        nvrtc.destroyProgram(program)


def compiled(source, architecture):
    return assembled(source, architecture)[0]


def spilled_bytes(source):
    counts = SPILLS.findall(assembled(source, 90)[1])
    assert counts, "ptxas gave no count"
    return sum(map(int, counts))


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("name", programs.VARIANTS)
def test_variant_compiles_and_fits_its_registers(name, architecture):
    ptx = compiled(programs.source(name), architecture)
    assert f".entry {programs.ENTRY.format(name)}(" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx), "an atomic sum has no fixed order"
    assert not FLUSHING_CAST.search(ptx)
    if re.search("_(rows|boxes|columns)_", name):
        assert re.search(r"ld\.global\S*\.(v4\..32|v2\..64)", ptx), "no 16-byte load"
    if name.startswith(("normalise", "backward")):
        assert re.search(r"st\.global\S*\.(v4\..32|v2\..64)", ptx), "no 16-byte store"
    if architecture == 90:
        allowed = (most for pattern, most in MAY_SPILL.items() if re.fullmatch(pattern, name))
        assert spilled_bytes(programs.source(name)) <= next(allowed, 0)


def test_spills_are_seen_where_a_kernel_has_half_its_registers():
    source = programs.source("normalise_rows_f32")
    assert spilled_bytes(source.replace("bounds__(512, 1)", "bounds__(512, 2)")) > 0


def test_a_plain_cast_would_flush_subnormal_values():
    """Why ptx.cuh and conversion.py exist."""
    assert FLUSHING_CAST.search(compiled("__global__ void f(double* a, float* b) { *a = *b; }", 90))


def test_python_packs_each_field_where_the_compiler_puts_it():
    kinds = {"q": "Index", "d": "double", "Q": "const void*"}
    source = "".join(
        map(programs.file_text, (*programs.HEADERS, "norms.cu", "elementwise.cu", "softmax.cu"))
    )
    for argument in (programs.TILE, programs.LINES, programs.ELEMENTS, programs.SOFTMAX):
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
