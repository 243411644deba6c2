"""A harness that passed every kernel would prove nothing."""

import struct

import numpy as np
import pytest
from cuda_harness import Harness, KernelFault

THREADS = 64
FAULTY = {
    "a race in shared": "slots[t] = t; a.out[t] = slots[t / 2];",
    "never written": "a.out[t] = slots[t];",
    "out of bounds in shared": "slots[t + 1] = t;",
    "out of bounds in global": "a.out[t + 1] = t;",
    "misaligned": "if (t == 0) *(Wide*)(a.out + 1) = Wide{};",
    "missed a barrier": "if (t < 32) __syncthreads();",
    "diverged": "if (t % 2) a.out[t] = __shfl_xor_sync(~0u, t, 1);",
}
SOUND = "slots[t] = __shfl_xor_sync(~0u, t, 1); __syncthreads(); a.out[t] = slots[63 - t];"


@pytest.fixture(scope="module")
def run(build_folder):
    names = {body: f"kernel_{number}" for number, body in enumerate((*FAULTY.values(), SOUND))}
    source = "struct A { double* out; }; struct alignas(16) Wide { double a, b; };"
    for body, name in names.items():
        source += f"void {name}(A a) {{ int t = threadIdx.x; "
        source += f"auto slots = (double*)shared_memory(); {body} }}"
    harness = Harness(source, names.values(), build_folder)

    def launch(body):
        out = np.zeros(THREADS)
        argument = struct.pack("Q", out.ctypes.data)
        harness.launch(
            names[body], 1, THREADS, out.nbytes, argument, [(out.ctypes.data, out.nbytes)]
        )
        return out

    return launch


@pytest.mark.parametrize("fault", FAULTY)
def test_fault_is_named_and_the_next_launch_is_unharmed(run, fault):
    with pytest.raises(KernelFault, match=fault):
        run(FAULTY[fault])
    assert run(SOUND).tolist() == [(63 - thread) ^ 1 for thread in range(THREADS)]
