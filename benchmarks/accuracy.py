"""The default `fit` on eight equations: its errors, its error bound, and starts from samples.

Run `python -m benchmarks.accuracy [NAME ...]`. No setting was tuned on the last four equations.
Errors are W2 distances from `solve`, over the law's standard deviation.
"""

import sys
import time

import pandas as pd
import torch

import ccnn
from benchmarks.baseline import run_baseline
from benchmarks.fitting import make_custom_problem
from ccnn.training.augmentation import augment_paths

SCENARIO_COUNT = 500
SAMPLE_SIZES = 100, 200, 5000
SAMPLE_COUNT = 50  # of each size
FAMILY = ccnn.GaussianFamily(mean=(-1, 1), std=(0.2, 0.6))


def make_problem(drift, sigma, sigma0, horizon):
    return ccnn.Problem(ccnn.MeanFieldSDE(drift, sigma, sigma0), FAMILY, horizon, steps=100)


PROBLEMS = {
    "double well": ccnn.models.double_well(),
    "multiplicative": ccnn.models.multiplicative(),
    "forced": make_problem(
        lambda t, x, mu: (3 * t).sin() - x.tanh() + 0.5 * (mu.mean - x).sin(),
        0.5,
        lambda t, x, mu: 0.3 + 0.1 * x.cos(),
        1.5,
    ),
    "two noises": make_problem(
        lambda t, x, mu: -0.5 * x**3 + 0.5 * (mu.mean - x),
        0.5,
        lambda t, x, mu: torch.stack([0.25 + 0 * x, 0.15 * x.tanh()], -1),
        1,
    ),
    "periodic": make_custom_problem(),
    "rank-based": make_problem(lambda t, x, mu: 0.5 - mu.cdf(x) - 0.3 * x, 0.4, 0.3, 1),
    "volatility feedback": make_problem(
        lambda t, x, mu: -x, lambda t, x, mu: 0.3 + 0.2 * mu.mean.tanh() + 0.05 * x.sin(), 0.3, 1
    ),
    "skewed": make_problem(lambda t, x, mu: 1 - (0.7 * x).exp() - 0.3 * mu.mean, 0.6, 0.4, 1),
}


def measure_errors(net, problem, scenarios):
    """Return the W2 errors and the laws' standard deviations."""
    truth = ccnn.solve(problem.sde, scenarios)
    return ccnn.wasserstein(net(scenarios, extrapolate=True), truth), truth.std[:, 0]


def measure_problem(problem):
    start = time.perf_counter(), time.process_time()
    net = ccnn.fit(problem, progress=False)
    row = {"seconds": time.perf_counter() - start[0], "CPU seconds": time.process_time() - start[1]}
    scenarios = problem.sample(SCENARIO_COUNT, seed=2028)
    scenarios = scenarios[~net.outside(scenarios)]
    errors, stds = measure_errors(net, problem, scenarios)
    row |= {"W2": errors.mean(), "mean %": 100 * (errors / stds).mean()}
    row["99th %"] = 100 * (errors / stds).quantile(0.99)
    ratios = net.estimate_error(scenarios) / errors
    row |= {"covered": (ratios >= 1).float().mean(), "bound / error": ratios.median()}
    large = augment_paths(scenarios[: SCENARIO_COUNT // 2], problem.horizon, seed=1, every=1)
    large = large[~net.outside(large)]
    is_covered = net.estimate_error(large) >= measure_errors(net, problem, large)[0]
    row["large covered"] = is_covered.float().mean()
    for size in SAMPLE_SIZES:
        observed = scenarios[:SAMPLE_COUNT]
        observed = observed.replace(initial=ccnn.Empirical(observed.initial.sample(size, size)))
        errors, stds = measure_errors(net, problem, observed)
        row[f"{size} points"] = (~net.outside(observed) & (errors < 0.01 * stds)).float().mean()
    return {name: float(value) for name, value in row.items()}


if __name__ == "__main__":
    ccnn.fit(PROBLEMS["double well"], effort=0.02, progress=False)  # compile
    table = {name: measure_problem(PROBLEMS[name]) for name in sys.argv[1:] or PROBLEMS}
    print(pd.DataFrame(table).T.to_string(float_format="{:.3g}".format))
    print(f"The paper's baseline on the double well: {run_baseline('double_well', 0)['seconds']} s")
