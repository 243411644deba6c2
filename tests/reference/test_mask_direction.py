"""A misplaced mask is said to show more or fewer elements, however the reference builds it."""

import pytest

from tensorop_cli.testing import check

torch = pytest.importorskip("torch")
N, HIDDEN = 16, -torch.inf
MASKS = {
    "booleans": lambda s: s.masked_fill(torch.ones(N, N, dtype=bool).triu(1), HIDDEN),
    "floats cast": lambda s: s.masked_fill(torch.ones(N, N).triu(1).bool(), HIDDEN),
    "floats compared": lambda s: torch.where(torch.ones(N, N).triu(1) > 0, HIDDEN, s),
    "floats that keep": lambda s: s.masked_fill(torch.ones(N, N).tril() == 0, HIDDEN),
    "added": lambda s: s + torch.full((N, N), HIDDEN).triu(1),
    "scaled and added": lambda s: s + torch.ones(N, N).triu(1) * -1e9,
}


@pytest.mark.parametrize("masked", MASKS.values(), ids=MASKS)
def test_a_kernel_that_sees_one_more_key(masked):
    s = torch.randn(4, N, N, generator=torch.Generator().manual_seed(0))
    got = s.masked_fill(torch.ones(N, N, dtype=bool).triu(2), HIDDEN).softmax(-1)
    (cause,) = check(lambda s: masked(s).softmax(-1), s, got=got).causes
    assert cause.evidence == "as if the mask let each row see 1 more element"
