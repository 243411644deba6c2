"""Faults to plant in trained models. Each is the layer to blame, and a change to that layer."""

import onnx
import torch
from onnx import numpy_helper
from torch.nn import functional
from transformers.models.llama import modeling_llama


def computing(function):
    """`function` takes the module and its input."""
    return lambda module: setattr(module, "forward", lambda x: function(module, x).to(x.dtype))


def applying(function):
    return computing(lambda _, x: function(x))


def times(attribute, factor):
    return lambda module: setattr(module, attribute, getattr(module, attribute) * factor)


def transposed(*axes):
    return lambda module: module.weight.copy_(module.weight.transpose(*axes).clone())


def rms_normalised(module, x, centred=False):
    x = x.float() - centred * x.float().mean(-1, keepdim=True)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + module.variance_epsilon)


def _unbiased(module, x):
    x = x.float()
    rstd = torch.rsqrt(x.var(-1, keepdim=True) + module.eps)
    return (x - x.mean(-1, keepdim=True)) * rstd * module.weight + module.bias


def rotating(rotate):
    def plant(module):
        right = modeling_llama.rotate_half
        module.register_forward_pre_hook(lambda *_: setattr(modeling_llama, "rotate_half", rotate))
        module.register_forward_hook(lambda *_: setattr(modeling_llama, "rotate_half", right))

    return plant


def interleaved(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def _other_base(module):
    count = len(module.inv_freq)
    module.inv_freq.copy_(1e4 ** -(torch.arange(count) / count))


_L, _G, _R = "model.layers", "transformer.h", "resnet.encoder.stages"
FAULTS = {
    "smollm2": {
        "norm: 1 + weight": (
            f"{_L}.7.input_layernorm",
            computing(lambda m, x: rms_normalised(m, x) * (1 + m.weight.float())),
        ),
        "norm: centred": (
            f"{_L}.15.post_attention_layernorm",
            computing(lambda m, x: rms_normalised(m, x, centred=True) * m.weight),
        ),
        "norm: eps 1e-3": (f"{_L}.0.input_layernorm", times("variance_epsilon", 100)),
        "activation: gelu": (f"{_L}.12.mlp.act_fn", applying(functional.gelu)),
        "activation: relu": (f"{_L}.25.mlp.act_fn", applying(functional.relu)),
        "transposed weight": (f"{_L}.20.self_attn.o_proj", transposed(0, 1)),
        "attention: 1 / d": (f"{_L}.9.self_attn", times("scaling", 1 / 8)),
        "attention: 1 / sqrt(d / 2)": (f"{_L}.18.self_attn", times("scaling", 2**0.5)),
        "attention: scale 10% low": (f"{_L}.4.self_attn", times("scaling", 0.9)),
        "rotary: interleaved": (f"{_L}.14.self_attn", rotating(interleaved)),
        "rotary: base 10,000": ("model.rotary_emb", _other_base),
    },
    "distilgpt2": {
        "norm: unbiased variance": (f"{_G}.2.ln_1", computing(_unbiased)),
        "norm: no bias": (f"{_G}.4.ln_2", lambda module: module.bias.zero_()),
        "norm: eps 1e-2": (f"{_G}.0.ln_1", times("eps", 1000)),
        "activation: exact gelu": (f"{_G}.1.mlp.act", applying(functional.gelu)),
        "activation: quick gelu": (
            f"{_G}.2.mlp.act",
            applying(lambda x: x * (1.702 * x).sigmoid()),
        ),
        "activation: silu": (f"{_G}.3.mlp.act", applying(functional.silu)),
        "transposed weight": (f"{_G}.3.attn.c_proj", transposed(0, 1)),
        "attention: no scale": (f"{_G}.5.attn", times("scaling", 8)),
        "attention: scale halved": (f"{_G}.2.attn", times("scaling", 0.5)),
    },
    "resnet50": {
        "batchnorm: training": (f"{_R}.1.layers.2.layer.1.normalization", torch.nn.Module.train),
        "batchnorm: training, late": (
            f"{_R}.3.layers.1.layer.0.normalization",
            torch.nn.Module.train,
        ),
        "batchnorm: eps 1e-3": (f"{_R}.0.layers.1.layer.0.normalization", times("eps", 100)),
        "activation: leaky": (f"{_R}.0.layers.2.activation", applying(functional.leaky_relu)),
        "activation: silu": (f"{_R}.2.layers.3.layer.1.activation", applying(functional.silu)),
        "transposed kernel": (f"{_R}.2.layers.1.layer.1.convolution", transposed(2, 3)),
        "transposed weight": (f"{_R}.1.layers.1.layer.1.convolution", transposed(0, 1)),
    },
}


def _constant(node_name, change):
    """Changes the second input of a node of the layer."""

    def plant(graph, scope):
        name = _node(graph, scope, node_name).input[1]
        constants = {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
        held = ({each.name: each for each in graph.initializer} | constants)[name]
        values = numpy_helper.to_array(held)
        held.CopyFrom(numpy_helper.from_array(change(values).astype(values.dtype), held.name))

    return plant


def _other_op(node_name, op_type):
    return lambda graph, scope: setattr(_node(graph, scope, node_name), "op_type", op_type)


def _node(graph: onnx.GraphProto, layer, name):
    scope = layer.replace(".", "/").replace("layer/", "layer.")
    return next(each for each in graph.node if each.name == f"/{scope}/{name}")


_B = "encoder.layer"
ONNX_FAULTS = {
    "norm: eps 1e-1": (f"{_B}.1.output.LayerNorm", _constant("Add", lambda eps: eps + 0.1)),
    "norm: mean added": (f"{_B}.4.attention.output.LayerNorm", _other_op("Sub", "Add")),
    "activation: tanh for erf": (
        f"{_B}.2.intermediate.intermediate_act_fn",
        _other_op("Erf", "Tanh"),
    ),
    "transposed weight": (f"{_B}.3.attention.self.key", _constant("MatMul", lambda w: w.T)),
    "attention: 1 / d": (f"{_B}.2.attention.self", _constant("Div", lambda root: root * root)),
    "attention: scale 10% low": (f"{_B}.5.attention.self", _constant("Div", lambda d: d / 0.9)),
}
