"""A network is accurate on the queries that it accepts, and a poor fit raises an error."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ccnn
from ccnn import models, networks
from ccnn.cylindrical.training import compute_relative_error
from ccnn.features.path_statistics import compute_path_statistics
from ccnn.mdn import range_calibration
from ccnn.mdn.evaluation import EvaluationSet
from ccnn.mdn.range_contraction import contract_end_point_limits
from ccnn.training.domain import (
    RangeCheck,
    RangeLimits,
    compute_brownian_limits,
    find_outside_rows,
    raise_if_outside,
)


def compute_relative_errors(net, problem, scenarios):
    """Return each scenario's W2 error against the solver, over its law's standard deviation."""
    exact = ccnn.solve(problem.sde, scenarios)
    return ccnn.wasserstein(net(scenarios), exact) / exact.std[:, 0]


@pytest.fixture(scope="module", params=["double_well", "multiplicative"])
def fitted_model(request):
    problem = getattr(models, request.param)()
    return ccnn.fit(problem, seed=1, progress=False), problem


def make_shaped_scenarios(shape, problem):
    """Return sixteen paths of one shape, with alternating signs."""
    ordinary = problem.sample(16, seed=4)
    u = ordinary.times / problem.horizon
    offsets = torch.linspace(0, 0.98, 16)[:, None]

    def make_ramp(start, length):
        return ((u - start) / length).clamp(0, 1)

    path = {
        "ordinary": ordinary.path[..., 0],
        "rough trend": ordinary.path[..., 0] + 8 * u,
        "smooth trend": u.expand(16, -1),
        "burst": make_ramp(0.75 * offsets, 0.25),
        "jump": make_ramp(offsets, 0.005),
        "spike": make_ramp(offsets, 0.005) - make_ramp(offsets + 0.005, 0.005),
        "zigzag": (u * (20 + 200 * offsets)).sin(),
    }[shape] * torch.tensor([1, -1] * 8)[:, None]
    return ccnn.Scenarios(ordinary.initial, path[..., None], ordinary.grid)


@pytest.mark.parametrize(
    "shape", ["ordinary", "rough trend", "smooth trend", "burst", "jump", "spike", "zigzag"]
)
@pytest.mark.slow
def test_lawnet_is_accurate_inside_path_limits_and_raises_outside(fitted_model, shape):
    net, problem = fitted_model
    scenarios = make_shaped_scenarios(shape, problem)
    statistics = compute_path_statistics(scenarios.path.double(), scenarios.grid)
    factors = (net.path_limits.high / statistics).amin(1)[:, None, None]
    inside, outside = (scenarios.replace(path=k * factors * scenarios.path) for k in (0.98, 1.02))
    errors = compute_relative_errors(net, problem, inside[~net.outside(inside)])
    assert len(errors) >= 14 and errors.mean() < 0.04 and errors.max() < 0.1
    assert net.outside(outside).all()
    with pytest.raises(
        ccnn.OutOfRangeError, match=r"`scenarios\[0\]`: feature `(path_|max_scaled)"
    ):
        net(outside)


def test_lawnet_is_accurate_on_constant_path(fitted_model):
    net, problem = fitted_model
    ordinary = problem.sample(16, seed=4)
    constant = ccnn.Scenarios(ordinary.initial, 0 * ordinary.path, ordinary.grid)
    assert compute_relative_errors(net, problem, constant).max() < 0.005


def test_lawnet_is_accurate_on_accepted_initial_shapes(fitted_model):
    net, problem = fitted_model
    ordinary, accepted = problem.sample(4, seed=4), 0
    for weight in (0.5, 0.1, 0.01):
        for distance in (0.2, 0.35, 0.5, 0.7, 1.5):
            means = [[-weight * distance], [(1 - weight) * distance]]
            start = ccnn.GaussianMixture([1 - weight, weight], means, torch.full((2, 1, 1), 0.12))
            scenarios = ccnn.Scenarios(start, ordinary.path, ordinary.grid)
            if not net.outside(scenarios).any():
                accepted += 1
                assert compute_relative_errors(net, problem, scenarios).max() < 0.02
    assert 3 < accepted < 15


@pytest.mark.parametrize("noises", [1, 3])
def test_brownian_limits_equal_chi_quantiles(noises):
    expected = stats.chi.isf(2e-10, noises * np.array([1, 2, 4, 8, 16]))
    np.testing.assert_allclose(compute_brownian_limits(noises).high[:5], expected, atol=0.011)


def test_path_residual_of_brownian_motion_matches_closed_form():
    scenarios = ccnn.Problem(models.double_well().sde, ccnn.Gaussian(0, std=1), 3, 600).sample(
        2000, 0
    )
    detail = compute_path_statistics(scenarios.path, scenarios.grid)[:, 5]
    assert detail.square().mean().item() == pytest.approx((1 / 31 + 1 / 33) / 8, rel=0.03)


@pytest.mark.parametrize("steps", [10, 200, 700])
def test_max_scaled_increment_matches_brute_force_on_random_grid(steps):
    grid = np.sort(np.random.default_rng(steps).uniform(0, 3, steps + 1))
    path = torch.randn(3, steps + 1, 2, generator=torch.Generator().manual_seed(0)).double()
    window, increments = np.ptp(grid) / 201, []
    for i in range(steps):
        j = next((j for j in range(i, steps) if grid[j] >= grid[i] + window), steps)
        increments.append((path[:, j] - path[:, i]).abs() / max(grid[j] - grid[i], window) ** 0.5)
    assert_close(compute_path_statistics(path, grid)[:, -1], torch.stack(increments).amax((0, 2)))


@pytest.mark.parametrize("steps", [48, 400])
def test_tightest_brownian_limits_accept_ordinary_paths(steps):
    scenarios = ccnn.Problem(models.double_well().sde, ccnn.Gaussian(0, std=1), 2, steps).sample(
        30_000, seed=0
    )
    statistics = compute_path_statistics(scenarios.path, scenarios.grid)
    assert not compute_brownian_limits(1, tight=True).check(statistics).find_outside().any()


def make_crash_scenarios(problem, size):
    """Return a constant path with one jump, from eight initial laws."""
    ordinary = problem.sample(8, seed=4)
    path = size * (ordinary.times > 0.85 * problem.horizon).expand(8, -1)
    return ccnn.Scenarios(ordinary.initial, path[..., None], ordinary.grid)


@pytest.mark.slow
def test_fit_excludes_jump_with_large_error():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -3 * x**3 + 0.3 * (mu.mean - x), 0.4, 0.6)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.2, 0.4)), 1, 100)
    net = ccnn.fit(problem, effort=1, progress=False)
    large, small = (make_crash_scenarios(problem, size) for size in (-2.3, -0.6))
    statistics = compute_path_statistics(large.path, large.grid)
    assert not compute_brownian_limits(1).check(statistics).find_outside().any()
    exact = ccnn.solve(sde, large)
    assert (ccnn.wasserstein(net(large, extrapolate=True), exact) / exact.std[:, 0]).max() > 0.05
    assert net.outside(large).all() and compute_relative_errors(net, problem, small).max() < 0.03


@pytest.mark.slow
def test_fit_excludes_jump_that_causes_blow_up():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -30 * x.log(), 0.3, 0.35)
    problem = ccnn.Problem(sde, ccnn.Gaussian(1, std=0.02), 1, 100)
    with pytest.raises(ccnn.BlowUpError):
        ccnn.solve(sde, make_crash_scenarios(problem, -3))
    net = ccnn.fit(problem, effort=0.05, progress=False)
    assert net.outside(make_crash_scenarios(problem, -3)).all()


def test_fit_is_accurate_on_rare_initial_laws():
    def family(count, generator):
        rare = torch.rand(count, 1, generator=generator) < 1e-4
        return ccnn.Gaussian(0.2 * torch.randn(count, 1, generator=generator) + 3 * rare, std=0.4)

    problem = ccnn.Problem(models.double_well().sde, family, 1, 50)
    net, ordinary = ccnn.fit(problem, effort=0.3, progress=False), problem.sample(8, seed=0)
    rare = ccnn.Scenarios(ccnn.Gaussian(3, std=0.4), ordinary.path, ordinary.grid)
    assert compute_relative_errors(net, problem, rare).mean() < 0.1


@pytest.mark.slow
def test_fit_functional_is_accurate_on_accepted_queries():
    problem, V = models.ou_gaussian(), networks.quantile_functional
    net = ccnn.fit(problem, effort="quick", progress=False)
    psi = ccnn.fit_functional(V, net, problem, progress=False)
    laws = net(problem.sample(50_000, seed=1))
    assert psi(laws.sample(4, seed=0), laws).isfinite().all()
    boundary_points = 0.999 * torch.stack([psi.limits.low[:1], psi.limits.high[:1]])[
        :, None
    ].expand(2, 99, 1)
    assert (
        compute_relative_error(psi(boundary_points, laws[:99]), V(boundary_points, laws[:99]))
        < 0.15
    )
    x, uniform = torch.linspace(-0.6, 0.6, 9), ccnn.Uniform(-0.6, 0.6)
    assert compute_relative_error(psi(x, uniform), V(x, uniform)) < 0.03
    with pytest.raises(ccnn.OutOfRangeError, match="law_shape"):
        psi(0.0, ccnn.GaussianMixture([0.5, 0.5], [[-0.35], [0.35]], [[[1e-4]], [[1e-4]]]))
    particles = ccnn.Empirical(laws[:500].sample(200, seed=0))
    assert (
        compute_relative_error(psi(particles.mean, particles), V(particles.mean, particles)) < 0.1
    )


@pytest.mark.slow
def test_fit_adds_components_for_many_modes():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 1.5 * (4 * x).sin() + 0.1 * (mu.mean - x), 0.3, 0.2)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (1, 1.5)), 1, 30)
    net = ccnn.fit(problem, effort=0.5, progress=False)
    assert net.head.components > 8
    assert compute_relative_errors(net, problem, problem.sample(32, seed=0)).mean() < 0.03


@pytest.mark.slow
def test_fit_raises_poor_fit_error_after_retries(capsys, monkeypatch):
    default = networks.Recipe.default
    monkeypatch.setattr(networks.Recipe, "default", lambda e, *rest: default(e / 40, *rest))
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (500 * mu.std).sin() + 0 * x, 0, 0.1)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily(0, (0.3, 0.6)), 1, 10)
    with pytest.raises(ccnn.PoorFitError, match=r"up to 4, .*error is \d+\.\d%.*`solve`") as caught:
        ccnn.fit(problem)
    assert "trying effort 4" in capsys.readouterr().out
    net, scenarios = caught.value.net, problem.sample(100, seed=0)
    measured = compute_relative_errors(net, problem, scenarios).mean().item()
    assert net.report["relative"] == pytest.approx(measured, rel=0.4)


@pytest.mark.slow
def test_fit_retries_above_target_error_and_resumes_from_checkpoints(monkeypatch, tmp_path):
    default = networks.Recipe.default
    monkeypatch.setattr(networks.Recipe, "default", lambda e, *rest: default(e / 20, *rest))
    problem = ccnn.Problem(models.double_well().sde, models.double_well().initial, 2, 50)
    net, repeated = (ccnn.fit(problem, progress=False, checkpoint=tmp_path / "run") for _ in "ab")
    assert net.history == repeated.history and net.history["step"][-1] > 100
    assert compute_relative_errors(net, problem, problem.sample(50, seed=0)).mean() < 0.012


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def fit_both_networks(problem):
    net = ccnn.fit(problem, effort=0.03, progress=False)
    psi = ccnn.fit_functional(networks.moment_functional, net, problem, effort=0.02, progress=False)
    scenarios = problem.sample(4, seed=0)
    gradients = ccnn.sensitivities(net, scenarios, lambda law: law.mean[:, 0])
    return net(scenarios).means, psi(0.1, net(scenarios)), gradients.increments


@pytest.mark.parametrize("name", ["ou_gaussian", "ou_2d"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "autocast"])
@pytest.mark.slow
def test_fit_is_independent_of_grad_and_autocast_modes(name, mode):
    problem = getattr(models, name)()
    with torch.autocast("cpu") if mode == "autocast" else mode():
        actual = fit_both_networks(problem)
    assert_close(actual, fit_both_networks(problem), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ou_mixture", "ou_2d"])
def test_fit_is_accurate_with_float64_default_dtype(name, float64_default):
    problem = getattr(models, name)()
    net = ccnn.fit(problem, effort=0.1, progress=False)
    psi = ccnn.fit_functional(networks.moment_functional, net, problem, effort=0.1, progress=False)
    assert net.report["relative"] < 0.02 and psi.report["error"] < 0.05
    assert net(problem.sample(2, seed=0)).mean.dtype == torch.float32


def test_network_loaded_in_inference_mode_has_gradients(fitted_double_well, tmp_path):
    problem, net = fitted_double_well
    net.save(tmp_path / "net")
    with torch.inference_mode():
        repeated = ccnn.load(tmp_path / "net")
    scenarios = problem.sample(2, seed=0)
    expected, actual = (
        ccnn.sensitivities(n, scenarios, ccnn.value_at_risk) for n in (net, repeated)
    )
    assert_close(expected.increments, actual.increments)


def test_arguments_without_effect_raise_value_error(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(8, seed=0)
    laws = ccnn.solve(problem.sde, scenarios)
    for call, name in [
        (lambda: ccnn.validate(net, scenarios, laws, count=4), "count"),
        (lambda: ccnn.validate(net, scenarios, laws, particles=64), "particles"),
        (lambda: ccnn.validate(net, problem, particles=64), "particles"),
        (lambda: ccnn.fit(problem, effort="quick", recipe="paper"), "effort"),
        (lambda: ccnn.fit_law(scenarios, laws, effort=2, recipe=networks.Recipe()), "effort"),
        (lambda: ccnn.fit_functional(max, net, problem, effort=2, recipe="paper"), "effort"),
    ]:
        with pytest.raises(ValueError, match=f"`{name}"):
            call()


def test_fit_functional_raises_poor_fit_error_for_oscillating_target(
    fitted_double_well, monkeypatch
):
    default = networks.FunctionalRecipe.default
    monkeypatch.setattr(networks.FunctionalRecipe, "default", lambda e: default(e / 50))
    problem, net = fitted_double_well
    with pytest.raises(ccnn.PoorFitError, match=r"relative L2.*test_functions") as caught:
        ccnn.fit_functional(lambda x, mu: (300 * x[..., 0]).sin(), net, problem, progress=False)
    assert caught.value.net.report["error"] == pytest.approx(1, abs=0.1)
    zero = ccnn.fit_functional(lambda x, mu: 0 * x[..., 0], net, problem, progress=False)
    assert zero(0.0, net(problem.sample(1, seed=0))).abs() < 1e-20


def test_fit_law_reports_error_and_limits_paths():
    problem = models.ou_gaussian()
    scenarios = problem.sample(200, seed=0)
    exact = problem.exact(scenarios)
    with pytest.raises(ccnn.PoorFitError, match="more scenarios"):
        ccnn.fit_law(scenarios, exact[torch.arange(200).roll(1)], progress=False)
    net, queries = ccnn.fit_law(scenarios, exact, progress=False), problem.sample(500, seed=1)
    error = ccnn.wasserstein(net(queries), problem.exact(queries)).mean().item()
    assert net.report["error"] == pytest.approx(error, rel=0.5)
    zigzag = (
        0.6 * (torch.arange(101) * torch.pi / 2).sin() * queries.times * (1 - queries.times) * 4
    )
    assert net.outside(
        ccnn.Scenarios(queries.initial[0], zigzag[None, :, None], queries.grid)
    ).all()


def test_fit_on_coarse_grid_is_accurate_on_fine_grid():
    fine = models.double_well()
    coarse = ccnn.Problem(fine.sde, fine.initial, fine.horizon, steps=4)
    net = ccnn.fit(coarse, effort=0.3, progress=False)
    for problem in (coarse, fine):
        assert compute_relative_errors(net, problem, problem.sample(40, seed=0)).mean() < 0.01
    assert coarse.steps == 4
    training, queries = coarse.sample(1000, seed=1), fine.sample(40, seed=0)
    net = ccnn.fit_law(training, ccnn.solve(fine.sde, training, tolerance=3e-3), progress=False)
    assert net.outside(queries).all()
    assert compute_relative_errors(net, fine, queries.regrid(net.required_grid)).mean() < 0.03


@pytest.mark.slow
def test_fit_matches_log_normal_quantiles():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: 0.7 * x, lambda t, x, mu: 0.15 * x)
    problem = ccnn.Problem(sde, ccnn.Gaussian(1, std=0), horizon=1, steps=50)
    net, scenarios = ccnn.fit(problem, progress=False), problem.sample(50, seed=1)
    levels = (torch.arange(1000) + 0.5) / 1000
    z = torch.special.ndtri(levels)[:, None, None]
    exact = (0.7 * z + 0.15 * scenarios.path[:, -1] - (0.7**2 + 0.15**2) / 2).exp()
    errors = (net(scenarios).quantile(levels) - exact).square().mean(0).sqrt() / exact.std(0)
    assert errors.mean() < 0.005


def test_tail_probability_matches_closed_form_down_to_reported_level():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: 0.3 * x, lambda t, x, mu: 0.15 * x)
    problem = ccnn.Problem(sde, ccnn.Gaussian(1, std=0), horizon=1, steps=50)
    net = ccnn.fit(problem, effort=0.5, progress=False)
    scenarios, level = problem.sample(50, seed=1, dtype=torch.float64), net.report["tail"]
    centre, z = 0.15 * scenarios.path[:, -1] - (0.3**2 + 0.15**2) / 2, stats.norm.isf(level)
    for side, sign in (("below", -1), ("above", 1)):
        actual = ccnn.tail_probability(net(scenarios), **{side: (centre + sign * 0.3 * z).exp()})
        assert level <= 1e-6 and (actual / level - 1).abs().median() < 0.1


def test_fit_shows_the_boundary_to_declare_where_sigma_vanishes():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0.5 - x, lambda t, x, mu: 2 * x.relu().sqrt())
    problem = ccnn.Problem(sde, ccnn.Gaussian(0.4, std=0), horizon=1, steps=50)
    with pytest.raises(ValueError, match=r"lower=ccnn.Reflecting\(0\)"):
        ccnn.fit(problem, effort=0.1, progress=False)


def sample_proportional_laws(count, generator):
    mean = 0.5 + torch.rand(count, 1, generator=generator)
    return ccnn.Gaussian(mean, std=0.2 * mean)


def sample_intervals_from_zero(count, generator):
    return ccnn.Uniform(0, 0.5 + torch.rand(count, 1, generator=generator))


@pytest.mark.parametrize(
    ("family", "independent_law"),
    [
        (sample_proportional_laws, ccnn.Gaussian(1, std=0.22)),
        (sample_intervals_from_zero, ccnn.Uniform(0.1, 1.0)),
    ],
)
def test_lawnet_raises_for_initial_law_that_breaks_feature_dependence(
    family, independent_law, tmp_path
):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0.5 * (mu.mean - x), 0.2, 0.3)
    problem = ccnn.Problem(sde, family, 1, 50)
    ccnn.fit(problem, effort=0.05, progress=False).save(tmp_path / "net")
    net, ordinary = ccnn.load(tmp_path / "net"), problem.sample(20_000, seed=1)
    assert not net.outside(ordinary).any()
    with pytest.raises(ccnn.OutOfRangeError, match="_given_other_features`"):
        net(ccnn.Scenarios(independent_law, ordinary.path[:1], ordinary.grid))
    gradients = ccnn.sensitivities(net, ordinary[:2], lambda law: law.mean)
    assert_close(gradients.increments, torch.full((2, 50, 1), 0.3), atol=0.01, rtol=0)
    for name in ("mean", "std"):
        with pytest.raises(ValueError, match="on its own"):
            getattr(gradients, name)


@pytest.mark.slow
def test_functional_is_accurate_on_law_that_breaks_feature_dependence():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, 0, lambda t, x, mu: 0.1 * x)
    problem = ccnn.Problem(sde, sample_proportional_laws, 1, 50)
    net = ccnn.fit(problem, effort=0.1, progress=False)
    psi = ccnn.fit_functional(networks.moment_functional, net, problem, effort=0.1, progress=False)
    laws = net(problem.sample(2000, seed=1))
    for law in (laws, ccnn.Empirical(laws.sample(200, seed=0))):
        assert (
            compute_relative_error(psi(law.mean, law), networks.moment_functional(law.mean, law))
            < 0.1
        )
    independent_law = ccnn.Gaussian(1.4, std=0.12)
    assert (
        compute_relative_error(
            psi(1.0, independent_law), networks.moment_functional(1.0, independent_law)
        )
        < 0.03
    )


def test_lawnet_is_invariant_under_grid_refinement(fitted_model):
    net, start = fitted_model[0], ccnn.Gaussian(0, std=0.4)
    times = net.horizon * np.array([0, 0.3, 1])
    coarse = ccnn.Scenarios(start.to(torch.float64), [0, 1.0, -3], times)
    fine = coarse.regrid(np.linspace(0, net.horizon, 101))
    assert_close(
        net(coarse).quantile([0.1, 0.9]), net(fine).quantile([0.1, 0.9]), atol=1e-5, rtol=0
    )


def test_fit_law_is_accurate_on_accepted_ramps():
    problem = models.double_well()
    training = problem.sample(1000, seed=1)
    net = ccnn.fit_law(training, ccnn.solve(problem.sde, training, tolerance=3e-3), progress=False)
    ramps = torch.linspace(-6, 6, 49)[:, None] * training.times / 2**0.5
    ramps = ccnn.Scenarios(training.initial[0], ramps[..., None], training.grid)
    errors = compute_relative_errors(net, problem, ramps[~net.outside(ramps)])
    assert len(errors) >= 31 and errors.mean() < 0.03 and errors.max() < 0.15
    assert net.outside(problem.sample(5000, seed=2)).sum() <= 3


@pytest.mark.slow
def test_any_time_network_is_accurate_between_grid_points_and_at_early_times():
    problem, at = models.multiplicative(), [0, 1e-4, 1e-3, 0.1234, 0.5071, 1]
    net, scenarios = ccnn.fit(problem, at="all", effort=0.3, progress=False), problem.sample(50, 1)
    exact = ccnn.solve(problem.sde, scenarios, at)
    assert (ccnn.wasserstein(net(scenarios, at), exact) / exact.std[..., 0]).mean(1).max() < 0.004


@pytest.mark.slow
def test_any_time_network_raises_before_earliest_time(monkeypatch):
    # The error on three atoms is too near 5% to test that threshold.
    monkeypatch.setattr(range_calibration, "MAX_RELATIVE_ERROR", 0.015)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3, sigma=0.5, sigma0=0.25)
    problem = ccnn.Problem(sde, ccnn.Empirical([-1.0, 0.0, 0.4]), horizon=2, steps=50)
    net, scenarios = ccnn.fit(problem, at="all", effort=1, progress=False), problem.sample(30, 1)
    earliest = net.report["earliest"]
    assert 0 < earliest <= 0.26
    with pytest.raises(ccnn.OutOfRangeError, match="not accurate before"):
        net(scenarios, [0, 1])
    assert net.outside(scenarios, 0).all()
    at = earliest * np.array([1, 1.7, 4])
    errors = ccnn.wasserstein(net(scenarios, at), ccnn.solve(sde, scenarios, at)).mean(1)
    assert errors.max() < 0.02 * net.report["width"]
    extrapolated = ccnn.wasserstein(net(scenarios, 0, extrapolate=True), scenarios.initial)
    assert extrapolated.mean() > 0.015 * net.report["width"]


@pytest.mark.parametrize(("steps", "at"), [(250, 0.02), (12, 0.333), (12, 0.02)])
@pytest.mark.slow
def test_fit_at_early_time_is_accurate_on_finer_paths(steps, at):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (3 * x).sin(), 0.3, lambda t, x, mu: 0.3 * x.cos())
    problem, fine = (ccnn.Problem(sde, ccnn.Gaussian(0.3, std=0.1), 1, n) for n in (steps, 1000))
    net = ccnn.fit(problem, at=at, effort=0.5, progress=False)
    for scenarios in (problem.sample(50, seed=1), fine.sample(50, seed=1)):
        exact = ccnn.solve(sde, scenarios, at)
        assert (ccnn.wasserstein(net(scenarios, at), exact) / exact.std[:, 0]).mean() < 0.005


@given(st.lists(st.lists(st.integers(-9, 9), min_size=2, max_size=2), min_size=1, max_size=6))
def test_range_check_reports_first_value_outside_limits(rows):
    limits = [(-7, 5), (-4, 8)]
    check = RangeCheck(["a", "b"], torch.tensor(rows), *torch.tensor(limits).T)
    expected = [
        (index, f"`x[{index}]`: feature `{name}` is {value}, outside the training range {[*pair]}")
        for index, row in enumerate(rows)
        for name, value, pair in zip("ab", row, limits)
        if not pair[0] <= value <= pair[1]
    ]
    assert find_outside_rows([check]).nonzero()[:, 0].tolist() == sorted(dict(expected))
    if expected:
        with pytest.raises(ccnn.OutOfRangeError) as caught:
            raise_if_outside([check], "x")
        assert str(caught.value).startswith(expected[0][1])
    else:
        raise_if_outside([check], "x")


@pytest.mark.parametrize("sign", [-1, 1])
def test_contract_end_point_limits_tightens_only_failing_side(sign):
    features = 2 * torch.randn(5000, 2, generator=torch.Generator().manual_seed(0)).double()
    limits = RangeLimits.from_samples(features, ["path_end_point"] * 2, 0)
    is_failure = sign * features[:, 1] > 3.6
    contracted = contract_end_point_limits(limits, features, 0.3 * is_failure)
    is_outside = find_outside_rows([contracted.check(features)])
    assert is_outside[is_failure].all() and not is_outside[sign * features[:, 1] < 3.4].any()
    scattered = contract_end_point_limits(limits, features, 0.3 * (torch.arange(5000) % 5 == 0))
    assert_close(scattered.state_dict(), limits.state_dict())


def test_evaluate_network_does_not_modify_network(fitted_double_well):
    problem, net = fitted_double_well
    expected = copy.deepcopy(net.state_dict())  # includes the report
    report = EvaluationSet(problem, problem.horizon, False, 512, 5, None).evaluate_network(net)
    assert_close(net.state_dict(), expected, atol=0, rtol=0)
    assert report["error"] == pytest.approx(net.report["error"], rel=0.6)
