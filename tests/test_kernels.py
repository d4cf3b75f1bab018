"""The Triton kernels against the CPU's code: on a GPU, or else in Triton's interpreter."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import erf
from torch.testing import assert_close

import ccnn
from ccnn.simulators import simulator
from ccnn.simulators.fusion import backend
from ccnn.simulators.gpu import deposition
from ccnn.simulators.gpu.deposition import diffuse_tensors_to_grid
from ccnn.simulators.stepping.advection import replace_points
from ccnn.utils import cuda, rng
from ccnn.utils.rng import derive_seed, sample_normals

tl = pytest.importorskip("triton.language")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEMES = ["splitting", "euler", "tamed_euler", "heun"]
MATH_FUNCTIONS = {"erf": erf, "rsqrt": lambda x: x**-0.5, "fast_logf": np.log}
MATH_FUNCTIONS |= {"fast_sinf": np.sin, "fast_cosf": np.cos}


def wrap_for_interpreter(function):
    """The interpreter has no maths library, so NumPy stands in."""
    from triton.runtime.interpreter import TensorHandle

    def call(*args):
        widest = max(args, key=lambda a: len(a.shape))
        values = function(*(a.handle.data for a in args)).astype(widest.handle.data.dtype)
        return tl.tensor(TensorHandle(values, widest.dtype), widest.type)

    return call


@contextmanager
def enable_kernels():
    """Use the kernels, and list the calls that ran fused."""
    from triton.language.extra import libdevice

    fused, select_kernel = [], backend.FusedBackend.select_kernel

    def record_selection(*args):
        kernel = select_kernel(*args)
        fused.append(kernel is not None)
        return kernel

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(backend.FusedBackend, "select_kernel", record_selection)
        if DEVICE == "cpu":
            patch.setattr(cuda, "TRITON_DEVICE_TYPES", {"cpu"})
            for name in dir(libdevice):
                if name in MATH_FUNCTIONS or isinstance(getattr(np, name, None), np.ufunc):
                    function = MATH_FUNCTIONS.get(name) or getattr(np, name)
                    patch.setattr(libdevice, name, wrap_for_interpreter(function))
        yield fused


def assert_backends_agree(sde, scenarios, *args, fuses=True, tolerance=2e-4, **kwargs):
    run = partial(ccnn.simulate, sde, scenarios, *args, seed=0, **kwargs)
    with enable_kernels() as fused:
        actual = run(device=DEVICE)
    assert set(fused or [False]) == {fuses}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator, "MIN_FUSED_UPDATE_COUNT", np.inf)
        expected = run()
    assert_close(actual.points.cpu(), expected.points, atol=tolerance, rtol=tolerance)


def sample_scenarios(sde, steps=3, count=1, std=0.5, dtype=torch.float32):
    start = ccnn.Gaussian(torch.full((sde.dim,), 0.3), std=std)
    return ccnn.Problem(sde, start, 0.5, steps).sample(count, seed=0, dtype=dtype)


@pytest.mark.parametrize(("first", "shape"), [(0, (3, 1000)), (10**10 + 1, (5, 77)), (3, (1, 67))])
def test_gpu_normals_match_the_cpu_stream(first, shape):
    with enable_kernels():
        actual = sample_normals(derive_seed(1), 9, first, shape, torch.zeros((), device=DEVICE))
        assert cuda.passes_self_test(rng._gpu_stream_matches_cpu, actual.device)
    assert_close(
        actual.cpu(),
        sample_normals(derive_seed(1), 9, first, shape, torch.zeros(())),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fused_schemes_match_torch_on_a_custom_equation(scheme):
    def drift(t, x, mu):
        pull = torch.where(x > 0, -x, -2 * x).clamp(-3, 3) + (mu.variance * t).tanh()
        return pull + mu.expect(torch.sin).flip(-1) - x.abs() ** 1.5 * x.sign()

    sigma = ccnn.Diagonal(lambda t, x, mu: 0.3 + 0.1 * (x - mu.mean).sigmoid())
    sde = ccnn.MeanFieldSDE(drift, sigma, lambda t, x, mu: 0.2 * x.cos()[..., None], dim=2)
    uneven = sample_scenarios(sde, 10, 1 if scheme == "splitting" else 2).regrid(
        [0, 0.1, 0.15, 0.4, 0.5]
    )
    assert_backends_agree(sde, uneven, 70, scheme, at=[0.5, 0.222])


@pytest.mark.parametrize("scheme", ["splitting", "euler"])
def test_fused_schemes_read_each_scenarios_parameters(scheme):
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, rate: rate * (mu.mean - x),
        lambda t, x, mu, volatility: volatility,
        0.2,
        parameters={"rate": 1, "volatility": 0.3},
    )
    scenarios = sample_scenarios(sde, 10, count=2)
    values = {"rate": [0.2, 0.9], "volatility": [0.5, 0.2]}
    assert_backends_agree(sde, scenarios.replace(parameters=values), 20, scheme, at=0.1)


def test_fused_advection_reads_the_survival_probability():
    def drift(t, x, mu):
        return mu.mean - x - 3 * (1 - mu.survival_probability[:, None])

    sde = ccnn.MeanFieldSDE(drift, 0.5, 0.2, lower=ccnn.Absorbing(-1), killing_rate=1.0)
    assert_backends_agree(sde, sample_scenarios(sde, 10, std=0.3), 20, at=0.05)


def drift_by_columns(t, x, mu):
    out = torch.zeros_like(x)
    out[..., 0] = x[..., 1] - x.sum(0)[..., 0] / len(x)
    out[..., 1] -= x.norm(dim=-1).masked_fill((x > 0).all(-1) & ~(t > 9), 0.1)
    return out


def drift_by_matrices(t, x, mu):
    layer = torch.nn.functional.linear(x, x.new_tensor([[1, 2], [3, 4]]), x.new_tensor([5, -6]))
    return (mu.covariance @ layer.tanh()[..., None])[..., [1, 0], 0] * mu.std


def drift_by_pairs(t, x, mu):
    first = ccnn.pairwise(lambda x, y: (y - x).sin() * t, x, mu)
    return first + ccnn.attraction(lambda r2: (-r2).exp(), first, replace_points(mu, first))


@pytest.mark.parametrize("drift", [drift_by_columns, drift_by_matrices, drift_by_pairs])
@pytest.mark.slow
def test_tracer_supports_columns_matrices_and_pairs(drift):
    sde = ccnn.MeanFieldSDE(drift, [[0.3, 0, 0.1], [0.1, 0.2, 0]], dim=2)
    assert_backends_agree(sde, sample_scenarios(sde, count=2, dtype=torch.float64), 12, "euler")


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x, mu: mu.cdf(x),
        lambda t, x, mu: -x if t < 0.45 else x,
        lambda t, x, mu: -x.sum(0),
        lambda t, x, mu: x.flip(0),
        lambda t, x, mu: x[:1] - x,
        lambda t, x, mu: np.sin(x.cpu().numpy()),
        lambda t, x, mu: (3 * x).long(),
        lambda t, x, mu: x.amax(0) - x,
        lambda t, x, mu: torch.vmap(torch.func.grad(torch.cos))(x.flatten()).view_as(x),
    ],
)
def test_untraceable_drift_falls_back_to_torch(drift):
    sde = ccnn.MeanFieldSDE(drift, 0.3, 0.2)
    assert_backends_agree(sde, sample_scenarios(sde, std=0), 12, "euler", fuses=False)


def test_cached_kernel_follows_changed_constants():
    strike, settings = torch.tensor(5.0), {"rate": 1.5}
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (x - strike).relu() * settings["rate"], 0.3)
    scenarios = sample_scenarios(sde, std=9)
    for change in (lambda: None, lambda: strike.add_(2), lambda: settings.update(rate=-1.5)):
        change()
        assert_backends_agree(sde, scenarios, 40, "euler")


@pytest.mark.parametrize("quiet", [False, True])
def test_stiff_steps_are_halved(quiet):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -(x**3), 0.1, 0.3)
    assert_backends_agree(sde, sample_scenarios(sde, std=2.5, dtype=torch.float64), 16, quiet=quiet)


@pytest.mark.parametrize("scheme", ["splitting", "euler"])
def test_fused_blow_up_error_gives_the_time(scheme):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (0.46 - t).sqrt(), 0.1)
    with enable_kernels() as fused, pytest.raises(ccnn.BlowUpError, match=r"t = 0\.(4[5-9]|5 )"):
        ccnn.simulate(sde, sample_scenarios(sde, 20), 8, scheme, device=DEVICE)
    assert any(fused)


def test_fused_solver_matches_torch():
    def drift(t, x, mu):
        return mu.mean - x**3

    sde = ccnn.MeanFieldSDE(drift, lambda t, x, mu: 0.4 + 0.1 * x.sin(), 0.3)
    run = partial(ccnn.solve, sde, sample_scenarios(sde, 10), [0.123, 0.5], tolerance=0.02)
    with enable_kernels() as fused:
        actual = run(device=DEVICE)
    assert set(fused) == {True}
    levels = [0.01, 0.4, 0.9]
    assert_close(actual.quantile(levels).cpu(), run().quantile(levels), atol=1e-4, rtol=0)


def test_fused_solver_takes_pairs_and_expectations():
    def drift(t, x, mu):
        return ccnn.pairwise(lambda x, y: (y - x).sin(), x, mu) + mu.expect(torch.cos)

    sde = ccnn.MeanFieldSDE(drift, 0.6, 0.3)
    run = partial(ccnn.solve, sde, sample_scenarios(sde, 10, std=0.2), 0.1, tolerance=0.02)
    with enable_kernels() as fused:
        actual = run(device=DEVICE)
    assert set(fused) == {True}
    assert_close(actual.quantile([0.1, 0.6]).cpu(), run().quantile([0.1, 0.6]), atol=1e-4, rtol=0)


def test_solver_runs_in_torch_for_a_discontinuous_integrand():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.expect(lambda y: y > 2), 2.0)
    with enable_kernels() as fused:
        ccnn.solve(sde, sample_scenarios(sde, std=0), 0.1, tolerance=0.05, device=DEVICE)
    assert set(fused) == {False}


@pytest.mark.parametrize("min_count", [1, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gpu_deposition_matches_the_cpu(min_count, dtype):
    x, w, size = torch.rand(
        3, 5, 150, generator=torch.Generator().manual_seed(min_count), dtype=dtype
    )
    scales = torch.tensor([[1], [0.1], [0.01], [1e-6], [0]])  # the last two cannot spread
    variance = (0.2 * size * scales) ** 2
    rows = x.sort().values, w / w.sum(1, keepdim=True), variance, 0.1 * variance**1.5
    with enable_kernels():
        actual = [
            t.cpu()
            for t in diffuse_tensors_to_grid([t.to(DEVICE) for t in rows], 0.9, min_count, 1024)
        ]
        assert cuda.passes_self_test(
            deposition._gpu_diffusion_matches_cpu, rows[0].to(DEVICE).device
        )
    expected = diffuse_tensors_to_grid(rows, 0.9, min_count, 1024)
    for f in (lambda x: x, torch.square, lambda x: (20 * x).sin()):
        assert_close(*((w * f(x)).sum(1) for x, w, _ in (actual, expected)), atol=2e-5, rtol=0)
    assert_close(actual[2].amax(1), expected[2].amax(1))


@pytest.mark.parametrize("fault", ["no compiler", "wrong answers"])
def test_broken_kernels_fall_back_to_torch_and_log_the_reason(fault, monkeypatch, caplog):
    caplog.set_level("INFO", "ccnn")
    compiled = cuda._compile_kernel.__wrapped__

    def compile_broken(source):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler.")
        return compiled(
            source.replace("normals(key,", "normals(key + 1,").replace("-0.5 *", "-0.3 *")
        )

    monkeypatch.setattr(cuda, "_compile_kernel", compile_broken)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - 1.2345 * x, 0.4, 0.3)
    scenarios, solve = sample_scenarios(sde), partial(ccnn.solve, sde, tolerance=0.05)
    try:
        cuda.passes_self_test.cache_clear(), backend._get_kernel_cache.cache_clear()
        assert_backends_agree(sde, scenarios, 100, "euler", fuses=False)
        with enable_kernels():
            law = solve(scenarios, device=DEVICE)
    finally:
        cuda.passes_self_test.cache_clear(), backend._get_kernel_cache.cache_clear()
    assert_close(law.variance.cpu(), solve(scenarios).variance)
    assert ("C compiler" if fault == "no compiler" else "failed its self-test") in caplog.text
