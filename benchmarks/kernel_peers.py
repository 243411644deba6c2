"""Each library's best way to run a case. A maker gives None where the library has no way.

A maker does all that can be done beforehand, and returns the call to time.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnxruntime
import softmax_cases
import torch
from kernel_cases import GROUPS, Case
from onnx import helper, numpy_helper

import tensorop_cli

Arrays = dict[str, np.ndarray]
Call = Callable[[], Any]

EPS = 1e-5
_ONNX_OPSET = 23
_ONNX_IR_VERSION = 11


class Run(NamedTuple):
    call: Call
    """Returns the main output."""
    saved: Arrays
    """The statistics that a backward pass is given, from the same library's forward pass."""
    as_array: Callable[[Any], np.ndarray] = np.asarray
    """For that output. It is not timed."""


def tensorop_run(case: Case, arrays: Arrays, threads: int, kernel: str) -> Run:
    function, saved = getattr(tensorop_cli, case.op), {}
    if case.op in softmax_cases.OPS:
        return Run(lambda: function(**arrays, **case.flags, threads=threads, kernel=kernel), {})
    if case.family == "backward":
        forward = getattr(tensorop_cli, case.op.removesuffix("_backward"))
        given = {name: each for name, each in arrays.items() if name not in ("dy", "dsum")}
        outputs = forward(**given, **case.flags)._asdict()
        saved = {name: outputs[name] for name in ("mean", "rstd") if name in outputs}
    keywords = {**arrays, **saved, **case.flags, "threads": threads, "kernel": kernel}
    if case.op == "norm":
        return Run(lambda: function(**keywords), saved)
    return Run(lambda: function(**keywords)[0], saved)


def copy_call(arrays: Arrays, pool: ThreadPoolExecutor, threads: int) -> Call:
    source = arrays["x"].reshape(-1).view(np.uint8)
    parts = np.array_split(np.empty_like(source), threads), np.array_split(source, threads)
    return lambda: list(pool.map(np.copyto, *parts))


def numpy_run(case: Case, arrays: Arrays) -> Run | None:
    """Half precision is computed in float32. Except in p-norms, that is far behind PyTorch."""
    if case.dtype != "f32" and case.op != "norm":
        return None
    return Run(lambda: formula(case, arrays, np.float32).astype(arrays["x"].dtype, copy=False), {})


def formula(case: Case, arrays: Arrays, dtype: type) -> np.ndarray:
    """The definition of the op. In float64 it is the reference."""
    wide = {name: array.astype(dtype, copy=False) for name, array in arrays.items()}
    x = wide["x"]
    if case.op in softmax_cases.OPS:
        return softmax_cases.formula(case.op, case.flags["dim"], **wide)
    if case.op == "norm":
        return np.linalg.norm(x, case.flags["p"], case.flags["dim"], keepdims=True)
    x = x + wide["residual"] if "residual" in wide else x
    shape, axes, per_channel = x.shape, (1,), (-1,)
    groups = case.flags.get("groups", len(wide["weight"]))
    if case.flags.get("format") == "nchw":
        shape, axes, per_channel = (
            (len(x), groups, x.shape[1] // groups, -1),
            (2, 3),
            (groups, -1, 1),
        )
    elif case.flags.get("format") == "nhwc":
        shape, axes, per_channel = (len(x), -1, groups, x.shape[3] // groups), (1, 3), (groups, -1)
    axes = (0, *axes) if "training" in case.flags else axes
    if frozen := case.flags.get("training") is False:
        rstd = 1 / np.sqrt(wide["running_var"] + dtype(EPS))
        wide = {"mean": wide["running_mean"], "rstd": rstd} | wide

    def mean(values: np.ndarray) -> np.ndarray:
        return values.mean(axes, keepdims=True)

    def centred(values: np.ndarray) -> np.ndarray:
        return values if case.op.startswith("rmsnorm") else values - mean(values)

    def saved(name: str) -> np.ndarray:
        return wide[name].reshape([1 if axis in axes else n for axis, n in enumerate(shape)])

    rows, weight = x.reshape(shape), wide["weight"].reshape(per_channel)
    distance = rows - saved("mean") if "mean" in wide else centred(rows)
    rstd = saved("rstd") if "rstd" in wide else 1 / np.sqrt(mean(distance**2) + dtype(EPS))
    h = distance * rstd
    if case.family == "backward":
        g = wide["dy"].reshape(shape) * weight
        dx = ((g if frozen else centred(g) - h * mean(g * h)) * rstd).reshape(x.shape)
        return dx + wide["dsum"] if "dsum" in wide else dx
    h *= weight
    if "bias" in wide:
        h += wide["bias"].reshape(per_channel)
    return h.reshape(x.shape)


def torch_run(case: Case, arrays: Arrays, threads: int) -> Run:
    torch.set_num_threads(threads)
    tensors = {name: _to_torch(array) for name, array in arrays.items()}
    if case.op in softmax_cases.OPS:
        call = softmax_cases.torch_call(torch, case.op, case.flags["dim"], **tensors)
        return Run(call, {}, _from_torch)
    channels_last = case.flags.get("format") == "nhwc"
    if channels_last:
        tensors = {name: t.permute(0, 3, 1, 2) if t.ndim == 4 else t for name, t in tensors.items()}
    run, saved = (
        _torch_backward(case, **tensors) if "dy" in tensors else (_torch_op(case, **tensors), [])
    )
    return Run(
        run,
        dict(zip(("mean", "rstd"), map(_from_torch, saved), strict=False)),
        lambda output: _from_torch(output.permute(0, 2, 3, 1) if channels_last else output),
    )


def _torch_op(
    case: Case, x: Any, weight: Any = None, bias: Any = None, residual: Any = None, **running: Any
) -> Call:
    if residual is not None:
        return lambda: _torch_op(case, x + residual, weight, bias)()
    functional, width = torch.nn.functional, x.shape[-1:]
    old = [each.clone() for each in running.values()]
    return {
        "batchnorm": lambda: functional.batch_norm(x, *old, weight, bias, case.flags["training"]),
        "instancenorm": lambda: functional.instance_norm(x, weight=weight, bias=bias),
        "norm": lambda: torch.linalg.vector_norm(x, case.flags["p"], case.flags["dim"], True),
        "layernorm": lambda: functional.layer_norm(x, width, weight, bias, EPS),
        "rmsnorm": lambda: functional.rms_norm(x, width, weight, EPS),
        "groupnorm": lambda: functional.group_norm(x, GROUPS, weight, bias, EPS),
    }[case.op]


def _torch_backward(
    case: Case, x: Any, weight: Any, dy: Any, residual: Any = None, dsum: Any = None, **running: Any
) -> tuple[Call, list[Any]]:
    aten, every, width = torch.ops.aten, [True] * 3, x.shape[-1:]
    if residual is not None:
        # Its forward pass has kept the sum, so it reads one tensor fewer than we do.
        of_sum, saved = _torch_backward(case, x + residual, weight, dy)
        return lambda: of_sum().add_(dsum), saved
    if case.op == "batchnorm_backward":
        old, training = [each.clone() for each in running.values()], case.flags["training"]
        _, *saved = aten.native_batch_norm(x, weight, weight, *old, training, 0.1, EPS)
        backward = aten.native_batch_norm_backward
        given = (dy, x, weight, *old, *saved, training, EPS, every)
        return lambda: backward(*given)[0], saved if training else []
    if case.op == "layernorm_backward":
        _, *saved = aten.native_layer_norm(x, width, weight, weight, EPS)
        backward = aten.native_layer_norm_backward
        return lambda: backward(dy, x, width, *saved, weight, weight, every)[0], saved
    if case.op in ("groupnorm_backward", "instancenorm_backward"):
        sizes = (*x.shape[:2], math.prod(x.shape[2:]), case.flags.get("groups", x.shape[1]))
        _, *saved = aten.native_group_norm(x, weight, weight, *sizes, EPS)
        backward = aten.native_group_norm_backward
        return lambda: backward(dy, x, *saved, weight, *sizes, every)[0], saved
    leaves = x.requires_grad_(), weight.requires_grad_()
    y = torch.nn.functional.rms_norm(x, width, weight, EPS)
    return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)[0], []


def _to_torch(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(tensor: Any) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def onnxruntime_run(case: Case, arrays: Arrays, threads: int) -> Run | None:
    """On the CPU it has no gradients, no channels-last groupnorm and no bfloat16."""
    if case.family == "backward" or case.flags.get("format") == "nhwc" or case.dtype == "bf16":
        return None
    x, fed = arrays["x"], {name: arrays[name] for name in ("x", *case.more)}
    nodes, constants = _onnx_nodes(case, arrays)
    results = ["y", "sum"] if case.more else ["y"]
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        case.op,
        [helper.make_tensor_value_info(name, element, x.shape) for name in fed],
        [helper.make_tensor_value_info(name, element, None) for name in results],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", _ONNX_OPSET), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_ONNX_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    outputs, binding = session.run(None, fed), session.io_binding()
    for name, each in fed.items():
        binding.bind_cpu_input(name, each)
    for name, each in zip(results, outputs, strict=True):
        binding.bind_output(name, "cpu", 0, each.dtype, each.shape, each.ctypes.data)

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return outputs[0]

    return Run(run, {})


def _onnx_nodes(case: Case, arrays: Arrays) -> tuple[list[Any], Arrays]:
    node, x = helper.make_node, arrays["x"]
    constants = {name: array for name, array in arrays.items() if name not in ("x", *case.more)}
    if case.more:
        kind = f"Skip{'Simplified' * (case.op == 'rmsnorm')}LayerNormalization"
        ends = ["x", "residual", *constants], ["y", "", "", "sum"]
        return [node(kind, *ends, domain="com.microsoft", epsilon=EPS)], constants
    if case.op == "instancenorm":
        return [node("InstanceNormalization", ["x", *constants], ["y"])], constants
    if case.op == "batchnorm":
        mode = int(case.flags["training"])
        ends = ["x", *constants], ["y", "new_mean", "new_var"][: 1 + 2 * mode]
        return [node("BatchNormalization", *ends, training_mode=mode)], constants
    if kind := softmax_cases.ONNX_NODES.get(case.op):
        return [node(kind, ["x"], ["y"], axis=case.flags["dim"])], {}
    if case.op in ("layernorm", "rmsnorm"):
        kind = "LayerNormalization" if case.op == "layernorm" else "RMSNormalization"
        return [node(kind, ["x", *constants], ["y"], epsilon=EPS)], constants
    if case.op == "groupnorm":
        # The form that exporters write. GroupNormalization itself expands to many more steps.
        constants = {name: array.reshape(-1, 1, 1) for name, array in constants.items()} | {
            "grouped": np.array([len(x), GROUPS, -1]),
            "shape": np.array(x.shape),
            "ones": np.ones(GROUPS, x.dtype),
            "zeros": np.zeros(GROUPS, x.dtype),
        }
        return [
            node("Reshape", ["x", "grouped"], ["a"]),
            node("InstanceNormalization", ["a", "ones", "zeros"], ["b"], epsilon=EPS),
            node("Reshape", ["b", "shape"], ["c"]),
            node("Mul", ["c", "weight"], ["d"]),
            node("Add", ["d", "bias"], ["y"]),
        ], constants
    p, constants = case.flags["p"], {"axes": np.array([case.flags["dim"]])}
    if p in (1, 2):
        return [node(f"ReduceL{p}", ["x", "axes"], ["y"])], constants
    if p == math.inf:
        return [node("Abs", ["x"], ["a"]), node("ReduceMax", ["a", "axes"], ["y"])], constants
    return [
        node("Abs", ["x"], ["a"]),
        node("Pow", ["a", "p"], ["b"]),
        node("ReduceSum", ["b", "axes"], ["c"]),
        node("Pow", ["c", "root"], ["y"]),
    ], constants | {"p": np.array(p, x.dtype), "root": np.array(1 / p, x.dtype)}
