"""Audits ports of models of other kinds than the limit on drift was chosen on.

    python benchmarks/audit_others.py [MODEL ...] [--dtype DTYPE]

It counts as audit_drift.py does. Batches are padded, and decoders take two steps with a cache.
"""

import argparse
import copy
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from audit_drift import DTYPES, photo, try_ports
from audit_faults import applying, computing, rms_normalised, times, transposed
from torch import nn
from torch.nn import functional

from tensorop_cli.testing import capture

TEXTS = ["The ferry left the harbour at dawn with a brass band and no coffee.", "Who can mend it?"]


def texts(name):
    return transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )


def setting(attribute, value):
    return lambda module: setattr(module, attribute, value)


def no_residual(layer):
    layer.forward = lambda x: layer.dropout(layer.DenseReluDense(layer.layer_norm(x)))


def t5():
    name, block = "google-t5/t5-small", "encoder.block"
    model, inputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), texts(name)
    plus_one = computing(lambda m, x: rms_normalised(m, x) * (1 + m.weight.float()))
    faults = [
        (f"{block}.2.layer.1.layer_norm", plus_one),
        (f"{block}.3.layer.1.DenseReluDense.act", applying(functional.gelu)),
        (f"{block}.1.layer.1", no_residual),
        ("decoder.block.2.layer.1.EncDecAttention.k", transposed(0, 1)),
        ("decoder.block.3.layer.0.SelfAttention", times("scaling", 1 / 8)),
        (f"{block}.0.layer.0.SelfAttention", setting("relative_attention_max_distance", 16)),
    ]
    return model, lambda m, _: m(**inputs, labels=inputs.input_ids[:, :6].clone()).logits, faults


def distilbert():
    name, block = "distilbert/distilbert-base-uncased", "transformer.layer"
    model, inputs = transformers.AutoModel.from_pretrained(name), texts(name)
    faults = [
        (f"{block}.1.sa_layer_norm", setting("eps", 1e-2)),
        (f"{block}.2.ffn.activation", applying(functional.relu)),
        (f"{block}.3.attention.q_lin", transposed(0, 1)),
        (f"{block}.4.attention", times("scaling", 0.5)),
        (f"{block}.5.ffn.dropout", nn.Module.train),
    ]
    return model, lambda m, _: m(**inputs)[0], faults


def dinov2():
    model, block = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), "encoder.layer"
    attention = next(n for n, m in model.encoder.layer[8].named_modules() if hasattr(m, "scaling"))
    faults = [
        (f"{block}.0.norm1", setting("eps", 1e-5)),
        (f"{block}.3.mlp.activation_fn", applying(functional.silu)),
        (f"{block}.5.layer_scale1", applying(lambda x: x)),
        (f"{block}.8.{attention}", times("scaling", 0.7)),
        ("embeddings.patch_embeddings.projection", transposed(2, 3)),
    ]
    return model, lambda m, dtype: m(photo(84).to(dtype))[0], faults


def whisper():
    """Its window is cut to 2 s, to keep the traces small."""
    name, time = "openai/whisper-tiny", torch.arange(32000) / 16000
    model = transformers.AutoModel.from_pretrained(name)
    model.config.max_source_positions = 100
    positions = model.encoder.embed_positions.weight[:100]
    model.encoder.embed_positions = nn.Embedding.from_pretrained(positions)
    sound = (2000 * time * (1 + time)).sin() * (9 * time).sin() + 0.02 * torch.randn(32000)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    mel = extract(sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features[..., :200]
    ids = torch.tensor([[50258, 50259, 50359, 50363, 440, 32967, 1411]])
    faults = [
        ("encoder.layers.1.final_layer_norm", lambda module: module.weight.add_(1)),
        ("encoder.layers.2.activation_fn", applying(functional.relu)),
        ("decoder.layers.1.encoder_attn.v_proj", transposed(0, 1)),
        ("decoder.layers.2.encoder_attn", times("scaling", 0.5)),
        ("decoder.layers.0.self_attn_layer_norm", setting("eps", 1e-3)),
    ]
    return model, lambda m, dtype: m(mel.to(dtype), decoder_input_ids=ids)[0], faults


def decoder(kind, **more):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 99}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.1, **sizes, **counts, **more
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in (each for each in model.parameters() if each.ndim == 1):
        weight.add_(0.2 * torch.randn_like(weight))
    ids, mask = torch.randint(3, 99, (2, 14)), torch.ones(2, 14, dtype=torch.long)
    ids[1, :5] = mask[1, :5] = 0

    def run(model, _):
        cache = model(ids[:, :13], attention_mask=mask[:, :13]).past_key_values
        return model(ids[:, 13:], attention_mask=mask, cache=cache).logits

    faults = [
        ("model.layers.1.input_layernorm", lambda module: module.weight.sub_(1)),
        ("model.layers.2.self_attn.o_proj", transposed(0, 1)),
        ("model.layers.1.self_attn", times("scaling", 0.5)),
        ("model.layers.0.mlp.act_fn", applying(functional.relu)),
        ("model.rotary_emb", lambda module: [each.pow_(0.8) for each in module.buffers()]),
    ]
    return model, run, faults


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4), torch.randn(2, 12, 64)
    mask = torch.arange(12) >= torch.tensor([[12], [7]])
    faults = [
        ("layers.1.norm2", setting("eps", 0.1)),
        ("layers.2.self_attn", lambda module: transposed(0, 1)(module.out_proj)),
        ("layers.1", setting("norm_first", True)),
        ("layers.3.dropout1", nn.Module.train),
    ]
    return model, lambda m, dtype: m(x.to(dtype), src_key_padding_mask=mask), faults


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(ins, 16, 3, padding=1), norm, nn.ReLU(inplace=True))
            for ins, norm in [
                (3, nn.GroupNorm(4, 16)),
                (16, nn.BatchNorm2d(16)),
                (32, nn.GroupNorm(4, 16)),
            ]
        )
        self.pool, self.grow = nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, x):
        skip = self.down(x)
        x = self.up(torch.cat([skip, self.grow(self.middle(self.pool(skip)))], 1))
        x += skip
        return x


def unet():
    faults = [
        ("down.1", setting("num_groups", 2)),
        ("middle.0", transposed(0, 1)),
        ("middle.1", nn.Module.train),
        ("grow", setting("align_corners", True)),
        ("up.2", applying(functional.silu)),
    ]
    return UNet(), lambda m, dtype: m(photo(32).to(dtype)), faults


MODELS = {each.__name__: each for each in (t5, distilbert, dinov2, whisper, encoder, unet)}
MODELS |= {
    "gemma3": lambda: decoder("gemma3_text", sliding_window=8),
    "qwen3": lambda: decoder("qwen3"),
}


class Ports:
    def __init__(self, name, folder):
        torch.manual_seed(0)
        model, self.call, faults = MODELS[name]()
        self.model, self.trace = model.float().eval(), folder / "reference.h5"
        self.faults = {fault[0]: fault for fault in faults}
        self.honest = ["sdpa", "eager"] if hasattr(model, "config") else ["cast"]
        self.output, self.trace = self.run("float32"), folder / "port.h5"

    def run(self, dtype, variant=None, fault=None, records=True):
        dtype = getattr(torch, dtype)
        model, variant = copy.deepcopy(self.model).to(dtype), variant or self.honest[0]
        for each in model.modules():
            if isinstance(each, transformers.PreTrainedModel):
                each.set_attn_implementation(variant)
        if fault:
            fault[1](model.get_submodule(fault[0]))
        if not records:
            return self.call(model, dtype)
        with capture(model, self.trace):
            return self.call(model, dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    given, totals = parser.parse_args(), Counter()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in given.models:
            try_ports(name, Ports(name, Path(folder)), given.dtype or DTYPES, Path(folder), totals)
    print(", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
