"""`simulate` beside diffrax and torchsde, and `solve` beside the particles that it replaces.

The peers get each model written for them, with the Ito correction derived analytically, the common
noise inside the drift, elementwise noise, and no initial sampling. diffrax is compiled beforehand,
in two forms: mapped over the scenarios, and on one array for all of them. The faster one counts.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import torch

import ccnn
from benchmarks.timing import make_row, time_alternately, time_call
from ccnn import models


@dataclass
class PeerModel:
    """A problem, and its coefficients in JAX for one scenario's particles `(d, N)`."""

    problem: ccnn.Problem
    drift: Callable[[Any], Any] = lambda x: x.mean(1, keepdims=True) - x
    sigma: Callable[[Any], Any] | None = None  # None: the problem's own constant
    sigma0: Callable[[Any], Any] | None = None
    correction: Callable[[Any], Any] = lambda x: 0


def _compute_kuramoto_drift(x: Any) -> Any:
    s, c, s2, c2 = jnp.sin(x), jnp.cos(x), jnp.sin(2 * x), jnp.cos(2 * x)
    return -4 * (s.mean() * c - c.mean() * s) + s2.mean() * c2 - c2.mean() * s2


def _compute_flocking_drift(z: Any) -> Any:
    x, v = z[:2], z[2:]
    weights = jax.lax.rsqrt(1 + jnp.square(x[:, :, None] - x[:, None]).sum(0))
    return jnp.concatenate([v, (v @ weights - v * weights.sum(0)) / z.shape[1]])


def _make_growth_problem() -> ccnn.Problem:
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - x, lambda t, x, mu: 0.3 * x, 0.2)
    return ccnn.Problem(sde, ccnn.GaussianFamily((1, 2), (0.1, 0.2)), 1, 100)


def _make_typed_problem(drift: Callable[..., Any]) -> ccnn.Problem:
    sde = ccnn.MeanFieldSDE(drift, 0.4, 0.3)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-1, 1), (0.1, 0.5)), 1, 100)


def make_peer_models() -> dict[str, PeerModel]:
    return {
        "ou_gaussian": PeerModel(models.ou_gaussian()),
        "ou_uniform": PeerModel(models.ou_uniform()),
        "ou_mixture": PeerModel(models.ou_mixture()),
        "double_well": PeerModel(models.double_well(), lambda x: x - x**3 + 0.25 * (x.mean() - x)),
        "multiplicative": PeerModel(
            models.multiplicative(),
            sigma0=lambda x: 0.4 * (1 + 0.8 * jnp.sin(x)),
            correction=lambda x: 0.064 * jnp.cos(x) * (1 + 0.8 * jnp.sin(x)),
        ),
        "ou_2d": PeerModel(models.ou_2d()),
        "ou_10d": PeerModel(models.ou_10d()),
        "state-dependent sigma": PeerModel(_make_growth_problem(), sigma=lambda x: 0.3 * x),
        "tanh": PeerModel(
            _make_typed_problem(lambda t, x, mu: torch.tanh(2 * (mu.mean - x)) - 0.3 * x),
            lambda x: jnp.tanh(2 * (x.mean() - x)) - 0.3 * x,
        ),
        "exp and log": PeerModel(
            _make_typed_problem(lambda t, x, mu: (-x * x).exp() * mu.mean - x * (x * x).log1p()),
            lambda x: jnp.exp(-x * x) * x.mean() - x * jnp.log1p(x * x),
        ),
        "kuramoto": PeerModel(
            models.kuramoto(),
            _compute_kuramoto_drift,
            sigma0=lambda x: 0.3 * (1 + 0.5 * jnp.sin(x)),
        ),
        "cucker_smale": PeerModel(models.cucker_smale(), _compute_flocking_drift),
    }


def _as_matrix(constant: Any) -> Any:
    return jnp.atleast_2d(np.asarray(constant, np.float32))


def make_diffrax_call(
    model: PeerModel, scenarios: ccnn.Scenarios, count: int, scheme: str, is_flat: bool
) -> Callable[[], Any]:
    """Euler for the Euler schemes, and Heun for the second-order ones."""
    sde, steps, horizon = model.problem.sde, model.problem.steps, model.problem.horizon
    dt, is_second_order = horizon / steps, "euler" not in scheme
    sigma = None if model.sigma else _as_matrix(sde.sigma)
    shape = (len(scenarios),) * is_flat + (sde.dim, count)
    noise_shape = (*shape[:-2], sde.dim if sigma is None else sigma.shape[1], count)
    is_diagonal = is_flat and sde.dim == 1

    def compute_scenario_drift(x: Any, speed: Any) -> Any:
        b = model.drift(x)
        b = b / (1 + dt * jnp.abs(b)) if scheme == "tamed_euler" else b
        common_term = (
            model.sigma0(x) * speed if model.sigma0 else (_as_matrix(sde.sigma0) @ speed)[:, None]
        )
        return b + common_term - (model.correction(x) if is_second_order else 0)

    def compute_drift(t: Any, x: Any, speeds: Any) -> Any:
        speed = speeds[..., jnp.minimum((t / dt + 0.25).astype(int), steps - 1), :]
        function = jax.vmap(compute_scenario_drift) if is_flat else compute_scenario_drift
        return function(x.reshape(shape), speed).reshape(x.shape)

    def compute_diffusion(t: Any, x: Any, speeds: Any) -> Any:
        scale = model.sigma(x) if model.sigma else sigma
        if is_diagonal:
            return lineax.DiagonalLinearOperator(jnp.broadcast_to(scale.ravel(), x.shape))
        return lineax.FunctionLinearOperator(
            lambda z: scale * z if sde.dim == 1 else scale @ z,
            jax.ShapeDtypeStruct(noise_shape, jnp.float32),
        )

    def solve_equation(x: Any, speeds: Any, key: Any) -> Any:
        path = diffrax.UnsafeBrownianPath((x.size,) if is_diagonal else noise_shape, key)
        terms = diffrax.ODETerm(compute_drift), diffrax.ControlTerm(compute_diffusion, path)
        return diffrax.diffeqsolve(
            diffrax.MultiTerm(*terms),
            diffrax.Heun() if is_second_order else diffrax.Euler(),
            0,
            horizon,
            dt,
            x.ravel() if is_diagonal else x,
            speeds,
            adjoint=diffrax.ForwardMode(),
            max_steps=steps + 1,
        ).ys.reshape(shape)

    start = jnp.asarray(scenarios.initial.sample(count, seed=0).permute(1, 2, 0).cpu().numpy())
    speeds = jnp.asarray(scenarios.path.diff(dim=1).cpu().numpy() / dt)
    run = jax.jit(solve_equation if is_flat else jax.vmap(solve_equation))
    key = jax.random.key(0) if is_flat else jax.random.split(jax.random.key(0), len(scenarios))
    return lambda: run(start, speeds, key).block_until_ready()


def select_diffrax_call(*arguments: Any) -> tuple[str, Callable[[], Any]]:
    """Return the name and the call of diffrax's faster form."""
    calls = {
        "diffrax, mapped": make_diffrax_call(*arguments, is_flat=False),
        "diffrax, flat": make_diffrax_call(*arguments, is_flat=True),
    }
    return min(calls.items(), key=lambda item: time_call(item[1]))


def make_torchsde_call(scenarios: ccnn.Scenarios, count: int) -> Callable[[], Any]:
    """The double well, without its common noise."""
    import torchsde

    class Well(torch.nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t: Any, x: Any) -> Any:
            return x - x**3 + 0.25 * (x.mean(1, keepdim=True) - x)

        def g(self, t: Any, x: Any) -> Any:
            return torch.full_like(x, 0.5)

    start = scenarios.initial.sample(count, seed=0)[..., 0].T.contiguous()
    return lambda: torchsde.sdeint(Well(), start, start.new_tensor([0, 2]), method="euler", dt=0.01)


def _plan_cases() -> Iterator[tuple[str, str, int, int]]:
    for size in ((100, 200), (4000, 200), (400, 2000)):
        yield "double_well", "euler", *size
    for name in ("ou_gaussian", "tanh"):
        yield from ((name, "euler", count, 200) for count in (4000, 40_000))
    for name in ("ou_uniform", "ou_mixture", "ou_2d", "multiplicative", "kuramoto"):
        yield name, "euler", 4000, 200
    for name in ("state-dependent sigma", "exp and log"):
        yield name, "euler", 4000, 200
    yield from (("ou_10d", "euler", 1000, 200), ("cucker_smale", "euler", 200, 200))
    yield from (
        ("double_well", scheme, 4000, 200) for scheme in ("tamed_euler", "heun", "splitting")
    )
    yield from (("multiplicative", scheme, 4000, 200) for scheme in ("heun", "splitting"))
    for name in ("ou_gaussian", "ou_uniform", "ou_mixture", "ou_2d", "tanh"):
        yield name, "splitting", 4000, 200


def measure_stiff_cases(device: str) -> Iterator[dict[str, Any]]:
    """`solve` under a strong pull, beside 1,000 scenarios under a pull of 1."""

    def make_call(drift: Callable[..., Any], count: int) -> Callable[[], Any]:
        problem = _make_typed_problem(drift)
        return partial(ccnn.solve, problem.sde, problem.sample(count, seed=0, device=device))

    peer_call = make_call(lambda t, x, mu: mu.mean - x, 1000)
    for name, drift, count in [
        ("60 (mean - x)", lambda t, x, mu: 60 * (mu.mean - x), 4),
        ("x - x^3 + 60 (mean - x)", lambda t, x, mu: x - x**3 + 60 * (mu.mean - x), 4),
        ("-1000 (x - 1)", lambda t, x, mu: -1000 * (x - 1), 1),
        ("-1000 tanh(x - 1)", lambda t, x, mu: -1000 * (x - 1).tanh(), 1),
    ]:
        call = make_call(drift, count)
        yield make_row(f"solve {name}", str(count), call, "1,000 ordinary scenarios", peer_call)


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    peer_models = make_peer_models()
    for name, scheme, count, particles in _plan_cases():
        problem = peer_models[name].problem
        scenarios = problem.sample(count, seed=0, device=device)
        ccnn_call = partial(ccnn.simulate, problem.sde, scenarios, particles, scheme, seed=0)
        peer, peer_call = select_diffrax_call(peer_models[name], scenarios, particles, scheme)
        difference = np.abs(np.asarray(peer_call().mean(2)) - ccnn_call().mean.cpu().numpy()).mean()
        if not difference < 2 / particles**0.5:  # both must be solving the same equation
            raise RuntimeError(
                f"diffrax and ccnn disagree on {name}: their means differ by {difference}"
            )
        row = make_row(
            f"simulate {name}, {scheme}",
            f"{count:,} x {particles:,}",
            ccnn_call,
            peer,
            peer_call,
        )
        if 0.1 < row["peer_seconds"] < 2:  # few calls fit in the budget, and more are cheap
            row["seconds"], row["peer_seconds"] = time_alternately(ccnn_call, peer_call)
        yield row
    problem = peer_models["double_well"].problem
    for count in (100, 1000, 10_000):
        scenarios = problem.sample(count, seed=0, device=device)
        _, peer_call = select_diffrax_call(peer_models["double_well"], scenarios, 200, "euler")
        ccnn_call = partial(ccnn.solve, problem.sde, scenarios)
        yield make_row(
            "solve double_well", f"{count:,}", ccnn_call, "diffrax, 200 particles", peer_call
        )
    if device == "cpu":
        scenarios = problem.sample(1000, seed=0)
        ccnn_call = partial(ccnn.simulate, problem.sde, scenarios, 200, "euler")
        yield make_row(
            "simulate double_well, euler",
            "1,000 x 200",
            ccnn_call,
            "torchsde",
            make_torchsde_call(scenarios, 200),
        )
