"""The cost and the error of `fit` for families of equations, and for a credit portfolio."""

import time
from collections.abc import Iterator
from typing import Any

import torch

import ccnn
from benchmarks import baseline

TEST_SCENARIO_COUNT = 1000
TEST_SEED = 2027
CREDIT_SCENARIO_COUNT = 4000
TRANCHE_POINTS = 0, 0.03, 0.07, 0.15, 0.3, 0.6, 1  # of the portfolio's loss


def make_double_well_family() -> ccnn.Problem:
    """Return the double well with its coupling and both noise levels as parameters."""
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, coupling: x - x**3 + coupling * (mu.mean - x),
        lambda t, x, mu, volatility: volatility,
        lambda t, x, mu, exposure: exposure,
        parameters={"coupling": 0.25, "volatility": 0.5, "exposure": 0.25},
    )
    ranges = {"coupling": (0, 1), "volatility": (0.35, 0.8), "exposure": (0.1, 0.4)}
    return ccnn.Problem(sde, ccnn.models.double_well().initial, 2, 200, parameter_ranges=ranges)


def make_custom_family(parameter_count: int) -> ccnn.Problem:
    """Return a family with up to six parameters, on which no setting was tuned."""
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, ripple, pull, rate, trend: (
            ripple * torch.sin(2 * x) - rate * x + pull * torch.tanh(mu.mean - x) + trend * t
        ),
        lambda t, x, mu, volatility: volatility,
        lambda t, x, mu, exposure: exposure + 0.1 * torch.cos(x),
        parameters=dict(ripple=0.8, volatility=0.45, exposure=0.25, pull=0.5, rate=0.6, trend=0.2),
    )
    ranges = dict(ripple=(0.2, 1), volatility=(0.35, 0.7), exposure=(0.1, 0.3))
    ranges |= dict(pull=(0, 1), rate=(0.4, 1), trend=(-0.3, 0.3))
    selected = dict(list(ranges.items())[:parameter_count])
    family = ccnn.GaussianFamily((-0.5, 0.5), (0.25, 0.6))
    return ccnn.Problem(sde, family, 1.5, 150, parameter_ranges=selected)


def time_fit(problem: ccnn.Problem, device: str) -> tuple[Any, float]:
    """Return the default network, and the seconds that its fit took."""
    start = time.perf_counter()
    net = ccnn.fit(problem, device=device, progress=False)
    return net, time.perf_counter() - start


def summarise_errors(name: str, errors: torch.Tensor, **columns: Any) -> Iterator[dict[str, Any]]:
    """Yield a row with the mean of `errors`, and one with their 99th percentile."""
    for size, error in ("mean", errors.mean()), ("99th percentile", errors.quantile(0.99)):
        yield dict(operation=name, size=size, error=error.item(), **columns)


def measure_relative_errors(laws: ccnn.Law, reference: ccnn.Law) -> torch.Tensor:
    """Return each law's W2 error over the standard deviation of its reference."""
    return ccnn.wasserstein(laws, reference) / reference.std[..., 0]


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield the relative errors of each family; the peer is the fit with no parameter ranges."""
    ccnn.fit(make_double_well_family(), effort=0.01, device=device, progress=False)  # compiles
    cases = [
        ("double well", make_double_well_family(), ccnn.models.double_well()),
        ("a typed-in equation", make_custom_family(3), make_custom_family(0)),
        ("a typed-in equation", make_custom_family(6), make_custom_family(0)),
    ]
    for name, family, single in cases:
        net, seconds = time_fit(family, device)
        scenarios = family.sample(TEST_SCENARIO_COUNT, TEST_SEED, device=device)
        yield from summarise_errors(
            f"fit {name}, {len(family.parameter_ranges)} parameters",
            measure_relative_errors(net(scenarios), ccnn.solve(family.sde, scenarios)),
            seconds=seconds,
            peer="fit without parameters",
            peer_seconds=time_fit(single, device)[1],
        )


def compute_tranche_losses(laws: ccnn.Law) -> torch.Tensor:
    """Return the expected loss of each tranche, as a fraction of the portfolio."""
    losses = 1 - laws.survival_probability.double()
    return losses[:, None].minimum(losses.new_tensor(TRANCHE_POINTS)).mean(0).diff()


def measure_credit(device: str) -> Iterator[dict[str, Any]]:
    """Yield the errors with contagion; the peer is the paper's baseline on the double well."""
    problem = ccnn.models.credit_portfolio()
    ccnn.fit(problem, effort=0.001, device=device, progress=False)  # compiles
    net, seconds = time_fit(problem, device)
    start = time.perf_counter()
    baseline.fit_network(baseline.MODELS["double_well"])
    columns = dict(seconds=seconds, peer="paper baseline", peer_seconds=time.perf_counter() - start)
    scenarios = problem.sample(CREDIT_SCENARIO_COUNT, TEST_SEED, device=device)
    laws, reference = net(scenarios), ccnn.solve(problem.sde, scenarios)
    loss_errors = (laws.survival_probability - reference.survival_probability).abs()
    yield from summarise_errors("fit credit portfolio: loss", loss_errors, **columns)
    law_errors = measure_relative_errors(laws, reference)
    yield from summarise_errors("fit credit portfolio: survivors' law", law_errors, **columns)
    ratios = compute_tranche_losses(laws) / compute_tranche_losses(reference)
    yield dict(
        operation="fit credit portfolio: expected tranche loss",
        size="worst of 6",
        error=(ratios - 1).abs().max().item(),
        **columns,
    )
