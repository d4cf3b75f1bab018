"""Games with common noise or a mean action, against closed forms and a brute-force tree."""

import math

import numpy as np
import pytest
import torch
from game_cases import (
    SIGMA,
    SIGMA0,
    create_anticipating_case,
    create_game,
    create_linear_quadratic_case,
    create_price_impact_case,
    create_translation_invariant_case,
    measure_policy_error,
)
from game_tree import NODES, extrapolate_trees
from hypothesis import given, settings
from hypothesis import strategies as st

import ccnn
from ccnn.games import NoEquilibrium, measure_exploitability
from ccnn.games.master.splines import interpolate_cubic

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def case():
    return create_anticipating_case()


@pytest.fixture(scope="module")
def equilibrium(case):
    return ccnn.solve_game(case.game)


def test_anticipating_game_matches_closed_form(case, equilibrium):
    assert equilibrium.cost == pytest.approx(case.cost, rel=5e-4)
    assert measure_policy_error(case, equilibrium.policy, shock_count=8) < 2e-3


@slow
@pytest.mark.parametrize(
    "create_case",
    [create_translation_invariant_case, create_linear_quadratic_case, create_price_impact_case],
)
def test_game_matches_closed_form(create_case):
    case = create_case()
    equilibrium = ccnn.solve_game(case.game)
    assert equilibrium.cost == pytest.approx(case.cost, rel=5e-4)
    assert measure_policy_error(case, equilibrium.policy) < 2e-3


@slow
def test_network_matches_closed_form_in_five_dimensions():
    case = create_anticipating_case(5, is_rotated=True)
    equilibrium = ccnn.solve_game(case.game)
    assert equilibrium.method == "neural"
    assert equilibrium.cost == pytest.approx(case.cost, rel=5e-3)
    assert measure_policy_error(case, equilibrium.policy) < 0.01


TREE_GAMES = {
    "variance": (
        lambda x, mu: 3 * mu.variance * (x - mu.mean / 2) ** 2,
        lambda x, mu: (1 + 4 * x**2) ** 0.5 + 2 * mu.variance * x,
    ),
    "quantile": (
        lambda x, mu: (x - mu.quantile(0.8) / 2) ** 2,
        lambda x, mu: (1 + 4 * (x + mu.quantile(0.1) / 2) ** 2) ** 0.5,
    ),
}


@slow
@pytest.mark.parametrize("statistic", TREE_GAMES)
def test_game_matches_brute_force_on_trees(statistic):
    costs = TREE_GAMES[statistic]
    options = {"sigma": SIGMA, "sigma0": SIGMA0, "initial_mean": 0.5, "initial_std": 0.3}
    cost, _, _, *actions = extrapolate_trees(*costs, **options)
    equilibrium = ccnn.solve_game(create_game(*costs))
    assert equilibrium.cost == pytest.approx(cost, rel=5e-3)
    is_central = abs(NODES - 0.5) < 0.9
    actual = equilibrium.policy(0.0, NODES[is_central]).flatten().numpy()
    expected = np.array(actions)[is_central]
    assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)


@slow
def test_tree_matches_closed_form():
    costs = lambda x, mu: (x - mu.mean / 2) ** 2, lambda x, mu: (x - mu.mean / 2) ** 2 / 2
    options = {"sigma": SIGMA, "sigma0": SIGMA0, "initial_mean": 0.5, "initial_std": 0.3}
    summary = extrapolate_trees(*costs, **options)[:3]
    assert summary == pytest.approx([0.31832, 0.23467, 0.10361], rel=1e-3)


@slow
def test_mean_action_without_common_noise_matches_riccati_equations():
    """With a cost 2 a A, the mean action is -u / 3, and plain iteration on it diverges."""
    game = ccnn.Game(
        lambda t, x, mu, a: a,
        lambda t, x, mu, a: a**2 / 2 + 2 * a * mu.mean_action,
        lambda x, mu: x**2 / 2,
        sigma=0.5,
        initial=ccnn.Gaussian(1.0, std=0.3),
    )
    equilibrium = ccnn.solve_game(game, tolerance=0.02)
    assert equilibrium.flow().mean.item() == pytest.approx(3 / 4, abs=1e-3)
    actions = equilibrium.policy(0.0, [1.0, 2.0]).flatten().tolist()
    assert actions == pytest.approx([-1 / 4, -3 / 4], abs=1e-3)
    result = ccnn.games.play(equilibrium, players=400, rounds=8, seed=0)
    assert result.costs.mean().item() == pytest.approx(equilibrium.cost, rel=0.06)


def test_sde_follows_exact_drift_along_shock(equilibrium):
    times = torch.linspace(0, 1, 21, dtype=torch.float64)
    scenarios = ccnn.Scenarios(equilibrium.game.initial, -times[None, :, None], times)

    def compute_slope(y):
        return y + y.tanh()

    def compute_drift(t, x, mu):
        return mu.expect(lambda z: compute_slope(z + mu.mean)) / 2 - compute_slope(x + mu.mean)

    exact_sde = ccnn.MeanFieldSDE(compute_drift, SIGMA, SIGMA0)
    actual, expected = (ccnn.solve(sde, scenarios) for sde in (equilibrium.sde, exact_sde))
    assert ccnn.wasserstein(actual, expected).item() < 2e-4


@pytest.mark.parametrize(
    ("law", "feature"),
    [
        (ccnn.Gaussian(8.0, std=0.3), "mean"),
        (ccnn.Gaussian(0.3, std=1.0), "variance"),
        (ccnn.Empirical([0.0, 0.6]), "tails"),
    ],
)
def test_policy_raises_for_unfamiliar_law(equilibrium, law, feature):
    with pytest.raises(ccnn.OutOfRangeError, match=f"`{feature}`"):
        equilibrium.policy(0.5, law.mean, law)
    assert equilibrium.policy(0.5, law.mean, law, extrapolate=True).isfinite().all()


def test_sde_raises_for_unfamiliar_law(equilibrium):
    scenarios = equilibrium.problem(10, ccnn.Gaussian(9.0, std=0.3)).sample(1, seed=0)
    with pytest.raises(ccnn.OutOfRangeError, match="`mean`"):
        equilibrium.sde.drift(torch.tensor(0.0), scenarios.initial.mean[None], scenarios.initial)


def test_policy_is_accurate_for_any_accepted_gaussian(case, equilibrium):
    @settings(max_examples=20, derandomize=True, deadline=None)
    @given(t=st.floats(0, 1), mean=st.floats(-0.4, 1.0), std=st.floats(0.27, 0.36))
    def check_policy(t, mean, std):
        mu = ccnn.Gaussian(mean, std=std).to(torch.float64)
        x = mu.quantile([0.05, 0.5, 0.95])
        assert torch.allclose(equilibrium.policy(t, x, mu), case.policy(t, x, mu.mean), atol=5e-3)

    check_policy()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(gaps=st.lists(st.floats(0.5, 1), min_size=3, max_size=9), slope=st.floats(-3, 3))
def test_spline_is_exact_for_affine_function(gaps, slope):
    nodes = torch.tensor(gaps, dtype=torch.float64).cumsum(0)[None]
    x = torch.linspace(-2, 12, 30, dtype=torch.float64)[None]
    values = interpolate_cubic(nodes, 1 + slope * nodes[..., None], x)
    assert torch.allclose(values[..., 0], 1 + slope * x)


@slow
def test_exploitability_of_equilibrium_is_negligible(equilibrium):
    assert 0 < equilibrium.exploitability < 1e-4 * equilibrium.cost


@slow
@pytest.mark.parametrize("others", ["equilibrium", "policy"])
def test_exploitability_matches_exact_regret(case, equilibrium, others):
    """The error has population mean 0, so the exact policy stays the best response either way."""

    def compute_policy(t, x, mu):
        return case.policy(t, x, mu.mean) + 0.1 * (x - mu.mean) / mu.std

    regret = measure_exploitability(equilibrium, compute_policy, others, rounds=32)
    if others == "policy":
        assert regret.value == pytest.approx(0.1**2 / 2, rel=0.1)
    else:  # a player who deviates alone ends further from the mean than the others
        assert 0.1**2 / 2 < regret.value < 0.1**2


@slow
def test_exploitability_matches_exact_regret_of_constant_error(case, equilibrium):
    regret = measure_exploitability(
        equilibrium, lambda t, x, mu: case.policy(t, x, mu.mean) + 0.1, rounds=32
    )
    assert regret.value == pytest.approx(0.1**2 / 2, rel=0.03)


def test_exploitability_detects_solution_of_another_game():
    """The best response does not rely on the solution: here that ignores the terminal cost."""
    options = {"sigma": 0.5, "sigma0": 0.3, "initial": 1.0}
    game = ccnn.LQGame(QT=1, **options)
    idle = ccnn.solve_game(ccnn.LQGame(**options)).with_game(game)
    variance = 0.5**2 + 0.3**2
    exact = (1 + variance) / 2 - (1 / 4 + variance * math.log(2) / 2)
    bound = measure_exploitability(idle)
    assert exact - 2 * bound.standard_error < bound.value < 1.3 * exact


@slow
def test_nash_gap_bounds_bracket_exact_gap_under_common_noise():
    game = ccnn.LQGame(QT=1, ST=-1, sigma=0.5, sigma0=0.3, initial=ccnn.Gaussian(1.0, std=0.3))
    functions = game.drift, game.running_cost, game.terminal_cost
    general = ccnn.Game(*functions, sigma=0.5, sigma0=0.3, initial=game.initial)
    equilibrium = ccnn.solve_game(general)
    exact = ccnn.nash_gap(game, 10).value
    lower, upper = (ccnn.nash_gap(equilibrium, 10, bound=bound) for bound in ("lower", "upper"))
    assert lower.value == pytest.approx(exact, abs=3 * lower.standard_error + 0.1 * exact)
    assert exact - 2 * upper.standard_error < upper.value < 4 * exact


@slow
def test_play_has_mean_field_cost(case, equilibrium):
    costs = ccnn.games.play(equilibrium, players=100, rounds=256, seed=0).costs.mean(0)
    assert costs.mean().item() == pytest.approx(case.cost, abs=3 * costs.std().item() / 16)


@slow
def test_fit_and_stress_test_accept_equilibrium_sde(equilibrium):
    problem = equilibrium.problem(25)
    net = ccnn.fit(problem, effort="quick", seed=0, progress=False)
    test = ccnn.reverse_stress_test(net, problem, lambda law: law.mean[..., 0], above=0.6)
    assert float(test.confirmed) == pytest.approx(0.6, abs=0.01)


@slow
def test_solve_game_raises_where_riccati_equation_blows_up():
    game = ccnn.LQGame(QT=1, ST=3, sigma=0.5, sigma0=0.3, initial=1.0)
    with pytest.raises(NoEquilibrium, match=r"before t = 0\.5"):
        ccnn.solve_game(game, "grid")


def test_solve_game_raises_for_self_reinforcing_mean_action():
    game = ccnn.Game(
        lambda t, x, mu, a: a,
        lambda t, x, mu, a: a**2 / 2 - a * mu.mean_action,
        lambda x, mu: x**2,
        sigma=0.5,
        initial=1.0,
    )
    with pytest.raises(NoEquilibrium, match="mean action"):
        ccnn.solve_game(game)


@pytest.mark.parametrize("name", ["sigma", "sigma0"])
def test_game_raises_for_controlled_volatility(name):
    with pytest.raises(TypeError, match=f"`{name}` .* controls the volatility"):
        create_game(lambda x, mu: 0, lambda x, mu: x**2, **{name: lambda t, x, mu, a: a})


def test_game_raises_for_mean_action_in_terminal_cost():
    with pytest.raises(ValueError, match="never in `terminal_cost`"):
        create_game(lambda x, mu: 0, lambda x, mu: x * mu.mean_action)


def create_bounded_game(dim, sigma0=None):
    def compute_drift(t, x, mu, a):
        return (1 + t) * a + mu.mean.sin() - x

    costs = lambda x, mu: 0, lambda x, mu: (1 + (x + mu.mean) ** 2).sqrt()
    return create_game(*costs, compute_drift, dim, sigma0=sigma0, bounds=(-0.3, 1))


@pytest.mark.parametrize(
    "game",
    [
        ccnn.games.SystemicRisk(initial=ccnn.Gaussian(0.5, std=0.3)),
        pytest.param(create_bounded_game(1), marks=slow),
        pytest.param(create_bounded_game(2), marks=slow),
        pytest.param(create_bounded_game(1, 0.3), marks=slow),
        pytest.param(create_bounded_game(2, 0.3), marks=slow),
    ],
    ids=["riccati", "grid", "neural", "master_grid", "master_neural"],
)
def test_loaded_equilibrium_answers_as_before(game, tmp_path):
    original = ccnn.solve_game(game, tolerance=0.02)
    original.save(tmp_path / "game.safetensors")
    loaded = ccnn.load(tmp_path / "game.safetensors")
    mu = original.flow([0.4])
    x, t = mu.sample(50, seed=0), torch.tensor(0.4, dtype=torch.float64)
    assert torch.equal(loaded.policy(t, x, mu), original.policy(t, x, mu))
    assert torch.equal(loaded.gradient(t, x, mu), original.gradient(t, x, mu))
    assert torch.equal(loaded.flow().variance, original.flow().variance)
    assert (loaded.cost, loaded.exploitability) == (original.cost, original.exploitability)
    assert loaded.exploitability < 1e-3 * loaded.cost
    assert torch.allclose(loaded.sde.drift(t, x, mu), original.sde.drift(t, x, mu), atol=0.01)
    if not isinstance(game, ccnn.LQGame):
        with pytest.raises(ValueError, match="with_game"):
            ccnn.nash_gap(loaded, 2, rounds=2)
    costs = [ccnn.games.play(e, 3, 2, seed=0).costs for e in (loaded.with_game(game), original)]
    assert torch.equal(*costs)


def test_with_game_raises_for_another_game(equilibrium):
    with pytest.raises(ValueError, match=r"sigma0 \[\[0.5\]\]; expected \[\[0.3\]\]"):
        equilibrium.with_game(create_anticipating_case(sigma0=0.5).game)
