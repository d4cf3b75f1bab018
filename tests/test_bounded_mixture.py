"""`BoundedMixture` and the soft clamp, against quadrature of the density and sampling."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ccnn
from ccnn.laws.numerics.soft_clamp import SoftClamp
from ccnn.mdn.support import Support

LIMITS = [(0.0, None), (None, 1.5), (-0.2, 1.0)]
LATENT = ccnn.GaussianMixture([0.7, 0.3], [[0.2], [1.0]], [[[0.09]], [[0.04]]]).to(torch.float64)


def make_law(lower, upper, latent=LATENT):
    return Support([lower], [upper], [0.3]).push_forward(latent)


def discretise_density(law):
    edges = torch.linspace(*law.quantile([1e-12, 1 - 1e-12])[:, 0], 40_001, dtype=torch.float64)
    x = (edges[1:] + edges[:-1]) / 2
    return x, law.log_prob(x).exp() * edges.diff()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-4, 4), st.floats(0.05, 50), st.booleans())
def test_soft_clamp_is_inverted(z_score, width, is_one_sided):
    parts = [0, math.inf if is_one_sided else width, 1]
    clamp = SoftClamp(*torch.tensor(parts, dtype=torch.float64))
    y = torch.tensor([z_score, width + z_score], dtype=torch.float64, requires_grad=True)
    restored = clamp.invert_points(clamp.map_points(y))
    torch.testing.assert_close(restored, y, atol=1e-7, rtol=0)
    assert torch.autograd.grad(restored.sum(), y)[0].tolist() == pytest.approx([1, 1], abs=1e-6)


@pytest.mark.parametrize("limits", LIMITS)
def test_every_method_agrees_with_the_density(limits):
    law = make_law(*limits)
    x, masses = discretise_density(law)
    mean = masses @ x
    shortfall = masses @ (law.quantile(0.1) - x).relu() / 0.1 - law.quantile(0.1)
    pairs = [
        (1, masses.sum()),
        (law.mean, mean),
        (law.variance, masses @ (x - mean) ** 2),
        (law.cdf(0.4), masses[x < 0.4].sum()),
        (0.3, masses[x < law.quantile(0.3)].sum()),
        (law.characteristic([3.0]).imag, masses @ (3 * x).sin()),
        (law.expect(lambda x: (x > 0.4) * x), masses @ ((x > 0.4) * x)),
        (ccnn.expected_shortfall(law, 0.9), shortfall),
        (law.project([-2.0]).quantile(0.7), -2 * law.quantile(0.3)),
        (ccnn.wasserstein(law, ccnn.Gaussian(0.4, std=0), p=1), masses @ (x - 0.4).abs()),
        (ccnn.wasserstein(law, law._shift_and_scale(x[:1] * 0 + 0.01, x[:1] * 0 + 1)), 0.01),
    ]
    actual, expected = ([float(value) for value in column] for column in zip(*pairs))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_no_mass_lies_outside_the_domain():
    law = make_law(-0.2, 1.0).to(torch.float32)
    assert law.cdf([-1.0, -0.2, 1.0]).flatten().tolist() == [0, 0, 1]
    assert law.log_prob([-0.3, 1.1]).tolist() == [-math.inf] * 2
    for points in law.sample(10**4, seed=0), law.atoms()[0], law.quantile([0, 1]):
        assert -0.2 - 1e-8 <= points.min() < points.max() <= 1


@pytest.mark.parametrize("limits", LIMITS)
def test_gradients_match_finite_differences(limits):
    def compute_statistics(means):
        law = make_law(*limits, ccnn.GaussianMixture(LATENT.weights, means, LATENT.covariances))
        values = [
            law.std,
            law.log_prob(0.05),
            law.standardised().cdf(0.1),
            ccnn.expected_shortfall(law),
            law.expect(lambda x: (x > 0.4) * x),
        ]
        return torch.cat([value.flatten() for value in values])

    means = LATENT.means.clone().requires_grad_()
    assert torch.autograd.gradcheck(compute_statistics, means, eps=1e-4, atol=1e-4)


def test_each_coordinate_has_its_own_limits(tmp_path):
    latent = ccnn.Gaussian([0.2, 0.0], cov=[[0.09, 0.1], [0.1, 0.25]])
    Support([0.0, None], [None, None], [0.3, 0.3]).push_forward(latent).save(tmp_path / "law")
    law = ccnn.load(tmp_path / "law")
    sample = law.sample(10**5, seed=0)
    assert sample[:, 1].min() < 0 < sample[:, 0].min()
    torch.testing.assert_close(law.covariance, sample.T.cov(), atol=3e-3, rtol=0)
    torch.testing.assert_close(law.expect(lambda x: x), sample.mean(0), atol=5e-3, rtol=0)
