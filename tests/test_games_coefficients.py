"""A game's functions: pulses in time, the range of `t`, and misspellings."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import interp1d

import ccnn
from ccnn.games.solvers.time_grid import create_time_grid


def create_game(**changes):
    options = {
        "drift": lambda t, x, mu, a: a,
        "running_cost": lambda t, x, mu, a: (a**2).sum(-1) / 2,
        "terminal_cost": lambda x, mu: (x**2).sum(-1) / 2,
        "sigma": 0.5,
        "initial": ccnn.Gaussian(1.0, std=0.3),
    }
    return ccnn.Game(**options | changes)


def create_pulse(start, width):
    return lambda t: float(start <= t < start + width) / width


def create_bump(center, std):
    return lambda t: math.exp(-(((t - center) / std) ** 2) / 2) / (std * math.sqrt(2 * math.pi))


def create_pushed_game(force, **changes):
    """For a force of integral 1 and a horizon of 1, the mean action is -1 and the final mean 1."""
    return create_game(drift=lambda t, x, mu, a: a + force(t), **changes)


@pytest.mark.parametrize("method", ["grid", "neural"])
@pytest.mark.parametrize("force", [create_pulse(0.4015, 1e-3), create_bump(0.4015, 2e-4)])
def test_solve_game_resolves_pulse_in_drift(method, force):
    equilibrium = ccnn.solve_game(create_pushed_game(force), method)
    times = [0.2, 0.4, 0.404, 1]
    assert equilibrium.flow(times).mean[:, 0] == pytest.approx([0.8, 0.6, 1.596, 1], abs=5e-3)
    assert equilibrium.cost == pytest.approx(1 + 0.09 / 4 + math.log(2) / 8, rel=3e-3)


@settings(max_examples=8)
@given(st.floats(0, 0.999), st.sampled_from([0.3, 1, 7]))
def test_create_time_grid_integrates_pulse_at_any_start_time(start, horizon):
    pulse = create_pulse(start * horizon, horizon / 1000)
    game = create_pushed_game(lambda t: pulse(t) + 100 + t, horizon=horizon)
    edges = np.array(create_time_grid(game).get_edges(16))
    assert np.diff(edges).min() > 0 and len(edges) < 40
    assert np.diff(edges) @ [*map(pulse, (edges[1:] + edges[:-1]) / 2)] == pytest.approx(1, 1e-4)


@pytest.mark.parametrize(
    ("force", "expected"),
    [
        (lambda t: float(t >= 0.5), [0.5]),
        (lambda t: float(t >= 0.3) + 5 * float(t), [0.3]),
        (lambda t: float(t == 0.5), []),
        (lambda t: float(0 < t < 1), []),
        (lambda t: min(1, max(0, 1000 * (float(t) - 0.5))), []),
    ],
)
def test_create_time_grid_locates_only_interior_jumps(force, expected):
    jumps = create_time_grid(create_pushed_game(force)).jump_step_widths
    assert list(jumps) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_solve_game_and_play_resolve_pulse_in_running_cost():
    """A charge x at t = 0.6 changes the action by -1 before it, and by nothing after."""
    pulse = create_pulse(0.5995, 1e-3)
    game = create_game(running_cost=lambda t, x, mu, a: a**2 / 2 + pulse(t) * x, terminal_cost=None)
    equilibrium = ccnn.solve_game(game)
    assert equilibrium.flow().mean.item() == pytest.approx(0.4, abs=1e-3)
    assert [equilibrium.policy(t, 0.5).item() for t in (0.599, 0.601)] == pytest.approx(
        [-1, 0], abs=1e-3
    )
    assert equilibrium.cost == pytest.approx(0.7, abs=1e-3)
    costs = ccnn.games.play(equilibrium, players=500, rounds=8, seed=0).costs
    assert costs.mean().item() == pytest.approx(0.7, abs=0.03)


def test_play_resolves_pulse_in_drift():
    equilibrium = ccnn.solve_game(create_pushed_game(create_pulse(0.4015, 1e-3)))
    result = ccnn.games.play(equilibrium, players=500, rounds=8, seed=0)
    assert result.states.points[:, -1].mean().item() == pytest.approx(1, abs=0.03)
    assert (
        ccnn.nash_gap(equilibrium, players=4, rounds=16).value < 1e-3
    )  # the players do not interact


def test_solve_game_resolves_shorter_pulse_given_breakpoints():
    game = create_pushed_game(create_pulse(0.3, 1e-6), breakpoints=[0.3, 0.3 + 1e-6])
    assert ccnn.solve_game(game).flow().mean.item() == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="`breakpoints` must lie between"):
        create_game(breakpoints=[2])


def test_solve_game_raises_for_unresolvable_time_variation(monkeypatch):
    monkeypatch.setattr("ccnn.equations.time_variation.MAX_REFINEMENT_COUNT", 1000)
    with pytest.raises(ccnn.games.NoEquilibrium, match="varies too fast"):
        ccnn.solve_game(create_pushed_game(lambda t: math.sin(1e9 * t)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_game_functions_receive_times_within_horizon(dtype):
    force = interp1d([0, 0.3], [1, 1])
    matrix = torch.ones(1, 1, dtype=dtype)
    game = create_game(
        drift=lambda t, x, mu, a: a @ matrix + float(force(float(t))),
        running_cost=lambda t, x, mu, a: a**2 / 2 * float(force(float(t))),
        horizon=0.3,
    )
    equilibrium = ccnn.solve_game(game)
    assert equilibrium.flow().mean.item() == pytest.approx(1, abs=1e-3)
    result = ccnn.games.play(equilibrium, players=500, rounds=4, seed=0)
    assert result.states.points[:, -1].mean().item() == pytest.approx(1, abs=0.03)
    x = torch.ones(1, 1)
    assert game.drift(torch.tensor(0.3), x, game.initial, 0 * x).item() == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drift": lambda t, x, mu, a: a + 0.5 * a.mean(0)}, "`drift` .* other points in `a`"),
        ({"drift": lambda t, x, mu, a: a + 0.01 * a.mean()}, "write `mu.mean_action`"),
        ({"drift": lambda t, x, mu, a: a + x.mean(0).detach() - x}, "write `mu.mean`"),
        ({"drift": lambda t, x, mu, a: a + x.mean(0), "initial": 1000.0}, "write `mu.mean`"),
        ({"running_cost": lambda t, x, mu, a: a**2 + a * a.mean(0)}, "`running_cost` .* in `a`"),
        ({"running_cost": lambda t, x, mu, a: a**2 + (x - x.std(0)) ** 2}, "`mu.std`"),
        ({"terminal_cost": lambda x, mu: (x - x.median()) ** 2}, "`terminal_cost` .* in `x`"),
        ({"terminal_cost": lambda x, mu: (x**2).sum(), "initial": [0, 0]}, r"x.sum\(-1\)"),
        ({"drift": lambda t, x, mu, a: a + (0.7 < t < 0.701) * x.mean(0)}, "write `mu.mean`"),
    ],
)
def test_solve_game_raises_for_non_pointwise_function(changes, message):
    with pytest.raises(ValueError, match=message):
        ccnn.solve_game(create_game(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma": lambda t, x, mu: 0.5}, "write `sigma=0.5`"),
        ({"drift": lambda t, x, mu, a: a + mu.mean()}, "`drift` .* write `mu.mean`"),
        ({"running_cost": lambda t, x, mu, a: a**2 + (x if x > 0 else 0)}, "torch.where"),
        ({"terminal_cost": lambda x, mu: (x - mu.std()) ** 2}, "`terminal_cost` .* properties"),
    ],
)
def test_game_error_suggests_correct_spelling(changes, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        create_game(**changes)


def test_lq_game_raises_for_callable_sigma0():
    with pytest.raises(TypeError, match=r"write `sigma0=0\.5`"):
        ccnn.LQGame(QT=1, sigma=0.5, sigma0=lambda t, x, mu: 0.5, initial=1.0)
