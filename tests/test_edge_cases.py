"""Inputs that break libraries of this kind. Those for distances and plots are with their layers."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import ccnn

ENTRY_POINTS = {
    "solve": ccnn.solve,
    "splitting": ccnn.simulate,
    "euler": lambda *args, **options: ccnn.simulate(*args, scheme="euler", **options),
}


def revert_to_mean(t, x, mu):
    return mu.mean - x


def sample_scenarios(sde, initial, steps=100, count=2):
    return ccnn.Problem(sde, initial, 1, steps).sample(count, seed=0)


def compute_relative_error(net, problem, expected_law=None):
    scenarios = problem.sample(100, seed=5, dtype=torch.float64)
    exact = expected_law(scenarios) if expected_law else ccnn.solve(problem.sde, scenarios)
    return (ccnn.wasserstein(net(scenarios), exact).mean() / exact.std.mean()).item()


def run_with_memory_limit(code, megabytes):
    """Run code in a process that may map only so much more memory, and return what it prints."""
    prelude = f"""
import resource, psutil, torch, ccnn
torch.set_num_threads(1)
P = ccnn.models.ou_gaussian()
ccnn.simulate(P.sde, P.sample(2), 4), ccnn.solve(P.sde, P.sample(2)), ccnn.signature([0, 1], 2)
cap = psutil.Process().memory_info().vms + {megabytes} * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""
    return subprocess.check_output([sys.executable, "-c", prelude + code], text=True).split()


def test_axes_are_identified_when_all_sizes_equal_two():
    sde = ccnn.MeanFieldSDE(revert_to_mean, 0, [[0.3], [-0.2]], dim=2)
    scenarios = sample_scenarios(sde, ccnn.GaussianFamily((-1, 1), 0.5))
    start, end = ccnn.simulate(sde, scenarios, 2, at=[0, 1], seed=0)
    mean = start.mean + scenarios.path[:, -1] * torch.tensor([0.3, -0.2])
    assert_close(end.points, mean + (start.points - start.mean) / np.e, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sigma", "sigma0"])
@pytest.mark.parametrize(
    "flat",
    [[0.3, 0.2], lambda t, x, mu: x, lambda t, x, mu: mu.mean, lambda t, x, mu: x.new_ones(2)],
)
def test_flat_vector_sigma_raises_in_two_dimensions(name, flat):
    with pytest.raises(ValueError, match=r"column.*Diagonal"):
        sde = ccnn.MeanFieldSDE(revert_to_mean, **{"sigma": 1, name: flat}, dim=2)
        ccnn.simulate(sde, sample_scenarios(sde, ccnn.Gaussian([0, 0], std=1)), 2)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_memory_stays_small_and_large_requests_raise():
    code = """
sigma = ccnn.Diagonal(lambda t, x, mu: 1 + 0 * x)
sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, sigma, 0.1, dim=1000)
wide = ccnn.Problem(sde, ccnn.GaussianFamily(0, 1), 1, 4).sample(20, seed=0)
print(ccnn.simulate(sde, wide, 20, seed=0).variance.mean().item())
long = ccnn.Problem(P.sde, ccnn.Gaussian(0, std=1), 1, 20_000).sample(1, seed=0)
print(ccnn.simulate(P.sde, long, 10_000, "euler", seed=0).variance.item())
for call in (
    lambda: ccnn.signature(torch.zeros(100, 9, 2), 30),
    lambda: ccnn.simulate(P.sde, P.sample(1), 1e12),
    lambda: ccnn.simulate(P.sde, P.sample(1000), 200_000),
    lambda: ccnn.solve(P.sde, P.sample(5000), at=torch.linspace(0, 1, 100)),
    lambda: P.sample(10**7),
    lambda: ccnn.Gaussian(0, std=1).sample(10**9),
    lambda: ccnn.fit(P, effort=1e4),
):
    try:
        call()
    except MemoryError as error:
        print(" GB; the limit here is" in str(error))
"""
    wide, long, *refusals = run_with_memory_limit(code, 400)
    assert float(wide) == pytest.approx(0.95 * (0.5 + 0.5 * np.exp(-2)), rel=0.02)
    assert float(long) == pytest.approx(0.08 + 0.92 * np.exp(-2), rel=0.05)
    assert refusals == ["True"] * 7


@pytest.mark.parametrize("steps", [3, 10, 49, 103])
def test_steps_end_exactly_at_the_horizon(steps):
    calls = []
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: calls.append(float(t)) or 1, 0, 0)
    scenarios = ccnn.Problem(sde, ccnn.Gaussian(0, std=0), 0.3, steps).sample(1, seed=0)
    assert (len(scenarios.times), scenarios.horizon) == (steps + 1, 0.3)
    for verb in ENTRY_POINTS.values():
        calls.clear()
        assert verb(sde, scenarios, at=torch.tensor(0.3)).mean.item() == pytest.approx(
            0.3, rel=1e-5
        )
    assert_close(torch.tensor(calls[-steps:]), scenarios.times[:-1])


@pytest.mark.parametrize("verb", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("drift", "time"),
    [
        (lambda t, x, mu: x**2, r"0\.[2-4]"),
        (lambda t, x, mu: (0.5 - t + x.sign() - 1 + 0 * x).sqrt() * (x > 0), r"0"),
    ],
    ids=["blow-up", "NaN"],
)
def test_blow_up_error_gives_the_time_and_scenario(verb, drift, time):
    sde = ccnn.MeanFieldSDE(drift, 0.01, 0)
    scenarios = ccnn.Scenarios(
        ccnn.Gaussian([[0.5], [4]], std=0), torch.zeros(1, 101, 1), np.linspace(0, 1, 101)
    )
    with pytest.raises(
        ccnn.BlowUpError, match=rf"t = {time}.*scenario {int(time != '0')}.*more steps"
    ):
        ENTRY_POINTS[verb](sde, scenarios)


@pytest.mark.parametrize("verb", ENTRY_POINTS)
def test_coefficients_may_return_x_but_not_modify_it(verb):
    scenarios = sample_scenarios(ccnn.MeanFieldSDE(revert_to_mean, 0), ccnn.Gaussian(1, std=0))
    with pytest.raises(ValueError, match="in place"):
        ENTRY_POINTS[verb](ccnn.MeanFieldSDE(lambda t, x, mu: x.neg_(), 0), scenarios)
    same, copied = (ccnn.MeanFieldSDE(f, f) for f in (lambda t, x, mu: x, lambda t, x, mu: x + 0))
    options = {} if verb == "solve" else {"seed": 0}
    assert_close(
        *(ENTRY_POINTS[verb](sde, scenarios, at=0.2, **options).mean for sde in (same, copied))
    )


@pytest.mark.parametrize("sigma", [0, 1e-6, 1e-3, 0.4])
@pytest.mark.parametrize("std", [0, 0.5])
def test_degenerate_noise_or_initial_law_is_supported(sigma, std):
    sde = ccnn.MeanFieldSDE(revert_to_mean, sigma, 0.3)
    scenarios = sample_scenarios(sde, ccnn.Gaussian(1, std=std))
    width = (std**2 * np.exp(-2) + sigma**2 * (1 - np.exp(-2)) / 2) ** 0.5
    exact = ccnn.Gaussian(1 + 0.3 * scenarios.path[:, -1], std=width)
    assert ccnn.wasserstein(ccnn.solve(sde, scenarios), exact).max() < 1e-3 * width + 1e-6
    assert (
        ccnn.wasserstein(ccnn.simulate(sde, scenarios, 4000, seed=0), exact).max()
        < 0.2 * width + 1e-5
    )


def test_atoms_stay_atoms_without_noise():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, 0)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Empirical([-1, 2], [0.3, 0.7]), count=1))
    assert_close(
        law.quantile([0.01, 0.29, 0.31, 0.99]).flatten(), torch.tensor([-1, -1, 2, 2]) / np.e
    )


@pytest.mark.parametrize("std", [0, 0.5])
@pytest.mark.slow
def test_fit_without_private_noise(std):
    problem = ccnn.Problem(
        ccnn.MeanFieldSDE(lambda t, x, mu: -x.tanh(), 0, 0.3),
        ccnn.GaussianFamily((-1, 1), std),
        1,
        50,
    )
    assert ccnn.fit(problem, effort=0.2, progress=False).report["error"] < 0.01


def test_law_far_from_its_initial_position_is_resolved():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 500, 0.3)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian(0, std=0.4), count=1))
    assert ccnn.wasserstein(law, ccnn.Gaussian(500, std=0.5)) < 3e-4


@pytest.mark.parametrize("engine", ["pysiglib", "torch", "esig"])
def test_paths_are_accepted_in_common_containers(engine):
    clean = np.array([[0, 0], [2, 1], [1, 5], [3, 2]])
    expected = ccnn.signature(clean.astype(np.float32), 3, engine)
    doubled = np.repeat(clean, 2, 1)[:, ::2]
    for path in (
        clean,
        clean.tolist(),
        np.asfortranarray(clean),
        clean[::-1].copy()[::-1],
        torch.tensor(clean.T).T,
        doubled,
        clean + 1000,
    ):
        assert_close(ccnn.signature(path, 3, engine), expected)
    assert ccnn.signature([[0, 0], [1, 1]], 2, engine)[2:].tolist() == [0.5] * 4


def test_only_increments_matter(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(3, seed=0, dtype=torch.float64)
    lifted = ccnn.Scenarios(scenarios.initial, scenarios.path + 100, scenarios.grid)
    for call in (
        net,
        lambda s: ccnn.solve(problem.sde, s),
        lambda s: ccnn.simulate(problem.sde, s, 9, seed=0),
    ):
        assert_close(call(lifted).mean, call(scenarios).mean, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("path", "times", "message"),
    [
        ([0, 1, 2], [0, 1, 1], r"times\[2\]"),
        ([0, 1, 2], [1, 0, 2], r"times\[1\]"),
        ([0, np.nan, 2], [0, 1, 2], r"\(0, 1, 0\)"),
    ],
)
def test_invalid_times_and_paths_raise(path, times, message):
    with pytest.raises(ValueError, match=message):
        ccnn.Scenarios(ccnn.Gaussian(0, std=1), np.array(path)[None, :, None], times)


def test_fit_is_accurate_for_one_fixed_initial_law():
    problem = ccnn.Problem(ccnn.models.double_well().sde, ccnn.Uniform(-1, 0.5), 1, 50)
    assert compute_relative_error(ccnn.fit(problem, effort=0.2, progress=False), problem) < 0.006


@pytest.mark.parametrize("horizon", [1, 3])
def test_network_raises_for_another_horizon(fitted_double_well, horizon):
    problem, net = fitted_double_well
    other = ccnn.Problem(problem.sde, problem.initial, horizon, 200).sample(2, seed=0)
    with pytest.raises(ValueError, match="horizon 2 only"):
        net(other, extrapolate=True)


def test_network_accepts_a_finer_uneven_grid(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(5, seed=0)
    finer = scenarios.regrid(
        np.union1d(scenarios.grid, np.random.default_rng(0).uniform(0, 2, 300))
    )
    assert ccnn.wasserstein(net(finer), net(scenarios)).max() < 1e-4
    assert ccnn.wasserstein(*(ccnn.solve(problem.sde, s) for s in (finer, scenarios))).max() < 2e-4


def test_outlying_path_is_named_in_the_error():
    problem = ccnn.models.ou_gaussian()
    scenarios = problem.sample(300, seed=0)
    laws = problem.exact(scenarios)
    scenarios.path[17] *= 1000
    with pytest.raises(ValueError, match="scenario 17 "):
        ccnn.fit_law(scenarios, laws)


def test_validation_rows_do_not_move_the_scaling():
    problem = ccnn.models.ou_gaussian()
    training, *others = (
        (s, problem.exact(s)) for s in (problem.sample(200, seed=k) for k in range(3))
    )
    a, b = (ccnn.fit_law(*training, effort=0.01, validation=v, progress=False) for v in others)
    assert a.history["validation"] != b.history["validation"]
    for part in ("encoder", "scaler", "linear", "limits"):
        assert_close(getattr(a, part).state_dict(), getattr(b, part).state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_fit_is_invariant_to_units():
    def error(centre, unit):
        def drift(t, x, mu):
            return -unit * ((x - centre) / unit).tanh() + 0.5 * (mu.mean - x)

        sde = ccnn.MeanFieldSDE(
            drift, 0.4 * unit, lambda t, x, mu: unit * (0.3 + 0.1 * ((x - centre) / unit).sin())
        )
        family = ccnn.GaussianFamily((centre - unit, centre + unit), (0.2 * unit, 0.6 * unit))
        problem = ccnn.Problem(sde, family, 1, 50)
        return compute_relative_error(ccnn.fit(problem, effort=0.2, progress=False), problem)

    typical = error(0, 1)
    assert typical < 0.01
    for centre, unit in [(10_000, 1), (0, 1e-4), (1, 1e-4), (0, 1e6)]:
        assert error(centre, unit) == pytest.approx(typical, rel=0.4)


@pytest.mark.parametrize("seed", range(5))
def test_small_distant_mode_is_learned(seed):
    scenarios = ccnn.models.ou_gaussian().sample(600, seed=seed)
    means = torch.tensor([[-3.0], [3.0]]) + 0.3 * scenarios.path[:, -1:]
    laws = ccnn.GaussianMixture([0.95, 0.05], means, torch.full((2, 1, 1), 0.04))
    recipe = replace(ccnn.networks.Recipe.default(0.1), clip=False)
    for targets, options in (
        (laws, {"effort": 0.1}),
        (laws.sample(50, seed=seed), {"recipe": recipe}),
    ):
        law = ccnn.fit_law(scenarios, targets, seed, progress=False, **options)(scenarios[:50])
        assert_close(law.cdf(0).mean(), torch.tensor(0.95), atol=0.01, rtol=0)
        assert (law.quantile(0.985) - laws[:50].quantile(0.985)).abs().median() < 0.15


def test_quantiles_of_distant_modes():
    law = ccnn.GaussianMixture(np.array([0.5, 0.5]), [[-100], [100]], [[[1]], [[1]]])
    exact = [-100 + stats.norm.ppf(2e-6), 100 + stats.norm.ppf(0.998)]
    np.testing.assert_allclose(law.quantile([1e-6, 0.999])[:, 0], exact, atol=1e-9, rtol=0)
