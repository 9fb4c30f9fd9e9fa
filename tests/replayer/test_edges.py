"""Odd options, traces and replies, and signals that come late."""

import json
import os
import signal
import time

import polars as pl
import pyarrow.parquet as pq
import pytest

import tracekit
from tests.replayer.scripted import Scripted, delta, prompt_tokens
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.jsonio import dumps, loads
from tracekit.common.secrets import error_without
from tracekit.jobs.replay import InterruptAfterRuns
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.survey import Survey
from tracekit.run.write import RunWriter
from tracekit.trace.read import Trace
from tracekit.trace.validate import DTYPES

NOT_UTF8 = "x\udcff"
KEY = "sk-" + "abcdefghij" * 5
ONE_ROW = pl.DataFrame({"arrival_ns": [0], "input_tokens": 40, "output_tokens": 4})
HELLO = [{"role": "user", "json": '{"role":"user","content":"hi"}'}]


@pytest.mark.parametrize("option", ["model", "salt", "url", "corpus", "output"])
def test_bytes_that_are_not_utf8_are_refused(option):
    with pytest.raises(InputError, match="not UTF-8"):
        tracekit.replay(ONE_ROW, **{option: NOT_UTF8})


def test_a_key_that_is_also_json_leaves_the_body_whole(monkeypatch):
    monkeypatch.setenv("TRACEKIT_API_KEY", "1234")
    body = tracekit.dry_run(ONE_ROW, extra_body={"seed": 1234, "user": 'a"1234'})["first_body"]
    assert (body["seed"], body["user"]) == (1234, 'a"[hidden]')


def test_a_key_that_is_cut_with_its_message_stays_hidden(replay, monkeypatch):
    assert error_without([KEY], f"({KEY[:20]}) and {KEY}, not sk-abc") == "([hidden]) and [hidden], not sk-abc"
    monkeypatch.setenv("TRACEKIT_API_KEY", KEY)
    refusing = Scripted(probe_script=lambda call: call.json({"error": "x" * 160 + KEY}, 401))
    with refusing, pytest.raises(TracekitError, match=r"x\[hidden\]\)"):
        replay({}, refusing.url)
    with Scripted(lambda call: call.json({"error": "x" * 1960 + KEY}, 500), models=[{"id": "m\ud800"}]) as server:
        assert replay({}, server.url).requests.select("error", "model").row(0) == ("x" * 1960 + "[hidden]", "m?")


def test_a_key_in_a_listed_models_name_is_in_no_file(replay, monkeypatch):
    monkeypatch.setenv("TRACEKIT_API_KEY", KEY)
    with Scripted(models=[{"id": f"for-{KEY}"}]) as server:
        run = replay({}, server.url)
    assert run.requests.select("status", "model").row(0) == ("ok", "for-[hidden]")
    assert KEY not in (run.report.path / "run.json").read_text() + str(run.report.figures)


def test_a_message_with_both_text_and_blocks_opens_and_is_not_sent_without_options():
    rows = ONE_ROW.with_columns(added=pl.Series([[HELLO[0] | {"blocks": [{"id": 1, "tokens": 40}]}]]))
    assert tracekit.read_trace(rows)["added"][0][0]["json"] == HELLO[0]["json"]
    with pytest.raises(InputError, match="request 0 has a message with json, so it needs options"):
        tracekit.dry_run(rows)


def test_json_as_deep_as_can_be_read_can_be_written():
    deep = b'{"a":[1,"b",' * 510 + b"{}" + b'],"c":null}' * 510
    assert dumps(loads(deep)) == deep
    with pytest.raises(InputError, match="too deep"):
        tracekit.dry_run(ONE_ROW, extra_body=deep.decode())


def test_a_chain_that_adds_up_past_the_token_limit_is_refused():
    def chain(keep):
        added = [[{"role": "user", "blocks": [{"id": 0, "tokens": tokens}]}] for tokens in (9, 15**6, 15**6)]
        columns = {"arrival_ns": [0, 1, 2], "base": [None, 0, 1], "keep": [None, None, keep], "added": added}
        return pl.DataFrame(columns)

    assert tracekit.dry_run(chain(keep=1))["requests"] == 3
    with pytest.raises(InputError, match="request 2 is over 20,000,000 tokens"):
        tracekit.dry_run(chain(keep=2))


def test_a_generated_turn_does_not_hide_the_chain_before_it():
    long = [{"role": "user", "blocks": [{"id": 0, "tokens": 15**6}]}]
    columns = {"arrival_ns": [0, 1, 2], "input_tokens": [5, 9, 20], "base": [None, None, 1], "session": "a"}
    chain = pl.DataFrame(columns | {"added": [long, None, long]})
    assert tracekit.dry_run(chain)["requests"] == 3
    with pytest.raises(InputError, match="request 2 is over"):
        tracekit.dry_run(chain.with_columns(parents=pl.Series([None, 0, None])))


def test_text_that_adds_up_past_the_body_limit_is_neither_replayed_nor_exported(tmp_path):
    message = pl.Series([[{"role": "user", "json": f'"{"x" * (1 << 20)}"'}]]).new_from_index(0, 300)
    turn = pl.int_range(300)
    chain = pl.select(arrival_ns=turn, base=pl.when(turn > 0).then(turn - 1), options=pl.lit("{}"), added=message)
    for job in (tracekit.dry_run, lambda trace: tracekit.export(trace, tmp_path / "out", format="jsonl")):
        with pytest.raises(InputError, match=r"request 256 is over .* 256 MB"):
            job(chain)


@pytest.mark.parametrize(("tokens", "fault"), [(-1, "has a block of an impossible length"), (15**6, "is over")])
def test_the_end_of_a_long_trace_is_checked_before_the_run(tokens, fault):
    row, last = pl.int_range(200_001), 200_000
    size = pl.when(row == last).then(tokens).when(row == 0).then(15**6).otherwise(1)
    message = pl.struct(role=pl.lit("user"), blocks=pl.concat_list(pl.struct(id=row, tokens=size)))
    trace = pl.select(arrival_ns=row, base=pl.when(row == last).then(0), added=pl.concat_list(message))
    with pytest.raises(InputError, match=f"request 200000 {fault}"):
        tracekit.dry_run(trace)


@pytest.mark.parametrize("column", ["session", "group", "model", "options", "measured"])
def test_damage_to_any_column_is_refused_before_the_run(tmp_path, column):
    values = {"options": pl.lit(None, pl.String), "measured": True}.get(column, pl.lit("a"))
    ONE_ROW.with_columns(**{column: values}).write_parquet(path := tmp_path / "torn.parquet")
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(3).data_page_offset)
        file.write(b"\xff" * 12)
    with pytest.raises(InputError, match="not a whole Parquet trace"):
        assert Survey(Trace(path), ReplayOptions()).trace.families.size


def test_a_rejected_body_need_not_fit_the_other_api(replay, sim_url):
    trace = {"status": ["rejected", "ok"], "options": ['{"unknown":1}', "{}"], "added": [HELLO, HELLO]}
    run = replay(trace, sim_url, api="completions")
    assert (run.info.ended, run.requests.select("id", "status").rows()) == ("complete", [(1, "ok")])


def test_reasoning_counted_beside_the_output_does_not_swell_the_next_prompt(replay):
    def script(call):
        call.start(*[delta(content=" a")] * 4)
        counts = {"prompt_tokens": 40, "completion_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 500}}
        call.end(delta("stop"), {"usage": counts})

    with Scripted(script) as server:
        run = replay({"parents": [[], [0]], "input_tokens": [40, 80]}, server.url)
    assert [prompt_tokens(call.body) for call in server.calls] == [40, 80]
    assert run.requests.select("output_tokens", "hidden_tokens").rows() == [(504, 500)] * 2


def test_events_that_were_held_when_http_broke_are_logged(replay):
    def script(call):
        call.start(delta(content="a"))
        for _ in range(3):
            time.sleep(0.02)
            call.events(delta(content="b"))
        call.raw(b"not a chunk {}\n\n\r\n")
        call.hang_up()

    with Scripted(script) as server:
        run = replay({"output_tokens": 100}, server.url)
    assert (run.requests["error_kind"].item(), "".join(run.chunks["text"])) == ("bad_http", "abbb")


def test_a_signal_in_the_final_merge_keeps_the_report_and_starts_no_more_runs(tmp_path, monkeypatch, sim_url):
    monkeypatch.setattr(RunWriter, "merge_parts", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(InterruptAfterRuns) as raised:
        tracekit.replay(ONE_ROW, url=sim_url, output=tmp_path / "runs", repeat=2)
    assert [report.to_dict()["requests"]["ok"] for report in raised.value.reports] == [1]
    assert os.listdir(tmp_path / "runs") == ["run-1"]
    assert json.loads((tmp_path / "runs/run-1/run.json").read_text())["ended"] == "complete"


def test_a_signal_in_the_final_merge_keeps_a_sweeps_step(tmp_path, monkeypatch, sim_url):
    monkeypatch.setattr(RunWriter, "merge_parts", lambda _: signal.raise_signal(signal.SIGTERM))
    result = tracekit.sweep(ONE_ROW, url=sim_url, output=tmp_path / "sweep", levels="1,2")
    assert ([step["level"] for step in result.figures["steps"]], result.exit_status) == ([1], 130)


def test_a_disk_that_is_full_from_the_start_leaves_nothing_in_the_way(tmp_path, monkeypatch, replay, sim_url):
    def refuse(*_):
        raise TracekitError("no room")

    monkeypatch.setattr(RunWriter, "write_info", refuse)
    with pytest.raises(TracekitError, match="no room"):
        replay({}, sim_url)
    assert os.listdir(tmp_path) == []


def test_a_reply_inside_a_plain_prompt_is_the_assistants_in_a_chat(replay):
    first = [{"role": "user", "json": '"hi"', "reply_to": None}]
    second = [{"role": "user", "json": '" yes"', "reply_to": 0}, {"role": "user", "json": '" on"', "reply_to": None}]
    trace = {"api": ["completions"] * 2, "options": ["{}"] * 2, "parents": [[], [0]], "base": [None, 0]}
    with Scripted() as server:
        replay(trace | {"added": pl.Series([first, second], dtype=DTYPES["added"])}, server.url, api="chat")
    assert [message["role"] for message in server.calls[1].body["messages"]] == ["user", "assistant", "user"]


def test_timings_stand_in_for_missing_usage(replay):
    def script(call):
        call.start(delta(content="a"))
        call.end(delta("stop") | {"timings": {"cache_n": 30, "prompt_n": 11, "predicted_n": 3}})

    with Scripted(script) as server:
        counts = replay({}, server.url).requests.select("input_tokens", "cached_tokens", "output_tokens")
    assert counts.row(0) == (41, 30, 3)


def test_a_connection_is_used_again_after_a_reply_that_stopped_early(replay):
    def script(call):
        call.start(delta(content="a"))
        for _ in range(3):
            time.sleep(0.005)
            call.events(delta(content="b"))
        time.sleep(0.005)
        call.end(delta("stop"))

    with Scripted(script) as server:
        requests = replay({"arrival_ns": range(0, 10**9, 5 * 10**7), "output_tokens": 100}, server.url).requests
    assert requests.select("status", "output_chunks").unique().rows() == [("ok", 4)]
