import csv
import json
import subprocess
import sys

import msgspec
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from testbed.queues import closed_loop, even_chunks, frame, requests, slots, write_run
from tracekit.analysis.report.figures import ReportFigures
from tracekit.run.schema import WorkerInfo

DUE = np.arange(100) / 2


def healthy(**columns):
    """Two requests a second, with a TTFT of 100 ms and ten gaps of 40 ms."""
    return requests(DUE, DUE + 0.1, DUE + 0.5, **columns)


@pytest.fixture
def run(tmp_path):
    return lambda rows, *tables, **info: write_run(tmp_path / "run", rows, *tables, **info)


def test_json_has_the_figures_of_measured_requests_that_are_ok(run, cli):
    rows = requests(
        [0, 1, 2, 3, 4, 5],
        [0.9, 1.1, 2.3, 3.9, 4.9, 5],
        [1, 1.3, 2.7, 4, 5, 5],
        measured=[False, *[True] * 5],
        status=["ok", "ok", "ok", "failed", "cancelled", "skipped"],
        error_kind=[None, None, None, "cut_stream", "hung_up", "parent_failed"],
        cached_tokens=[100, 0, 50, 100, 100, None],
    )
    report = json.loads(cli("report", run(rows), "--json", "--gpus", 2).stdout)
    assert report["requests"] == {"total": 5, "ok": 2, "failed": 1, "cancelled": 1, "skipped": 1}
    assert report["verdict"] == {"load": "failing", "client": "ok", "workload": None}
    for name, expected in {
        "ttft_ms": [200, 200, 280, 298],
        "tpot_ms": [30, 30, 38, 39.8],
        "itl_ms": [30, 30, 40, 40],
        "e2e_ms": [500, 500, 660, 696],
        "lateness_ms": [0, 0, 0, 0],
    }.items():
        assert [report[name][key] for key in ("mean", "p50", "p90", "p99")] == pytest.approx(expected), name
    assert report["cache_hit_ratio"] == 0.25
    assert {(one["kind"], one["servers_fault"]) for one in report["failures"]} == {
        *(("cut_stream", True), ("hung_up", False), ("parent_failed", True))
    }
    rates = report["throughput"]
    assert (rates["requests_per_s"], rates["input_tokens_per_min"], rates["output_tokens_per_s_per_gpu"]) == (
        0.5,
        3000,
        2.75,
    )


def test_a_missed_slo_gives_status_1_and_a_bad_one_2(run, cli):
    folder = run(healthy())
    assert "SLO missed  ttft_p99<50ms: 100 ms" in cli("report", folder, "--slo", "ttft_p99<50ms", status=1).stdout
    assert "is not an SLO" in cli("report", folder, "--slo", "ttft<50", status=2).stderr
    met = tracekit.report(folder, slo=["ttft_p99<101ms", "tpot<41ms"])
    assert (met.exit_status, met.to_dict()["goodput"]) == (0, {"requests": 100, "share": 1, "requests_per_s": 2})


@pytest.mark.parametrize(
    "options", [{"by": "colour"}, {"gpus": 0}, {"start": "soon"}, {"start": "1h"}, {"with_text": True}]
)
def test_bad_options_are_refused(run, options):
    with pytest.raises(tracekit.InputError, match=r"--(by|gpus|from|with-text)"):
        tracekit.report(run(healthy()), **options)


def test_a_part_without_the_columns_is_refused(run):
    folder = run(healthy())
    pl.DataFrame({"id": ["x"]}).write_parquet(folder / "requests/part-99.parquet")
    with pytest.raises(tracekit.InputError, match="damaged"):
        tracekit.report(folder)


def test_from_and_to_narrow_every_figure(run):
    slow = (DUE >= 10) & (DUE < 20)
    report = tracekit.report(
        run(requests(DUE, DUE + 0.1, DUE + np.where(slow, 0.3, 0.2))), start="10s", end=20
    ).to_dict()
    assert (report["requests"]["total"], report["unmeasured_requests"]) == (20, 80)
    assert (report["itl_ms"]["mean"], report["itl_ms"]["count"]) == (pytest.approx(20), 200)


def test_a_session_counts_only_when_all_of_it_is_ok(run):
    rows = closed_loop([0, 10], 3, 1, 0.5).with_columns(status=pl.Series([*["ok"] * 5, "failed"]))
    session = tracekit.report(run(rows)).to_dict()["session_ms"]
    assert (session["count"], session["p50"]) == (1, 3500)


def test_a_session_of_unknown_length_does_not_count_once_the_run_was_cut(run):
    assert tracekit.report(run(closed_loop([0, 10], 3, 1, 0.5), ended="duration")).figures["session_ms"]["count"] == 0


def test_a_closed_loop_that_slips_shows_the_speed_up_achieved(run):
    rows = closed_loop([0], 60, 0.25, 0.75, recorded_service=0.25)
    report = tracekit.report(run(rows, options={"mode": "closed", "speed": 4.0})).to_dict()
    assert report["speedup"] == {"asked": 4, "achieved": 2}
    assert [note["kind"] for note in report["notes"]] == ["slip"]


def test_gate_wait_and_slots_in_use_are_shown(run):
    sent = pl.col("due_ns") + 50_000_000
    report = tracekit.report(run(healthy(released_ns=sent, sent_ns=sent), options={"prefill_concurrency": 4}))
    assert report.to_dict()["prefill_slots"] == {"limit": 4, "mean": pytest.approx(0.1), "max": 1}
    assert [report.to_dict()[name]["p50"] for name in ("gate_wait_ms", "ttft_ms", "ttft_from_due_ms")] == [50, 50, 100]
    assert "Gate wait" in repr(report) and "0.100 of 4 slots" in repr(report)


def test_server_counters_are_read_across_a_restart(run):
    readings = {"at_ns": [-(10**9), 10**9, 2 * 10**9, 3 * 10**9], "url": ["a"] * 4, "waiting": [9, 0, 4, 2]}
    readings |= {"cache_hit_tokens": [500, 510, 0, 40], "cache_query_tokens": [500, 600, 0, 100]}
    server = tracekit.report(run(healthy(), None, readings)).to_dict()["server"]
    assert (server["waiting_max"], server["cache_hit_ratio"], server["kv_usage_max"]) == (4, 0.25, None)


LENGTHS = {"input_tokens": 1000, "asked_input_tokens": 1000, "ideal_cached_tokens": 0}
TOO_LONG = pl.when(pl.col("id") < 2).then(2000).otherwise(1000)


@pytest.mark.parametrize(
    ("columns", "info", "words"),
    [
        (LENGTHS | {"cached_tokens": 30, "asked_output_tokens": 11}, {}, None),
        ({"asked_output_tokens": 22}, {}, "100 requests was shorter than asked (-50.0%"),
        (LENGTHS | {"asked_input_tokens": TOO_LONG}, {}, "2 prompts far shorter"),
        (LENGTHS | {"input_tokens": 1050}, {}, "drift +5.0%"),
        (LENGTHS | {"cached_tokens": 990}, {}, "already warm"),
        (LENGTHS | {"cached_tokens": 990, "ideal_cached_tokens": 1000}, {}, None),
        ({}, {"target": {"cached_tokens_flag": "--enable-cache-report"}}, "Start it with --enable-cache-report"),
        ({"output_tokens": 33}, {}, "not representative"),
        ({"output_tokens": 33}, {"options": {"corpus": "book.txt"}}, None),
        ({"tokens_source": "estimate"}, {}, "are estimates"),
        ({}, {"kernel_stamps": False}, "not from the kernel"),
        ({}, {"ended": "cut_short"}, "cut short"),
        ({}, {"workers": [WorkerInfo(), WorkerInfo(died=True, lost_requests=[7, 8])]}, "died and took 2 requests"),
    ],
)
def test_whatever_makes_the_figures_mislead_is_noted(run, columns, info, words):
    rows = healthy(**columns)
    notes = tracekit.report(run(rows, even_chunks(rows, "three more words"), **info)).to_dict()["notes"]
    assert [words in note["text"] for note in notes] == ([True] if words else [])


def test_every_view_of_a_simulated_run_says_so(run, tmp_path):
    report = tracekit.report(run(healthy(), target={"simulated": True}), html=tmp_path / "page.html")
    for view in (repr(report), report.to_markdown(), report.to_csv(), (tmp_path / "page.html").read_text()[:4000]):
        assert "simulated" in view
    assert report.to_dict()["simulated"] is True


def test_names_and_errors_stay_text_in_every_form(run, cli):
    name = "=1+1|\x1b[2J[red]<b>\n"
    folder = run(healthy(group=name, status=["failed", *["ok"] * 99], error=name))
    terminal = cli("report", folder, "--by", "group").stdout
    assert terminal.count("=1+1|\\x1b[2J[red]<b>\\n") == 2 and "\x1b" not in terminal
    assert "| =1+1\\|\\\\x1b\\[2J\\[red\\]\\<b\\>\\\\n | 99 | 1 |" in tracekit.report(folder, by="group").to_markdown()
    whole, group = csv.DictReader(cli("report", folder, "--by", "group", "--csv").stdout.splitlines())
    assert (whole["group"], group["group"][:5], group["failed"], group["ttft_p50_ms"]) == ("all", "'=1+1", "1", "100.0")


ENDINGS = {
    "ok": {},
    "not streamed": {"first_token_ns": None, "first_answer_ns": None, "last_token_ns": None, "output_chunks": 0},
    "no counts": {"input_tokens": None, "output_tokens": None, "tokens_source": None},
    "unmeasured": {"measured": False},
    "refused": {"status": "failed", "error_kind": "connect", "sent_ns": None, "first_token_ns": None},
    "interrupted": {"status": "cancelled", "error_kind": "interrupted", "first_token_ns": None},
    "skipped": {"status": "skipped", "sent_ns": None, "due_ns": None, "released_ns": None, "first_token_ns": None},
    "unscheduled": {"planned_ns": None},
}


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(ENDINGS)), st.sampled_from([1, 60]), st.sampled_from([0, 0.05])), max_size=3
    ),
    st.sampled_from([1.0, "max"]),
)
def test_any_mix_of_endings_is_reported(tmp_path_factory, parts, speed):
    frames = [slots(np.arange(count) * gap, 0.1, **ENDINGS[ending]) for ending, count, gap in parts]
    rows = pl.concat([healthy().clear(), *frames]).with_columns(id=pl.int_range(pl.len()))
    folder = tmp_path_factory.mktemp("mix")
    run = write_run(folder / "run", rows, options={"speed": speed})
    report = tracekit.report(run, slo=["ttft<9m", "itl_p99<9m"], by="turn", html=folder / "page.html")
    counts = report.to_dict()["requests"]
    assert counts["total"] == rows["measured"].sum() == sum(counts.values()) - counts["total"]
    assert report.exit_status == 1 or counts["ok"]
    assert "nan" not in repr(report) + report.to_csv() and "None" not in repr(report)


def test_load_run_gives_lazy_frames_and_the_metrics(run):
    rows = healthy()
    loaded = tracekit.load_run(run(rows, frame("chunks", even_chunks(rows))))
    assert loaded.requests.select(loaded.metrics.ttft_ms().max()).collect().item() == 100
    assert loaded.chunks.select(loaded.metrics.itl_ms().median()).collect().item() == 40
    assert tracekit.report(loaded).path == loaded.path


def test_a_report_loads_nothing_that_takes_a_second_to_import(run):
    code = f"import sys, tracekit; tracekit.report({str(run(healthy()))!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "polars" in modules and not {"plotly", "scipy.stats"} & set(modules)


def test_sessions_cut_by_the_duration_do_not_count_as_whole(sim_url, tmp_path):
    trace = pl.DataFrame(
        {"session": ["whole", "cut", "whole", "cut", "cut"], "arrival_ns": [0, 0, 10**7, 10**7, 10**11]}
    )
    trace = trace.with_columns(input_tokens=20, output_tokens=2)
    report = tracekit.replay(trace, output=tmp_path / "run", url=sim_url, duration="300ms", mode="open").figures
    assert (report["requests"]["ok"], report["session_ms"]["count"]) == (4, 1)


def test_a_slice_behind_a_backlog_has_the_servers_rate_and_all_that_were_in_flight(run):
    report = tracekit.report(run(slots(np.arange(400) / 4, 0.5)), start=50, end=60, by="turn")
    figures = report.figures
    assert figures["throughput"]["requests_per_s"] == pytest.approx(2, abs=0.1)
    assert figures["groups"][0]["throughput"]["requests_per_s"] == figures["throughput"]["requests_per_s"]
    assert figures["concurrency"]["mean"] == pytest.approx(110, abs=2)
    assert "from 50.0 s to 60.0 s" in report.view.title


def test_costs_are_the_gpus_price_over_the_rates(run):
    folder = run(healthy())  # 2 requests a second, each with 100 tokens in and 11 out
    cost = tracekit.report(folder, gpus=2, gpu_cost=1.8).figures["cost"]
    assert cost["cost_per_thousand_requests"] == pytest.approx(0.5)
    assert cost["cost_per_million_tokens"] == pytest.approx(1000 / 222)
    assert "0.250 per 1,000 requests" in repr(tracekit.report(folder, gpu_cost=1.8))
    with pytest.raises(tracekit.InputError, match="--gpu-cost"):
        tracekit.report(folder, gpu_cost=float("nan"))


def test_embeddings_are_reported_apart_and_only_their_failures_count_in_slos(run):
    nothing = dict.fromkeys(["first_token_ns", "first_answer_ns", "last_token_ns"])
    status = ["failed", *["ok"] * 99]
    embeddings = requests(DUE, DUE, DUE + 0.01, api="embeddings", output_tokens=0, status=status, **nothing)
    rows = pl.concat([healthy(cached_tokens=50), embeddings]).with_columns(id=pl.int_range(pl.len()))
    figures = tracekit.report(run(rows), slo=["ttft<1s", "error_rate<0.1%"]).figures
    assert (figures["e2e_ms"]["mean"], figures["cache_hit_ratio"], figures["requests"]["total"]) == (500, 0.5, 200)
    assert figures["throughput"]["input_tokens_per_s"] == 200
    assert [slo["met"] for slo in figures["slos"]] == [True, False]
    (batch,) = figures["batch_apis"]
    assert (batch["api"], batch["e2e_ms"]["p50"], batch["input_tokens_per_s"]) == ("embeddings", 10, 198)


def test_the_json_has_the_keys_and_types_that_are_declared(run):
    readings = {"at_ns": [10**9], "url": ["a"], "waiting": [1]}
    report = tracekit.report(run(healthy(), None, readings), slo="ttft<1s", by="turn", gpu_cost=1, start=1).to_dict()
    assert msgspec.convert(report, ReportFigures) == report


def test_intervals_are_shown_only_when_asked_for(run):
    folder = run(healthy())
    assert "Interval" not in repr(tracekit.report(folder))
    assert "100 to 100" in repr(tracekit.report(folder, intervals=True))
