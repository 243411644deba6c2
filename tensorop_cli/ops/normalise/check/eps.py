"""`eps-value`: the kernel added something else to the variance."""

from dataclasses import replace

from tensorop_cli.check.diagnosis.constants import Constant, epsilon
from tensorop_cli.check.diagnosis.faults import Guesses
from tensorop_cli.check.model import Expected
from tensorop_cli.check.sample import Sample
from tensorop_cli.ops.normalise.check.statistics import (
    expect_statistics,
    implied_statistics,
    model_of,
)

# By whether the op subtracts the mean.
_DEFAULTS = {
    True: {
        1e-3: "the default of Keras",
        1e-5: "the default of PyTorch and ONNX",
        1e-6: "the default of Flax",
        1e-12: "BERT's",
    },
    False: {
        1e-5: "the default of ONNX",
        1e-6: "the default of Flax and Keras",
        2**-23: "the default of PyTorch",
    },
}


def nearby_eps(sample: Sample) -> Guesses:
    """The likeliest slip, which is also the hardest to see: 1e-5 for 1e-6, or the reverse."""
    return _eps(sample).guesses([1e-6 if model_of(sample).eps == 1e-5 else 1e-5])


def eps_value(sample: Sample) -> Guesses:
    found = sample.once(implied_statistics).variance
    shift = model_of(sample).eps - sample.measures.variance
    return _eps(sample).fitted(sample, found and found._replace(value=found.value + shift))


def _eps(sample: Sample) -> Constant:
    model = model_of(sample)

    def expect(eps: float) -> Expected:
        return expect_statistics(sample, None, None, replace(model, eps=eps))

    notes = {eps: f"; {eps:g} is {whose}" for eps, whose in _DEFAULTS[model.centred].items()}
    return epsilon("eps", model.eps, expect, notes)
