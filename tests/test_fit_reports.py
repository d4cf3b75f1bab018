"""A report holds for the data and the queries: outliers, time grids and rare nonlinearities."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ccnn
from ccnn import models, networks
from ccnn.metrics.law_error import compute_w2_error
from ccnn.simulators.reference import compute_reference_laws

FAMILY = ccnn.GaussianFamily((-1, 1), (0.2, 0.6))
UNIT_NOISE = stats.norm()


def make_problem(steps, rate=5.0):
    return ccnn.Problem(ccnn.MeanFieldSDE(lambda t, x, mu: -rate * x, 0.3, 0.5), FAMILY, 1, steps)


def compute_centre(scenarios):
    return scenarios.initial.mean + scenarios.path[:, -1]


def make_observations(scenario_count, point_count, noise=UNIT_NOISE, seed=0):
    scenarios = make_problem(20).sample(scenario_count, seed=seed)
    samples = noise.rvs((point_count, scenario_count, 1), random_state=seed)
    return scenarios, compute_centre(scenarios) + torch.tensor(samples).float()


def measure_half_width(net):
    laws = net(make_problem(20).sample(100, seed=9), extrapolate=True)
    return (laws.quantile(stats.norm.cdf([-1, 1])).diff(dim=0) / 2).mean().item()


@pytest.mark.parametrize(
    ("scenario_count", "point_count", "rows", "values"),
    [
        (1200, 32, [6], [1e6]),
        (38_400, 1, [6], [1e6]),
        (1200, 32, [6, 70, 700], [-1e8, 1e5, 300]),
        (2000, 1, list(range(6, 600, 20)), [-9999] + [-9990] * 29),
        (60, 1, [6], [1e4]),
    ],
)
def test_fit_law_reports_index_of_outlying_target(scenario_count, point_count, rows, values):
    scenarios, targets = make_observations(scenario_count, point_count)
    targets[0, rows, 0] = torch.tensor(values, dtype=targets.dtype)
    with pytest.raises(ValueError, match=r"target of scenario 6 is an outlier.*allow_outliers"):
        ccnn.fit_law(scenarios, targets, effort=0.01, progress=False)


def test_fit_law_reports_conditional_outlier():
    scenarios, targets = make_observations(1000, 1, stats.norm(0, 0.01))
    row = int(targets.argmax())
    targets[0, row] = 0
    with pytest.raises(ValueError, match=f"scenario {row} is an outlier"):
        ccnn.fit_law(scenarios, targets, effort=0.01, progress=False)


@pytest.mark.parametrize("name", ["initial law", "target"])
@pytest.mark.parametrize("moment", ["mean", "std"])
def test_fit_law_reports_index_of_outlying_law(name, moment):
    problem = models.ou_2d()
    scenarios = problem.sample(200, seed=0)
    laws = {"initial law": scenarios.initial, "target": problem.exact(scenarios)}
    moments = {"mean": laws[name].mean.clone(), "std": laws[name].std.clone()}
    moments[moment][17, 1] = 1e4
    laws[name] = ccnn.Gaussian(moments["mean"], std=moments["std"])
    scenarios = ccnn.Scenarios(laws["initial law"], scenarios.path, scenarios.grid)
    with pytest.raises(ValueError, match=f"{name} of scenario 17 is an outlier"):
        ccnn.fit_law(scenarios, laws["target"], effort=0.01, progress=False)


def test_fit_law_reports_validation_outlier_unless_allowed():
    training, validation = (make_observations(200, 4, seed=seed) for seed in (0, 1))
    validation[1][2, 11] = 1e4
    options = {"effort": 0.01, "validation": validation, "progress": False}
    with pytest.raises(ValueError, match="validation scenario 11 "):
        ccnn.fit_law(*training, **options)
    net = ccnn.fit_law(*training, allow_outliers=True, **options)
    assert measure_half_width(net) == pytest.approx(1, rel=0.15)


def write_shards(directory, outlier_shard=None):
    paths = [directory / f"{index}.safetensors" for index in range(3)]
    for index, path in enumerate(paths):
        scenarios, targets = make_observations(100, 8, seed=index)
        if index == outlier_shard:
            targets[3, 42] = 1e6
        networks.save_shard(path, scenarios, targets)
    return paths


@pytest.mark.parametrize("index", [0, 2])
def test_fit_shards_reports_shard_of_outlier(index, tmp_path):
    with pytest.raises(ValueError, match=rf"scenario 42 in .*{index}\.safetensors"):
        networks.fit_shards(write_shards(tmp_path, index), effort=0.01, progress=False)


def test_fit_panel_reports_date_of_outlier():
    generator, dates = np.random.default_rng(0), pd.date_range("2020-01-01", periods=101)
    increments = generator.normal(size=101)
    panel = pd.DataFrame(increments[:, None] + generator.normal(size=(101, 10)), dates)
    panel.loc["2020-02-14", 3] = -9999
    with pytest.raises(ValueError, match=r"window \d+ \(from 2020-02-14"):
        ccnn.fit_panel(ccnn.panel_windows(panel, pd.Series(increments.cumsum(), dates), 1))


@pytest.mark.parametrize(("degrees", "point_count"), [(2, 1), (1, 1), (3, 16)])
def test_fit_law_accepts_heavy_tailed_targets(degrees, point_count):
    noise = stats.t(degrees)
    net = ccnn.fit_law(*make_observations(2000, point_count, noise), effort=0.3, progress=False)
    assert measure_half_width(net) == pytest.approx(noise.ppf(stats.norm.cdf(1)), rel=0.15)


@given(st.integers(0, 999), st.sampled_from([1, 2, 5, 100]), st.integers(100, 5000))
def test_find_outliers_finds_only_inserted_value(seed, degrees, count):
    from ccnn.mdn.fit.outliers import find_outliers

    distances = np.abs(stats.t(degrees).rvs(count, random_state=seed))
    assert degrees == 1 or not find_outliers(distances, distances**2)
    distances[seed % count] = 1e12
    assert find_outliers(distances, distances**2)[0] == seed % count


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="lists maps through /proc")
def test_fit_shards_removes_no_scratch_file_while_mapped(tmp_path, monkeypatch):
    def list_maps():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(scratch) in line]

    def unlink_like_windows(path, **options):
        if any(line.endswith(Path(path).name) for line in list_maps()):
            raise PermissionError(f"{path} is mapped")
        unlink(path, **options)

    paths, scratch, unlink = write_shards(tmp_path), tmp_path / "scratch", os.unlink
    scratch.mkdir()
    monkeypatch.setattr(os, "unlink", unlink_like_windows)
    networks.fit_shards(paths, effort=0.01, scratch=scratch, progress=False)
    assert not list(scratch.iterdir())
    assert not list_maps()


def compute_exact_law(scenarios, rate=5.0):
    """Return the closed form of `make_problem`'s equation along piecewise-linear paths."""
    decays = (-rate * (1 - scenarios.times)).exp()
    weights = decays.diff() / (rate * scenarios.times.diff())
    mean = decays[0] * scenarios.initial.mean + 0.5 * scenarios.path.diff(dim=1).mT @ weights
    variance = decays[0] ** 2 * scenarios.initial.variance + 0.09 * (1 - decays[0] ** 2) / (
        2 * rate
    )
    return ccnn.Gaussian(mean, std=variance.sqrt())


def fit_exact_laws(scenarios):
    return ccnn.fit_law(scenarios, compute_exact_law(scenarios), effort=0.1, progress=False)


def measure_error(net, scenarios):
    return ccnn.wasserstein(net(scenarios), compute_exact_law(scenarios)).mean().item()


@pytest.mark.parametrize(
    "training_times",
    [np.linspace(0, 1, 5), np.array([0, 1]), np.append(np.linspace(0, 0.7, 71), 1)],
    ids=["4 steps", "1 step", "one long step"],
)
def test_network_trained_on_coarse_paths_raises_for_finer_paths(training_times, tmp_path):
    fine = make_problem(100)
    fit_exact_laws(fine.sample(500, seed=0).regrid(training_times)).save(tmp_path / "net")
    net, queries = ccnn.load(tmp_path / "net"), fine.sample(100, seed=1)
    assert net.outside(queries).all()
    with pytest.raises(ccnn.OutOfRangeError, match=f"paths of {len(training_times) - 1} steps"):
        net(queries)
    coarse = queries.regrid(net.required_grid)
    coarse = coarse[~net.outside(coarse)]
    assert len(coarse) > 95
    assert measure_error(net, coarse) < 2 * net.report["error"] + 1e-5


def test_network_accepts_coarse_path_on_finer_grid():
    net, coarse = fit_exact_laws(make_problem(4).sample(500, seed=0)), make_problem(4).sample(50, 1)
    assert_close(
        net(coarse.regrid(np.linspace(0, 1, 101))).mean, net(coarse).mean, atol=1e-4, rtol=0
    )


def test_required_grid_detects_interpolated_coarse_paths():
    queries = make_problem(100).sample(100, seed=1)
    net = fit_exact_laws(make_problem(4).sample(500, seed=0).regrid(queries.grid))
    assert net.required_grid == pytest.approx([0, 0.25, 0.5, 0.75, 1])
    assert net.outside(queries).all()


def test_fit_without_extremes_excludes_finer_paths():
    recipe = replace(networks.Recipe.default(0.01), extremes=False)
    net = ccnn.fit(make_problem(4), recipe=recipe, progress=False)
    assert net.outside(make_problem(100).sample(20, seed=1)).all()


@pytest.mark.parametrize("steps", [1, 4, 400])
def test_network_trained_on_fine_paths_has_reported_error_on_any_grid(steps):
    net = fit_exact_laws(make_problem(50).sample(500, seed=0))
    assert measure_error(net, make_problem(steps).sample(100, seed=1)) < 2 * net.report["error"]


def test_network_with_volatility_feature_excludes_coarser_paths():
    scenarios, targets = make_observations(200, 4)
    recipe = replace(networks.Recipe.default(0.01), volatility=True, clip=False)
    net = ccnn.fit_law(scenarios, targets, recipe=recipe, progress=False)
    assert not net.outside(scenarios[:20]).any()
    assert net.outside(scenarios[:20].coarsen(5)).all()


def make_2d_problem(extra_drift, sigma=0.1, steps=20):
    def drift(t, x, mu):
        return mu.mean - x + extra_drift(t, x, mu)

    sde = ccnn.MeanFieldSDE(drift, sigma, 0.5, dim=2)
    return ccnn.Problem(sde, ccnn.Gaussian(torch.zeros(2), std=0.1), 1, steps)


class RecipeChosenError(Exception):
    """Stops a fit once its recipe, the first argument, is known."""


@pytest.mark.parametrize(
    ("extra_drift", "sigma", "is_linear"),
    [
        (lambda t, x, mu: 8 * (-1.9 - x).relu(), 0.1, False),
        (lambda t, x, mu: -8 * (x - 3.3).relu(), 0.1, False),
        (lambda t, x, mu: (mu.mean - 2.2).relu() * (mu.mean - x) ** 3, 0.1, False),
        (lambda t, x, mu: (t > 0.94) * (t < 0.96) * (-2 - x).relu(), 0.1, False),
        (lambda t, x, mu: 0, ccnn.Diagonal(lambda t, x, mu: 0.1 + (x - 2.5).relu() / 9), False),
        (lambda t, x, mu: mu.mean.sin() * t, ccnn.Diagonal(lambda t, x, mu: 0.1 + mu.std), True),
    ],
    ids=["barrier", "far barrier", "gated by the mean", "time window", "sigma", "linear"],
)
def test_fit_uses_one_component_only_if_linear_over_accepted_range(
    extra_drift, sigma, is_linear, monkeypatch
):
    def stop_fit(recipe, *arguments, **options):
        raise RecipeChosenError(recipe)

    monkeypatch.setattr("ccnn.mdn.fit.attempt.make_encoder", stop_fit)
    monkeypatch.setattr(compute_reference_laws, "__defaults__", (16, 2e-4))  # fewer particles
    with pytest.raises(RecipeChosenError) as caught:
        ccnn.fit(make_2d_problem(extra_drift, sigma), effort=0.01, progress=False)
    assert (caught.value.args[0].components == 1) == is_linear


@pytest.mark.slow
def test_tail_beyond_rare_nonlinearity_is_accurate_or_excluded():
    problem = make_2d_problem(lambda t, x, mu: 8 * (-1.9 - x).relu())
    net = ccnn.fit(problem, effort=1, progress=False)
    times = torch.linspace(0, 1, 21)
    ends = torch.tensor([[-2, -2], [-4.5, -4.5], [-4.5, 0], [0, -5.2], [-4, 0], [0, -4]])
    ramps = ccnn.Scenarios(problem.initial, times[:, None] * ends[:, None], times)
    is_outside = net.outside(ramps)
    assert not is_outside[0]
    assert net.outside(problem.sample(5000, seed=1)).sum() <= 10
    quantiles = ccnn.simulate(problem.sde, ramps[~is_outside], 20_000, seed=0).quantile(
        [0.01, 0.99]
    )
    low, high = net(ramps[~is_outside]).cdf(quantiles)
    assert ((torch.cat([low, 1 - high]) / 0.01).log().abs() < math.log(2)).all()


def test_fit_in_2d_reports_standard_error(capsys):
    problem = models.ou_2d()
    net = ccnn.fit(problem, effort=0.01)
    report, scenarios = net.report, problem.sample(500, seed=1)
    errors = compute_w2_error(net(scenarios), problem.exact(scenarios))
    assert min(report["scenarios"], report["stressed_scenarios"]) >= 32
    assert abs(report["error"] - errors.mean()) < 4 * report["standard_error"]
    expected = errors.std().item() / report["scenarios"] ** 0.5
    assert report["standard_error"] == pytest.approx(expected, rel=0.6)
    assert f"+/- {report['standard_error']:.1g} (standard error)" in capsys.readouterr().out


def test_fit_law_on_observations_reports_error_and_noise_floor(capsys):
    report = ccnn.fit_law(*make_observations(600, 1), effort=0.01).report
    expected = UNIT_NOISE.expect(lambda z: math.hypot(1, z))  # W2 from the law to one draw z
    assert report["error"] == pytest.approx(expected, abs=4 * report["standard_error"])
    assert report["floor"] == pytest.approx(report["error"], rel=0.15)
    assert f"on {report['scenarios']} fresh scenarios" in capsys.readouterr().out
