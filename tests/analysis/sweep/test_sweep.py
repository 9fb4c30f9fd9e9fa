import json
import signal
import subprocess
import sys
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from testbed import decisions, harms, loads, queues
from tracekit.analysis.render.view import to_text
from tracekit.analysis.slo import parse_slos
from tracekit.analysis.sweep.charts import sweep_charts
from tracekit.analysis.sweep.figures import sweep_figures
from tracekit.analysis.sweep.search import Levels, bracket, next_level, replica_levels
from tracekit.analysis.sweep.steps import Step, has_clearly_failed, judge_step
from tracekit.analysis.sweep.view import sweep_view
from tracekit.common.errors import InputError, TracekitError
from tracekit.jobs.serve import simulated_server


def search(limit, levels, rate=lambda level: level):
    steps = []
    while level := next_level(steps, levels):
        steps.append(Step(level, "passed" if level <= limit else "failed", [], rate(level)))
    best = bracket(steps)[0]
    return best and best.level, len(steps)


@given(st.floats(0.008, 127))
def test_the_search_lands_within_a_tenth_in_eight_steps(limit):
    best, steps = search(limit, Levels(1, 0.001, 1000))
    assert 0.9 * limit <= best <= limit
    assert steps <= 8


@given(st.floats(0.2, 50), st.floats(0.95, 1.05))
def test_three_steps_confirm_a_good_prediction(predicted, error):
    best, steps = search(predicted * error, Levels(1, 0.001, 1000).near(float(f"{predicted:.3g}")))
    assert (0.9 <= best / (predicted * error) <= 1, steps <= 3) == (True, True)


@pytest.mark.parametrize("limit", [0.3, 2.5, 40])
def test_a_bad_prediction_only_costs_steps(limit):
    assert 0.9 * limit <= search(limit, Levels(1, 0.001, 1000).near(4))[0] <= limit


@given(st.integers(1, 200), st.integers(1, 8))
def test_the_search_finds_the_fewest_replicas(needed, start):
    steps = []
    while level := next_level(steps, replica_levels(start, 1024)):
        steps.append(Step(level, "passed" if level >= needed else "failed", []))
    assert bracket(steps, inverse=True)[0].level == needed


def test_the_search_ends_at_its_bounds():
    assert search(0, Levels(1, 0.1, 1000)) == (None, 3)
    assert search(1e9, Levels(1, 1, 50, whole=True)) == (50, 4)
    assert search(7, Levels(1, 1, 50, whole=True))[0] == 7
    assert search(1e9, Levels(1, 0.1, 1000), rate=lambda level: min(level, 4)) == (32, 3)


@pytest.mark.parametrize("slo", decisions.LIMITS)
def test_the_search_finds_a_queues_limit(slo):
    ratio, _, steps = decisions.search(slo, 1)
    assert 0.9 <= ratio <= 1.1
    assert steps <= 8


def step_of(folder, level, ttft_s, **columns):
    due = np.arange(100.0)
    rows = queues.requests(due, due + ttft_s, due + ttft_s + 0.2, **columns)
    report = tracekit.report(queues.write_run(folder / str(level), rows), slo=["e2e_p99<650ms", "ttft_p99<200ms"])
    return judge_step(level, report.figures, rows), report.figures


def test_the_answer_names_the_slo_that_is_furthest_gone(tmp_path):
    figures = sweep_figures("s", "scale", [], [step_of(tmp_path, 4, 0.5), step_of(tmp_path, 2, 0.1)], finished=True)
    assert (figures["best"], figures["limit"], figures["limited_by"]) == (2, 4, "ttft_p99<200ms")
    assert figures["best_step"]["live_sessions"] == pytest.approx(0.3, abs=0.02)
    assert "takes 2 times the trace's traffic: 1.01 requests/s" in to_text(sweep_view(figures))


def test_a_step_where_the_client_was_behind_is_not_blamed_on_the_server(tmp_path):
    done = [step_of(tmp_path, 2, 0.1, flagged=True), step_of(tmp_path, 4, 0.5, flagged=True)]
    figures = sweep_figures("s", "scale", [], done, finished=True)
    assert [step["outcome"] for step in figures["steps"]] == ["passed", "client_behind"]
    assert figures["limited_by"] == "client"
    assert "at least 2 times" in to_text(sweep_view(figures))


def outcome(folder, rows, slo=()):
    report = tracekit.report(queues.write_run(folder, rows, queues.even_chunks(rows.clear())), slo=slo)
    return judge_step(1, report.figures, rows)


@pytest.mark.parametrize(
    ("kind", "every", "slo", "missed"),
    [
        ("http_500", 100, (), []),
        ("http_500", 40, (), ["errors"]),
        ("http_429", 40, "e2e_p50<1s", ["overloaded"]),
        ("http_429", 40, "error_rate<5%", []),
        ("http_500", 10, "error_rate<5%", ["error_rate<5%"]),
    ],
)
def test_over_one_failure_in_a_hundred_fails_a_step_unless_an_slo_allows_it(tmp_path, kind, every, slo, missed):
    rows = harms.fail(queues.slots(np.arange(200.0), 0.1), np.arange(200) % every == 7, kind)
    assert outcome(tmp_path / "run", rows, slo).missed == missed


@pytest.mark.parametrize("harm", harms.LOSSES)
def test_failures_and_lost_measurements_pass_no_step_that_failed(tmp_path, harm):
    rng = np.random.default_rng(list(harms.LOSSES).index(harm))
    rows = loads.TUNED["engine"](rng, 1.15)()
    harmed = harms.LOSSES[harm](rows, harms.victims(rng, rows))
    assert outcome(tmp_path / "run", harmed, "error_rate<50%").outcome != "passed"


def test_the_charts_show_failing_steps_against_the_slo(tmp_path):
    done = [step_of(tmp_path, 2, 0.1), step_of(tmp_path, 4, 0.5), step_of(tmp_path, 8, 0.5, status="failed")]
    charts = list(sweep_charts(sweep_figures("s", "scale", ["e2e_p99<650ms", "ttft_p99<200ms"], done, finished=True)))
    measured, limit, infinite = charts[1].figure["data"]
    assert (measured["y"], measured["marker"]["symbol"]) == ([100, 500, None], ["circle", "x", "x"])
    assert (limit["y"], infinite["x"]) == ([200, 200], [8])


def test_a_step_with_too_many_failures_is_past_saving():
    ended = harms.fail(queues.slots(np.arange(20.0), 0.1), np.arange(20) < 3)
    assert [has_clearly_failed(ended, [], total, None) for total in (200, 400)] == [True, False]
    assert not has_clearly_failed(ended, parse_slos("error_rate<5%"), 200, None)


def test_a_step_has_clearly_failed_once_no_later_request_can_save_it():
    due, slos = np.arange(20.0), parse_slos("ttft_p90<1s")
    ended = queues.requests(due, due + 2, due + 3)
    assert has_clearly_failed(ended, slos, 190, None)
    assert not has_clearly_failed(ended, slos, 210, None)
    assert not has_clearly_failed(ended.clear(), slos, 10, 1e9)


def test_a_backlog_has_clearly_failed_only_if_it_cannot_drain_in_time():
    ended = queues.slots(np.arange(300) / 3, 1.0)  # 1,000 requests will take 1,000 s
    assert has_clearly_failed(ended, [], 1000, 333e9)
    assert not has_clearly_failed(ended, [], 1000, 900e9)


@pytest.fixture
def trace(tmp_path):
    rows = pl.DataFrame({"arrival_ns": np.arange(10) * 3 * 10**7}).with_columns(input_tokens=50, output_tokens=4)
    rows.write_parquet(tmp_path / "trace.parquet")
    return tmp_path / "trace.parquet"


def test_fixed_levels_are_ordinary_runs_on_one_simulated_server(trace, tmp_path):
    result = tracekit.sweep(trace, levels="2,1", output=tmp_path / "sweep", html=tmp_path / "page.html", gpu_cost=3.6)
    best = result.figures["best_step"]
    assert best["cost"]["cost_per_thousand_requests"] == pytest.approx(1 / best["requests_per_s"])
    runs = [tracekit.load_run(step["run"]).info for step in result.figures["steps"]]
    assert [step["requests"]["ok"] for step in result.figures["steps"]] == [10, 20]
    assert (result.best, result.exit_status, result.figures["simulated"]) == (2, 0, True)
    assert runs[0].salt != runs[1].salt
    assert runs[0].target.urls == runs[1].target.urls
    assert "tokens/s per user" in (tmp_path / "page.html").read_text()
    with pytest.raises(InputError, match="already exists"):
        tracekit.sweep(trace, levels="2,1", output=result.path)
    with pytest.raises(InputError, match="corpus"):
        tracekit.sweep(trace, levels="1", output=result.path, force=True, corpus=tmp_path / "absent")
    assert (result.path / "scale-2" / "run.json").exists()
    (result.path / "scale-1" / "notes.txt").touch()
    with pytest.raises(InputError, match="not all tracekit's own"):
        tracekit.sweep(trace, levels="1", output=result.path, force=True)


def test_a_dry_run_says_how_long_it_may_take_and_makes_nothing(trace, tmp_path, cli):
    def plan(*options):
        return json.loads(cli("sweep", trace, "--dry-run", "--json", "-o", "s", *options).stdout)

    assert plan("--by", "speed", "--levels", "1,2")["most_s"] == pytest.approx(0.27 + 0.135)
    search = plan()
    assert search["most_s"] == pytest.approx(0.27 * search["most_steps"])
    assert not (tmp_path / "s").exists()


def test_a_hopeless_step_is_stopped_and_no_level_passes(trace, tmp_path, sim_url):
    long = pl.read_parquet(trace).with_columns(arrival_ns=pl.int_range(10) ** 8 * 1000)
    options = {"by": "speed", "speed": 0.1, "url": sim_url, "output": tmp_path / "sweep"}
    result = tracekit.sweep(long, slo="ttft_p90<1us", **options)
    assert (result.to_dict()["best"], result.exit_status) == (None, 1)
    assert [step["ended"] for step in result.figures["steps"]] == ["stopped"]


def test_an_interrupted_sweep_goes_on_from_its_steps(trace, tmp_path, sim_url, cli):
    args = ["sweep", str(trace), "--by", "concurrency", "--levels", "1,2", "--url", sim_url, "-o", "s", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tracekit", *args], cwd=tmp_path, **pipes) as first:
        next(line for line in first.stderr if line.startswith("concurrency 1:"))
        first.terminate()
        assert (json.load(first.stdout)["best"], first.wait()) == (1, 130)
    state = json.loads((tmp_path / "s/sweep.json").read_text())
    del state["settings"]["warmup"]  # as an option that a later release added
    (tmp_path / "s/sweep.json").write_text(json.dumps(state))
    kept = (tmp_path / "s/concurrency-1/run.json").read_text()
    with pytest.raises(InputError, match="another slo"):
        tracekit.sweep(trace, by="concurrency", levels=[1, 2], url=sim_url, slo="e2e<9s", output=tmp_path / "s")
    assert json.loads(cli(*args).stdout)["best"] == 2
    assert (tmp_path / "s/concurrency-1/run.json").read_text() == kept


def test_a_ctrl_c_while_a_step_is_judged_keeps_that_step(trace, tmp_path, sim_url, monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return judge_step(*arguments)

    monkeypatch.setattr("tracekit.jobs.sweeping.steps.judge_step", interrupted)
    result = tracekit.sweep(trace, by="concurrency", levels=[1, 2], url=sim_url, output=tmp_path / "s")
    assert (result.best, result.exit_status) == (1, 130)


def test_a_server_that_is_down_leaves_no_folder(trace, tmp_path):
    with simulated_server() as url:
        pass
    with pytest.raises(TracekitError, match="Cannot connect"):
        tracekit.sweep(trace, url=url, output=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"by": "rate"}, "--by"),
        ({"by": "concurrency"}, "--slo"),
        ({"concurrency": 4}, "--concurrency"),
        ({"levels": "1,nan"}, "--levels"),
        ({"levels": "1.5", "by": "concurrency"}, "--levels"),
        ({"salt": "none"}, "--salt"),
        ({"by": "replicas"}, "--twin"),
        ({"twin": "twin.json", "url": "localhost:1", "levels": "1,2"}, "--levels"),
    ],
)
def test_odd_options_are_refused_before_any_load(trace, options, named):
    with pytest.raises(InputError, match=named):
        tracekit.sweep(trace, **options)


def test_a_step_waits_for_the_server_to_drain(trace, tmp_path):
    body = json.dumps({"prompt": "hi", "max_tokens": 250, "ignore_eos": True, "stream": True}).encode()
    with simulated_server(decode_speed=100) as url, urlopen(f"{url}/v1/completions", body):
        result = tracekit.sweep(trace, levels="1", url=url, output=tmp_path / "sweep")
        ended = urlopen(f"{url}/metrics").read().decode()
    assert result.best == 1
    assert "vllm:num_requests_running 0" in ended


@pytest.fixture
def twin(tmp_path):
    """It serves one request at a time, in 50 ms."""
    (tmp_path / "twin.json").write_text(
        json.dumps({"engine": {"step_ms": {"by_tokens": {1: 25, 101: 25}}, "batch_size": 1}})
    )
    return tmp_path / "twin.json"


def evenly(count, per_s):
    return pl.DataFrame({"arrival_ns": np.arange(count) * 10**9 // per_s, "input_tokens": 20, "output_tokens": 2})


def test_a_twin_gives_the_fewest_replicas(twin, tmp_path):
    result = tracekit.sweep(evenly(150, 50), twin=twin, by="replicas", output=tmp_path / "s", gpus=2, gpu_cost=1)
    assert (result.best, result.figures["limit"], result.figures["best_step"]["cost"]["gpus"]) == (3, 2, 6)
    assert "(predicted by twin.json)" in repr(result)
    assert "With 2 replicas, it is overloaded" in repr(result)


def test_a_real_sweep_starts_from_the_twins_limit(twin, tmp_path, sim_url):
    # Two at once take the twin up to 100 ms, and three 150 ms.
    options = {"by": "concurrency", "slo": "e2e_max<120ms", "url": sim_url, "output": tmp_path / "s"}
    result = tracekit.sweep(evenly(3, 50), twin=twin, **options)
    assert (result.figures["started_from"], result.figures["prediction"]) == (2, None)
    assert [step["level"] for step in result.figures["steps"]] in ([1, 2], [2, 3])
