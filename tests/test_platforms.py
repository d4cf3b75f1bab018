"""Requirements on other platforms, and behaviour that depends on their hardware."""

import runpy
import subprocess
import sys
from configparser import ConfigParser
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import ccnn
from ccnn.utils.cuda_graphs import CudaGraphRunner

ROOT = Path(ccnn.__file__).parent.parent


def select_requirements(text, system, machine, python_version):
    """Return the specifier of each requirement in `text` that applies to a platform."""
    environment = {
        "sys_platform": system,
        "platform_machine": machine,
        "python_version": python_version,
    }
    requirements = [Requirement(line) for line in text.splitlines() if line and line[0] != "#"]
    return {
        requirement.name: requirement.specifier
        for requirement in requirements
        if requirement.marker is None or requirement.marker.evaluate(environment)
    }


def read_setting(key):
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    return parser["DEFAULT"][key]


@pytest.mark.parametrize(
    ("platform", "available_versions", "expected"),
    [
        (("linux", "x86_64", "3.11"), ["2.11.0", "2.13.0", "2.16.0"], "2.13.0"),
        (("linux", "aarch64", "3.14"), ["2.11.0", "2.13.0", "2.16.0"], "2.13.0"),
        (("win32", "AMD64", "3.12"), ["2.11.0", "2.13.0", "2.16.0"], "2.13.0"),
        (("darwin", "arm64", "3.12"), ["2.11.0", "2.13.0", "2.16.0"], "2.13.0"),
        (("darwin", "arm64", "3.12"), ["2.11.0"], "2.11.0"),  # macOS 13
        (("linux", "x86_64", "3.15"), ["2.15.0", "2.16.0"], "2.16.0"),
        (("darwin", "arm64", "3.15"), ["2.15.0", "2.16.0"], "2.16.0"),
    ],
)
def test_the_torch_constraint_admits_a_wheel(platform, available_versions, expected):
    constraints = select_requirements((ROOT / "constraints.txt").read_text(), *platform)
    specifier = select_requirements(read_setting("requirements"), *platform)["torch"]
    specifier &= constraints.get("torch", SpecifierSet())
    assert list(specifier.filter(available_versions))[-1:] == [expected]


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        (("linux", "x86_64", "3.11"), {"pysiglib", "esig"}),
        (("win32", "AMD64", "3.13"), {"pysiglib", "esig"}),
        (("linux", "x86_64", "3.15"), {"pysiglib"}),
        (("darwin", "arm64", "3.12"), {"pysiglib"}),
        (("darwin", "x86_64", "3.12"), set()),
        (("linux", "aarch64", "3.12"), set()),
        (("win32", "ARM64", "3.12"), set()),
    ],
)
def test_signature_engines_are_required_only_where_they_have_wheels(platform, expected):
    requirements = select_requirements(read_setting("requirements"), *platform)
    assert requirements.keys() & {"pysiglib", "esig"} == expected


def test_development_excludes_the_triton_whose_interpreter_fails_under_numpy_2_4():
    requirements = select_requirements(read_setting("dev_requirements"), "linux", "x86_64", "3.11")
    assert list(requirements["triton"].filter(["3.6.0", "3.7.1"])) == ["3.7.1"]


@pytest.mark.parametrize(
    ("system", "machine", "message"),
    [("Darwin", "x86_64", "Intel Macs"), ("Windows", "ARM64", "Windows on Arm")],
)
def test_setup_names_a_platform_without_torch(system, machine, message, monkeypatch):
    setup = Mock()
    monkeypatch.chdir(ROOT)
    monkeypatch.setitem(sys.modules, "setuptools", Mock(setup=setup))
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    runpy.run_path("setup.py")  # torch is installed
    setup.assert_called_once()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit, match=f"does not support {message}"):
        runpy.run_path("setup.py")


def test_esig_is_not_imported_unless_chosen():
    script = (
        "import sys, ccnn; [getattr(ccnn, name) for name in ccnn.__all__];"
        "ccnn.signature([[0.0], [1.0]], 2); ccnn.signature([[0.0], [1.0]], 2, 'torch');"
        "assert not sys.modules.keys() & {'esig', 'roughpy', 'pyrecombine'}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_graph_captures_on_a_stream_of_its_own_gpu(monkeypatch):
    capture = Mock(return_value=nullcontext())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Mock(device=device))
    for device in (torch.device("cuda", 0), torch.device("cuda", 1)):
        replay, x = CudaGraphRunner(lambda x: x), Mock(is_cuda=True, shape=(3,), device=device)
        for _ in range(4):
            replay(x)
        assert capture.call_args.kwargs["stream"].device == device
