"""Games with common noise: closed forms, and one game beside mean-field-tools.

Run `python -m benchmarks.games`.
"""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import ccnn
from tests import game_cases

# The interbank game of mean-field-tools' own example, with its sizes and training settings.
LENDING, INCENTIVE, RUNNING_COST, TERMINAL_COST = 2.0, 1.0, 10.0, 0.1
CORRELATION, INITIAL_STD = 0.3, 2.0
PEER_PATH_COUNT, PEER_TIME_COUNT = 10_000, 101
PEER_TRAINING = {"batch_size": 512, "number_of_iterations": 100, "number_of_batches": 100}
PEER_TIME_FACTOR = 4  # the peer iterates until it has taken this many times ccnn's time
MAX_PEER_ITERATION_COUNT = 201


def time_once(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the result of `call`, its wall-clock seconds and its CPU seconds."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = call()
    return result, time.perf_counter() - start, time.process_time() - cpu_start


def create_interbank_case() -> game_cases.Case:
    """Return the interbank game, given only as functions, with its closed form."""
    initial = ccnn.Gaussian(0.0, std=INITIAL_STD)
    exact = ccnn.games.SystemicRisk(
        a=LENDING,
        q=INCENTIVE,
        eps=RUNNING_COST,
        c=TERMINAL_COST,
        sigma=1,
        rho=CORRELATION,
        initial=initial,
    )
    functions = exact.drift, exact.running_cost, exact.terminal_cost
    game = ccnn.Game(*functions, sigma=exact.sigma, sigma0=exact.sigma0, initial=initial)
    return game_cases.Case(
        game, lambda t, x, mean: exact.gain(t) * (mean - x), ccnn.solve_game(exact).cost
    )


def solve_with_peer(seconds: float) -> Callable[[float, Tensor, ccnn.Law], Tensor]:
    """Return the policy of mean-field-tools at its first iteration to end after `seconds`."""
    from mean_field_tools import deep_bsde as peer

    torch.manual_seed(0)
    times = torch.linspace(0, 1, PEER_TIME_COUNT)
    paths = peer.CommonNoiseFiltration(1, times, PEER_PATH_COUNT, CORRELATION, seed=0)

    def compute_gap(state: Any) -> Tensor:
        return state.forward_mean_field - state.forward_process

    forward = peer.NumericalForwardSDE(
        paths,
        INITIAL_STD * torch.randn(PEER_PATH_COUNT, 1, 1),
        lambda state: (LENDING + INCENTIVE) * compute_gap(state) - state.backward_process,
        lambda state: torch.ones_like(state.time_process),
    )
    backward = peer.BackwardSDE(
        lambda state: -TERMINAL_COST * compute_gap(state)[:, -1],
        paths,
        ["time_process", "forward_process", "forward_mean_field"],
        lambda state: (
            (INCENTIVE**2 - RUNNING_COST) * compute_gap(state)
            - (LENDING + INCENTIVE) * state.backward_process
        ),
    )
    sizes = {"number_of_layers": 2, "number_of_nodes": 18, "optimizer": torch.optim.Adam}
    network = backward.initialize_approximator(sizes)
    flow = peer.CommonNoiseMeasureFlow(paths)
    flow.initialize_approximator(
        nn_args=sizes, training_args={"training_strategy_args": dict(PEER_TRAINING)}
    )
    deadline = time.perf_counter() + seconds
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        peer.ForwardBackwardSDE(paths, forward, backward, flow, lambda i: 0.5).backward_solve(
            MAX_PEER_ITERATION_COUNT,
            approximator_args={"training_strategy_args": dict(PEER_TRAINING)},
            stop_condition_callback=lambda: time.perf_counter() > deadline,
        )

    def compute_action(t: float, x: Tensor, mu: ccnn.Law) -> Tensor:
        inputs = torch.cat([torch.full_like(x, t), x, mu.mean.expand_as(x)], -1)
        return INCENTIVE * (mu.mean - x) - network.detached_call(inputs.float())

    return compute_action


def measure_case(name: str, case: game_cases.Case) -> dict[str, Any]:
    """Solve one game, and return a row with its times and its relative errors."""
    equilibrium, seconds, cpu_seconds = time_once(lambda: ccnn.solve_game(case.game))
    return {
        "operation": "solve_game",
        "size": name,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "error": game_cases.measure_policy_error(case, equilibrium.policy),
        "cost_error": abs(equilibrium.cost / case.cost - 1),
    }


def measure_cases(device: str = "cpu") -> Iterator[dict[str, Any]]:
    """Yield a row for each game; `error` is that of the policy in L2. All run on the CPU."""
    ccnn.solve_game(game_cases.create_linear_quadratic_case().game, tolerance=1)  # compiles
    yield measure_case("translation invariant", game_cases.create_translation_invariant_case())
    yield measure_case("anticipating", game_cases.create_anticipating_case())
    yield measure_case("linear-quadratic", game_cases.create_linear_quadratic_case())
    yield measure_case("price impact", game_cases.create_price_impact_case())
    case = create_interbank_case()
    row = measure_case("interbank", case)
    with contextlib.suppress(ImportError):
        policy, seconds, cpu_seconds = time_once(
            lambda: solve_with_peer(PEER_TIME_FACTOR * row["seconds"])
        )
        row |= {
            "peer": "mean-field-tools",
            "peer_seconds": seconds,
            "peer_cpu_seconds": cpu_seconds,
            "peer_error": game_cases.measure_policy_error(case, policy),
        }
    yield row
    yield measure_case(
        "anticipating, d = 5", game_cases.create_anticipating_case(5, is_rotated=True)
    )


if __name__ == "__main__":
    for result in measure_cases():
        fields = (f"{k}={v:.3g}" if isinstance(v, float) else v for k, v in result.items())
        print(*fields, sep=" | ", flush=True)
