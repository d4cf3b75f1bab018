"""`solve` between two absorbing barriers beside PyDDM, at equal error.

The job is the survival probability under each of 1,000 Brownian shocks, to a mean error of 2e-4.
PyDDM follows the straight lines between a shock's values, and `solve` also counts the crossings
of the bridge between them. Each is compared with a dense quadrature of its own definition. PyDDM
gets the cheapest accurate setting of a list, or the last if none is accurate, which `peer_error`
then shows. Its time is scaled up from a few shocks.
"""

import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ccnn
from benchmarks.memory import measure_peak_memory
from benchmarks.timing import time_call

DRIFT, SIGMA, SIGMA0 = 0.1, 0.4, 0.3
START, WIDTH = 0.6, 2.0  # the barriers are at 0 and at WIDTH
STEP_COUNT = 50  # of the shocks, up to time 1
SHOCK_COUNT = 1000
CHECKED_SHOCK_COUNT = 8  # shocks on which the errors, and the peer's time, are measured
MAX_ERROR = 2e-4  # mean absolute error of the survival probability
QUADRATURE_NODE_COUNT = 300  # Gauss-Legendre nodes: over five for each standard deviation of a step
TOLERANCES = 8e-4, 2e-4  # one step for each of the shock's, and the default
# The method, the spacing and the substeps of each step of the shock, from the cheapest up.
# `solve_numerical_c` is implicit Euler in C, and `solve_numerical_cn` is Crank-Nicolson.
PEER_SETTINGS = (
    ("solve_numerical_c", 0.02, 32),
    ("solve_numerical_c", 0.02, 64),
    ("solve_numerical_c", 0.02, 128),
    ("solve_numerical_c", 0.01, 128),
    ("solve_numerical_cn", 0.005, 8),
    ("solve_numerical_c", 0.01, 256),
    ("solve_numerical_cn", 0.005, 32),
)


def integrate_survival(increments: np.ndarray, bridge_variance: float) -> float:
    """Return the survival under one shock, by quadrature of each step's killed kernel."""
    roots, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODE_COUNT)
    y, h = (roots[:, None] + 1) * WIDTH / 2, 1 / STEP_COUNT
    x, masses = np.array([START]), np.ones(1)
    for increment in increments:
        z = (y - x - DRIFT * h - SIGMA0 * increment) / (SIGMA * h**0.5)
        kernel = np.exp(-(z**2) / 2) / (SIGMA * (2 * np.pi * h) ** 0.5)
        for distances in (x * y, (WIDTH - x) * (WIDTH - y)):
            kernel *= -np.expm1(-2 * distances / (bridge_variance * h))
        x, masses = y[:, 0], kernel @ masses * weights * WIDTH / 2
    return float(masses.sum())


def run_pyddm(shocks: np.ndarray, method: str, spacing: float, substep_count: int) -> np.ndarray:
    """Return PyDDM's survival probability under each row of increments."""
    import pyddm

    pyddm.set_log_level(logging.ERROR)
    dt = 1 / (STEP_COUNT * substep_count)
    lag = dt / 2 if method == "solve_numerical_c" else 0  # implicit Euler reads a step's end

    class ShockDrift(pyddm.Drift):
        name, required_parameters = "shock", ["rates"]

        def get_drift(self, t: float, **_: Any) -> float:
            index = int((t - lag) * STEP_COUNT + 1e-9)
            return self.rates[min(max(index, 0), STEP_COUNT - 1)]

    survivals = []
    for increments in shocks:
        model = pyddm.Model(
            drift=ShockDrift(rates=tuple((DRIFT + SIGMA0 * STEP_COUNT * increments).tolist())),
            noise=pyddm.NoiseConstant(noise=SIGMA),
            bound=pyddm.BoundConstant(B=WIDTH / 2),
            IC=pyddm.ICPoint(x0=START - WIDTH / 2),
            overlay=pyddm.OverlayNone(),
            dx=spacing,
            dt=dt,
            T_dur=1,
        )
        survivals.append(getattr(model, method)().prob_undecided())
    return np.array(survivals)


def measure_peer(shocks: np.ndarray) -> tuple[float, float, str]:
    """Return the seconds for each shock, the error and the settings of the first accurate run."""
    expected = [integrate_survival(increments, SIGMA**2) for increments in shocks]
    run_pyddm(shocks[:1], *PEER_SETTINGS[0])  # imports
    for method, spacing, count in PEER_SETTINGS:
        start_time = time.perf_counter()
        actual = run_pyddm(shocks, method, spacing, count)
        seconds = (time.perf_counter() - start_time) / len(shocks)
        if (error := float(np.abs(actual - expected).mean())) <= MAX_ERROR:
            break
    return seconds, error, f"{method}, dx={spacing}, {count} substeps"


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each tolerance of `solve`, and one for each credit model."""
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: DRIFT, SIGMA, SIGMA0, lower=ccnn.Absorbing(0), upper=ccnn.Absorbing(WIDTH)
    )
    problem = ccnn.Problem(sde, ccnn.Gaussian(START, std=0), horizon=1, steps=STEP_COUNT)
    scenarios = problem.sample(SHOCK_COUNT, seed=0)
    shocks = scenarios.path[:CHECKED_SHOCK_COUNT, :, 0].double().diff().numpy()
    expected = [integrate_survival(increments, SIGMA**2 + SIGMA0**2) for increments in shocks]
    peer_seconds, peer_error, settings = measure_peer(shocks)
    for tolerance in TOLERANCES:
        run = partial(ccnn.solve, sde, scenarios, tolerance=tolerance, device=device)
        actual = run().survival_probability[:CHECKED_SHOCK_COUNT].cpu().numpy()
        yield dict(
            operation=f"solve, two barriers, tolerance {tolerance:g}",
            size=f"{SHOCK_COUNT:,} shocks",
            seconds=time_call(run),
            peak_mb=measure_peak_memory(run),
            peer=f"PyDDM ({settings})",
            peer_seconds=peer_seconds * SHOCK_COUNT,
            error=float(np.abs(actual - expected).mean()),
            peer_error=peer_error,
        )
    for name in ("credit_portfolio", "default_intensities"):
        problem = getattr(ccnn.models, name)()
        run = partial(ccnn.solve, problem.sde, problem.sample(SHOCK_COUNT, seed=0), device=device)
        yield dict(
            operation=f"solve, {name}", size=f"{SHOCK_COUNT:,} shocks", seconds=time_call(run)
        )
