"""Chromium, and a private JupyterLab on loopback, for the browser tests and the benchmark."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page, sync_playwright

TIMEOUT_MS = 120_000  # for each browser action; long enough for a busy machine
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
# The kernel reports a failed callback on its own channel, which only the log console shows.
_COLLECT_KERNEL_ERRORS = """async () => {
    await jupyterapp.restored;
    const context = jupyterapp.shell.currentWidget.sessionContext;
    await context.ready;
    await context.session.kernel.info;
    window.kernelErrors = [];
    context.iopubMessage.connect((_, {header, content}) => {
        if (header.msg_type === "error" || /Traceback|Error|Warning/.test(content.text ?? ""))
            kernelErrors.push(JSON.stringify(content));
    });
}"""
# Milliseconds from a key press on a slider to the frame after the explorer's last change.
_PRESS = """async (handle, key) => {
    const box = handle.closest(".jp-OutputArea-output");
    const drawn = () => [...box.querySelectorAll(".cartesianlayer")].map(g => g.innerHTML).join();
    const before = drawn(), startTime = performance.now();
    let last = startTime;
    const observer = new MutationObserver(() =>
        requestAnimationFrame(() => setTimeout(() => last = performance.now())));
    observer.observe(box, {subtree: true, childList: true, attributeFilter: ["d"]});
    handle.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    do {
        if (performance.now() > startTime + 60000) throw new Error("The figure did not change.");
        await new Promise(resolve => setTimeout(resolve, 200));
    } while (performance.now() < last + 100 || drawn() === before);
    observer.disconnect();
    return last - startTime;
}"""


@contextmanager
def launch_chromium(
    width: int = 1400, height: int = 1000, has_touch: bool = False
) -> Iterator[Page]:
    """Yield a page in the system's Chromium, or else in Playwright's own."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": height}, has_touch=has_touch)
        page.set_default_timeout(TIMEOUT_MS)
        yield page
        browser.close()


def collect_page_errors(page: Page, allowed_prefix: str) -> list[str]:
    """Return a list that collects errors, and aborted requests outside `allowed_prefix`."""
    errors: list[str] = []

    def abort_request(route):
        errors.append(f"outside request: {route.request.url}")
        route.abort()

    page.route(lambda url: not url.startswith((allowed_prefix, "data:", "blob:")), abort_request)
    page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
    page.on("console", lambda m: m.type == "error" and errors.append(f"{m.location}: {m.text}"))
    return errors


@contextmanager
def serve_directory(directory: Path) -> Iterator[str]:
    """Serve `directory` on a free loopback port, as `make serve` does, and yield its URL."""
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@contextmanager
def start_jupyter_lab(sources: Sequence[str]) -> Iterator[str]:
    """Serve a notebook with the code cells `sources`, and yield its URL."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        token = secrets.token_hex(16)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, directory / "test.ipynb")
        for name, values in _SETTINGS.items():
            path = directory / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(values))
        private_paths = {
            "JUPYTER_CONFIG_DIR": directory / "config",
            "JUPYTER_RUNTIME_DIR": directory / "run",
        }
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1"]
        command += [
            "--allow-root",
            "--expose-app-in-browser",
            "--LabApp.extension_manager=readonly",
        ]
        command += ["--log-level=ERROR", "--port=18888"]
        environment = os.environ | private_paths | {"JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, cwd=directory, env=environment)
        try:
            while not (runtime_files := list(directory.glob("run/jpserver-*-open.html"))):
                if server.poll() is not None:
                    raise RuntimeError(f"JupyterLab exited with status {server.returncode}.")
                time.sleep(0.2)
            info_path = Path(str(runtime_files[0]).replace("-open.html", ".json"))
            info = json.loads(info_path.read_text())
            time.sleep(0.5)
            yield f"http://127.0.0.1:{info['port']}/lab/tree/test.ipynb?token={token}"
        finally:
            server.terminate()
            server.wait()


def _wait_for_kernel(page: Page) -> None:
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext")
    page.evaluate(_COLLECT_KERNEL_ERRORS)


def run_all_cells(page: Page, address: str, cpu_slowdown: float = 1) -> None:
    """Open the notebook and run it. The kernel's errors collect in `window.kernelErrors`.

    Once the notebook is open, Chromium's CPU is throttled by the factor `cpu_slowdown`.
    """
    page.goto(address)
    _wait_for_kernel(page)
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setCPUThrottlingRate", {"rate": cpu_slowdown})
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")


def reload_notebook(page: Page) -> None:
    """Reload the page, and wait until it has reconnected to the running kernel."""
    page.reload()
    _wait_for_kernel(page)


def time_key_press(handle: Locator, key: str) -> float:
    """Press a key on a slider's handle; return the milliseconds until the redraw is on screen."""
    handle.scroll_into_view_if_needed()
    return float(handle.evaluate(_PRESS, key))
