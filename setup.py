"""Packaging. Every value comes from settings.ini."""

import platform
from configparser import ConfigParser
from importlib.util import find_spec
from pathlib import Path

from setuptools import find_namespace_packages, setup

# The platforms for which PyPI has no wheel of torch 2.11 or later.
PLATFORMS_WITHOUT_TORCH = {
    ("Darwin", "x86_64"): "Intel Macs (or an x86_64 Python under Rosetta)",
    ("Windows", "ARM64"): "Windows on Arm",
}

platform_name = PLATFORMS_WITHOUT_TORCH.get((platform.system(), platform.machine()))
if platform_name and find_spec("torch") is None:
    raise SystemExit(
        f"ccnn does not support {platform_name}: it needs torch 2.11 or later, for which PyPI has "
        "no wheel there. To try it anyway, install torch and setuptools from another source, "
        "then run `pip install --no-build-isolation .`."
    )

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
suffix = "_requirements"


def lines(key: str) -> list[str]:
    return settings[key].strip().splitlines()


setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_namespace_packages(
        include=["ccnn", "ccnn.*"], exclude=["*__pycache__", "*.runs*"]
    ),
    include_package_data=True,
    install_requires=lines("requirements"),
    extras_require={
        key.removesuffix(suffix): lines(key) for key in settings if key.endswith(suffix)
    },
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["ccnn=ccnn._modidx:d"],
    },
)
