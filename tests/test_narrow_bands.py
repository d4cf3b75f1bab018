"""`expect` finds a band that lies between its points."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ccnn

BAND_EXPRESSIONS = {
    "and": lambda x, low, high: (x > low) & (x < high),
    "difference": lambda x, low, high: (x > low).float() - (x >= high).float(),
    "abs": lambda x, low, high: (x - (low + high) / 2).abs() < (high - low) / 2,
    "square": lambda x, low, high: (x - (low + high) / 2) ** 2 < ((high - low) / 2) ** 2,
    "clamp": lambda x, low, high: (x.clamp(low, high) - x).abs() <= 0,
}


@pytest.mark.parametrize("band", BAND_EXPRESSIONS.values(), ids=BAND_EXPRESSIONS)
def test_expect_resolves_a_band_of_a_thousandth_of_the_std(band):
    actual = ccnn.Gaussian(0, std=1).expect(lambda x: band(x, 0.3, 0.301)).item()
    assert actual == pytest.approx(stats.norm.cdf(0.301) - stats.norm.cdf(0.3), rel=1e-3)


@given(st.floats(-2, 2), st.floats(-7, -2))
def test_expect_resolves_a_band_of_any_width_added_to_a_trend(low, log_width):
    high, law = low + 10**log_width, ccnn.Gaussian(np.zeros(1), std=1)
    mass = stats.norm.cdf(high) - stats.norm.cdf(low)
    actual = law.expect(lambda x: x + ((x > low) & (x < high)).double() / mass)
    assert actual.item() == pytest.approx(1, rel=1e-5)


def test_expect_resolves_a_narrow_butterfly_for_each_law_type():
    nodes, width = np.linspace(-6, 6, 121), 1e-5
    for law in (
        ccnn.GaussianMixture(np.array([0.4, 0.6]), [[[-1], [1]], [[0], [2]]], [[[1]], [[0.5]]]),
        ccnn.Uniform(np.array([-1.0]), 2),
        ccnn.GridLaw(nodes, np.exp(-(nodes**2) / 2)),
    ):
        actual = law.expect(lambda x: x + (width - (x - 0.3217).abs()).relu() / width**2) - law.mean
        torch.testing.assert_close(actual[..., 0], law.log_prob(0.3217).exp(), rtol=1e-4, atol=0)
