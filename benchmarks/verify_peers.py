"""Runs `verify` on other projects' kernels: `verify_peers.py torch|jax|liger [OP...]`.

Liger-Kernel's run in Triton's interpreter, and need `pip install --no-deps triton liger-kernel`.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from framework_kernels import jax_kernels, torch_kernels, with_gradients

from tensorop_cli.testing import verify

# The interpreter takes milliseconds for each row.
MOST_ROWS_INTERPRETED = 100


def liger_kernels():
    os.environ["TRITON_INTERPRET"] = "1"
    import torch
    import triton.language as tl
    from liger_kernel.ops import group_norm, layer_norm, rms_norm

    # The interpreter has no libdevice, and patches `tl` only when a kernel runs.
    for module in (group_norm, layer_norm, rms_norm):
        module.rsqrt = lambda x: tl.rsqrt(x)

    def few(x):
        if x.dim() > 1 and len(x) > MOST_ROWS_INTERPRETED:
            raise NotImplementedError("too many rows for the interpreter")
        return x

    def layernorm(x, weight, bias, eps):
        return layer_norm.LigerLayerNormFunction.apply(few(x), weight, bias, eps)

    def rmsnorm(x, weight, eps):
        return rms_norm.LigerRMSNormFunction.apply(few(x), weight, eps)

    def groupnorm(x, weight, bias, groups, eps):
        function = group_norm.LigerGroupNormFunction
        return function.apply(few(x), weight, bias, x.shape[1], groups, eps)

    def layernorm_backward(x, dy, weight, eps):
        bias = torch.zeros_like(weight)
        return with_gradients(lambda *given: layernorm(*given, eps), x, dy, weight, bias)

    def rmsnorm_backward(x, dy, weight, eps):
        return with_gradients(lambda *given: rmsnorm(*given, eps), x, dy, weight)

    def groupnorm_backward(x, dy, weight, groups, eps):
        bias = torch.zeros_like(weight)
        return with_gradients(lambda *given: groupnorm(*given, groups, eps), x, dy, weight, bias)

    kernels = (
        layernorm,
        rmsnorm,
        groupnorm,
        layernorm_backward,
        rmsnorm_backward,
        groupnorm_backward,
    )
    return {each.__name__.replace("_", "-"): each for each in kernels}


PEERS = {
    "torch": (torch_kernels, {"framework": "torch", "declines": ValueError}),
    "jax": (jax_kernels, {"framework": "jax"}),
    "liger": (liger_kernels, {"framework": "torch", "dtypes": ["f32", "f16"]}),
}


def main(peer, *ops):
    load, keywords = PEERS[peer]
    kernels = load()
    for op in ops or kernels:
        print(verify(op, kernels[op], **keywords), end="\n\n\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
