import json

import numpy as np
import polars as pl
import pytest

import tracekit
from tracekit import InputError

MS = 10**6
SEEN = {"batch": 4, "context_tokens": 4000, "step_tokens": 2048, "prompt_tokens": 2000, "cache_tokens": 4000}
FITTED = {"seen": SEEN, "backtest": {"requests": 100, "errors": {"tpot_p50": 0.01}, "step_error": 0.01}}


@pytest.fixture
def predict(tmp_path):
    def run(columns, twin, **options):
        trace = pl.DataFrame({"arrival_ns": 0, "input_tokens": 101, "output_tokens": 3} | columns)
        report = tracekit.replay(trace, twin=twin, output=tmp_path / "run", force=True, **options)
        return report, tracekit.load_run(report).requests.sort("id").collect()

    return run


def test_each_token_has_the_time_that_its_steps_add_up_to(predict, twin_file):
    report, requests = predict({"arrival_ns": [0, 25 * MS], "output_tokens": [5, 2]}, twin_file(delay_ms=2))
    chunks = tracekit.load_run(report).chunks.sort("id", "seq").collect()
    # The second comes at 27 ms, in the first's step from 22 to 32 ms. Its prefill and a decode are 102 tokens.
    assert (chunks["at_ns"] / MS).to_list() == pytest.approx([22, 32, 52.1, 62.2, 72.2, 52.1, 62.2])
    assert (requests["longest_stall_ns"] / MS).to_list() == pytest.approx([20.1, 10.1])
    assert (requests["end_ns"] / MS).to_list() == pytest.approx([72.2, 62.2])
    assert "predicted" in repr(report)
    assert "predicted" in report.to_csv()


def test_a_turn_waits_for_its_parent_and_finds_its_prompt_and_reply(predict, twin_file):
    turns = {"parents": [[], [0]], "think_ns": [None, 10**12], "input_tokens": [101, 200], "output_tokens": [60, 3]}
    _, requests = predict(turns, twin_file())
    assert requests["sent_ns"][1] == requests["end_ns"][0] + 10**12
    assert requests["cached_tokens"].to_list() == [0, 160]
    assert predict(turns, twin_file(), history="recorded")[1]["cached_tokens"].to_list() == [0, 96]
    assert predict(turns, twin_file(), replicas=2, router="round-robin")[1]["cached_tokens"].to_list() == [0, 0]


def test_a_trace_with_text_needs_none_of_it(predict, twin_file):
    message = {"role": "user", "json": json.dumps({"role": "user", "content": "one two three " * 99})}
    _, requests = predict({"arrival_ns": [0, 10**9], "added": [[message]] * 2, "options": "{}"}, twin_file())
    assert requests["cached_tokens"].to_list() == [0, 96]


def test_a_preempted_request_gets_every_token_once(predict, twin_file):
    report, requests = predict({"input_tokens": [64, 64], "output_tokens": 150}, twin_file(), cache_tokens=256)
    chunks = tracekit.load_run(report).chunks.sort("id", "seq").collect()
    assert chunks["seq"].to_list() == [*range(150)] * 2
    assert chunks["gap_ns"].min() >= 10 * MS
    assert requests["longest_stall_ns"][1] > 800 * MS
    assert chunks.group_by("id").agg(pl.max("at_ns")).sort("id")["at_ns"].equals(requests["end_ns"])


@pytest.mark.parametrize(
    ("options", "count"),
    [({"concurrency": 1, "loop": True, "duration": "1s"}, 25), ({"duration": "5s"}, 1), ({"speed": "max"}, 2)],
)
def test_the_load_options_work_as_on_a_server(predict, twin_file, options, count):
    assert predict({"arrival_ns": [0, 10**14]}, twin_file(), **options)[1].height == count


def test_deadlines_and_hang_ups_end_requests_and_free_their_place(predict, twin_file):
    columns = {"output_tokens": [1000, 5, 5], "arrival_ns": [0, 0, 1900 * MS], "status": ["ok", "ok", "cancelled"]}
    _, requests = predict(columns, twin_file(batch_size=1), timeout="1s", max_time="2s")
    assert requests["error_kind"].to_list() == ["too_long", "timeout", "hung_up"]
    assert (requests["end_ns"] / MS).to_list() == pytest.approx([2010, 1000, 2070], abs=10)


def test_a_prompt_past_the_cache_is_refused_or_fails(predict, twin_file):
    with pytest.raises(InputError, match="context of 256 tokens"):
        predict({"input_tokens": [300]}, twin_file(), cache_tokens=256)
    assert predict({"input_tokens": [300]}, twin_file(), cache_tokens=256, check=False)[1]["status"][0] == "failed"


def test_a_range_holds_the_prediction_and_widens_near_capacity(predict, twin_file):
    def width(gap_ms):
        report, _ = predict({"arrival_ns": [at * gap_ms * MS for at in range(200)]}, twin_file(FITTED, batch_size=1))
        low, high = report.figures["prediction"]["ranges"]["ttft_p50"]
        assert report.figures["prediction"]["trusted"]
        assert low < report.figures["ttft_ms"]["p50"] < high
        return high / low

    assert width(100) < 1.3
    assert width(40) > 3


def test_a_short_prediction_hangs_less_on_chance_once_a_twin_is_fitted(predict, twin_file):
    random = np.random.default_rng(0)
    columns = {"arrival_ns": np.cumsum(random.exponential(150 * MS, 60)).astype(int), "output_tokens": 60}

    def spread(about):
        """Over twins that differ by far less than any fit can tell."""
        costs = [{"by_tokens": {1: 30 + change, 101: 40 + change}} for change in np.linspace(0, 0.1, 6).tolist()]
        reports = [predict(columns, twin_file(about, step_ms=cost))[0] for cost in costs]
        return np.std([report.figures["ttft_ms"]["p50"] for report in reports])

    assert spread(FITTED) < 0.7 * spread({})


@pytest.mark.parametrize(
    ("about", "columns", "reason"),
    [
        ({}, {"arrival_ns": [0] * 40}, "batches of 3"),
        ({}, {"input_tokens": [7000], "output_tokens": 1}, "prompts of 7,000"),
        ({"not_modelled": ["cache offload"]}, {}, "cache offload"),
        ({"backtest": FITTED["backtest"] | {"errors": {"ttft_p50": -0.4}}}, {}, "ttft_p50 by -40%"),
        ({"backtest": None}, {}, "not fitted"),
        ({"sources": {"prefill_first": "assumed"}}, {"arrival_ns": [0, 0], "output_tokens": 9}, "never saw a prefill"),
    ],
)
def test_a_prediction_says_why_it_is_not_trusted(predict, twin_file, about, columns, reason):
    report, _ = predict(columns, twin_file(FITTED | about))
    assert report.figures["prediction"]["trusted"] is False
    assert reason in " ".join(report.figures["prediction"]["reasons"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not a twin"),
        ('{"format": "tracekit-run"}', "is not a twin"),
        ('{"format_version": 2}', "Upgrade tracekit"),
        ('{"engine": {"step_ms": {"by_tokens": {"1": 1, "2": -1}}}}', "by_tokens"),
        ('{"engine": {"step_ms": {"by_tokens": {"1": 1, "2": 1}}, "batchsize": 1}}', "batchsize"),
    ],
)
def test_a_bad_twin_is_named_and_nothing_is_written(predict, tmp_path, text, message):
    (tmp_path / "twin.json").write_text(text)
    with pytest.raises(InputError, match=message):
        predict({}, tmp_path / "twin.json")
    assert not (tmp_path / "run").exists()


def test_options_that_need_or_exclude_a_twin_say_so(predict, twin_file):
    with pytest.raises(InputError, match="--replicas changes a twin"):
        predict({}, None, replicas=2)
    with pytest.raises(InputError, match="takes no --url"):
        predict({}, twin_file(), url="localhost:1")


def test_the_ranges_leave_out_embeddings_as_the_report_does(twin_file, tmp_path):
    trace = tracekit.record(tmp_path / "rag.parquet", workload="rag", sessions=10)
    figures = tracekit.replay(trace, twin=twin_file(FITTED), output=tmp_path / "run").figures
    low, high = figures["prediction"]["ranges"]["e2e_p50"]
    assert low < figures["e2e_ms"]["p50"] < high


def test_embeddings_alone_take_time_and_are_not_trusted(predict, twin_file):
    columns = {"api": ["embeddings"], "output_tokens": 0}
    report, requests = predict(columns, twin_file(FITTED), loop=True, concurrency=1, duration="50ms")
    assert requests.height == 9  # each takes 5 ms, and 10 µs for each of its 101 tokens
    assert not report.figures["prediction"]["trusted"]
