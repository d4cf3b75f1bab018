"""Absorbing and reflecting boundaries, against closed forms and dense quadrature."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from torch.testing import assert_close

import ccnn
from ccnn import Absorbing, MeanFieldSDE, Reflecting

SCHEMES = ["splitting", "euler", "tamed_euler", "heun"]


def make_constant(value):
    return lambda t, x, mu: value


def make_scenario(start, std=0, steps=20, horizon=1, slope=None):
    """One scenario, with no common noise or with the shock `slope * t`."""
    times = np.linspace(0, horizon, steps + 1)
    path = torch.zeros(1, steps + 1, 0) if slope is None else torch.tensor(slope * times).float()
    return ccnn.Scenarios(ccnn.Gaussian(start, std=std), path, times)


def sample_scenarios(sde, start, count, steps=20):
    return ccnn.Problem(sde, ccnn.Gaussian(start, std=0), 1, steps).sample(count, seed=0)


def compute_survival(start, drift, sigma):
    """The probability that a Brownian motion with drift stays positive up to time 1."""
    image = np.exp(-2 * drift * start / sigma**2 + special.log_ndtr((drift - start) / sigma))
    return special.ndtr((start + drift) / sigma) - image


def get_survival(law):
    return law.survival_probability


def get_mean(law):
    return law.mean


def get_cdf(x):
    return lambda law: law.cdf(x)


CLOSED_FORMS = {
    "absorbing": (
        MeanFieldSDE(make_constant(-0.2), 0.4, lower=Absorbing(0)),
        make_scenario(0.6),
        [(get_survival, 0.739386), (get_mean, 0.565476)],
    ),
    "absorbing above": (
        MeanFieldSDE(make_constant(0.2), 0.4, upper=Absorbing(3)),
        make_scenario(2.4),
        [(get_survival, 0.739386), (get_mean, 3 - 0.565476)],
    ),
    "reflecting": (
        MeanFieldSDE(make_constant(-0.2), 0.4, lower=Reflecting(0)),
        make_scenario(0.6),
        [(get_cdf(0.2), 0.268017), (get_cdf(0.5), 0.595204), (get_mean, 0.456005)],
    ),
    "reflecting above": (
        MeanFieldSDE(make_constant(0.2), 0.4, upper=Reflecting(-1)),
        make_scenario(-1.6),
        [(get_cdf(-1.2), 1 - 0.268017), (get_mean, -1.456005), (get_survival, 1)],
    ),
    "two barriers": (
        MeanFieldSDE(make_constant(-0.2), 0.4, lower=Absorbing(0), upper=Absorbing(1)),
        make_scenario(0.6),
        [(get_survival, 0.559991)],
    ),
    "geometric": (
        MeanFieldSDE(
            lambda t, x, mu: 0.1 * x,
            lambda t, x, mu: 0.4 * x,
            lambda t, x, mu: 0.3 * x,
            lower=Absorbing(0),
        ),
        make_scenario(1, slope=-1),
        [
            (get_cdf(0.6), 0.321122),
            (get_cdf(1.0), 0.791748),
            (get_mean, 0.782705),
            (get_survival, 1),
        ],
    ),
    "geometric with a barrier": (
        MeanFieldSDE(lambda t, x, mu: 0.1 * x, lambda t, x, mu: 0.4 * x, lower=Absorbing(0.6)),
        make_scenario(1),
        [(get_survival, compute_survival(-math.log(0.6), 0.02, 0.4))],
    ),
    "branching": (
        MeanFieldSDE(make_constant(0), lambda t, x, mu: x.sqrt(), lower=Absorbing(0)),
        make_scenario(0.5),
        [(get_survival, 1 - math.exp(-1))],
    ),
    "past Feller's condition": (
        MeanFieldSDE(
            lambda t, x, mu: 0.2 - x,
            lambda t, x, mu: x.sqrt(),
            lambda t, x, mu: 0.3 * x,
            lower=Reflecting(0),
        ),
        make_scenario(0.25, slope=-1),
        [
            (get_cdf(0.01), 0.235250),
            (get_cdf(0.25), 0.765138),
            (get_mean, 0.175092),
            (get_cdf(0.0), 0),
        ],
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_solve_matches_the_closed_form(name):
    sde, scenario, checks = CLOSED_FORMS[name]
    law = ccnn.solve(sde, scenario)
    for statistic, expected in checks:
        assert statistic(law).item() == pytest.approx(
            expected, abs=3e-4 if "Feller" in name else 1e-4
        )


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_simulate_matches_the_closed_form_in_20_steps(name):
    sde, scenario, checks = CLOSED_FORMS[name]
    law = ccnn.simulate(sde, scenario, 8000, seed=1)
    for statistic, expected in checks:  # no statistic has a standard deviation over 0.5
        assert statistic(law).item() == pytest.approx(expected, abs=3 * 0.5 / 8000**0.5)


@pytest.mark.parametrize("scheme", SCHEMES[1:])
@pytest.mark.parametrize("name", ["absorbing", "reflecting above", "two barriers", "branching"])
def test_one_step_schemes_count_crossings_within_a_step(name, scheme):
    sde, scenario, checks = CLOSED_FORMS[name]
    law = ccnn.simulate(sde, scenario, 20_000, scheme, seed=1)
    for statistic, expected in checks:
        assert statistic(law).item() == pytest.approx(expected, abs=3 * 0.5 / 20_000**0.5)


def test_survivors_density_matches_the_method_of_images_up_to_the_barrier():
    sde, scenario, _ = CLOSED_FORMS["absorbing"]
    law, x = ccnn.solve(sde, scenario), np.array([0.003, 0.02, 0.1, 0.5, 1.2])
    expected = stats.norm.pdf(x, 0.4, 0.4) - math.exp(1.5) * stats.norm.pdf(x, -0.8, 0.4)
    actual = law.log_prob(x).exp() * law.survival_probability
    np.testing.assert_allclose(actual.flatten(), expected, atol=1e-4)
    assert law.cdf(0.0) == 0 and law.quantile(0) >= 0 and law.log_prob(-0.01) == -math.inf


def test_law_and_mu_integrate_functions_that_are_defined_only_inside():
    def compute_rate(t, x, mu):
        return 0 * mu.expect(lambda y: y.sqrt() * (y < 0.5))

    sde = MeanFieldSDE(make_constant(0), 1, lower=Reflecting(0), killing_rate=compute_rate)
    law = ccnn.solve(sde, make_scenario(0, steps=4), at=0.25, tolerance=5e-3)
    exact = stats.halfnorm(scale=0.5)
    for function in (np.square, np.sqrt, np.log, np.tanh):
        actual = law.expect(getattr(torch, function.__name__)).item()
        assert actual == pytest.approx(exact.expect(function), abs=1e-3)


def test_small_default_probability_has_a_small_relative_error():
    sde = MeanFieldSDE(make_constant(0), 1, lower=Absorbing(0))
    law = ccnn.solve(sde, make_scenario(stats.norm.isf(1e-4 / 2)))
    assert 1 - law.survival_probability.item() == pytest.approx(1e-4, rel=2e-3)


@settings(max_examples=6)
@given(
    st.floats(0.05, 2), st.floats(-3, 3), st.floats(0.2, 2), st.integers(1, 60), st.floats(-5, 5)
)
def test_survival_is_exact_for_any_constants_and_grid(start, drift, sigma, steps, level):
    sde = MeanFieldSDE(make_constant(drift), sigma, lower=Absorbing(level))
    law = ccnn.solve(sde, make_scenario(level + start, steps=steps), tolerance=5e-3)
    assert law.survival_probability.item() == pytest.approx(
        compute_survival(start, drift, sigma), abs=5e-5
    )
    assert law.points.min() >= np.float32(level)


@pytest.mark.parametrize(
    ("rate", "sigma"), [pytest.param(2, 0.2, marks=pytest.mark.slow), (0.8, 0.25), (1, 0.6)]
)
def test_square_root_noise_on_both_sides_of_fellers_condition(rate, sigma):
    sde = MeanFieldSDE(
        lambda t, x, mu: rate * (0.04 - x), lambda t, x, mu: sigma * x.sqrt(), lower=Reflecting(0)
    )
    scale = sigma**2 * (1 - math.exp(-2 * rate)) / (4 * rate)
    exact = stats.ncx2(0.16 * rate / sigma**2, 0.03 * math.exp(-2 * rate) / scale, scale=scale)
    levels, scenario = np.array([0.05, 0.2, 0.5, 0.99]), make_scenario(0.03, steps=100, horizon=2)
    for law, atol in (
        (ccnn.solve(sde, scenario), 1e-3),
        (ccnn.simulate(sde, scenario, 4000, seed=0), 0.025),
    ):
        np.testing.assert_allclose(law.cdf(exact.ppf(levels)).flatten(), levels, atol=atol)
        assert law.points.min() > 0


@pytest.mark.parametrize("power", [pytest.param(0.25, marks=pytest.mark.slow), 0.75])
def test_constant_elasticity_default_probability(power):
    sde = MeanFieldSDE(make_constant(0), lambda t, x, mu: x**power, lower=Absorbing(0))
    expected = special.gammainc(0.5 / (1 - power), 0.2 ** (2 - 2 * power) / (2 * (1 - power) ** 2))
    assert ccnn.solve(sde, make_scenario(0.2)).survival_probability.item() == pytest.approx(
        expected, abs=1e-3
    )


def integrate_shock(increments, boundary):
    """The survival and the mean given a shock's 20 values, by quadrature of each step's kernel."""
    roots, weights = special.roots_legendre(160)
    y, h, x, masses = 2 * (roots[:, None] + 1), 0.05, np.array([0.3]), np.ones(1)
    for increment in increments:
        mean = x + 0.1 * h + 0.3 * increment
        kernel = stats.norm.pdf(y, mean, 0.4 * h**0.5)
        if boundary.is_absorbing:
            kernel *= -np.expm1(-2 * x * y / (0.25 * h))
        else:  # differentiate P(free end < y, free end - minimum < y)

            def compute_cdf(y, x=x, mean=mean):
                k, u = 2 * y / (0.25 * h), (y - mean) / (0.4 * h**0.5)
                exponent = 0.08 * h * k**2 - k * (x + y - mean)
                return special.ndtr(u) - np.exp(exponent + special.log_ndtr(u - 0.4 * h**0.5 * k))

            kernel = (compute_cdf(y + 1e-6) - compute_cdf(y - 1e-6)) / 2e-6
        x, masses = y[:, 0], kernel @ masses * 2 * weights
    return masses.sum(), masses @ x / masses.sum()


@pytest.mark.parametrize("boundary", [Absorbing(0), Reflecting(0)], ids=repr)
def test_substeps_keep_the_bridge_of_the_common_noise(boundary):
    sde = MeanFieldSDE(make_constant(0.1), 0.4, 0.3, lower=boundary)
    scenario = sample_scenarios(sde, 0.3, 1)
    expected = integrate_shock(scenario.path[0, :, 0].double().diff().numpy(), boundary)
    for law, atol in (
        (ccnn.solve(sde, scenario), 2e-5),
        (ccnn.solve(sde, scenario, tolerance=5e-3), 2e-5),
        (ccnn.simulate(sde, scenario, 30_000, seed=0), 7e-3),
    ):
        assert [law.survival_probability.item(), law.mean.item()] == pytest.approx(
            expected, abs=atol
        )


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [
        (20, 5e-3),
        pytest.param(20, 2e-4, marks=pytest.mark.slow),
        pytest.param(200, 2e-4, marks=pytest.mark.slow),
    ],
)
def test_mean_loss_over_brownian_shocks_is_that_of_continuous_time(steps, tolerance):
    times = np.linspace(0, 1, steps + 1)
    variances, modes = np.linalg.eigh(np.minimum.outer(times[1:], times[1:]))
    normals = stats.norm.ppf(stats.qmc.Sobol(steps, seed=0).random(2048))
    path = np.pad(normals @ (modes * variances**0.5).T[::-1], ((0, 0), (1, 0)))
    scenarios = ccnn.Scenarios(ccnn.Gaussian(0.6, std=0), torch.tensor(path).float(), times)
    sde = MeanFieldSDE(make_constant(0.1), 0.4, 0.3, lower=Absorbing(0))
    loss = 1 - ccnn.solve(sde, scenarios, tolerance=tolerance).survival_probability.mean()
    assert loss.item() == pytest.approx(1 - compute_survival(0.6, 0.1, 0.5), rel=0.003)


def test_survival_never_rises_and_output_times_do_not_interact():
    problem = ccnn.models.credit_portfolio(distance=0.3)
    scenarios, times = problem.sample(3, seed=0), np.append(0, np.linspace(0.1, 0.13, 8))
    flow = ccnn.solve(problem.sde, scenarios, at=times)
    assert (flow.survival_probability[0] == 1).all()
    assert (flow.survival_probability.diff(dim=0) <= 0).all()
    last = ccnn.solve(problem.sde, scenarios, at=times[-1])
    assert_close(last.survival_probability, flow.survival_probability[-1], rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_boundaries_act_on_each_coordinate_in_three_dimensions(scheme):
    sde = MeanFieldSDE(
        make_constant([-0.2, 0.2, -0.2]),
        0.4,
        dim=3,
        lower=[Absorbing(0), None, Reflecting(0)],
        upper=[None, Absorbing(1.2), None],
    )
    law = ccnn.simulate(sde, make_scenario([0.6] * 3), 10_000, scheme, seed=0)
    assert law.survival_probability.item() == pytest.approx(0.739386**2, abs=0.015)
    assert law.mean[0].tolist() == pytest.approx([0.565476, 1.2 - 0.565476, 0.456005], abs=0.015)


def test_square_root_coordinate_keeps_its_correlation():
    def compute_sigma(t, x, mu):
        return x[..., 1:, None].sqrt() * x.new_tensor([[0.8, 0.6], [0, 0.5]])

    sde = MeanFieldSDE(make_constant([0, 0.05]), compute_sigma, dim=2, lower=[None, Reflecting(0)])
    law = ccnn.simulate(sde, make_scenario([0, 0.1]), 10_000, seed=0)
    assert law.covariance[0, 0, 1].item() == pytest.approx(0.3 * 0.125, rel=0.08)


@pytest.mark.parametrize("verb", ["solve", *SCHEMES])
def test_coefficients_are_called_only_inside_the_domain(verb):
    def check_inputs(x, mu):
        assert all(points.min() > 5 and points.max() < 6.5 for points in (x, mu.points))
        return 0.3 + 0.1 * (x - 5).sqrt()

    sde = MeanFieldSDE(
        lambda t, x, mu: -check_inputs(x, mu) * (1 + t),
        lambda t, x, mu: check_inputs(x, mu),
        lambda t, x, mu: check_inputs(x, mu),
        lower=Reflecting(5),
        upper=Absorbing(6.5),
        killing_rate=lambda t, x, mu: check_inputs(x, mu),
    )
    scenarios = ccnn.Problem(sde, ccnn.Gaussian(5.7, std=0.25), 0.5, 5).sample(2, seed=0)
    if verb == "solve":
        law = ccnn.solve(sde, scenarios, tolerance=5e-3)
    else:
        law = ccnn.simulate(sde, scenarios, 100, verb, seed=0)
    assert law.points.min() > 5 and law.points.max() < 6.5


@pytest.mark.parametrize("run", [ccnn.solve, ccnn.simulate])
def test_extinct_population_has_survival_zero_and_a_finite_law(run):
    sde = MeanFieldSDE(lambda t, x, mu: mu.mean - x - 20, 0.1, lower=Absorbing(0))
    law = run(sde, make_scenario(0.5))
    assert law.survival_probability == 0 and law.mean.isfinite() and law.std.isfinite()


@pytest.mark.parametrize("run", [ccnn.solve, lambda *args: ccnn.simulate(*args, 10_000, seed=0)])
@pytest.mark.parametrize(
    ("drift", "sigma", "start", "horizon", "declaration"),
    [
        (lambda x: 0, lambda x: x > 0, 2.5, 1, r"lower=ccnn.Absorbing\(0\)"),
        (lambda x: 0, lambda x: x < 1.5, 0, 1, r"upper=ccnn.Absorbing\(1.5\)"),
        (
            lambda x: 0.04 - x,
            lambda x: 0.6 * x.abs().sqrt(),
            0.03,
            2,
            r"lower=ccnn.Reflecting\(0\)",
        ),
    ],
)
def test_vanishing_sigma_shows_the_boundary_to_declare(
    run, drift, sigma, start, horizon, declaration
):
    sde = MeanFieldSDE(lambda t, x, mu: drift(x), lambda t, x, mu: sigma(x))
    with pytest.raises(ValueError, match=declaration):
        run(sde, make_scenario(start, steps=100, horizon=horizon))


def test_undeclared_root_within_fellers_condition_gives_the_right_law_or_an_error():
    sde = MeanFieldSDE(lambda t, x, mu: 0.8 * (0.04 - x), lambda t, x, mu: 0.25 * x.relu().sqrt())
    scenario = make_scenario(0.03, steps=100, horizon=2)
    for run in (ccnn.solve, lambda *args: ccnn.simulate(*args, 10_000, "euler", seed=0)):
        with pytest.raises(ValueError, match=r"lower=ccnn.Reflecting\(0\)"):
            run(sde, scenario)
    law = ccnn.simulate(sde, scenario, 10_000, seed=0)
    assert law.cdf([0, 0.000426]).flatten().tolist() == pytest.approx([0, 0.01], abs=3e-3)


def test_sigma_that_vanishes_linearly_or_is_crossed_by_the_drift_needs_no_boundary():
    for drift, sigma in (
        (0, lambda t, x, mu: 0.5 * x),
        (-2, lambda t, x, mu: 0.3 * x.relu().sqrt()),
    ):
        law = ccnn.solve(MeanFieldSDE(make_constant(drift), sigma), make_scenario(1, std=0.5))
        assert law.mean.item() == pytest.approx(1 + drift, abs=2e-3)


def test_invalid_boundaries_raise():
    drift = make_constant(0)
    with pytest.raises(ValueError, match="must be below `upper`"):
        MeanFieldSDE(drift, 1, lower=Absorbing(1), upper=Reflecting(1))
    with pytest.raises(TypeError, match=r"Absorbing\(level\)"):
        MeanFieldSDE(drift, 1, lower=0.0)
    with pytest.raises(ValueError, match="one for each coordinate"):
        MeanFieldSDE(drift, 1, dim=2, lower=Absorbing(0))
    for level in (math.nan, [0, 1], lambda t: t):
        with pytest.raises(ValueError, match="`level`"):
            Absorbing(level)
    planar = MeanFieldSDE(drift, 1, dim=2, lower=[Absorbing(0), None])
    with pytest.raises(ValueError, match="only for dim=1"):
        ccnn.solve(planar, make_scenario([1, 1]))


@pytest.mark.parametrize("run", [ccnn.solve, ccnn.simulate])
@pytest.mark.parametrize(("start", "std"), [(-1, 0), (0, 0), (0.5, 1)])
def test_start_outside_the_domain_raises(run, start, std):
    with pytest.raises(ValueError, match=r"mass outside `lower=Absorbing"):
        run(MeanFieldSDE(make_constant(0), 1, lower=Absorbing(0)), make_scenario(start, std))


def test_start_on_a_wall_gives_the_half_normal_law():
    law = ccnn.solve(MeanFieldSDE(make_constant(0), 1, lower=Reflecting(0)), make_scenario(0))
    assert law.mean.item() == pytest.approx((2 / math.pi) ** 0.5, abs=1e-5)


def test_common_noise_alone_at_a_wall_needs_particles():
    sde = MeanFieldSDE(make_constant(0), 0, 1, lower=Reflecting(0))
    scenarios = sample_scenarios(sde, 0.0, 2000, steps=4)
    with pytest.raises(ccnn.BlowUpError, match="Use `simulate`"):
        ccnn.solve(sde, scenarios[:2])
    mean = ccnn.simulate(sde, scenarios, 4, seed=0).mean.mean().item()
    assert mean == pytest.approx((2 / math.pi) ** 0.5, abs=0.04)


def test_parameters_differ_between_scenarios_and_have_derivatives():
    sde = MeanFieldSDE(
        lambda t, x, mu, drift: drift,
        lambda t, x, mu, sigma: sigma,
        parameters={"drift": 0.1, "sigma": 0.4},
        lower=Absorbing(0),
    )
    drifts, sigmas = np.array([-0.2, 0.3]), np.array([0.4, 0.9])
    values = torch.tensor(drifts, requires_grad=True)
    scenarios = (
        make_scenario(0.6).to(torch.float64).replace(parameters={"drift": values, "sigma": sigmas})
    )
    law = ccnn.solve(sde, scenarios, tolerance=5e-3)
    np.testing.assert_allclose(
        law.survival_probability.detach(), compute_survival(0.6, drifts, sigmas), atol=1e-5
    )
    above, below = (
        ccnn.solve(sde, scenarios.replace(parameters={"drift": drifts + step}), tolerance=5e-3)
        for step in (0.01, -0.01)
    )
    for statistic in (get_survival, get_mean, get_cdf(0.3)):
        (actual,) = torch.autograd.grad(statistic(law).sum(), values, retain_graph=True)
        assert_close(
            actual, (statistic(above) - statistic(below)).flatten() / 0.02, rtol=0.01, atol=0
        )
    particles = ccnn.simulate(sde, scenarios, 5000, seed=0)
    assert_close(particles.survival_probability, law.survival_probability, rtol=0, atol=0.02)
    with pytest.raises(RuntimeError, match="no derivative with a boundary"):
        particles.survival_probability.sum().backward()
