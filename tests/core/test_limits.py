"""The stated limits hold to the last unit, and one past them is refused."""

import pytest

LARGEST = 2**63 - 1


def ones(rank):
    return ",".join(["1"] * rank)


# A command within a limit, the same just past it, and what the refusal says.
LIMITS = [
    (f"norm f32[{ones(32)}]", f"norm f32[{ones(33)}]", "32"),
    (f"reshape f32[1] --to {ones(32)}", f"reshape f32[1] --to {ones(33)}", "32"),
    (f"norm f32[{ones(31)}][None]", f"norm f32[{ones(32)}][None]", "32"),
    ("reshape f32[1] --to-from i64[32]", "reshape f32[1] --to-from i64[33]", "32"),
    (f"permute u8[{LARGEST}] --dims 0", f"permute u8[{LARGEST + 1}] --dims 0", "2^63 - 1"),
    (f"norm f32[{LARGEST // 4}]", f"norm f32[{LARGEST // 4 + 1}]", "2^63 - 1 bytes"),
    (f"norm u8[2]:({LARGEST - 1})", f"norm u8[2]:({LARGEST})", "2^63 - 1 bytes"),
    (f"norm u8[2]+{LARGEST - 2}", f"norm u8[2]+{LARGEST - 1}", "2^63 - 1 bytes"),
    (f"broadcast u8[] --to {2**31},{2**31}", f"broadcast u8[] --to {2**31},{2**32}", "2^63 - 1"),
    (f"layernorm u8[{2**60 - 1}]", f"layernorm u8[{2**60}]", "float64"),
    ("norm f32[2] --memory 1024", "norm f32[2] --memory 1023", "1024"),
]


@pytest.mark.parametrize(("within", "past", "mention"), LIMITS, ids=range(len(LIMITS)))
def test_limit(cli, within, past, mention):
    assert cli(*within.split()).code == 0
    refused = cli(*past.split())
    assert refused.code == 2
    assert mention in refused.stderr


def test_the_limit_on_text(cli):
    assert cli("norm", f"f32[2{' ' * 4090}]").code == 0
    for argv in (["norm", f"f32[2{' ' * 4091}]"], ["reshape", "f32[2]", "--to", "1," * 10**6]):
        refused = cli(*argv)
        assert refused.code == 2
        assert "4,096" in refused.stderr
        assert len(refused.stderr) < 200


def test_a_trillion_elements_need_no_more_than_their_layout(cli):
    steps = "permute --dims 1,0,2", "reshape --to 10000,-1", "layernorm", "norm --dim 0"
    record = cli("chain", "f32[10000,10000,10000]", *steps, "--json").record
    assert record["outputs"]["y"]["shape"] == [1, 10**8]
    assert "a copy costs 3.6 TiB" in record["steps"][1]["notes"][0]
