"""The default `fit` above one dimension: its CPU time on one thread, and its true error.

To compare with release 0.2.0 in the same run, set `CCNN_RELEASE` to a checkout of it. Errors are
sliced W2, on scenarios that no fit has seen. The truth is `solve` at its default tolerance in the
plane, a closed form for the linear equations, and otherwise two runs of quiet particles.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ccnn
from benchmarks.equations import PROBLEMS, time_fit, time_release_fit
from ccnn.metrics.law_error import compute_rms_std
from ccnn.metrics.wasserstein import make_slicing_directions

SEEDS = 20, 21, 22  # of the fits; settings were compared on other seeds
SCENARIO_SEED = 2027
SOLVED_SCENARIO_COUNT = 128
SIMULATED_SCENARIO_COUNT = 32
PARTICLE_COUNT = 2**17  # in each of two runs; with more noise, the root below is biased low
DIRECTION_COUNT = 32
MAX_SOLVED_SCORE, MAX_SIMULATED_SCORE = 6, 4  # the normal scores of the outermost quantiles


def make_normal_scores(dim: int) -> Tensor:
    """Return the normal scores of the compared quantiles."""
    limit = MAX_SOLVED_SCORE if dim == 2 else MAX_SIMULATED_SCORE
    return torch.linspace(-limit, limit, 20 * limit + 1, dtype=torch.float64)


def compute_quantiles(law: ccnn.Law) -> Tensor:
    """Return the quantiles `(levels, directions, S)` of the projections of `law`."""
    directions = make_slicing_directions(DIRECTION_COUNT, law.dim).to(law.mean)
    levels = torch.special.ndtr(make_normal_scores(law.dim))
    parts = (law[k : k + 1].project(directions).quantile(levels) for k in range(len(law)))
    return torch.cat(list(parts), 2)[..., 0].double()


class Truth:
    """Fresh scenarios of a problem, and two independent estimates of their laws."""

    def __init__(self, problem: ccnn.Problem) -> None:
        sde = problem.sde
        count = SOLVED_SCENARIO_COUNT if sde.dim == 2 else SIMULATED_SCENARIO_COUNT
        self.scenarios = scenarios = problem.sample(count, seed=SCENARIO_SEED)
        if sde.dim == 2:
            laws: list[ccnn.Law] = [ccnn.solve(sde, scenarios)]
        else:
            run = partial(ccnn.simulate, sde, scenarios, PARTICLE_COUNT, quiet=True)
            laws = [run(seed=seed) for seed in (0, 1)]
        self.quantiles = [compute_quantiles(law) for law in laws]
        self.width = compute_rms_std(laws[0]).mean().item()

    def measure_error(self, net: ccnn.LawNet) -> float:
        """Return the mean error. The product of two independent differences has no noise floor."""
        actual = compute_quantiles(net(self.scenarios, extrapolate=True))
        products = (actual - self.quantiles[0]) * (actual - self.quantiles[-1])
        weights = (-make_normal_scores(net.head.dim).square() / 2).softmax(0)
        return (weights @ products.mean(1)).clamp_min(0).sqrt().mean().item()


def measure_problem(
    name: str, seeds: tuple[int, ...], is_compared: bool
) -> Iterator[dict[str, Any]]:
    """Yield a row for each seed; its `size` gives the error that the fit reported."""
    truth, peer_columns = Truth(PROBLEMS[name]()), {}
    if is_compared and (release := time_release_fit(name)):
        peer_error = truth.measure_error(release[0])
        peer_columns = dict(peer="ccnn 0.2.0", peer_seconds=release[1], peer_error=peer_error)
    for seed in seeds:
        net, seconds = time_fit(name, seed)
        yield peer_columns | dict(
            operation=f"fit {name}",
            size=f"seed {seed}, reported error {net.report['error']:.3g}",
            seconds=seconds,
            error=truth.measure_error(net),
            width=truth.width,
        )


def measure_neurons(device: str) -> Iterator[dict[str, Any]]:
    """Yield rows for FitzHugh-Nagumo."""
    return measure_problem("FitzHugh-Nagumo", SEEDS, is_compared=True)


def measure_wells(device: str) -> Iterator[dict[str, Any]]:
    """Yield rows for planar wells."""
    return measure_problem("planar wells", SEEDS, is_compared=True)


def measure_ring(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for wells in four dimensions."""
    return measure_problem("4-D wells", SEEDS[:1], is_compared=True)


def measure_untuned_problems(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each equation, in two to five dimensions, on which no setting was tuned."""
    for name in ("Duffing", "stochastic volatility", "3-D inhibition", "5-D Lorenz-96"):
        yield from measure_problem(name, SEEDS[:1], is_compared=False)


def measure_linear_problems(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each dimension, beside the README's fit in the release, or else here."""
    release = time_release_fit("double well")
    peer = "README's fit" + (" in ccnn 0.2.0" if release else "")
    _, peer_seconds = release or time_fit("double well")
    for name in ("20-D linear", "50-D linear"):
        problem, (net, seconds) = PROBLEMS[name](), time_fit(name)
        scenarios = problem.sample(SIMULATED_SCENARIO_COUNT, seed=SCENARIO_SEED)
        initial, decay = scenarios.initial, math.exp(-2)
        exact = ccnn.Gaussian(
            initial.mean + scenarios.path[:, -1] @ torch.as_tensor(problem.sde.sigma0).T,
            std=(decay * initial.variance + 0.4**2 * (1 - decay) / 2).sqrt(),
        )
        yield dict(
            operation=f"fit {name}",
            size="default",
            seconds=seconds,
            peer=peer,
            peer_seconds=peer_seconds,
            error=ccnn.sliced_wasserstein(net(scenarios, extrapolate=True), exact).mean().item(),
            width=compute_rms_std(exact).mean().item(),
        )
