"""An Ornstein-Uhlenbeck family, and a `LawNet` that returns its closed form with no training."""

import numpy as np
import torch

import ccnn
from ccnn.equations.scenarios import as_times
from ccnn.features.parameters import ParameterSpace
from ccnn.mdn.training import make_encoder

TRUTH = {"rate": 1.2, "sigma": 0.5, "sigma0": 0.4}
RANGES = {"rate": (0.5, 2.0), "sigma": (0.3, 0.8), "sigma0": (0.2, 0.8)}
DEFAULTS = TRUTH | {"extra_sigma": 0.0, "hazard": 0.0}
SDE = ccnn.MeanFieldSDE(
    lambda t, x, mu, rate: -rate * x,
    lambda t, x, mu, sigma: sigma,
    lambda t, x, mu, sigma0: sigma0,
    parameters=TRUTH,
)
PROBLEM = ccnn.Problem(
    SDE, ccnn.GaussianFamily((-1, 1), (0.2, 0.6)), 1, 20, parameter_ranges=RANGES
)


def sample_scenarios(count, seed=0, **parameters):
    return PROBLEM.sample(count, seed, dtype=torch.float64).replace(parameters=TRUTH | parameters)


def compute_responses(rate, dates, grid):
    """Return the weights `(T, S, steps)` of the increments of the noise in the mean."""
    grid = torch.tensor(grid)
    kernel = (-rate[:, None] * (dates[:, None, None] - grid).relu()).exp()
    return kernel.diff() / (rate[:, None] * grid.diff())


def compute_exact_law(scenarios, at=None):
    times, has_time_axis = as_times(at, scenarios.grid)
    ones = torch.ones(len(scenarios), dtype=torch.float64)
    rate, sigma, sigma0, extra_sigma, hazard = (
        ones * value for value in (DEFAULTS | scenarios.parameters).values()
    )
    dates = torch.tensor(times)
    shock = (compute_responses(rate, dates, scenarios.grid) * scenarios.path[..., 0].diff()).sum(-1)
    decay = (-rate * dates[:, None]).exp()
    mean = scenarios.initial.mean[:, 0] * decay + sigma0 * shock
    variance = scenarios.initial.variance[:, 0] * decay**2
    variance = variance + (sigma + extra_sigma) ** 2 * (1 - decay**2) / (2 * rate)
    law = ccnn.Gaussian(mean[..., None], std=variance.sqrt()[..., None])
    if "hazard" in scenarios.parameters:
        law = law._with_population((-hazard * dates[:, None]).exp(), None)
    return law if has_time_axis else law[0]


def sample_cohort(scenarios, dates, count, seed):
    """Return the states `(count, T, S, 1)` of the same members at each date."""
    generator = np.random.default_rng(seed)
    laws = compute_exact_law(scenarios, dates)
    deviations = scenarios.initial.std * torch.tensor(
        generator.normal(size=(count, len(scenarios), 1))
    )
    points = []
    for step, mean in zip(np.diff(dates, prepend=0), laws.mean):
        decay = np.exp(-TRUTH["rate"] * step)
        std = TRUTH["sigma"] * np.sqrt((1 - decay**2) / (2 * TRUTH["rate"]))
        deviations = decay * deviations + torch.tensor(generator.normal(0, std, deviations.shape))
        points.append(mean + deviations)
    return torch.stack(points, 1)


class ExactNet(ccnn.LawNet):
    """The closed form, with every mean shifted by `error` standard deviations."""

    device = torch.device("cpu")

    def __init__(self, ranges=RANGES, error=0.0):
        torch.nn.Module.__init__(self)
        space = ParameterSpace(DEFAULTS, ranges)
        recipe = ccnn.networks.Recipe()
        self.encoder = make_encoder(recipe, sample_scenarios(50), 1, True, parameter_space=space)
        self.required_grid = self.sample_network = None
        self.report = {"relative": error}

    def forward(self, scenarios, at=None, extrapolate=False):
        law = compute_exact_law(scenarios, at)
        shifted = ccnn.Gaussian(law.mean + self.report["relative"] * law.std, std=law.std)
        return shifted._with_population_of(law)
