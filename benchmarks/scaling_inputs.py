"""Seeded inputs of a given size, for the cases of `scaling_cases.py`."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import ccnn
from ccnn.laws.numerics.soft_clamp import SoftClamp
from ccnn.studies.runner import published

PROBLEM = ccnn.models.double_well()
LINEAR_PROBLEM = ccnn.models.ou_gaussian()
PLANAR_PROBLEM = ccnn.models.ou_2d()
NORMAL = ccnn.Gaussian(0.0, std=1.0)
BARRON = ccnn.metrics.Barron()
KERNEL = ccnn.GaussianKernel(1.0)
KERNELS = {
    "GaussianKernel": KERNEL,
    "MaternKernel": ccnn.MaternKernel(1.0),
    "metrics.ArcCosineKernel": ccnn.metrics.ArcCosineKernel(),
    "metrics.CustomKernel": ccnn.metrics.CustomKernel(lambda x, y: x @ y.T),
}
DISTINCT_LAW_COUNT = 200  # a larger batch repeats these, so that the inputs cost little
get_directory = cache(tempfile.TemporaryDirectory)


def sample_points(*shape: int, seed: int = 0) -> torch.Tensor:
    """Return normal points with mean `seed / 10`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + seed / 10


def sample_pair(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return sample_points(*shape), sample_points(*shape, seed=1)


def make_problem(steps: int, problem: Any = PROBLEM) -> Any:
    return ccnn.Problem(problem.sde, problem.initial, problem.horizon, steps)


def sample_scenarios(count: int, steps: int | None = None, problem: Any = PROBLEM) -> Any:
    """Return scenarios of `problem`, on `steps` steps if given."""
    return (make_problem(steps, problem) if steps else problem).sample(count, seed=1)


@cache
def fit_network() -> Any:
    """Return the README's network, at the lowest effort that gives its architecture."""
    return ccnn.fit(PROBLEM, effort=0.3, progress=False)


@cache
def fit_chainable_network() -> Any:
    return ccnn.fit(PROBLEM, effort=0.12, rollout=True, progress=False)


@cache
def fit_family_network() -> tuple[Any, Any]:
    """Return a network with a parameter, and its problem."""
    sde = ccnn.MeanFieldSDE(lambda t, x, mu, rate: -rate * x, 0.4, 0.3, parameters={"rate": 1.0})
    problem = ccnn.Problem(sde, PROBLEM.initial, 1, 20, parameter_ranges={"rate": (0.5, 1.5)})
    return ccnn.fit(problem, effort=0.1, progress=False), problem


@cache
def fit_functional_network() -> Any:
    functional = ccnn.networks.moment_functional
    return ccnn.fit_functional(functional, fit_network(), PROBLEM, effort=0.1, progress=False)


@cache
def _make_distinct_laws(kind: str) -> Any:
    scenarios = sample_scenarios(DISTINCT_LAW_COUNT)
    match kind:
        case "mixture":
            return fit_network()(scenarios, extrapolate=True)
        case "grid":
            return ccnn.solve(PROBLEM.sde, scenarios)
        case "bounded mixture":
            clamp = SoftClamp(*torch.tensor([-1, torch.inf, 0.1]))
            return ccnn.BoundedMixture._from_parts(_make_distinct_laws("mixture"), clamp)
        case "sample":
            return ccnn.Empirical(sample_points(500, DISTINCT_LAW_COUNT, 1))
        case "box":
            return ccnn.Uniform(low := sample_points(DISTINCT_LAW_COUNT, 1), low + 2)
        case "planar mixture":
            means, roots = (sample_points(DISTINCT_LAW_COUNT, 4, *s) for s in ([2], [2, 2]))
            return ccnn.GaussianMixture([1] * 4, means, roots @ roots.mT + torch.eye(2) / 10)
    assert kind == "planar grid"
    return ccnn.solve(PLANAR_PROBLEM.sde, sample_scenarios(2, 10, PLANAR_PROBLEM))


def make_laws(count: int, kind: str = "mixture", shift: int = 0) -> Any:
    """Return `count` laws; `shift` rotates them along the batch."""
    laws = _make_distinct_laws(kind)
    return laws[(torch.arange(count) + shift) % len(laws)]


def make_law_pair(count: int, kind: str = "mixture") -> tuple[Any, Any]:
    return make_laws(count, kind), make_laws(count, kind, shift=1)


def make_examples(count: int) -> tuple[Any, Any]:
    """Return scenarios, and observations of their laws."""
    scenarios = sample_scenarios(count, problem=LINEAR_PROBLEM)
    return scenarios, LINEAR_PROBLEM.exact(scenarios).sample(50, seed=0)


def make_observed_family(count: int) -> tuple[Any, Any, Any]:
    """Return a network with a parameter, scenarios, and observations of their laws."""
    net, problem = fit_family_network()
    scenarios = problem.sample(count, seed=1).replace(parameters={"rate": 1.0})
    return net, scenarios, net(scenarios, extrapolate=True).sample(100, seed=0)


def make_long_scenarios(horizon_count: int) -> tuple[Any, Any]:
    longer = ccnn.Problem(PROBLEM.sde, PROBLEM.initial, 2 * horizon_count, 200 * horizon_count)
    return fit_chainable_network(), longer.sample(20, seed=1)


def make_noise_observations(count: int) -> tuple[Any, Any, Any]:
    scenarios = sample_scenarios(count)
    return fit_network(), scenarios.initial, fit_network()(scenarios).sample(100, seed=0)


@cache
def infer_noise(count: int) -> Any:
    return ccnn.infer_common_noise(*make_noise_observations(count))


def make_report(count: int) -> Any:
    return ccnn.networks.compare(make_laws(count), make_laws(count, "grid"))


def make_panel(date_count: int, unit_count: int, is_long: bool = False) -> tuple[Any, Any]:
    """Return a panel of units that follow a driver, and the driver on five times the dates."""
    days = pd.date_range("1990-01-01", periods=5 * date_count, freq="h")
    driver = pd.Series(sample_points(len(days)).double().cumsum(0).numpy(), days)
    noise = sample_points(date_count, unit_count, seed=1).numpy()
    panel = pd.DataFrame(driver[::5].diff().fillna(0).to_numpy()[:, None] + noise, days[::5])
    panel = panel.add_prefix("unit ")
    return panel.stack().sample(frac=1, random_state=0) if is_long else panel, driver


def make_windows(count: int) -> Any:
    return ccnn.panel_windows(*make_panel(count + 1, 30))


def get_path(name: str = "file") -> Path:
    return Path(get_directory().name) / name


def save_laws(count: int) -> Path:
    make_laws(count).save(path := get_path())
    return path


def save_shards(count: int) -> list[Path]:
    """Write `count` examples to two shards."""
    scenarios, points = make_examples(count)
    paths = [get_path(f"shard-{k}") for k in range(2)]
    for k, path in enumerate(paths):
        ccnn.networks.save_shard(path, scenarios[k::2], points[:, k::2])
    return paths


def make_lq_game(dim: int = 1) -> Any:
    initial = ccnn.Gaussian(torch.ones(dim), std=0.3)
    return ccnn.LQGame(Q=1, S=0.5, sigma=0.5, initial=initial)


@cache
def solve_crowd() -> Any:
    return ccnn.solve_game(ccnn.games.crowd())


def make_game_states(count: int) -> tuple[float, torch.Tensor, Any]:
    """Return a time, states and a law at which to evaluate a game."""
    law = solve_crowd().flow(0.5)
    return 0.5, law.sample(count, seed=0).double(), law


def make_nodes(count: int) -> torch.Tensor:
    return torch.linspace(-2, 2, count)


@cache
def fit_potential() -> Any:
    return ccnn.metrics.fit_bias_potential(sample_points(1000, 1).clamp(-2, 2), make_nodes(101))


def make_series(count: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return make_nodes(count), {"a": sample_points(count), "b": sample_points(count, seed=1)}


def make_history(count: int) -> dict[str, list[float]]:
    losses = np.geomspace(1, 0.01, count).tolist()
    return {"step": list(range(count)), "training": losses, "validation": losses}


def read_results(name: str, query: str, copy_count: int) -> pd.DataFrame:
    return pd.concat([published(name).query(query)] * copy_count)
