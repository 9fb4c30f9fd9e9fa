import os
import subprocess
import sys

import polars as pl
import pytest

import tracekit
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.outputs import claim
from tracekit.common.terminal import printable
from tracekit.common.units import parse_factor, parse_time
from tracekit.run.read import open_run
from tracekit.run.schema import RunInfo, TargetInfo, TraceInfo
from tracekit.run.write import RunWriter
from tracekit.trace.write import claim_trace, write_trace

ROWS = pl.DataFrame({"arrival_ns": [0], "input_tokens": 40, "output_tokens": 2})


def test_force_replaces_only_a_trace_that_tracekit_wrote_and_never_an_input(tmp_path):
    ours, theirs, link = (tmp_path / name for name in ("ours.parquet", "theirs.parquet", "link.parquet"))
    write_trace(ROWS, ours, {})
    ROWS.write_parquet(theirs)
    link.hardlink_to(ours)
    for path, options, message in (
        (ours, {"force": False}, "already exists"),
        (theirs, {"force": True}, "not all tracekit's own"),
        (tmp_path, {"force": True}, "not all tracekit's own"),
        (ours, {"force": True, "inputs": [link]}, "would replace the input"),
    ):
        with pytest.raises(InputError, match=message), claim_trace(path, **options):
            pass
    with claim_trace(ours, force=True), pytest.raises(InputError, match="another tracekit command"):
        claim_trace(ours, force=True).__enter__()
    assert sorted(tmp_path.iterdir()) == [link, ours, theirs]


def test_force_keeps_a_run_that_holds_a_users_file(tmp_path, sim_url):
    reports = tracekit.replay(ROWS, url=sim_url, output=tmp_path / "runs", repeat=2)
    assert len(salts := [open_run(report.path).info.salt for report in reports]) == len(set(salts)) == 2
    (tmp_path / "runs/run-2/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not all tracekit's own"):
        tracekit.replay(ROWS, url=sim_url, output=tmp_path / "runs", force=True)
    tracekit.replay(ROWS, url=sim_url, output=tmp_path / "runs/run-1", force=True)
    assert open_run(tmp_path / "runs/run-1").info.salt not in salts


@pytest.mark.parametrize(
    ("job", "options", "first"),
    [("replay", {}, "."), ("replay", {"repeat": 1}, "run-1"), ("sweep", {"levels": "1"}, "scale-1")],
)
def test_a_folder_is_replaced_only_as_a_run_begins_and_all_at_once(tmp_path, sim_url, monkeypatch, job, options, first):
    def run():
        getattr(tracekit, job)(ROWS, url=sim_url, output=tmp_path / "out", force=True, **options)

    def refuse(*_):
        assert open_run(tmp_path / "out" / first).info.salt == salt, "as a kill would leave it"
        raise TracekitError("no room")

    run()
    salt = open_run(tmp_path / "out" / first).info.salt
    monkeypatch.setattr(RunWriter, "write_table", refuse)
    with pytest.raises(TracekitError, match="no room"):
        run()
    assert (os.listdir(tmp_path), open_run(tmp_path / "out" / first).info.salt) == (["out"], salt)


@pytest.mark.parametrize(
    ("left", "kept"),
    [
        ({"out": "old", ".out.partial/new": "new"}, "old"),
        ({".out.partial/old": "old", ".out.partial/new": "new"}, "old"),
        ({".out.partial/old": "old", "out": "new"}, "new"),
    ],
)
def test_the_next_command_clears_what_a_kill_left_of_a_replacement(tmp_path, left, kept):
    for folder, content in left.items():
        (tmp_path / folder / content).mkdir(parents=True)
    with pytest.raises(InputError, match="already exists"), claim(tmp_path / "out", force=False, ours=bool):
        pass
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out" / kept]


def test_force_takes_neither_a_run_of_a_command_under_way_nor_the_working_folder(tmp_path, monkeypatch):
    (run := tmp_path / "sweep/scale-1").mkdir(parents=True)
    with claim(run.parent, force=True, ours=bool), pytest.raises(InputError, match="another tracekit command"):
        claim(run, force=True, ours=bool).__enter__()
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="working folder"):
        claim(".", force=True, ours=bool).__enter__()


def test_a_reader_that_leaves_changes_neither_the_job_nor_its_status(tmp_path, sim_url):
    ROWS.write_parquet(tmp_path / "t.parquet")
    gone, pipe = os.pipe()
    os.close(gone)
    command = [sys.executable, "-m", "tracekit", "replay", "t.parquet", "--url", sim_url, "-o", "run"]
    with open(pipe, "w") as closed:
        assert subprocess.run(command, cwd=tmp_path, stdout=closed, stderr=closed).returncode == 0
    assert open_run(tmp_path / "run").info.ended == "complete"


def test_a_run_killed_while_its_parts_were_being_merged_opens_whole(tmp_path):
    info = RunInfo(
        options={}, target=TargetInfo(urls=[]), trace=TraceInfo(name="t", digest="", requests=1, duration_ns=0)
    )
    writer = RunWriter(tmp_path, info)
    for at_ns in (1, 2):
        writer.write_table(
            "server",
            open_run(tmp_path).server.clear(1).with_columns(at_ns=pl.lit(at_ns, pl.Int64)).collect().to_arrow(),
        )
    (tmp_path / "server").rename(tmp_path / ".server.old")
    assert open_run(tmp_path).server.collect()["at_ns"].to_list() == [1, 2]


def test_times_and_factors():
    times = [parse_time(text, "") for text in ("250ms", "90", "1.5 S", "10min", "1h30m", 0.25)]
    assert times == [round(seconds * 1e9) for seconds in (0.25, 90, 1.5, 600, 5400, 0.25)]
    assert [parse_factor(text, "") for text in ("2x", "2", "0.5X", "10%")] == [2, 2, 0.5, 0.1]


def test_text_never_becomes_a_terminal_escape():
    assert printable("a\x1b[2J\r\n\u202eé") == "a\\x1b[2J\\r\\n\\u202eé"
