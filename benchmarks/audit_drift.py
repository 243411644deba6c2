"""Audits honest and faulty ports of trained models against a trace of their float32 reference.

    python benchmarks/audit_drift.py [MODEL ...] [--dtype DTYPE] [--tokens N]
    python benchmarks/audit_drift.py --cost

It needs transformers, and downloads the models. A fault counts if, planted in float32, it moves
the model's output further than the honest port in that dtype does.
"""

import argparse
import copy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from audit_faults import FAULTS, ONNX_FAULTS
from huggingface_hub import hf_hub_download
from matplotlib import cbook, image
from onnxruntime import InferenceSession
from onnxruntime.transformers.float16 import convert_float_to_float16
from processes import measure
from torch.nn import functional

from tensorop_cli.cli.main import run
from tensorop_cli.testing import audit, capture

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "resnet50": "microsoft/resnet-50",
    "minilm-onnx": "sentence-transformers/all-MiniLM-L6-v2",
}
DTYPES = ("float32", "float16", "bfloat16")
TEXT = 4 * (
    "The ferry left the harbour at dawn with 212 passengers, a brass band and no coffee. By noon "
    "the wind had turned, and the captain asked whether anyone aboard could mend a pump. "
)


def distance(got, want):
    got, want = (torch.as_tensor(each).double() for each in (got, want))
    return float((got - want).norm() / want.norm())


def photo(size):
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))) / 255
    return (functional.adaptive_avg_pool2d(pixels.permute(2, 0, 1)[None], size) - 0.45) / 0.225


def tokens_for(name, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    return tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=count)


def traced(model, inputs, path):
    with capture(model, path):
        return model(**inputs)[0]


class TorchPorts:
    def __init__(self, name, count, folder):
        self.faults, self.trace = FAULTS[name], folder / "port.h5"
        if name == "resnet50":
            loader, self.honest = transformers.AutoModelForImageClassification, ["nchw", "nhwc"]
            self.inputs = {"pixel_values": photo(96).contiguous()}
        else:
            loader, self.honest = transformers.AutoModelForCausalLM, ["eager", "sdpa"]
            self.inputs = {"input_ids": tokens_for(name, count).input_ids}
        self.model = loader.from_pretrained(MODELS[name], dtype=torch.float32)
        self.output = traced(self.model, self.inputs, folder / "reference.h5")

    def run(self, dtype, variant=None, fault=None, records=True):
        dtype = getattr(torch, dtype)
        model, variant = copy.deepcopy(self.model).to(dtype), variant or self.honest[0]
        if variant == "nhwc":
            model.to(memory_format=torch.channels_last)
        elif variant != "nchw":
            model.set_attn_implementation(variant)
        if fault:
            fault[1](model.get_submodule(fault[0]))
        inputs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in self.inputs.items()}
        return traced(model, inputs, self.trace) if records else model(**inputs)[0]


class OnnxPorts:
    """A published export, against the PyTorch model that it was made from."""

    faults, honest = ONNX_FAULTS, ("export",)

    def __init__(self, name, count, folder):
        self.folder, self.inputs = folder, dict(tokens_for(name, count))
        model = transformers.AutoModel.from_pretrained(MODELS[name], add_pooling_layer=False)
        self.output = traced(model, self.inputs, folder / "reference.h5")
        self.path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        np.savez(folder / "inputs.npz", **self.inputs)

    def run(self, dtype, variant=None, fault=None, records=True):
        model, path = onnx.load(self.path), self.folder / "port.onnx"
        if fault:
            fault[1](model.graph, fault[0])
        if dtype == "float16":
            model = convert_float_to_float16(model)
        onnx.save(model, path)
        if records:
            inputs = [f"--input={name}={self.folder}/inputs.npz:{name}" for name in self.inputs]
            assert not run(["capture", str(path), *inputs, "-qfo", str(self.folder / "port.h5")])
        return InferenceSession(path).run(None, {k: x.numpy() for k, x in self.inputs.items()})[0]


def try_model(name, dtypes, count, folder, totals):
    is_onnx = name not in FAULTS
    ports = (OnnxPorts if is_onnx else TorchPorts)(name, count, folder)
    # ONNX Runtime's CPU provider has no bfloat16 kernels for this model.
    dtypes = [each for each in dtypes if not (is_onnx and each == "bfloat16")]
    try_ports(name, ports, dtypes, folder, totals)


def try_ports(name, ports, dtypes, folder, totals):
    def first_fault():
        return audit(folder / "port.h5", folder / "reference.h5").record["first_fault"]

    effects = {
        label: distance(ports.run("float32", fault=fault, records=False), ports.output)
        for label, fault in ports.faults.items()
    }
    for dtype in dtypes:
        rounding = 0.0
        for variant in ports.honest:
            moved = distance(ports.run(dtype, variant), ports.output)
            rounding, found = max(rounding, moved), first_fault()
            totals.update({"honest": 1, "false alarms": int(bool(found))})
            outcome = f"FALSE ALARM {found}" if found else "passed"
            print(
                f"{name:12} {dtype:9} {'honest, ' + variant:28} {moved:8.1e}  {outcome}", flush=True
            )
        for label, fault in ports.faults.items():
            outcome = "within rounding"
            if effects[label] > rounding:
                ports.run(dtype, fault=fault)
                found = first_fault()
                is_right = bool(found) and found["layer"] == fault[0]
                totals.update({"faults": 1, "right layer": is_right})
                outcome = (
                    found["causes"][0]["id"] if is_right else f"MISSED {found and found['layer']}"
                )
            print(f"{name:12} {dtype:9} {label:28} {effects[label]:8.1e}  {outcome}", flush=True)


def cost(folder):
    ports = TorchPorts("smollm2", 128, folder)
    for dtype in DTYPES:
        ports.run(dtype)
        command = ["audit", str(ports.trace), "--against", str(folder / "reference.h5")]
        seconds, peak = measure([sys.executable, "-m", "tensorop_cli", *command], [])
        print(f"smollm2, 128 tokens, {dtype}: {seconds:.1f} s, {peak:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--cost", action="store_true")
    given, totals = parser.parse_args(), Counter()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if given.cost:
            return cost(Path(folder))
        for name in given.models:
            try_model(name, given.dtype or DTYPES, given.tokens, Path(folder), totals)
    return print(", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
