"""Timing functions shared by all benchmarks."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from benchmarks.memory import measure_peak_memory

MAX_CALL_COUNT = 200  # timed calls for one median, including the warm-up call
ALTERNATION_COUNT = 5  # calls of each function in `time_alternately`


def _time_once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_call(call: Callable[[], Any], budget: float = 0.5, is_warm: bool = False) -> float:
    """Return the median seconds of `call` after a warm-up, repeating it for `budget` seconds."""
    times: list[float] = [0.0] if is_warm else []  # the first entry is that of the warm-up
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < MAX_CALL_COUNT):
        times.append(_time_once(call))
    return median(times[1:])


def time_alternately(call: Callable[[], Any], peer_call: Callable[[], Any]) -> tuple[float, float]:
    """Return the median seconds of both calls, interleaved so that they see the same load."""
    pairs = [(_time_once(call), _time_once(peer_call)) for _ in range(ALTERNATION_COUNT)]
    times, peer_times = zip(*pairs)
    return median(times), median(peer_times)


def make_row(
    operation: str,
    size: str,
    call: Callable[[], Any],
    peer: str = "",
    peer_call: Callable[[], Any] | None = None,
) -> dict[str, Any]:
    """Time `call` and then `peer_call`, and return a row of the benchmark table."""
    seconds = time_call(call)
    peer_seconds = float("nan") if peer_call is None else time_call(peer_call)
    return dict(
        operation=operation,
        size=size,
        seconds=seconds,
        peak_mb=measure_peak_memory(call),
        peer=peer,
        peer_seconds=peer_seconds,
    )
