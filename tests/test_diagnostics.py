"""The validation report, and the errors for queries outside the training range."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import ccnn
from ccnn import models, plots


@pytest.fixture(scope="module")
def fitted_network():
    problem = models.double_well()
    return ccnn.fit(problem, effort="quick", progress=False), problem


def test_validate_on_a_problem_matches_a_direct_computation(fitted_network):
    net, problem = fitted_network
    report = ccnn.validate(net, problem, count=32)
    errors = ccnn.wasserstein(net(report.scenarios), ccnn.solve(problem.sde, report.scenarios))
    assert report.error == pytest.approx(errors.mean().item(), rel=1e-4)
    assert report.standard_error == pytest.approx(stats.sem(errors), rel=1e-3)
    assert 0 < report.floor < report.error
    assert report.worst(3)["scenario"].tolist() == errors.topk(3).indices.tolist()
    table = report.calibration()
    assert np.abs(table["observed"] - table.index).max() < 0.003
    assert "noise floor" in repr(report)
    assert not torch.equal(report.scenarios.path[0], problem.sample(1, seed=0).path[0])


def test_validate_reports_a_large_error_for_another_equation(fitted_network):
    report = ccnn.validate(fitted_network[0], models.double_well(sigma=0.8), count=16)
    assert report.error > 0.1 * report.width
    assert report.calibration(0.05)["observed"].item() > 0.08


def test_validate_matches_the_closed_form_for_all_times_in_2d():
    problem = models.ou_2d()
    net = ccnn.fit(problem, effort=0.03, at="all", progress=False)
    report = ccnn.validate(net, problem, count=4, particles=64)
    exact = problem.exact(report.scenarios, [0.25, 0.5, 0.75, 1])
    error = ccnn.sliced_wasserstein(report.predicted, exact, directions=16).mean().item()
    assert report.error == pytest.approx(error, abs=2e-4)
    assert repr(report).startswith("Sliced W2")
    assert len(plots.bands(report, 1).data[2].y) == 4


def test_compare_matches_closed_forms_for_gaussians():
    reference = ccnn.Gaussian(np.linspace(-1, 1, 5)[:, None], std=1.0)
    report = ccnn.networks.compare(ccnn.Gaussian(reference.mean, std=0.5), reference)
    assert (report.error, report.floor, report.width) == pytest.approx((0.5, 0, 1), abs=1e-4)
    assert report.log_likelihood == pytest.approx(stats.norm.logpdf(0, scale=0.5) - 2)
    observed = report.calibration([0.05, 0.75])["observed"]
    assert observed.tolist() == pytest.approx(stats.norm.cdf(stats.norm.ppf([0.05, 0.75]) / 2))


def test_compare_gives_the_noise_floor_for_an_exact_prediction_of_ragged_samples():
    reference = ccnn.Gaussian(np.linspace(-1, 1, 600)[:, None], std=1.0)
    is_observed = torch.arange(60)[:, None] < 3 + torch.arange(600) % 57
    report = ccnn.networks.compare(
        reference, ccnn.Empirical(reference.sample(60, seed=1), is_observed)
    )
    assert abs(report.error - report.floor) < 4 * report.standard_error
    table = report.calibration()
    assert (np.abs(table["observed"] - table.index) < 4 * table["standard_error"]).all()


def test_validate_includes_and_marks_out_of_range_scenarios(fitted_network):
    net, problem = fitted_network
    sampled = problem.sample(6, seed=1)
    mean = sampled.initial.mean.index_fill(0, torch.tensor(4), 2.5)
    scenarios = ccnn.Scenarios(ccnn.Gaussian(mean, std=0.4), sampled.path, sampled.grid)
    worst = ccnn.validate(net, scenarios, ccnn.solve(problem.sde, scenarios)).worst(2)
    assert (worst["scenario"].iloc[0], worst["outside"].tolist()) == (4, [True, False])


def test_validate_raises_on_invalid_arguments(fitted_network):
    net, problem = fitted_network
    scenarios = problem.sample(4, seed=0)
    for arguments, message in [
        ((net, scenarios), "without `laws`"),
        ((net, problem, torch.zeros(9, 4, 1)), "with `laws`"),
        ((net, scenarios, torch.zeros(4, 9, 1)), r"\(N, scenarios, d\)"),
        ((net, scenarios[0], torch.zeros(9, 1, 1)), "2 scenarios"),
        ((net, models.ou_2d()), "dimension"),
        ((problem, net), "`net`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ccnn.validate(*arguments)


def sample_normals(generator, *shape):
    return torch.randn(*shape, 1, generator=generator)


FAMILIES = {
    "gaussian": models.ou_gaussian().initial,
    "mixture": models.ou_mixture().initial,
    "fixed": ccnn.Gaussian(0.0, std=0.0),
    "lognormal": lambda n, g: ccnn.Gaussian(
        sample_normals(g, n).exp(), std=sample_normals(g, n).exp()
    ),
    "samples": lambda n, g: ccnn.Empirical(sample_normals(g, 8, n).exp()),
    "rare regime": lambda n, g: ccnn.Gaussian(
        0.1 * sample_normals(g, n) + 3 * (sample_normals(g, n) > 3), std=0.4
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_law_net_accepts_all_ordinary_samples(family):
    problem = ccnn.Problem(models.ou_gaussian().sde, FAMILIES[family], 1, 20)
    recipe = replace(
        ccnn.networks.Recipe.default("quick"), schedule=ccnn.networks.Schedule(steps=5)
    )
    net = ccnn.fit(problem, recipe=recipe, progress=False)
    assert net(problem.sample(100_000, seed=1)).mean.isfinite().all()


@pytest.mark.parametrize(
    ("initial", "end_point", "feature_id"),
    [
        (ccnn.Gaussian(3.0, std=0.4), 0, "initial_mean"),
        (ccnn.Gaussian(0.0, std=3.0), 0, "initial_std"),
        (ccnn.Empirical([-0.4, 0.4]), 0, "initial_shape"),
        (ccnn.Gaussian(0.0, std=0.4), -8 * 2**0.5, "path_end_point"),
    ],
)
def test_law_net_raises_with_the_feature_id_on_an_out_of_range_query(
    fitted_network, initial, end_point, feature_id
):
    scenario = ccnn.Scenarios(initial, [[[0], [end_point]]], [0, 2])
    with pytest.raises(ccnn.OutOfRangeError, match=f"{feature_id}.*extrapolate=True"):
        fitted_network[0](scenario)
    with pytest.raises(ccnn.OutOfRangeError):
        ccnn.sensitivities(fitted_network[0], scenario, ccnn.value_at_risk)
    assert fitted_network[0](scenario, extrapolate=True).mean.isfinite().all()
