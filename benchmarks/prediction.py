"""Features and trained networks, and how the time grows with the input size."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import ccnn
from benchmarks.timing import make_row

SIZES = (100, 10_000, 100_000)


def measure_cases(device: str) -> Iterator[dict[str, Any]]:
    """Yield the timings of prediction, of `fit_functional` and of operations on mixtures."""
    problem = ccnn.models.double_well()
    net = ccnn.fit(problem, device=device, progress=False)
    for count in (1, *SIZES):
        scenarios = problem.sample(count, seed=1, device=device)
        particles = (
            partial(ccnn.simulate, problem.sde, scenarios, 2000) if count <= 10_000 else None
        )
        peer_name = "simulate, 2,000 particles" if particles else ""
        yield make_row("predict laws", f"{count:,}", partial(net, scenarios), peer_name, particles)
    scenarios = problem.sample(1000, seed=1, device=device)
    solve = partial(ccnn.solve, problem.sde, scenarios)
    score = partial(ccnn.wasserstein, net(scenarios), solve())
    yield make_row("W2 from the solved laws", "1,000", score, "solve", solve)
    psi = ccnn.fit_functional(ccnn.networks.quantile_functional, net, problem, progress=False)
    train = partial(
        ccnn.fit_functional, ccnn.networks.moment_functional, net, problem, progress=False
    )
    yield make_row("fit_functional", "default", train)
    for count in SIZES:
        law = net(scenarios := problem.sample(count, seed=1, device=device))
        x = law.sample(16, seed=0)
        direct = partial(ccnn.networks.quantile_functional, x, law)
        yield make_row(
            "predict a functional", f"{count:,} x 16", partial(psi, x, law), "V itself", direct
        )
        quantiles = partial(law.quantile, [0.05, 0.5, 0.95])
        predict = partial(net, scenarios)
        yield make_row("mixture quantiles", f"{count:,} x 3", quantiles, "predict laws", predict)
        if device == "cpu":
            yield from _measure_with_peers(law, x)


def _measure_with_peers(law: ccnn.GaussianMixture, x: torch.Tensor) -> Iterator[dict[str, Any]]:
    """Yield the timings of mixtures against zuko, and of signatures against pysiglib."""
    import pysiglib
    import zuko

    normals = torch.distributions.MultivariateNormal(
        law.means, law.covariances, validate_args=False
    )
    mixture = zuko.distributions.Mixture(normals, law.weights.log())
    size = f"{len(law):,} x 16"
    yield make_row(
        "mixture log_prob", size, partial(law.log_prob, x), "zuko", partial(mixture.log_prob, x)
    )
    yield make_row(
        "mixture sample", size, partial(law.sample, 16), "zuko", partial(mixture.sample, (16,))
    )
    path = torch.randn(len(law), 201, 2).cumsum(1)
    peer_call = partial(pysiglib.sig, path, 3, n_jobs=torch.get_num_threads())
    yield make_row(
        "signature, depth 3",
        f"{len(law):,} x 201",
        partial(ccnn.signature, path, 3),
        "pysiglib",
        peer_call,
    )


def measure_growth(device: str) -> Iterator[dict[str, Any]]:
    """Yield timings whose peer is the same call on an input a tenth of the size."""
    problem = ccnn.models.ou_gaussian()

    def make_call(function: Any, count: int = 2000, steps: int = 100, **options: Any) -> Any:
        refined = ccnn.Problem(problem.sde, problem.initial, 1, steps)
        return partial(
            function, problem.sde, refined.sample(count, seed=0, device=device), **options
        )

    simulate = partial(make_call, ccnn.simulate, particles=200)
    for axis, options in (
        ("scenarios", dict(count=20_000)),
        ("particles", dict(particles=2000)),
        ("steps", dict(steps=1000)),
    ):
        yield make_row(
            "simulate ou_gaussian", f"10 x the {axis}", simulate(**options), "a tenth", simulate()
        )
    solve = partial(make_call, ccnn.solve, count=1024)
    for axis, options in (("scenarios", dict(count=10_240)), ("steps", dict(steps=1000))):
        yield make_row(
            "solve ou_gaussian", f"10 x the {axis}", solve(**options), "a tenth", solve()
        )
    large_call = simulate(count=10**6, steps=10, scheme="euler")
    yield make_row("simulate ou_gaussian, 10 steps", "1,000,000 x 200", large_call)


def measure_start_up(device: str) -> Iterator[dict[str, Any]]:
    """Yield a new process's times to import and to fit, with and without numba's cache."""

    def time_script(code: str, cache: str) -> float:
        timed_script = (
            f"import time, torch; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", timed_script], env=environment))

    fit_script = "import ccnn; ccnn.fit(ccnn.models.double_well(), effort=0.02, progress=False)"
    with tempfile.TemporaryDirectory() as cache:
        yield dict(operation="import ccnn", size="", seconds=time_script("import ccnn", cache))
        yield dict(
            operation="first tiny fit", size="compiling", seconds=time_script(fit_script, cache)
        )
        yield dict(
            operation="first tiny fit", size="cached", seconds=time_script(fit_script, cache)
        )
