"""The command line as a newcomer meets it."""

import inspect
import re

import pytest
import typer
from typer.testing import CliRunner

import tracekit
from tracekit.analysis.render.view import Table, View, to_text
from tracekit.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_every_option_whole_in_a_narrow_terminal(name):
    text = CliRunner().invoke(app, [name, "--help"], terminal_width=58).output
    options = {flag for param in COMMANDS[name].params for flag in param.opts if flag.startswith("--")}
    assert options <= set(re.findall(r"--[\w-]+", text))
    assert f"Example: tracekit {name} " in text
    assert "<bool>" not in text
    assert max(map(len, text.splitlines())) <= 60


def test_options_and_commands_are_grouped():
    assert re.search(r"\nLive traffic:\n  --upstream URL", CliRunner().invoke(app, ["record", "-h"]).output)
    assert re.search(r"\nRead the results:\n  report ", CliRunner().invoke(app, ["-h"]).output)


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"replay", "sweep", "serve", "fit"}))  # those pass **options on
def test_python_keywords_are_the_options(name):
    keywords = inspect.signature(getattr(tracekit, name.replace("import", "import_trace"))).parameters
    flags = {param.opts[0] for param in COMMANDS[name].params if param.opts[0].startswith("--")}
    printing = {"--config", "--json", "--markdown", "--csv", "--print-workload"}
    renamed = {"--from": "start", "--to": "end"}
    assert {renamed.get(flag, flag[2:].replace("-", "_")) for flag in flags - printing} <= set(keywords)


def test_a_table_that_is_too_wide_goes_on_below_with_its_numbers_whole():
    table = Table(["name", *"abcdefghijkl"], [["row", *range(10**9, 10**9 + 12)]])
    rows = [line.split() for line in to_text(View("", [table])).splitlines() if line.startswith("row")]
    assert [len(row) for row in rows] == [8, 6]
    assert [cell for row in rows for cell in row[1:]] == [f"{10**9 + n:,}" for n in range(12)]


def test_a_report_stands_for_its_run_and_other_paths_get_a_hint(tmp_path):
    trace = tracekit.record(tmp_path / "trace.parquet", sessions=2, output_tokens=2)
    report = tracekit.replay(trace, speed="max", output=tmp_path / "run")
    assert tracekit.load_run(report).path == tmp_path / "run"
    assert tracekit.compare(report, report).figures["paired_requests"] == report.figures["requests"]["total"]
    with pytest.raises(tracekit.InputError, match=r"folder of runs\. Name one, such as .*run\.$"):
        tracekit.explain(tmp_path)
    with pytest.raises(tracekit.InputError, match="tracekit inspect"):
        tracekit.report(trace)


def test_the_words_of_an_unquoted_header_are_not_repeated(cli):
    said = cli("replay", "t.parquet", "--header", "Authorization:", "Bearer", "sk-secret", status=2).stderr
    assert ("in quotes" in said, "sk-secret" in said) == (True, False)
