"""`fit` beside the paper's baseline: its time, and its true error on held-out scenarios."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import Any

import torch

import ccnn
from benchmarks import baseline
from benchmarks.memory import measure_peak_memory
from ccnn import models
from ccnn.metrics.law_error import compute_rms_std, compute_w2_error

SEEDS = (0, 1, 2)
PAPER_MODELS = ("ou_gaussian", "ou_uniform", "ou_mixture", "double_well", "multiplicative", "ou_2d")


def make_custom_problem() -> ccnn.Problem:
    """Return a problem on which no setting was tuned."""
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: 0.8 * torch.sin(2 * x) - 0.6 * x + 0.5 * torch.tanh(mu.mean - x) + 0.2 * t,
        sigma=0.45,
        sigma0=lambda t, x, mu: 0.25 + 0.1 * torch.cos(x),
    )
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.25, 0.6)), horizon=1.5, steps=150)


def measure_fit(
    problem: ccnn.Problem, device: str, at: Any = None, seeds: Any = SEEDS, **options: Any
) -> dict[str, float]:
    """Return the mean time and error of `fit` over `seeds`; with `at`, the worst time's error."""
    needs_particles = problem.exact is None and problem.sde.dim > 1
    scenarios = problem.sample(
        10 if needs_particles else 1000 if at is None else 300, seed=2027, device=device
    )
    if needs_particles:
        reference_laws = ccnn.simulate(problem.sde, scenarios, 8000, seed=0)
    else:
        reference_laws = (problem.exact or partial(ccnn.solve, problem.sde))(scenarios, at)
    fit = partial(ccnn.fit, problem, at=at and "all", device=device, progress=False, **options)
    times, errors = [], []
    for seed in seeds:
        start = time.perf_counter()
        net = fit(seed)
        times.append(time.perf_counter() - start)
        errors.append(compute_w2_error(net(scenarios, at), reference_laws).mean(-1).max().item())
    result = dict(
        seconds=mean(times),
        peak_mb=measure_peak_memory(fit),
        error=mean(errors),
        width=compute_rms_std(reference_laws).mean().item(),
    )
    if needs_particles:
        particles = ccnn.simulate(problem.sde, scenarios, 1000, seed=1)
        result |= dict(
            peer="1,000 particles",
            peer_error=compute_w2_error(particles, reference_laws).mean().item(),
        )
    return result


def measure_baseline(name: str, device: str) -> dict[str, Any]:
    """Return the baseline's mean time and error over the same seeds."""
    if device == "cpu":
        runs = [baseline.run_baseline(name, seed) for seed in SEEDS]
        metrics = dict(
            peer_seconds=mean(r["seconds"] for r in runs), peer_error=mean(r["w2"] for r in runs)
        )
        return dict(peer="paper baseline", **metrics)
    baseline.FREQUENCIES = baseline.FREQUENCIES.to(device)
    with torch.device(device):
        start = time.perf_counter()
        baseline.fit_network(baseline.MODELS[name])
        return dict(peer="paper baseline", peer_seconds=time.perf_counter() - start)


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each of the paper's models and each effort."""
    for name in ("ou_gaussian", "ou_2d"):  # compile and warm up
        ccnn.fit(getattr(models, name)(), effort=0.02, device=device, progress=False)
    for name in PAPER_MODELS if device == "cpu" else ("double_well", "multiplicative"):
        problem = getattr(models, name)()
        baseline_metrics = measure_baseline(name, device) if name in baseline.MODELS else {}
        yield (
            dict(operation=f"fit {name}", size="default")
            | measure_fit(problem, device)
            | baseline_metrics
        )
        for effort in ("quick", "accurate") if problem.exact is None else ():
            metrics = measure_fit(problem, device, effort=effort, seeds=[0])
            yield dict(operation=f"fit {name}", size=effort) | metrics | baseline_metrics
        if name == "double_well":
            at = [0.07 + 0.21 * k for k in range(10)]
            metrics = measure_fit(problem, device, at, seeds=[0])
            yield (
                dict(operation=f"fit {name}", size="any time")
                | metrics
                | baseline_metrics
                | dict(peer_error=None)
            )


def measure_richer_models(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for a custom problem and for each further built-in model."""
    yield dict(operation="fit a typed-in equation", size="default") | measure_fit(
        make_custom_problem(), device
    )
    for name in ("shimizu_yamada", "burgers", "kuramoto", "ou_10d", "cucker_smale"):
        metrics = measure_fit(getattr(models, name)(), device, seeds=[0])
        yield dict(operation=f"fit {name}", size="default") | metrics
