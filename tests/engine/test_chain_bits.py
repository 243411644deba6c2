"""A chain gives the same bits as its steps run one by one."""

import shlex

import numpy as np
import pytest
from accuracy_values import DTYPES
from op_support import bits, normal, save

CHAINS = [
    ["permute --dims 2,0,1", "norm --p 1"],
    ["permute --dims 0,2,1", "reshape --to 2,-1", "layernorm"],
    ["layernorm --weight w.npy --bias w.npy", "rmsnorm --weight w.npy", "norm --p 3 --dim 0,2"],
    ["norm --dim 1", "broadcast --to 3,2,6,10", "groupnorm --groups 2", "permute --dims 3,2,1,0"],
    ["groupnorm --groups 5 --format nhwc", "reshape --to 12,10", "norm --dim all"],
    ["layernorm-backward --dy x.npy --weight w.npy", "permute --dims 1,0,2", "reshape --to -1"],
    ["permute --dims 1,0,2", "reshape --to 4,30", "permute --dims 1,0", "reshape --to 8,15"],
]


@pytest.mark.parametrize("memory", ["1024", "256MiB"])
@pytest.mark.parametrize("dtype", ["f16", "f64"])
@pytest.mark.parametrize("steps", CHAINS, ids=" | ".join)
def test_chain_equals_its_steps(cli, steps, dtype, memory):
    source = save("x", normal(2, 6, 10, dtype=DTYPES[dtype]))
    save("w", normal(10))
    chained = cli("chain", source, *steps, "--memory", memory, "-o", "chained.npy", "--json")
    assert chained.code == 0, chained.stderr
    assert len(chained.record["steps"]) == len(steps)
    for number, step in enumerate(steps):
        op, *flags = shlex.split(step)
        outcome = cli(op, source, *flags, "--memory", memory, "-o", source := f"{number}.npy", "-q")
        assert outcome.code == 0, outcome.stderr
    assert bits(np.load("chained.npy")) == bits(np.load(source))
