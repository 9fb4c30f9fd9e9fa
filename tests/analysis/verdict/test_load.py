from dataclasses import asdict

import msgspec
import numpy as np
import polars as pl
import pytest

from testbed import harms, loads
from testbed.queues import batching, closed_loop, poisson, requests, slots
from tracekit.analysis.verdict.figures import LoadFigures
from tracekit.analysis.verdict.load import judge_load

# Each can finish 10 requests a second.
SERVERS = {
    "one slot": lambda rng, due: slots(due, rng.exponential(0.1, len(due))),
    "long replies": lambda rng, due: slots(due, rng.uniform(5, 15, len(due)), 100),
    "batching": lambda rng, due: batching(due, rng.integers(20, 181, len(due))),
    "not streamed": lambda rng, due: slots(due, rng.exponential(0.4, len(due)), 4, first_token_ns=None),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(("rate", "verdict"), [(7, "steady"), (12, "overloaded")])
def test_the_verdict_follows_the_load(server, rate, verdict):
    for rng in map(np.random.default_rng, range(5)):
        load = judge_load(SERVERS[server](rng, poisson(rng, rate)))
        assert load.verdict == verdict
        assert load.sustained_per_s == (pytest.approx(9, abs=1.6) if rate > 10 else None)


@pytest.mark.parametrize("server", SERVERS)
def test_on_a_ramp_overload_begins_where_the_load_passes_capacity(rng, server):
    load = judge_load(SERVERS[server](rng, np.sqrt(np.arange(2000) * 20)))
    assert (load.verdict, load.began_s) == ("overloaded", pytest.approx(100, abs=15))


def test_more_load_and_longer_replies_on_an_ample_server_are_no_backlog(rng):
    tokens = np.arange(2000) // 4 + 10
    load = judge_load(
        slots(np.sqrt(np.arange(2000) * 20), tokens * 0.02, 10_000, output_tokens=tokens, input_tokens=tokens)
    )
    assert (load.verdict, load.episodes, load.steady) == ("steady", [], None)


def test_a_burst_that_drains_is_an_episode():
    # 100 at once beside 5 a second: the backlog falls by 5 a second.
    load = judge_load(slots(np.sort(np.r_[np.arange(500) / 5, np.full(100, 30.0)]), 0.1))
    (episode,) = load.episodes
    assert (load.verdict, load.steady, episode.drained) == ("steady", None, True)
    assert (episode.from_s, episode.peak_backlog, episode.to_s) == pytest.approx((30, 100, 48.5), rel=0.03)
    assert "kept up" not in load.words


def test_the_azure_code_trace_on_an_ample_server_is_steady_and_keeps_its_peak(shared):
    trace = pl.read_csv(shared / "data/azure/AzureLLMInferenceTrace_code.csv", try_parse_dates=True)
    due = (trace["TIMESTAMP"] - trace["TIMESTAMP"][0]).dt.total_microseconds().to_numpy() / 1e6
    prompts, replies = trace["ContextTokens"].to_numpy(), trace["GeneratedTokens"].to_numpy()
    rows = slots(due, 0.02 + prompts * 1e-4 + replies * 0.02, 256, input_tokens=prompts, output_tokens=replies)
    load = judge_load(rows)
    assert (load.verdict, load.steady) == ("steady", None)


def test_a_cold_start_and_the_drain_are_found():
    due = np.arange(1000) / 10
    load = judge_load(requests(due, due + np.where(due < 8, 0.15, 0.1), due + 2))
    assert (load.steady.from_s, load.steady.to_s) == pytest.approx((8, 97.9))


def test_too_short_says_how_much_more_would_do():
    few = judge_load(slots(np.arange(10.0), 0.1))
    assert (few.verdict, few.more_requests, few.more_s) == ("too_short", 40, 36)
    brief = judge_load(slots(np.linspace(0, 10, 100), 10, 100))
    assert (brief.verdict, brief.more_requests, brief.more_s) == ("too_short", 400, 40)


@pytest.mark.parametrize(("sessions_per_s", "verdict"), [(2.8, "steady"), (5, "overloaded")])
def test_a_closed_loop_is_judged_while_sessions_arrive(rng, sessions_per_s, verdict):
    assert judge_load(closed_loop(poisson(rng, sessions_per_s, 400), 5, 1, 0.2, 4)).verdict == verdict


def test_slip_is_a_backlog_only_where_queueing_caused_it(rng):
    starts = rng.uniform(0, 1, 50)
    assert judge_load(closed_loop(starts, 20, 0.5, 0.2, 4)).verdict == "overloaded"
    assert judge_load(closed_loop(starts, 20, 0.05, 0.2, 400, recorded_service=0.02)).verdict == "steady"


def test_an_overload_shows_in_a_run_that_was_interrupted():
    stop = 50 * 10**9
    rows = slots(np.arange(1000) / 20, 0.1).with_columns(
        status=pl.when(pl.col("end_ns") > stop).then(pl.lit("cancelled")).otherwise("status"),
        first_token_ns=pl.when(pl.col("first_token_ns") < stop).then("first_token_ns"),
        end_ns=pl.col("end_ns").clip(upper_bound=stop),
    )
    load = judge_load(rows)
    assert (load.verdict, load.sustained_per_s) == ("overloaded", pytest.approx(10, rel=0.02))
    assert not load.episodes[-1].drained


def test_a_backlog_from_before_the_measured_part_counts():
    assert judge_load(slots(np.arange(1000) / 12, 0.1, measured=pl.col("id") > 700)).verdict == "overloaded"
    early_burst = slots(np.r_[np.zeros(200), np.arange(500) / 5], 0.1, measured=pl.col("id") > 500)
    assert judge_load(early_burst).episodes == []


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [
        ({"http_status": 429}, "overloaded"),
        ({"http_status": 503}, "overloaded"),
        ({"error_kind": "timeout"}, "failing"),
        ({"http_status": 502}, "failing"),
        ({"http_status": 400}, "failing"),
        ({"error_kind": "client_timeout"}, "too_short"),
    ],
)
def test_an_idle_server_that_fails_is_overloaded_only_if_it_says_so(failure, verdict):
    failed = pl.col("id") % 4 == 0
    columns = {name: pl.when(failed).then(pl.lit(value)) for name, value in failure.items()}
    status = pl.when(failed).then(pl.lit("failed")).otherwise(pl.lit("ok"))
    load = judge_load(slots(np.arange(1000) / 8, 0.1, status=status, **columns))
    assert load.verdict == verdict
    assert load.sustained_per_s in (None, pytest.approx(6, rel=0.01))


def test_a_late_client_is_not_an_overloaded_server():
    due = np.arange(1000) / 10
    sent = due * 1.5
    assert judge_load(requests(due, sent + 0.1, sent + 1, sent_ns=(sent * 1e9).astype(int))).verdict == "steady"


@pytest.mark.parametrize(("rounds", "outlasted"), [(4, False), (30, True)])
def test_saturated_gives_the_throughput_while_full(rounds, outlasted):
    # Eight at a time, a second each, and then one straggler alone.
    due = np.r_[np.repeat(np.arange(rounds), 8), rounds].astype(float)
    load = judge_load(requests(due, due + 0.1, due + np.r_[np.ones(8 * rounds), 20]), scheduled=False)
    assert (load.verdict, load.full.outlasted_filling) == ("saturated", outlasted)
    assert (load.full.requests_per_s, load.full.output_tokens_per_s) == pytest.approx((8, 88))


def test_requests_that_all_come_at_once_have_no_schedule():
    load = judge_load(slots(np.zeros(200), 0.2, 4))
    assert (load.verdict, load.full.requests_per_s) == ("saturated", pytest.approx(20, rel=0.03))


def test_sessions_that_one_pause_held_back_are_no_lasting_backlog():
    # Twenty sessions of a turn a second. The ninth turns wait 3 s, and all later ones slip by that.
    planned = np.arange(600) / 20
    turn = np.arange(600) // 20 + 1
    due, wait = planned + 3 * (turn > 9), 0.1 + 3 * (turn == 9)
    columns = {"session": (np.arange(600) % 20).astype(str), "turn": turn, "planned_ns": (planned * 1e9).astype(int)}
    assert judge_load(requests(due, due + wait, due + wait + 0.2, **columns)).verdict == "steady"


def judged(kind, load, seed=0, **columns):
    return judge_load(loads.TUNED[kind](np.random.default_rng(seed), load)().with_columns(**columns))


@pytest.mark.parametrize("kind", loads.TUNED)
def test_every_kind_of_server_is_steady_below_its_capacity_and_overloaded_above(kind):
    assert [judged(kind, load).verdict for load in (0.8, 1.2)] == ["steady", "overloaded"]


def test_one_slow_replica_is_found_unnamed_and_named_where_it_has_a_name():
    unnamed = judged("4 replicas, one slower", 1.2)
    assert (unnamed.where, "Only 25% of the requests were held up" in unnamed.words) == (None, True)
    named = judged("4 replicas, one slower", 1.2, replica=((pl.col("id") + 1) % 4).cast(pl.String))
    assert (named.where, named.offered_per_s) == ("replica 0", pytest.approx(unnamed.offered_per_s / 4, rel=0.1))
    assert judged("two models", 1.2).where == "model large"


def test_no_part_is_blamed_for_an_overload_that_all_share():
    group = pl.when(pl.col("id") % 100 == 0).then(pl.lit("rare")).otherwise(pl.lit("usual"))
    assert judged("engine", 1.2, group=group).where is None


def test_a_slow_model_that_comes_late_is_no_backlog():
    due = np.arange(1000) / 5
    took = np.where(due < 150, 1, 12)
    load = judge_load(requests(due, due + took / 10, due + took, model=np.where(took > 1, "big", "small")))
    assert load.words == "The server kept up: no backlog grew."


def test_the_rates_are_those_of_the_stretch_beside_them(rng):
    rows = slots(np.sqrt(np.arange(2000) * 20), 0.1)
    load = judge_load(rows)
    counts = (rows[name].is_between(load.began_s * 1e9, load.until_s * 1e9).sum() for name in ("due_ns", "end_ns"))
    rates = [count / (load.until_s - load.began_s) for count in counts]
    assert [load.offered_per_s, load.sustained_per_s] == pytest.approx(rates, rel=0.002)
    assert f"From {load.began_s:.1f} s to {load.until_s:.1f} s it was offered {rates[0]:.1f} requests/s" in load.words


def bursts_at(*times, size=100, seconds=400):
    """On a server that finishes 10 a second, beside 5 a second."""
    return slots(np.sort(np.r_[np.arange(seconds * 5) / 5, np.repeat(times, size)]), 0.1)


def test_a_trace_that_happens_to_end_in_a_burst_is_steady_and_says_so():
    load = judge_load(bursts_at(395.0, size=200))
    assert (load.verdict, load.episodes[-1].drained) == ("steady", False)
    assert "still behind when the trace ended" in load.words


def test_a_last_backlog_counts_only_if_it_is_twice_what_the_server_worked_off():
    climb = np.r_[np.arange(1500) / 5, 300 + np.arange(1250) / 12.5]  # ends 25 s behind
    assert judge_load(slots(climb, 0.1)).verdict == "overloaded"
    assert judge_load(slots(np.sort(np.r_[climb, np.full(200, 50.0)]), 0.1)).verdict == "steady"


def test_a_delay_of_minutes_counts_at_the_end_of_a_run_of_any_length():
    due = np.arange(2000) * 10.0
    assert judge_load(slots(due, np.where(due < 19_500, 1, 16))).verdict == "overloaded"


def test_a_slight_delay_at_the_end_of_a_calm_run_is_no_overload():
    assert judge_load(slots(np.arange(4000) / 10.1, 0.1)).verdict == "steady"
    assert judge_load(slots(np.arange(4000) / 10.3, 0.1)).verdict == "overloaded"


def test_a_batch_that_grows_to_suit_a_higher_load_and_stays_is_steady():
    due = np.arange(2000) / 10
    assert judge_load(requests(due, due + 0.1, due + np.where(due < 100, 1, 10))).verdict == "steady"


def test_a_backlog_that_held_most_requests_is_overload_even_if_a_quiet_end_drained_it():
    load = judge_load(slots(np.r_[np.arange(1500) / 15, 100 + np.arange(200)], 0.1))
    assert (load.verdict, load.episodes[0].drained) == ("overloaded", True)


def test_a_long_delay_that_stands_at_the_end_is_not_steady():
    load = judge_load(slots(np.sort(np.r_[np.arange(1000) / 5, np.repeat([20.0, 190.0], 300)]), 0.1))
    assert (load.verdict, load.backlog) == ("too_short", "unknown")


def test_a_slice_agrees_with_the_whole():
    def sliced(rows, start, end):
        return judge_load(rows.with_columns(measured=pl.col("due_ns").is_between(start * 1e9, end * 1e9)))

    burst, ramp = bursts_at(60.0), slots(np.sqrt(np.arange(2000) * 20), 0.1)
    assert (sliced(burst, 61, 65).verdict, sliced(burst, 61, 65).episodes) == ("steady", judge_load(burst).episodes)
    assert [sliced(ramp, *times).verdict for times in ((10, 80), (150, 152))] == ["steady", "overloaded"]


@pytest.mark.parametrize("kind", ["connect", "http_503", "http_502"])
@pytest.mark.parametrize(("seconds", "verdict"), [(40, "failing"), (2000, "steady")])
def test_an_outage_is_told_with_its_times(kind, seconds, verdict):
    due = np.arange(seconds * 5) / 5
    load = judge_load(harms.fail(slots(due, 0.1), (due >= 11) & (due <= 19), kind))
    assert (load.verdict, "kept up" in load.words) == (verdict, False)
    assert f"from 11.0 s to 19.0 s, most often with {kind}. Not one succeeded" in load.words


@pytest.mark.parametrize("kind", ["http_502", "http_504", "timeout"])
def test_failures_behind_a_full_queue_are_shed_load_whatever_their_code(kind):
    due = np.arange(1000) / 20
    wait = np.minimum(due, 0.5)
    rows = requests(due, due + wait + 0.02, due + wait + 0.1)
    load = judge_load(harms.fail(rows, (due > 1) & (np.arange(1000) % 2 == 0), kind))
    assert (load.verdict, load.offered_per_s, load.sustained_per_s) == (
        "overloaded",
        pytest.approx(20, rel=0.02),
        pytest.approx(10, rel=0.02),
    )


def test_over_one_in_a_hundred_is_failing_and_so_is_a_small_part_that_is_down():
    place = np.arange(1000)
    rows = slots(place / 5, 0.1, model=np.where(place % 125 == 0, "rare", "usual"))
    assert judge_load(harms.fail(rows, place % 100 == 1)).verdict == "steady"
    assert judge_load(harms.fail(rows, place % 90 == 1)).verdict == "failing"
    down = judge_load(harms.fail(rows, place % 125 == 0))
    assert (down.verdict, down.where) == ("failing", "model rare")
    assert judge_load(harms.fail(rows, place >= 0, "http_429")).verdict == "failing"


@pytest.mark.parametrize("scheduled", [True, False])
def test_the_json_has_its_declared_type(scheduled):
    figures = asdict(judge_load(slots(np.arange(500) / 12, 0.1), scheduled=scheduled))
    assert msgspec.convert(figures, LoadFigures) == figures


def test_a_stall_is_never_kept_up_with():
    due = np.arange(200.0)
    wait = np.where(due == 84, 5.1, 0.1)
    assert "1 request came back over a second late" in judge_load(requests(due, due + wait, due + wait + 20)).words
    stall = np.where(abs(due - 75) < 9, 3 * 10**9, 10**8)
    paused = judge_load(requests(due, due + 0.1, due + 20, longest_stall_ns=stall, output_tokens=500))
    assert paused.words.startswith("No lasting backlog built up. 17 streams stalled midway, the worst for 3 s")


@pytest.mark.parametrize(
    ("due", "verdict", "said"),
    [
        ([0.0], "too_short", "Too short to judge: 1 request. Replay at least 50 requests"),
        (np.arange(200) * 1e-9, "saturated", "The server set the pace"),
        (np.arange(11) * 1e-9, "too_short", "Too short to judge: 11 requests. Replay at least 50 requests"),
    ],
)
def test_extreme_runs_get_plain_words(due, verdict, said):
    load = judge_load(slots(np.asarray(due), 0.2, 20))
    assert (load.verdict, load.words[: len(said)]) == (verdict, said)


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_failures_and_lost_measurements_never_make_a_run_steady(seed):
    rng = np.random.default_rng(seed)
    rows = list(loads.TUNED.values())[seed](rng, rng.uniform(1.1, 1.3))()
    assert judge_load(rows).verdict != "steady"
    for harm in harms.LOSSES.values():
        load = judge_load(harm(rows, harms.victims(rng, rows)))
        assert load.verdict in ("overloaded", "failing") or load.backlog == "unknown"


@pytest.mark.parametrize(
    ("kind", "seed", "harm", "count"),
    [
        ("6 replicas, one slower", 51, "hang up", 60),
        ("8 replicas, one slower", 119, "fail on the client", 180),
        ("16 bursts", 44, "fail at once", 18),
    ],
)
def test_losing_the_very_requests_that_showed_the_backlog_does_not_make_a_run_steady(kind, seed, harm, count):
    rng = np.random.default_rng(seed)
    rows = loads.TUNED[kind](rng, rng.uniform(0.95, 1.15))()
    is_slowest = (rows["end_ns"] - rows["due_ns"]).rank("ordinal", descending=True) <= count
    assert "steady" not in (judge_load(rows).verdict, judge_load(harms.LOSSES[harm](rows, is_slowest)).verdict)


def test_a_long_queue_that_stops_growing_is_overload_however_long_the_replies_take():
    due = np.arange(400) / 2
    wait = 0.2 + np.minimum(due, 20)
    assert judge_load(requests(due, due + wait, due + wait + 30, output_tokens=1000)).verdict == "overloaded"


def test_long_prompts_with_short_replies_do_not_make_long_replies_look_late(rng):
    due, prompts, replies = poisson(rng, 4, 200), *rng.lognormal(5, 1.3, (2, 200)).astype(int) + 2
    first = due + 0.03 + prompts * 1e-4
    rows = requests(due, first, first + replies * 0.01, input_tokens=prompts, output_tokens=replies)
    assert judge_load(rows).words == "The server kept up: no backlog grew."


@pytest.mark.parametrize("harm", ["lose token times", "fail on the client"])
def test_a_rare_model_whose_requests_were_not_timed_is_not_steady(harm):
    rows = loads.TUNED["two models, one rare"](np.random.default_rng(0), 1.2)()
    harmed = harms.LOSSES[harm](rows, (rows["model"] == "large") & (rows["id"] % 5 > 0))
    assert judge_load(rows).verdict == "overloaded"
    assert judge_load(harmed).verdict != "steady"


def test_health_checks_of_one_token_do_not_make_every_reply_overdue():
    due = np.arange(200) / 2
    is_check = (due < 2) | (np.arange(200) % 10 == 0)
    tokens = np.where(is_check, 1, 100)
    rows = requests(due, due + 0.05, due + 0.0501 + (tokens - 1) * 0.05, output_tokens=tokens, output_chunks=tokens)
    load = judge_load(rows)
    assert (load.verdict, load.episodes) == ("steady", [])
