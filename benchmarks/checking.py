"""Times a matching `assert_correct` against a float64 PyTorch reference, and a default `verify`."""

import time
import timeit

import torch
from torch.nn import functional

from tensorop_cli.jobs import checking
from tensorop_cli.testing import assert_correct, check, verify

SHAPE, EPS, ROUNDS, CALLS = (32, 768), 1e-6, 10, 10
KERNELS = {"rmsnorm": functional.rms_norm, "layernorm": functional.layer_norm}


def time_match(op: str, dtype: torch.dtype) -> None:
    x, weight = torch.randn(SHAPE).to(dtype), torch.randn(SHAPE[1]).to(dtype)
    y = KERNELS[op](x, SHAPE[1:], weight, eps=EPS)

    def reference() -> None:
        want = KERNELS[op](x.double(), SHAPE[1:], weight.double(), eps=EPS)
        torch.testing.assert_close(y, want.to(dtype))

    def ours() -> None:
        assert_correct(op, x, weight=weight, eps=EPS, got=y)

    judge, calls = checking.judge_outputs, []
    checking.judge_outputs = lambda *given: calls.append(given) or judge(*given)
    ours()
    checking.judge_outputs = judge
    runs = (
        reference,
        ours,
        lambda: judge(*calls[0]),
        lambda: check(op, x, weight=weight, eps=EPS, got=y).record,
    )
    rounds = [[timeit.timeit(run, number=CALLS) / CALLS for run in runs] for _ in range(ROUNDS)]
    peer, own, judging, record = (1e3 * min(each) for each in zip(*rounds, strict=True))
    cells = f"{peer:.2f} | {own:.2f} | {own / peer:.1f} | {judging / own:.0%} | {record:.1f}"
    print(f"| {op} | {dtype} | {cells} |")


def main() -> None:
    torch.manual_seed(0)
    print("| Op | Dtype | Reference, ms | assert_correct, ms | Ratio | Judging | With record, ms |")
    for op in KERNELS:
        for dtype in (torch.float32, torch.bfloat16):
            time_match(op, dtype)
    for op, kernel in KERNELS.items():
        start = time.perf_counter()
        count = len(verify(op, kernel, framework="torch").record["tried"])
        print(f"verify {op}: {count} inputs in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
