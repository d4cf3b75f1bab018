"""Fail when ccnn/ is not what the notebooks export, or a notebook holds outputs."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def read_modules(root: Path) -> dict[Path, str]:
    return {p.relative_to(root): p.read_text("utf-8") for p in (root / "ccnn").rglob("*.py")}


def export_to_copy() -> dict[Path, str]:
    """Export into a copy that starts with the hand-written modules alone."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = Path(temporary_directory)
        shutil.copytree(ROOT / "nbs", copy / "nbs")
        shutil.copy(ROOT / "settings.ini", copy)
        for path, text in read_modules(ROOT).items():
            if path.name == "__init__.py":
                (copy / path).parent.mkdir(parents=True, exist_ok=True)
                (copy / path).write_text(text, "utf-8")
        subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=copy, check=True)
        return read_modules(copy)


def find_export_errors() -> list[str]:
    """Return a message for each outdated module and each notebook with stored output."""
    actual = read_modules(ROOT)
    expected = export_to_copy()
    paths = sorted(actual.keys() | expected.keys())
    errors = [f"{p} differs from the notebooks" for p in paths if actual.get(p) != expected.get(p)]
    for path in sorted((ROOT / "nbs").rglob("*.ipynb")):
        notebook = json.loads(path.read_text("utf-8"))
        has_stored_output = "widgets" in notebook["metadata"] or any(
            c.get("outputs") for c in notebook["cells"]
        )
        if has_stored_output and ".ipynb_checkpoints" not in path.parts:
            errors.append(f"{path.relative_to(ROOT)} holds outputs or widget state")
    return errors


if __name__ == "__main__":
    if errors := find_export_errors():
        sys.exit("\n".join([*errors, "Run `make export`, and delete modules with no notebook."]))
