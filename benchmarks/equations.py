"""Equations that release 0.2.0 can also build, and a script that times their default `fit`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import ccnn

RELEASE_VARIABLE = "CCNN_RELEASE"  # the directory of a checkout of 0.2.0, to compare with
WARM_UP_EFFORT = 0.01


def make_double_well() -> ccnn.Problem:
    """Return the README's problem."""
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3 + 0.25 * (mu.mean - x), 0.5, 0.25)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.6)), 2.0, 200)


def make_fitzhugh_nagumo() -> ccnn.Problem:
    """Return `ccnn.models.fitzhugh_nagumo()`, on which the planar recipe was tuned."""

    def compute_drift(t: Tensor, x: Tensor, mu: ccnn.Law) -> Tensor:
        v, w = x.unbind(-1)
        voltage_drift = v - v**3 / 3 - w + 0.5 + 0.5 * (mu.mean[..., 0] - v)
        return torch.stack([voltage_drift, 0.3 * (v + 0.7 - 0.8 * w)], -1)

    sde = ccnn.MeanFieldSDE(compute_drift, [[0.5], [0.0]], [[0.3], [0.0]], dim=2)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.2, 0.4)), 3.0, 150)


def make_planar_wells() -> ccnn.Problem:
    """Return a double well that drives a second coordinate; the planar recipe was tuned on it."""

    def compute_drift(t: Tensor, x: Tensor, mu: ccnn.Law) -> Tensor:
        (a, b), (mean_a, mean_b) = x.unbind(-1), mu.mean.unbind(-1)
        first = a - a**3 + 0.4 * b + 0.25 * (mean_a - a)
        return torch.stack([first, a * a / 2 - b - 0.3 * mean_b], -1)

    noises = ccnn.Diagonal([0.5, 0.4]), ccnn.Diagonal([0.25, 0.2])
    sde = ccnn.MeanFieldSDE(compute_drift, *noises, dim=2)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.5)), 1.5, 150)


def make_duffing() -> ccnn.Problem:
    """Return damped particles in a double well, with noise on the velocity alone."""

    def compute_drift(t: Tensor, x: Tensor, mu: ccnn.Law) -> Tensor:
        q, p = x.unbind(-1)
        return torch.stack([p, q - q**3 - p + 0.5 * (mu.mean[..., 0] - q)], -1)

    sde = ccnn.MeanFieldSDE(compute_drift, [[0.0], [0.6]], [[0.0], [0.3]], dim=2)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.5, 0.5), (0.2, 0.4)), 2.0, 100)


def make_stochastic_volatility() -> ccnn.Problem:
    """Return a log price and its log volatility, with a correlation of -0.6."""

    def compute_drift(t: Tensor, x: Tensor, mu: ccnn.Law) -> Tensor:
        return torch.stack([0.5 * (mu.mean[..., 0] - x[..., 0]), -x[..., 1]], -1)

    def compute_sigma(t: Tensor, x: Tensor, mu: ccnn.Law) -> Tensor:
        volatility = 0.3 * x[..., 1, None, None].exp()
        return volatility * x.new_tensor([[1, 0], [0, 0]]) + x.new_tensor([[0, 0], [-0.24, 0.32]])

    sde = ccnn.MeanFieldSDE(compute_drift, compute_sigma, ccnn.Diagonal([0.2, 0.2]), dim=2)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.15, 0.3)), 1.0, 100)


def make_ring(drift: Callable[..., Tensor], dim: int) -> ccnn.Problem:
    """Return `dim` coordinates under one common noise."""
    sde = ccnn.MeanFieldSDE(drift, 0.5, [[0.25]] * dim, dim=dim)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.5)), 1.0, 100)


def make_linear(dim: int) -> ccnn.Problem:
    """Return reversion to the mean under three common noises."""
    phases = (torch.arange(dim)[:, None] + 0.5) * torch.arange(3) * torch.pi / dim
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - x, 0.4, 0.3 * phases.cos(), dim=dim)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-1, 1), (0.2, 0.6)), 1.0, 100)


PROBLEMS: dict[str, Callable[[], ccnn.Problem]] = {
    "double well": make_double_well,
    "FitzHugh-Nagumo": make_fitzhugh_nagumo,
    "planar wells": make_planar_wells,
    "Duffing": make_duffing,
    "stochastic volatility": make_stochastic_volatility,
    "3-D inhibition": partial(
        make_ring, lambda t, x, mu: 0.5 * mu.mean - x - 1.5 * (2 * x.roll(1, -1)).tanh(), 3
    ),
    "4-D wells": partial(
        make_ring, lambda t, x, mu: x - x**3 + 0.3 * (x.roll(1, -1) - x) + 0.25 * (mu.mean - x), 4
    ),
    "5-D Lorenz-96": partial(
        make_ring,
        lambda t, x, mu: (x.roll(-1, -1) - x.roll(2, -1)) * x.roll(1, -1) - x + 0.5 * mu.mean + 0.5,
        5,
    ),
    "20-D linear": partial(make_linear, 20),
    "50-D linear": partial(make_linear, 50),
}


def time_fit(name: str, seed: int = 0) -> tuple[ccnn.LawNet, float]:
    """Return the default fit of a problem and its CPU seconds on one thread, after a warm-up."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        ccnn.fit(PROBLEMS[name](), effort=WARM_UP_EFFORT, progress=False)
        start = time.process_time()
        return ccnn.fit(PROBLEMS[name](), seed, progress=False), time.process_time() - start
    finally:
        torch.set_num_threads(thread_count)


def time_release_fit(name: str) -> tuple[ccnn.LawNet, float] | None:
    """Return `time_fit(name)` as run by the release, or None if `RELEASE_VARIABLE` is unset."""
    if RELEASE_VARIABLE not in os.environ:
        return None
    environment = os.environ | {"PYTHONPATH": os.environ[RELEASE_VARIABLE]}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "net.ccnn"
        seconds = subprocess.check_output([sys.executable, __file__, name, path], env=environment)
        return ccnn.load(path), float(seconds)


if __name__ == "__main__":
    net, seconds = time_fit(sys.argv[1])
    net.save(sys.argv[2])
    print(seconds)
