import json

import msgspec
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from testbed import queues
from testbed.plants import traffic
from testbed.ticking import logged, serve
from tracekit.analysis.explain import causes
from tracekit.analysis.explain.changes import cause_changes, changes_words
from tracekit.analysis.explain.figures import ExplainFigures
from tracekit.common.units import MS, SECOND


def light(rate=4, prompt=200, reply=60, seconds=10):
    return traffic(np.random.default_rng(0), rate, prompt, reply, seconds)


def with_long_prompt(load):
    long = pl.DataFrame({"arrival_ns": 4 * SECOND, "input_tokens": 45_000, "output_tokens": 10})
    return pl.concat([load, long])


def explained(tmp_path, served, **options):
    figures = tracekit.explain(served.write(tmp_path / "run", target={"server": "vllm"}), **options).to_dict()
    return msgspec.convert(figures, ExplainFigures)


def share_of(cause, figures):
    return sum(each["share"] for each in figures["causes"] if each["cause"] == cause)


@pytest.mark.parametrize("prefill_first", [False, True])
class TestPlantedCauses:
    def test_a_calm_run_has_no_culprit(self, tmp_path, prefill_first):
        figures = explained(tmp_path, serve(light(), prefill_first=prefill_first))
        assert (figures["finding"], figures["causes"]) == ("calm", [])

    def test_a_long_prompt(self, tmp_path, prefill_first):
        served = serve(with_long_prompt(light()), prefill_first=prefill_first)
        first = explained(tmp_path, served)["causes"][0]
        assert first["cause"] == "other_prefill"
        assert first["request"] == served.requests.filter(input_tokens=45_000)["id"].item()
        assert (first["from_s"], first["to_s"]) == pytest.approx((4, 7.25), abs=0.3)  # 15,000 tokens/s
        assert "one 45,000-token prompt" in first["words"]
        assert "--max-num-batched-tokens" in first["remedy"]

    def test_a_low_batch_limit(self, tmp_path, prefill_first):
        first = explained(tmp_path, serve(light(rate=8), batch_size=6, prefill_first=prefill_first))["causes"][0]
        assert (first["cause"], first["limit"]) == ("queue", "batch")
        assert "never held more than 6" in first["words"]

    def test_a_small_kv_cache(self, tmp_path, prefill_first):
        served = serve(light(prompt=800, reply=150), cache_tokens=6000, prefill_first=prefill_first)
        first = explained(tmp_path, served)["causes"][0]
        assert (first["cause"], first["limit"]) == ("queue", "kv_cache")

    def test_a_pause(self, tmp_path, prefill_first):
        first = explained(tmp_path, serve(light(), pauses=[(5, 2)], prefill_first=prefill_first))["causes"][0]
        assert (first["cause"], first["replica"]) == ("pause", "0")
        assert (first["from_s"], first["to_s"]) == pytest.approx((5, 7), abs=0.1)

    def test_a_cold_cache(self, tmp_path, prefill_first):
        load = light(rate=1.5, prompt=400, reply=30).with_columns(
            pl.col("input_tokens") + 4000, ideal_cached_tokens=4000
        )
        assert share_of("cache_miss", explained(tmp_path, serve(load, prefill_first=prefill_first))) > 0.8

    @pytest.mark.parametrize("from_s", [0, 6], ids=["always", "late"])
    def test_a_slow_replica(self, tmp_path, prefill_first, from_s):
        load = light(rate=12)
        served = serve(
            load,
            replica=np.arange(load.height) % 3,
            slow=lambda replica, at_s: 2 if replica == 1 and at_s >= from_s else 1,
            prefill_first=prefill_first,
        )
        figures = explained(tmp_path, served)
        assert share_of("slow_replica", figures) > 0.6
        assert {served.replica[request["id"]] for request in figures["slowest"][:5]} == {"1"}


def test_a_large_batch(tmp_path):
    figures = explained(tmp_path, serve(light(rate=40, prompt=20, reply=100, seconds=4)))
    assert figures["causes"][0]["cause"] == "batch"


def test_a_long_prompt_on_an_idle_server_is_its_own_cause(tmp_path):
    load = with_long_prompt(light(rate=0.7).with_columns(pl.col("arrival_ns") + 9 * SECOND))
    figures = explained(tmp_path, serve(load))
    assert share_of("own_prefill", figures) > 0.95
    assert figures["lost_ms"] == pytest.approx(3000 + 22 * 20, rel=0.05)  # its tokens, and 22 steps


def test_preemption_is_named_unless_the_server_denies_it(tmp_path):
    served = serve(light(rate=1, prompt=50, reply=500, seconds=1), cache_tokens=1600)
    assert explained(tmp_path, served)["causes"][0]["cause"] == "preempted"
    denied = served.write(tmp_path / "denied", pl.DataFrame({"at_ns": [SECOND], "preemptions": [0.0]}))
    assert tracekit.explain(denied).figures["causes"][0]["cause"] == "unknown"


def test_a_delay_in_a_gateway_is_not_forced_into_a_cause(tmp_path):
    served = serve(light().with_columns(pl.col("arrival_ns") + 3 * SECOND))
    earlier = pl.when(pl.col("id") % 7 == 3).then(2 * SECOND).otherwise(0)
    folder = queues.write_run(
        tmp_path / "run", served.requests.with_columns(pl.col("sent_ns") - earlier), served.chunks
    )
    assert share_of("unknown", tracekit.explain(folder).figures) > 0.8


def test_a_distant_server_is_calm(tmp_path):
    assert explained(tmp_path, serve(light(), delay_ms=400))["finding"] == "calm"


def test_an_engine_that_hangs_until_the_requests_time_out(tmp_path):
    served = serve(light())
    hangs_ns = 9 * SECOND
    chunks, is_cut = served.chunks.filter(pl.col("at_ns") < hangs_ns), pl.col("end_ns") >= hangs_ns
    requests = served.requests.with_columns(
        status=pl.when(is_cut).then(pl.lit("failed")).otherwise("status"),
        end_ns=pl.when(is_cut).then(pl.col("sent_ns") + 30 * SECOND).otherwise("end_ns"),
        last_token_ns=pl.when(pl.col("first_token_ns") < hangs_ns).then(pl.col("last_token_ns").clip(0, hangs_ns)),
    )
    assert share_of("pause", tracekit.explain(queues.write_run(tmp_path / "run", requests, chunks)).figures) > 0.95


def test_an_unstreamed_requests_prefill_is_no_pause(tmp_path):
    served = serve(with_long_prompt(light()), prefill_first=True)
    unstreamed = served.requests.filter(input_tokens=45_000)["id"].item()
    folder = queues.write_run(tmp_path / "run", served.requests, served.chunks.filter(pl.col("id") != unstreamed))
    figures = tracekit.explain(folder).figures
    assert (figures["causes"][0]["cause"], figures["left_out_requests"]) == ("unknown", 1)


def test_from_and_to_choose_the_requests(tmp_path):
    folder = serve(with_long_prompt(light(seconds=20)), pauses=[(15, 2)]).write(tmp_path / "run")
    assert tracekit.explain(folder, start="12s").figures["causes"][0]["cause"] == "pause"
    assert tracekit.explain(folder, end="2s").figures["finding"] == "calm"


def test_one_requests_story(tmp_path):
    load = pl.DataFrame({"arrival_ns": [0, 0, 100 * MS], "input_tokens": 150, "output_tokens": 50})
    figures = explained(tmp_path, serve(load, batch_size=2), request=2)
    assert [event["words"].split()[0] for event in figures["story"]] == ["Sent,", "Waited", "Its", "Its", "Ended,"]
    assert figures["lost_ms"] == pytest.approx(50 * 20 - 100, abs=60)
    assert share_of("queue", figures) > 0.9
    with pytest.raises(tracekit.InputError, match="has no request 9"):
        tracekit.explain(tmp_path / "run", request=9)


def test_a_gateway_that_buffers_gets_no_causes(tmp_path):
    load = with_long_prompt(light()).sort("arrival_ns").with_columns(cached_tokens=0, ideal_cached_tokens=0)
    chunks = serve(load).chunks.select("id", at_ns=pl.col("at_ns").max().over("id", pl.col("seq") // 8))
    result = tracekit.explain(queues.write_run(tmp_path / "run", *logged(load, chunks)))
    assert (result.figures["finding"], result.figures["causes"]) == ("cannot_see_steps", [])
    assert "cannot see steps" in repr(result)


def test_a_report_on_a_large_run_explains_its_worst_part(tmp_path, monkeypatch):
    run = tracekit.load_run(serve(light(seconds=60), pauses=[(41, 3)]).write(tmp_path / "run"))
    monkeypatch.setattr(causes, "_REPORT_CHUNKS", 3000)
    why = causes.why_slow(run, run.requests.collect())
    assert why["causes"][0]["from_s"] == pytest.approx(41, abs=0.1)
    assert "the run's worst part" in why["words"]


def test_causes_that_changed(tmp_path):
    calm, paused = (explained(tmp_path, serve(light(), pauses=pauses)) for pauses in ([], [(5, 2)]))
    assert changes_words(cause_changes([calm], [paused])).startswith(
        "The time that a slow request lost changed: pause from none to 2"
    )
    assert cause_changes([paused], [paused]) == []
    assert cause_changes([paused], [calm | {"finding": "cannot_see_steps"}]) is None


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 5000), st.integers(1, 40)), min_size=1, max_size=8),
    st.integers(1, 3),
    st.booleans(),
)
def test_shares_add_up_on_any_small_run(tmp_path_factory, requests, replicas, prefill_first):
    load = pl.DataFrame(requests, ["arrival_ns", "input_tokens", "output_tokens"], orient="row")
    load = load.with_columns(pl.col("arrival_ns") * MS)
    served = serve(load, replica=np.arange(load.height) % replicas, prefill_first=prefill_first, batch_size=3)
    figures = explained(tmp_path_factory.mktemp("small"), served)
    assert figures["finding"] != "slow" or 0.95 < sum(each["share"] for each in figures["causes"]) < 1.001


def test_the_command_writes_a_timeline_whose_slices_nest(tmp_path, cli):
    served = serve(with_long_prompt(light()))
    queues.write_run(tmp_path / "run", served.requests.with_columns(session=pl.lit('a "chat",\n')), served.chunks)
    said = cli("explain", "run", "--perfetto", "steps.json").stdout
    assert "other_prefill" in said
    events = json.loads((tmp_path / "steps.json").read_text())["traceEvents"]
    slices = pl.DataFrame([event | {"args": 0} for event in events if event["ph"] == "X"])
    assert slices["name"].str.starts_with("request ").sum() == served.requests.height
    assert slices["name"].is_in(["decode", "mixed", "prefill"]).sum() == served.steps.height
    for _, track in slices.sort("ts", "dur", descending=[False, True]).group_by("tid"):
        open_until = []
        for start, length in track.select("ts", "dur").iter_rows():
            open_until = [end for end in open_until if end > start]
            assert all(start + length <= end for end in open_until)
            open_until.append(start + length)
    with pytest.raises(tracekit.InputError, match="--force"):
        tracekit.explain(tmp_path / "run", perfetto=tmp_path / "steps.json")
