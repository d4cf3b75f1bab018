"""Games with common noise whose equilibria are known, for tests and benchmarks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import ccnn

SIGMA, SIGMA0 = 0.5, 0.3
HERMITE_NODES, HERMITE_WEIGHTS = map(torch.tensor, np.polynomial.hermite_e.hermegauss(60))


class Case(NamedTuple):
    game: ccnn.Game
    policy: Callable  # of a time, states and the population's mean
    cost: float


def compute_log_cosh(y):
    return torch.logaddexp(y, -y) - math.log(2)


def create_game(running_cost, terminal_cost, drift=lambda t, x, mu, a: a, dim=1, **options):
    initial = ccnn.Gaussian(torch.full((dim,), 0.5, dtype=torch.float64), std=0.3)
    options = {"sigma": SIGMA, "sigma0": SIGMA0, "initial": initial} | options
    return ccnn.Game(
        drift,
        lambda t, x, mu, a: (a**2 / 2 + running_cost(x, mu)).sum(-1),
        lambda x, mu: terminal_cost(x, mu).sum(-1),
        **options,
    )


def create_translation_invariant_case(dim=1):
    """The Cole-Hopf transform gives the policy, in the distance from the mean."""

    def compute_policy(t, x, mean):
        z = torch.linspace(-9, 9, 121, dtype=torch.float64)
        y = 2 * ((x - mean)[..., None] + SIGMA * math.sqrt(1 - t) * z)
        weights = (-(z**2) / 2 - compute_log_cosh(y) / SIGMA**2).softmax(-1)
        return -2 * (weights * y.tanh()).sum(-1)

    game = create_game(lambda x, mu: 0, lambda x, mu: compute_log_cosh(2 * (x - mu.mean)), dim=dim)
    return Case(game, compute_policy, 0.22624 * dim)


def create_anticipating_case(dim=1, sigma0=SIGMA0, is_rotated=False):
    """The value is u(x + m) with u(y) = y^2 / 2 + log cosh y, in each rotated coordinate."""
    matrix = torch.randn(dim, dim, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
    rotation = torch.linalg.qr(matrix).Q if is_rotated else torch.eye(dim, dtype=torch.float64)
    variance = SIGMA**2 + 4 * sigma0**2

    def compute_slope(y):
        return y + (y @ rotation).tanh() @ rotation.T

    def compute_running_cost(x, mu):
        y = x + mu.mean
        return compute_slope(y) ** 2 / 2 - variance * (2 - (y @ rotation).tanh() ** 2) / 2

    game = create_game(
        compute_running_cost,
        lambda x, mu: (x + mu.mean) ** 2 / 2 + compute_log_cosh((x + mu.mean) @ rotation),
        lambda t, x, mu, a: a + mu.expect(lambda z: compute_slope(z + mu.mean)) / 2,
        dim,
        sigma0=sigma0,
    )
    y = rotation.sum(0)[:, None] + 0.3 * HERMITE_NODES
    cost = ((y**2 / 2 + compute_log_cosh(y)) @ HERMITE_WEIGHTS).sum() / HERMITE_WEIGHTS.sum()
    return Case(game, lambda t, x, mean: -compute_slope(x + mean), float(cost))


def compute_deviation_gain(t):
    h = math.tanh(math.sqrt(2) * (1 - t))
    return math.sqrt(2) * (1 + math.sqrt(2) * h) / (math.sqrt(2) + h)


def create_linear_quadratic_case():
    def compute_policy(t, x, mean):
        return -compute_deviation_gain(t) * (x - mean) - math.tanh(1 - t + math.atanh(0.5)) * mean

    game = create_game(
        lambda x, mu: (x - mu.mean / 2) ** 2, lambda x, mu: (x - mu.mean / 2) ** 2 / 2
    )
    return Case(game, compute_policy, 0.31832)


def create_price_impact_case(sigma0=SIGMA0):
    """Carmona and Lacker's model; the cost is that at the default `sigma0`."""

    def compute_policy(t, x, mean):
        w = math.exp(-3 * (1 - t))
        return -compute_deviation_gain(t) * (x - mean) - (4 - w) / (2 + w) * mean

    game = create_game(
        lambda x, mu: x**2 - x * mu.mean_action, lambda x, mu: x**2 / 2, sigma0=sigma0
    )
    return Case(game, compute_policy, 0.60920)


def measure_policy_error(case, policy, shock_count=32):
    """Return the relative L2 error along fresh shocks, in Euler steps under the exact policy."""
    game, step_count, particle_count = case.game, 50, 1000
    generator = torch.Generator().manual_seed(1)
    x = game.initial.sample((particle_count, shock_count), seed=generator).double()
    dt, squares = game.horizon / step_count, torch.zeros(2, dtype=torch.float64)
    for t in np.linspace(0, game.horizon, step_count + 1).tolist():
        mu = ccnn.Empirical(x)
        expected = case.policy(t, x, mu.mean)
        error = policy(t, x, mu) - expected
        squares += torch.stack([error, expected]).square().flatten(1).sum(1)
        noise = torch.randn(x.shape, generator=generator).double() @ game.sigma.T
        noise += torch.randn(x.shape[1:], generator=generator).double() @ game.sigma0.T
        x = x + dt * game.drift(t, x, mu, expected) + math.sqrt(dt) * noise
    return float((squares[0] / squares[1]).sqrt())
