"""Fitting above one dimension: the compiled loss, the targets and the reference laws."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_planar_solver import load_reference, measure_relative_error, sample_scenarios
from torch.testing import assert_close

import ccnn
from ccnn.mdn.head import MixtureHead
from ccnn.mdn.target_compression import PLANAR_NODE_COUNT, compress_targets
from ccnn.mdn.target_generation import _make_planar_generator
from ccnn.simulators.path_projection import project_paths
from ccnn.simulators.reference import compute_reference_laws

HORIZON = np.array([1.0])


@given(st.integers(2, 5), st.integers(2, 9), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_compiled_loss_matches_the_mixture_density(dim, components, point_count, is_full, seed):
    head, generator = MixtureHead(components, dim, is_full), torch.Generator().manual_seed(seed)
    outputs = (torch.randn(3, head.output_size, generator=generator) / 2).requires_grad_()
    points = torch.randn(3, dim, point_count, generator=generator)
    weights = torch.randn(3, point_count, generator=generator).softmax(1)
    law = head.to_law(outputs.double(), torch.zeros(dim), torch.ones(dim))
    expected = -(law.log_prob(points.movedim(-1, 0).double()).T * weights).sum(1).float()
    actual = head.compute_losses(outputs, points, weights)
    assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    gradients = (torch.autograd.grad(losses.sum(), outputs) for losses in (actual, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 30), st.lists(st.floats(0, 1), min_size=1, max_size=3))
def test_projected_path_keeps_its_values_at_the_output_times(step_count, times):
    scenarios = ccnn.models.ou_2d().sample(2, seed=0, dtype=torch.float64)
    times = np.round(times, 3)
    projected = project_paths(scenarios, times, step_count)
    assert len(projected.grid) <= step_count + 1 + len(times)
    assert_close(projected.path_at(times), scenarios.path_at(times))
    assert projected.path.abs().max() < 10 * scenarios.path.abs().max()


def test_projected_path_keeps_the_exact_law_of_a_linear_equation():
    problem = ccnn.models.shimizu_yamada()
    scenarios = problem.sample(16, seed=0)
    projected = project_paths(scenarios, scenarios.grid[-1:], 20)
    expected, actual = problem.exact(scenarios), problem.exact(projected)
    assert ((actual.mean - expected.mean) / expected.std).abs().max() < 3e-3


def test_compressed_planar_laws_keep_their_expectations():
    problem = ccnn.models.fitzhugh_nagumo()
    laws = ccnn.solve(problem.sde, problem.sample(4, seed=0).coarsen(3), [1, 3], tolerance=2e-3)
    rule = compress_targets(laws, nodes=32)
    assert rule.points.shape == (PLANAR_NODE_COUNT, 2, 4, 2)
    assert_close(
        rule.characteristic([[2, 1], [-1, 4]]),
        laws.characteristic([[2, 1], [-1, 4]]).cdouble(),
        atol=2e-3,
        rtol=0,
    )


def test_scenarios_that_the_lattice_rejects_get_particle_targets():
    noise = ccnn.Diagonal(lambda t, x, mu: 0.1 * x.sqrt())
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 1 + 0 * x, noise, dim=2)
    means = torch.full((34, 2), 5.0).index_fill(0, torch.tensor(33), 1.2)  # one lattice crosses 0
    scenarios = ccnn.Scenarios(
        ccnn.Gaussian(means, std=0.25), torch.zeros(34, 5, 0), np.linspace(0, 1, 5)
    )
    targets = _make_planar_generator(sde, 4, 1e-2)(scenarios, HORIZON, 0)[0]
    is_sample = (targets.weights == targets.weights[0]).all(0)
    assert is_sample.tolist() == [False] * 17 + [True] * 17
    assert_close(targets.mean.float(), means + 1, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("drift", "options", "expected"),
    [
        (lambda t, x, mu: -(x**3), {}, ccnn.PlanarGridLaw),
        (lambda t, x, mu: -x, {}, ccnn.Gaussian),
        (lambda t, x, mu: x.mean(0) - x**3, {}, ccnn.Empirical),
        (lambda t, x, mu: -(x**3), {"lower": (ccnn.Reflecting(-3.0), None)}, ccnn.Empirical),
    ],
)
def test_reference_uses_the_solver_where_it_applies(drift, options, expected):
    sde = ccnn.MeanFieldSDE(drift, 0.4, 0.2, dim=2, **options)
    scenarios = sample_scenarios(sde, ccnn.Gaussian([0, 0], std=0.3), count=2)
    assert type(compute_reference_laws(sde, scenarios, HORIZON, 0, 32, run_count=2)[0]) is expected


def test_pooled_particles_keep_their_weights_and_survival():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: 0, 0, dim=2, killing_rate=lambda t, x, mu: x[..., :1] ** 2 / 2
    )
    scenarios = sample_scenarios(sde, ccnn.Gaussian([0, 0], std=1), count=2)
    laws, _ = compute_reference_laws(sde, scenarios, HORIZON, 0)
    assert_close(laws.survival_probability, torch.full((1, 2), 0.5**0.5), atol=0.01, rtol=0)
    assert_close(laws.variance, torch.tensor([0.5, 1]).expand(1, 2, 2), atol=0.04, rtol=0)


@pytest.mark.slow
def test_validate_and_the_stress_test_use_the_planar_solver():
    problem, scenarios, measure_errors = load_reference("planar_wells")
    net = ccnn.fit(problem, effort=0.1, progress=False)
    assert measure_errors(net(scenarios)).mean() < 0.03
    report = ccnn.validate(net, problem, count=32)
    assert isinstance(report.truth, ccnn.PlanarGridLaw)
    assert report.error == pytest.approx(net.report["error"], rel=0.3)
    result = ccnn.reverse_stress_test(
        net, problem, lambda law: law.mean[..., 0], above=0.6, initial=scenarios.initial[0]
    )
    assert "the solver gives" in repr(result) and result.confirmed == pytest.approx(0.6, abs=2e-3)


@pytest.mark.slow
def test_fit_for_all_times_matches_the_solver():
    problem, scenarios, _ = load_reference("planar_wells")
    net, at = ccnn.fit(problem, effort=0.1, at="all", progress=False), [0.02, 0.4, 0.93, 1.5]
    assert measure_relative_error(net(scenarios, at), ccnn.solve(problem.sde, scenarios, at)) < 0.03
    report = ccnn.validate(net, problem, count=16, at=0.7)
    assert isinstance(report.truth, ccnn.PlanarGridLaw)
    assert report.error == pytest.approx(net.report["error"], rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("planar_wells", 3e-3), ("fitzhugh_nagumo", 5e-3)])
def test_default_fit_matches_the_spectral_solver(name, limit):
    problem, scenarios, measure_errors = load_reference(name)
    net = ccnn.fit(problem, progress=False)
    assert measure_errors(net(scenarios)).mean() < 1.5 * limit  # on three scenarios only
