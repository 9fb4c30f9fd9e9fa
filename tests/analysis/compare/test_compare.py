import json

import numpy as np
import polars as pl
import pytest

import tracekit
from testbed import decisions, harms, loads, queues
from testbed.decisions import compared
from tracekit.common.errors import InputError
from tracekit.run.schema import TraceInfo

DUE = np.arange(200.0)


@pytest.fixture
def run(tmp_path):
    """Writes a run of 200 requests, one a second, with a TTFT of 100 ms and a TPOT of 20 ms times `slow`."""

    def write(name, slow=1.0, *, due=DUE, info=None, **columns):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows = queues.requests(due, due + 0.1 * slow, due + 0.3 * slow, **columns)
        return queues.write_run(tmp_path / name, rows, **info or {})

    return write


def against(*sides, **options):
    return tracekit.compare(*sides, **options).figures["comparisons"][0]


def remarks(comparison):
    return {(remark["side"], remark["kind"]) for remark in comparison["remarks"]}


@pytest.mark.parametrize(
    ("slow", "word"), [(1.25, "worse"), (0.8, "better"), (1.03, "no real difference"), (1.08, "cannot tell")]
)
def test_each_change_has_an_interval_and_a_word(run, slow, word):
    result = against(run("a"), run("b", slow))
    assert (result["verdict"], result["unit"], result["remarks"]) == (word, "block", [])
    for name, before in (("ttft_p50", 100), ("tpot_p90", 20), ("itl_p99", 20), ("e2e_mean", 300)):
        change = result["figures"][name]
        assert [change["baseline"], change["value"]] == pytest.approx([before, before * slow])
        assert [change["change"], *change["interval"]] == pytest.approx([slow - 1] * 3)
        assert change["word"] == word


def test_the_verdict_comes_first_with_its_size(run, tmp_path):
    later_start = queues.write_run(tmp_path / "c", queues.requests(DUE, DUE + 0.115, DUE + 0.315))
    baseline = run("a")
    assert str(tracekit.compare(baseline, later_start)).splitlines()[2] == "Verdict  B is worse than A: TTFT p50 +15%."
    assert against(baseline, run("b", 0.5))["words"].startswith("B is better than A: TTFT p50 -50%, TPOT p50 -50%")


def test_a_tail_of_two_requests_gets_no_word(run):
    change = against(run("a"), run("b", 2))["figures"]["ttft_p99"]
    assert (change["change"], change["interval"], change["word"]) == (pytest.approx(1), None, "cannot tell")


def test_pairing_cancels_a_swing_that_both_sides_share(run):
    swing = np.geomspace(0.1, 3, 200)
    change = against(run("a", swing), run("b", swing * 1.2))["figures"]["ttft_p50"]
    assert change["interval"] == pytest.approx((0.2, 0.2), abs=1e-4)


def test_one_slow_stretch_is_one_piece_of_evidence(run):
    in_a_row, spread_out = (np.where(slow, 2, 1) for slow in (DUE < 24, DUE % 25 < 3))
    baseline = run("a")
    assert against(baseline, run("b", in_a_row))["figures"]["e2e_mean"]["word"] == "cannot tell"
    assert against(baseline, run("c", spread_out))["figures"]["e2e_mean"]["word"] == "worse"


def test_with_repeats_the_run_is_the_unit(run, tmp_path):
    for side, slows in (("a", (1, 1.2, 0.8)), ("b", (1.2, 1.44, 0.96)), ("c", (1, 1, 1)), ("d", (1.08, 1.08, 1.08))):
        for number, slow in enumerate(slows, 1):
            run(f"{side}/run-{number}", slow)
    run("d/run-4", due=DUE[:5], info={"ended": "interrupted"})
    noisy, exact = against(tmp_path / "a", tmp_path / "b"), against(tmp_path / "c", tmp_path / "d")
    assert noisy["figures"]["ttft_p50"]["interval"] == pytest.approx((0.96 / 1.2 - 1, 1.44 / 0.8 - 1))
    assert (noisy["unit"], noisy["verdict"], exact["verdict"]) == ("run", "cannot tell", "worse")
    assert remarks(exact) == {("B", "ended_early")}


def test_a_side_that_fails_its_slowest_is_worse_however_fast_the_rest(run):
    whole, shedding = run("a"), run("b", 0.5, status=np.where(DUE % 8 == 0, "failed", "ok"))
    result = tracekit.compare(whole, shedding).to_dict()["comparisons"][0]
    assert (result["verdict"], remarks(result)) == ("worse", {("B", "failures")})
    assert result["figures"]["ttft_p50"]["word"] == "cannot tell"
    assert result["figures"]["ttft_p90"]["infinite"] == ["value", "change"]
    assert result["figures"]["error_rate"]["change"] == 0.125
    assert against(shedding, whole)["verdict"] == "mixed"


@pytest.mark.parametrize(
    ("kind", "how", "verdict"),
    [
        ("shorter_replies", {"output_tokens": 8}, "cannot tell"),
        ("fell_behind", {"planned_ns": pl.col("due_ns") // 2}, "cannot tell"),
        ("unpaired", {"status": np.where(DUE < 190, "ok", "cancelled")}, "cannot tell"),
        ("shorter_prompts", {"input_tokens": 50}, "better"),
        ("client_behind", {"flagged": True}, "better"),
    ],
)
def test_a_side_that_had_it_easier_is_remarked_on(run, kind, how, verdict):
    result = against(run("a"), run("b", 0.5, **how))
    assert (result["verdict"], ("B", kind) in remarks(result)) == (verdict, True)


def test_an_overloaded_side_is_not_praised_for_its_tpot(run, tmp_path):
    ends = 1.5 * (DUE + 1)
    result = against(run("a"), queues.write_run(tmp_path / "b", queues.requests(DUE, ends - 0.1, ends)))
    assert result["figures"]["tpot_p50"]["change"] == pytest.approx(-0.5)
    assert (result["verdict"], remarks(result)) == ("worse", {("B", "overloaded")})


def test_throughput_counts_only_without_a_schedule(run):
    info = {"options": {"concurrency": 1}}
    slow, fast = (run(name, pace / 0.3, due=DUE * pace, info=info) for name, pace in (("a", 1), ("b", 0.5)))
    change = against(slow, fast)["figures"]["requests_per_s"]
    assert (change["baseline"], change["value"], change["word"]) == (pytest.approx(1), pytest.approx(2), "better")
    assert "requests_per_s" not in against(run("c"), run("d"))["figures"]


def test_by_shows_where_the_change_is(run):
    turn = np.tile([1, 2], 100)
    groups = against(run("a", turn=turn), run("b", 1 / turn, turn=turn), by="turn")["groups"]
    words = [(group["label"], group["requests"], group["figures"]["ttft_p50"]["word"]) for group in groups]
    assert words == [("1", 100, "no real difference"), ("2", 100, "better")]


def test_the_set_up_is_shown_and_other_requests_are_refused(run):
    baseline, faster = run("a"), run("b", info={"options": {"speed": 2.0}})
    assert tracekit.compare(baseline, faster).figures["setup_differences"] == {"speed": ["1.0", "2.0"]}
    other = {"trace": TraceInfo(name="trace.parquet", digest="1", requests=200, duration_ns=0)}
    for side, message in (
        (run("c", info=other), "different traces"),
        (run("d", info={"options": {"scale": 2.0}}), "--scale"),
        (run("e", status="cancelled"), "in common"),
        (baseline / "absent", "not a run folder"),
        (baseline / "run.json", "not a whole Parquet"),
    ):
        with pytest.raises(InputError, match=message):
            tracekit.compare(baseline, side)


def test_a_recording_can_be_a_side(tmp_path, sim_url):
    trace = pl.DataFrame({"arrival_ns": np.arange(20) * 10**7}).with_columns(input_tokens=50, output_tokens=11)
    trace.write_parquet(tmp_path / "bare.parquet")
    trace.with_columns(ttft_ns=20 * 10**9, duration_ns=70 * 10**9).write_parquet(recorded := tmp_path / "t.parquet")
    tracekit.replay(recorded, url=sim_url, output=tmp_path / "run")
    result = against(recorded, tmp_path / "run", by="turn", html=tmp_path / "page.html")
    assert [result["figures"][name]["baseline"] for name in ("ttft_p50", "tpot_p50")] == [20_000, 5000]
    assert (result["figures"]["e2e_p50"]["word"], ("A", "recorded") in remarks(result)) == ("better", True)
    with pytest.raises(InputError, match="no recorded latencies"):
        tracekit.compare(tmp_path / "bare.parquet", tmp_path / "run")


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        *[("ttft_p99>+10%", 1), ("ttft_p99 > 20%", 0), ("e2e_p95>+50ms", 1), ("e2e_mean>+0.1s", 0)],
        *[("error_rate>+1%", 0), ("requests_per_s<-5%", 0), ("cache_hit_ratio<-5%", 1)],
    ],
)
def test_a_gate_fails_past_its_limit_or_on_an_unknown_figure(run, gate, status):
    assert tracekit.compare(run("a"), run("b", 1.2), fail_if=gate).exit_status == status


def test_a_run_that_was_cut_short_or_all_failed_passes_no_gate(run):
    baseline = run("a")
    for side in (run("b", info={"ended": "cut_short"}), run("c", status="failed")):
        assert tracekit.compare(baseline, side, fail_if="ttft_p50>+10%").exit_status == 1


@pytest.mark.parametrize("gate", ["ttft_p99", "ttft>+10%", "ttft_p99>500ms", "error_rate>+1s", "ttft_p99>+1parsec"])
def test_an_odd_gate_is_refused(gate):
    with pytest.raises(InputError, match="--fail-if"):
        tracekit.compare("a", "b", fail_if=gate)


def test_text_stays_text_in_every_form(run, cli, tmp_path):
    nasty = "</script><b>\x1b[31m|"
    sides = run("a", group=nasty), run("b", 1.5, group=nasty, model=nasty), run("c", 0.5)
    result = tracekit.compare(*sides, by="group", html=tmp_path / "page.html")
    for form in (result.to_markdown(), (tmp_path / "page.html").read_text()):
        assert "</script><b>" not in form
    assert "\x1b" not in repr(result)
    assert "within this run" in repr(result)
    printed = json.loads(cli("compare", *sides, "--json", "--fail-if", "ttft_p99>+10%", status=1).stdout)
    assert [each["verdict"] for each in printed["comparisons"]] == ["worse", "better"]


def test_verdicts_on_noisy_queues():
    same, slower, shedding = zip(*(decisions.verdicts("8 slots, 70% busy", seed) for seed in range(3)), strict=True)
    assert set(same) <= {"no real difference", "cannot tell"}
    assert set(slower) == set(shedding) == {"worse"}


def timed(slow=1.0, count=1000):
    due = np.arange(float(count))
    return queues.requests(due, due + 0.1 * slow, due + 0.3 * slow)


PLACE = np.arange(1000)


def test_failures_in_the_baseline_excuse_no_slowdown():
    (result,) = compared(harms.fail(timed(), PLACE % 50 == 0), timed(10))
    assert (result["verdict"], result["figures"]["e2e_p50"]["word"]) == ("mixed", "worse")
    assert "errors 2.0% to 0.0%, but worse in TTFT p50 10.0x" in result["words"]


def test_a_collapse_in_one_stretch_is_never_withheld():
    alone, beside_a_gain, slight = compared(
        timed(), *(timed(np.where(PLACE < 960, *slow)) for slow in [(1, 50), (0.8, 50), (0.8, 1.8)])
    )
    assert [each["verdict"] for each in (alone, beside_a_gain, slight)] == ["worse", "mixed", "mixed"]
    assert "may be worse in TTFT p99 +80%" in slight["words"]


def test_a_far_change_of_a_few_milliseconds_in_one_stretch_is_not_proof():
    due = PLACE.astype(float)
    blip = queues.requests(due, due + np.where(PLACE < 960, 0.01, 0.05), due + 5)
    assert compared(queues.requests(due, due + 0.01, due + 5), blip)[0]["verdict"] == "cannot tell"


def test_an_outage_is_worse_and_a_few_failures_are_not_proof():
    outage, few = compared(
        harms.fail(timed(), PLACE == 3), harms.fail(timed(), PLACE > 950), harms.fail(timed(), PLACE > 995)
    )
    assert (outage["figures"]["error_rate"]["word"], few["verdict"]) == ("worse", "no real difference")


def test_a_burst_that_both_sides_share_is_no_noise():
    due = np.sort(np.r_[np.arange(400) / 2, 50 + np.arange(600) / 11])
    (result,) = compared(queues.slots(due, 0.08), queues.slots(due, 0.088))
    assert (result["figures"]["ttft_p50"]["word"], result["figures"]["ttft_p50"]["change"] > 0.85) == ("worse", True)


def test_repeats_prove_a_change_that_is_in_one_stretch():
    def tail(slow, runs):
        return [timed(np.where(PLACE < 960, 1, slow + run / 100)) for run in range(runs)]

    verdicts = [compared(tail(2, runs), tail(2.5, runs))[0]["verdict"] for runs in (3, 1)]
    assert verdicts == [
        "worse",
        "no real difference",
    ]


@pytest.mark.parametrize("harm", ["hang up", "fail on the client", "lose token times"])
def test_losing_the_measurements_of_a_collapse_does_not_make_a_side_better(harm):
    collapsed = timed(np.where(PLACE < 960, 0.8, 50))
    assert compared(timed(), harms.LOSSES[harm](collapsed, PLACE >= 960))[0]["verdict"] != "better"


@pytest.mark.parametrize("seed", range(3))
def test_no_harm_makes_a_side_better(seed):
    rng = np.random.default_rng(seed)
    replay = loads.TUNED[["engine", "10 bursts", "sessions"][seed]](rng, 0.7)
    baseline, same = replay(), replay()
    ways = [*harms.LOSSES.values(), lambda rows, chosen: harms.delay(rows, chosen, 2)]
    for way in ways:
        assert compared(baseline, way(same, harms.victims(rng, same)))[0]["verdict"] != "better"


def test_replicas_are_matched_by_name_or_else_by_rank(run):
    odd = DUE % 2 == 1
    baseline = run("a", replica=np.where(odd, "x", "y"))
    named, ranked = (
        run(name, np.where(odd, 1, 2), replica=np.where(odd, *names)) for name, names in (("b", "yx"), ("c", "pq"))
    )
    words = [
        {
            group["label"]: group["figures"]["e2e_p50"]["word"]
            for group in against(baseline, side, by="replica")["groups"]
        }
        for side in (named, ranked)
    ]
    assert words == [{"x": "worse", "y": "no real difference"}, {"1 (slowest)": "worse", "2": "no real difference"}]


def test_a_side_that_is_faster_on_twice_the_gpus_is_mixed(run):
    sides = run("a"), run("b", 0.6)
    result = against(*sides, gpus=[1, 2], gpu_cost=3.6)
    cost = result["figures"]["cost_per_thousand_requests"]
    assert (cost["baseline"], cost["value"], result["verdict"]) == (
        pytest.approx(1, rel=0.01),
        pytest.approx(2, rel=0.01),
        "mixed",
    )
    with pytest.raises(InputError, match="--gpus"):
        tracekit.compare(*sides, gpus=[1, 2, 3], gpu_cost=1)


@pytest.mark.parametrize("seed", range(2))
def test_no_harm_turns_a_mixed_side_into_a_better_one(seed):
    rng = np.random.default_rng(seed)
    replay = loads.TUNED["engine"](rng, 0.6)
    baseline, mixed = replay(), harms.delay(replay(0.8), abs(np.arange(2000) - 1200) < 15, 20)
    harmed = [harm(mixed, harms.victims(rng, mixed)) for harm in harms.LOSSES.values()]
    assert compared(baseline, mixed)[0]["verdict"] == "mixed"
    assert "better" not in [compared(baseline, rows)[0]["verdict"] for rows in harmed]
