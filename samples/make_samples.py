"""Rebuild the files in this folder. Downloads distilbert/distilgpt2 (350 MB).

pip install numpy h5py huggingface_hub safetensors 'tokenizers>=1'
python samples/make_samples.py
"""

from pathlib import Path

import h5py
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

HERE = Path(__file__).parent
MODEL = "distilbert/distilgpt2"
PROMPT = (
    "The ferry left the harbour at dawn, and by the time the fog had lifted the passengers "
    "could see the island, its white lighthouse and a long row of fishing boats."
)
TOKENS = 32
HEADS = 12
EPS = 1e-5
BLOCKS = (0, 3)


def layernorm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + EPS) * weight + bias


def causal_attention(qkv):
    q, k, v = qkv.reshape(TOKENS, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(TOKENS, dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    return (shares @ v).transpose(1, 0, 2).reshape(TOKENS, -1)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def first_layernorm_inputs():
    """Run the model in float64, yielding x, weight and bias of each block's first LayerNorm."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    ids = tokenizer.compile().encode(PROMPT).ids

    def layer(block, name):
        return [stored[f"transformer.h.{block}.{name}.{part}"] for part in ("weight", "bias")]

    def linear(x, block, name):
        weight, bias = layer(block, name)
        return x @ weight + bias

    x = stored["transformer.wte.weight"][ids[:TOKENS]].astype(np.float64)
    x = x + stored["transformer.wpe.weight"][:TOKENS]
    for block in range(max(BLOCKS) + 1):
        yield x[None].astype(np.float32), *layer(block, "ln_1")
        qkv = linear(layernorm(x, *layer(block, "ln_1")), block, "attn.c_attn")
        x = x + linear(causal_attention(qkv), block, "attn.c_proj")
        hidden = linear(layernorm(x, *layer(block, "ln_2")), block, "mlp.c_fc")
        x = x + linear(gelu(hidden), block, "mlp.c_proj")


def layernorm_squaring_in_half(x, weight, bias):
    """A float32 LayerNorm with one fault: it squares in float16."""
    centred = x - x.mean(-1, keepdims=True)
    with np.errstate(over="ignore"):
        squares = np.square(centred.astype(np.float16))
    variance = squares.mean(-1, keepdims=True, dtype=np.float32)
    return centred / np.sqrt(variance + np.float32(EPS)) * weight + bias


def layernorm_losing_a_warp(x, weight, bias):
    """A float32 LayerNorm on 256 threads, whose sum of squares leaves out the last warp."""
    centred = x - x.mean(-1, keepdims=True)
    summed = np.arange(x.shape[-1]) % 256 < 224
    variance = np.square(centred[..., summed]).sum(-1, keepdims=True) / np.float32(x.shape[-1])
    return centred / np.sqrt(variance + np.float32(EPS)) * weight + bias


def write_distilgpt2():
    inputs = list(first_layernorm_inputs())
    with h5py.File(HERE / "distilgpt2.h5", "w") as file:
        file.attrs.update(model=MODEL, license="Apache-2.0", prompt=PROMPT)
        for block in BLOCKS:
            for name, values in zip(("x", "weight", "bias"), inputs[block], strict=True):
                file[f"block{block}/{name}"] = values
    np.save(HERE / "block3_device.npy", layernorm_squaring_in_half(*inputs[3]))
    np.save(HERE / "block0_device.npy", layernorm_losing_a_warp(*inputs[0]))


def write_groupnorm():
    rng = np.random.default_rng(0)
    shape = (2, 32, 8, 8)
    # Each channel has its own centre and spread, so a wrong group count or format shows.
    x = rng.normal(rng.normal(0, 2, (32, 1, 1)), rng.uniform(0.5, 2, (32, 1, 1)), shape)
    tensors = {
        "x": x,
        "x_nhwc": x.transpose(0, 2, 3, 1),
        "weight": rng.normal(1, 0.25, 32),
        "bias": rng.normal(0, 0.25, 32),
        "dy": rng.normal(0, 1, shape),
    }
    with h5py.File(HERE / "groupnorm.h5", "w") as file:
        for name, values in tensors.items():
            file[name] = np.ascontiguousarray(values, np.float32)


if __name__ == "__main__":
    write_distilgpt2()
    write_groupnorm()
