"""The scaling benchmark covers every public function."""

from fnmatch import fnmatchcase

import pytest

import ccnn
from benchmarks.scaling import list_public_names, list_sizes, make_call
from benchmarks.scaling_cases import CASES, QUADRATIC_CASES, REASONS

NAMES = set(list_public_names())
NAMES_WITH_CASES = {case.split(":")[0] for case in CASES}
PATTERNS = " ".join(REASONS.values()).split()


def test_the_public_names_include_functions_methods_and_namespaces():
    assert {"solve", "Law.quantile", "Law.mean", "LawNet.forward", "plots.densities"} <= NAMES


def test_every_public_function_has_a_case_or_a_reason_to_have_no_size():
    names = NAMES - NAMES_WITH_CASES
    missing = sorted(name for name in names if not any(fnmatchcase(name, p) for p in PATTERNS))
    assert not missing, "Add these to CASES or REASONS in benchmarks/scaling_cases.py"


def test_every_case_and_reason_names_a_public_function():
    assert not NAMES_WITH_CASES - NAMES
    assert not [p for p in PATTERNS if not any(fnmatchcase(name, p) for name in NAMES)]


def test_a_function_whose_time_is_quadratic_says_so():
    for case in QUADRATIC_CASES:
        assert "quadratic" in getattr(ccnn, case.split(":")[0]).__doc__, case


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_case_runs_at_its_smallest_size(case):
    result = make_call(case, list_sizes(case)[0])()
    assert result is not None or "save" in case
