"""Audits honest and faulty ports of trained models against the live float32 model.

    python benchmarks/audit.py [MODEL ...] [--dtype DTYPE]
    python benchmarks/audit.py --held-out
    python benchmarks/audit.py --cost

It needs transformers, and downloads the models. A faulty port has a fault of each kind that suits
the model, all at once, in layers drawn with a fixed seed. One counts if, alone and in float32, it
moves its own layer's output by 1.5% for a bfloat16 port, 0.2% for float16 or 0.01% for float32.
"""

import argparse
import copy
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import audit_others
import torch
import transformers
from audit_drift import MODELS as TRAINED
from audit_drift import distance, photo, tokens_for
from audit_faults import applying, interleaved, rotating, times, transposed
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from tensorop_cli.testing import audit, capture

LEAST_EFFECT = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 0.0149}


def decoder(name, count=32):
    model = transformers.AutoModelForCausalLM.from_pretrained(TRAINED[name])
    tokens = tokens_for(name, count).input_ids
    return model, lambda m, _: m(tokens)


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained(TRAINED["resnet50"])
    return model, lambda m, dtype: m(photo(64).to(dtype))


def wav2vec2():
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    moments = torch.arange(4000) / 16000
    sound = (2000 * moments * (1 + moments)).sin() + 0.1 * torch.randn(4000)
    return model, lambda m, dtype: m(sound[None].to(dtype))


def flan_t5():
    name = "google/flan-t5-small"
    model, inputs = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        audit_others.texts(name),
    )
    return model, lambda m, _: m(**inputs, decoder_input_ids=inputs.input_ids[:, :6])


def encoder(name, loader=transformers.AutoModel):
    model, inputs = loader.from_pretrained(name), audit_others.texts(name)
    return model, lambda m, _: m(**inputs)


def gpt2():
    name = "openai-community/gpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        audit_others.TEXTS[0], return_tensors="pt"
    )
    return transformers.AutoModelForCausalLM.from_pretrained(name), lambda m, _: m(**tokens)


def vit():
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    return model, lambda m, dtype: m(photo(80).to(dtype), interpolate_pos_encoding=True)


MODELS = {name: lambda name=name: decoder(name) for name in ("smollm2", "distilgpt2")}
MODELS |= {"resnet50": resnet50, "wav2vec2": wav2vec2, **audit_others.MODELS}
# The faults cannot be planted in its nested tensors.
del MODELS["encoder"]
MODELS |= {"flan_t5": flan_t5, "vit": vit}
MODELS["mpnet"] = lambda: encoder("sentence-transformers/all-mpnet-base-v2")
HELD_OUT = {
    "gpt2": gpt2,
    "roberta": lambda: encoder("FacebookAI/roberta-base", transformers.AutoModelForMaskedLM),
    "reranker": lambda: encoder(
        "cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification
    ),
}


def is_norm(module):
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def is_linear(module):
    return isinstance(module, nn.Linear | Conv1D | nn.Conv2d)


def is_square(module):
    return is_linear(module) and len(set(module.weight.shape[:2])) == 1


def is_activation(module):
    return bool(re.search("(?i)gelu|silu|relu$", type(module).__name__))


def larger(module):
    def change(_module, _args, output):
        return output * 1.015 if torch.is_tensor(output) else (output[0] * 1.015, *output[1:])

    module.register_forward_hook(change)


def other_activation(module):
    is_silu = "silu" in type(module).__name__.lower()
    applying(functional.gelu if is_silu else functional.silu)(module)


def without_bias(module):
    module.register_forward_hook(lambda m, _, output: output - m.bias)


def plus_one(module):
    forward = copy.deepcopy(module).forward
    forward.__self__.weight.add_(1)
    module.forward = forward


def larger_eps(module):
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", 0.05)


def swapped(m):
    m.forward = lambda x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x))


def with_heads(reorder):
    """Reorders the query heads before attention, and puts them back after it."""

    def plant(module):
        order = reorder(module.config.num_attention_heads, module.config.num_key_value_heads)
        project, join = module.q_proj, module.o_proj

        def take(x, order):
            return x.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)

        # The layers themselves must still see what a port's would.
        module.register_forward_pre_hook(lambda *_: hooks.extend(installed()))
        module.register_forward_hook(lambda *_: [hooks.pop().remove() for _ in range(2)] and None)
        hooks = []

        def installed():
            yield project.register_forward_hook(lambda _m, _a, y: take(y, order))
            yield join.register_forward_pre_hook(
                lambda _, given: take(given[0], order.argsort()), prepend=True
            )

    return plant


def seeing_ahead(module):
    def shifted(_module, args, keywords):
        length = keywords["hidden_states"].shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril(1)
        return args, keywords | {"attention_mask": mask}

    # After capture's own hook, so that the mask is this layer's doing.
    forward = module.forward
    module.forward = lambda **keywords: forward(**shifted(module, (), keywords)[1])


def is_llama_attention(module):
    return type(module).__name__ == "LlamaAttention"


def has_scale(module):
    return hasattr(module, "scaling") and any(module.children())


def has_bias(module):
    return isinstance(module, nn.Linear | Conv1D) and module.bias is not None


SCALE = ("wrong-constant", "wrong-temperature")
# For each kind: the layers that it suits, how to plant it, and the right causes.
KINDS = {
    "linear 1.5% large": (is_linear, larger, SCALE),
    "another linear 1.5% large": (is_linear, larger, SCALE),
    "activation 1.5% large": (is_activation, larger, SCALE),
    "attention 1.5% large": (has_scale, larger, SCALE),
    "weight transposed": (is_square, transposed(0, 1), ("weight-transposed",)),
    "bias left out": (has_bias, without_bias, ("step-skipped",)),
    "other activation": (is_activation, other_activation, ("wrong-function",)),
    "norm: 1 + weight": (is_norm, plus_one, ("one-plus-weight",)),
    "norm: eps 0.05": (is_norm, larger_eps, ("eps-value", "wrong-constant")),
    "attention scale 10% low": (has_scale, times("scaling", 0.9), SCALE),
    "attention scale halved": (has_scale, times("scaling", 0.5), SCALE),
    "gate and up swapped": (lambda m: hasattr(m, "gate_proj"), swapped, ("operands-swapped",)),
    "rope interleaved": (is_llama_attention, rotating(interleaved), ("wrong-pairing",)),
    "heads tiled": (
        is_llama_attention,
        with_heads(lambda count, shared: torch.arange(count).view(-1, shared).T.flatten()),
        ("wrong-pairing",),
    ),
    "mask shifted": (is_llama_attention, seeing_ahead, ("mask-misplaced",)),
    "batchnorm training": (
        lambda m: isinstance(m, nn.BatchNorm2d),
        nn.Module.train,
        ("parameters-differ", "training-mode", "batch-statistics"),
    ),
}


def outputs_of(model, call):
    found = {}

    def keep(name, output):
        first = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(first) and name not in found:
            found[name] = first.to_padded_tensor(0) if first.is_nested else first.clone()

    hooks = [
        module.register_forward_hook(lambda _m, _a, output, name=name: keep(name, output))
        for name, module in model.named_modules()
    ]
    call(model, torch.float32)
    for each in hooks:
        each.remove()
    return found


def drawn_faults(model, call):
    """For each kind that suits the model: its layer, and how far it moves that layer's output."""
    right, draw, faults = outputs_of(model, call), random.Random(0), {}
    for label, (suits, plant, _) in KINDS.items():
        taken = {layer for layer, _ in faults.values()}
        layers = [n for n, m in model.named_modules() if suits(m) and n in right and n not in taken]
        if layers:
            layer = draw.choice(layers)
            parent, _, last = layer.rpartition(".")
            sound = model.get_submodule(layer)
            setattr(model.get_submodule(parent), last, faulty := copy.deepcopy(sound))
            plant(faulty)
            faults[label] = layer, distance(outputs_of(model, call)[layer], right[layer])
            setattr(model.get_submodule(parent), last, sound)
    return faults


def blamed(model, port, call, dtype, path, autocast=False):
    with capture(port, path), torch.autocast("cpu", torch.bfloat16, autocast):
        call(port, dtype)
    layers = audit(path, model).record["layers"]
    return {each["layer"]: each["causes"] for each in reversed(layers) if each["causes"]}


def try_model(name, load, dtypes, path, totals):
    torch.manual_seed(0)
    model, call, *_ = load()
    model = model.float().eval()
    faults = drawn_faults(model, call)
    for dtype in dtypes:
        autocast = dtype == "autocast"
        held = torch.float32 if autocast else getattr(torch, dtype)
        port = copy.deepcopy(model).to(held)
        found = blamed(model, port, call, held, path, autocast)
        totals.update({"honest ports": 1, "false alarms": len(found)})
        print(f"{name:11} {dtype:9} honest: {f'FALSE ALARM {found}' if found else 'passed'}"[:600])
        if autocast:
            continue
        for label, (layer, _) in faults.items():
            KINDS[label][1](port.get_submodule(layer))
        found = blamed(model, port, call, held, path)
        for label, (layer, effect) in faults.items():
            causes = [each["id"] for each in found.pop(layer, ())]
            is_right = bool(causes) and causes[0] in KINDS[label][2]
            if effect >= LEAST_EFFECT[dtype]:
                totals.update({"faults": 1, "right layer": bool(causes), "right cause": is_right})
                outcome = "right" if is_right else f"WRONG CAUSE {causes}" if causes else "MISSED"
                print(f"{name:11} {dtype:9} {label:26} {effect:8.1e}  {outcome} ({layer})")
        totals["false alarms"] += len(found)
        for layer, causes in found.items():
            print(f"{name:11} {dtype:9} FALSE ALARM beside the faults: {layer} {causes}"[:600])


def cost(path):
    """The memory is the peak beyond what the process held before, which has the model."""

    def mebibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    model, call = decoder("smollm2", 128)
    with capture(model.bfloat16(), path):
        call(model, None)
    model = model.float()
    Path("/proc/self/clear_refs").write_text("5")
    before, start, cpu = mebibytes("VmRSS"), time.perf_counter(), time.process_time()
    audit(path, model).assert_match()
    seconds = f"{time.perf_counter() - start:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
    print(f"smollm2, 128 tokens, bfloat16: {seconds}, {mebibytes('VmHWM') - before} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--dtype", action="append", choices=[*LEAST_EFFECT, "autocast"])
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--cost", action="store_true")
    given, totals = parser.parse_args(), Counter()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if given.cost:
            return cost(Path(folder) / "port.h5")
        for name in given.models or (HELD_OUT if given.held_out else MODELS):
            dtypes = given.dtype or [*LEAST_EFFECT, "autocast"]
            try_model(name, (MODELS | HELD_OUT)[name], dtypes, Path(folder) / "port.h5", totals)
    return print(", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
