"""The Philox generator against its published test vectors, and the normals' distribution."""

import numpy as np
import pytest
import torch
from scipy import stats

from ccnn.utils.rng import _apply_box_muller, _generate_philox_words, derive_seed, sample_normals

LIKE = torch.zeros((), dtype=torch.float64)


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # Philox-4x32-10 known answers, from Random123
        ([0] * 6, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ([0xFFFFFFFF] * 6, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_matches_the_published_test_vectors(words, expected):
    assert _generate_philox_words(*np.uint64(words)) == expected


@pytest.mark.parametrize("first", [0, 1, 2**20, 2**31, 2**32 - 1])
@pytest.mark.parametrize("second", [0, 12345, 2**31, 2**32 - 1])
def test_box_muller_radius_matches_the_formula(first, second):
    radius = np.sqrt(-2 * np.log((first + 0.5) / 2**32))
    pair = _apply_box_muller(np.uint32(first), np.uint32(second))
    assert np.hypot(*pair) == pytest.approx(radius, rel=1e-6, abs=1e-4)


def test_sample_normals_passes_a_chi_square_test_with_tail_bins():
    z = sample_normals(derive_seed(0), 0, 0, (20, 10**6), LIKE).flatten().numpy()
    edges = np.array([-np.inf, -4.5, -4, -3, *np.linspace(-2, 2, 41), 3, 4, 4.5, np.inf])
    counts = np.histogram(z, edges)[0]
    assert stats.chisquare(counts, len(z) * np.diff(stats.norm.cdf(edges))).pvalue > 0.001


def test_sample_normals_is_uncorrelated_across_indices_steps_and_keys():
    n = 2**19
    z = sample_normals(derive_seed(0), 0, 0, (1, n + 512), LIKE)[0]
    rows = [z[lag : lag + n] for lag in (0, 1, 64, 128, 192, 256)]
    rows += [
        sample_normals(derive_seed(seed), step, 0, (1, n), LIKE)[0]
        for seed, step in [(0, 1), (1, 0)]
    ]
    rows = torch.stack(rows)
    assert (torch.cat([rows, rows.square()]).corrcoef() - torch.eye(16)).abs().max() < 4.5 / n**0.5
