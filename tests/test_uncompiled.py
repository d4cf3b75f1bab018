"""numba's loops give the same results as interpreted Python, which checks every index."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numba.core.dispatcher import Dispatcher
from torch.testing import assert_close

import ccnn
from ccnn.mdn.head import MixtureHead
from ccnn.simulators.gpu.deposition import diffuse_tensors_to_grid


def sample_normals(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run_grid_diffusion(min_node_count):
    x, w, scale = sample_normals(3, 3, 20).sigmoid()
    w[:, -2:] = 0
    pending_variance = (0.3 * scale**3 * torch.tensor([[1], [0.2], [0]])) ** 2
    rows = (
        x.sort().values,
        w / w.sum(1, keepdim=True),
        pending_variance,
        0.1 * pending_variance**1.5,
    )
    x, w, _ = diffuse_tensors_to_grid(rows, 0.9, min_node_count, 256)
    return (w * (9 * x).sin()).sum(1)


def compute_loss_and_gradient():
    head = MixtureHead(components=3, dim=1, full_covariance=False)
    out = sample_normals(4, head.output_size).requires_grad_()
    losses = head.compute_losses(
        out, sample_normals(4, 1, 5, seed=1), sample_normals(4, 5).softmax(1), sample_normals(4, 5)
    )
    return losses, *torch.autograd.grad(losses.sum(), out)


def make_empirical_laws(dim, weighted=False):
    for seed, count in enumerate((9, 7)):
        points = sample_normals(count, 2, dim, seed=seed).round(decimals=1)  # with duplicates
        yield ccnn.Empirical(points, sample_normals(count).exp() if weighted else None)


MIXTURE = ccnn.GaussianMixture([0.3, 0.7], [[-1.0], [2.0]], [[[0.2]], [[0.5]]])
CASES = {
    "grid diffusion": lambda: run_grid_diffusion(1),
    "dense grid diffusion": lambda: run_grid_diffusion(40),
    "likelihood": compute_loss_and_gradient,
    "mixture samples": lambda: MIXTURE.sample(30, seed=0),
    "barron in 1-D": lambda: ccnn.barron(*make_empirical_laws(1)),
    "weighted barron": lambda: ccnn.barron(*make_empirical_laws(1, weighted=True)),
    "barron in 2-D": lambda: ccnn.barron(*make_empirical_laws(2)),
}


@pytest.mark.parametrize("name", CASES)
def test_compiled_kernels_match_their_python_functions(name, monkeypatch):
    compiled, calls = CASES[name](), []

    def record_calls(function):
        return lambda *args: calls.append(function) or function(*args)

    for module in [m for key, m in sys.modules.items() if key.startswith("ccnn.")]:
        for key, value in list(vars(module).items()):
            # The random words rely on integers that wrap around, which Python's do not.
            if isinstance(value, Dispatcher) and value.__module__ != "ccnn.utils.rng":
                monkeypatch.setattr(module, key, record_calls(value.py_func))
    with np.errstate(all="ignore"):
        assert_close(CASES[name](), compiled, rtol=1e-4, atol=1e-5)
    assert calls


def compute_with_every_kernel():
    problem = ccnn.models.double_well()
    scenarios = problem.sample(2, seed=0)
    laws = ccnn.simulate(problem.sde, scenarios, 50, seed=0), ccnn.solve(problem.sde, scenarios)
    return [law.points for law in laws] + [case() for case in CASES.values()]


DISABLED_JIT_SCRIPT = """
import sys, numba, torch
sys.path.append(sys.argv[1])
from test_uncompiled import compute_with_every_kernel

torch.save(compute_with_every_kernel(), sys.argv[2])
assert numba.njit(compute_with_every_kernel) is compute_with_every_kernel

from ccnn.utils.jit import jit_kernel
import numpy as np
assert jit_kernel(lambda x: np.sort(x)[0])(np.array([2.0, 1.0])) == 1  # not in numba's disk cache
"""


def test_results_are_bitwise_equal_under_numba_disable_jit(tmp_path):
    expected, output_path = compute_with_every_kernel(), tmp_path / "results.pt"
    subprocess.run(
        [sys.executable, "-c", DISABLED_JIT_SCRIPT, Path(__file__).parent, output_path],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        check=True,
    )
    assert_close(torch.load(output_path), expected, rtol=0, atol=0)
