"""The kernels of PyTorch and ONNX Runtime, on the problems of `trials.py`."""

import numpy as np
from device_kernels import BF16, F16, F32, F64

TORCH_DTYPES = (F16, BF16, F32, F64)
ONNX_OPS = ("layernorm", "rmsnorm", "groupnorm", "norm")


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
        return {name: array(leaf.grad) for name, leaf in leaves.items()}, []
    named = dict(zip(("y", "mean", "rstd"), map(array, outputs), strict=False))
    return named, ["--like=torch", "--eps=1e-5"]


def by_onnx_runtime(problem):
    """As `by_torch`. None where ONNX Runtime has no kernel for the dtype."""
    import onnxruntime
    from onnx import helper

    op, tensors, flags = problem
    x, names = tensors["x"], ["y"]
    feeds, element = {"x": x}, helper.np_dtype_to_tensor_dtype(x.dtype)
    if op == "norm":
        if flags["p"] not in (1, 2):
            return None
        feeds["axes"] = np.array([flags.get("dim", -1)])
        node = helper.make_node(f"ReduceL{flags['p']}", list(feeds), names)
    else:
        last = flags.get("format") == "nhwc"
        feeds["x"] = np.ascontiguousarray(np.moveaxis(x, -1, 1)) if last else x
        channels = feeds["x"].shape[1 if op == "groupnorm" else -1]
        feeds["weight"] = tensors.get("weight", np.ones(channels, x.dtype))
        if op != "rmsnorm":
            feeds["bias"] = tensors.get("bias", np.zeros(channels, x.dtype))
        kind = {"layernorm": "Layer", "rmsnorm": "RMS", "groupnorm": "Group"}[op]
        names += ["mean", "rstd"] * (op == "layernorm")
        more = {"num_groups": flags["groups"]} if op == "groupnorm" else {}
        node = helper.make_node(f"{kind}Normalization", list(feeds), names, epsilon=1e-5, **more)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(n, element if n == "y" else 1, None) for n in names]
    graph = helper.make_graph([node], op, inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    found = dict(zip(names, session.run(None, feeds), strict=True))
    if op == "groupnorm" and last:
        found["y"] = np.moveaxis(found["y"], 1, -1)
    return found, ["--like=onnx", "--eps=1e-5"] if op == "layernorm" else []
