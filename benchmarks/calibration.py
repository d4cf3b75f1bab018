"""`calibrate` beside SciPy's optimiser over `solve`, on 50 cross-sections of 200 points."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import minimize

import ccnn
from benchmarks.families import make_double_well_family
from benchmarks.timing import _time_once, time_call

TRUTH = {"coupling": 0.4, "volatility": 0.55, "exposure": 0.3}
SCENARIO_COUNT = 50
POINT_COUNT = 200
DIFFERENCE_STEP = 1e-3  # in the parameters; above the roughness of the solver's interpolation
LOSS_TOLERANCE = 1e-5  # nats for each point; a step of half a standard error gains as much
EFFORT = 0.3  # the lowest that gives the default architecture, and so its speed


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield the timings; an error is the largest distance from the truth, in standard errors."""
    problem = make_double_well_family()
    net = ccnn.fit(problem, effort=EFFORT, device=device, progress=False)
    scenarios = problem.sample(SCENARIO_COUNT, seed=1, device=device).replace(parameters=TRUTH)
    points = ccnn.solve(problem.sde, scenarios).sample(POINT_COUNT, seed=2)
    peer_estimate = {}

    def compute_loss(values: np.ndarray) -> float:
        candidates = scenarios.replace(parameters=dict(zip(TRUTH, values.tolist())))
        return -ccnn.solve(problem.sde, candidates).log_prob(points).double().mean().item()

    def calibrate_with_solver() -> None:
        bounds = list(problem.parameter_ranges.values())
        options = {"eps": DIFFERENCE_STEP, "ftol": LOSS_TOLERANCE}
        solution = minimize(compute_loss, np.mean(bounds, 1), bounds=bounds, options=options)
        peer_estimate.update(zip(TRUTH, solution.x.tolist()))

    def measure_error(estimate: dict[str, Any]) -> float:
        return max(abs(estimate[k] - TRUTH[k]) / result.standard_errors[k] for k in TRUTH)

    result = ccnn.calibrate(net, scenarios, points)
    yield dict(
        operation="calibrate three parameters",
        size=f"{SCENARIO_COUNT} x {POINT_COUNT}",
        seconds=time_call(lambda: ccnn.calibrate(net, scenarios, points)),
        peer="SciPy's L-BFGS-B over solve",
        peer_seconds=_time_once(calibrate_with_solver),
        error=measure_error(result.parameters),
        peer_error=measure_error(peer_estimate),
    )
