"""Both networks, end to end, against exact laws and the solver."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import ccnn
from ccnn.cylindrical.training import compute_relative_error
from ccnn.mdn.head import MixtureHead
from ccnn.metrics.law_error import compute_rms_std, compute_w2_error

# A tenth of the paper's true error in W2, and a fifth of its error on the moment functional.
TARGET_ERRORS = {
    "ou_gaussian": (0.00057, 0.0010),
    "ou_uniform": (0.00054, 0.0010),
    "ou_mixture": (0.00082, 0.0014),
    "double_well": (0.0015, 0.0027),
    "multiplicative": (0.0008, 0.0022),
    "ou_2d": (0.00064, 0.0014),
}


def fit_silently(problem, **options):
    return ccnn.fit(problem, progress=False, **options)


def compute_reference_law(problem, scenarios, at=None):
    return problem.exact(scenarios, at) if problem.exact else ccnn.solve(problem.sde, scenarios, at)


@pytest.mark.parametrize("name", TARGET_ERRORS)
@pytest.mark.slow
def test_fit_with_defaults_has_tenth_of_paper_error(name):
    problem = getattr(ccnn.models, name)()
    net = fit_silently(ccnn.Problem(problem.sde, problem.initial, problem.horizon, problem.steps))
    scenarios = problem.sample(400, seed=0)
    law, exact = net(scenarios), compute_reference_law(problem, scenarios)
    error = compute_w2_error(law, exact).mean().item()
    assert error < TARGET_ERRORS[name][0]
    assert net.report["error"] == pytest.approx(error, rel=0.5, abs=2e-5)
    psi = ccnn.fit_functional(ccnn.networks.moment_functional, net, problem, progress=False)
    x = exact.sample(16, seed=0)
    assert (
        compute_relative_error(psi(x, law), ccnn.networks.moment_functional(x, exact))
        < TARGET_ERRORS[name][1]
    )


@pytest.mark.parametrize(
    "sde",
    [
        ccnn.MeanFieldSDE(lambda t, x, mu: torch.sin(mu.mean - x) - t * x, 0.3, [[0.3, 0.1]]),
        ccnn.MeanFieldSDE(
            lambda t, x, mu: -x * (1 + mu.variance), lambda t, x, mu: 0.3 + 0.1 * x.tanh(), 0.3
        ),
        ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3 - 0.5 * mu.mean, 0.5),
    ],
    ids=["two common noises", "state-dependent sigma", "no common noise"],
)
@pytest.mark.slow
def test_fit_is_accurate_on_custom_equations(sde):
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.2, 0.6)), 1, 80)
    scenarios = problem.sample(200, seed=0)
    exact = compute_reference_law(problem, scenarios)
    assert (
        compute_w2_error(fit_silently(problem)(scenarios), exact).mean()
        < 0.004 * compute_rms_std(exact).mean()
    )


@pytest.mark.slow
def test_fit_on_nonlinear_2d_equation_beats_1000_particles():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: x - x**3 + 0.5 * (mu.mean - x).flip(-1), 0.5, [[0.3], [0.1]], dim=2
    )
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.2, 0.5)), 1, 30)
    scenarios = problem.sample(8, seed=0)
    exact, particles = (ccnn.simulate(sde, scenarios, n, seed=n) for n in (30_000, 1000))
    net = fit_silently(problem, effort=0.4)
    assert net.head.components > 1
    assert (
        compute_w2_error(net(scenarios), exact).mean() < compute_w2_error(particles, exact).mean()
    )


def test_fit_for_all_times_is_accurate_and_causal():
    problem = ccnn.models.double_well()
    net, scenarios = fit_silently(problem, at="all", effort=0.15), problem.sample(50, seed=0)
    at = [0, 0.213, 1.005, 2]
    flow = net(scenarios, at)
    assert (
        compute_w2_error(flow, compute_reference_law(problem, scenarios, at)).mean(1).max() < 0.008
    )
    assert_close(net(scenarios, 1.005).mean, flow.mean[2])
    path = scenarios.path.clone()
    path[:, 102:] += 1000
    perturbed = ccnn.Scenarios(scenarios.initial, path, scenarios.grid)
    assert torch.equal(net(perturbed, at[:3]).means, net(scenarios, at[:3]).means)
    assert_close(net(scenarios.regrid(scenarios.grid[:51])).mean, net(scenarios, 0.5).mean)
    psi = ccnn.fit_functional(
        ccnn.networks.moment_functional, net, problem, effort=0.2, progress=False
    )
    x = flow.sample(8, seed=0)
    values = ccnn.networks.ConditionalNet(net, psi)(x, scenarios, at)
    assert compute_relative_error(values, ccnn.networks.moment_functional(x, flow)) < 0.02


def test_fit_at_earlier_time_matches_closed_form():
    problem = ccnn.models.ou_gaussian()
    net, scenarios = fit_silently(problem, at=0.437, effort="quick"), problem.sample(50, seed=0)
    assert compute_w2_error(net(scenarios, 0.437), problem.exact(scenarios, 0.437)).mean() < 0.003


@pytest.mark.parametrize("count", [60, 4200])
def test_fit_law_does_not_overfit_single_observations(count):
    problem = ccnn.models.ou_gaussian()
    scenarios, queries = problem.sample(count, seed=0), problem.sample(200, seed=1)
    net = ccnn.fit_law(scenarios, problem.exact(scenarios).sample(1, seed=0), progress=False)
    assert (
        compute_w2_error(net(queries, extrapolate=True), problem.exact(queries)).mean()
        < 1.2 / count**0.5
    )


def test_fit_is_deterministic_and_preserves_global_state():
    def get_global_state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()

    problem, before = ccnn.models.ou_uniform(), get_global_state()
    with torch.no_grad():
        first = fit_silently(problem, seed=3, effort=0.02)
    with torch.inference_mode():
        second = fit_silently(problem, seed=3, effort=0.02)
    other = fit_silently(problem, seed=4, effort=0.02)
    assert first.history == second.history != other.history
    assert get_global_state() == before


@pytest.mark.parametrize("components", [1, 5])
def test_compiled_likelihood_gradient_matches_autograd(components):
    head, generator = MixtureHead(components, 1, False), torch.Generator().manual_seed(0)
    out, x, w = (
        torch.randn(s, generator=generator) for s in [(9, head.output_size), (9, 1, 6), (9, 6)]
    )
    log_densities, results = w.log_softmax(1).where(w > -1, -torch.inf), []
    for dtype in (torch.float32, torch.float64):
        leaf, parts = out.to(dtype).requires_grad_(), (x.to(dtype), w.softmax(1).to(dtype))
        likelihoods = head.compute_losses(leaf, *parts)
        tails = head.compute_losses(leaf, parts[0], 0 * parts[1], log_densities.to(dtype))
        tails = tails - head.compute_losses(leaf, parts[0], 0 * parts[1])
        gradients = [torch.autograd.grad(losses.sum(), leaf)[0] for losses in (likelihoods, tails)]
        results.append(
            [t.double() for t in (likelihoods, gradients[0], 100 * tails, 100 * gradients[1])]
        )
    assert_close(*results, rtol=1e-4, atol=2e-5)


def test_soap_without_rotation_matches_adam():
    from ccnn.training.soap import Soap

    actual, expected, x = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.randn(20, 3)
    expected.load_state_dict(actual.state_dict())
    soap, adam = Soap(actual, rotate=False), torch.optim.Adam(expected.parameters(), 0.01)
    for _ in range(30):
        for layer in (actual, expected):
            layer(x).sin().sum().backward()
        soap.prepare_step(0.01), soap.apply_gradients(), adam.step(), adam.zero_grad()
    assert_close(actual.weight, expected.weight)


def test_functional_is_accurate_on_grid_and_empirical_laws(fitted_double_well):
    problem, net = fitted_double_well
    psi = ccnn.fit_functional(
        ccnn.networks.quantile_functional, net, problem, effort=0.3, progress=False
    )
    scenarios = problem.sample(20, seed=0)
    for law in ccnn.solve(problem.sde, scenarios), ccnn.simulate(problem.sde, scenarios, seed=0):
        x = law.sample(8, seed=0)
        assert compute_relative_error(psi(x, law), ccnn.networks.quantile_functional(x, law)) < 0.03
    with pytest.raises(ccnn.OutOfRangeError, match=r"`x`.* is 100, outside"):
        psi(100.0, law)


def test_fit_functional_supports_custom_test_functions_and_vector_outputs(
    fitted_double_well, tmp_path
):
    def compute_powers(x):
        return torch.cat([x, x**2], -1)

    def V(x, mu):
        return torch.cat([x * mu.mean, x + mu.variance], -1)

    problem, net = fitted_double_well
    psi = ccnn.fit_functional(
        V, net, problem, effort=0.2, test_functions=compute_powers, progress=False
    )
    law = net(problem.sample(20, seed=0))
    x = law.sample(8, seed=0)
    assert compute_relative_error(psi(x, law), V(x, law)) < 0.01
    psi.save(tmp_path / "psi")
    assert torch.equal(
        ccnn.load(tmp_path / "psi", test_functions=compute_powers)(x, law), psi(x, law)
    )
    with pytest.raises(ValueError, match="test_functions="):
        ccnn.load(tmp_path / "psi")(x, law)
    with pytest.raises(ValueError, match="same functions"):
        ccnn.load(tmp_path / "psi", test_functions=torch.sin)(x, law)


def test_fit_with_paper_recipe_uses_its_settings():
    problem = ccnn.models.ou_2d()
    recipe = ccnn.networks.Recipe.paper(problem)
    short = replace(recipe, scenarios=1000, schedule=replace(recipe.schedule, epochs=60))
    net = fit_silently(problem, recipe=short)
    assert (net.head.components, net.head.full_covariance, len(net.history["step"])) == (
        6,
        False,
        61,
    )
    assert net.report["error"] < 0.1


def test_invalid_arguments_raise_with_hint(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(5, seed=0)
    for call, message in [
        (lambda: fit_silently(problem.sde), "Problem"),
        (lambda: fit_silently(problem, effort="best"), "accurate"),
        (lambda: fit_silently(problem, at=[1, 2]), '"all"'),
        (lambda: fit_silently(problem, recipe="unknown"), "paper"),
        (lambda: net(problem), "problem.sample"),
        (lambda: net(ccnn.models.ou_2d().sample(2)), "dimension"),
        (
            lambda: net(ccnn.Scenarios(scenarios.initial, scenarios.path, scenarios.grid + 1)),
            "Shift",
        ),
        (
            lambda: net(ccnn.Scenarios(ccnn.Uniform(-0.8, 0.8), scenarios.path, scenarios.grid)),
            "shape",
        ),
        (lambda: ccnn.fit_law(scenarios, torch.zeros(5, 1)), "also when N is 1"),
        (lambda: ccnn.fit_law(scenarios[:3], torch.zeros(1, 3, 1)), "at least 4"),
        (lambda: ccnn.fit_functional(lambda x, mu: x.sum(), net, problem), r"\(N, S\)"),
        (lambda: ccnn.fit_functional(lambda x, mu: x.log(), net, problem), "finite"),
        (lambda: ccnn.networks.Recipe(width=0), "width"),
        (lambda: ccnn.networks.fit_shards("directory"), "two shards"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
