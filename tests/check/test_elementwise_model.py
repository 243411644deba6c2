"""A model need not measure rows: an elementwise op has only `expect`."""

import numpy as np
import pytest

from tensorop_cli.check.case import Case
from tensorop_cli.check.judging import Rule
from tensorop_cli.check.model import Expected, Model
from tensorop_cli.check.rows import Rows
from tensorop_cli.check.sample import Origin
from tensorop_cli.check.subject import Subject
from tensorop_cli.check.sums import Arithmetic
from tensorop_cli.core.dtypes import FLOAT64
from tensorop_cli.engine.runtime import Runtime
from tensorop_cli.engine.settings import Settings
from tensorop_cli.tensors.memory import array_tensor


class Doubling(Model):
    def expect(self, arrays, measures):
        return Expected(2 * arrays["x"], np.full((1, 1), 1e-9))


@pytest.mark.parametrize("shape", [(3, 5), (300, 300)])
def test_its_sample_holds_the_wrong_value(shape):
    x = np.ones(shape)
    got = 2 * x
    got[2, 3] = 7
    model = Doubling(arithmetic=Arithmetic(FLOAT64))
    subject = Subject(Rows(shape, ()), {"x": array_tensor(x, FLOAT64)}, model, shape, FLOAT64)
    with Runtime(Settings.read({})) as runtime, np.errstate(all="ignore"):
        origin = Origin(shape, "", True, None)
        sample = Case(subject, origin, array_tensor(got, FLOAT64), Rule(), runtime).sample
    assert sample.got[sample.bad].tolist() == [7]
