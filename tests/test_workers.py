"""Other processes, interrupts and checkpoints."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import torch
from distributed import Client, LocalCluster

import ccnn
from ccnn.simulators.cpu import kernel
from ccnn.studies.runner import Study, run_study
from ccnn.training import loop
from ccnn.utils.parallel import parallel_map


def make_problem(hook=lambda t: None):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: hook(t) or x - x**3 + (mu.mean - x).sin(), 0.5, 0.25)
    return ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.6)), 1, 40)


def compute_results(problem, executor):
    scenarios = problem.sample(1100, seed=0)
    particles = ccnn.simulate(problem.sde, scenarios, 400, seed=0, executor=executor)
    law = ccnn.solve(problem.sde, scenarios, tolerance=2e-3, executor=executor)
    net = ccnn.fit(problem, effort=0.02, executor=executor, progress=False)
    return particles.points, law.points, law.weights, net(scenarios).means


@pytest.fixture(scope="module")
def local_results():
    return compute_results(make_problem(), None)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_results_are_bitwise_equal_across_executors(local_results, two_threads):
    threaded = compute_results(make_problem(), None)
    assert all(map(torch.equal, threaded[:3], local_results))
    # BLAS roundoff depends on the thread count.
    torch.testing.assert_close(threaded[3], local_results[3], atol=1e-3, rtol=0)
    spawn = multiprocessing.get_context("spawn")
    for executor in ThreadPoolExecutor(3), ProcessPoolExecutor(1, spawn):
        with executor:
            assert all(map(torch.equal, compute_results(make_problem(), executor), threaded))


FORK_SCRIPT = """
import multiprocessing, signal
from concurrent.futures import ProcessPoolExecutor
import torch, ccnn

torch.set_num_threads(2)
torch.ones(10**6).sin().sum()
matrix = torch.eye(64)
drifts = [
    lambda t, x, mu: torch.sin(mu.mean - x),
    lambda t, x, mu: -(x.expand(*x.shape[:-1], 64) @ matrix).mean(-1, keepdim=True),
]
sdes = [ccnn.MeanFieldSDE(drift, 0.5, 0.25) for drift in drifts]
scenarios = ccnn.Problem(sdes[0], ccnn.Gaussian(0.0, std=0.3), 1, 4).sample(8, seed=0)
local_laws = [ccnn.simulate(sde, scenarios, 2000, seed=0) for sde in sdes]
# The timeout starts at the fork. It kills a deadlocked worker, which breaks the pool.
with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), signal.alarm, (60,)) as pool:
    for sde, expected in zip(sdes, local_laws):
        actual = ccnn.simulate(sde, scenarios, 2000, seed=0, executor=pool)
        assert torch.equal(actual.points, expected.points)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_worker_does_not_deadlock_after_threaded_work():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True)


def test_a_spawned_worker_uses_the_callers_default_dtype(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: torch.tensor([0.1]) * (mu.mean - x**3), 0.5, 0.25)
    problem = ccnn.Problem(sde, ccnn.Gaussian(0.0, std=0.3), 1, 10)
    scenarios = problem.sample(3, seed=0, dtype=torch.float64)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for run in (partial(ccnn.simulate, particles=50, seed=0), ccnn.solve):
            remote = run(sde, scenarios, executor=pool)
            assert torch.equal(remote.points, run(sde, scenarios).points)
        assert pool.submit(torch.get_default_dtype).result() == torch.float32


def test_an_executor_leaves_the_thread_counts_unchanged(two_threads):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.get_num_threads).result()
        expected = pool.submit(torch.__config__.parallel_info).result()
        (during,) = parallel_map(lambda _: torch.__config__.parallel_info(), [0], pool)
        assert "_get_max_threads() : 2" not in during
        assert pool.submit(torch.__config__.parallel_info).result() == expected


@pytest.mark.slow
def test_dask_results_are_bitwise_equal_after_a_worker_exits(tmp_path):
    def exit_once(t):
        if t > 0.5 and multiprocessing.parent_process() and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    def drift(t, x, mu):
        return exit_once(t) or x - x**3 + (mu.mean - x).sin()

    problem = make_problem()
    problem.sde = ccnn.MeanFieldSDE(drift, 0.5, 0.25)
    local_results = compute_results(problem, None)  # of this drift, whose branch is not traced
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        assert all(map(torch.equal, compute_results(problem, client), local_results))
    assert (tmp_path / "died").exists()


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("entry_point", ["simulate", "solve", "fit", "study", "kernel"])
def test_sigint_stops_the_worker_threads_mid_chunk(
    entry_point, two_threads, tmp_path, request, monkeypatch
):
    calls, handler = count(), signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def interrupt(t=0):  # a branch on `t` keeps the steps in torch
        is_worker = threading.current_thread() is not threading.main_thread()
        if t >= 0 and is_worker and next(calls) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    problem = make_problem(interrupt)
    if entry_point == "kernel":
        problem, entry_point, advance_tile = make_problem(), "simulate", kernel._advance_tile
        monkeypatch.setattr(
            kernel, "_advance_tile", lambda *args: interrupt() or advance_tile(*args)
        )
    problem.steps = 400
    scenarios = problem.sample(2000, seed=0)
    study = Study("", list, lambda: [{"n": len(ccnn.simulate(problem.sde, scenarios))}])
    with pytest.raises(KeyboardInterrupt):
        if entry_point == "fit":
            ccnn.fit(problem, progress=False)
        elif entry_point == "study":
            run_study(study, tmp_path / "table", [{}], progress=False)
        else:
            getattr(ccnn, entry_point)(problem.sde, scenarios)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ccnn")]
    assert next(calls) < 100  # one complete chunk would make several times as many calls


def test_fit_resumed_from_a_checkpoint_equals_an_uninterrupted_fit(tmp_path, monkeypatch):
    def fit(seed=0, **options):
        return ccnn.fit(make_problem(), seed, 0.05, progress=False, **options)

    def interrupt():
        if next(steps) == 70:
            raise KeyboardInterrupt

    uninterrupted, steps, path = fit(), count(), tmp_path / "checkpoint"
    monkeypatch.setattr(loop, "check_cancelled", interrupt)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=path)
    resumed = fit(checkpoint=path)
    assert next(steps) < uninterrupted.history["step"][-1] + 10  # it did not start again
    assert resumed.history == uninterrupted.history
    resumed.report["seconds"] = uninterrupted.report["seconds"]
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        fit(seed=1, checkpoint=path)


def test_fit_shards_on_particles_matches_the_exact_law(tmp_path):
    problem, paths = ccnn.models.ou_gaussian(), [tmp_path / str(k) for k in range(4)]
    for k, path in enumerate(paths):
        scenarios = problem.sample(200, seed=0, first=200 * k)
        ccnn.networks.save_shard(
            path, scenarios, problem.exact(scenarios).sample(20 + 20 * k, seed=k)
        )
    net, test_scenarios = (
        ccnn.networks.fit_shards(paths, effort=0.1, progress=False),
        problem.sample(100, seed=1),
    )
    assert ccnn.wasserstein(net(test_scenarios), problem.exact(test_scenarios)).mean() < 0.01
    assert sorted(tmp_path.iterdir()) == paths  # the scratch file is gone
