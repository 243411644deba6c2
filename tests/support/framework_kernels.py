"""PyTorch's and JAX's kernels, by op, with the signatures that `verify` fills."""


def with_gradients(forward, x, dy, *weights):
    leaves = [each.requires_grad_() for each in (x, *weights)]
    forward(*leaves).backward(dy)
    return tuple(each.grad for each in leaves)


def torch_kernels():
    import torch
    from torch.nn import functional

    def groupnorm(x, groups, weight, bias, eps):
        return functional.group_norm(x, groups, weight, bias, eps)

    def layernorm_backward(x, dy, weight, eps):
        def forward(x, weight, bias):
            return functional.layer_norm(x, weight.shape, weight, bias, eps)

        return with_gradients(forward, x, dy, weight, torch.zeros_like(weight))

    def rmsnorm_backward(x, dy, weight, eps):
        return with_gradients(lambda x, w: functional.rms_norm(x, w.shape, w, eps), x, dy, weight)

    def groupnorm_backward(x, dy, groups, weight, eps):
        bias = torch.zeros_like(weight)
        return with_gradients(lambda x, w, b: groupnorm(x, groups, w, b, eps), x, dy, weight, bias)

    def instancenorm(x, weight, bias, eps):
        return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)

    return {
        "softmax": lambda x, dim: x.softmax(dim),
        "logsoftmax": lambda x, dim: x.log_softmax(dim),
        "softmax-backward": lambda y, dy, dim: torch._softmax_backward_data(dy, y, dim, y.dtype),
        "normalize": functional.normalize,
        "batchnorm": functional.batch_norm,
        "instancenorm": instancenorm,
        "layernorm": functional.layer_norm,
        "rmsnorm": functional.rms_norm,
        "groupnorm": groupnorm,
        "layernorm-backward": layernorm_backward,
        "rmsnorm-backward": rmsnorm_backward,
        "groupnorm-backward": groupnorm_backward,
        "norm": lambda x, p, dim, keepdims: torch.linalg.vector_norm(x, p, dim, keepdims),
    }


def jax_kernels():
    import jax

    def layernorm(x, eps):
        return jax.nn.standardize(x, epsilon=eps)

    def norm(x, p, dim):
        return jax.numpy.linalg.vector_norm(x, ord=p, axis=dim, keepdims=True)

    return {"layernorm": jax.jit(layernorm), "norm": jax.jit(norm, static_argnames=("p", "dim"))}
