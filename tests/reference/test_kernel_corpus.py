"""Sound kernels pass, and faulty ones are given their cause and its line."""

import pytest

from tensorop_cli.testing import assert_correct, check

pytest.importorskip("torch")
from reference_kernels import BF16, DTYPES, F32, PROBLEMS, inputs_for

SOUND = [(name, kernel) for name, each in PROBLEMS.items() for kernel in each.sound]
FAULTY = [(name, kernel) for name, each in PROBLEMS.items() for kernel in each.faulty]


@pytest.mark.parametrize(("name", "kernel"), SOUND)
def test_a_sound_kernel_passes(name, kernel):
    for dtype in DTYPES:
        tensors, arrays = inputs_for(name, dtype)
        assert_correct(
            PROBLEMS[name].reference, *arrays, got=PROBLEMS[name].sound[kernel](*tensors)
        )


@pytest.mark.parametrize(("name", "fault"), FAULTY)
def test_a_fault_is_named_with_its_line(name, fault):
    kernel, cause, text = PROBLEMS[name].faulty[fault]
    # Half of the faults in each dtype. Scaling q early is no fault in float32.
    dtype = F32 if FAULTY.index((name, fault)) % 2 and fault != "scale_on_q" else BF16
    tensors, arrays = inputs_for(name, dtype)
    report = check(PROBLEMS[name].reference, *arrays, got=kernel(*tensors))
    assert [each.id for each in report.causes] == [cause], str(report)
    assert text in report.causes[0].source.text
