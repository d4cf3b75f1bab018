"""Both networks on a family of equations, against the Ornstein-Uhlenbeck closed form."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ccnn
from ccnn.features.parameters import compute_noise_gains
from ccnn.training.parameters import measure_noise_gains

DEFAULTS = {"rate": 1.0, "exposure": 0.3, "volatility": 0.4}
RANGES = {"rate": (0.5, 1.5), "exposure": (0.1, 0.35)}


def make_problem(sigma0=lambda t, x, mu, exposure: exposure, ranges=RANGES, **defaults):
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, rate: -rate * x,
        lambda t, x, mu, volatility: volatility,
        sigma0,
        parameters=DEFAULTS | defaults,
    )
    family = ccnn.GaussianFamily((0.5, 1), (0.3, 0.5))
    return ccnn.Problem(sde, family, horizon=1, steps=50, parameter_ranges=ranges)


def compute_exact_law(scenarios, at=None):
    t = 1 if at is None else at
    values = {name: torch.full((len(scenarios),), value) for name, value in DEFAULTS.items()}
    rate, exposure, volatility = (v[:, None] for v in (values | scenarios.parameters).values())
    kernel = (-rate * (t - scenarios.times).relu()).exp().diff() / (rate * scenarios.times.diff())
    shock = (kernel * scenarios.path[..., 0].diff()).sum(1, keepdim=True)
    decay = (-rate * t).exp()
    variance = scenarios.initial.variance * decay**2 + volatility**2 * (1 - decay**2) / (2 * rate)
    return ccnn.Gaussian(scenarios.initial.mean * decay + exposure * shock, std=variance.sqrt())


def measure_relative_error(laws, expected):
    return (ccnn.wasserstein(laws, expected) / expected.std[..., 0]).mean().item()


PROBLEM = make_problem()
SCENARIOS = PROBLEM.sample(64, seed=1)


@pytest.fixture(scope="module")
def net():
    return ccnn.fit(PROBLEM, effort=0.08, progress=False)


@pytest.fixture(scope="module")
def psi(net):
    return ccnn.fit_functional(compute_payoff, net, PROBLEM, effort=0.1, progress=False)


def compute_payoff(x, mu, rate):
    return (rate * x + mu.mean)[..., 0]


def test_network_matches_the_closed_form_across_the_ranges(net):
    assert measure_relative_error(net(SCENARIOS), compute_exact_law(SCENARIOS)) < 0.015
    assert ccnn.validate(net, PROBLEM, count=16).error < 0.005


def test_missing_parameter_takes_its_default(net):
    bare = ccnn.Scenarios(SCENARIOS.initial, SCENARIOS.path, SCENARIOS.times)
    torch.testing.assert_close(net(bare).mean, net(bare.replace(parameters=DEFAULTS)).mean)


def test_file_keeps_names_defaults_and_ranges(net, psi, tmp_path):
    ccnn.networks.ConditionalNet(net, psi).save(tmp_path / "net")
    loaded = ccnn.load(tmp_path / "net")
    assert (loaded.law.parameter_defaults, loaded.law.parameter_ranges) == (DEFAULTS, RANGES)
    assert loaded.functional.parameter_ranges == {"rate": RANGES["rate"]}
    x = torch.zeros(1, len(SCENARIOS), 1)
    expected = psi(x, net(SCENARIOS), parameters={"rate": SCENARIOS.parameters["rate"]})
    assert torch.equal(loaded(x, SCENARIOS), expected)
    loaded.law.load_state_dict(net.state_dict())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-1, 3, width=32))
def test_network_accepts_exactly_the_range(net, rate):
    is_outside = net.outside(SCENARIOS[0].replace(parameters={"rate": rate})).item()
    assert is_outside == (not 0.5 - 1e-7 <= rate <= 1.5 + 3e-7)


def test_limits_are_accepted_after_float32_rounding(net):
    assert not net.outside(SCENARIOS[0].replace(parameters={"exposure": [0.1, 0.35]})).any()


def test_invalid_parameters_raise(net):
    with pytest.raises(ccnn.OutOfRangeError, match=r"parameter `rate` is 2, .*\[0.5, 1.5\]"):
        net(SCENARIOS.replace(parameters={"rate": 2}))
    with pytest.raises(ValueError, match="unknown name 'rat'"):
        net(SCENARIOS.replace(parameters={"rat": 1}), extrapolate=True)
    with pytest.raises(ValueError, match=r"trained at 0\.4 only"):
        net(SCENARIOS.replace(parameters={"volatility": 0.5}), extrapolate=True)
    with pytest.raises(ValueError, match=r"trained at 0\.4 only"):
        ccnn.validate(net, make_problem(volatility=0.5), count=2)


def test_derivative_in_a_parameter_without_a_range_raises(net):
    volatility = torch.tensor(0.4, requires_grad=True)
    law = net(SCENARIOS.replace(parameters={"volatility": volatility}))
    with pytest.raises(RuntimeError, match="no derivative in"):
        law.std.sum().backward()


def measure_gradient_errors(net):
    scenarios = SCENARIOS.to(torch.float64)
    actual, expected = (
        ccnn.sensitivities(model, scenarios, ccnn.value_at_risk).parameters
        for model in (net, compute_exact_law)
    )
    assert list(actual) == list(RANGES)
    return [((actual[k] - expected[k]).norm() / expected[k].norm()).item() for k in RANGES]


def test_rough_network_gives_parameter_gradients(net):
    assert max(measure_gradient_errors(net)) < 0.1


@pytest.mark.slow
def test_default_network_gives_parameter_gradients_within_two_percent():
    assert max(measure_gradient_errors(ccnn.fit(PROBLEM, progress=False))) < 0.02


def test_reverse_stress_test_uses_the_parameters(net):
    options = {"above": 0.5, "initial": ccnn.Gaussian(0.7, std=0.4)}
    parameters = {"rate": 1.4, "exposure": 0.25}
    result = ccnn.reverse_stress_test(
        net, PROBLEM, ccnn.value_at_risk, parameters=parameters, **options
    )
    calm = ccnn.value_at_risk(compute_exact_law(result.scenario.replace(path=0 * result.path)))
    shock_std = 0.25 * ((1 - torch.e**-2.8) / 2.8) ** 0.5
    assert result.size == pytest.approx((0.5 - calm.item()) / shock_std, rel=0.01)
    with pytest.raises(ValueError, match="unknown parameter 'rat'"):
        ccnn.reverse_stress_test(net, PROBLEM, ccnn.value_at_risk, parameters={"rat": 1}, **options)


def test_functional_takes_the_parameters_in_its_signature(net, psi):
    law = net(SCENARIOS)
    x = law.sample(4, seed=0)
    rate = SCENARIOS.parameters["rate"].clone().requires_grad_()
    values = psi(x, law, parameters={"rate": rate})
    assert (values - compute_payoff(x, law, rate[:, None])).abs().mean() < 0.02
    (gradient,) = torch.autograd.grad(values.sum(), rate)
    assert (gradient - x.sum((0, 2))).norm() < 0.1 * gradient.norm()
    with pytest.raises(ccnn.OutOfRangeError, match="parameter `rate`"):
        psi(x, law, parameters={"rate": 3})
    with pytest.raises(ValueError, match="unknown name 'exposure'"):
        psi(x, law, parameters={"exposure": 0.2})


def test_explorers_have_a_slider_for_each_range(net, psi):
    explorer = ccnn.explore(net, PROBLEM)
    assert (explorer.controls["rate"].value, explorer.controls["exposure"].max) == (1, 0.35)
    explorer.controls["rate"].value = 1.5
    drawn = {trace.name: trace for trace in explorer.figures[0].data}
    scenario = PROBLEM.sample_resolved(1, seed=0).replace(parameters={"rate": 1.5, "exposure": 0.3})
    for name in "network", "true law":
        expected = compute_exact_law(scenario).log_prob(drawn[name].x).exp()[:, 0].numpy()
        assert abs(drawn[name].y - expected).max() < 0.05 * expected.max()
    functional_explorer = ccnn.explore(psi, net, PROBLEM, compute_payoff)
    before = functional_explorer.figures[0].data[0].y
    functional_explorer.controls["rate"].value = 1.5
    assert abs(np.subtract(functional_explorer.figures[0].data[0].y, before)).max() > 0.1


@pytest.mark.parametrize(
    ("sigma0", "expected"),
    [
        (lambda t, x, mu, exposure: exposure * (2 + x.sin()), [-0.5, 1]),
        (lambda t, x, mu, exposure, rate: exposure * rate, [-0.5 / 3, 1]),
        (lambda t, x, mu, exposure: exposure + 0.05 * x, [1, 1]),  # a gain of 0 would hide the path
    ],
)
def test_noise_gain_is_found_by_evaluating_sigma0(sigma0, expected):
    problem = make_problem(sigma0, RANGES | {"exposure": (-0.2, 0.4)})
    coefficients = measure_noise_gains(problem, SCENARIOS.initial)
    gains = compute_noise_gains(torch.tensor([[-1.0, -1.0], [1.0, 1.0]]), coefficients)
    assert gains[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_shards_span_the_parameters_together(tmp_path):
    paths = [tmp_path / f"{index}.safetensors" for index in range(4)]
    for index, (path, exposure) in enumerate(zip(paths, (0.1, 0.2, 0.3, 0.25))):
        scenarios = PROBLEM.sample(400, seed=index).replace(parameters={"exposure": exposure})
        ccnn.networks.save_shard(path, scenarios, compute_exact_law(scenarios))
    net = ccnn.networks.fit_shards(paths, effort=0.2, progress=False)
    assert net.parameter_ranges["exposure"] == pytest.approx((0.1, 0.3), abs=0.01)
    scenarios = SCENARIOS.replace(parameters={"exposure": 0.15})
    assert measure_relative_error(net(scenarios), compute_exact_law(scenarios)) < 0.05
    with pytest.raises(ValueError, match="lacks"):
        net(ccnn.Scenarios(scenarios.initial, scenarios.path, scenarios.times))


@pytest.mark.slow
def test_fit_for_all_times_resumes_from_a_checkpoint(tmp_path):
    options = {"effort": 0.01, "at": "all", "progress": False, "checkpoint": tmp_path / "run"}
    first, resumed = (ccnn.fit(PROBLEM, **options)(SCENARIOS, at=0.5) for _ in range(2))
    assert torch.equal(first.mean, resumed.mean)
    assert measure_relative_error(first, compute_exact_law(SCENARIOS, at=0.5)) < 0.1
