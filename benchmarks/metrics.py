"""Time the distances against geomloss, POT and a sort. A missing peer is skipped."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import ot
import torch

import ccnn
from benchmarks.timing import make_row, time_call

Rows = Iterator[dict[str, Any]]


def sample_normals(*shape: int, seed: int, device: str) -> torch.Tensor:
    """Return seeded standard normals on `device`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def measure_with_peers(
    operation: str, size: str, call: Callable, peers: dict[str, Callable], rtol: float
) -> dict[str, Any]:
    """Time `call` and the fastest of `peers`, each of which must return the same distances."""
    row = make_row(operation, size, call)
    actual = call().cpu()
    times = {}
    for name, peer in peers.items():
        results = []
        times[name] = time_call(lambda peer=peer, results=results: results.append(peer()), 0.3)
        np.testing.assert_allclose(actual, torch.as_tensor(results[-1]).cpu(), rtol=rtol)
    if times:
        row["peer_seconds"], row["peer"] = min(zip(times.values(), times))
    return row


def _list_geomloss_back_ends(n: int, dim: int, device: str) -> list[str]:
    """Return the installed geomloss back ends that can handle `n` points in `dim` dimensions."""
    if not find_spec("geomloss"):
        return []
    back_ends = ["tensorized"] if n <= 10_000 or device != "cpu" else []
    if find_spec("pykeops"):
        import pykeops

        if device == "cpu" or pykeops.config.gpu_available:
            back_ends += ["online", "multiscale"] if dim <= 3 else ["online"]
    return back_ends


def _make_geomloss_call(x: torch.Tensor, y: torch.Tensor, length: float, back_end: str) -> Callable:
    """Return a function that computes the Gaussian MMD with geomloss."""
    from geomloss import SamplesLoss

    half_squared_mmd = SamplesLoss("gaussian", blur=length, backend=back_end)
    return lambda: (2 * half_squared_mmd(x, y)).sqrt()


def measure_mmd(device: str) -> Rows:
    """Time the MMD against geomloss. 32,000 points are ten times the work, so only in d = 2."""
    for n, dim in ((1_000, 2), (1_000, 50), (10_000, 2), (10_000, 50), (32_000, 2)):
        x, y = (sample_normals(n, dim, seed=i, device=device) + 0.1 * i for i in (0, 1))
        call = partial(ccnn.mmd, x, y, ccnn.GaussianKernel(length := math.sqrt(dim)))
        back_ends = _list_geomloss_back_ends(n, dim, device)
        peers = {f"geomloss {name}": _make_geomloss_call(x, y, length, name) for name in back_ends}
        yield measure_with_peers(f"Gaussian MMD, d = {dim}", f"{n:,} each", call, peers, 1e-2)


def _make_pot_call(x: torch.Tensor, y: torch.Tensor, back_end: str) -> Callable:
    """Return a function that computes W2 for each column with POT."""
    convert, join = (
        (np.asarray, np.concatenate) if back_end == "numpy" else (torch.clone, torch.cat)
    )
    chunk_size = 900 if x.is_cpu else x.shape[1]  # POT holds dozens of copies
    chunks = [
        (convert(s), convert(t)) for s, t in zip(x.split(chunk_size, 1), y.split(chunk_size, 1))
    ]
    return lambda: join([ot.wasserstein_1d(*pair, p=2) for pair in chunks]) ** 0.5


def measure_wasserstein(device: str) -> Rows:
    """Time 1-D W2 against the faster of POT's NumPy and torch back ends."""
    for batch, n in ((30, 400), (900, 4_000), (9_000, 4_000)):
        x, y = (sample_normals(n, batch, seed=i, device=device) + 0.1 * i for i in (0, 1))
        call = partial(ccnn.wasserstein, x[..., None], y[..., None])
        back_ends = ["numpy", "torch"] if device == "cpu" else ["torch"]
        peers = {f"POT {name}": _make_pot_call(x, y, name) for name in back_ends}
        yield measure_with_peers("1-D W2", f"{batch:,} pairs of {n:,}", call, peers, 1e-3)


def measure_barron(device: str) -> Rows:
    """Time the exact Barron IPM against one sort of the points, which any exact method needs."""
    for n in (10_000, 1_000_000, 10_000_000):
        for dtype in ("float32", "float64"):
            points = sample_normals(n, seed=0, device=device).to(getattr(torch, dtype))
            call = partial(ccnn.barron, *points.chunk(2))
            peer = ("torch.sort", points.sort)
            if device == "cpu":
                peer = ("numpy.sort", partial(np.sort, points.numpy()))
            yield make_row(f"Exact Barron, d = 1, {dtype}", f"{n:,} in all", call, *peer)


def measure_cases(device: str) -> Rows:
    """Yield the rows of every metric benchmark."""
    for group in (measure_mmd, measure_wasserstein, measure_barron):
        yield from group(device)
