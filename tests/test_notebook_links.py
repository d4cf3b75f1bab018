"""Links between notebooks."""

import re
from pathlib import Path

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "nbs"


def test_every_link_to_a_notebook_resolves():
    links = [
        (path, target)
        for path in NOTEBOOK_DIRECTORY.rglob("[!.]*.ipynb")
        if ".ipynb_checkpoints" not in path.parts
        for target in re.findall(r"\]\(([\w./-]+\.ipynb)", path.read_text("utf-8"))
    ]
    assert links
    assert [(path, target) for path, target in links if not (path.parent / target).exists()] == []
