"""Traffic that was recorded on a real engine does the same work when it is replayed there."""

import secrets
import sys
from pathlib import Path

import polars as pl
import pytest

import tracekit
from tracekit.trace.history import cut

pytestmark = pytest.mark.rig


@pytest.fixture
def record(cli, engine_url, tmp_path):
    def run(app):
        # A fresh seed, since an engine that is already up may have seen the last one's prompts.
        command = [sys.executable, Path(__file__).with_name("app.py"), app, secrets.token_hex(4)]
        cli("record", "--upstream", engine_url, "-o", "recorded.parquet", "--", *command)
        return tmp_path / "recorded.parquet"

    return run


def hit_ratio(rows):
    return rows["cached_tokens"].sum() / rows["input_tokens"].sum()


def replayed(trace, url, folder, **options):
    report = tracekit.replay(trace, url=url, speed="max", concurrency=1, output=folder, **options)
    requests = tracekit.load_run(report).requests.collect()
    assert set(requests["status"]) == {"ok"}, requests["error"].drop_nulls().to_list()
    return report.to_dict(), requests


@pytest.mark.parametrize("app", ["agent", "few-shot"])
def test_prompts_and_hits_are_as_recorded(record, engine_url, tmp_path, app):
    trace = record(app)
    recorded = tracekit.read_trace(trace)
    figures, requests = replayed(trace, engine_url, tmp_path / "run", output_length="forced")
    print(
        f"recorded {hit_ratio(recorded):.1%}, replayed {hit_ratio(requests):.1%}", figures["workload"], figures["notes"]
    )
    assert hit_ratio(requests) == pytest.approx(hit_ratio(recorded), abs=0.03)
    assert figures["workload"]["input_drift"] == pytest.approx(0, abs=0.02)
    assert not {"cache", "cut_prompts", "decode", "drift"} & {note["kind"] for note in figures["notes"]}


def test_sessions_that_are_joined_midway_start_warm_on_every_lap(engine_url, tmp_path):
    whole = tracekit.record(tmp_path / "chat.parquet", sessions=3, turns="4", output_tokens=8, seed=2)
    later_turns = pl.int_range(pl.len()).over("session") >= 2
    trace = cut(tracekit.read_trace(whole), later_turns)
    _, requests = replayed(trace, engine_url, tmp_path / "run", loop=True, duration="10s")
    laps = requests.sort("due_ns").iter_slices(trace.height)
    first, second = next(laps), next(laps)
    ideal = first["ideal_cached_tokens"].sum() / first["asked_input_tokens"].sum()
    print(f"ideal {ideal:.1%}, laps {hit_ratio(first):.1%} {hit_ratio(second):.1%}")
    assert second.height == trace.height
    assert hit_ratio(second) == pytest.approx(hit_ratio(first), abs=0.01)
    assert hit_ratio(first) == pytest.approx(ideal, abs=0.08)  # vLLM caches whole blocks of 64 tokens
