"""The kernels of PyTorch and ONNX Runtime, on the problems of `trials.py`."""

import numpy as np
from device_kernels import BF16, F16, F32, F64

LIKE_TORCH = ["--like=torch", "--eps=1e-5"]
TORCH_DTYPES = (F16, BF16, F32, F64)
# ONNX Runtime has no bfloat16 kernels on the CPU, and no float64 InstanceNormalization.
ONNX_DTYPES = dict.fromkeys(("layernorm", "rmsnorm", "norm"), (F16, F32, F64))
ONNX_DTYPES["groupnorm"] = (F16, F32)


def by_torch(problem):
    """The outputs by name, and the flags that say how PyTorch shapes them."""
    import torch

    def tensor(array):
        wide = torch.from_numpy(array.astype(F32) if array.dtype == BF16 else array.copy())
        return wide.bfloat16() if array.dtype == BF16 else wide

    def array(tensor):
        tensor = tensor.detach()
        return (
            tensor.float().numpy().astype(BF16)
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    op, tensors, flags = problem
    x, weight, bias, dy = (
        tensor(tensors[n]) if n in tensors else None for n in ("x", "weight", "bias", "dy")
    )
    if op == "norm":
        return {"y": array(torch.linalg.vector_norm(x, flags["p"], flags.get("dim", -1), True))}, []
    if dy is not None:
        bias = None if weight is None or op.startswith("rms") else torch.zeros_like(weight)
        leaves = {
            n: t.requires_grad_()
            for n, t in zip(("dx", "dweight", "dbias"), (x, weight, bias), strict=True)
            if t is not None
        }
    if op.startswith("layer"):
        outputs = torch.native_layer_norm(x, x.shape[-1:], weight, bias, 1e-5)
    elif op.startswith("rms"):
        outputs = [torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-5)]
    else:
        last = flags["format"] == "nhwc"
        planes = (x.movedim(-1, 1) if last else x).clone(memory_format=torch.contiguous_format)
        n, c = planes.shape[:2]
        y, *statistics = torch.native_group_norm(
            planes, weight, bias, n, c, planes[0, 0].numel(), flags["groups"], 1e-5
        )
        outputs = [y.movedim(1, -1) if last else y, *statistics]
    if dy is not None:
        outputs[0].backward(dy)
        return {name: array(leaf.grad) for name, leaf in leaves.items()}, LIKE_TORCH
    named = dict(zip(("y", "mean", "rstd"), map(array, outputs), strict=False))
    return named, LIKE_TORCH


def by_onnx_runtime(problem):
    """As `by_torch`. None for a norm that it has no kernel for."""
    op, tensors, flags = problem
    x = tensors["x"]
    if op == "norm":
        if flags["p"] not in (1, 2):
            return None
        return onnx_node(f"ReduceL{flags['p']}", [x, np.array([flags.get("dim", -1)])]), []
    if op == "groupnorm":
        return {"y": _groups_as_instances(tensors, flags)}, []
    weight = tensors.get("weight", np.ones(x.shape[-1], x.dtype))
    if op == "rmsnorm":
        return onnx_node("RMSNormalization", [x, weight]), []
    inputs = [x, weight, tensors.get("bias", np.zeros_like(weight))]
    return onnx_node("LayerNormalization", inputs, ("y", "mean", "rstd")), ["--like=onnx"]


def _groups_as_instances(tensors, flags):
    """As PyTorch exports it. ONNX Runtime has no CPU kernel for GroupNormalization itself."""
    axis = -1 if flags["format"] == "nhwc" else 1
    x = np.moveaxis(tensors["x"], axis, 1)
    ones = np.ones(flags["groups"], x.dtype)
    instances = np.ascontiguousarray(x).reshape(len(x), len(ones), -1)
    h = onnx_node("InstanceNormalization", [instances, ones, 0 * ones])["y"].reshape(x.shape)
    y = np.moveaxis(h, 1, -1) * tensors.get("weight", 1) + tensors.get("bias", 0)
    return np.moveaxis(y, -1, axis)


def onnx_node(kind, arrays, outputs=("y",), **attributes):
    import onnxruntime
    from onnx import TensorProto, helper

    feeds = {f"input{number}": array for number, array in enumerate(arrays)}
    types = {name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in feeds.items()}
    types |= dict.fromkeys(outputs, TensorProto.FLOAT) | {"y": types["input0"]}
    described = [
        [helper.make_tensor_value_info(name, types[name], None) for name in names]
        for names in (feeds, outputs)
    ]
    node = helper.make_node(kind, list(feeds), outputs, **attributes)
    model = helper.make_model(
        helper.make_graph([node], kind, *described),
        opset_imports=[helper.make_opsetid("", 23)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip(outputs, session.run(None, feeds), strict=True))
