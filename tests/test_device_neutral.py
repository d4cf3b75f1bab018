"""The GPU's tests, on a fake device. That changes torch permanently, so it runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parent
DEVICE_RULES_SCRIPT = """
import pytest, torch, fake_device
x = torch.ones(2).to("fake_device")
for broken in (lambda: x + torch.ones(2), x.numpy, lambda: x.normal_(generator=torch.Generator())):
    pytest.raises((RuntimeError, TypeError), broken)
fake_device.synchronisations.clear()
assert (2 * x).sum().item() == 4 and fake_device.synchronisations.total() == 1
"""


def test_the_fake_device_keeps_a_gpus_rules():
    subprocess.run([sys.executable, "-c", DEVICE_RULES_SCRIPT], cwd=TEST_DIRECTORY, check=True)


@pytest.mark.parametrize("part", ["simulate_ or solve_", "not (simulate_ or solve_)"])
@pytest.mark.slow
def test_the_gpus_tests_pass_on_the_fake_device(part):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        TEST_DIRECTORY / "test_gpu.py",
        "-k",
        part,
    ]
    environment = os.environ | {"TEST_DEVICE": "fake_device"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
