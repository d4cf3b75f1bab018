"""Execute every notebook and build the documentation site, which works offline."""

import argparse
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pages import write_page

ROOT = Path(__file__).resolve().parent.parent
NBS = ROOT / "nbs"
MARKER_FILE = ".nojekyll"  # GitHub Pages wants it, and it tells a built site from any other folder


def find_quarto_command() -> list[str]:
    """The command that runs Quarto, installed in the checkout if need be."""
    if shutil.which("quarto"):
        return ["quarto"]
    if not shutil.which("micromamba"):
        sys.exit(
            "The site needs Quarto. Install it from https://quarto.org/docs/get-started/, or "
            "install micromamba, and this script will put Quarto in .venv-quarto."
        )
    prefix = ROOT / ".venv-quarto"
    if not (prefix / "bin" / "quarto").exists():
        print(f"Installing Quarto in {prefix}", flush=True)
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "quarto=1.9"]
        subprocess.run(create, check=True)
    return ["micromamba", "run", "-p", str(prefix), "quarto"]


def list_notebooks() -> list[str]:
    paths = (path.relative_to(NBS).with_suffix("") for path in NBS.rglob("*.ipynb"))
    return sorted(p.as_posix() for p in paths if not any(part[0] in "._" for part in p.parts))


@cache
def compute_import_depth(name: str) -> int:
    """How many chapters of its own folder a chapter builds on, one upon another."""
    module = ROOT / "ccnn" / f"{name}.py"
    if not module.exists():
        return 0
    folder = name.rpartition("/")[0]
    package = folder.replace("/", ".")
    used = re.findall(rf"^from (?:ccnn\.{package})?\.(\w+) import", module.read_text("utf-8"), re.M)
    return 1 + max((compute_import_depth(f"{folder}/{other}") for other in used), default=0)


def expand_sidebar(contents: list[Any], left: list[str]) -> list[Any]:
    """The sidebar, with each pattern replaced by its pages. They are taken out of `left`."""
    entries: list[Any] = []
    for item in contents:
        if isinstance(item, dict) and "section" in item:
            if inside := expand_sidebar(item["contents"], left):
                entries.append(item | {"contents": inside})
            continue
        pattern = re.sub(r"\.(ipynb|qmd)$", "", item["href"] if isinstance(item, dict) else item)
        siblings = [
            name for name in left if pattern == "*" or name.count("/") == pattern.count("/")
        ]
        for name in sorted(
            (name for name in siblings if fnmatch(name, pattern)), key=compute_import_depth
        ):
            left.remove(name)
            entries.append((item if isinstance(item, dict) else {}) | {"href": f"{name}.qmd"})
    return entries


def render_quarto_config(names: list[str]) -> str:
    config = yaml.safe_load((NBS / "_quarto.yml").read_text("utf-8"))
    sidebar = config["website"]["sidebar"]
    sidebar["contents"][-1]["contents"].append("*")
    sidebar["contents"] = expand_sidebar(sidebar["contents"], list(names))
    return yaml.safe_dump(config)


def execute_notebooks(names: list[str], folder: Path, workers: int) -> None:
    """Each notebook gets a fresh process, forked from one that has done the slow imports."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    slow = ["ccnn.explorers", "pandas", "ot", "IPython", "fastcore.test", "nbformat"]
    context.set_forkserver_preload(slow)
    failed = []
    longest_first = sorted(names, key=lambda name: compute_import_depth(name) > 0)
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        jobs = {pool.submit(write_page, NBS / f"{n}.ipynb", n, folder): n for n in longest_first}
        for done, job in enumerate(as_completed(jobs), 1):
            if error := job.exception():
                failed.append(jobs[job])
            outcome = f"FAILED. {error}" if error else f"{job.result():.1f} s"
            print(f"[{done}/{len(jobs)}] {jobs[job]}: {outcome}", flush=True)
    if failed:
        sys.exit(f"These notebooks failed: {', '.join(failed)}")


def guard_module_scripts(site: Path) -> None:
    """Browsers refuse module scripts on a page opened from disk. Quarto's only track scrolling."""
    for page in site.rglob("*.html"):
        guarded = re.sub(
            r'(<script src="[^"]*" type="module">)</script>',
            r"""<script>location.protocol == "file:" || document.write('\1<\\/script>')</script>""",
            page.read_text("utf-8"),
        )
        page.write_text(guarded, "utf-8")


def build_site(names: list[str], output: Path, workers: int) -> None:
    command, began = find_quarto_command(), time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "site"
        shutil.copytree(NBS, folder, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
        execute_notebooks([name for name in names if name != "reference"], folder, workers)

        from plotly.offline import get_plotlyjs
        from reference import render_reference

        if "reference" in names:
            (folder / "reference.qmd").write_text(render_reference(names), "utf-8")
        (folder / "plotly.min.js").write_text(get_plotlyjs(), "utf-8")
        (folder / "_quarto.yml").write_text(render_quarto_config(names), "utf-8")
        print(f"Executed in {time.perf_counter() - began:.0f} s; rendering", flush=True)
        subprocess.run([*command, "render", "--log-level", "warning"], cwd=folder, check=True)
        guard_module_scripts(folder / "_site")
        (folder / "_site" / MARKER_FILE).touch()
        shutil.rmtree(output, ignore_errors=True)
        shutil.move(folder / "_site", output)
    print(f"Built {len(names)} pages in {time.perf_counter() - began:.0f} s: {output}/index.html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="such as tour or 'laws/*'; all by default")
    parser.add_argument("--output", type=Path, default=ROOT / "_docs", help="default: _docs")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    arguments = parser.parse_args()
    output, every = arguments.output.resolve(), [*list_notebooks(), "reference"]
    if output.exists() and any(output.iterdir()) and not (output / MARKER_FILE).exists():
        parser.error(f"{output} is not empty, and is not a built site. Name another folder.")
    patterns = [p.removeprefix("nbs/").removesuffix(".ipynb") for p in arguments.pages] or ["*"]
    if unknown := [p for p in patterns if not any(fnmatch(name, p) for name in every)]:
        parser.error(f"no such page: {', '.join(unknown)}")
    build_site(
        [n for n in every if any(fnmatch(n, p) for p in patterns)], output, arguments.workers
    )


if __name__ == "__main__":
    main()
