"""A call that runs in chunks gives the unchunked result, with a backward pass that is linear."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ccnn
from ccnn.features.encoder import Encoder
from ccnn.features.fourier import LawFeatures

CHUNK_CONSTANTS = [
    "ccnn.laws.base.CPU_CHUNK_ELEMENTS",
    "ccnn.laws.empirical.CPU_CHUNK_ELEMENTS",
    "ccnn.laws.interaction._CPU_TILE_ELEMENTS",
    "ccnn.laws.numerics.mixture_quantiles._CPU_CHUNK_ELEMENTS",
    "ccnn.features.encoder.CPU_CHUNK_SIZE",
    "ccnn.features.signatures._CPU_CHUNK_SIZE",
    "ccnn.metrics.batching.CPU_CHUNK_SIZE",
]


def set_chunk_sizes(patch, size):
    for name in CHUNK_CONSTANTS:
        patch.setattr(name, size)


class ElementCounter(TorchDispatchMode):
    """Counts the elements that torch's operations write."""

    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.element_count += result.numel()
        return result


def encode_paths(x):
    scenarios = ccnn.Scenarios(ccnn.Gaussian(0, std=1), x, np.linspace(0, 1, x.shape[1]))
    encoder = Encoder(LawFeatures(torch.ones(1, 1)), 1, 0, 1, depth=1, legendre=2)
    return encoder(scenarios, np.ones(1))


def make_mixtures(x):
    return ccnn.GaussianMixture(torch.ones(x.shape[1]), x, torch.ones(x.shape[1], 1, 1))


def make_samples(x):
    return ccnn.Empirical(x.transpose(0, 1))


CALLS = {
    "encoder": encode_paths,
    "signature": lambda x: ccnn.signature(x, 2, "torch"),
    "quantile": lambda x: make_mixtures(x).quantile([0.2, 0.9]),
    "wasserstein": lambda x: ccnn.wasserstein(make_samples(x), ccnn.Gaussian(0, std=1)),
    "pairwise": lambda x: ccnn.pairwise(torch.mul, x.transpose(0, 1), make_samples(x)),
    "attraction": lambda x: ccnn.attraction(torch.cos, x.transpose(0, 1), make_samples(x)),
}


def run_backward(call, row_count):
    """Return the gradient, and the elements that the backward pass wrote."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(row_count, 6, 1, generator=generator, dtype=torch.float64, requires_grad=True)
    loss = call(x).sin().sum()
    with ElementCounter() as counter:
        loss.backward()
    return x.grad, counter.element_count


@pytest.mark.parametrize("name", CALLS)
def test_backward_pass_is_correct_and_linear_in_the_chunks(name, monkeypatch):
    expected, _ = run_backward(CALLS[name], 10)
    set_chunk_sizes(monkeypatch, 20)
    actual, small_count = run_backward(CALLS[name], 10)
    assert_close(actual, expected)
    assert run_backward(CALLS[name], 100)[1] <= 10.5 * small_count


@settings(max_examples=20)
@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 3), st.integers(1, 200))
def test_chunked_moments_match_numpy(point_count, law_count, dim, chunk_size):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(point_count, 2, law_count, dim))
    w = generator.uniform(0.1, 1, x.shape[:-1])
    law, w = ccnn.Empirical(x, w), w / w.sum(0)
    mean = np.einsum("nab,nabi->abi", w, x)
    covariance = np.einsum("nab,nabi,nabj->abij", w, x - mean, x - mean)
    with pytest.MonkeyPatch.context() as patch:
        set_chunk_sizes(patch, chunk_size)
        np.testing.assert_allclose(law.mean, mean)
        np.testing.assert_allclose(law.covariance, covariance, atol=1e-14)
        np.testing.assert_allclose(law.variance, covariance.diagonal(0, -2, -1), atol=1e-14)
        phasors = np.exp(1j * x.sum(-1))
        np.testing.assert_allclose(law.characteristic(np.ones((1, dim)))[0], (w * phasors).sum(0))
