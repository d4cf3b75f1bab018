"""Learned functionals against V on 200 particles: `python -m benchmarks.functionals [NAME ...]`.

The exit status is 1 if an error is above 3%. Out-of-range particles raise `OutOfRangeError`.
"""

import argparse
import sys

import torch
from torch import Tensor

import ccnn
from ccnn.cylindrical.functionals import Functional, moment_functional, quantile_functional
from ccnn.cylindrical.range_calibration import estimate_error

ERROR_LIMIT = 0.03  # in relative L2
PARTICLE_COUNT = 200
SCENARIO_COUNT = 200
FAMILY = ccnn.GaussianFamily(mean=(-0.3, 0.3), std=(0.3, 0.6))


def compute_squared_deviation(x: Tensor, mu: ccnn.Law) -> Tensor:
    """Return the README's functional."""
    return (x - mu.mean) ** 2


def compute_squared_distance(x: Tensor, mu: ccnn.Law) -> Tensor:
    """Return the tour's functional."""
    return ((x - mu.mean) ** 2 + mu.variance).sum(-1)


def compute_call_payoff(x: Tensor, mu: ccnn.Law) -> Tensor:
    """Return a call on x, struck at the 60% quantile."""
    return (x - mu.quantile(0.6)).relu()


def compute_z_score(x: Tensor, mu: ccnn.Law) -> Tensor:
    """Return the standardised point."""
    return (x - mu.mean) / mu.std


def build_problem(drift, sigma, sigma0, initial=FAMILY, horizon=1.0, dim=1) -> ccnn.Problem:
    """Return a problem of 50 steps."""
    return ccnn.Problem(ccnn.MeanFieldSDE(drift, sigma, sigma0, dim=dim), initial, horizon, 50)


# The first three equations were used to choose the training settings; the others were not.
CASES: dict[str, tuple[ccnn.Problem, Functional]] = {
    "constant_variance": (
        build_problem(lambda t, x, mu: 2 * (mu.mean - x) + 1, 0.3, 0.5, horizon=2.0),
        compute_squared_deviation,
    ),
    "double_well": (ccnn.models.double_well(), quantile_functional),
    "multiplicative": (ccnn.models.multiplicative(), moment_functional),
    "fixed_start": (
        build_problem(lambda t, x, mu: 0.5 * mu.mean - x, 0.4, 0.2, ccnn.Gaussian(1, std=0.2)),
        lambda x, mu: mu.cdf(x),
    ),
    "no_common_noise": (
        build_problem(lambda t, x, mu: 3 * (1 - x), 0.5, 0.0, horizon=2.0),
        compute_squared_distance,
    ),
    "geometric": (
        build_problem(
            lambda t, x, mu: 0.05 * x,
            lambda t, x, mu: 0.3 * x,
            lambda t, x, mu: 0.2 * x,
            ccnn.GaussianFamily(mean=(90, 110), std=(2, 5)),
        ),
        compute_squared_distance,
    ),
    "sine_coupling": (
        build_problem(lambda t, x, mu: torch.sin(mu.mean - x) - t * x, 0.3, 0.3),
        compute_call_payoff,
    ),
    "variance_feedback": (
        build_problem(
            lambda t, x, mu: -x * (1 + mu.variance), lambda t, x, mu: 0.3 + 0.1 * x.tanh(), 0.3
        ),
        compute_z_score,
    ),
    "linear_plane": (
        build_problem(
            lambda t, x, mu: 3 * (mu.mean - x) + 0.5 * x.flip(-1), 0.3, [[0.4], [0.2]], dim=2
        ),
        compute_squared_distance,
    ),
    "cubic_plane": (
        build_problem(
            lambda t, x, mu: x - x**3 + 0.5 * (mu.mean - x).flip(-1), 0.5, [[0.3], [0.1]], dim=2
        ),
        compute_squared_deviation,
    ),
}


def measure_case(name: str) -> float:
    """Fit one case, print its errors, and return the error on simulated particles."""
    problem, V = CASES[name]
    net = ccnn.fit(problem, effort="quick", progress=False)
    psi = ccnn.fit_functional(V, net, problem, progress=False)
    scenarios = problem.sample(SCENARIO_COUNT, seed=1)
    particles = ccnn.simulate(problem.sde, scenarios, PARTICLE_COUNT, seed=2)
    error, standard_error = estimate_error(
        psi(particles.points, particles), V(particles.points, particles)
    )
    print(
        f"{name}: {error:.2%} +/- {standard_error:.2%}; reported {psi.report['cloud_error']:.2%}, "
        f"on predicted laws {psi.report['error']:.3%}; min_particles={psi.min_particles}",
        flush=True,
    )
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    errors = [measure_case(name) for name in parser.parse_args().names or CASES]
    sys.exit(not all(error <= ERROR_LIMIT for error in errors))
