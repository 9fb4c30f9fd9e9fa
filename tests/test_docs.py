"""The commands and code in the docs run as written, each page in a scratch folder of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples():
    """All the pages together take over a minute, so only CI runs more than the README."""
    for page in filter(blocks, PAGES):
        yield pytest.param(page, id=page.name, marks=[] if page.parent == ROOT else [pytest.mark.rig])


@pytest.mark.parametrize("page", list(examples()))
def test_the_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "traces", tmp_path / "traces")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    steps, imports = [], ""
    for language, code in blocks(page):
        if language == "python" and steps and steps[-1][0] == sys.executable:
            steps[-1][-1] += code  # a block may use the names of the one before
        else:
            steps.append([sys.executable, "-c", imports + code] if language == "python" else ["bash", "-ec", code])
        imports += "".join(re.findall(r"^import .*\n", code, re.MULTILINE))
    for step in steps:
        done = subprocess.run(step, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{step[-1]}\n{done.stderr}"


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
