"""Other libraries' kernels, each with the reference that a test would give it."""

import math
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper
from reference_kernels import BF16, DTYPES, PROBLEMS, Draw, as_numpy, flash, inputs_for, tensor_core

SAMPLES = Path(__file__).parents[1] / "samples" / "distilgpt2.h5"
COMPILED = ("causal_attention", "rope", "swiglu", "gelu_by_hand", "cross_entropy", "layer_norm")


def widely(function):
    """In float32, and rounded at the end."""
    return lambda *inputs: function(*(each.float() for each in inputs)).to(inputs[0].dtype)


def attention(q, k, v):
    s = q @ k.mT / math.sqrt(q.shape[-1])
    return (
        s.masked_fill(~torch.ones(s.shape[-2:], dtype=torch.bool).tril(), -math.inf).softmax(-1) @ v
    )


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


def jax_attention(*inputs):
    return jax.nn.dot_product_attention(
        *(t.swapaxes(1, 2) for t in inputs), is_causal=True
    ).swapaxes(1, 2)


ROWS, HEADS = [(24, 700)], [(2, 3, 100, 48)] * 3
# The shapes, the reference, JAX's kernel, and ONNX's node with its attributes.
OPS = {
    "attention": (HEADS, widely(attention), jax_attention, ("Attention", {"is_causal": 1})),
    "matmul": ([(30, 1500), (1500, 50)], widely(torch.matmul), jnp.matmul, ("MatMul", {})),
    "softmax": (ROWS, widely(lambda x: x.softmax(-1)), jax.nn.softmax, ("Softmax", {})),
    "log_softmax": (
        ROWS,
        widely(lambda x: x.log_softmax(-1)),
        jax.nn.log_softmax,
        ("LogSoftmax", {}),
    ),
    "logsumexp": (ROWS, widely(lambda x: x.logsumexp(-1)), lambda x: jax.nn.logsumexp(x, -1), None),
    "gelu": (ROWS, widely(F.gelu), lambda x: jax.nn.gelu(x, False), ("Gelu", {})),
    "tanh gelu": (
        ROWS,
        widely(lambda x: F.gelu(x, approximate="tanh")),
        jax.nn.gelu,
        ("Gelu", {"approximate": "tanh"}),
    ),
    "silu": (ROWS, widely(F.silu), jax.nn.silu, None),
    "sigmoid": (ROWS, widely(torch.sigmoid), jax.nn.sigmoid, ("Sigmoid", {})),
    "softplus": (ROWS, widely(F.softplus), jax.nn.softplus, ("Softplus", {})),
    "layer norm": ([*ROWS, (700,), (700,)], widely(layer_norm), None, ("LayerNormalization", {})),
    "convolution": (
        [(2, 16, 12, 12), (8, 16, 3, 3)],
        widely(F.conv2d),
        lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"),
        ("Conv", {}),
    ),
}


def onnx_kernel(op, attributes, arrays):
    kind, names = (
        helper.np_dtype_to_tensor_dtype(arrays[0].dtype),
        [f"in{n}" for n in range(len(arrays))],
    )
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, kind, a.shape)
            for n, a in zip(names, arrays, strict=True)
        ],
        [helper.make_tensor_value_info("y", kind, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return torch.from_numpy(session.run(None, dict(zip(names, arrays, strict=True)))[0])


def from_jax(array):
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))


def on_real_activations(dtype, seed):
    """DistilGPT2's residual stream, whose first token has a value of 1,695."""
    with h5py.File(SAMPLES) as file:
        x, w, b = (
            torch.from_numpy(file[f"block{3 * (seed % 2)}/{key}"][()]).to(dtype)
            for key in ("x", "weight", "bias")
        )
    weight = Draw(dtype, seed)(768, 192, scale=0.05)
    heads = [
        each.unflatten(-1, (2, 32)).transpose(1, 2)
        for each in (layer_norm(x, w, b) @ weight * 3).chunk(3, -1)
    ]
    yield "layer norm", OPS["layer norm"][1], (x, w, b), layer_norm(x, w, b)
    yield "matmul", OPS["matmul"][1], (x, weight), x @ weight
    if dtype != torch.float32:
        yield "tensor core", OPS["matmul"][1], (x[0], weight), tensor_core(x[0], weight)
    yield "sdpa", OPS["attention"][1], heads, F.scaled_dot_product_attention(*heads, is_causal=True)
    yield "flash", OPS["attention"][1], heads, flash(*heads, block=16)
    for name, kernel in {
        "gelu": F.gelu,
        "silu": F.silu,
        "softmax": lambda t: t.softmax(-1),
    }.items():
        yield name, OPS[name][1], (x,), kernel(x)


def peer_kernels(seeds):
    """Each is a group, a name, a reference, its inputs and the kernel's output."""
    for dtype in DTYPES:
        for seed in range(seeds):
            for name, (shapes, reference, in_jax, node) in OPS.items():
                draw, label = Draw(dtype, seed, outliers=seed % 3 == 2), f"{name} {dtype} {seed}"
                inputs = [draw(*shape, scale=1 + seed % 2) for shape in shapes]
                # On a CPU, JAX has no float16 attention.
                if in_jax and (name, dtype) != ("attention", torch.float16):
                    got = jax.jit(in_jax)(*map(as_numpy, inputs))
                    yield "JAX", label, reference, inputs, from_jax(got)
                if node and dtype != BF16:
                    yield (
                        "ONNX Runtime",
                        label,
                        reference,
                        inputs,
                        onnx_kernel(*node, list(map(as_numpy, inputs))),
                    )
            for name, *case in on_real_activations(dtype, seed):
                yield "Real activations", f"{name} {dtype} {seed}", *case
    for name in COMPILED:
        reference = PROBLEMS[name].reference
        for dtype in DTYPES:
            for seed in range(seeds):
                inputs, _ = inputs_for(name, dtype, seed, outliers=seed % 2)
                yield (
                    "torch.compile",
                    f"{name} {dtype} {seed}",
                    reference,
                    inputs,
                    torch.compile(reference)(*inputs),
                )
