"""The simulator and the solver, against closed forms and reference laws."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from torch.testing import assert_close

import ccnn
from ccnn.simulators import simulator, solver
from ccnn.simulators.planning import has_discontinuous_drift, has_discontinuous_sigma
from ccnn.simulators.stepping.batch import make_simulation_batch

DATA = Path(__file__).parent / "data"
SCHEMES = ["splitting", "euler", "tamed_euler", "heun"]


def revert_to_mean(t, x, mu):
    return mu.mean - x


def sample_scenarios(sde, initial, steps=100, count=2, horizon=1):
    return ccnn.Problem(sde, initial, horizon, steps).sample(count, seed=0, dtype=torch.float64)


def estimate_order(steps, errors):
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize("name", ["double_well", "multiplicative"])
def test_solver_matches_the_reference_laws(name):
    file = np.load(DATA / f"{name}.npz")
    initial = ccnn.Gaussian(file["mean"][:, None], std=file["std"][:, None])
    scenarios = ccnn.Scenarios(initial, file["path"], file["times"]).to(torch.float32)
    law = ccnn.solve(getattr(ccnn.models, name)().sde, scenarios)
    gaps = law.quantile(file["levels"])[..., 0].T.numpy() - file["quantiles"]
    assert np.sqrt((gaps**2).mean(1)).max() < 1e-4


@pytest.mark.parametrize("name", ["ou_gaussian", "ou_uniform", "ou_mixture"])
def test_solver_matches_exact_laws_on_and_off_the_grid(name):
    problem = getattr(ccnn.models, name)()
    scenarios, at = problem.sample(20, seed=0), [1, 0.3337, 0.1]
    errors = ccnn.wasserstein(ccnn.solve(problem.sde, scenarios, at), problem.exact(scenarios, at))
    assert errors.shape == (3, 20)
    assert errors.max() < 1e-4


@pytest.mark.parametrize("fraction", [0.1, 0.01, 1e-3])
def test_solve_is_smooth_just_after_a_very_short_step(fraction):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: 0.4 * x)
    even, at = sample_scenarios(sde, ccnn.Gaussian(1, std=0), count=1), 0.5 + 0.01 * fraction
    law = ccnn.solve(sde, even.regrid(np.sort(np.append(even.grid, at))), at)
    exact, x = stats.lognorm(0.4 * at**0.5, scale=math.exp(-0.08 * at)), np.linspace(0.5, 2, 301)
    np.testing.assert_allclose(law.log_prob(x)[:, 0].exp(), exact.pdf(x), atol=0.02)
    np.testing.assert_allclose(law.cdf(x)[:, 0, 0], exact.cdf(x), atol=1e-4)


def test_solve_meets_the_tolerance_between_step_times():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -1.5 * x, 0.5)
    at = np.array([0.5, 0.5005, 0.503, 0.506, 0.5095])
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian(1, std=0.05), count=1), at)
    variance = 1 / 12 + (0.05**2 - 1 / 12) * np.exp(-3 * at)
    np.testing.assert_allclose(law.std[:, 0, 0], variance**0.5, rtol=1e-4)


def test_ito_correction_includes_the_derivative_in_the_law():
    sde = ccnn.MeanFieldSDE(revert_to_mean, 0.4, lambda t, x, mu: 0.5 * mu.mean)
    scenarios = ccnn.Problem(sde, ccnn.GaussianFamily((-1, 1), (0.2, 0.8)), 1, 100).sample(50, 0)
    start = scenarios.initial
    mean = start.mean * (0.5 * scenarios.path[:, -1] - 0.125).exp()
    exact = ccnn.Gaussian(mean, std=(0.08 + (start.variance - 0.08) * math.exp(-2)).sqrt())
    assert ccnn.wasserstein(ccnn.solve(sde, scenarios), exact).max() < 2e-4


@pytest.mark.parametrize("columns", [1, 2])
def test_state_dependent_private_noise_gives_the_lognormal(columns):
    shares = torch.ones(columns, dtype=torch.float64) / columns**0.5
    sigma = (
        (lambda t, x, mu: 0.3 * x) if columns == 1 else lambda t, x, mu: 0.3 * x[..., None] * shares
    )
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0.1 * x, sigma, lambda t, x, mu: 0.2 * x)
    scenarios, levels = (
        sample_scenarios(sde, ccnn.Gaussian(1, std=0)),
        np.array([0.001, 0.1, 0.5, 0.99]),
    )
    z = torch.tensor(stats.norm.ppf(levels))[:, None, None]
    exact = (0.1 - 0.065 + 0.3 * z + 0.2 * scenarios.path[:, -1]).exp()
    assert_close(ccnn.solve(sde, scenarios).quantile(levels), exact, rtol=4e-4, atol=0)
    particles = ccnn.simulate(sde, scenarios.coarsen(5), 50_000, seed=0)
    assert_close(particles.quantile(levels[1:]), exact[1:], rtol=0.02, atol=0)


def test_square_root_noise_gives_the_noncentral_chi_square():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0.5 - x, lambda t, x, mu: 0.6 * x.relu().sqrt())
    scale, levels = 0.09 * (1 - math.exp(-1)), [0.05, 0.5, 0.99]
    exact = scale * stats.ncx2.ppf(levels, 2 / 0.36, 0.4 * math.exp(-1) / scale)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian(0.4, std=0), count=1))
    np.testing.assert_allclose(law.quantile(levels).flatten(), exact, atol=5e-4)


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), ("tamed_euler", 1), ("heun", 2)])
def test_schemes_have_their_order_in_the_drift(scheme, order):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x * mu.mean, sigma=0)
    start, steps = ccnn.Gaussian(0.5, std=0), [40, 80, 160]
    ends = [
        ccnn.simulate(sde, sample_scenarios(sde, start, n), 1, scheme).mean[0, 0] for n in steps
    ]
    assert estimate_order(steps, [abs(end - 1 / 3) for end in ends]) == pytest.approx(
        order, abs=0.1
    )


@pytest.mark.parametrize(
    ("scheme", "order"), [("euler", 0.5), ("tamed_euler", 0.5), ("heun", 1), ("splitting", 1)]
)
def test_schemes_have_their_order_in_the_common_noise(scheme, order):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, 0, lambda t, x, mu: 0.5 * x)
    fine, factors = sample_scenarios(sde, ccnn.Gaussian(1, std=0), 256, count=400), [8, 4, 2, 1]
    exact = (0.5 * fine.path[:, -1] - 0.125).exp()
    ends = [ccnn.simulate(sde, fine.coarsen(f), 1, scheme).mean for f in factors]
    errors = [(end - exact).abs().mean() for end in ends]
    assert estimate_order([256 / f for f in factors], errors) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("method", ["particles", "grid"])
def test_splitting_is_second_order_in_the_private_noise(method):
    sde = ccnn.MeanFieldSDE(revert_to_mean, sigma=1)
    steps, errors = [32, 56, 96], []
    for n in steps:
        scenarios = sample_scenarios(sde, ccnn.Gaussian(0, std=1), n)
        if method == "grid":
            law = ccnn.solve(sde, scenarios, tolerance=2e-3)
        else:
            law = ccnn.simulate(sde, scenarios, 16, quiet=True, seed=0)
        errors.append(abs(law.variance[0, 0] - (0.5 + 0.5 * math.exp(-2))))
    assert estimate_order(steps, errors) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_planar_law(scheme):
    problem = ccnn.models.ou_2d()
    scenarios = problem.sample(2, seed=0)
    particles, exact = (
        ccnn.simulate(problem.sde, scenarios, 20_000, scheme, seed=0),
        problem.exact(scenarios),
    )
    assert_close(particles.mean, exact.mean, atol=0.015, rtol=0)
    assert_close(particles.covariance, exact.covariance, atol=0.005, rtol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_spellings_of_a_diffusion_coefficient_agree(scheme):
    v = torch.tensor([0.3, 0.5], dtype=torch.float64)
    spellings = [
        v.diag(),
        ccnn.Diagonal(v),
        ccnn.Diagonal(lambda t, x, mu: v + 0 * x),
        lambda t, x, mu: (v + 0 * x).diag_embed(),
        lambda t, x, mu: v.diag(),
    ]
    sdes = [ccnn.MeanFieldSDE(revert_to_mean, s, s, dim=2) for s in spellings]
    scenarios = sample_scenarios(sdes[0], ccnn.Gaussian([0, 1], std=1), steps=20)
    first, *others = (ccnn.simulate(sde, scenarios, 2, scheme, seed=0).points for sde in sdes)
    for other in others:  # and here particles, scenarios and dimension are all 2
        assert_close(other, first)


def test_particles_at_several_times_form_one_brownian_path():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, sigma=1)
    scenarios = sample_scenarios(sde, ccnn.Gaussian(0, std=0), steps=100, count=1)
    x = ccnn.simulate(sde, scenarios, 20_000, at=[0, 0.5, 0.51, 0.52], seed=0).points[:, :, 0, 0]
    assert_close(x.diff().var(0), torch.tensor([0.5, 0.01, 0.01]).double(), rtol=0.04, atol=0)


@pytest.mark.parametrize("scheme", ["splitting", "euler"])
def test_simulate_is_independent_of_batches_and_workers(scheme, monkeypatch):
    problem = ccnn.models.double_well()

    def run(count):
        return ccnn.simulate(problem.sde, problem.sample(count, seed=0), 64, scheme, seed=1).points

    few, many = run(3), run(300)
    assert torch.equal(few, many[:, :3])
    monkeypatch.setattr(simulator, "MAX_BATCH_ELEMENTS", 64 * 110)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert torch.equal(run(300), many)
    finally:
        torch.set_num_threads(threads)


def test_solve_is_independent_of_the_batch(monkeypatch):
    problem = ccnn.models.double_well()
    scenarios = problem.sample(9, seed=0)
    together = ccnn.solve(problem.sde, scenarios)
    monkeypatch.setitem(solver.BATCH_SCENARIO_LIMITS, 1, (4, 1))
    assert ccnn.wasserstein(ccnn.solve(problem.sde, scenarios), together).max() < 1e-5


@given(st.floats(0.2, 8), st.floats(0.01, 2), st.floats(-3, 3), st.integers(1, 60))
def test_solve_matches_the_closed_form_of_any_linear_equation(rate, sigma, start, steps):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rate * x, sigma)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian(start, std=0.3), steps, count=1))
    decay = math.exp(-rate)
    std = math.sqrt(0.09 * decay**2 + sigma**2 * (1 - decay**2) / (2 * rate))
    assert ccnn.wasserstein(law, ccnn.Gaussian(start * decay, std=std)) < 1e-3 * std


@pytest.mark.parametrize("start", [10.0, 1000.0])
def test_the_default_is_stable_under_a_cubic_drift(start):
    problem = ccnn.models.double_well(coupling=0, sigma=0.1, sigma0=0)
    scenarios = sample_scenarios(problem.sde, ccnn.Gaussian(start, std=1), 100, horizon=2)
    exact = (1 - math.exp(-4) * (1 - start**-2)) ** -0.5 - 0.004  # less the noise's pull
    for law in ccnn.solve(problem.sde, scenarios), ccnn.simulate(problem.sde, scenarios, seed=0):
        assert_close(law.mean, torch.full((2, 1), exact).double(), atol=0.005, rtol=0)


@pytest.mark.parametrize("common_noise", [0, 0.3])
def test_bang_bang_control_gives_the_laplace_law(common_noise):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -(x - mu.mean).sign(), 0.4, common_noise)
    scenarios, levels = (
        sample_scenarios(sde, ccnn.Gaussian(0, std=0.11), horizon=2),
        np.arange(1, 100) / 100,
    )
    found = (ccnn.solve(sde, scenarios).quantile(levels) - common_noise * scenarios.path[:, -1])[
        ..., 0
    ]
    assert abs(found.numpy().T - stats.laplace(0, 0.08).ppf(levels)).mean(1).max() < 3e-4


def test_atlas_model_mean_follows_the_common_noise_alone():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 2.0 * (mu.cdf(x) < 0.2) - 0.4, 0.4, 0.3)
    scenarios = ccnn.Problem(sde, ccnn.GaussianFamily((-1, 1), (0.2, 0.5)), 1, 100).sample(8, 0)
    law = ccnn.solve(sde, scenarios)
    missed = law.mean - scenarios.initial.mean - 0.3 * scenarios.path[:, -1]
    assert (missed / law.std).abs().max() < 0.012


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        (lambda t, x, mu: 0.1 * (x < 99) - (x - 100), True),
        (lambda t, x, mu: (t > 0.4) * (x > mu.quantile(0.9)), True),
        (lambda t, x, mu: (x - 100).floor(), True),
        (lambda t, x, mu: (3 * x).sin() + (7 * x).cos(), False),
        (lambda t, x, mu: (mu.mean - x).clamp(-1, 2), False),
        (lambda t, x, mu: 1 - 2 * mu.cdf(x), False),
        (lambda t, x, mu: (5 * (mu.mean - x)).tanh() + 1 / x + x.log(), False),
        (lambda t, x, mu: 1.0 * (t > 0.4), False),
    ],
)
def test_has_discontinuous_drift_ignores_kinks_oscillations_and_poles(drift, expected):
    sde = ccnn.MeanFieldSDE(drift, 0.4, 0.3)
    for dtype in (torch.float32, torch.float64):
        scenarios = sample_scenarios(sde, ccnn.Gaussian(100, std=1)).to(dtype)
        assert (
            has_discontinuous_drift(
                make_simulation_batch(sde, scenarios, scenarios.grid[-1:])
            ).all()
            == expected
        )


def make_switching_sigma(low, high):
    return ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: low + (high - low) * (x > 0))


@pytest.mark.parametrize(("high", "steps"), [(0.25, 20), (0.5, 100), (0.8, 500)])
def test_discontinuous_sigma_gives_two_half_gaussians(high, steps):
    sde, levels = make_switching_sigma(0.2, high), (np.arange(1000) + 0.5) / 1000
    scenarios, below = (
        sample_scenarios(sde, ccnn.Gaussian(0, std=0), steps, count=1),
        high / (0.2 + high),
    )
    z = stats.norm.ppf(np.interp(levels, [0, below, 1], [0, 0.5, 1]))  # two half Gaussians
    exact = z * np.where(z > 0, high, 0.2)
    for law in ccnn.solve(sde, scenarios), ccnn.simulate(sde, scenarios, 50_000, seed=0):
        gaps = law.quantile(levels).flatten().numpy() - exact
        assert np.sqrt(np.mean(gaps**2)) < 0.025 * exact.std()


@pytest.mark.parametrize("verb", [ccnn.simulate, ccnn.solve])
def test_discontinuous_sigma_raises_only_where_the_mass_reaches_it(verb):
    ramp = ccnn.MeanFieldSDE(lambda t, x, mu: 0, lambda t, x, mu: 0.1 + (x / 0.002).sigmoid())
    for sde in make_switching_sigma(0.1, 1.1), ramp:
        with pytest.raises(ValueError, match=r"too steeply.*takes about"):
            verb(sde, sample_scenarios(sde, ccnn.Gaussian(0, std=0), count=1))
        far = verb(sde, sample_scenarios(sde, ccnn.Gaussian(-2, std=0), count=1))
        assert far.std.item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [
        (lambda x: 0.3 * x, False),
        (lambda x: 0.2 + 0.1 * x * x, False),
        (lambda x: 0.2 * x.exp(), False),
        (lambda x: 0.4 * (1 + 0.8 * x.sin()), False),
        (lambda x: 0.5 * x.relu().sqrt(), False),
        (lambda x: 0.2 + 0.3 * x.abs(), False),
        (lambda x: torch.stack([0.3 + 0 * x, 0.2 * x.cos()], -1), False),
        (lambda x: torch.stack([0.3 + 0 * x, 1.0 * (x > 1.2)], -1), True),
        (lambda x: 0.2 + 0.3 * (x > 40), True),
        (lambda x: 0.2 + ((x - 1.3) / 0.02).sigmoid(), True),
    ],
)
def test_has_discontinuous_sigma_ignores_smooth_functions(sigma, expected):
    sde = ccnn.MeanFieldSDE(revert_to_mean, lambda t, x, mu: sigma(x))
    for std in (0, 0.3):
        scenarios = sample_scenarios(sde, ccnn.Gaussian(1, std=std)).to(torch.float32)
        assert (
            has_discontinuous_sigma(
                make_simulation_batch(sde, scenarios, scenarios.grid[-1:])
            ).all()
            == expected
        )


@pytest.mark.slow
def test_fit_learns_a_discontinuous_sigma():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, make_switching_sigma(0.2, 0.5).sigma, 0.0)
    problem = ccnn.Problem(sde, ccnn.Gaussian(0, std=0), horizon=1, steps=100)
    law = ccnn.fit(problem, effort="quick", progress=False)(problem.sample(1, seed=0))
    assert law.variance.item() == pytest.approx(0.2 * 0.5, rel=0.04)


def test_discontinuous_drift_gives_the_laplace_variance():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x.sign(), sigma=1)
    scenarios = sample_scenarios(sde, ccnn.Gaussian(0, std=0.7), 400, count=1, horizon=8)
    for law in ccnn.solve(sde, scenarios), ccnn.simulate(sde, scenarios, 5000, seed=0):
        assert law.variance.item() == pytest.approx(0.5, rel=0.06)  # the Laplace law


@pytest.mark.parametrize(
    ("sde", "message"),
    [
        (ccnn.MeanFieldSDE(lambda t, x, mu: x.sum(-1), 1), "`drift` returned shape.*keepdim"),
        (ccnn.MeanFieldSDE(lambda t, x, mu: None, 1), "drift.*real numbers"),
        (ccnn.MeanFieldSDE(revert_to_mean, lambda t, x, mu: x.sum(-1)), "`sigma` returned shape"),
        (ccnn.MeanFieldSDE(revert_to_mean, 1, [[1, 1]]), "`path` has 1 common noises"),
        (ccnn.MeanFieldSDE(revert_to_mean, 1, dim=2), "dimension 1; expected 2"),
    ],
)
@pytest.mark.parametrize("verb", [ccnn.simulate, ccnn.solve])
def test_invalid_equations_raise_with_the_cause(verb, sde, message):
    with pytest.raises((ValueError, TypeError), match=message):
        verb(sde, ccnn.models.ou_gaussian().sample(2, seed=0))


def test_invalid_arguments_raise_with_the_cause():
    problem = ccnn.models.ou_gaussian()
    sde, scenarios = problem.sde, problem.sample(2, seed=0)
    for call, message in [
        (lambda: ccnn.simulate(problem, scenarios), "problem.sde"),
        (lambda: ccnn.simulate(sde, scenarios, scheme="milstein"), "tamed_euler"),
        (lambda: ccnn.simulate(sde, scenarios, particles=0), "integer"),
        (lambda: ccnn.simulate(sde, scenarios, particles=3, quiet=True), "at least 4"),
        (lambda: ccnn.simulate(sde, scenarios, at=1.5), "between 0 and 1"),
        (lambda: ccnn.simulate(sde, scenarios, executor=4), "Executor"),
        (lambda: ccnn.solve(ccnn.models.ou_10d().sde, ccnn.models.ou_10d().sample(1)), "simulate"),
        (lambda: ccnn.Scenarios(scenarios.initial, torch.eye(2), [0, 1]), "None"),
        (lambda: ccnn.Scenarios(scenarios.initial, [0.1, 0.3], [0, 1, 2]), "not its increments"),
        (
            lambda: ccnn.Problem(
                sde, lambda n, g: ccnn.Gaussian(torch.zeros(n), std=1), 1, 9
            ).sample(1),
            "count, 1",
        ),
        (lambda: ccnn.Problem(sde, problem.initial, -1, 10), "positive"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("steps", [401, 1003])
def test_a_very_fine_grid_needs_no_more_nodes(steps):
    problem, sizes = ccnn.models.ou_gaussian(), []
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: sizes.append(len(x)) or mu.mean - x, 0.4, 0.3)
    scenarios, at = sample_scenarios(sde, ccnn.Gaussian(0, std=0.3), steps), [0.123, 0.5, 0.9995, 1]
    assert (
        ccnn.wasserstein(ccnn.solve(sde, scenarios, at), problem.exact(scenarios, at)).max() < 3e-5
    )
    assert np.median(sizes) < 140


def test_paths_may_leave_out_axes():
    start, path = ccnn.Gaussian(0, std=1), np.arange(12.0).reshape(3, 4)
    for given_path, full in [
        (path[0], path[:1, :, None]),
        (path, path[..., None]),
        (path.T, path.T[None]),
    ]:
        assert np.array_equal(ccnn.Scenarios(start, given_path, range(4)).path, full)


@pytest.mark.parametrize("steps", [5, 100])
def test_default_bias_is_small_under_strong_multiplicative_common_noise(steps):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, 0, lambda t, x, mu: x)
    scenarios = sample_scenarios(sde, ccnn.Gaussian(1, std=0), steps, count=200)
    ends = ccnn.simulate(sde, scenarios, particles=400).mean
    errors = ends.log() - (scenarios.path[:, -1] - 0.5)
    assert errors.square().mean().sqrt() < 0.2 / 400**0.5


def test_autocast_does_not_change_a_simulation():
    problem = ccnn.models.ou_2d()
    scenarios = problem.sample(2, seed=0)
    with torch.autocast("cpu"):
        particles = ccnn.simulate(problem.sde, scenarios, 20, seed=0)
    assert torch.equal(particles.points, ccnn.simulate(problem.sde, scenarios, 20, seed=0).points)


LEVELS = (np.arange(200) + 0.5) / 200


def compute_relative_error(law, exact):
    return np.sqrt(((law.quantile(LEVELS).flatten().numpy() - exact) ** 2).mean()) / exact.std()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("drift", "sigma", "horizon", "exact"),
    [
        (lambda x: 0, lambda x: x, 1, stats.lognorm(1, scale=math.exp(-0.5))),
        (lambda x: 0, lambda x: 2 * x, 1, stats.lognorm(2, scale=math.exp(-2))),
        (lambda x: 1 - x, lambda x: x, 8, stats.invgamma(3, scale=2)),
        (lambda x: -x, lambda x: (1 + x * x).sqrt(), 8, stats.t(3, scale=3**-0.5)),
    ],
)
def test_solve_resolves_heavy_tails(drift, sigma, horizon, exact, dtype):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: drift(x), lambda t, x, mu: sigma(x))
    scenarios = sample_scenarios(sde, ccnn.Gaussian(1, std=0), 10, 1, horizon).to(dtype)
    assert compute_relative_error(ccnn.solve(sde, scenarios), exact.ppf(LEVELS)) < 2e-3


@pytest.mark.parametrize(
    ("drift", "sigma", "mean", "variance"),
    [
        (lambda t: 5 * (t < 0.1234), lambda t: 0.1, 0.617, 0.01),
        (lambda t: 5 if t < 0.5 else 0, lambda t: 0.1, 2.5, 0.01),
        (lambda t: 30 * (200 * t).cos(), lambda t: 0.3, 0.15 * math.sin(200), 0.09),
        (lambda t: 0, lambda t: (-40 * t).exp(), 0, 1 / 80),
        (lambda t: 0, lambda t: (t < 0.1234) + 0.1, 0, 0.1234 * 1.2 + 0.01),
    ],
)
def test_coefficients_that_change_quickly_in_time_are_resolved(drift, sigma, mean, variance):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: drift(t), lambda t, x, mu: sigma(t))
    scenarios = sample_scenarios(sde, ccnn.Gaussian(0, std=0), steps=10, count=1)
    exact = stats.norm(mean, variance**0.5)
    assert compute_relative_error(ccnn.solve(sde, scenarios), exact.ppf(LEVELS)) < 5e-4
    particles, noise = ccnn.simulate(sde, scenarios, 16, quiet=True, seed=0), exact.std() / 16**0.5
    assert abs(particles.mean - mean) < noise / 5
    assert abs(particles.std - exact.std()) < noise / 5


def test_drift_that_becomes_stiff_at_the_horizon_is_resolved():
    def drift(t, x, mu):
        return 1 + 150 * (300 * (mu.mean - 0.97)).sigmoid() * (mu.mean - x)

    sde = ccnn.MeanFieldSDE(drift, sigma=0.1)
    scenarios = sample_scenarios(sde, ccnn.Gaussian(0, std=0), count=1)

    def change(t, v):
        return 0.01 - 300 * special.expit(300 * (t - 0.97)) * v

    std = integrate.solve_ivp(change, (0, 1), [0], max_step=1e-3, atol=1e-12).y[0, -1] ** 0.5
    assert ccnn.solve(sde, scenarios).std.item() == pytest.approx(std, rel=2e-3)
    particles = ccnn.simulate(sde, scenarios, 16, quiet=True, seed=0)
    assert particles.std.item() == pytest.approx(std, rel=0.02)


@pytest.mark.parametrize("far", [1e2, 1e3, 1e4, 1e6])
def test_solve_with_an_outlier_is_accurate_or_raises(far):

    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, sigma=0.3)
    scenarios = sample_scenarios(
        sde, ccnn.GaussianMixture([999, 1], [[0], [far]], [[[0.1]]] * 2), count=1
    )
    exact = stats.norm.ppf(LEVELS / 0.999, scale=(0.045 + 0.055 * math.exp(-2)) ** 0.5)
    if far > 100:
        with pytest.raises(ccnn.BlowUpError, match=r"outlier.*simulate"):
            ccnn.solve(sde, scenarios)
    else:
        assert compute_relative_error(ccnn.solve(sde, scenarios), exact) < 2e-3
