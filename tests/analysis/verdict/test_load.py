import numpy as np
import polars as pl
import pytest

from testbed.queues import batching, closed_loop, poisson, requests, slots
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
        assert load.sustained_per_s == (pytest.approx(10, rel=0.1) if rate > 10 else None)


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
    assert (load.verdict, load.steady, episode.drained, episode.from_s) == ("steady", None, True, 30)
    assert (episode.peak_backlog, episode.to_s, episode.sustained_per_s) == pytest.approx((100, 50, 10), rel=0.03)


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
        ({"error_kind": "timeout"}, "overloaded"),
        ({"http_status": 400}, "steady"),
        ({"error_kind": "client_timeout"}, "steady"),
    ],
)
def test_a_server_that_sheds_load_is_overloaded(failure, verdict):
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
