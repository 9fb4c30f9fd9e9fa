"""The tree stays easy to find one's way in."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "tracekit").rglob("*.py"))


def test_no_two_public_classes_share_a_name():
    nodes = [node for source in SOURCES for node in ast.parse(source.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_has_more_files_than_a_reader_takes_in():
    assert [folder for folder, count in Counter(source.parent for source in SOURCES).items() if count > 18] == []


def test_tests_and_benchmarks_do_not_import_each_other():
    for folder, other in [("tests", "benchmarks"), ("benchmarks", "tests"), ("testbed", "tests|benchmarks")]:
        for source in (ROOT / folder).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({other})\b", source.read_text(), re.MULTILINE), source


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    for path in re.findall(r"`([\w/]+\.py)`", page):
        assert any(str(source).endswith(f"/{path}") for source in SOURCES), path
