"""Derivatives of `simulate` and `solve`, against closed forms and finite differences."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import ccnn

TRUTH = {"rate": 0.8, "level": 0.5, "volatility": 0.4, "exposure": 0.3}
ORNSTEIN_UHLENBECK = ccnn.MeanFieldSDE(
    lambda t, x, mu, rate, level: rate * (level - x),
    lambda t, x, mu, volatility: volatility,
    lambda t, x, mu, exposure: exposure,
    parameters=TRUTH,
)
TIMES = torch.linspace(0, 1, 21)
RAMP = ccnn.Scenarios(ccnn.Gaussian(-0.5, std=0.3), -TIMES, TIMES)


def compute_exact_law(rate, level, volatility, exposure):
    decay = torch.exp(-rate)
    mean = -0.5 * decay + (level - exposure / rate) * (1 - decay)
    variance = 0.09 * decay**2 + volatility**2 * (1 - decay**2) / (2 * rate)
    return ccnn.Gaussian(mean, std=variance.sqrt())


def compute_jacobian(make_law, statistic):
    values = torch.tensor(list(TRUTH.values()), requires_grad=True)
    return torch.autograd.grad(statistic(make_law(dict(zip(TRUTH, values)))).sum(), values)[0]


def check_gradients(make_law, statistic, rtol):
    expected = compute_jacobian(lambda values: compute_exact_law(**values), statistic)
    actual = compute_jacobian(lambda values: make_law(RAMP.replace(parameters=values)), statistic)
    assert_close(actual, expected, rtol=rtol, atol=1e-4)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda law: law.quantile(0.9),
        lambda law: law.log_prob(0.5),
        lambda law: law.expect(lambda x: x.exp()),
    ],
)
def test_solver_gradients_match_the_closed_form(statistic):
    check_gradients(lambda scenarios: ccnn.solve(ORNSTEIN_UHLENBECK, scenarios), statistic, 0.005)


def test_particle_gradients_match_the_closed_form():
    def simulate_law(scenarios):
        return ccnn.simulate(ORNSTEIN_UHLENBECK, scenarios, 20_000, seed=0)

    check_gradients(simulate_law, lambda law: law.mean + law.std, 0.02)


def test_solver_gradient_follows_mass_between_wells():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, tilt: 3 * (x - x**3) + tilt, 0.3, parameters={"tilt": 0}
    )
    scenario = ccnn.Problem(sde, ccnn.Gaussian(0, std=0.3), 2, 100).sample(1, seed=0)
    tilt = torch.tensor(0.0, requires_grad=True)
    ccnn.solve(sde, scenario.replace(parameters={"tilt": tilt})).cdf(0).sum().backward()
    ends = scenario.replace(parameters={"tilt": [-0.02, 0.02]})
    masses = ccnn.solve(sde, ends, tolerance=1e-5).cdf(0).flatten()
    assert_close(tilt.grad, masses.diff()[0] / 0.04, rtol=0.01, atol=0)


def test_solver_gradient_of_a_point_mass():
    scenario = RAMP.replace(initial=ccnn.Gaussian(1, std=0), parameters={"volatility": 0})
    level = torch.tensor(0.5, requires_grad=True)
    law = ccnn.solve(ORNSTEIN_UHLENBECK, scenario.replace(parameters={"level": level}))
    law.mean.sum().backward()
    assert_close(level.grad, 1 - torch.tensor(-0.8).exp(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("scheme", ["splitting", "euler", "tamed_euler", "heun"])
@pytest.mark.parametrize("dim", [1, 2])
def test_particle_gradients_match_finite_differences(scheme, dim):
    def compute_statistic(values):
        def compute_sigma(t, x, mu):
            return 0.3 + values[1] * x.sin() * mu.std

        sde = ccnn.MeanFieldSDE(
            lambda t, x, mu: values[0] * (mu.mean - x) - x**3 * t,
            ccnn.Diagonal(compute_sigma) if dim == 1 else values[1],
            ccnn.Diagonal(lambda t, x, mu: values[2] * x.cos()),
            dim,
        )
        times = torch.linspace(0, 0.5, 19, dtype=torch.float64)
        initial = ccnn.Gaussian(values[3].expand(dim), std=0.3)
        path = (values[4] * times)[None, :, None].expand(1, -1, dim)
        scenarios = ccnn.Scenarios(initial, path, times)
        return ccnn.simulate(sde, scenarios, 16, scheme, [0.21, 0.5], seed=0).points.sin().sum()

    values = torch.tensor([0.7, 0.2, 0.3, 0.1, -1], dtype=torch.float64, requires_grad=True)
    direction = torch.tensor([1, -0.7, 0.5, 0.9, 1.3], dtype=torch.float64)
    (gradient,) = torch.autograd.grad(compute_statistic(values), values)
    with torch.no_grad():
        up, down = (compute_statistic(values + step * direction) for step in (1e-4, -1e-4))
    assert_close(gradient @ direction, (up - down) / 2e-4, rtol=1e-3, atol=0)


def test_memory_for_the_backward_pass_does_not_grow_with_the_steps():
    rate = torch.tensor(0.5, requires_grad=True)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rate * x**3, 0.3)

    def count_saved_states(step_count):
        sizes = []
        scenario = ccnn.Problem(sde, RAMP.initial[0], 1, step_count).sample(1, seed=0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            ccnn.simulate(sde, scenario, 1000, "euler", seed=0)
        return sizes.count(1000)

    assert 0 < count_saved_states(400) == count_saved_states(40) < 40


@pytest.mark.parametrize(
    "make_drift",
    [
        lambda k: lambda t, x, mu: -k * x.sign(),
        lambda k: lambda t, x, mu: k * mu.cdf(x),
        lambda k: lambda t, x, mu: k * mu.expect(lambda y: (y > -0.4).to(y)),
    ],
)
def test_particle_gradient_through_a_jump_raises(make_drift):
    sde = ccnn.MeanFieldSDE(make_drift(torch.tensor(1.0, requires_grad=True)), 0.5, 0.1)
    with pytest.raises(RuntimeError, match="no derivative"):
        ccnn.simulate(sde, RAMP, 100, "euler", seed=0).mean.sum().backward()


def test_particle_gradient_passes_a_kink():
    slope = torch.tensor(1.0, requires_grad=True)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -slope * torch.where(x > 0, x, 0), 0.5, 0.1)
    ccnn.simulate(sde, RAMP, 100, "euler", seed=0).mean.sum().backward()
    assert slope.grad < 0


def test_unsupported_derivatives_raise():
    rate = torch.tensor(0.5, requires_grad=True)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rate * x, 0.3, 0.1)
    with ThreadPoolExecutor(1) as executor:
        remote = ccnn.simulate(sde, RAMP, 20, executor=executor)
    for law in (remote, ccnn.simulate(sde, RAMP, 20, quiet=True), ccnn.solve(sde, RAMP)):
        with pytest.raises(RuntimeError, match="no derivative"):
            law.mean.sum().backward()
