"""The shared numerical helpers against NumPy, SciPy and closed forms."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ccnn.utils.numerics import compute_standard_error, safe_sqrt, solve_ridge, subtract_noise_floor


@pytest.mark.parametrize("requires_grad", [False, True])
def test_safe_sqrt_clamps_negative_values_and_propagates_nan(requires_grad):
    values = torch.tensor([-1, 0, 9, math.nan], requires_grad=requires_grad)
    np.testing.assert_array_equal(safe_sqrt(values).detach(), [0, 0, 3, math.nan])


def test_compute_standard_error_matches_scipy():
    values = np.random.default_rng(0).normal(size=(12, 3))
    actual = compute_standard_error(torch.tensor(values), overlap=4)
    np.testing.assert_allclose(actual, 2 * stats.sem(values))


@given(st.floats(0.1, 10), st.floats(0, 10))
def test_subtract_noise_floor_inverts_hypot(error, floor):
    arguments = math.hypot(error, floor), floor
    assert subtract_noise_floor(*arguments) == pytest.approx(error)
    assert subtract_noise_floor(*torch.tensor(np.array(arguments))).item() == pytest.approx(error)


@given(st.integers(0, 100))
def test_solve_ridge_matches_augmented_least_squares(seed):
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(2, 9, 4))
    penalty = generator.uniform(size=4)
    augmented = np.vstack([x, np.diag(penalty**0.5)]), np.vstack([y, np.zeros((4, 4))])
    actual = solve_ridge(*map(torch.tensor, (x.T @ x, x.T @ y, penalty)))
    np.testing.assert_allclose(actual, np.linalg.lstsq(*augmented, rcond=None)[0], atol=1e-10)
