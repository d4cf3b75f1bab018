"""Unstable equilibria, against the fixed points of scalar equations."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

import ccnn
from ccnn.games.solvers.forward_backward import ForwardBackwardSolver
from ccnn.games.solvers.grid import GridDiscretisation


def create_game(terminal_cost, dim=1, mean=0.0):
    return ccnn.Game(
        lambda t, x, mu, a: a,
        lambda t, x, mu, a: (a**2).sum(-1) / 2,
        terminal_cost,
        sigma=0.5,
        initial=ccnn.Gaussian(torch.full((dim,), mean), std=0.3),
    )


def create_herding_game(coupling, reward=1.0, **options):
    """The best response to a final mean m has the final mean `reward * tanh(coupling * m)`."""
    return create_game(lambda x, mu: -reward * x * (coupling * mu.mean).tanh(), **options)


def catch_instability(game, method=None):
    with pytest.raises(ccnn.games.NoEquilibrium, match="unstable") as caught:
        ccnn.solve_game(game, method)
    assert isinstance(caught.value, ccnn.games.UnstableEquilibrium)
    assert (caught.value.equilibrium.converged, caught.value.equilibrium.stable) == (True, False)
    return caught.value


def get_final_means(equilibria):
    return np.array([equilibrium.flow().mean.tolist() for equilibrium in equilibria])


@pytest.mark.parametrize(
    ("method", "coupling", "reward"),
    [("grid", 3, 1), ("neural", 3, 1), ("grid", 1.1, 1), ("grid", 0.1, 20)],
)
def test_solve_game_reports_both_branches_of_broken_symmetry(method, coupling, reward):
    error = catch_instability(create_herding_game(coupling, reward), method)
    expected = brentq(lambda m: reward * math.tanh(coupling * m) - m, 0.01, 100)
    means = get_final_means(error.alternatives)[:, 0]
    assert means == pytest.approx([-expected, expected], rel=5e-3)
    assert all(equilibrium.stable and equilibrium.converged for equilibrium in error.alternatives)
    assert f"final mean {means[0]:.3g} " in str(error)
    assert error.equilibrium.flow().mean.item() == pytest.approx(0, abs=1e-3)
    assert error.alternatives[1].policy(0.5, means[1] / 2).item() == pytest.approx(expected, 5e-3)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_solve_game_finds_one_unstable_direction_among_stable_ones():
    def terminal_cost(x, mu):
        contrast = (2 * (mu.mean[..., 0] - mu.mean[..., 1])).tanh()
        return (x[..., 1] - x[..., 0]) * contrast / 2 + x[..., 2:].mul(3 * mu.mean[..., 2:]).sum(-1)

    error = catch_instability(create_game(terminal_cost, dim=4))
    half = brentq(lambda m: math.tanh(2 * m) - m, 0.01, 10) / 2
    expected = [[-half, half, 0, 0], [half, -half, 0, 0]]
    np.testing.assert_allclose(get_final_means(error.alternatives), expected, atol=5e-3)


def test_solve_game_detects_instability_in_third_moment():
    """The mean stays at 0; the players amplify the third moment."""

    def terminal_cost(x, mu):
        third_moment = mu.expect(lambda z: (z - mu.mean) ** 3).reshape(mu.mean.shape)
        force = (100 * third_moment).tanh()
        return x**2 / 2 - force * (x**3 / (1 + x**2) - x / 3) / 2

    error = catch_instability(create_game(terminal_cost))
    skews = [s.flow().expect(lambda z, s=s: (z - s.flow().mean) ** 3) for s in error.alternatives]
    assert len(skews) == 2 and abs(skews[0]) > 1e-3
    assert float(skews[0]) == pytest.approx(-float(skews[1]), rel=0.02)


def test_unstable_equilibrium_may_have_no_alternatives():
    game = ccnn.LQGame(QT=1, ST=3, sigma=0.5, initial=ccnn.Gaussian(0.0, std=0.3))
    assert catch_instability(game, "grid").alternatives == ()
    with pytest.raises(ccnn.games.NoEquilibrium, match="blow up"):
        ccnn.solve_game(game)


@pytest.mark.parametrize(("coupling", "mean"), [(0.95, 0.0), (-10, 0.0), (3, 0.2)])
def test_solve_game_returns_stable_equilibrium(coupling, mean):
    equilibrium = ccnn.solve_game(create_herding_game(coupling, mean=mean))
    expected = mean and brentq(lambda m: mean + math.tanh(coupling * m) - m, 0.01, 10)
    assert equilibrium.stable
    assert equilibrium.flow().mean.item() == pytest.approx(expected, abs=1e-3)


@settings(max_examples=6)
@given(st.floats(-20, 1.8) | st.floats(2.2, 8))
def test_find_leading_mode_matches_lq_gain(target):
    """The best response to a final mean m has the final mean `target * m / 2`."""
    from ccnn.games.solvers.stability import find_leading_mode

    game = ccnn.LQGame(QT=1, ST=target, sigma=0.5, initial=ccnn.Gaussian(0.0, std=0.3))
    solver = ForwardBackwardSolver(GridDiscretisation(game), 16, [])
    gain = find_leading_mode(
        solver.compute_best_response, solver.compute_best_response(solver.solve_forward(None))
    ).gain
    assert gain == pytest.approx(target / 2, rel=0.03) if target > 2 else gain < 1
