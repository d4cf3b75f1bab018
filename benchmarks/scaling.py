"""Every public function at a tenth of its usual size, at that size, and at ten times it."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import ccnn
from benchmarks.memory import measure_peak_memory
from benchmarks.scaling_cases import CASES, QUADRATIC_CASES, Keywords
from benchmarks.timing import _time_once, time_call

MAX_TIME_RATIO = 12  # for ten times the input
BUDGET_SECONDS = 0.1  # of repeated calls for one median
MAX_REPEATED_SECONDS = 1.0  # a longer call is timed once, while its memory is measured


def _get_function(member: Any) -> Any:
    """Return the function behind a class member, or None if ccnn does not define one."""
    for attribute in ("fget", "func", "__func__"):
        member = getattr(member, attribute, member)
    return member if inspect.isfunction(member) and member.__module__.startswith("ccnn") else None


def list_public_names() -> list[str]:
    """Return the public functions, classes and methods; a method under its first public class."""
    objects = {name: getattr(ccnn, name) for name in ccnn.__all__}
    for prefix, module in list(objects.items()):
        if inspect.ismodule(module):
            objects |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    names: dict[Any, str] = {}
    for name, value in objects.items():
        if callable(value):
            names.setdefault(value, name)
    classes = sorted(filter(inspect.isclass, names), key=lambda cls: len(cls.__mro__))
    for cls in classes:
        for method in dir(cls):
            function = _get_function(inspect.getattr_static(cls, method, None))
            is_public = method == "__call__" or not method.startswith("_")
            is_inherited = any(base in names and method in dir(base) for base in cls.__mro__[1:])
            if function and is_public and not is_inherited:
                names[cls, method] = f"{names[cls]}.{method}"
    return list(names.values())


def list_sizes(case: str) -> list[int]:
    usual_size = CASES[case][0]
    return [size for size in (usual_size // 10, usual_size, 10 * usual_size) if size]


def make_call(case: str, size: int) -> Callable[[], Any]:
    """Return a call of the function that `case` names, on inputs of `size`."""
    *path, name = case.split(":")[0].split(".")
    owner = reduce(getattr, path, ccnn)
    arguments = list(CASES[case][2](size))
    keywords = arguments.pop() if isinstance(arguments[-1], Keywords) else {}
    if inspect.isclass(owner):
        if isinstance(inspect.getattr_static(owner, name), property | cached_property):
            return partial(getattr, arguments[0], name)
        owner = arguments.pop(0)
    return partial(getattr(owner, name), *arguments, **keywords)


def _measure_call(call: Callable[[], Any]) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of `call`."""
    times: list[float] = []
    peak_mb = measure_peak_memory(lambda: times.append(_time_once(call)))
    if times[0] > MAX_REPEATED_SECONDS:
        return times[0], peak_mb
    return time_call(call, BUDGET_SECONDS, is_warm=True), peak_mb


def measure_cases(device: str, selection: Sequence[str] = ("",)) -> Iterator[dict[str, Any]]:
    """Yield a row for each size of the cases whose names contain an item of `selection`."""
    if not (cases := [case for case in CASES if any(part in case for part in selection)]):
        raise SystemExit(f"No case's name contains any of {selection}; see scaling_cases.py.")
    ratios = {}
    for case in cases:
        make_call(case, list_sizes(case)[0])()  # compiles, imports and fills the caches
        gc.collect()
        gc.freeze()  # or each measurement would traverse every imported object
        peer: dict[str, Any] = {}
        for size in list_sizes(case):
            seconds, peak_mb = _measure_call(make_call(case, size))
            label = f"{size:,} {CASES[case][1]}"
            yield dict(operation=case, size=label, seconds=seconds, peak_mb=peak_mb, **peer)
            if peer and case not in QUADRATIC_CASES:
                ratios[f"{case}, {label}"] = seconds / peer["peer_seconds"]
            peer = {"peer": "a tenth", "peer_seconds": seconds}
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True):
        if ratios[name] > MAX_TIME_RATIO:
            print(f"Over {MAX_TIME_RATIO} times a tenth: {name}: {ratios[name]:.1f}")
