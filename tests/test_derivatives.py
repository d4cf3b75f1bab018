"""Every derivative, in every autograd mode, matches finite differences or raises.

Each case maps one number `k` to a result, through several inputs at once. Its `order` is the
highest derivative that must be correct; the next one must raise.
"""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import ccnn
from ccnn import features, metrics

DATA_DIRECTORY = Path(__file__).parent / "data"
NO_DERIVATIVE_PATTERN = "no derivative|must be a constant"
K = 0.3


def as_float64(values):
    return torch.tensor(values, dtype=torch.float64)


X, Y, DIRECTION = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 12, 2)))
NODES = torch.linspace(-7, 7, 141, dtype=torch.float64)
PATH = X.cumsum(0) / 4
TIMES = np.linspace(0, 1, len(PATH))


def make_points(k, dim=1):
    return (X + k * DIRECTION + k**2)[:, :dim]


def make_empirical(k, dim=1):
    return ccnn.Empirical(make_points(k, dim))


def make_weighted(k, dim=1):
    return ccnn.Empirical(make_points(k, dim), (k * Y[:, 0]).exp())


def make_covariance(k, dim):
    base = as_float64([[1.0, 0.2], [0.2, 0.7]])
    return (base + k * as_float64([[0.5, 0.4], [0.4, -0.3]]))[:dim, :dim]


def make_gaussian(k, dim=1):
    return ccnn.Gaussian(k * as_float64([1.0, -0.5])[:dim], cov=make_covariance(k, dim))


def make_mixture(k, dim=1):
    means = as_float64([[-1.0, 0.3], [0.8, -0.2]]) + k * as_float64([[0.5, 1.0], [1.0, -1.0]])
    covariances = torch.stack([make_covariance(k, dim) / 2, make_covariance(-k, dim)])
    return ccnn.GaussianMixture([0.4, k + 0.3], means[:, :dim], covariances)


def make_uniform(k, dim=1):
    return ccnn.Uniform(k * as_float64([1.0, -0.5])[:dim] - 2, k**2 + as_float64([1.5, 1.0])[:dim])


def make_grid(k, dim=1):
    return ccnn.GridLaw(NODES + k / 3, (-((NODES - k) ** 2) / (2 + k)).exp())


class Case(NamedTuple):
    function: object
    order: int = 2
    tolerance: float = 1e-4  # relative to the derivative, or to 0.01 if that is smaller
    step: float = 1e-4


CASES = {}
LAWS = {
    "empirical": make_empirical,
    "weighted": make_weighted,
    "gaussian": make_gaussian,
    "mixture": make_mixture,
    "uniform": make_uniform,
    "grid": make_grid,
}
METHODS = {
    "moments": lambda law, k: law.mean + law.std + law.variance + law.covariance,
    "cdf": lambda law, k: law.cdf([0.23 + k]),
    "log_prob": lambda law, k: law.log_prob([0.23 + k]),
    "quantile": lambda law, k: law.quantile([0.13, 0.81]),
    "quantile-level": lambda law, k: law.quantile([k + 0.01, 0.9]),
    "characteristic": lambda law, k: features.fourier_moments(law, [1 + k]),
    "project": lambda law, k: law.project([k - 2]).variance,
    "standardised": lambda law, k: law.standardised().expect(torch.cos),
    "expect": lambda law, k: law.expect(lambda x: (k * x).sin()),
    "sample": lambda law, k: law.sample(3, seed=0),
    "value_at_risk": lambda law, k: ccnn.value_at_risk(law, 0.87),
    "expected_shortfall": lambda law, k: ccnn.expected_shortfall(law, 0.51 + k),
    "tail_probability": lambda law, k: ccnn.tail_probability(law, above=k + 0.03),
    "pairwise": lambda law, k: ccnn.pairwise(lambda x, y: (x - y).cos(), make_points(k), law),
    "attraction": lambda law, k: ccnn.attraction(lambda r: (-k * r).exp(), make_points(-k), law),
}
STEP_FUNCTIONS = {
    "empirical": ("cdf", "tail_probability", "quantile-level"),
    "weighted": (
        *("cdf", "tail_probability", "quantile-level"),
        *("quantile", "value_at_risk", "sample"),
    ),
}
for law_name, make_law in LAWS.items():
    for name, method in METHODS.items():
        CASES[f"{law_name}-{name}"] = Case(
            lambda k, method=method, make_law=make_law: method(make_law(k), k),
            order=0 if name in STEP_FUNCTIONS.get(law_name, ()) else 2,
        )
# A sample has no density, and the gradient of a mixture's draws is correct only in expectation.
del CASES["empirical-log_prob"], CASES["weighted-log_prob"], CASES["mixture-sample"]

for law_name in ("mixture", "grid"):
    make_law = LAWS[law_name]
    CASES |= {
        f"{law_name}-{name}": Case(function, order, 2e-3, 3e-3)
        for name, function, order in [
            ("digital", lambda k, f=make_law: f(k).expect(lambda x: x > 0.52), 2),
            ("call", lambda k, f=make_law: f(k).expect(lambda x: k * (x - 0.52).relu()), 2),
            ("digital-strike", lambda k, f=make_law: f(k).expect(lambda x: k * (x > k)), 0),
            ("call-strike", lambda k, f=make_law: f(k).expect(lambda x: (x - k).relu()), 1),
            ("where-strike", lambda k, f=make_law: f(k).expect(lambda x: x.where(x > k, k)), 1),
        ]
    }
CASES |= {
    "uniform-digital": Case(lambda k: make_uniform(k).expect(lambda x: x > 0.52), 2, 2e-3, 3e-3),
    "2d-log_prob": Case(lambda k: make_mixture(k, 2).log_prob(make_points(k, 2))),
    "2d-project": Case(lambda k: make_mixture(k, 2).project([k, 1.0]).quantile(0.2)),
    "2d-sample": Case(lambda k: make_gaussian(k, 2).sample(3, seed=0)),
    "2d-expect": Case(lambda k: make_mixture(k, 2).expect(lambda x: (k * x).sin())),
    "2d-call": Case(lambda k: make_gaussian(k, 2).expect(torch.relu), 1, 3e-2, 1e-2),
    "2d-digital": Case(
        lambda k: make_gaussian(k, 2).expect(lambda x: k * (x[..., 0] > 0)), 2, 0.05, 0.2
    ),
    "2d-digital-strike": Case(lambda k: make_gaussian(k, 2).expect(lambda x: x > k), 0),
    "signature": Case(lambda k: ccnn.signature(make_points(k, 2), 3)),
    "ito_lift": Case(lambda k: features.ito_lift(ccnn.signature(make_points(k, 2), 2, "torch"))),
    "nested-list": Case(lambda k: ccnn.Gaussian([k, 0.0], cov=[[1.0, k], [k, 2.0]]).cdf([1, 1])),
    "family": Case(lambda k: ccnn.GaussianFamily(k, 1.0).mean, 0),
    "times": Case(lambda k: features.legendre(PATH, k * as_float64(TIMES), 3), 0),
    "order-p": Case(lambda k: ccnn.wasserstein(X, Y, p=1 + k), 0),
}


def add_metric_case(name, metric, make_a, make_b, dim=1, order=2, **options):
    CASES[f"{name}-{make_a.__name__[5:]}-{make_b.__name__[5:]}-{dim}d"] = Case(
        lambda k: metric(make_a(k, dim), make_b(0.9 - 0.4 * k, dim)), order, **options
    )


def compute_w1(a, b):
    return ccnn.wasserstein(a, b, p=1)


def compute_linear_ipm(a, b):
    return metrics.Parametric(lambda theta, x: x @ theta, a.dim, starts=2, steps=12)(a, b)


COARSE = {"tolerance": 2e-2, "step": 2e-2}
for arguments, options in [
    (("w2", ccnn.wasserstein, make_empirical, make_empirical), {}),
    (("w2", ccnn.wasserstein, make_weighted, make_empirical), {}),
    (("w2", ccnn.wasserstein, make_weighted, make_mixture), {}),
    (("w2", ccnn.wasserstein, make_mixture, make_gaussian), COARSE),
    (("w2", ccnn.wasserstein, make_grid, make_uniform), COARSE),
    (("w2", ccnn.wasserstein, make_empirical, make_empirical, 2), {}),
    (("w2", ccnn.wasserstein, make_weighted, make_empirical, 2, 1), {}),
    (("w2", ccnn.wasserstein, make_gaussian, make_gaussian, 2, 1), {}),
    (("w1", compute_w1, make_empirical, make_mixture, 1, 1), {}),
    (("sliced", ccnn.sliced_wasserstein, make_gaussian, make_gaussian, 2), {}),
    (("barron", ccnn.barron, make_empirical, make_empirical, 1, 1), {}),
    (("barron", ccnn.barron, make_weighted, make_empirical, 2, 1), {}),
    (("barron", ccnn.barron, make_mixture, make_gaussian, 1, 1), COARSE),
    (("flow", metrics.Flow(starts=2, steps=2), make_empirical, make_empirical, 1, 1), {}),
    (("deep", metrics.DeepBarron(starts=2, steps=2), make_empirical, make_empirical, 1, 1), {}),
    (("parametric", compute_linear_ipm, make_empirical, make_empirical, 2, 1), COARSE),
    (("lipschitz", metrics.Lipschitz(), make_weighted, make_empirical, 1, 1), {}),
    (("kolmogorov", ccnn.kolmogorov, make_empirical, make_mixture, 1, 1), {}),
    (("kolmogorov", ccnn.kolmogorov, make_gaussian, make_mixture, 1, 1), COARSE),
    (("kolmogorov", ccnn.kolmogorov, make_empirical, make_empirical, 1, 0), {}),
    (("variation", metrics.total_variation, make_grid, make_mixture, 1, 1), COARSE),
    (("entropy", metrics.relative_entropy, make_uniform, make_mixture), {}),
    (("mmd", ccnn.mmd, make_empirical, make_empirical, 2), {}),
    (("mmd", ccnn.mmd, make_mixture, make_gaussian, 1, 1), COARSE),
    (("gaussian", ccnn.GaussianKernel(1), make_mixture, make_uniform), COARSE),
    (("mmd", ccnn.mmd, make_weighted, make_empirical, 1, 0), {}),
    (("gaussian", ccnn.GaussianKernel(1), make_mixture, make_weighted, 2), {}),
    (("matern", ccnn.MaternKernel(1), make_mixture, make_gaussian, 2), {}),
    (("laplacian", ccnn.LaplacianKernel(1), make_weighted, make_empirical, 2), {}),
    (("laplacian", ccnn.LaplacianKernel(1), make_uniform, make_empirical, 1, 1), COARSE),
    (("arccos", metrics.ArcCosineKernel(), make_weighted, make_empirical, 2), {}),
    (("arccos", metrics.ArcCosineKernel(), make_gaussian, make_empirical, 2, 1), COARSE),
    (("tangent", metrics.NeuralTangentKernel(), make_weighted, make_empirical, 2), {}),
    (("tangent", metrics.NeuralTangentKernel(), make_gaussian, make_empirical, 2, 0), {}),
]:
    add_metric_case(*arguments, **options)

CASES |= {
    "kernel-length": Case(lambda k: ccnn.mmd(X, make_gaussian(k, 2), ccnn.MaternKernel(1 + k))),
    "gram": Case(lambda k: ccnn.GaussianKernel(1 + k).gram(make_points(k, 2), Y)),
    "unbiased": Case(lambda k: metrics.mmd_squared(make_points(k, 2), Y, unbiased=True)),
    "parametric-closure": Case(
        lambda k: metrics.Parametric(lambda t, x: (k * x).sin() @ t, 2, starts=2, steps=12)(X, Y),
        order=1,
        **COARSE,
    ),
    "custom-kernel": Case(lambda k: ccnn.mmd(X, Y, lambda x, y: (k * x @ y.T).exp())),
    "blocks": Case(lambda k: ccnn.mmd(NODES.repeat(4) * k, Y[:, 0], ccnn.GaussianKernel(1))),
    "median_length": Case(lambda k: metrics.median_length(make_points(k, 2))),
    "sup_distance": Case(lambda k: metrics.sup_distance(make_points(k, 2)[..., None], Y[:, :1]), 1),
    "witness": Case(lambda k: metrics.barron_witness(make_points(k), Y[:, 0]).lower, 0),
    "witness-values": Case(lambda k: metrics.mmd_witness(make_points(k, 2), Y)(X), 0),
    "witness-points": Case(lambda k: metrics.mmd_witness(X, Y)(make_points(k, 2))),
    "two_sample_test": Case(lambda k: ccnn.two_sample_test(X + k, Y, permutations=3).statistic, 0),
    "rademacher": Case(lambda k: metrics.rademacher(make_points(k), metrics.Barron(), 4), 1),
    "dudley_bound": Case(lambda k: metrics.dudley_bound(make_points(k, 2))),
    "transport_constant": Case(lambda k: metrics.transport_constant(make_gaussian(k, 2))),
    "sampling_bounds": Case(
        lambda k: metrics.SamplingBounds(make_uniform(k), metrics.Barron()).radius(10 + k)
    ),
}


def project_result(function):
    """Return `function`, with its result reduced to a scalar by unequal weights."""

    def compute_scalar(k):
        values = function(k).flatten()
        return (values * torch.linspace(1, 2, len(values), dtype=values.dtype)).sum()

    return compute_scalar


def differentiate_in_reverse(function):
    def compute_derivative(k):
        k = k if k.requires_grad else k.clone().requires_grad_()
        # The added term is the rest of a loss, behind which a missing gradient would be silent.
        loss = function(k) + k**3
        return torch.autograd.grad(loss, k, create_graph=True)[0] - 3 * k**2

    return compute_derivative


def differentiate_with_duals(function):
    def compute_derivative(k):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(k, torch.ones_like(k))
            return forward_ad.unpack_dual(function(dual) + dual).tangent - 1

    return compute_derivative


FIRST_ORDER_MODES = {
    "reverse": differentiate_in_reverse,
    "dual": differentiate_with_duals,
    "grad": torch.func.grad,
}
SECOND_ORDER_MODES = {
    "reverse-reverse": lambda f: differentiate_in_reverse(differentiate_in_reverse(f)),
    "jacfwd-jacrev": torch.func.hessian,
}


def check_case(case, second_order_modes=SECOND_ORDER_MODES):
    function = project_result(case.function)
    k = as_float64(K)
    below, centre, above = (function(k + shift).item() for shift in (-case.step, 0, case.step))
    first_derivative = (above - below) / (2 * case.step)
    second_derivative = (above - 2 * centre + below) / case.step**2
    for order, expected, modes in [
        (1, first_derivative, FIRST_ORDER_MODES),
        (2, second_derivative, second_order_modes),
    ][: case.order + 1]:
        for mode, transform in modes.items():
            if order > case.order:
                with pytest.raises(RuntimeError, match=NO_DERIVATIVE_PATTERN):
                    transform(function)(k)
            else:
                tolerance = {"rel": case.tolerance, "abs": case.tolerance / 100}
                assert transform(function)(k).item() == pytest.approx(expected, **tolerance), mode


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_derivatives_match_finite_differences_or_raise(case):
    check_case(case)


@pytest.mark.parametrize("name", ["mixture-quantile", "signature", "barron-empirical-empirical-1d"])
def test_forward_mode_nests_in_either_mode(name):
    modes = {
        "jacfwd-jacfwd": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        "jacrev-jacfwd": lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
        "dual-reverse": lambda f: differentiate_with_duals(differentiate_in_reverse(f)),
    }
    check_case(CASES[name], modes)


@pytest.fixture(scope="module")
def saved_networks():
    """Return an any-time network, a functional, and scenarios that they accept."""
    names = ("any-time", "conditional", "scenarios")
    return [ccnn.load(DATA_DIRECTORY / "format-1" / f"{name}.safetensors") for name in names]


def test_networks_have_both_derivatives(saved_networks):
    net, conditional, scenarios = saved_networks
    scenarios = scenarios[:2].to(torch.float64)
    net, conditional = (copy.deepcopy(module).double() for module in (net, conditional))

    def perturb_scenarios(k):
        initial = ccnn.Gaussian(scenarios.initial.mean + k / 10, std=scenarios.initial.std)
        return scenarios.replace(initial=initial, path=scenarios.path * (0.7 + k))

    check_case(Case(lambda k: net(perturb_scenarios(k)).quantile(0.1)))
    check_case(Case(lambda k: conditional(k.reshape(1), perturb_scenarios(k), extrapolate=True)))
    check_case(Case(lambda k: net(scenarios, at=1 + k).mean, order=0))


@pytest.mark.parametrize("name", ["network", "signature", "wasserstein", "barron"])
def test_jacobian_strategies_agree(name, saved_networks):
    net, _, scenarios = saved_networks
    scenarios = scenarios[:1].to(torch.float64)
    function, point = {
        "network": (
            lambda path: net(scenarios.replace(path=path)).mean,
            scenarios.path,
        ),
        "signature": (lambda path: ccnn.signature(path, 2), PATH),
        "wasserstein": (lambda x: ccnn.wasserstein(x, Y[:, 0]), X[:, 0]),
        "barron": (lambda x: ccnn.barron(x, Y[:, 0]), X[:, 0]),
    }[name]
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(function, point)
    assert expected.any()
    for strategy in ("forward-mode", "reverse-mode"):
        actual = jacobian(function, point, vectorize=True, strategy=strategy)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel", [None, ccnn.LaplacianKernel()])
def test_mmd_gradient_includes_median_length(kernel, seed):
    x, y = torch.from_numpy(np.random.default_rng(seed).normal(size=(2, 200)))
    shift = as_float64(5.0).requires_grad_()
    (gradient,) = torch.autograd.grad(ccnn.mmd(x + shift, y, kernel), shift)
    for step, tolerance in [(1e-7, 1e-5), (0.05, 0.015)]:
        below, above = (ccnn.mmd(x + 5 + h, y, kernel).item() for h in (-step, step))
        assert gradient.item() == pytest.approx((above - below) / (2 * step), abs=tolerance)


def test_kernel_with_tensor_length_uses_its_current_value():
    length = torch.nn.Parameter(as_float64(1.0))
    kernel = ccnn.GaussianKernel(length)
    with torch.no_grad():
        length.mul_(2)
    assert kernel(X, Y).item() == pytest.approx(ccnn.GaussianKernel(2.0)(X, Y).item())


def test_results_without_a_gradient_are_readable_and_raise_from_backward(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(2, seed=0)
    scale = torch.ones((), requires_grad=True)
    scaled = scenarios.replace(path=scale * scenarios.path)
    for result in (
        ccnn.sensitivities(net, scaled, ccnn.value_at_risk).value,
        ccnn.sensitivities(net, scenarios, lambda law: scale * law.mean).increments,
        metrics.fit_density(scale * X[:, 0], NODES[::4], ccnn.GaussianKernel(1)).mean,
    ):
        assert result.isfinite().all()
        with pytest.raises(RuntimeError, match="no derivative"):
            (result.sum() + scale).backward()


def compute_density_from_components(law):
    components = torch.distributions.Normal(law.means[..., 0], law.variances[..., 0].sqrt())
    return (law.weights * components.log_prob(as_float64(0.0)).exp()).sum(-1)


DENSITY_METRICS = {
    "log_prob": lambda law: law.log_prob(0.0),
    "exp": lambda law: law.log_prob(0.0).exp(),
    "cdf": lambda law: (law.cdf(1e-4) - law.cdf(-1e-4)) / 2e-4,
    "band": lambda law: law.expect(lambda x: x.abs() < 0.01),
    "kernel": lambda law: law.expect(lambda x: (-((x / 0.02) ** 2)).exp()),
    "spacing": lambda law: law.quantile(0.501) - law.quantile(0.5),
    "projection": lambda law: law.project([-2.0]).log_prob(0.0),
    "components": compute_density_from_components,
    "per-scenario": lambda law: law.log_prob(torch.linspace(-0.1, 0.1, 9)[:, None]),
    "sum": lambda law: law.mean[:, 0] + law.log_prob(0.0).exp(),
}


@pytest.mark.parametrize("metric", DENSITY_METRICS.values(), ids=DENSITY_METRICS)
def test_sensitivities_of_a_density_raise(metric, fitted_double_well):
    problem, net = fitted_double_well
    # The error needs one failing scenario, so fewer are stricter. 9 exceeds the number checked.
    scenarios = problem.sample(9 if metric is DENSITY_METRICS["per-scenario"] else 2, seed=1)
    with pytest.raises(ccnn.OutOfRangeError, match=r"density at a point.*extrapolate=True"):
        ccnn.sensitivities(net, scenarios, metric)
    assert ccnn.sensitivities(net, scenarios, metric, extrapolate=True).increments.any()


def test_sensitivities_of_a_wide_band_match_the_solver(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(4, seed=1, dtype=torch.float64)

    def compute_band(law):
        return law.cdf(1.2) - law.cdf(0.3)

    def solve_tilted(slope):
        path = scenarios.path + slope * scenarios.times[:, None]
        return ccnn.solve(problem.sde, scenarios.replace(path=path))

    expected = (compute_band(solve_tilted(0.01)) - compute_band(solve_tilted(-0.01)))[:, 0] / 0.02
    increments = ccnn.sensitivities(net, scenarios, compute_band).increments
    actual = increments[..., 0] @ scenarios.times.diff()
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_sensitivities_in_2d_raise_for_density_but_not_for_portfolio_risk():
    net, scenarios = (
        ccnn.load(DATA_DIRECTORY / "format-1" / f"{name}.safetensors")
        for name in ("planar", "planar-scenarios")
    )
    for metric in (
        lambda law: law.log_prob(law.mean.detach() + 0.1),
        lambda law: law.project([0.3, 0.7]).log_prob(0.1),
    ):
        with pytest.raises(ccnn.OutOfRangeError, match="density at a point"):
            ccnn.sensitivities(net, scenarios, metric)
    for metric in (
        lambda law: ccnn.expected_shortfall(law.project([0.3, 0.7])),
        lambda law: law.covariance[:, 0, 1],
        lambda law: law.expect(lambda x: (x > 0).all(-1)),
    ):
        assert ccnn.sensitivities(net, scenarios, metric).increments.any()
