"""Riccati equilibria and exact gaps, against closed forms, oracles and simulation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_bvp, solve_ivp

import ccnn
from ccnn.games.finite_player.lq_gap import LQDeviationProblem


def make_random_game(seed, dim=2, actions=1, **changes):
    """Every matrix is full, and the costs are convex."""
    generator = np.random.default_rng(seed)

    def sample_matrix(rows=dim, columns=dim):
        return 0.4 * generator.normal(size=(rows, columns))

    root = 2 * sample_matrix(dim + actions, dim + actions)
    terminal_root = 2 * sample_matrix()
    covariance_root = sample_matrix()
    cost = root @ root.T + 0.5 * np.eye(dim + actions)
    settings = {name: sample_matrix() for name in ("A", "Abar", "S", "ST", "sigma")}
    settings |= {"Q": cost[:dim, :dim], "N": cost[:dim, dim:], "R": cost[dim:, dim:]}
    settings |= {
        "B": 2 * sample_matrix(dim, actions),
        "QT": terminal_root @ terminal_root.T,
        "sigma0": sample_matrix(dim, 1),
    }
    initial = ccnn.Gaussian(generator.normal(size=dim), cov=covariance_root @ covariance_root.T)
    return ccnn.LQGame(**settings | {"initial": initial, "horizon": 0.6} | changes)


@pytest.mark.parametrize("name", ["1d", "2d_feedback", "2d_open_loop"])
def test_nash_gap_matches_oracles(oracles, name):
    case = oracles[f"lq_epsilon_{name}"]
    inputs = dict(case["inputs"])
    del inputs["model"]
    players, others = inputs.pop("n"), inputs.pop("others", "feedback")
    game = ccnn.LQGame(initial=inputs.pop("x0"), horizon=inputs.pop("T"), **inputs)
    gap = ccnn.nash_gap(game, players=players, others=others)
    assert float(gap) == pytest.approx(case["expected"], rel=1e-9)
    assert (gap.bound, gap.standard_error) == ("exact", 0)


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 3))
def test_riccati_mean_solves_pontryagin_boundary_problem(seed, dim, actions):
    game = make_random_game(seed, dim, actions, horizon=0.3)
    A, Abar, B, Q, R, S, N, QT, ST = (
        getattr(game, name).numpy() for name in ("A", "Abar", "B", "Q", "R", "S", "N", "QT", "ST")
    )

    def compute_derivatives(t, state):
        m, y = state[:dim], state[dim:]
        a = -np.linalg.solve(R, B.T @ y + N.T @ (m - S @ m))
        return np.vstack([(A + Abar) @ m + B @ a, -A.T @ y - Q @ (m - S @ m) - N @ a])

    def compute_boundary_residual(first, last):
        m = last[:dim]
        return np.r_[first[:dim] - game.initial.mean.numpy(), last[dim:] - QT @ (m - ST @ m)]

    path = solve_bvp(
        compute_derivatives,
        compute_boundary_residual,
        np.linspace(0, 0.3, 40),
        np.zeros((2 * dim, 40)),
        tol=1e-8,
    ).sol
    equilibrium = ccnn.solve_game(game)
    mean = equilibrium.flow(0.1).mean
    np.testing.assert_allclose(
        np.r_[mean, equilibrium.gradient(0.1, mean[None])[0]], path(0.1), atol=1e-6
    )


def simulate_deviation_gains(game, n, others, rounds=20_000, steps=100):
    """Play all n players twice, with and without the first one's best response."""
    equilibrium = ccnn.solve_game(game)
    best_response = LQDeviationProblem(game, n, others).compute_best_response()
    generator = torch.Generator().manual_seed(0)
    dt = game.horizon / steps

    def compute_derivatives(t, x, z, m):
        limit = ccnn.Empirical(m[None])
        a = equilibrium.policy(t, x, limit)
        b = equilibrium.policy(t, z, limit) if others == "feedback" else a.clone()
        Kw, Kz = map(torch.from_numpy, best_response(t))
        shift = torch.cat([(z - x)[0], (z - x)[1:].mean(0)], -1)
        b[0] = a[0] - shift @ Kw.T - torch.cat([x[0] - m, m, x[1:].mean(0) - m], -1) @ Kz.T
        mu, nu = ccnn.Empirical(x), ccnn.Empirical(z)
        gain = game.running_cost(t, x[0], mu, a[0]) - game.running_cost(t, z[0], nu, b[0])
        mean = game.drift(t, m, limit, equilibrium.policy(t, m, limit))
        return game.drift(t, x, mu, a), game.drift(t, z, nu, b), mean, gain

    def sample_noise(sigma, *shape):
        z = torch.randn(*shape, sigma.shape[1], generator=generator).double()
        return z @ sigma.T * math.sqrt(dt)

    x = game.initial.sample((n, rounds), seed=0)
    state = [x, x, game.initial.mean.expand(rounds, -1), torch.zeros(rounds).double()]
    for k in range(steps):  # Heun's scheme
        idiosyncratic, common = (
            sample_noise(game.sigma, n, rounds),
            sample_noise(game.sigma0, rounds),
        )
        diffused = [
            s + increment
            for s, increment in zip(
                state, [idiosyncratic + common, idiosyncratic + common, common, 0]
            )
        ]
        first = compute_derivatives(k * dt, *state[:3])
        second = compute_derivatives(
            (k + 1) * dt, *(s + dt * r for s, r in zip(diffused[:3], first))
        )
        state = [s + dt * (p + q) / 2 for s, p, q in zip(diffused, first, second)]
    x, z, _, gain = state
    return (
        gain
        + (game.terminal_cost(x, ccnn.Empirical(x)) - game.terminal_cost(z, ccnn.Empirical(z)))[0]
    )


@pytest.mark.parametrize("others", ["feedback", "open_loop"])
def test_nash_gap_matches_simulated_best_response(others):
    game = make_random_game(1, Abar=[[1.5, 0], [0.5, 1]])
    gains = simulate_deviation_gains(game, 3, others, steps=40)
    exact = float(ccnn.nash_gap(game, 3, others))
    error = float(gains.std()) / len(gains) ** 0.5
    assert error < 0.03 * exact
    assert abs(float(gains.mean()) - exact) < 3 * error


def test_nash_gap_evaluation_count_is_independent_of_players(monkeypatch):
    calls = []
    compute_derivatives = LQDeviationProblem.compute_derivatives
    monkeypatch.setattr(
        LQDeviationProblem,
        "compute_derivatives",
        lambda r, *y: calls.append(r.player_count) or compute_derivatives(r, *y),
    )
    gaps = [n * float(ccnn.nash_gap(make_random_game(0), players=n)) for n in (10, 10**6, 10**12)]
    assert calls.count(10**6) <= 1.2 * calls.count(10)
    assert gaps[1] == pytest.approx(gaps[2], rel=1e-4)


def test_nash_gap_is_zero_without_interaction():
    game = make_random_game(0, Abar=0, S=0, ST=0)
    assert float(ccnn.nash_gap(game, players=2)) < 1e-20


@pytest.mark.parametrize("dim", [1, 2, 5])
@pytest.mark.parametrize("call", [ccnn.solve_game, lambda game: ccnn.nash_gap(game, players=5)])
@pytest.mark.parametrize("terminal", [{"QT": 1, "ST": 3}, {"QT": -2}])
def test_riccati_error_reports_blow_up_time(dim, call, terminal):
    game = ccnn.LQGame(**terminal, sigma=0.5, initial=[1.0] * dim)
    with pytest.raises(ccnn.games.NoEquilibrium, match=r"blow up after a time of 0\.[0-5]"):
        call(game)


def test_solve_game_is_accurate_near_blow_up():
    game = ccnn.LQGame(QT=1, ST=3, sigma=0.5, initial=1.0, horizon=0.499)
    assert ccnn.solve_game(game).flow().mean.item() == pytest.approx(500, rel=1e-6)


@pytest.mark.parametrize(("weight", "action_cost"), [(1e8, 1), (1e-8, 1e-8), (1, 1e-6), (0, 1)])
def test_riccati_cost_matches_closed_form_for_extreme_weights(weight, action_cost):
    equilibrium = ccnn.solve_game(ccnn.LQGame(QT=weight, R=action_cost, sigma=0.5, initial=2.0))
    exact = (
        2 * weight / (1 + weight / action_cost) + action_cost * math.log1p(weight / action_cost) / 8
    )
    assert equilibrium.cost == pytest.approx(exact, rel=1e-7, abs=0)


@pytest.mark.parametrize("initial", [ccnn.Uniform([0.0, 1], [1.0, 3]), [1.0, 2]])
def test_flow_matches_simulated_sde(initial):
    equilibrium = ccnn.solve_game(make_random_game(2, initial=initial, sigma0=None))
    scenarios = equilibrium.problem(steps=30).sample(1, seed=0)
    particles = ccnn.simulate(
        equilibrium.sde, scenarios, particles=500, quiet=True, at=[0.2, 0.6], seed=0
    )
    flow = equilibrium.flow([0.2, 0.6]).to(torch.float32)
    torch.testing.assert_close(particles.mean[:, 0], flow.mean, atol=2e-3, rtol=0)
    torch.testing.assert_close(particles.covariance[:, 0], flow.covariance, atol=2e-3, rtol=0)


def test_play_cost_approaches_mean_field_cost():
    equilibrium = ccnn.solve_game(make_random_game(3))
    costs = ccnn.games.play(
        equilibrium, 100, equilibrium.problem(steps=20).sample(500, seed=0), seed=0
    ).costs.mean(0)
    assert (
        abs(costs.mean() - equilibrium.cost) < 3 * costs.std() / 500**0.5 + 0.01 * equilibrium.cost
    )


def test_play_uses_limit_law_in_policy_and_empirical_law_in_drift():
    game = ccnn.games.SystemicRisk(rho=1, sigma=0.5)
    times = torch.linspace(0, 1, 41).double()
    path = (3 * times).sin()
    rounds = ccnn.Scenarios(game.initial, path[None, :, None], times)
    result = ccnn.games.play(ccnn.solve_game(game), 3, rounds, seed=0)
    x = result.states.points[:, :, 0, 0]
    limit = 0.5 + 0.5 * path

    def compute_derivatives(t, y):  # y = x - limit
        return (y.mean() - y) - game.gain(t).item() * y

    exact = solve_ivp(compute_derivatives, (0, 1), x[:, 0] - 0.5, t_eval=times, rtol=1e-8).y
    np.testing.assert_allclose(x - limit, exact, atol=1e-3)
    np.testing.assert_allclose(
        result.actions[:, :, 0, 0], game.gain(times) * (limit - x), atol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "value"),
    [("mean_field", 1.60402661), ("closed_loop", 1.60757544), ("open_loop", 1.66452106)],
)
def test_systemic_risk_riccati_matches_reference_values(kind, value):
    game = ccnn.games.SystemicRisk(eps=10, c=0)
    assert game.riccati(0, kind, players=10).item() == pytest.approx(value, abs=1e-8)


def test_systemic_risk_limit_matches_reference_values():
    game = ccnn.games.SystemicRisk()
    equilibrium = ccnn.solve_game(game)
    assert equilibrium.cost == pytest.approx(0.01138783, rel=1e-6)
    assert equilibrium.flow().variance.item() == pytest.approx(0.00823447, rel=1e-6)
    assert 1000 * float(ccnn.nash_gap(game, players=1000)) == pytest.approx(0.0277, abs=5e-5)
    scenarios = equilibrium.problem().sample(3, seed=0)
    for sde in (equilibrium.sde, game.sde()):
        law = ccnn.solve(sde, scenarios)
        np.testing.assert_allclose(law.mean, 0.5 + 0.04 * scenarios.path[:, -1], atol=1e-4)
        np.testing.assert_allclose(law.variance, 0.00823447, rtol=5e-3)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [[v]], np.float32, torch.tensor])
def test_lq_game_accepts_numbers_lists_and_arrays(wrap):
    game = ccnn.LQGame(QT=wrap(1), ST=wrap(-1), sigma=wrap(0.5), initial=np.ones(1))
    assert float(ccnn.nash_gap(game, players=1e1)) == pytest.approx(0.003240971884510063)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"R": 0}, "`R` must be positive definite"),
        ({"Q": [[1, 1], [0, 1]]}, "`Q` must be symmetric"),
        ({"A": np.eye(3)}, "`initial` must be one law or one point, with d = 3"),
        ({"A": np.eye(2), "S": np.eye(3)}, r"`S` has shape \(3, 3\); expected \(2, 2\)"),
        ({"sigma": [1, 2]}, r"np.diag\(v\)"),
        ({"Abar": math.nan}, "`Abar` must be finite"),
        ({"horizon": 0}, "`horizon` must be one positive number"),
        ({"initial": ccnn.Gaussian(torch.zeros(3, 2), std=1)}, "one law or one point"),
    ],
)
def test_lq_game_raises_for_invalid_matrix(changes, message):
    with pytest.raises(ValueError, match=message):
        ccnn.LQGame(**{"sigma": 1, "initial": [0, 0]} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: ccnn.nash_gap(e, players=1), "`players`"),
        (lambda e: ccnn.nash_gap(e, 5, "closed"), "`others`"),
        (lambda e: e.flow(1.5), "`at` must lie"),
        (lambda e: e.policy([0, 1], 0), "`t` must be one time"),
        (
            lambda e: ccnn.games.play(e, 2, e.problem(initial=ccnn.Uniform(4, 5)).sample(1)),
            "`rounds`",
        ),
        (lambda e: e.game.gain(0, "open_loop"), "`players`"),
        (lambda e: ccnn.games.SystemicRisk(q=2), "`eps` must be one number from 4"),
    ],
)
def test_game_functions_raise_for_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(ccnn.solve_game(ccnn.games.SystemicRisk()))
