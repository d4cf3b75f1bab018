"""What ccnn assumes of the libraries and the process around it."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import ccnn
from ccnn.utils.parallel import parallel_map
from ccnn.utils.serialisation import read_file, write_file

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_ccnn_leaves_warning_filters_threads_and_start_method_unchanged():
    code = """
import multiprocessing, threading, warnings, torch
filters = list(warnings.filters)
import ccnn
problem = ccnn.models.double_well()
net = ccnn.fit(problem, effort=0.02)
ccnn.wasserstein(torch.eye(3), torch.ones(4, 3))
ccnn.explore(net, problem), ccnn.explore("game"), ccnn.plots.densities(net(problem.sample(2)))
assert warnings.filters == filters, [f for f in warnings.filters if f not in filters]
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "%|" not in process.stderr  # no bar in a log


@pytest.mark.parametrize("enabled", [True, False])
def test_workers_take_the_callers_grad_mode(enabled):
    with ThreadPoolExecutor(1) as pool, torch.set_grad_enabled(enabled):
        assert list(parallel_map(lambda _: torch.is_grad_enabled(), [0], pool)) == [enabled]


def test_non_cpu_default_device_raises_and_the_suggested_context_works():
    problem, game = ccnn.models.double_well(), ccnn.LQGame(Q=1, S=0.5, sigma=0.5, initial=1.0)
    for call in (lambda: problem.sample(2, seed=0).path, lambda: ccnn.solve_game(game).cost):
        expected = call()
        with torch.device("meta"):
            with pytest.raises(RuntimeError, match="default device"):
                call()
            with torch.device("cpu"):
                torch.testing.assert_close(call(), expected)


def test_parallel_map_raises_for_unpicklable_work_and_asynchronous_clients():
    lock = threading.Lock()
    with ThreadPoolExecutor(1) as pool, pytest.raises(TypeError, match="cannot be sent"):
        list(parallel_map(lambda _: lock.locked(), [0], pool))
    # Waiting on an asynchronous client would block the loop that serves it.
    with pytest.raises(TypeError, match="not asynchronous"):
        parallel_map(abs, [0], SimpleNamespace(get_executor=None, asynchronous=True))


@posix
def test_solve_on_a_forked_pool_is_bitwise_equal():
    problem = ccnn.models.double_well()
    scenarios = problem.sample(4, seed=0)
    expected = ccnn.solve(problem.sde, scenarios)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert torch.equal(
            ccnn.solve(problem.sde, scenarios, executor=pool).weights, expected.weights
        )


def test_no_equilibrium_error_survives_pickling():
    error = ccnn.games.NoEquilibrium("why", ccnn.solve_game(ccnn.games.crowd()))
    assert str(pickle.loads(pickle.dumps(error))) == "why"


def test_write_file_round_trips_views_empty_tensors_and_numpy_scalars(tmp_path):
    base = torch.arange(12.0).reshape(3, 4)
    tensors = [base, base.T, base[1], base[:, :0], base[0, 0], base.bfloat16(), base > 3]
    write_file(
        {"tensors": tensors, "numbers": [np.float32(0.5), np.int64(3)]}, tmp_path / ("n" * 250)
    )
    restored = read_file(tmp_path / ("n" * 250))
    torch.testing.assert_close(restored["tensors"], tensors)
    assert restored["numbers"] == [0.5, 3]


@posix
def test_save_preserves_permissions_and_replaces_only_regular_files(tmp_path):
    law, path, pipe = ccnn.Gaussian(0, std=1), tmp_path / "law", tmp_path / "pipe"
    path.touch(0o600)
    law.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    for target in (pipe, tmp_path):
        with pytest.raises(ValueError, match="directory or a device"):
            law.save(target)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_dates_are_plotted_as_dates(zone):
    days = pd.date_range("2020-03-01", periods=3, tz=zone)
    assert ccnn.plots.lines(days, {"": [1, 2, 3]}).data[0].x[1].startswith("2020-03-02")
