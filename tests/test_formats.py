"""The schemas are current, and files of every released format version open whole."""

from pathlib import Path

import polars as pl

import tracekit
from schemas.generate import schemas

VERSION_1 = Path(__file__).parent / "format_1"


def test_schemas_are_current():
    stored = {path.name: path.read_text() for path in (Path(__file__).parents[1] / "schemas").glob("*.json")}
    assert stored == schemas(), "run: make schemas"


def test_a_trace_of_version_1_opens_whole_and_replays(sim_url, tmp_path):
    stored = pl.read_parquet(VERSION_1 / "trace.parquet")
    assert tracekit.read_trace(VERSION_1 / "trace.parquet").select(stored.columns).equals(stored)
    report = tracekit.replay(VERSION_1 / "trace.parquet", url=sim_url, speed="max", output=tmp_path / "run")
    assert report.to_dict()["requests"]["ok"] == stored.height


def test_a_run_of_version_1_opens_whole_and_is_reported():
    run = tracekit.load_run(VERSION_1 / "run")
    for table in ("requests", "chunks", "server"):
        stored = pl.read_parquet(VERSION_1 / "run" / table / "*.parquet")
        assert stored.height
        assert getattr(run, table).select(stored.columns).collect().equals(stored)
    assert tracekit.report(VERSION_1 / "run").to_dict()["requests"]["ok"] == run.requests.collect().height
