"""The peak memory of a call."""

import ctypes
import gc
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

RESET_PEAK_COMMAND = "5"  # for /proc/self/clear_refs


def _read_status_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure_peak_memory(call: Callable[[], Any]) -> float:
    """Return the megabytes by which `call` raises the memory in use: on CUDA, or with glibc."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - baseline) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that earlier calls freed
    Path("/proc/self/clear_refs").write_text(RESET_PEAK_COMMAND)
    baseline = _read_status_mb("VmRSS")
    call()
    return _read_status_mb("VmHWM") - baseline
