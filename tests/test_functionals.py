"""Learned functionals against V itself, on laws other than the predicted ones."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ccnn
from ccnn.cylindrical.training import compute_relative_error
from ccnn.networks import FunctionalRecipe, Schedule
from ccnn.utils.serialisation import read_file

DATA = Path(__file__).parent / "data"
FAMILY = ccnn.GaussianFamily(mean=(-0.3, 0.3), std=(0.3, 0.6))


def compute_squared_distance(x, mu):
    return ((x - mu.mean) ** 2 + mu.variance).sum(-1)


def fit_functional(V, fitted, **options):
    problem, net = fitted
    return ccnn.fit_functional(V, net, problem, progress=False, **options)


def simulate_particles(problem, particle_count, scenario_count=50):
    return ccnn.simulate(problem.sde, problem.sample(scenario_count, 1), particle_count, seed=0)


def measure_error(psi, V, laws):
    x = laws.sample(16, seed=0)
    return compute_relative_error(psi(x, laws), V(x, laws))


@pytest.fixture(scope="module")
def fitted_linear_model():
    """A problem whose laws all have nearly the same variance, and its law network."""
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 2 * (mu.mean - x) + 1, 0.3, 0.5)
    problem = ccnn.Problem(sde, FAMILY, horizon=2.0, steps=40)
    return problem, ccnn.fit(problem, effort=0.1, progress=False)


@pytest.fixture(scope="module")
def psi(fitted_linear_model):
    return fit_functional(compute_squared_distance, fitted_linear_model, effort=0.4)


@pytest.mark.parametrize("particle_count", [50, 200, 2000])
def test_functional_is_accurate_on_particles_of_a_constant_variance_equation(
    fitted_linear_model, psi, particle_count
):
    particles = simulate_particles(fitted_linear_model[0], particle_count)
    assert measure_error(psi, compute_squared_distance, particles) < 0.03
    x = particles.mean + 0.1
    assert_close(psi(x, particles), compute_squared_distance(x, particles), rtol=0.05, atol=0)


def test_functional_is_accurate_on_weighted_particles_and_grid_laws(fitted_linear_model, psi):
    problem = fitted_linear_model[0]
    points = simulate_particles(problem, 400).points
    weighted = ccnn.Empirical(points, (2 * (points - points.mean(0))[..., 0]).exp())
    for laws in weighted, ccnn.solve(problem.sde, problem.sample(4, seed=1)):
        assert measure_error(psi, compute_squared_distance, laws) < 0.03


@given(mean=st.floats(1, 3), std=st.floats(0.1, 0.22))
def test_functional_is_accurate_on_gaussians_of_other_variances(psi, mean, std):
    x = mean + std * torch.linspace(-2, 2, 9)
    assert (
        compute_relative_error(psi(x, ccnn.Gaussian(mean, std=std)), (x - mean) ** 2 + std**2)
        < 0.03
    )


def test_functional_report_matches_the_error_on_simulated_particles(fitted_linear_model, psi):
    error = measure_error(
        psi, compute_squared_distance, simulate_particles(fitted_linear_model[0], 200, 300)
    )
    assert psi.report["cloud_error"] == pytest.approx(error, rel=0.5)
    assert 0 < psi.report["cloud_standard_error"] < psi.report["cloud_error"] / 2
    assert 0 < psi.report["standard_error"] < psi.report["error"] / 2


def test_loaded_functional_raises_on_out_of_range_laws(fitted_linear_model, psi, tmp_path):
    psi.save(tmp_path / "psi")
    loaded, particles = ccnn.load(tmp_path / "psi"), simulate_particles(fitted_linear_model[0], 200)
    assert torch.equal(loaded(particles.mean, particles), psi(particles.mean, particles))
    for law, message in [
        (ccnn.Empirical(particles.points[:5]), "effective_sample_size. is 5,"),
        (ccnn.Empirical(particles.points, torch.arange(200) < 4), "effective_sample_size. is 4,"),
        (ccnn.Empirical(torch.tensor([[1.85], [2.15]]).repeat(100, 1)), "law_shape"),
        (ccnn.Gaussian(2, std=1), "law_std"),
    ]:
        with pytest.raises(ccnn.OutOfRangeError, match=message):
            loaded(law.mean, law)


def test_functional_is_accurate_on_2d_particles():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 3 * (mu.mean - x), 0.4, [[0.2], [0.1]], dim=2)
    problem = ccnn.Problem(sde, FAMILY, horizon=2.0, steps=30)
    fitted = problem, ccnn.fit(problem, effort=0.05, progress=False)
    psi = fit_functional(compute_squared_distance, fitted, effort=0.3)
    assert measure_error(psi, compute_squared_distance, simulate_particles(problem, 200)) < 0.03


def test_functional_with_test_functions_is_accurate_on_particles(fitted_double_well):
    def compute_powers(x):
        return torch.cat([x, x**2], -1)

    particles = simulate_particles(fitted_double_well[0], 200)
    psi = fit_functional(
        compute_squared_distance, fitted_double_well, effort=0.1, test_functions=compute_powers
    )
    assert measure_error(psi, compute_squared_distance, particles) < 0.03


def test_functional_raises_on_particles_if_test_functions_do_not_determine_v(fitted_linear_model):
    def compute_variance(x, mu):
        return 0 * x + mu.variance

    psi = fit_functional(
        compute_variance, fitted_linear_model, effort=0.05, test_functions=lambda x: x
    )
    particles = simulate_particles(fitted_linear_model[0], 50)
    assert psi.report["cloud_error"] == pytest.approx((2 / 200) ** 0.5, rel=0.3)
    with pytest.raises(ccnn.OutOfRangeError, match="effective_sample_size"):
        psi(particles.mean, particles)


def test_functional_of_the_density_fits_and_raises_on_particles(fitted_double_well):
    def compute_density(x, mu):
        return mu.log_prob(x).exp()

    problem, net = fitted_double_well
    psi = fit_functional(compute_density, fitted_double_well, effort=0.15)
    assert measure_error(psi, compute_density, net(problem.sample(50, seed=1))) < 0.05
    assert "cloud_error" not in psi.report
    with pytest.raises(ccnn.OutOfRangeError, match="undefined on them"):
        psi(0.0, simulate_particles(problem, 200, 2))


def test_format_1_functional_raises_on_particles():
    directory = DATA / "format-1"
    net = ccnn.load(directory / "conditional.safetensors")
    laws = net.law(ccnn.load(directory / "scenarios.safetensors"))
    assert net.functional(laws.mean, laws).isfinite().all()
    with pytest.raises(ccnn.OutOfRangeError, match="augment=True"):
        net.functional(laws.mean, laws.sample(200, seed=0))


def test_paper_recipe_is_not_augmented_and_accepts_particles(fitted_double_well):
    recipe = FunctionalRecipe.paper(fitted_double_well[0])
    recipe = replace(recipe, scenarios=500, schedule=replace(recipe.schedule, epochs=2))
    psi = fit_functional(compute_squared_distance, fitted_double_well, recipe=recipe)
    particles = simulate_particles(fitted_double_well[0], 200)
    assert "cloud_error" not in psi.report
    assert torch.equal(psi(0.0, particles), psi(0.0, particles, extrapolate=True))


def test_fit_functional_resumes_a_format_3_checkpoint_without_augmentation(tmp_path):
    """Release 0.2.0 wrote the fixture at step 30 of its `default(0.02)` recipe, with `width=8`."""
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3 + 0.25 * (mu.mean - x), 0.5, 0.25)
    fitted = ccnn.Problem(sde, FAMILY, 2, 20), ccnn.load(DATA / "format-3" / "lawnet.safetensors")
    checkpoint = shutil.copy(DATA / "format-3" / "functional" / "checkpoint.safetensors", tmp_path)
    expected = read_file(checkpoint)["history"]["validation"]
    schedule = Schedule(steps=60, batch=512, rate=0.015, shrink=0)
    recipe = replace(FunctionalRecipe.default(0.02), width=8, schedule=schedule)
    V = ccnn.networks.moment_functional
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        fit_functional(V, fitted, recipe=recipe, checkpoint=checkpoint)
    psi = fit_functional(V, fitted, recipe=replace(recipe, augment=False), checkpoint=checkpoint)
    assert psi.history["validation"][: len(expected)] == expected
    assert psi.history["step"][-1] == 60
    # The last value of the uninterrupted fit in 0.2.0.
    assert psi.history["validation"][-1] <= 0.630859
