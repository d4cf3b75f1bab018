"""A GPU gives the CPU's results and keeps them on the device.

Without CUDA these are skipped here, and `test_device_neutral.py` runs them on a fake device.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import ccnn
from ccnn.utils.cuda_graphs import CudaGraphRunner

if (DEVICE := os.environ.get("TEST_DEVICE", "cuda")) == "fake_device":
    import fake_device
else:
    pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def assert_device_close(gpu, cpu, tolerance):
    assert gpu.device.type == DEVICE
    assert_close(gpu.cpu(), cpu, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("scheme", "particles"), [("splitting", 300), ("euler", 1500)])
@pytest.mark.parametrize(
    "name", ["double_well", "multiplicative", "ou_10d", "kuramoto", "cucker_smale", "burgers"]
)
def test_simulate_matches_the_cpu(name, scheme, particles):
    problem = getattr(ccnn.models, name)()
    run = partial(ccnn.simulate, problem.sde, problem.sample(6, seed=0), particles, scheme, seed=0)
    assert_device_close(run(at=[0.333, 1], device=DEVICE).points, run(at=[0.333, 1]).points, 5e-3)


@pytest.mark.parametrize("name", ["double_well", "multiplicative", "burgers", "ou_uniform"])
def test_solve_matches_the_cpu(name):
    problem = getattr(ccnn.models, name)()
    scenarios, levels = problem.sample(6, seed=0), [0.01, 0.4, 0.9]
    gpu = ccnn.solve(problem.sde, scenarios, device=DEVICE)
    assert_device_close(
        gpu.quantile(levels), ccnn.solve(problem.sde, scenarios).quantile(levels), 1e-4
    )


@pytest.mark.parametrize("name", ["credit_portfolio", "default_intensities"])
def test_boundaries_killing_and_factors_match_the_cpu(name):
    problem = getattr(ccnn.models, name)()
    scenarios = problem.sample(2, seed=0).coarsen(5)
    solve = partial(ccnn.solve, problem.sde, scenarios, 0.21, tolerance=5e-3)
    for run in (solve, partial(ccnn.simulate, problem.sde, scenarios, 50, at=0.21, seed=0)):
        gpu, cpu = run(device=DEVICE), run()
        assert_device_close(gpu.survival_probability, cpu.survival_probability, 1e-4)
        assert_device_close(gpu.mean, cpu.mean, 1e-3)
        for key, values in cpu.factors.items():
            assert_device_close(gpu.factors[key], values, 1e-4)


def test_features_match_the_cpu():
    scenarios = ccnn.models.ou_10d().sample(5, seed=0)
    gpu = scenarios.to(DEVICE)
    assert_device_close(ccnn.signature(gpu.path, 3), ccnn.signature(scenarios.path, 3), 1e-4)
    assert_device_close(
        ccnn.features.legendre(gpu.path, gpu.times, 8),
        ccnn.features.legendre(scenarios.path, scenarios.times, 8),
        1e-4,
    )
    assert_device_close(
        ccnn.features.fourier_moments(gpu.initial, torch.eye(10)),
        ccnn.features.fourier_moments(scenarios.initial, torch.eye(10)),
        1e-5,
    )


@pytest.mark.skipif(DEVICE != "cuda", reason="too slow without a GPU")
@pytest.mark.parametrize(("name", "bound"), [("double_well", 0.0015), ("ou_2d", 0.00064)])
def test_both_networks_train_to_their_error_bounds(name, bound, tmp_path):
    problem = getattr(ccnn.models, name)()
    net = ccnn.fit(problem, device=DEVICE, progress=False)
    assert net.report["error"] < bound
    psi = ccnn.fit_functional(ccnn.networks.moment_functional, net, problem, progress=False)
    assert psi.report["error"] < 0.002
    ccnn.networks.ConditionalNet(net, psi).save(tmp_path / "both")
    scenarios, x = problem.sample(4, seed=1), torch.zeros(4, problem.sde.dim)
    assert_device_close(
        psi(x, net(scenarios.to(DEVICE))), ccnn.load(tmp_path / "both")(x, scenarios), 1e-4
    )


@pytest.fixture
def check_graph_capturable(monkeypatch):
    """Fail where a training step could not be a CUDA graph. A GPU says so by itself."""
    call = CudaGraphRunner.__call__

    def watched(self, x):
        before = fake_device.synchronisations.copy()
        result = call(self, x)
        assert self.calls[x.shape] <= 3 or fake_device.synchronisations == before
        return result

    if DEVICE == "fake_device":
        monkeypatch.setattr(CudaGraphRunner, "__call__", watched)


@pytest.mark.parametrize(
    "kind", ["line", "any time", "space", "paper", pytest.param("plane", marks=pytest.mark.slow)]
)
def test_trained_networks_match_their_saved_cpu_copies(kind, check_graph_capturable, tmp_path):
    dim = {"plane": 2, "space": 3}.get(kind, 1)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (mu.mean - x).sin() - x**3, 0.4, 0.3, dim=dim)
    problem = ccnn.Problem(sde, ccnn.Gaussian(torch.zeros(dim), std=0.4), 0.5, 20)
    paper = ccnn.networks.Recipe.paper(problem)
    options = {
        "any time": {"effort": 0.005, "at": "all"},
        "paper": {
            "recipe": replace(paper, scenarios=300, schedule=replace(paper.schedule, epochs=6))
        },
    }.get(kind, {"effort": 0.02})
    net = ccnn.fit(problem, device=DEVICE, progress=False, **options)
    V, scenarios = ccnn.networks.moment_functional, problem.sample(4, seed=1)
    psi = ccnn.fit_functional(V, net, problem, effort=0.01, progress=False)
    ccnn.networks.ConditionalNet(net, psi).save(tmp_path / "both")
    net.save(tmp_path / "net")
    there, here, x = scenarios.to(DEVICE), ccnn.load(tmp_path / "net"), torch.zeros(4, dim)
    assert_device_close(psi(x, net(there)), ccnn.load(tmp_path / "both")(x, scenarios), 1e-4)
    gpu, cpu = (
        ccnn.sensitivities(*pair, lambda law: ccnn.expected_shortfall(law)[:, 0])
        for pair in ((net, there), (here, scenarios))
    )
    assert_device_close(gpu.increments, cpu.increments, 1e-4)
    gpu, cpu = (ccnn.validate(each, problem, count=2) for each in (net, here))
    assert_device_close(gpu.errors, cpu.errors, 2e-3)


@pytest.mark.parametrize("dim", [1, 2, 5])
@pytest.mark.parametrize("name", ["sliced_wasserstein", "mmd", "barron", "flow_ipm"])
def test_metrics_match_the_cpu(name, dim):
    metric = getattr(ccnn, name)
    a = ccnn.Gaussian(torch.zeros(3, dim), std=1).sample(60, seed=0)
    for b in (ccnn.Empirical(1.5 * a.flip(0)[:40]), ccnn.Gaussian(torch.zeros(3, dim), std=0.5)):
        assert_device_close(metric(a.to(DEVICE), b.to(DEVICE)), metric(a, b), 5e-3)


def make_laws():
    nodes = torch.linspace(-6, 6, 80)
    return {
        "empirical": ccnn.Empirical(nodes.sin(), nodes.cos() + 1.5),
        "mixture": ccnn.GaussianMixture([0.6, 0.4], [[-1.0], [1.0]], [[[0.2]], [[0.1]]]),
        "box": ccnn.Uniform(-1.0, 2.0),
        "grid": ccnn.GridLaw(nodes, (-nodes.square() / 2).exp()),
    }


@pytest.mark.parametrize("name", list(make_laws()))
def test_univariate_laws_match_the_cpu(name):
    def figures(device):
        law, others = (
            make_laws()[name].to(device),
            [other.to(device) for other in make_laws().values()],
        )
        yield law.expect(lambda x: x > 0.3)
        yield ccnn.expected_shortfall(law, 0.9)
        yield law.sample(5, seed=0)
        for other in others:
            yield from (ccnn.wasserstein(law, other, p) for p in (1, 2, 3))
            yield from (ccnn.kolmogorov(law, other), ccnn.barron(law, other))

    for gpu, cpu in zip(figures(DEVICE), figures("cpu")):
        assert_device_close(gpu, cpu, 1e-3)


def test_bivariate_laws_match_the_cpu():
    def figures(device):
        mean = torch.zeros(2, device=device, requires_grad=True)
        law, box = ccnn.Gaussian(mean, cov=[[1, 0.5], [0.5, 1]]), ccnn.Uniform([0, 0], [1, 2])
        yield torch.autograd.grad(law.expect(lambda x: x.sum(-1) > 0.5), mean)[0]
        yield ccnn.mmd(law, box.sample(50, seed=0).to(device), ccnn.metrics.ArcCosineKernel())
        yield ccnn.sliced_wasserstein(law, box.to(device))
        yield ccnn.Gaussian(mean, cov=torch.ones(2, 2)).sample(4000, seed=0).var(0)

    for gpu, cpu in zip(figures(DEVICE), figures("cpu")):
        assert_device_close(gpu, cpu, 5e-3)


def test_solve_in_the_plane_matches_the_cpu():
    noise = ccnn.Diagonal(lambda t, x, mu: 0.3 + 0.1 * x.sin())
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - x**3, noise, 0.2, dim=2)
    scenarios = ccnn.Problem(sde, ccnn.Gaussian([0, 1], std=0.3), 1, 10).sample(2, seed=0)
    gpu, cpu = (ccnn.solve(sde, scenarios, tolerance=5e-3, device=d) for d in (DEVICE, "cpu"))
    assert_device_close(gpu.quantile([0.1, 0.6]), cpu.quantile([0.1, 0.6]), 1e-3)
    assert_device_close(gpu.log_prob(gpu.mean), cpu.log_prob(cpu.mean), 1e-3)
    assert_device_close(gpu.sample(5, seed=0).median(0)[0], cpu.sample(5, seed=0).median(0)[0], 0.1)
    assert_device_close(gpu.expect(torch.relu), cpu.expect(torch.relu), 2e-3)


def test_fit_with_a_barrier_factors_and_parameters_stays_on_the_device():
    model = ccnn.models.credit_portfolio()
    ranges = {"contagion": (0, 1)}
    problem = ccnn.Problem(model.sde, model.initial, 1, steps=5, parameter_ranges=ranges)
    net = ccnn.fit(problem, effort=0.001, device=DEVICE, progress=False)
    scenarios = problem.sample(4, seed=1)
    gpu = net(scenarios.to(DEVICE), extrapolate=True)
    cpu = net.to("cpu")(scenarios, extrapolate=True)
    assert_device_close(gpu.survival_probability, cpu.survival_probability, 1e-4)
    assert_device_close(gpu.quantile(0.1), cpu.quantile(0.1), 1e-4)
