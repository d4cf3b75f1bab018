"""Coefficients as users write them: pulses in time, batch statistics, parameters, misspellings."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import interp1d
from torch.testing import assert_close

import ccnn

SCHEMES = ["splitting", "euler", "tamed_euler", "heun"]
METHODS = {"solve": ccnn.solve} | {
    scheme: partial(ccnn.simulate, particles=200, scheme=scheme, seed=0) for scheme in SCHEMES
}
UNTAMED = ["solve", "splitting", "euler", "heun"]


def make_flat_scenarios(start=0.0, horizon=1.0, step_count=100, std=0.0):
    times = np.linspace(0, horizon, step_count + 1)
    return ccnn.Scenarios(ccnn.Gaussian(start, std=std), torch.zeros(step_count + 1), times)


def make_pulse(start, duration):
    return lambda t: ((t >= start) & (t < start + duration)) / duration


def compute_mean_change(method, drift, scenarios, **options):
    law = METHODS[method](ccnn.MeanFieldSDE(drift, 1e-3, **options), scenarios)
    return (law.mean - scenarios.initial.mean).item()


@pytest.mark.parametrize("method", UNTAMED)
def test_a_one_day_pulse_moves_the_mean_by_its_area(method):
    def compute_drift(t, x, mu):
        return 365 * (0.4015 <= t < 0.4015 + 1 / 365)

    change = compute_mean_change(method, compute_drift, make_flat_scenarios())
    assert change == pytest.approx(1, abs=1e-3)


@settings(max_examples=8)
@given(st.floats(0, 0.998), st.floats(1e-3, 2e-3), st.sampled_from([0.3, 1, 40]))
def test_any_pulse_of_a_thousandth_of_the_horizon_is_found(start, duration, horizon):
    pulse = make_pulse(start * horizon, duration * horizon)
    change = compute_mean_change(
        "solve", lambda t, x, mu: pulse(t) + t / horizon**2, make_flat_scenarios(0, horizon, 20)
    )
    assert change == pytest.approx(1.5, abs=2e-3)


@pytest.mark.parametrize("start", [-3.0, 120.0])
def test_a_pulse_that_acts_past_a_threshold_is_found(start):
    pulse = make_pulse(0.6137, 0.001)
    change = compute_mean_change(
        "splitting", lambda t, x, mu: pulse(t) * ((x < -1) | (x > 100)), make_flat_scenarios(start)
    )
    assert change == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("method", ["solve", "splitting"])
def test_a_pulse_of_volatility_adds_its_variance(method):
    pulse = make_pulse(0.7023, 0.0012)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: (0.01 + pulse(t)).sqrt())
    run = ccnn.solve if method == "solve" else partial(ccnn.simulate, quiet=True, seed=0)
    assert run(sde, make_flat_scenarios()).variance.item() == pytest.approx(1.01, rel=3e-3)


@pytest.mark.parametrize("method", UNTAMED)
@pytest.mark.parametrize("duration", [2e-4, 1e-8])
def test_breakpoints_declare_a_shorter_pulse(method, duration):
    pulse, breakpoints = make_pulse(0.31234, duration), [0.31234 + duration, 0.31234, 7]
    change = compute_mean_change(
        method, lambda t, x, mu: pulse(t), make_flat_scenarios(), breakpoints=breakpoints
    )
    assert change == pytest.approx(1, abs=1e-3)


def test_a_fit_learns_a_pulse():
    pulse = make_pulse(0.4015, 1 / 365)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: pulse(t), 0.3, 0.2)
    problem = ccnn.Problem(sde, ccnn.Gaussian(0, std=0.3), 1, 100)
    net = ccnn.fit(problem, effort=0.02, progress=False)
    assert net(make_flat_scenarios(std=0.3)).mean.item() == pytest.approx(1, abs=3e-3)


@pytest.mark.parametrize("method", ["solve", "splitting", "heun"])
@pytest.mark.parametrize(("start", "span"), [(1.7e9, 60), (2027, 0.01)])
def test_times_far_from_zero_are_resolved(method, start, span):
    def compute_drift(t, x, mu):
        return math.pi / (2 * span) * torch.cos(math.pi / 2 * (t - start) / span)

    scenarios = ccnn.Scenarios(
        ccnn.Gaussian(0, std=0), torch.zeros(61), start + np.linspace(0, span, 61)
    )
    assert compute_mean_change(method, compute_drift, scenarios) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("interval", [(0, 0.3), (0.7, 1.1)])
def test_coefficients_are_called_inside_the_time_interval(method, interval):
    rate = interp1d(interval, [1, 1])
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: rate(t), lambda t, x, mu: 1e-3 * rate(t))
    scenarios = ccnn.Scenarios(ccnn.Gaussian(0, std=0), torch.zeros(31), np.linspace(*interval, 31))
    expected = interval[1] - interval[0]
    assert METHODS[method](sde, scenarios).mean.item() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x, mu: x.mean(0) - x,
        lambda t, x, mu: mu.points.std(0) * x,
        lambda t, x, mu: -(x < -1).float().mean(0),
        lambda t, x, mu: (x.log().mean(0) - x.log()) * (t > 0.6),
        lambda t, x, mu: x.argsort(0).argsort(0) / len(x),
        lambda t, x, mu: (x[:, None] - x).sin().mean(0),
    ],
)
def test_solve_and_fit_reject_a_drift_that_reads_other_points(drift):
    problem = ccnn.Problem(ccnn.MeanFieldSDE(drift, 0.4, 0.3), ccnn.Gaussian(1, std=0.2), 1, 20)
    with pytest.raises(ValueError, match=r"`drift`.*other points.*mu\.mean"):
        ccnn.solve(problem.sde, problem.sample(2, seed=0))
    with pytest.raises(ValueError, match="other points"):
        ccnn.fit(problem, progress=False)


def test_simulate_accepts_a_mean_over_its_own_particles():
    actual, expected = (
        ccnn.simulate(ccnn.MeanFieldSDE(drift, 0.4), make_flat_scenarios(1), 50, seed=0).points
        for drift in (lambda t, x, mu: x.mean(0) - x, lambda t, x, mu: mu.mean - x)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("method", ["solve", "splitting", "euler"])
@pytest.mark.parametrize("name", ["drift", "sigma", "sigma0"])
@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, mu: x.mean() - x,
        lambda t, x, mu: mu.std.amax().tanh() + 0 * x,
        lambda t, x, mu: x.log().mean() + 0 * x,
        lambda t, x, mu: torch.randn_like(x),
    ],
)
def test_a_coefficient_that_mixes_scenarios_is_rejected(method, name, function):
    sde = ccnn.MeanFieldSDE(**{"drift": lambda t, x, mu: -x, "sigma": 0.3} | {name: function})
    with pytest.raises(ValueError, match=f"`{name}` depends on the other scenarios"):
        METHODS[method](sde, make_flat_scenarios(1))


@pytest.mark.parametrize("method", ["solve", "splitting"])
@pytest.mark.parametrize("name", ["sigma", "drift"])
@pytest.mark.slow
def test_a_scenario_at_a_jump_does_not_depend_on_its_batch(method, name):
    coefficients = {
        "sigma": (lambda t, x, mu: 0, lambda t, x, mu: 0.2 + 0.2 * (x < 0)),
        "drift": (lambda t, x, mu: -x.sign(), 0.3),
    }
    sde, laws = ccnn.MeanFieldSDE(*coefficients[name]), []
    for other_mean in (0.1, 1e5):
        initial = ccnn.Gaussian(torch.tensor([other_mean] * 8 + [0]).double()[:, None], std=0.01)
        scenarios = ccnn.Scenarios(initial, torch.zeros(51), np.linspace(0, 1, 51))
        laws.append(METHODS[method](sde, scenarios)[8].quantile([0.1, 0.5, 0.9]))
    assert_close(*laws, atol=1e-6, rtol=0)


@pytest.mark.parametrize("scheme", ["euler", "tamed_euler"])
@pytest.mark.parametrize("kind", ["straight", "interpolated", "flat second half", "doubled"])
def test_euler_follows_a_path_that_is_not_brownian(scheme, kind):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, 0, lambda t, x, mu: 0.5 * x)
    brownian = ccnn.Problem(sde, ccnn.Gaussian(1, std=0), 1, 400).sample(1, seed=0)
    path = {
        "straight": -brownian.times.view(1, -1, 1),
        "interpolated": brownian.coarsen(20).regrid(brownian.grid).path,
        "flat second half": brownian.path[:, torch.arange(401).clamp_max(200)],
        "doubled": 2 * brownian.path,
    }[kind]
    scenarios = ccnn.Scenarios(brownian.initial, torch.cat([brownian.path, path]), brownian.grid)
    means = ccnn.simulate(sde, scenarios, 1, scheme).mean[:, 0]
    assert_close(means[1], (0.5 * path[0, -1, 0] - 0.125).exp(), atol=0, rtol=3e-3)
    assert_close(means[0], (1 + 0.5 * brownian.path.diff(dim=1)).prod())  # the textbook step


@pytest.mark.parametrize("method", ["solve", "splitting", "euler"])
@pytest.mark.parametrize("source", ["drift", "late drift", "sigma", "start", "path"])
def test_derivative_in_a_held_tensor_is_right_or_raises(method, source):
    def compute_mean(a):
        drift = {
            "drift": lambda t, x, mu: -a * x,
            "late drift": lambda t, x, mu: a if t > 0.85 else 0,
        }
        sigma = 0.3 * a if source == "sigma" else 0.3
        sde = ccnn.MeanFieldSDE(drift.get(source, lambda t, x, mu: -x), sigma, 0.2)
        times = torch.linspace(0, 1, 11, dtype=torch.float64)
        initial = ccnn.Gaussian(a if source == "start" else 1, std=0.1)
        scenarios = ccnn.Scenarios(initial, times * (a if source == "path" else 1), times)
        return METHODS[method](sde, scenarios).mean.sum()

    a = torch.nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
    mean = compute_mean(a)
    with torch.no_grad():
        assert_close(compute_mean(a), mean.detach())
        expected = (compute_mean(a + 1e-3) - compute_mean(a - 1e-3)) / 2e-3
    if method == "solve":
        with pytest.raises(RuntimeError, match="no derivative"):
            (mean + 0.01 * a**2).backward()
    else:
        assert_close(torch.autograd.grad(mean, a)[0], expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_functional_derivatives_of_a_simulation_raise(transform):
    scenarios = make_flat_scenarios(1)

    def compute_mean(a):
        sde = ccnn.MeanFieldSDE(lambda t, x, mu: -a * x, 0.3)
        return ccnn.simulate(sde, scenarios, 10).mean.sum()

    with pytest.raises(RuntimeError, match="no derivative"):
        transform(compute_mean)(torch.tensor(1.0))


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.slow
def test_every_verb_accepts_a_drift_with_trainable_weights(dim):
    layer = torch.nn.Linear(dim, dim)
    torch.nn.init.constant_(layer.weight, 0.3), torch.nn.init.zeros_(layer.bias)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: layer(x).tanh() - x, 0.4, 0.3, dim)
    problem = ccnn.Problem(sde, ccnn.Gaussian(torch.zeros(dim), std=0.3), 0.5, 10)
    net = ccnn.fit(problem, effort=0.02, progress=False)
    assert ccnn.validate(net, problem, count=4).error < 0.1
    assert ccnn.explore(problem).figures
    assert ccnn.explore(net, problem).figures
    assert not net(problem.sample(2, seed=0)).mean.requires_grad
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("drift", "spelling"),
    [
        (lambda t, x, mu: mu.mean() - x, r"write `mu\.mean`"),
        (lambda t, x, mu: 1 if x > 0 else -1, r"torch\.where"),
        (lambda t, x, mu: max(x, 0), r"clamp"),
        (lambda t, x, mu: math.sin(x), r"torch\.sin"),
    ],
)
def test_a_misspelled_drift_gets_the_right_spelling(drift, spelling):
    with pytest.raises((TypeError, RuntimeError, ValueError), match=f"`drift`.*{spelling}"):
        ccnn.solve(ccnn.MeanFieldSDE(drift, 0.3), make_flat_scenarios())
