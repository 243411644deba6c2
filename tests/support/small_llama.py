"""A tiny Llama with random weights, its faults, and a rewrite that shares no code with it."""

import copy
from functools import cache

import pytest

from tensorop_cli.testing import capture

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn, functional = torch.nn, torch.nn.functional
WIDTH, HEAD, HEADS, SHARED, HIDDEN, WORDS = 96, 16, 6, 2, 128, 99
TOKENS = torch.randint(WORDS, (1, 20), generator=torch.Generator().manual_seed(0))


def random_model(kind, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "head_dim": HEAD}
    counts = {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": SHARED}
    settings = {"vocab_size": WORDS, "initializer_range": 0.1, **sizes, **counts, **more}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in (each for each in model.parameters() if each.ndim == 1):
        weight.add_(0.2 * torch.randn_like(weight))
    return model


@cache
def llama():
    return random_model("llama")


def port_of(model, dtype=torch.float32):
    return copy.deepcopy(model).to(dtype)


def captured(path, port, tokens=TOKENS, **keywords):
    with capture(port, path):
        port(tokens, **keywords)
    return path


def faults_in(report):
    layers = report.record["layers"]
    return {each["layer"]: each["causes"][0]["id"] for each in layers if each["verdict"] == "fault"}


def quantised(weight, bits=4):
    """Symmetric, in groups of 32."""
    groups = weight.reshape(-1, 32)
    steps = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / steps).round() * steps).reshape(weight.shape)


def interleaved(weight, head=HEAD):
    """The rows of Q or K in the order of Meta's checkpoints and of GGUF."""
    return weight.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)


class Mixer(nn.Module):
    def __init__(self, source, fused, permuted):
        super().__init__()
        q, k, v = (getattr(source, f"{each}_proj").weight for each in "qkv")
        q, k = (interleaved(q), interleaved(k)) if permuted else (q, k)
        self.fused, self.neighbours, self.tiled, self.reach = fused, permuted, False, 0
        parts = {"wqkv": torch.cat([q, k, v])} if fused else {"wq": q, "wk": k, "wv": v}
        for name, weight in (parts | {"wo": source.o_proj.weight}).items():
            self.add_module(name, linear(weight))

    def forward(self, h):
        if self.fused:
            parts = self.wqkv(h).split([HEADS * HEAD, SHARED * HEAD, SHARED * HEAD], -1)
        else:
            parts = self.wq(h), self.wk(h), self.wv(h)
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2).float() for each in parts)
        q, k = self.turned(q), self.turned(k)
        heads = torch.arange(HEADS)
        heads = heads % SHARED if self.tiled else heads // (HEADS // SHARED)
        hidden = torch.ones(h.shape[1], h.shape[1], dtype=torch.bool).triu(1 + self.reach)
        scores = (q @ k[:, heads].mT / HEAD**0.5).masked_fill(hidden, -torch.inf)
        return self.wo((scores.softmax(-1) @ v[:, heads]).transpose(1, 2).flatten(2).to(h.dtype))

    def turned(self, x):
        angles = torch.outer(torch.arange(x.shape[2]), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))
        a, b = (x[..., ::2], x[..., 1::2]) if self.neighbours else x.chunk(2, -1)
        pair = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.stack(pair, -1).flatten(-2) if self.neighbours else torch.cat(pair, -1)


class Stage(nn.Module):
    def __init__(self, source, fused, permuted):
        super().__init__()
        self.n1, self.mix = norm(source.input_layernorm), Mixer(source.self_attn, fused, permuted)
        self.n2 = norm(source.post_attention_layernorm)
        self.w1, self.w3, self.w2 = (
            linear(getattr(source.mlp, f"{each}_proj").weight) for each in ("gate", "up", "down")
        )

    def forward(self, h):
        h = h + self.mix(self.n1(h))
        x = self.n2(h)
        return h + self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Rewritten(nn.Module):
    def __init__(self, source, fused=False, permuted=False):
        super().__init__()
        self.wte = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.clone())
        self.stages = nn.Sequential(*(Stage(each, fused, permuted) for each in source.model.layers))
        self.last, self.out = norm(source.model.norm), linear(source.lm_head.weight)
        self.requires_grad_(False)

    def forward(self, tokens):
        return self.out(self.last(self.stages(self.wte(tokens))))


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight.clone())
    return layer


def norm(source):
    layer = nn.RMSNorm(WIDTH, source.variance_epsilon)
    layer.weight = nn.Parameter(source.weight.clone())
    return layer
