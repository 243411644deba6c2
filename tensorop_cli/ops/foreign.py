"""Which of our ops a PyTorch module or an ONNX node computes, and with what."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorop_cli.ops import find_op

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_TORCH_CLASSES = {
    "LayerNorm": "layernorm",
    "RMSNorm": "rmsnorm",
    "GroupNorm": "groupnorm",
    "_BatchNorm": "batchnorm",
    "_InstanceNorm": "instancenorm",
    "Softmax": "softmax",
    "LogSoftmax": "logsoftmax",
}
_TRANSFORMERS_CLASSES = re.compile(r"(Llama|Mistral|Qwen[23]|Gemma[23]?)RMSNorm|T5LayerNorm")
ONNX_NODES = {
    "LayerNormalization": ("layernorm", "weight", "bias"),
    "RMSNormalization": ("rmsnorm", "weight"),
    "SimplifiedLayerNormalization": ("rmsnorm", "weight"),
    "BatchNormalization": ("batchnorm", "weight", "bias", "running_mean", "running_var"),
    "InstanceNormalization": ("instancenorm", "weight", "bias"),
    "GroupNormalization": ("groupnorm", "weight", "bias"),
    "Softmax": ("softmax",),
    "LogSoftmax": ("logsoftmax",),
    "LpNormalization": ("normalize",),
}
SKIP_NODES = {
    "SkipLayerNormalization": ("layernorm", "weight", "bias"),
    "SkipSimplifiedLayerNormalization": ("rmsnorm", "weight"),
}


class Recognised(NamedTuple):
    op: str
    keywords: Mapping[str, Any]
    """Parameters and side inputs, as the op's function takes them."""
    by_name: bool = False
    """Only the name of its class says so."""


def recognise_module(module: Any, rank: int) -> Recognised | None:
    """`rank` is that of its input."""
    own = type(module)
    for base in own.__mro__:
        if base.__module__.startswith("torch.nn.") and base.__name__ in _TORCH_CLASSES:
            is_stock = own.forward.__module__.startswith("torch.nn.")
            return _stock(module, _TORCH_CLASSES[base.__name__], rank, by_name=not is_stock)
    name = own.__name__
    if not re.search(r"(?i)(rms|layer)_?norm$", name) or _eps_of(module) is None:
        return None
    op = "rmsnorm" if re.search(r"(?i:rms)|T5", name) else "layernorm"
    keywords = module_keywords(module, op)
    if re.search(r"Gemma(?!3n|4)", name) and "weight" in keywords:
        keywords["weight_offset"] = 1.0
    is_known = own.__module__.startswith("transformers.") and _TRANSFORMERS_CLASSES.fullmatch(name)
    return Recognised(op, keywords, not is_known)


def module_keywords(module: Any, op: str) -> dict[str, Any]:
    """What the module holds of the op's side inputs and parameters, under their usual names."""
    found = {
        **{side.name: getattr(module, side.name, None) for side in find_op(op).inputs},
        "eps": _eps_of(module),
        "groups": getattr(module, "num_groups", None),
        "dim": getattr(module, "dim", None),
        "p": getattr(module, "p", None),
        "training": module.training or getattr(module, "running_mean", None) is None,
    }
    sides = [side.name for side in find_op(op).inputs if hasattr(found[side.name], "shape")]
    wanted = {*sides, *(param.name for param in find_op(op).params)}
    return {name: value for name, value in found.items() if name in wanted and value is not None}


def _stock(module: Any, op: str, rank: int, by_name: bool) -> Recognised | None:
    if op == "instancenorm":
        if rank == module._get_no_batch_dim():
            return None
        if module.track_running_stats and not module.training:
            op = "batchnorm"
    keywords = module_keywords(module, op)
    if hasattr(module, "normalized_shape"):
        keywords["axis"] = -len(module.normalized_shape)
    if op == "rmsnorm" and module.eps is None:
        keywords["like"] = "torch"
    if op.endswith("softmax") and module.dim is None:
        keywords["dim"] = 0 if rank in (0, 1, 3) else 1
    return Recognised(op, keywords, by_name)


def _eps_of(module: Any) -> float | None:
    values = (getattr(module, name, None) for name in _EPS_NAMES)
    return next((float(each) for each in values if isinstance(each, int | float)), None)


def recognise_node(
    op_type: str, attributes: Mapping[str, Any], inputs: list[Any], outputs: int, opset: int
) -> Recognised | None:
    """Of the standard domain. `inputs` are arrays, with None for one that is left out."""
    if op_type not in ONNX_NODES or (op_type == "GroupNormalization" and opset < 21):
        return None
    op, *sides = ONNX_NODES[op_type]
    # Before opset 9 a batchnorm could have statistics for each position.
    if not attributes.get("spatial", 1):
        return None
    if op.endswith("softmax"):
        axis, rank = attributes.get("axis", -1 if opset >= 13 else 1), inputs[0].ndim
        # Before opset 13 the axes from `axis` on were taken together.
        return Recognised(op, {"dim": axis}) if opset >= 13 or axis % rank == rank - 1 else None
    if op == "normalize":
        keywords = {"dim": attributes.get("axis", -1), "p": attributes.get("p", 2), "like": "onnx"}
        return Recognised(op, keywords)
    # Before opset 14, asking for the statistics was what made it train.
    trains = bool(attributes.get("training_mode")) if opset >= 14 else outputs > 1
    found = {
        **dict(zip(sides, inputs[1:], strict=False)),
        "eps": attributes.get("epsilon", 1e-5),
        "axis": attributes.get("axis"),
        "groups": attributes.get("num_groups"),
        "training": trains if op == "batchnorm" else None,
        "like": "onnx",
    }
    return Recognised(op, {name: each for name, each in found.items() if each is not None})


def recognise_skip_node(
    op_type: str, attributes: Mapping[str, Any], inputs: list[Any]
) -> tuple[Recognised, Any]:
    """With the sum that it normalises: of two inputs, and of a bias that follows the weights."""
    op, *sides = SKIP_NODES[op_type]
    terms = [each for each in (*inputs[:2], *inputs[2 + len(sides) :]) if each is not None]
    wide = [each.astype("float32") if each.itemsize < 4 else each for each in terms]
    found = dict(zip(sides, inputs[2:], strict=False))
    keywords = {name: each for name, each in found.items() if each is not None}
    keywords |= {"eps": attributes.get("epsilon", 1e-12), "like": "onnx"}
    return Recognised(op, keywords), sum(wide[1:], wide[0])
