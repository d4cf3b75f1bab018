"""`solve` in the plane and its law, against closed forms and an independent spectral solver."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import solve_banded
from torch.testing import assert_close

import ccnn
from ccnn.laws.base import concatenate_laws
from ccnn.metrics.law_error import compute_rms_std, compute_w2_error
from ccnn.simulators.planar.diffusion import PlanarDiffusion
from ccnn.simulators.stepping.batch import make_simulation_batch
from ccnn.simulators.stepping.splitting import integrate_splitting

LEVELS = (np.arange(200) + 0.5) / 200


def stack_coordinates(*coordinates):
    return torch.stack(torch.broadcast_tensors(*coordinates), -1)


def make_planar_wells():
    def compute_drift(t, x, mu):
        (a, b), (mean_a, mean_b) = x.unbind(-1), mu.mean.unbind(-1)
        return stack_coordinates(
            a - a**3 + 0.4 * b + 0.25 * (mean_a - a), a * a / 2 - b - 0.3 * mean_b
        )

    noises = ccnn.Diagonal([0.5, 0.4]), ccnn.Diagonal([0.25, 0.2])
    sde = ccnn.MeanFieldSDE(compute_drift, *noises, dim=2)
    return ccnn.Problem(sde, ccnn.GaussianFamily(mean=(-0.3, 0.3), std=(0.3, 0.5)), 1.5, 150)


def load_reference(name):
    """Return the problem, three scenarios, and the relative error from their spectral solution."""
    data = dict(np.load(Path(__file__).parent / "data" / f"{name}.npz"))
    problem = make_planar_wells() if name == "planar_wells" else ccnn.models.fitzhugh_nagumo()
    initial = ccnn.Gaussian(data["mean"], std=data["std"])
    scenarios = ccnn.Scenarios(initial, data["path"], data["times"]).to(torch.float32)

    def measure_errors(law):
        quantiles = law.project(data["directions"]).quantile(data["levels"])[..., 0]
        differences = quantiles.permute(2, 1, 0).numpy() - data["quantiles"]
        return np.sqrt((differences**2).mean((1, 2)) / data["quantiles"].var(2).mean(1))

    return problem, scenarios, measure_errors


def measure_relative_error(law, expected):
    return (compute_w2_error(law, expected) / compute_rms_std(expected)).max().item()


def sample_scenarios(sde, initial, count=1, steps=20):
    return ccnn.Problem(sde, initial, 1, steps).sample(count, seed=0)


@pytest.mark.parametrize("name", ["planar_wells", "fitzhugh_nagumo"])
def test_solve_matches_the_spectral_solver(name):
    problem, scenarios, measure_errors = load_reference(name)
    assert measure_errors(ccnn.solve(problem.sde, scenarios)).max() < 3e-4


def test_solve_matches_the_ornstein_uhlenbeck_law_at_any_time():
    problem = ccnn.models.ou_2d()
    scenarios, at = problem.sample(2, seed=0), [0, 0.003, 0.337, problem.horizon]
    law = ccnn.solve(problem.sde, scenarios, at)
    assert isinstance(law, ccnn.PlanarGridLaw) and law.batch_shape == (4, 2)
    assert measure_relative_error(law, problem.exact(scenarios, at)) < 2e-4


def test_error_is_of_order_two_in_the_time_step():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: stack_coordinates(x[..., 1], -x[..., 0]), [[0], [1]], dim=2
    )
    scenarios = sample_scenarios(sde, ccnn.Gaussian([1, 0], std=0.3), steps=1)
    noise = [[2 - math.sin(2), 1 - math.cos(2)], [1 - math.cos(2), 2 + math.sin(2)]]
    expected = 0.09 * torch.eye(2) + torch.tensor(noise) / 4
    batch = make_simulation_batch(sde, scenarios, scenarios.grid[-1:])
    discretise = partial(PlanarDiffusion, tolerance=1e-4, refinement=1, drift_errors={})
    covariances = [
        integrate_splitting(batch, discretise, np.linspace(0, 1, count + 1), 0.1).covariance[0, 0]
        for count in (10, 20)
    ]
    coarse, fine = ((covariance - expected).norm().item() for covariance in covariances)
    assert math.log2(coarse / fine) == pytest.approx(2, abs=0.1)


def test_error_is_of_order_six_or_more_in_the_cell_size():
    problem, scenarios, measure_errors = load_reference("fitzhugh_nagumo")
    laws = [ccnn.solve(problem.sde, scenarios[:1], tolerance=value) for value in (1e-2, 9e-4)]
    coarse_area, fine_area = (torch.det(law.points[1:3, 0] - law.points[0, 0]) for law in laws)
    coarse, fine = (measure_errors(law)[0] for law in laws)
    assert math.log(coarse / fine) / math.log((coarse_area / fine_area).abs().sqrt()) > 5.5


@pytest.mark.slow
def test_correlated_multiplicative_noise_gives_the_log_normal_law():
    root, common = torch.tensor([[0.2, 0.0], [-0.1, 0.15]]), torch.tensor([[0.1], [0.2]])
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: 0.05 * x,
        lambda t, x, mu: x[..., None] * root,
        lambda t, x, mu: x[..., None] * common,
        dim=2,
    )
    start = torch.tensor([100.0, 1.0])
    scenarios = sample_scenarios(sde, ccnn.Gaussian(start, std=0))
    law, covariance = ccnn.solve(sde, scenarios)[0], root @ root.T
    drift = 0.05 - (covariance.diagonal() + common[:, 0] ** 2) / 2
    logs = ccnn.Gaussian(start.log() + drift + common @ scenarios.path[0, -1], cov=covariance)
    errors = (law.quantile(LEVELS) - logs.quantile(LEVELS).exp()) / law.std
    assert errors.square().mean().sqrt() < 3e-4
    x = logs.sample(50, seed=0).exp()
    assert_close(law.log_prob(x), logs.log_prob(x.log()) - x.log().sum(-1), atol=0.02, rtol=0)


def test_sigma_that_reads_the_law_matches_the_variance_equation():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, ccnn.Diagonal(lambda t, x, mu: 2 * mu.std), dim=2)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian([0, 1], std=[0.4, 0.1])))
    assert_close(law.std[0], math.e * torch.tensor([0.4, 0.1]), atol=0, rtol=1e-3)


INTERACTIONS = {
    "rank": lambda t, x, mu: 0.5 - mu.cdf(x),
    "quantile": lambda t, x, mu: mu.quantile(0.8) - x,
    "kink": lambda t, x, mu: mu.expect(torch.relu) - x.abs(),
    "time": lambda t, x, mu: (t < 0.377) * (x - x**3),
}


@pytest.mark.parametrize("name", INTERACTIONS)
def test_independent_coordinates_match_the_one_dimensional_solver(name):
    plane, line = (ccnn.MeanFieldSDE(INTERACTIONS[name], 0.4, 0.2, dim=dim) for dim in (2, 1))
    scenarios = sample_scenarios(plane, ccnn.Gaussian([0.2, 0.2], std=0.4))
    marginal = ccnn.Scenarios(ccnn.Gaussian(0.2, std=0.4), scenarios.path[..., 1:], scenarios.times)
    law = ccnn.solve(plane, scenarios, tolerance=1e-3).project([0.0, 1.0])
    assert measure_relative_error(law, ccnn.solve(line, marginal)) < 2e-3


def compute_finite_volume_quantiles(compute_drift, path):
    """Return the quantiles of dx = drift dt + 0.4 dB + 0.2 dW from N(0.2, 0.4^2), at time 1."""
    edges, spacing = np.linspace(-4, 4, 1001, retstep=True)
    masses, step = np.diff(stats.norm.cdf(edges, 0.2, 0.4)), 1 / (20 * (len(path) - 1))
    for slope in np.diff(path).repeat(20) / (20 * step):
        velocities = compute_drift(0, torch.tensor(edges[1:-1]), None).numpy() + 0.2 * slope
        up, down = (
            (0.08 / spacing + sign * velocities / 2) * step / spacing / 2 for sign in (1, -1)
        )
        bands = [np.r_[0, -down], 1 + np.r_[up, 0] + np.r_[0, down], np.r_[-up, 0]]
        masses = 2 * solve_banded((1, 1), bands, masses) - masses  # Crank-Nicolson
    return np.interp(LEVELS, np.r_[0, masses.cumsum()], edges)


@pytest.mark.parametrize(
    ("drift", "tolerance", "unreachable_tolerance"),
    [
        (lambda t, x, mu: -x.sign(), 2e-2, 5e-3),
        (lambda t, x, mu: 0.5 * x.sign() - x, 1e-2, 1e-3),
    ],
)
def test_drift_with_a_jump_holds_the_tolerance_or_raises(drift, tolerance, unreachable_tolerance):
    sde = ccnn.MeanFieldSDE(drift, 0.4, 0.2, dim=2)
    scenario = sample_scenarios(sde, ccnn.Gaussian([0.2, 0.2], std=0.4), steps=50)
    actual = ccnn.solve(sde, scenario, tolerance=tolerance).quantile(LEVELS)[:, 0].numpy()
    for quantiles, path in zip(actual.T, scenario.path[0].T):
        expected = compute_finite_volume_quantiles(drift, path.numpy())
        assert np.sqrt(np.mean((quantiles - expected) ** 2)) < tolerance * expected.std()
    with pytest.raises(ValueError, match="cannot resolve scenario 0"):
        ccnn.solve(sde, scenario, tolerance=unreachable_tolerance)


def test_pairwise_interaction_matches_its_mean_field_form():
    drifts = [
        lambda t, x, mu: ccnn.pairwise(lambda x, y: y - x, x, mu),
        lambda t, x, mu: mu.mean - x,
    ]
    equations = [ccnn.MeanFieldSDE(drift, 0.4, 0.2, dim=2) for drift in drifts]
    scenarios = sample_scenarios(equations[0], ccnn.Gaussian([0, 1], std=0.5))
    assert (
        measure_relative_error(*(ccnn.solve(s, scenarios, tolerance=5e-3) for s in equations))
        < 1e-3
    )


INITIAL_LAWS = {
    "point": ccnn.Gaussian([1, -2], std=0),
    "segment": ccnn.Gaussian([1, -2], cov=[[1, 1], [1, 1]]),
    "far": ccnn.Gaussian([1e4, 50], std=0.3),
    "box": ccnn.Uniform([0, 0], [1, 2]),
    "atoms": ccnn.Empirical([[0, 0], [1, 0], [0, 2]], [1, 2, 3]),
    "mixture": ccnn.GaussianMixture([1, 2], [[0, 0], [1, 1]], [0.01 * np.eye(2), 0.3 * np.eye(2)]),
}


@pytest.mark.parametrize("name", INITIAL_LAWS)
def test_brownian_motion_multiplies_the_characteristic_function(name):
    sde, initial = ccnn.MeanFieldSDE(lambda t, x, mu: 0, 0.5, dim=2), INITIAL_LAWS[name]
    law = ccnn.solve(sde, sample_scenarios(sde, initial), tolerance=1e-3)[0].to(torch.float64)
    k = torch.tensor([[1.0, 0.0], [2.0, -1.0], [0.5, 3.0]], dtype=torch.float64)
    expected = initial.to(torch.float64).characteristic(k) * (-k.square().sum(1) / 8).exp()
    assert_close(law.characteristic(k), expected, atol=1e-3, rtol=0)


def test_solve_continues_from_its_own_result():
    problem = ccnn.models.fitzhugh_nagumo()
    scenarios = problem.sample(1, seed=0)
    middle, end = ccnn.solve(problem.sde, scenarios, at=[2, 3])
    rest = ccnn.Scenarios(middle, scenarios.path[:, 100:], scenarios.grid[100:])
    assert measure_relative_error(ccnn.solve(problem.sde, rest), end) < 5e-4


@pytest.mark.parametrize("noise", [[[0.4], [0.4]], [[0.4], [0.0]], [[0.0], [0.4]]])
def test_law_on_a_line_keeps_its_covariance(noise):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0, noise, dim=2)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian([0, 1], std=0)), at=[0, 1])[:, 0]
    assert_close(law.covariance[1], torch.tensor(noise) @ torch.tensor(noise).T, atol=1e-4, rtol=0)
    assert_close(law[0].quantile([0.1, 0.9]), torch.tensor([[0.0, 1.0]] * 2), atol=1e-3, rtol=0)


@settings(max_examples=6)
@given(st.lists(st.floats(-1, 1), min_size=6, max_size=6))
def test_linear_equations_match_the_lyapunov_equation(entries):
    matrix, noise = torch.tensor(entries[:4]).view(2, 2), torch.tensor(entries[4:]).view(2, 1)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x @ matrix.T.to(x), noise, dim=2)
    law = ccnn.solve(sde, sample_scenarios(sde, ccnn.Gaussian([0, 0], std=0.3)), tolerance=1e-3)
    blocks = torch.cat(
        [torch.cat([-matrix, noise @ noise.T], 1), torch.cat([0 * matrix, matrix.T], 1)]
    )
    exponential = blocks.matrix_exp()  # Van Loan's formula
    flow = exponential[2:, 2:].T
    expected = 0.09 * flow @ flow.T + flow @ exponential[:2, 2:]
    assert (law.covariance[0] - expected).norm() < 3e-3 * expected.norm()


def test_parameters_vary_by_scenario_and_have_the_exact_gradient():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, rate: -rate * x,
        ccnn.Diagonal(lambda t, x, mu, volatility: volatility),
        dim=2,
        parameters={"rate": 1.0, "volatility": 0.5},
    )
    rate, volatility = (torch.tensor(v, requires_grad=True) for v in ([0.5, 1.5], [0.6, 0.3]))
    scenarios = sample_scenarios(sde, ccnn.Gaussian([1, 1], std=0.3), count=2)
    law = ccnn.solve(sde, scenarios.replace(parameters={"rate": rate, "volatility": volatility}))
    decay = (-rate).exp()
    std = (0.09 * decay**2 + volatility**2 * (1 - decay**2) / (2 * rate)).sqrt()
    actual, expected = law.quantile(stats.norm.cdf(1))[:, 1], decay + std
    assert_close(actual, expected, atol=2e-4, rtol=0)
    gradients = (torch.autograd.grad(q.sum(), [rate, volatility]) for q in (actual, expected))
    assert_close(*gradients, atol=5e-3, rtol=0)


def test_result_does_not_depend_on_the_batch_or_the_executor():
    problem = make_planar_wells()
    scenarios = problem.sample(3, seed=1).coarsen(5)
    with ThreadPoolExecutor(1) as executor:
        together = ccnn.solve(problem.sde, scenarios, tolerance=2e-3, executor=executor)
    alone = ccnn.solve(problem.sde, scenarios[2:], at=[0.7, 1.5], tolerance=2e-3)[1, 0]
    assert_close(together[2].quantile([0.1, 0.7]), alone.quantile([0.1, 0.7]), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("drift", "sigma", "initial", "message"),
    [
        (lambda t, x, mu: -x, 0, INITIAL_LAWS["atoms"], "does not smooth"),
        (lambda t, x, mu: -x, [[1], [0]], INITIAL_LAWS["atoms"], "does not smooth"),
        (lambda t, x, mu: x.mean(0) - x, 0.3, INITIAL_LAWS["point"], "other points"),
        (
            lambda t, x, mu: 0,
            ccnn.Diagonal(lambda t, x, mu: x.sqrt()),
            INITIAL_LAWS["point"],
            "NaN",
        ),
    ],
)
def test_solve_rejects_what_it_cannot_resolve(drift, sigma, initial, message):
    sde = ccnn.MeanFieldSDE(drift, sigma, dim=2)
    with pytest.raises(ValueError, match=message):
        ccnn.solve(sde, sample_scenarios(sde, initial))


@pytest.fixture(scope="module")
def mixture_and_lattice():
    """Two mixtures, and their densities on a sheared lattice."""
    means = np.array([[[-1, 0], [1, 0.5]], [[0, 1], [0.5, -1]]])
    covariances = np.array([[[0.5, 0.2], [0.2, 0.4]], [[0.3, -0.1], [-0.1, 0.5]]])
    mixture = ccnn.GaussianMixture(np.array([0.4, 0.6]), means, covariances)
    axis = torch.linspace(-7, 7, 64, dtype=torch.float64)
    i, j = torch.meshgrid(axis, axis, indexing="ij")
    nodes = stack_coordinates(i, j + 0.2 * i)[:, :, None].expand(-1, -1, 2, -1)
    return mixture, ccnn.PlanarGridLaw(nodes, mixture.log_prob(nodes).exp())


def test_law_methods_match_the_sampled_mixture(mixture_and_lattice):
    mixture, law = mixture_and_lattice
    x, u = mixture.sample(20, seed=0), torch.tensor([[0.6, 0.8], [1.0, 0.0], [-1.0, 0.2]])
    for method in (
        lambda law: law.log_prob(x).exp(),
        lambda law: law.cdf(x),
        lambda law: law.quantile([0.001, 0.4, 0.99]),
        lambda law: law.project(u).quantile([0.01, 0.5]),
        lambda law: law.standardised().cdf(x),
        lambda law: ccnn.expected_shortfall(law.project(u), 0.95),
        lambda law: law.expect(lambda x: x.cos() * x.flip(-1)),
    ):
        assert_close(method(law), method(mixture), atol=3e-4, rtol=0)
    assert ccnn.sliced_wasserstein(law, mixture).max() < 1e-4
    assert ccnn.mmd(law, mixture, ccnn.GaussianKernel(1.0)).max() < 1e-4
    assert law.log_prob([[50.0, 0.0]]).isneginf().all()


def test_expect_integrates_jumps_and_kinks(mixture_and_lattice):
    mixture, law = mixture_and_lattice
    assert_close(
        law.expect(lambda x: 100 + (x < 0.3)) - 100,
        mixture.cdf([[0.3, 0.3]]).expand(2, 2),
        atol=2e-3,
        rtol=0,
    )
    assert_close(law.expect(torch.relu), mixture.expect(torch.relu), atol=2e-3, rtol=0)


def test_samples_follow_the_law(mixture_and_lattice):
    mixture, law = mixture_and_lattice
    x = law.sample(100_000, seed=0)
    for direction in ([1.0, 0.0], [0.6, -0.8]):
        levels = mixture.project(direction).cdf(x @ x.new_tensor(direction)[:, None])
        assert stats.kstest(levels[:, 0, 0], "uniform").pvalue > 0.01
    assert_close(ccnn.Empirical(x).covariance, mixture.covariance, atol=0.015, rtol=0)


def test_law_is_saved_pickled_and_concatenated(mixture_and_lattice, tmp_path):
    _, law = mixture_and_lattice
    law.save(tmp_path / "law.ccnn")
    larger = law._refine_lattice(2)
    joined = concatenate_laws([law, larger])
    for copy in (ccnn.load(tmp_path / "law.ccnn"), pickle.loads(pickle.dumps(law)), joined[:2]):
        assert isinstance(copy, ccnn.PlanarGridLaw)
        assert_close(copy.quantile([0.2]), law.quantile([0.2]))
    assert law[:0].quantile([0.2]).shape == (1, 0, 2)


def test_weights_carry_gradients():
    axis = torch.linspace(-6, 6, 33, dtype=torch.float64)
    nodes = stack_coordinates(*torch.meshgrid(axis, axis, indexing="ij"))
    shift = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    gaussian = ccnn.Gaussian(shift, std=1)
    law = ccnn.PlanarGridLaw(nodes, gaussian.log_prob(nodes).exp())
    for method in (
        lambda law: law.log_prob([0.3, -1.0]),
        lambda law: law.quantile(0.9)[0],
        lambda law: law.cdf([0.3, -1.0]).sum(),
        lambda law: law.expect(lambda x: x.sum(-1) > 1),
    ):
        actual, expected = (
            torch.autograd.grad(method(each), shift, retain_graph=True) for each in (law, gaussian)
        )
        assert_close(actual, expected, atol=3e-3, rtol=0)


def test_contours_of_a_gaussian_are_its_ellipses():
    problem = ccnn.models.ou_2d()
    scenario = problem.sample(1, seed=0)
    laws = {"exact": problem.exact(scenario), "solved": ccnn.solve(problem.sde, scenario)}
    contour, ellipse = ccnn.plots.ellipses(laws, pair=(1, 0)).data
    assert (contour.type, ellipse.type) == ("contour", "scatter")
    heights = contour.contours.start, contour.contours.end
    assert heights == pytest.approx((math.exp(-2), math.exp(-0.5)), abs=0.01)
    row, column = np.unravel_index(np.argmax(contour.z), np.shape(contour.z))
    assert [contour.y[row], contour.x[column]] == pytest.approx(
        laws["exact"].mean[0].tolist(), abs=0.03
    )
