"""The activations that GPUs apply to 16-bit results."""

import numpy as np
import pytest
from helpers import ACTIVATIONS, elementwise

from tilery.kernels import epilogue

NAMES = pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])


def exactly(name, x):
    if name == "gelu":
        return ACTIVATIONS[name](x)
    argument = x if name == "silu" else 2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    return x * np.exp(-np.logaddexp(0, -argument))  # which keeps the lower tail's digits


@NAMES
def test_the_error_is_within_the_stated_bound(name):
    sizes = np.concatenate([np.linspace(0, 14, 200_001), np.geomspace(1e-30, 3e38, 50_000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    got, expected = elementwise(epilogue.ACTIVATIONS[name].short, np.float32, x), exactly(name, x.astype(np.float64))
    assert (np.abs(got - expected) / (np.abs(expected) + 2.0**-105)).max() < 2.0**-14


@NAMES
def test_infinities_and_nan(name):
    got = elementwise(epilogue.ACTIVATIONS[name].short, np.float32, np.float32([np.inf, -np.inf, np.nan, 0]))
    np.testing.assert_array_equal(got, [np.inf, 0, np.nan, 0])
