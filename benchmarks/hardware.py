"""What a GPU and more cores gain, and the traced kernel beside `torch.compile`."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ccnn
from benchmarks.timing import make_row, time_call
from ccnn import models
from ccnn.utils.cuda_graphs import CudaGraphRunner


def _bind_thread_count(call: Callable[[], Any], thread_count: int) -> Callable[[], Any]:
    def run_with_threads() -> Any:
        previous_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            return call()
        finally:
            torch.set_num_threads(previous_count)

    return run_with_threads


def measure_threads(device: str) -> Iterator[dict[str, Any]]:
    """Each power of two of threads, against one thread."""
    problem = models.double_well()
    scenarios = problem.sample(32_000, seed=0)
    calls = {
        "simulate": partial(ccnn.simulate, problem.sde, scenarios, 200, seed=0),
        "solve": partial(ccnn.solve, problem.sde, scenarios),
    }
    for name, call in calls.items():
        one_thread_seconds = time_call(_bind_thread_count(call, 1))
        for exponent in range(1, (os.cpu_count() or 1).bit_length()):
            yield dict(
                operation=f"{name} double_well, {2**exponent} threads",
                size=f"{len(scenarios):,}",
                seconds=time_call(_bind_thread_count(call, 2**exponent)),
                peer="one thread",
                peer_seconds=one_thread_seconds,
            )


def make_compiled_call(
    problem: ccnn.Problem, scenarios: ccnn.Scenarios, count: int
) -> Callable[[], Any]:
    """Compiled Euler steps of a 1-D equation with constant noises, on a GPU as one CUDA graph."""
    sde, h = problem.sde, problem.horizon / problem.steps
    shifts = (scenarios.path.diff(dim=1) * sde.sigma0).transpose(0, 1).contiguous()

    @torch.compile(dynamic=False)
    def take_step(x: Tensor, shift: Tensor) -> Tensor:
        mu = ccnn.Empirical._from_tensors(points=x.T[..., None], _weights=None)
        drift = sde.drift(None, mu.points, mu)[..., 0].T
        return x + h * drift + sde.sigma * h**0.5 * torch.randn_like(x) + shift

    def take_steps(x: Tensor) -> Tensor:
        for shift in shifts:
            x = take_step(x, shift.clone())
        return x

    start = scenarios.initial.sample(count, seed=0)[..., 0].T.contiguous()
    call = partial(CudaGraphRunner(take_steps), start)
    for _ in range(4):  # compiles, and then captures the graph
        call()
    return call


def measure_compiler(device: str) -> Iterator[dict[str, Any]]:
    """The traced kernel against `torch.compile`."""
    problem = models.double_well()
    large_sizes = [(400, 2000)] if device == "cpu" else [(4000, 2000), (100_000, 200)]
    for count, particle_count in ((100, 200), (4000, 200), *large_sizes):
        scenarios = problem.sample(count, seed=0, device=device)
        yield make_row(
            "simulate double_well, euler",
            f"{count:,} x {particle_count:,}",
            partial(ccnn.simulate, problem.sde, scenarios, particle_count, "euler", seed=0),
            "torch.compile",
            make_compiled_call(problem, scenarios, particle_count),
        )


def measure_device(device: str) -> Iterator[dict[str, Any]]:
    """The calls on `device`, against two CPU threads."""
    problem, neurons = models.double_well(), models.fitzhugh_nagumo()
    scenarios = problem.sample(100_000, seed=0)
    cases = {
        ("solve double_well", "100,000"): partial(ccnn.solve, problem.sde, scenarios),
        ("fit double_well", "default"): partial(ccnn.fit, problem, progress=False),
        ("fit fitzhugh_nagumo", "default"): partial(ccnn.fit, neurons, progress=False),
    }
    for names, call in cases.items():
        peer_call = _bind_thread_count(call, 2)
        yield make_row(*names, partial(call, device=device), "two threads", peer_call)
