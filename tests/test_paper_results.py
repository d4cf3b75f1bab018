"""Checks of the shipped tables against the conditional-law paper, and of the code against a table.

The `test_shipped_*` tests read CSV files only, so no change in simulation or training can fail
them. The first test recomputes one seed of one model.
"""

import pytest

import ccnn
from ccnn.metrics.law_error import compute_w2_error
from ccnn.studies.paper_reported import compare_with_reported
from ccnn.studies.runner import list_studies, published
from ccnn.studies.trials import MODELS, Experiment, replace_settings


def test_recomputed_double_well_errors_match_shipped_rows():
    experiment = Experiment("double_well", "paper", seed=0)
    test = experiment.test
    recipe = replace_settings(experiment.law_recipe, {"epochs": 40})  # an effort of 0.1
    net = ccnn.fit(experiment.problem, 0, recipe=recipe, progress=False)
    run = "model == 'double_well' and recipe == 'paper' and seed == 0"
    score = "measure == 'w2' and against == 'truth'"
    # Training amplifies the differences in roundoff between processors; simulation does not.
    for laws, table, condition, rtol in [
        (test.particles, "paper-tables", "channel == 'particles'", 1e-3),
        (test.predict_laws(net), "paper-time", "effort == 0.1", 0.05),
    ]:
        expected = published(table).query(f"{run} and {score} and {condition}").value.item()
        actual = compute_w2_error(laws, test.true_laws).mean().item()
        assert actual == pytest.approx(expected, rel=rtol)


@pytest.mark.parametrize("name", [name for name in list_studies() if name.startswith("paper-")])
def test_shipped_table_contains_full_size_plan(name):
    table, plan = published(name), list_studies()[name].plan(False)
    assert table[list(plan[0])].drop_duplicates().to_dict("records") == plan
    assert all(
        environment["torch"] and environment["processor"]
        for environment in table.attrs["environments"]
    )


def test_shipped_tables_1_to_3_match_paper_except_one_lower_error():
    disagreeing = compare_with_reported("paper-tables").query("not agrees")
    assert disagreeing[["model", "measure", "channel"]].to_numpy().tolist() == [
        ["ou_2d", "moment", "independent"]
    ]
    assert (disagreeing.paper < disagreeing.reported).all()


def test_shipped_case_tables_match_paper_except_one_lower_error():
    assert compare_with_reported("paper-ito").agrees.all()
    disagreeing = compare_with_reported("paper-single").query("not agrees")
    assert disagreeing[["measure", "channel"]].to_numpy().tolist() == [["moment", "network"]]
    assert (disagreeing.paper < disagreeing.reported).all()


def get_sweep_errors(sweep):
    return compare_with_reported("paper-sweeps").query("sweep == @sweep").set_index("setting").paper


def test_shipped_particle_sweep_matches_paper():
    assert compare_with_reported("paper-sweeps").query("sweep == 'kept'").agrees.all()


@pytest.mark.parametrize("sweep", ["components", "mixture-frequencies"])
def test_shipped_mixture_sweep_plateaus_from_two(sweep):
    errors = get_sweep_errors(sweep)
    assert errors[1] > 1.5 * errors.drop(1).max()
    assert errors[2] < 1.25 * errors.min()


@pytest.mark.parametrize("sweep", ["uniform-frequencies", "rate", "layers", "psi-layers", "kept"])
def test_shipped_sweep_varies_by_under_half(sweep):
    assert get_sweep_errors(sweep).max() < 1.5 * get_sweep_errors(sweep).min()


def test_shipped_signature_sweep_has_minimum_at_depth_four():
    errors = get_sweep_errors("signature")
    assert errors.loc[:4].is_monotonic_decreasing
    assert errors.loc[4:].is_monotonic_increasing


def get_default_error(model, measure):
    rows = published("paper-tables").query(
        "recipe == 'default' and channel == 'network' and against == 'truth'"
        " and model == @model and measure == @measure"
    )
    assert list(rows.seed) == [0, 1, 2, 3, 4]
    return rows.value.median()


@pytest.mark.parametrize(
    ("model", "percent"), list(zip(MODELS, [0.1, 0.1, 0.14, 0.27, 0.22, 0.14]))
)
def test_shipped_default_row_has_fifth_of_reported_moment_error(model, percent):
    assert get_default_error(model, "moment") <= percent / 100


@pytest.mark.parametrize(("model", "percent"), list(zip(MODELS, [0.82, 0.84, 1.34, 1.72, 1.59])))
def test_shipped_default_row_has_third_of_reported_quantile_error(model, percent):
    assert get_default_error(model, "quantile") <= percent / 300


def test_shipped_default_row_halves_single_observation_error():
    rows = published("paper-single").query("measure == 'w2' and channel == 'network'")
    errors = rows.groupby(["recipe", "scenarios"]).value
    assert errors.max()["default", 5100] <= 0.0362 / 2
    assert (errors.mean()["default"] <= errors.mean()["paper"] / 2).all()
