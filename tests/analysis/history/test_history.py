import csv
import json

import msgspec
import numpy as np
import polars as pl
import pytest

import tracekit
from testbed.queues import requests, write_run
from tracekit.analysis.history.charts import history_charts
from tracekit.analysis.history.figures import HistoryFigures

DUE = np.arange(100) / 2
NOON = 1_767_268_800 * 10**9  # of 1 January 2026
DAY = 86_400 * 10**9


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Three nights, whose names sort against their dates. TTFT is 100, 200 and then 300 ms."""
    folder = tmp_path_factory.mktemp("nights")
    for night, name in enumerate(["c", "deep/b", "a"]):
        labels = {"build": f"={night}"} | ({"failed": "<b>"} if night == 2 else {})
        rows = requests(DUE, DUE + 0.1 * (night + 1), DUE + 0.5)
        (folder / name).parent.mkdir(exist_ok=True)
        write_run(folder / name, rows, start_unix_ns=NOON + night * DAY, labels=labels)
    return folder


def test_a_row_has_the_figures_of_its_runs_own_report(nights):
    history = tracekit.report(nights, gpu_cost=2, start=5).to_dict()
    assert msgspec.convert(history, HistoryFigures) == history
    assert [row["started"] for row in history["runs"]] == [f"2026-01-0{day}T12:00:00Z" for day in (1, 2, 3)]
    row, report = history["runs"][1], tracekit.report(nights / "deep/b", gpu_cost=2, start=5).to_dict()
    for key in ("labels", "verdict", "requests", "throughput", "cost", "error_rate", "duration_s"):
        assert row[key] == report[key], key
    for key, statistics in row["latencies"].items():
        assert statistics == pytest.approx({name: report[key][name] for name in statistics})


def test_csv_has_dates_labels_and_slos_and_a_miss_gives_status_1(nights, cli):
    printed = cli("report", nights, nights / "a", "--slo", "ttft_p99<250ms", "--csv", status=1).stdout
    rows = list(csv.DictReader(printed.splitlines()))
    assert [(row["build"], row["ttft_p50_ms"], row["ttft_p99<250ms"]) for row in rows] == [
        ("'=0", "100.0", "met"),
        ("'=1", "200.0", "met"),
        ("'=2", "300.0", "missed"),
    ]
    assert (rows[2]["failed"], rows[2]["label_failed"]) == ("0", "<b>")


def test_the_page_draws_a_line_for_each_value_of_a_label(nights, tmp_path):
    tracekit.report(nights, by="failed", html=tmp_path / "page.html")
    payload = json.loads((tmp_path / "page.html").read_text().split('id="payload">')[1].partition("</script>")[0])
    lines = payload["figures"][0]["data"]
    assert [(line["name"], line["y"]) for line in lines] == [("failed=", [100, 200]), ("failed=&lt;b&gt;", [300])]


def test_a_damaged_run_is_named_and_the_rest_are_reported(nights, tmp_path):
    (tmp_path / "run.json").write_text("{")
    history = tracekit.report([nights, tmp_path])
    assert (len(history.figures["runs"]), history.exit_status) == (3, 1)
    assert "damaged" in history.figures["unread"][0]["error"]


@pytest.mark.parametrize("options", [{"by": "turn"}, {"intervals": True}, {"start": "1h"}])
def test_what_many_runs_cannot_give_is_refused(nights, options):
    with pytest.raises(tracekit.InputError, match=r"--(by|intervals|from)"):
        tracekit.report(nights, **options)


def test_load_run_puts_many_runs_in_one_frame(nights):
    loaded = tracekit.load_run(nights)
    medians = loaded.requests.group_by("run").agg(loaded.metrics.tpot_ms().median()).collect()
    assert loaded.runs.join(medians, on="run").sort("started").select("build", "tpot_ms").rows() == [
        ("=0", 40),
        ("=1", 30),
        ("=2", 20),
    ]
    assert loaded.chunks.select(pl.len()).collect().item() == 3 * 1100


def test_a_line_joins_only_runs_of_one_trace_on_as_many_servers(tmp_path):
    twin = tmp_path / "twin.json"
    twin.write_text(json.dumps({"engine": {"step_ms": {"by_tokens": {1: 8, 2048: 70}}}}))
    for name, seed, replicas in [("a", 0, 1), ("b", 1, 1), ("c", 0, 2), ("d", 0, 3)]:
        trace = tracekit.record(tmp_path / "trace.parquet", sessions=2, seed=seed, force=True)
        tracekit.replay(trace, twin=twin, replicas=replicas, output=tmp_path / "runs" / name)
    first, *_ = history_charts(tracekit.report(tmp_path / "runs").figures)
    assert [len(line["y"]) for line in first.figure["data"]] == [1] * 4
