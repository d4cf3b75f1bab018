import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import ccnn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def fitted_double_well():
    """The double well, and a quickly fitted network for it. Do not change either."""
    problem = ccnn.models.double_well()
    return problem, ccnn.fit(problem, effort=0.25, progress=False)


@pytest.fixture(scope="session")
def oracles():
    """Small cases with exact values, by name."""
    cases = json.loads((Path(__file__).parent / "data" / "oracles.json").read_text())["cases"]
    return {case["name"]: case for case in cases}
