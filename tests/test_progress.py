"""Long calls show a bar and short ones do not, under a clock that the tests advance."""

import io
import itertools
import threading

import pytest
import torch

import ccnn
from ccnn.utils import progress
from ccnn.utils.progress import make_progress_bar, refresh_progress, report_progress, track_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def capture_bars(monkeypatch):
    """Return a function that runs a call, with `seconds` between readings of the clock."""

    def run_call(call, seconds=2, stream_type=Terminal):
        monkeypatch.setattr(progress, "monotonic", itertools.count(0, seconds).__next__)
        monkeypatch.setattr("sys.stderr", stream := stream_type())
        call()
        assert not progress._ProgressBar._instances  # every bar is closed
        return stream.getvalue()

    return run_call


@report_progress
def run_inner_loop():
    list(track_progress(range(7)))


@report_progress
def run_outer_loop(count, progress=True):
    for _ in track_progress(range(count)):
        run_inner_loop()


def test_only_the_outermost_call_and_loop_have_a_bar(capture_bars):
    text = capture_bars(lambda: run_outer_loop(3))
    assert "run_outer_loop" in text and "/3" in text
    assert "run_inner_loop" not in text and "/7" not in text
    assert "/7" in capture_bars(lambda: run_outer_loop(1))


def test_short_calls_logs_and_progress_false_show_nothing(capture_bars):
    assert not capture_bars(lambda: run_outer_loop(3), seconds=0.01)
    assert not capture_bars(lambda: run_outer_loop(3), stream_type=io.StringIO)
    assert not capture_bars(lambda: run_outer_loop(3, progress=False))
    assert not capture_bars(lambda: run_outer_loop(3, False))


def test_the_environment_variable_hides_every_bar(capture_bars, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert not capture_bars(lambda: run_outer_loop(3))


def test_an_explicit_bar_replaces_the_bar_of_its_call_while_it_is_open(capture_bars):
    open_bars = []

    @report_progress
    def train_twice():
        for _ in range(2):
            refresh_progress()
            open_bars.append([bar.total for bar in progress._ProgressBar._instances])
            with make_progress_bar("training", 5, True):
                refresh_progress()
                open_bars.append([bar.total for bar in progress._ProgressBar._instances])

    capture_bars(train_twice)
    assert open_bars == [[None], [5], [None], [5]]


def test_an_error_closes_the_bar(capture_bars):
    @report_progress
    def divide_in_loop():
        return [1 / k for k in track_progress([2, 1, 0])]

    def expect_error():
        with pytest.raises(ZeroDivisionError):
            divide_in_loop()

    assert "/3" in capture_bars(expect_error)
    assert "run_inner_loop" in capture_bars(run_inner_loop)


@pytest.mark.parametrize(
    ("label", "call"),
    [
        ("Law.expect", lambda x: ccnn.Gaussian(x[0], std=1).expect(torch.cos)),
        ("sliced_wasserstein", lambda x: ccnn.sliced_wasserstein(x.repeat(500, 1, 1), x)),
        ("barron", lambda x: ccnn.barron(x, x + 1)),
        ("pairwise", lambda x: ccnn.pairwise(torch.sub, x, ccnn.Empirical(x))),
        ("solve_game", lambda x: ccnn.solve_game(ccnn.LQGame(Q=1, sigma=0.5, initial=1.0))),
    ],
)
def test_public_calls_report_their_progress(label, call, capture_bars):
    x = torch.linspace(0, 1, 60).view(10, 2, 3)
    assert label in capture_bars(lambda: call(x))


def test_bar_advances_during_one_long_library_call(capture_bars, monkeypatch):
    import ot

    emd, has_refreshed = ot.emd, threading.Event()

    def wait_for_refresh(*args, **kwargs):
        assert has_refreshed.wait(timeout=30)
        return emd(*args, **kwargs)

    def record_refresh():
        refresh_progress()
        has_refreshed.set()

    monkeypatch.setattr(ot, "emd", wait_for_refresh)
    monkeypatch.setattr("ccnn.utils.parallel.refresh_progress", record_refresh)
    monkeypatch.setattr("ccnn.metrics.wasserstein.MIN_SLOW_PLAN_SIZE", 0)
    x, distances = torch.linspace(0, 1, 20).view(10, 2), []
    assert "wasserstein" in capture_bars(lambda: distances.append(ccnn.wasserstein(x, x + 1)))
    assert distances[0].item() == pytest.approx(2**0.5)
