"""The conditional-law paper's design, against the solver, closed forms and peer libraries."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import ccnn
from ccnn.cylindrical.training import compute_relative_error
from ccnn.studies.paper_cases import parse_mixtures, run_example_mixtures, select_example_scenarios
from ccnn.studies.paper_reported import compare_with_reported, get_reported_table
from ccnn.studies.paper_tables import compute_entropy, predict_by_ridge
from ccnn.studies.trials import (
    FUNCTIONALS,
    MODELS,
    DataSplit,
    Experiment,
    estimate_label_noise,
    replace_settings,
)


@pytest.fixture(scope="module")
def data_split():
    problem = ccnn.models.double_well()
    return DataSplit(problem, problem.sample(400, seed=0), key=0, reference_size=250)


def test_data_split_samples_have_independent_errors(data_split):
    laws = data_split.particles, data_split.reference_a, data_split.reference_b
    residuals = torch.stack([(law.mean - data_split.true_laws.mean)[:, 0] for law in laws])
    assert (torch.corrcoef(residuals) - torch.eye(3)).abs().max() < 0.2


def test_resolution_matches_error_of_pooled_reference(data_split):
    estimate = ccnn.wasserstein(data_split.reference_a, data_split.reference_b).mean().item() / 2
    expected = ccnn.wasserstein(data_split.pooled_reference, data_split.true_laws).mean().item()
    assert estimate == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("measure", FUNCTIONALS)
def test_estimate_label_noise_matches_true_label_error(data_split, measure):
    V = FUNCTIONALS[measure]
    x = data_split.particles.points
    expected = compute_relative_error(V(x, data_split.reference_b), V(x, data_split.true_laws))
    assert estimate_label_noise(data_split, measure) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("model", MODELS)
def test_paper_experiment_has_sizes_of_section_4(model):
    experiment = Experiment(model, "paper", 0)
    is_nonlinear = model in ("double_well", "multiplicative")
    sizes = (
        len(experiment.train_indices),
        len(experiment.validation_indices),
        len(experiment.test.scenarios),
    )
    assert sizes == ((2800, 600, 600) if is_nonlinear else (4200, 900, 900))
    law_recipe, functional_recipe = experiment.law_recipe, experiment.functional_recipe
    assert (law_recipe.particles, law_recipe.kept, law_recipe.depth) == (
        200,
        64,
        3 if is_nonlinear else 2,
    )
    assert law_recipe.scheme == ("tamed_euler" if model == "double_well" else "euler")
    assert law_recipe.components == (6 if model == "ou_2d" else 5)
    assert (law_recipe.schedule.epochs, functional_recipe.schedule.epochs) == (400, 350)
    assert {
        (stage.width, stage.layers, stage.frequencies) for stage in (law_recipe, functional_recipe)
    } == {(128, 2, 4)}


def test_recipes_share_test_split_disjoint_from_training():
    paper, default = (Experiment("ou_gaussian", recipe, 0, True) for recipe in ("paper", "default"))
    assert torch.equal(paper.test.scenarios.path, default.test.scenarios.path)
    distances = torch.cdist(
        paper.training_data.scenarios.path[..., 0], paper.test.scenarios.path[..., 0]
    )
    assert distances.min() > 0.5


def test_default_recipe_trains_without_closed_form():
    experiment = Experiment("ou_gaussian", "default", 0, quick=True)
    experiment.problem.exact = lambda *args: pytest.fail("the closed form was read")
    experiment.fit_functional_network("moment", experiment.fit_law_network())


def test_replace_settings_updates_recipe_and_schedule():
    recipe = replace_settings(ccnn.networks.Recipe(), {"depth": 5, "rate": 0.5})
    assert (recipe.depth, recipe.schedule.rate) == (5, 0.5)
    with pytest.raises(TypeError, match="colour"):
        replace_settings(recipe, {"colour": 1})


def test_compute_entropy_matches_scipy():
    cov = [[2.0, 0.6], [0.6, 0.5]]
    expected = stats.multivariate_normal(cov=cov).entropy()
    assert compute_entropy(ccnn.Gaussian([[0.0, 1.0]], cov=cov)).item() == pytest.approx(
        expected, abs=1e-5
    )

    def compute_density(x):
        return 0.3 * stats.norm.pdf(x, -1, 0.3) + 0.7 * stats.norm.pdf(x, 1, 0.5)

    expected = integrate.quad(lambda x: -compute_density(x) * np.log(compute_density(x)), -6, 8)[0]
    law = ccnn.GaussianMixture([[0.3, 0.7]], [[[-1.0], [1.0]]], [[[[0.09]], [[0.25]]]])
    assert compute_entropy(law).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", ["ou_gaussian", "ou_2d"])
def test_predict_by_ridge_recovers_mean_linear_in_common_noise(model):
    experiment = Experiment(model, "paper", 0, quick=True)
    expected = experiment.test.true_laws.mean
    assert (predict_by_ridge(experiment).mean - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("model", ["ou_gaussian", "ou_2d"])
def test_parse_mixtures_inverts_run_example_mixtures(model):
    experiment = Experiment(model, "paper", 0, quick=True)
    laws = select_example_scenarios(experiment).predict_laws(experiment.fit_law_network())
    parsed = parse_mixtures(pd.DataFrame(run_example_mixtures(model, "paper", 0, quick=True)))
    for name in ("weights", "means", "covariances"):
        torch.testing.assert_close(getattr(parsed, name).float(), getattr(laws, name))


@pytest.mark.parametrize(
    ("row", "value", "agrees"),
    [
        ("nll network reference ou_gaussian", 0.314, True),
        ("nll network reference ou_gaussian", 0.316, False),
        ("w2 particles reference ou_gaussian", 0.063, True),
        ("w2 particles reference ou_gaussian", 0.038, False),
        ("moment network adjusted multiplicative", 0.021, True),
        ("moment network adjusted multiplicative", 0.023, False),
        ("quantile network reference ou_gaussian", 0.011, False),
        ("quantile network reference ou_gaussian", float("nan"), False),
    ],
)
def test_compare_with_reported_applies_tolerances(row, value, agrees):
    table = get_reported_table("paper-tables")
    is_selected = table[["measure", "channel", "against", "model"]].agg(" ".join, axis=1) == row
    table.loc[is_selected, "value"] = value
    result = compare_with_reported("paper-tables", table).agrees
    assert list(result[is_selected]) == [agrees]
    assert result[~is_selected].all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: Experiment("ou", "paper", 0),
        lambda: Experiment("ou_2d", "x", 0),
        lambda: get_reported_table("1"),
    ],
)
def test_unknown_name_raises_value_error(call):
    with pytest.raises(ValueError, match=r"`(model|recipe|name)`"):
        call()
