import numpy as np
import polars as pl
import pytest

import tracekit
from testbed import queues
from testbed.plants import step_scores, traffic
from testbed.ticking import logged, serve
from tracekit.analysis.steps.find import find_steps
from tracekit.common.units import MS
from tracekit.run.schema import RecordingInfo


def rows(*requests):
    """Each is (sent in ms, prompt tokens, reply tokens)."""
    frame = pl.DataFrame(list(requests), ["arrival_ns", "input_tokens", "output_tokens"], orient="row")
    return frame.with_columns(pl.col("arrival_ns") * MS)


def steps_of(folder, traffic_rows, chunks):
    traffic_rows = traffic_rows.with_columns(cached_tokens=0, ideal_cached_tokens=0)
    return find_steps(tracekit.load_run(queues.write_run(folder / "run", *logged(traffic_rows, chunks))))


def test_steps_worked_out_by_hand(tmp_path):
    times = {0: [30, 50, 70, 120, 140], 1: [120.1, 140.1, 160.1]}
    chunks = pl.DataFrame([(id_, int(at * MS)) for id_ in times for at in times[id_]], ["id", "at_ns"], orient="row")
    steps = steps_of(tmp_path, rows((0, 100, 5), (65, 400, 3)), chunks).frame()
    assert (steps["duration_ns"] / MS).round().to_list() == [30, 20, 20, 50, 20, 20]
    assert steps["decodes"].to_list() == [0, 1, 1, 1, 2, 1]
    assert steps["context_tokens"].to_list() == [0, 101, 102, 103, 104 + 401, 402]
    assert steps["prefill_tokens"].to_list() == [100, 0, 0, 400, 0, 0]
    assert steps["after_idle"].to_list() == [True, *[False] * 5]


@pytest.mark.parametrize("prefill_first", [False, True])
@pytest.mark.parametrize("cache_tokens", [100_000, 6000], ids=["roomy", "tight"])
def test_the_engines_steps_are_found(tmp_path, prefill_first, cache_tokens):
    load = traffic(np.random.default_rng(1), 6, 700, 150)
    served = serve(load, prefill_first=prefill_first, cache_tokens=cache_tokens, jitter_ms=1)
    found = tracekit.load_run(served.write(tmp_path / "run")).steps.collect()
    true, seen = (steps.filter(pl.col("decodes") > 0) for steps in (served.steps, found))
    assert seen.height == true.height
    assert (seen["decodes"] == true["decodes"]).mean() > 0.99
    assert seen["context_tokens"].sum() == pytest.approx(true["context_tokens"].sum(), rel=0.01)
    assert found["prefill_tokens"].sum() == pytest.approx(served.steps["prefill_tokens"].sum(), rel=0.1)


def test_a_long_prompt_is_spread_over_the_steps_that_it_stretched(tmp_path):
    served = serve(rows((0, 100, 100), (500, 9000, 5)))
    pieces = find_steps(tracekit.load_run(served.write(tmp_path / "run"))).prefills().filter(id=1)
    assert pieces["tokens"].to_list() == pytest.approx([2048, 2048, 2048, 2048, 808], rel=0.05)
    assert pieces["past_tokens"].to_list() == [0, *pieces["tokens"].cum_sum()[:-1]]


def test_time_tells_what_was_cached_where_the_server_does_not(tmp_path):
    load = rows((0, 100, 400), *((300 + 400 * n, 1500, 5) for n in range(16)))
    load = load.with_columns(
        ideal_cached_tokens=pl.Series([0] * 7 + [1400] * 10), cached_tokens=pl.Series([0] * 12 + [1400] * 5)
    )
    served = serve(load)
    folder = queues.write_run(tmp_path / "run", served.requests.with_columns(cached_tokens=None), served.chunks)
    computed = find_steps(tracekit.load_run(folder)).prefills().group_by("id").agg(pl.sum("tokens")).sort("id")
    assert computed["tokens"][7:].to_list() == pytest.approx([1500] * 5 + [100] * 5, abs=80)


def test_steps_that_a_late_front_end_merged_are_put_back(tmp_path):
    load = rows((0, 100, 60), (0, 100, 60))
    chunks = serve(load).chunks.filter(~pl.col("seq").is_in([20, 21]))
    chunks = chunks.select("id", "at_ns", tokens=pl.when(pl.col("seq") == 22).then(3).otherwise(1))
    steps = steps_of(tmp_path, load, chunks).frame()
    assert steps["decodes"].to_list() == [0, *[2] * 59]
    assert steps["duration_ns"][1:].max() < 22 * MS


def test_speculative_decoding_is_one_step_for_several_tokens(tmp_path):
    load = rows((0, 100, 60), (0, 100, 60))
    chunks = serve(load).chunks.select("id", "at_ns", tokens=np.random.default_rng(0).integers(1, 4, 120))
    assert steps_of(tmp_path, load, chunks).frame()["decodes"].to_list() == [0, *[2] * 59]


def test_text_that_a_parser_held_back_is_no_preemption(tmp_path):
    load = rows((0, 100, 60), (0, 100, 60))
    chunks = serve(load).chunks.filter((pl.col("id") == 0) | ~pl.col("seq").is_between(20, 35))
    steps = steps_of(tmp_path, load, chunks.select("id", "at_ns"))
    assert steps.stays().height == 2


@pytest.mark.parametrize("events", [2, 10, 1000])
def test_a_gateway_that_buffers_hides_the_steps(tmp_path, events):
    load = traffic(np.random.default_rng(0), 3, 300, 60)
    flushed = pl.col("at_ns").max().over("id", pl.col("seq") // events) + pl.col("seq") % events * 20_000
    steps = steps_of(tmp_path, load, serve(load).chunks.select("id", at_ns=flushed))
    assert "a gateway that buffers" in steps.hidden
    with pytest.warns(UserWarning, match="cannot see steps"):
        assert tracekit.load_run(tmp_path / "run").steps.collect().is_empty()


def test_a_stream_interval_hides_the_steps(tmp_path):
    load = traffic(np.random.default_rng(0), 3, 300, 60)
    chunks = serve(load).chunks.filter(pl.col("seq") % 4 == 0).select("id", "at_ns", tokens=4)
    assert "--stream-interval" in steps_of(tmp_path, load, chunks).hidden


def test_a_recording_of_a_sample_hides_the_steps(tmp_path):
    folder = serve(rows((0, 100, 60))).write(tmp_path / "run", recording=RecordingInfo(by="wire", sample=0.5))
    assert "--sample" in find_steps(tracekit.load_run(folder)).hidden


def test_a_run_of_release_1_has_steps(request):
    run = tracekit.load_run(request.config.rootpath / "tests/format_1/run")
    assert run.steps.collect()["decodes"].sum() == pytest.approx(run.chunks.collect()["gap_ns"].count(), rel=0.1)


@pytest.mark.parametrize("scale", [2, 6])
def test_real_vllm_against_its_step_log(shared, scale):
    folder = shared / "data/vllm-runs"
    scores = step_scores(folder / f"scale-{scale}", folder / f"scale-{scale}.steps.csv.gz")
    assert scores["right_steps"] >= 0.99 * scores["steps"]
    assert scores["found_prefill"] == pytest.approx(scores["true_prefill"], rel=0.05)
