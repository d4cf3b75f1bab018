"""Install ccnn from a wheel, an sdist and a git URL, outside the checkout, and import every name.

The environment starts empty, so the first install also proves that the dependencies are declared.
It also runs the README's example.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKS = """
import ccnn, importlib.util, pathlib
package = pathlib.Path(ccnn.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
assert not importlib.util.find_spec("nbdev") and not importlib.util.find_spec("jupyterlab")
for value in [getattr(ccnn, name) for name in ccnn.__all__]:
    assert all(hasattr(value, name) for name in getattr(value, "__all__", ()))
ccnn.explore("rates")
from ccnn.studies.runner import published
assert len(published("nash"))
"""
EXAMPLE_CHECKS = """
ccnn.validate(net, problem, count=8), ccnn.explore("game")
assert net.report["error"] < 0.0015
"""


def run_command(*command: str | Path, cwd: Path) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def check_installs(work_directory: Path) -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    # A clone contains only committed files.
    run_command("git", "clone", "-q", ROOT, "clone", cwd=work_directory)
    run_command(
        sys.executable, "-m", "build", "-qq", "--outdir", "dist", "clone", cwd=work_directory
    )
    venv.create(work_directory / "env", with_pip=True)
    scripts = work_directory / "env" / "bin"
    pip = scripts / "pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt"
    sources = [
        *work_directory.glob("dist/*.whl"),
        *work_directory.glob("dist/*.tar.gz"),
        f"git+{(work_directory / 'clone').as_uri()}",
    ]
    for source in sources:
        is_first = source == sources[0]
        options = [] if is_first else ["--force-reinstall", "--no-deps"]
        run_command(*pip, *options, source, cwd=work_directory)
        program = example + EXAMPLE_CHECKS + CHECKS if is_first else CHECKS
        run_command(scripts / "python", "-I", "-c", program, cwd=work_directory)
        run_command(scripts / "ccnn", "--version", cwd=work_directory)
        print(f"installed and ran: {Path(source).name}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_installs(Path(temporary_directory))
