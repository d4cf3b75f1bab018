"""The compiled loops for mixtures, against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import ccnn
from ccnn.laws.numerics.mixture_kernels import _evaluate_normal, invert_mixture_cdfs
from ccnn.laws.numerics.mixture_quantiles import _invert_cdf_by_newton, _invert_cdf_jit

LEVELS = np.array([1e-200, 1e-12, 1e-3, 0.2, 0.5, 0.7, 0.999, 1 - 1e-12])


def test_normal_cdf_and_density_keep_their_relative_precision():
    z = np.linspace(-37, 9, 2001)
    cdf, density = np.transpose([_evaluate_normal(value) for value in z])
    tolerance = 1e-15 * (4 + z**2)  # the condition number is z^2
    assert (abs(cdf / special.ndtr(z) - 1) < tolerance).all()
    assert (abs(density * np.sqrt(2 * np.pi) * np.exp(z**2 / 2) - 1) < tolerance).all()


@given(st.integers(0, 2**16), st.integers(2, 20), st.sampled_from([0.1, 1, 1e3]), st.booleans())
def test_quantiles_invert_the_cdf_from_any_estimate(seed, component_count, spread, has_estimate):
    rng = np.random.default_rng(seed)
    shape = (50, component_count)
    w = special.softmax(4 * rng.normal(size=shape), 1)
    m, s = spread * rng.normal(size=shape), np.exp(2 * rng.normal(size=shape))
    x = 10 * spread * rng.normal(size=(50, len(LEVELS))) * (1 if has_estimate else np.nan)
    invert_mixture_cdfs(np.tile(LEVELS, (50, 1)), w, m, s, x, 1.6e-15)
    signs, tails = np.where(LEVELS > 0.5, -1, 1), np.minimum(LEVELS, 1 - LEVELS)

    def compute_tails(points):
        z = signs[:, None] * (points[..., None] - m[:, None]) / s[:, None]
        return (w[:, None] * special.ndtr(z)).sum(-1)

    margin = 4 * signs * np.spacing(abs(x))
    assert (compute_tails(x - margin) < tails * (1 + 1e-11)).all()
    assert (compute_tails(x + margin) > tails * (1 - 1e-11)).all()


@pytest.mark.parametrize("location", [0.0, 2.0])
def test_a_quantile_on_a_point_mass_moves_with_it(location):
    means = torch.tensor([[-1], [location], [3]], dtype=torch.float64, requires_grad=True)
    law = ccnn.GaussianMixture([0.2, 0.6, 0.2], means, [[[1]], [[0]], [[1]]])
    quantiles = law.quantile([0.3, 0.7])
    assert quantiles.flatten().tolist() == pytest.approx([location] * 2, abs=1e-90)
    gradient = torch.autograd.grad(quantiles.sum(), means)[0]
    assert gradient.flatten().tolist() == pytest.approx([0, 2, 0])


def test_the_iteration_for_other_devices_matches_the_compiled_loop():
    rng = np.random.default_rng(0)
    logits, m, log_stds = torch.from_numpy(rng.normal(size=(3, 5, 40, 1)))
    parameters = torch.tensor(LEVELS[:5]), logits.softmax(0), m, log_stds.exp()
    expected = _invert_cdf_jit(*parameters, None, 1.6e-15)
    torch.testing.assert_close(_invert_cdf_by_newton(*parameters), expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("rtol", [1.6e-15, 1e-9])
def test_many_levels_keep_their_precision_when_distant_components_are_skipped(rtol):
    rng = np.random.default_rng(0)
    w = special.softmax(3 * rng.normal(size=(20, 8)), 1)
    m, s = 3 * rng.normal(size=w.shape), np.exp(rng.normal(size=w.shape) - 1)
    levels, x = special.ndtr(np.linspace(-9, 7, 700)), np.full((20, 700), np.nan)
    invert_mixture_cdfs(np.tile(levels, (20, 1)), w, m, s, x, rtol)
    z = np.where(levels > 0.5, -1, 1)[:, None] * (x[..., None] - m[:, None]) / s[:, None]
    tails = (w[:, None] * special.ndtr(z)).sum(-1)
    assert abs(tails / np.minimum(levels, 1 - levels) - 1).max() < max(30 * rtol, 1e-12)
