"""`solve` in the plane beside two Fokker-Planck solvers, at equal error.

The equation is an Ornstein-Uhlenbeck process, whose law is known. The error is the L1 distance of
the densities. The peers solve it without the common noise, which only shifts this law and which
they cannot take, on a domain that fits the law. Their set-up and compilation are not timed. `solve`
gets the largest tolerance at which its error is no larger, and a different path in each scenario.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import ccnn
from benchmarks.memory import measure_peak_memory
from benchmarks.timing import time_call

RATES = np.array([1.0, 0.5])
VOLATILITIES = np.array([0.5, 0.4])
INITIAL_MEAN = np.array([0.4, -0.3])
INITIAL_STD = 0.3
HALF_WIDTH = 2.0  # of the peers' domain: five standard deviations or more from the mean
PEER_CELL_COUNTS = 64, 128  # along each axis
STABILITY_FRACTION = 0.9  # of the largest stable explicit step
TOLERANCES = 5e-2, 2e-2, 1e-2, 5e-3, 2e-3, 1e-3, 5e-4, 2e-4
SCENARIO_COUNT = 96
STEP_COUNT = 10  # of the common-noise paths
MEMORY_SCENARIO_COUNT = 1000

PeerRun = tuple[np.ndarray, Callable[[], np.ndarray]]  # nodes (n, n, 2), and the density there


def make_exact_law(t: float, shift: Any = 0) -> ccnn.Gaussian:
    """Return the law at time `t`, moved by `shift`."""
    decay = np.exp(-RATES * t)
    variance = (INITIAL_STD * decay) ** 2 + VOLATILITIES**2 * (1 - decay**2) / (2 * RATES)
    return ccnn.Gaussian(INITIAL_MEAN * decay + shift, std=np.sqrt(variance))


def compute_density(law: ccnn.Law, nodes: np.ndarray) -> np.ndarray:
    """Return the density of `law` at `nodes`."""
    return law.to(torch.float64).log_prob(nodes).exp().cpu().numpy()


def measure_l1_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the L1 distance between densities on a uniform grid."""
    return float(np.abs(actual - expected).sum() / expected.sum())


def prepare_fplanck(cell_count: int) -> PeerRun:
    """Return fplanck's nodes, and a function that propagates its master equation."""
    np.product = np.prod  # type: ignore[attr-defined]  # fplanck predates NumPy 2
    import fplanck
    from scipy.constants import k as boltzmann

    solver = fplanck.fokker_planck(
        temperature=VOLATILITIES**2 / (2 * boltzmann),
        drag=1,
        extent=[2 * HALF_WIDTH] * 2,
        resolution=2 * HALF_WIDTH / cell_count,
        force=lambda x, y: np.array([-RATES[0] * x, -RATES[1] * y]),
    )
    nodes = np.moveaxis(solver.grid, 0, -1)
    initial = compute_density(make_exact_law(0), nodes)
    return nodes, lambda: solver.propagate(lambda *_: initial.copy(), 1.0, normalize=False)


def prepare_py_pde(cell_count: int) -> PeerRun:
    """Return py-pde's nodes, and a function that runs its compiled Euler stepper."""
    import pde

    grid = pde.CartesianGrid([[-HALF_WIDTH, HALF_WIDTH]] * 2, cell_count)
    (a, b), (c, d) = RATES, VOLATILITIES**2 / 2
    advection = f"{a + b} * p + {a} * x * d_dx(p) + {b} * y * d_dy(p)"
    equation = pde.PDE({"p": f"{advection} + {c} * d2_dx2(p) + {d} * d2_dy2(p)"}, bc={"value": 0})
    initial = pde.ScalarField(grid, compute_density(make_exact_law(0), grid.cell_coords))
    step_count = np.ceil(2 * (c + d) / grid.discretization[0] ** 2 / STABILITY_FRACTION)
    stepper = pde.EulerSolver(equation, backend="numba").make_stepper(initial, 1 / step_count)

    def run_stepper() -> np.ndarray:
        state = initial.copy()
        stepper(state, 0.0, 1.0)
        return np.asarray(state.data)

    return grid.cell_coords, run_stepper


def measure_solver(device: str, max_error: float) -> tuple[float, float]:
    """Return the seconds for each scenario, and the error, at the first accurate tolerance."""
    rates = torch.tensor(RATES, dtype=torch.float32, device=device)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rates * x, ccnn.Diagonal(VOLATILITIES), 0.2, dim=2)
    initial = make_exact_law(0).to(torch.float32)
    scenarios = ccnn.Problem(sde, initial, 1.0, STEP_COUNT).sample(SCENARIO_COUNT, seed=0)
    gains = np.diff(np.exp(RATES * (scenarios.grid[:, None] - 1)), axis=0) * STEP_COUNT / RATES
    shifts = 0.2 * (scenarios.path.diff(dim=1).numpy() * gains).sum(1)
    axis = np.linspace(-HALF_WIDTH, HALF_WIDTH, PEER_CELL_COUNTS[0])
    nodes = np.stack(np.meshgrid(axis, axis), -1)[:, :, None] + shifts
    expected = compute_density(make_exact_law(1, shifts), nodes)
    for tolerance in TOLERANCES:
        run = partial(ccnn.solve, sde, scenarios, tolerance=tolerance, device=device)
        if (error := measure_l1_error(compute_density(run(), nodes), expected)) <= max_error:
            break
    return time_call(run) / SCENARIO_COUNT, error


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield a row for each peer and grid, and one for the memory of many scenarios."""
    for peer, prepare in (("fplanck", prepare_fplanck), ("py-pde", prepare_py_pde)):
        for cell_count in PEER_CELL_COUNTS:
            nodes, run_peer = prepare(cell_count)
            peer_error = measure_l1_error(run_peer(), compute_density(make_exact_law(1), nodes))
            seconds, error = measure_solver(device, peer_error)
            yield dict(
                operation="solve, planar Ornstein-Uhlenbeck, for each scenario",
                size=f"peer's grid {cell_count} x {cell_count}",
                seconds=seconds,
                peer=peer,
                peer_seconds=time_call(run_peer),
                error=error,
                peer_error=peer_error,
            )
    problem = ccnn.models.fitzhugh_nagumo()
    scenarios = problem.sample(MEMORY_SCENARIO_COUNT, seed=0)
    start_time = time.perf_counter()
    peak_mb = measure_peak_memory(partial(ccnn.solve, problem.sde, scenarios, device=device))
    yield dict(
        operation="solve, FitzHugh-Nagumo",
        size=f"{MEMORY_SCENARIO_COUNT:,} scenarios",
        seconds=time.perf_counter() - start_time,
        peak_mb=peak_mb,
    )
