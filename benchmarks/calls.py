"""The time of one Python call on a small array, as a multiple of PyTorch's in the same run.

python benchmarks/calls.py [--shape 4,768]

Each figure is the least of many short laps, in which the two libraries take turns.
"""

import argparse
from collections.abc import Callable
from timeit import timeit
from typing import Any

import torch
import torch.nn.functional as functional

import tensorop_cli as tensorop

LAPS, CALLS_A_LAP = 40, 20
Call = Callable[[], object]


def calls(x: Any, dy: Any, weight: Any, bias: Any) -> dict[str, Call]:
    return {
        "layernorm": lambda: tensorop.layernorm(x, weight=weight, bias=bias),
        "rmsnorm": lambda: tensorop.rmsnorm(x, weight=weight),
        "groupnorm": lambda: tensorop.groupnorm(x, groups=8, weight=weight, bias=bias),
        "batchnorm": lambda: tensorop.batchnorm(x, weight=weight, bias=bias),
        "softmax": lambda: tensorop.softmax(x),
        "norm": lambda: tensorop.norm(x, dim=-1),
        "normalize": lambda: tensorop.normalize(x),
        "layernorm-backward": lambda: tensorop.layernorm_backward(x, dy=dy, weight=weight),
        "softmax-backward": lambda: tensorop.softmax_backward(x, dy=dy),
    }


def torch_calls(x: Any, dy: Any, weight: Any, bias: Any) -> dict[str, Call]:
    shape, aten = tuple(weight.shape), torch.ops.aten
    _, mean, rstd = aten.native_layer_norm(x, shape, weight, bias, 1e-5)
    return {
        "layernorm": lambda: functional.layer_norm(x, shape, weight, bias),
        "rmsnorm": lambda: functional.rms_norm(x, shape, weight),
        "groupnorm": lambda: functional.group_norm(x, 8, weight, bias),
        "batchnorm": lambda: functional.batch_norm(x, None, None, weight, bias, training=True),
        "softmax": lambda: functional.softmax(x, -1),
        "norm": lambda: torch.linalg.vector_norm(x, dim=-1),
        "normalize": lambda: functional.normalize(x, dim=-1),
        "layernorm-backward": lambda: aten.native_layer_norm_backward(
            dy, x, shape, mean, rstd, weight, bias, [True] * 3
        ),
        "softmax-backward": lambda: torch._softmax_backward_data(dy, x, -1, x.dtype),
    }


def microseconds(*rivals: Call) -> list[float]:
    laps = [[timeit(call, number=CALLS_A_LAP) for call in rivals] for _ in range(LAPS)]
    return [min(each) / CALLS_A_LAP * 1e6 for each in zip(*laps, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="4,768", help="rows,width; the width a multiple of 8")
    rows, width = map(int, parser.parse_args().shape.split(","))
    # Waking a second thread would only slow PyTorch at this size.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tensors = (*(torch.randn(rows, width) for _ in "xy"), torch.randn(width), torch.randn(width))
    on_arrays, on_tensors = calls(*(each.numpy() for each in tensors)), calls(*tensors)
    print(f"float32 ({rows}, {width}), in microseconds.\n")
    print("| Op | PyTorch | On NumPy arrays | On PyTorch tensors |\n|---|---|---|---|")
    for name, peer in torch_calls(*tensors).items():
        theirs, *ours = microseconds(peer, on_arrays[name], on_tensors[name])
        cells = (f"{own:.0f}, {own / theirs:.1f}x" for own in ours)
        print(f"| {name} | {theirs:.1f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
