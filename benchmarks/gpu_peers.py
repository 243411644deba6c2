"""Each library's way to run a case on a GPU.

A maker does all that can be done beforehand, and returns the call to time. That call returns
the main output first. Backward passes get the statistics of their own forward pass.
"""

import math

from kernel_cases import GROUPS

import tensorop_cli

EPS = 1e-5


def tensorop_call(case, arrays):
    keywords = arrays | case.flags
    if case.family == "backward":
        forward = getattr(tensorop_cli, case.op.removesuffix("_backward"))
        keywords |= forward(arrays["x"], **case.flags)._asdict()
        del keywords["y"]
    function = getattr(tensorop_cli, case.op)
    return lambda: (function(**keywords),) if case.op == "norm" else function(**keywords)


def formula_call(case, arrays, xp, cast, optimise=lambda function: function):
    """The op as one would write it in CuPy or PyTorch, `xp`, computing in float32."""
    x, flags = arrays["x"], case.flags
    if case.op == "norm":

        def norm(x):
            sizes, p, dim = abs(cast(x, xp.float32)), flags["p"], flags["dim"]
            y = xp.amax(sizes, dim) if p == math.inf else (sizes**p).sum(dim) ** (1 / p)
            return (cast(y, x.dtype),)

        norm = optimise(norm)
        return lambda: norm(x)

    shape, within, across = x.shape, (1,), (0,)
    if flags.get("format") == "nchw":
        shape, within, across = (len(x), GROUPS, x.shape[1] // GROUPS, -1), (2, 3), (0, 3)
    elif flags.get("format") == "nhwc":
        shape, within, across = (len(x), -1, GROUPS, x.shape[3] // GROUPS), (1, 3), (0, 1)
    per_channel = [1 if axis in across else size for axis, size in enumerate(shape)]
    centred = not case.op.startswith("rmsnorm")

    def wide(array, shape=shape):
        return cast(array, xp.float32).reshape(shape)

    def mean(values):
        return values.mean(axis=within, keepdims=True)

    def statistics(values):
        centre = mean(values) if centred else 0
        return centre, 1 / xp.sqrt(mean((values - centre) ** 2) + EPS)

    def forward(x, weight, bias=None):
        values = wide(x)
        centre, rstd = statistics(values)
        y = (values - centre if centred else values) * rstd * wide(weight, per_channel)
        y = y if bias is None else y + wide(bias, per_channel)
        return (cast(y, x.dtype).reshape(x.shape),)

    def backward(x, weight, dy, centre, rstd):
        h, upstream = (wide(x) - centre if centred else wide(x)) * rstd, wide(dy)
        g = upstream * wide(weight, per_channel)
        dx = ((g - mean(g) if centred else g) - h * mean(g * h)) * rstd
        sums = [(upstream * h).sum(across), *([upstream.sum(across)] if centred else [])]
        return cast(dx, x.dtype).reshape(x.shape), *sums

    if case.family == "backward":
        arrays = arrays | dict(zip(("centre", "rstd"), statistics(wide(x)), strict=True))
    function = optimise(backward if case.family == "backward" else forward)
    return lambda: function(**arrays)


def cupy_call(case, arrays, cupy):
    return formula_call(case, arrays, cupy, lambda array, dtype: array.astype(dtype, copy=False))


def compiled_call(case, tensors, torch):
    torch.compiler.reset()  # Or it would stop compiling after a few shapes.
    return formula_call(
        case, tensors, torch, torch.Tensor.to, lambda each: torch.compile(each, dynamic=False)
    )


def eager_call(case, tensors, torch):
    functional, flags = torch.nn.functional, case.flags
    if case.op == "norm":
        return lambda: (torch.linalg.vector_norm(tensors["x"], flags["p"], flags["dim"]),)
    backward = case.family == "backward"
    if backward and not case.op.startswith("rmsnorm"):
        tensors = tensors | {"bias": tensors["weight"]}  # So that it finds dbias too.
    leaves = [tensors[name].detach() for name in ("x", "weight", "bias") if name in tensors]
    x, *affine = (leaf.requires_grad_(backward) for leaf in leaves)

    def forward():
        if flags.get("format") == "nhwc":
            y = functional.group_norm(x.permute(0, 3, 1, 2), GROUPS, *affine, EPS)
            return (y.permute(0, 2, 3, 1),)
        if "groups" in flags:
            return (functional.group_norm(x, GROUPS, *affine, EPS),)
        function = functional.rms_norm if case.op.startswith("rms") else functional.layer_norm
        return (function(x, x.shape[-1:], *affine, EPS),)

    if not backward:
        return forward
    (y,) = forward()
    return lambda: torch.autograd.grad(y, leaves, tensors["dy"], retain_graph=True)
