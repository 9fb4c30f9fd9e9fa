"""What goes over the wire, and what is logged of it."""

import json
import os
import threading
import time

import polars as pl
import pytest

import tracekit
from tests.replayer.scripted import Call, Scripted, delta, prompt_tokens, usage
from tests.replayer.traces import with_text
from tracekit.common.errors import InputError
from tracekit.common.units import MS
from tracekit.replayer.setup.corpus import read_corpus
from tracekit.trace.history import cut
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import GENERATING_APIS

CHAIN = {"parents": [[], [0], [1]], "think_ns": 0, "input_tokens": [60, 100, 150], "output_tokens": [5, 6, 7]}
HI = {"role": "user", "content": "hi"}


def test_a_conversation_has_its_traced_lengths_its_order_and_the_servers_own_replies(replay):
    with Scripted() as server:
        run = replay(CHAIN, server.url)
    requests, (first, second, third) = run.requests, server.calls
    assert requests.select("status", "turn", "input_tokens", "output_tokens").rows() == [
        ("ok", 1, 60, 5),
        ("ok", 2, 100, 6),
        ("ok", 3, 150, 7),
    ]
    assert requests["due_ns"].to_list() == [0, *requests["end_ns"][:2]]
    assert third.texts[:4] == [first.texts[0], " live" * 5, second.texts[2], " live" * 6]
    assert {key: first.body[key] for key in ("model", "max_tokens", "ignore_eos", "stream")} == {
        "model": "m",
        "max_tokens": 5,
        "ignore_eos": True,
        "stream": True,
    }
    assert run.chunks.filter(id=0)["kind"].to_list() == ["empty", *["text"] * 5, "empty", "usage", "done"]
    times = requests.select("due_ns", "sent_ns", "first_token_ns", "last_token_ns", "end_ns").rows()
    assert all(list(row) == sorted(row) for row in times)
    assert run.chunks.select((pl.col("at_ns") <= pl.col("read_ns")).all()).item()


def test_salts_and_recorded_history(replay):
    with Scripted() as server:
        for options in ({"salt": "a", "history": "recorded"}, {"salt": "a", "mode": "open"}, {}):
            replay(CHAIN, server.url, **options)
    recorded, open_loop, fresh = (call.texts for call in server.calls if call.id == 2)
    assert recorded == open_loop
    assert " live live" not in recorded[1]
    assert recorded[0].split()[:4] != fresh[0].split()[:4]


def test_a_reply_that_is_all_reasoning_does_not_shrink_the_next_prompt(replay):
    def reason(call):
        call.start(delta(reasoning_content=" hm"), delta(reasoning=" hm"))
        call.end(delta("length"), usage(prompt_tokens(call.body), call.body["max_tokens"]))

    with Scripted(reason) as server:
        requests = replay(CHAIN, server.url).requests
    assert requests["input_tokens"].to_list() == [60, 100, 150]
    assert (requests["first_token_ns"].null_count(), requests["first_answer_ns"].null_count()) == (0, 3)


def test_the_first_token_is_the_first_output_and_tpot_counts_tokens_not_chunks(replay):
    def script(call):
        call.start(delta(role="assistant", content=""), b": ping\n\n")
        for text, tokens in (("a", 4), ("b", 12)):
            time.sleep(0.02)
            call.events(delta(content=text) | {"usage": usage(9, tokens)["usage"]})
        time.sleep(0.02)
        call.end(delta("length"), usage(9, 12))

    with Scripted(script) as server:
        run = replay({"output_tokens": 12}, server.url)
    request, (first, last) = run.requests.row(0, named=True), run.chunks.filter(kind="text")["at_ns"]
    assert (request["first_token_ns"], request["last_token_ns"], request["first_chunk_tokens"]) == (first, last, 4)
    assert run.report.to_dict()["tpot_ms"]["mean"] == pytest.approx((last - first) / 8 / MS, abs=1e-3)


def test_there_is_no_cap_on_connections(replay):
    everyone = threading.Barrier(300, timeout=60)
    with Scripted(lambda call: (everyone.wait(), call.answer())) as server:
        assert replay({"id": range(300)}, server.url).requests["status"].to_list() == ["ok"] * 300


def test_the_gate_is_freed_by_every_kind_of_end_and_its_wait_is_not_in_ttft(replay):
    scripts = [
        lambda call: call.json({}, 500),
        Call.wait_for_close,
        Call.wait_for_close,
        Call.reset,
        Call.answer,
        Call.answer,
    ]
    trace = {
        "status": [None, None, "cancelled", None, None, None],
        "duration_ns": 20 * MS,
        "output_tokens": [4, 4, 0, 4, 4, 4],
    }
    with Scripted(lambda call: scripts[call.id](call)) as server:
        run = replay(trace, server.url, prefill_concurrency=1, timeout="1s")
    requests = run.requests
    assert requests["error_kind"].to_list() == ["http_500", "timeout", "hung_up", "reset", None, None]
    assert requests["released_ns"].to_list()[:5] == [0, *requests["end_ns"][:4]]
    assert requests["first_token_ns"][4] <= requests["released_ns"][5] <= requests["end_ns"][4]
    ttft_ms = (requests["first_token_ns"] - requests["sent_ns"]).mean() / MS
    assert run.report.to_dict()["ttft_ms"]["mean"] == pytest.approx(ttft_ms, abs=1e-3)


@pytest.mark.parametrize(
    ("on_failure", "statuses"), [("continue", ["failed", "ok", "ok"]), ("skip", ["failed", "skipped", "skipped"])]
)
def test_after_a_parent_fails(replay, on_failure, statuses):
    with Scripted(lambda call: call.answer() if call.id else call.json({}, 503)) as server:
        assert replay(CHAIN, server.url, on_failure=on_failure).requests["status"].to_list() == statuses
    assert [prompt_tokens(call.body) for call in server.calls] == CHAIN["input_tokens"][: len(server.calls)]


def test_duration_lead_in_and_rows_that_are_not_replayed(replay):
    trace = {
        "arrival_ns": [0, 40 * MS, 50 * MS, 60 * MS, 3600_000 * MS],
        "status": [None, "rejected", "retried", "ok", None],
    }
    with Scripted() as server:
        run = replay(trace, server.url, speed="2x", duration="10m", measure_from="10ms")
    assert run.requests.select("id", "planned_ns", "measured").rows() == [(0, 0, False), (3, 30 * MS, True)]
    assert (run.info.ended, len(server.calls)) == ("duration", 2)


def test_loop_reuses_the_trace_freshly_salted_one_session_at_a_time(replay):
    with Scripted() as server:
        requests = replay(CHAIN, server.url, concurrency=1, loop=True, duration="1s").requests
    assert requests["id"].to_list() == list(range(requests.height))
    assert requests["session"].to_list()[:4] == ["0", "0", "0", "0#2"]
    assert requests["due_ns"].to_list()[1:] == requests["end_ns"].to_list()[:-1]
    openings = [call.texts[0][:20] for call in server.calls if call.id % 3 == 0]
    assert len(set(openings)) == len(openings)


def test_output_lengths_never_fall_to_the_servers_default_and_tools_are_never_forced(replay):
    trace = with_text(
        *({"messages": [HI], "stop": ["x"], "max_completion_tokens": 99}, {"messages": [HI]}, {"messages": [HI]}),
        {"messages": [HI], "tools": [{"function": {"name": "f"}}], "max_tokens": 50},
        {"messages": [HI], "response_format": {"type": "json_object"}},
        output_tokens=pl.Series([4, 0, None, 4, 4]),
    )
    with Scripted() as server:
        replay(trace, server.url)
        held = [call.body for _, call in sorted(server.by_id().items())]
        replay(trace, server.url, output_length="natural")
    assert [(body["max_tokens"], "ignore_eos" in body) for body in held] == [
        (4, True),
        (1, True),
        (256, False),
        (50, False),
        (264, False),
    ]
    assert "stop" not in held[0]
    natural = [call.body for _, call in sorted(server.by_id().items())]
    assert [(body.get("max_tokens"), "ignore_eos" in body) for body in natural[:2]] == [(99, False), (None, False)]


def test_a_recorded_body_goes_out_whole_and_unstreamed_if_asked(replay):
    body = {"model": "m", "messages": [HI | {"name": "\ud83d"}], "seed": 7, "nested": {"a": 1}, "stream": False}
    whole = {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "usage": usage(9, 4)["usage"]}
    with Scripted(lambda call: call.json(whole)) as server:
        run = replay(
            with_text(body),
            server.url,
            salt="none",
            stream="recorded",
            output_length="natural",
            extra_body={"nested": {"b": 2}},
        )
    assert server.calls[0].body == body | {"nested": {"a": 1, "b": 2}}
    assert run.requests.select("status", "first_token_ns", "output_tokens").row(0) == ("ok", None, 4)


def test_a_body_that_the_api_cannot_carry_is_refused_before_anything_is_sent(replay):
    trace = with_text({"prompt": "hi"}, {"prompt": [1, 2, 3]}, api="completions")
    with Scripted() as server, pytest.raises(InputError, match="token ids or lists of prompts, which chat cannot"):
        replay(trace, server.url, api="chat")
    assert server.calls == server.others == []


def test_a_caller_that_hung_up_hangs_up_after_as_much_output(replay):
    with Scripted(lambda call: (call.start(*[delta(content="a")] * 3), call.wait_for_close())) as server:
        requests = replay({"status": "cancelled", "output_tokens": 3}, server.url).requests
    assert requests.select("status", "error_kind", "output_tokens", "tokens_source").row(0) == (
        "cancelled",
        "hung_up",
        3,
        "estimate",
    )


def test_warm_up_shares_nothing_and_a_joined_sessions_history_is_cached_first(replay):
    joined = cut(tracekit.read_trace(pl.DataFrame({"arrival_ns": 0} | CHAIN)), pl.col("id") == 2)
    with Scripted() as server:
        run = replay(joined, server.url, warmup=2)
    sent = server.calls[0].texts
    *warm_ups, primer = server.others[-3:]
    assert (primer.texts[:4], primer.body["max_tokens"], run.requests.height) == (sent[:4], 1, 1)
    assert [(prompt_tokens(call.body), call.texts[0][:20] == sent[0][:20]) for call in warm_ups] == [(150, False)] * 2
    assert run.requests["ideal_cached_tokens"][0] == 106


@pytest.mark.parametrize("api", GENERATING_APIS)
def test_every_api_keeps_lengths_and_hits_the_cache_with_live_history(replay, sim_url, api):
    run = replay(CHAIN | {"input_tokens": [200, 400, 600], "output_tokens": 64}, sim_url, api=api)
    assert run.requests.select("status", "input_tokens", "output_tokens").rows() == [
        ("ok", tokens, 64) for tokens in (200, 400, 600)
    ]
    assert run.requests["ideal_cached_tokens"].to_list() == [0, 264, 464]
    assert run.requests["cached_tokens"].to_list() == pytest.approx([0, 264, 464], abs=20)
    assert run.info.target.simulated


def test_previous_response_id_is_mapped_or_expanded(replay, sim_url):
    echo = {"role": "assistant", "json": json.dumps({"role": "assistant", "content": "a b c d"}), "reply_to": 0}
    user = {"role": "user", "json": json.dumps(HI), "reply_to": None}
    added = pl.Series([[user], [echo, user]], dtype=DTYPES["added"])
    columns = {"api": "responses", "parents": [[], [0]], "base": [None, 0], "added": added}
    trace = columns | {"options": ["{}", '{"previous_response_id": "resp_recorded"}']}
    run = replay(trace, sim_url)
    assert run.requests["status"].to_list() == ["ok", "ok"]
    assert run.requests["input_tokens"][1] > run.requests["input_tokens"][0] + 4

    def respond(call, stores):
        chained = "previous_response_id" in call.body
        if chained and not stores:
            return call.json({"error": "not stored"}, 400)
        response = {"id": "resp_new", "usage": {"input_tokens": 90 if chained else 9, "output_tokens": 4}}
        call.start({"type": "response.output_text.delta", "delta": "w x y z"})
        return call.end({"type": "response.completed", "response": response})

    for stores, sent in ((True, ("resp_new", ["hi"])), (False, (None, ["hi", "w x y z", "hi"]))):
        with Scripted(script := lambda call, stores=stores: respond(call, stores), probe_script=script) as server:
            replay(trace, server.url, salt="none")
        body = server.calls[1].body
        assert (body.get("previous_response_id"), [item["content"] for item in body["input"]]) == sent


def test_a_corpus_fills_the_blocks(replay, tmp_path):
    (tmp_path / "corpus.txt").write_text(" ".join(f'mot"é{number}' for number in range(500)))
    with Scripted() as server:
        run = replay({"input_tokens": 300}, server.url, corpus=tmp_path / "corpus.txt", salt="none")
    assert run.requests["input_tokens"][0] == 300
    assert all(word.startswith('mot"é') for word in server.calls[0].texts[0].split())


def test_a_tokenizer_cuts_the_corpus_into_its_tokens(tmp_path):
    model = {"type": "WordLevel", "vocab": {"é": 0, "b": 1, ",": 2, "?": 3}, "unk_token": "?"}
    (tmp_path / "t.json").write_text(
        json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model})
    )
    (tmp_path / "corpus.txt").write_text("é b " * 60)
    assert read_corpus(tmp_path / "corpus.txt", tmp_path / "t.json") == ["é", " b", *[" é", " b"] * 59]


def test_workers_share_whole_sessions_and_the_concurrency(replay):
    turn = pl.int_range(24)
    trace = pl.select(
        arrival_ns=turn, parents=pl.when(turn % 2 == 1).then(turn - 1), input_tokens=40 + turn % 2 * 30, output_tokens=3
    )
    with Scripted() as one, Scripted() as several:
        replay(trace, one.url, salt="s")
        run = replay(trace, several.url, salt="s", workers=2, concurrency=3)
    sessions = run.requests.group_by("session").agg(
        pl.col("worker").unique(), start=pl.min("due_ns"), end=pl.max("end_ns")
    )
    assert sorted(sessions["worker"].to_list()) == [[0]] * 8 + [[1]] * 4, "in proportion to their two slots and one"
    assert max(sessions.filter(pl.col("start") <= at, pl.col("end") > at).height for at in sessions["start"]) == 3
    assert {call.id: call.body for call in one.calls} == {call.id: call.body for call in several.calls}


def test_families_that_span_batches_are_fed_whole(replay, monkeypatch):
    monkeypatch.setattr("tracekit.trace.read._BATCH_ROWS", 4)
    parents = [[id_ - 5] if id_ >= 5 else [] for id_ in range(20)]
    hours = [0] * 5 + [3600_000 * MS] * 15  # a child is due after its think time, whatever its arrival
    with Scripted() as server:
        requests = replay({"arrival_ns": hours, "parents": parents, "think_ns": 0}, server.url).requests
    assert requests.select("status", "turn").rows() == [("ok", id_ // 5 + 1) for id_ in range(20)]


def test_the_servers_own_figures_are_stored_on_the_runs_time_axis(replay, sim_url):
    samples = replay({"arrival_ns": [0, 1200 * MS]}, sim_url).server.sort("at_ns").collect()
    assert samples["at_ns"][-1] > 1200 * MS
    assert samples["cache_query_tokens"][-1] > samples["cache_query_tokens"][0]


def test_dry_run_sends_nothing(cli, tmp_path):
    pl.DataFrame({"arrival_ns": [0, 10**9, 8 * 10**9], "input_tokens": 40, "output_tokens": 4}).write_parquet(
        tmp_path / "t.parquet"
    )
    with Scripted() as server:
        said = json.loads(
            cli("replay", "t.parquet", "--url", server.url, "--speed", "2x", "--dry-run", "--json").stdout
        )
    figures = [said[key] for key in ("requests", "input_tokens", "output_tokens", "duration_s", "peak_requests_per_s")]
    assert (figures, len(said["first_body"]["messages"][0]["content"].split())) == ([3, 120, 12, 4.0, 2], 40)
    assert (server.calls, server.others, os.listdir(tmp_path)) == ([], [], ["t.parquet"])


def test_chunks_that_are_decoded_later_keep_their_order_times_and_tokens(replay):
    def script(call):
        call.start()
        for number in range(1, 101):
            time.sleep(0.001)
            field = "reasoning" if number <= 30 else "content"
            call.events(delta(**{field: f" {number}"}) | {"usage": usage(9, 2 * number)["usage"]})
        call.end(delta("stop"))

    with Scripted(script) as server:
        run = replay({"output_tokens": 1000}, server.url)
    chunks, request = run.chunks.head(100), run.requests.row(0, named=True)
    assert chunks.select("seq", "text", "tokens").rows() == [(number - 1, f" {number}", 2) for number in range(1, 101)]
    assert chunks["gap_ns"].equals(chunks["at_ns"].diff())
    assert [request[name] for name in ("first_answer_ns", "last_token_ns", "longest_stall_ns", "output_tokens")] == [
        *chunks["at_ns"][[30, 99]],
        chunks["gap_ns"].max(),
        200,
    ]
