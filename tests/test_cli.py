"""The command line and the demo."""

import os
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from ccnn.cli import main
from ccnn.studies.runner import list_studies

# A study whose second run never ends, under the real command line.
ENDLESS_STUDY_SCRIPT = """
import os, sys, time
from ccnn.cli import main
from ccnn.studies import runner

def run(seconds):
    time.sleep(seconds)
    return [{"process": os.getpid()}]

plan = [{"seconds": 0}, {"seconds": 600}]
runner.list_studies = lambda: {"endless": runner.Study("", lambda quick: plan, run)}
sys.exit(main())
"""


@pytest.mark.slow
def test_demo_beats_particles_and_writes_one_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--quick"]) == 0
    rows = re.findall(r"(0\.\d{5}) +(0\.\d{5}) +\d+x", capsys.readouterr().out)
    assert len(rows) == 3
    assert all(float(network) < float(particles) for network, particles in rows)
    assert [path.name for path in tmp_path.iterdir()] == ["ccnn-demo.html"]
    page = (tmp_path / "ccnn-demo.html").read_text("utf-8")
    assert page.count('class="plotly-graph-div"') == 5
    assert all(f"<td>{network}</td>" in page for network, _ in rows)


def test_demo_rejects_unwritable_path_before_training(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path)]) == 1
    out, error = capsys.readouterr()
    assert not out and "cannot be written" in error


def test_reproduce_lists_studies_for_missing_or_unknown_name(capsys):
    assert main(["reproduce"]) == 0
    assert main(["reproduce", "nothing"]) == 1
    for text in capsys.readouterr():
        assert all(name in text for name in list_studies())


@pytest.mark.slow
def test_reproduce_writes_table(tmp_path, capsys):
    assert main(["reproduce", "nash", "--quick", "--folder", str(tmp_path)]) == 0
    written = capsys.readouterr().out.split()[-1]
    assert (pd.read_csv(written).gap >= 0).all()


@pytest.mark.parametrize("arguments", [["dance"], ["reproduce", "nash", "--workers", "0"]])
def test_main_exits_with_status_2_on_wrong_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_main_prints_help_without_command(capsys):
    assert main([]) == 0
    assert "reproduce" in capsys.readouterr().out


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT to a process group")
@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.slow
def test_reproduce_keeps_finished_runs_and_stops_workers_on_sigint(tmp_path, workers):
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            ENDLESS_STUDY_SCRIPT,
            "reproduce",
            "endless",
            "--workers",
            workers,
            "--folder",
            tmp_path,
        ],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not list(tmp_path.rglob("[!.]*.json")) and process.poll() is None:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate(timeout=120)[1]  # a live worker would hold the pipe open
    assert process.returncode == 130
    assert "resumes" in error and "Traceback" not in error
    assert len(list(tmp_path.rglob("*.json"))) == 1
