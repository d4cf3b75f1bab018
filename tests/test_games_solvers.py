"""Games given by functions, against Riccati equations, finite differences and each other."""

import math
from itertools import accumulate

import cloudpickle
import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import ccnn
from ccnn.games.finite_player.gap_bounds import _bound_minimum
from ccnn.games.solvers.hamiltonian import Hamiltonian


def make_initial_law(dim=1):
    return ccnn.Gaussian(torch.ones(dim), std=0.3)


def make_lq_game(**changes):
    settings = {"A": -0.2, "Abar": 0.3, "Q": 1, "S": 0.5, "QT": 1, "ST": 0.5, "sigma": 0.5}
    return ccnn.LQGame(**settings | {"initial": make_initial_law()} | changes)


def as_general_game(game):
    functions = game.drift, game.running_cost, game.terminal_cost
    options = {name: getattr(game, name) for name in ("sigma", "initial", "horizon", "actions")}
    return ccnn.Game(*functions, **options)


def make_crowd_game(**changes):
    """A sum over coordinates, so any dimension is independent copies of the 1-D game."""
    settings = {
        "drift": lambda t, x, mu, a: a,
        "running_cost": lambda t, x, mu, a: (a**2 / 2 + (1 + (x - mu.mean) ** 2).sqrt()).sum(-1),
        "terminal_cost": lambda x, mu: (x**2).sum(-1) / 2,
    }
    return ccnn.Game(**settings | {"sigma": 0.5, "initial": make_initial_law()} | changes)


def compute_relative_error(equilibrium, exact, field="policy"):
    """The relative L2 error along the exact flow."""
    actual, expected = [], []
    for t in np.linspace(0, equilibrium.game.horizon, 12):
        x = exact.flow(t).sample((400, equilibrium.game.dim // exact.game.dim), seed=0).double()
        actual.append(getattr(equilibrium, field)(t, x.flatten(1)).flatten())
        expected.append(getattr(exact, field)(t, x).flatten())
    return float((torch.cat(actual) - torch.cat(expected)).norm() / torch.cat(expected).norm())


CASES = {
    "default": {},
    "point": {"initial": 1.0},
    "no noise": {"initial": 1.0, "sigma": 0},
    "far": {"initial": ccnn.Gaussian(1e4, std=0.3), "A": 0, "Abar": 0, "S": 1, "ST": 1},
    "tiny": {"initial": ccnn.Gaussian(1e-4, std=3e-5), "sigma": 5e-5},
    "repelling": {"S": -10, "ST": -20},
    "two atoms": {"initial": ccnn.Empirical([-3.0, 3.0], [0.95, 0.05])},
    "cross term": {"initial": ccnn.Uniform(0.0, 1.0), "N": 0.5},
    "two actions": {"B": [[0.5, 0.8]], "R": [[1, 0.9], [0.9, 1]]},
}


@pytest.mark.parametrize("case", CASES)
def test_grid_solver_matches_riccati(case):
    game = make_lq_game(**CASES[case])
    equilibrium, exact = ccnn.solve_game(as_general_game(game)), ccnn.solve_game(game)
    assert (equilibrium.method, equilibrium.converged) == ("grid", True)
    assert equilibrium.cost == pytest.approx(exact.cost, rel=3e-4, abs=0)
    assert (
        max(
            compute_relative_error(equilibrium, exact),
            compute_relative_error(equilibrium, exact, "gradient"),
        )
        < 3e-3
    )
    times = [0, 0.37, 1]
    for moment in ("mean", "std"):
        actual, expected = (getattr(e.flow(times), moment) for e in (equilibrium, exact))
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=2e-3 * expected.abs().max() + 1e-12
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"initial": make_initial_law(10)},
        {"A": [[0, 1], [0, 0]], "B": [[0], [1]], "sigma": [[0], [0.3]], "initial": [1, 0]},
    ],
)
def test_neural_solver_matches_riccati(changes):
    game = make_lq_game(**changes)
    equilibrium, exact = ccnn.solve_game(as_general_game(game)), ccnn.solve_game(game)
    assert equilibrium.method == "neural"
    assert equilibrium.cost == pytest.approx(exact.cost, rel=2e-3)
    assert compute_relative_error(equilibrium, exact) < 5e-3


@pytest.fixture(scope="module")
def solved_1d_game():
    return ccnn.solve_game(make_crowd_game())


def test_neural_solver_matches_grid_solver_without_closed_form(solved_1d_game):
    equilibrium = ccnn.solve_game(make_crowd_game(), "neural")
    assert equilibrium.cost == pytest.approx(solved_1d_game.cost, rel=2e-3)
    assert compute_relative_error(equilibrium, solved_1d_game) < 5e-3


@pytest.mark.slow
def test_neural_solver_matches_grid_solver_for_bounded_game_in_ten_dimensions():
    equilibrium_1d = ccnn.solve_game(make_crowd_game(bounds=(-0.5, 0.5)))
    equilibrium = ccnn.solve_game(make_crowd_game(bounds=(-0.5, 0.5), initial=make_initial_law(10)))
    assert equilibrium.cost == pytest.approx(10 * equilibrium_1d.cost, rel=2e-3)
    assert compute_relative_error(equilibrium, equilibrium_1d) < 0.015


def test_grid_solver_matches_finite_differences_with_bounds_and_time():
    """Explicit finite differences respond to the solved flow, and must reproduce it."""

    def running_cost(t, x, mu, a):
        return (a**2 / 2 + (x - mu.mean - mu.std).cosh())[..., 0]

    def drift(t, x, mu, a):
        return (1 + t) * a + (6 * t).sin() * mu.mean - x / 2

    equilibrium = ccnn.solve_game(
        make_crowd_game(drift=drift, running_cost=running_cost, bounds=(-0.4, None))
    )
    x = np.linspace(-2, 4.5, 261)
    h = 0.025
    steps = 2000
    times = (np.arange(steps) + 0.5) / steps
    flow = equilibrium.flow(times[5::10])
    mean, std = (moment.numpy().repeat(10) for moment in (flow.mean, flow.std))
    value = x**2 / 2
    final_state = x.copy()
    for t, m, s in zip(times[::-1], mean[::-1], std[::-1]):
        a = np.maximum(-(1 + t) * np.gradient(value, h), -0.4)
        b = (1 + t) * a + math.sin(6 * t) * m - x / 2
        for v in (value, final_state):
            v += (b * np.gradient(v, h) + 0.125 * np.pad(np.diff(v, 2), 1) / h**2) / steps
        value += (a**2 / 2 + np.cosh(x - m - s)) / steps
    weights = np.exp(-((x - 1) ** 2) / 0.18)
    assert equilibrium.cost == pytest.approx(np.average(value, weights=weights), rel=1e-3)
    assert equilibrium.flow().mean.item() == pytest.approx(
        np.average(final_state, weights=weights), abs=2e-3
    )
    assert equilibrium.policy(0.9, 3.0).item() == pytest.approx(-0.4)


@pytest.mark.parametrize("bounds", [None, ([-0.2, -5], 0.7)])
@pytest.mark.parametrize("cost_scale", [1e-4, 1, 1e4])
def test_find_best_action_matches_scipy(bounds, cost_scale):
    def running_cost(t, x, mu, a):
        return cost_scale * ((a**4).sum(-1) + (a[..., 0] + a[..., 1]) ** 2 + a[..., 0].exp())

    game = make_crowd_game(running_cost=running_cost, initial=make_initial_law(2), bounds=bounds)
    hamiltonian = Hamiltonian(game)
    x = make_initial_law(2).sample(5, seed=0).double()
    y = 20 * cost_scale * (x - 1)
    actual = game.clip(hamiltonian.find_best_action(0, x, game.initial, y, 0 * x)[0])
    for row in range(5):
        expected = minimize(
            lambda a, i=row: hamiltonian(0, x[i], game.initial, y[i], torch.tensor(a)) / cost_scale,
            np.zeros(2),
            bounds=list(zip(game.low, game.high)),
            tol=1e-12,
        )
        np.testing.assert_allclose(actual[row], expected.x, atol=1e-4)


def test_equilibrium_sde_reproduces_flow_and_cost(solved_1d_game):
    scenarios = solved_1d_game.problem(steps=50).sample(1, seed=0)
    law = ccnn.solve(solved_1d_game.sde, scenarios, at=[0.3, 1])[:, 0]
    assert ccnn.wasserstein(law, solved_1d_game.flow([0.3, 1])).max() < 2e-3
    costs = ccnn.games.play(solved_1d_game, players=500, rounds=40, seed=0).costs
    assert costs.mean().item() == pytest.approx(solved_1d_game.cost, abs=0.01)


def test_solve_game_accepts_float32_matrices(solved_1d_game):
    matrix = torch.ones(1, 1)
    equilibrium = ccnn.solve_game(make_crowd_game(drift=lambda t, x, mu, a: a @ matrix))
    assert equilibrium.cost == pytest.approx(solved_1d_game.cost, rel=1e-4)
    assert equilibrium.policy(0.5, torch.ones(4, 3, 1)).dtype == torch.float32


def test_neural_solver_depends_only_on_seed():
    state = torch.get_rng_state()
    game = make_lq_game(initial=make_initial_law(2))
    with torch.inference_mode():
        first = ccnn.solve_game(game, "neural", seed=1)
    second, other = (ccnn.solve_game(game, "neural", seed=seed) for seed in (1, 2))
    assert torch.equal(first.flow().points, second.flow().points)
    assert not torch.equal(first.flow().points, other.flow().points)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("method", "target"), [("grid", 2), ("neural", 4)])
@pytest.mark.slow
def test_solve_game_raises_for_divergent_game(method, target):
    game = as_general_game(ccnn.LQGame(QT=1, ST=target, sigma=0.5, initial=make_initial_law()))
    with pytest.raises(ccnn.games.NoEquilibrium, match="did not converge") as caught:
        ccnn.solve_game(game, method)
    assert not caught.value.last.converged
    with pytest.raises(ValueError, match="did not converge"):
        ccnn.nash_gap(caught.value.last, players=5)


def test_solve_game_raises_for_unattainable_tolerance(monkeypatch):
    monkeypatch.setattr("ccnn.games.solvers.grid.GridDiscretisation.step_limits", (8, 16))
    with pytest.raises(ccnn.games.NoEquilibrium, match="16 time steps changed the solution"):
        ccnn.solve_game(make_crowd_game(), tolerance=1e-5)


def test_solve_game_raises_for_cost_unbounded_below():
    with pytest.raises(ccnn.games.NoEquilibrium, match="No best action"):
        ccnn.solve_game(make_crowd_game(running_cost=lambda t, x, mu, a: a))


@pytest.mark.parametrize("others", ["feedback", "open_loop"])
def test_nash_gap_bounds_bracket_exact_gap(others):
    game = make_lq_game(Abar=1)
    equilibrium = ccnn.solve_game(as_general_game(game))
    exact = float(ccnn.nash_gap(game, 4, others))
    lower, upper = (
        ccnn.nash_gap(equilibrium, 4, others, bound=bound, rounds=768)
        for bound in ("lower", "upper")
    )
    assert (lower.bound, upper.bound) == ("lower", "upper")
    assert lower.standard_error < 0.1 * exact
    assert abs(lower.value - exact) < 3 * lower.standard_error
    assert exact < upper.value < 2 * exact


def test_nash_gap_bounds_decay_as_one_over_n():
    equilibrium = ccnn.solve_game(make_crowd_game(bounds=(-0.5, 0.5)))
    few, many = (n * float(ccnn.nash_gap(equilibrium, n)) for n in (8, 128))
    assert many == pytest.approx(few, rel=0.4)
    assert 0 < 128 * float(ccnn.nash_gap(equilibrium, 128, bound="lower")) < many


def test_nash_gap_raises_memory_error_for_too_many_players(solved_1d_game):
    with pytest.raises(MemoryError, match="players"):
        ccnn.nash_gap(solved_1d_game, players=1e10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drift": lambda t, x, mu, a: a * x}, "`drift` must be affine"),
        ({"drift": lambda t, x, mu, a: a.sum(-1)}, "`drift` returned shape"),
        ({"running_cost": lambda t, x, mu, a: a**2, "initial": [0, 0]}, "Sum over the last axis"),
        ({"running_cost": lambda t, x, mu, a: a**2 + (3 * x).cos()}, "must be convex"),
        ({"terminal_cost": lambda x, mu: -x.log()}, "`terminal_cost` returned NaN"),
        ({"bounds": (1, -1)}, "`bounds` must be"),
        ({"bounds": ([0, 0], 1)}, "`bounds` must be"),
    ],
)
def test_game_raises_for_invalid_definition(changes, message):
    with pytest.raises(ValueError, match=message):
        make_crowd_game(**changes)


@pytest.mark.parametrize("method", ["riccati", "grid", "neural"])
def test_equilibrium_survives_cloudpickle(method):
    equilibrium = ccnn.solve_game(make_lq_game(), method)
    copy = cloudpickle.loads(cloudpickle.dumps(equilibrium))
    assert torch.equal(copy.policy(0.3, [0.0, 1.0]), equilibrium.policy(0.3, [0.0, 1.0]))


@pytest.mark.parametrize(
    ("initial", "sigma"),
    [
        (ccnn.GaussianMixture([1, 1], [[-10.0], [10.0]], [[[0.01]], [[0.01]]]), 0.1),
        (ccnn.Uniform(0.0, 1.0), 0),
    ],
)
def test_grid_flow_matches_particles_with_weak_noise(initial, sigma):
    equilibrium = ccnn.solve_game(make_crowd_game(initial=initial, sigma=sigma))
    levels = [0.01, 0.1, 0.4, 0.99]
    particles = ccnn.simulate(
        equilibrium.sde, equilibrium.problem(steps=25).sample(1), particles=20_000, seed=0
    )
    np.testing.assert_allclose(
        equilibrium.flow().quantile(levels), particles[0].quantile(levels), atol=0.01
    )


@pytest.mark.parametrize("kink", [lambda r, a: a.abs() / 2 + r**2, lambda r, a: r.abs()])
@pytest.mark.slow
def test_nash_gap_bounds_are_ordered_for_nonsmooth_cost(kink):
    game = make_crowd_game(running_cost=lambda t, x, mu, a: a**2 / 2 + kink(x - mu.mean, a))
    equilibrium = ccnn.solve_game(game, tolerance=0.01)
    lower, upper = (ccnn.nash_gap(equilibrium, 4, bound=b, rounds=96) for b in ("lower", "upper"))
    assert lower.standard_error < lower.value < upper.value < 8 * lower.value


@pytest.mark.slow
def test_bound_minimum_is_tight_lower_bound_for_nonsmooth_cost():
    force = torch.linspace(-3, 3, 24).double().reshape(4, 6, 1)

    def compute_cost(v):
        return (v**2 + v.abs() - force * v).sum((1, 2))

    best = (force.sign() * (force.abs() - 1).clamp_min(0) / 2).clamp_max(0.7)
    difference = (
        compute_cost(best)
        - _bound_minimum(compute_cost, 0 * force, lambda v: v.clamp_max(0.7), 1.5)[1]
    )
    assert difference.min() > -1e-12 and difference.max() < 0.01


def test_nash_gap_bounds_bracket_linear_response(solved_1d_game):
    """As n grows, the gain is that of the first-order response to the others' predicted mean.

    The game is solved afresh as a Markov chain, through the Cole-Hopf transform.
    """
    steps = 40
    x = np.linspace(-2, 3, 201)
    transition = np.exp(-2 * steps * (x[:, None] - x) ** 2)
    transition /= transition.sum(1, keepdims=True)
    dt = np.r_[0.5, np.ones(steps - 1), 0.5] / steps
    mean = np.ones(steps + 1)
    for _ in range(30):
        cost = dt[:, None] * np.sqrt(1 + (x - mean[:, None]) ** 2)
        psi = np.exp(-2 * x**2)
        transitions = []
        for k in range(steps, 0, -1):
            tilted = transition * psi * np.exp(-4 * cost[k])
            psi = tilted.sum(1)
            transitions.insert(0, tilted / psi[:, None])
        first = np.exp(-((x - 1) ** 2) / 0.18)
        laws = np.array(list(accumulate(transitions, np.matmul, initial=first / first.sum())))
        mean = (mean + laws @ x) / 2
    limit = 0
    value = np.zeros((len(x), len(x)))
    for k in range(steps, 0, -1):
        r = x - mean[k]
        controlled = transitions[k - 1]
        law = laws[k - 1]
        conditional_value = (value - dt[k] * np.outer(r / np.sqrt(1 + r**2), r)) @ controlled.T
        value = controlled @ conditional_value
        limit += 2 * law @ (controlled @ conditional_value**2 - value**2) @ law
    assert solved_1d_game.cost == pytest.approx(laws[0] @ (cost[0] - np.log(psi) / 4), rel=1e-3)
    lower, upper = (
        32 * ccnn.nash_gap(solved_1d_game, 32, bound=b, rounds=512).value
        for b in ("lower", "upper")
    )
    assert 0.6 * limit < lower < limit < upper < 1.8 * limit


def test_nash_gap_bounds_equal_exact_gap_without_noise():
    game = make_lq_game(sigma=0, initial=1.0)
    equilibrium = ccnn.solve_game(as_general_game(game))
    exact = float(ccnn.nash_gap(game, 100))
    for bound in ("lower", "upper"):
        assert ccnn.nash_gap(equilibrium, 100, bound=bound, rounds=2).value == pytest.approx(
            exact, 0.05
        )


def test_lower_bound_detects_interaction_through_std():
    equilibrium = ccnn.solve_game(
        make_crowd_game(running_cost=lambda t, x, mu, a: a**2 / 2 + (x - 3 * mu.std) ** 2)
    )
    gap = ccnn.nash_gap(equilibrium, 16, bound="lower")
    assert gap.value > 3 * gap.standard_error


@pytest.mark.parametrize("method", ["grid", "neural"])
@pytest.mark.slow
def test_policy_is_accurate_after_large_displacement(method, solved_1d_game):
    """In this game, a shifted start changes nothing in the frame of the mean."""
    equilibrium = ccnn.solve_game(make_crowd_game(initial=ccnn.Gaussian(1000.0, std=0.3)), method)
    z = torch.tensor([-0.6, 0, 0.6])
    far, near = (e.policy(0.37, e.flow(0.37).mean + z) for e in (equilibrium, solved_1d_game))
    np.testing.assert_allclose(far + 500, near + 0.5, atol=0.02)
    assert equilibrium.flow().std.item() == pytest.approx(
        solved_1d_game.flow().std.item(), rel=0.005
    )


@pytest.mark.parametrize(("method", "max_error_stds"), [("grid", 0.015), ("neural", 0.05)])
@pytest.mark.slow
def test_flow_mean_is_accurate_after_large_displacement(method, max_error_stds):
    game = make_lq_game(initial=ccnn.Gaussian(1000.0, std=0.3))
    equilibrium, exact = ccnn.solve_game(as_general_game(game), method), ccnn.solve_game(game)
    for t in (0.1, 0.37, 0.7, 1):
        assert (equilibrium.flow(t).mean - exact.flow(t).mean).abs() < max_error_stds * exact.flow(
            t
        ).std


@pytest.mark.slow
def test_solve_game_raises_for_unresolvable_displacement():
    with pytest.raises(ccnn.games.NoEquilibrium, match="frame that moves"):
        ccnn.solve_game(make_lq_game(initial=ccnn.Gaussian(1e5, std=0.3)), "neural")


@pytest.mark.parametrize("second", [2.0, 0.0])
def test_neural_solver_handles_deterministic_coordinate(second):
    game = ccnn.LQGame(Q=1, S=0.5, QT=1, sigma=[[0.3], [0.0]], initial=[1.0, second])
    exact = ccnn.solve_game(game).cost
    assert ccnn.solve_game(as_general_game(game)).cost == pytest.approx(exact, rel=2e-3)


def test_policy_raises_outside_coverage_unless_affine():
    nonlinear, affine = (
        ccnn.solve_game(game, "neural") for game in (make_crowd_game(), make_lq_game())
    )
    assert nonlinear.covers(0, [1, 2, 10]).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="too far from the population"):
        nonlinear.policy(0, [1, 10])
    exact = ccnn.solve_game(make_lq_game()).policy(0, 1000).item()
    assert affine.policy(0, 1000).item() == pytest.approx(exact, rel=5e-3)


@pytest.mark.parametrize(("method", "message"), [("grid", "core"), ("neural", "too heavy")])
def test_solve_game_raises_for_unresolvable_tail(method, message):
    rare = ccnn.GaussianMixture([1, 1e-5], [[0.0], [1000.0]], [[[0.1]], [[0.1]]])
    with pytest.raises((ccnn.games.NoEquilibrium, ValueError), match=message):
        ccnn.solve_game(make_lq_game(initial=rare), method)


@pytest.mark.parametrize(
    "cost",
    [
        lambda x, mu: (x - 60) ** 2 / 2 + 3 * (-((x - 30.5) ** 2)).exp(),  # far from the start
        lambda x, mu: (x - 3000) ** 2 / 2 + 3 * x.cos(),  # small beside the cost
    ],
)
def test_solve_game_raises_for_locally_nonconvex_cost(cost):
    with pytest.raises(ValueError, match="must be convex"):
        ccnn.solve_game(make_crowd_game(terminal_cost=cost), tolerance=0.02)


@pytest.mark.parametrize("costs", [{"QT": 1e3}, {"Q": 1e4, "QT": 1e4}])
def test_play_resolves_high_curvature_costs(costs):
    equilibrium = ccnn.solve_game(make_lq_game(**costs))
    result = ccnn.games.play(equilibrium, 4000, 1, seed=0)
    assert result.costs.mean().item() == pytest.approx(equilibrium.cost, rel=0.03)
    assert result.states.points.shape == result.actions.shape == (4000, 101, 1, 1)
