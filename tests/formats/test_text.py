import base64
import gzip
import json

import pytest

from tracekit import InputError
from tracekit.common.scratch import Scratch
from tracekit.common.units import MS, SECOND
from tracekit.link.journal import JournalWriter, start_journal
from tracekit.link.linker import Call, Linker

ASK, ANSWER, AGAIN = (
    {"role": role, "content": text}
    for role, text in (("user", "Name a river."), ("assistant", "The Danube."), ("user", "Another?"))
)
REPLY = {
    "choices": [{"message": ANSWER, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 4},
}


def added(trace, row):
    return [(json.loads(message["json"]), message["reply_to"]) for message in trace["added"][row]]


def entry(second, messages, content, status=200, path="/v1/chat/completions?key=sk-SECRET"):
    body = {"model": "m", "messages": messages, "api_key": "sk-SECRET"}
    headers = [{"name": "Authorization", "value": "Bearer sk-SECRET"}]
    return {
        "startedDateTime": f"2025-01-01T00:00:0{second}.000Z",
        "time": 500,
        "request": {
            "method": "POST",
            "url": f"https://h{path}",
            "headers": headers,
            "postData": {"text": json.dumps(body)},
        },
        "response": {"status": status, "headers": [{"name": "content-encoding", "value": "gzip"}], "content": content},
    }


def test_har_turns_are_linked_whatever_the_encoding_and_no_key_is_kept(imported):
    packed = gzip.compress(json.dumps(REPLY).encode())
    pieces = json.dumps([base64.b64encode(piece).decode() for piece in (packed[:10], packed[10:])])
    stream = 'data: {"choices":[{"delta":{"content":"Nile"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    entries = [
        entry(2, [ASK, ANSWER, AGAIN], {"text": stream}),
        entry(0, [ASK], {"encoding": "base64", "text": pieces}),
        entry(3, [AGAIN], {"text": "{}"}, path="/v1/moderations"),
        entry(4, [AGAIN], {"text": "slow down"}, status=429),
        entry(5, [ASK], {}),
    ]
    trace, summary = imported([{"log": {"entries": entries}}])
    assert trace.select("parents", "think_ns", "output_tokens", "tokens_source", "status", "ttft_ns").rows() == [
        ([], None, 4, "server", "ok", None),
        ([0], 1500 * MS, 1, "estimate", "ok", None),
        ([], None, None, "estimate", "rejected", None),
        ([], None, None, "estimate", "ok", None),
    ]
    assert added(trace, 1) == [(ANSWER, 0), (AGAIN, None)]
    assert "SECRET" not in trace.write_json()
    assert summary.counts["calls to other APIs, left out"] == 1
    assert summary.path.stat().st_mode & 0o077 == 0


def otlp(name, parent, start_s, end_s, **attributes):
    typed = [
        {
            "key": f"gen_ai.{key}",
            "value": {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value},
        }
        for key, value in attributes.items()
    ]
    times = {
        "startTimeUnixNano": f"{1_700_000_000 + start_s}000000000",
        "endTimeUnixNano": f"{1_700_000_000 + end_s}000000000",
    }
    return {"traceId": "t", "spanId": name, "parentSpanId": parent, **times, "attributes": typed}


def test_one_call_in_several_spans_counts_once_and_parts_become_chat_messages(imported):
    asked = {"role": "user", "parts": [{"type": "text", "content": "Time?"}]}
    called = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "now", "arguments": {"a": 1}}]}
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "noon"}]}
    first = otlp(
        "sdk", "frame", 0, 1, **{"input.messages": json.dumps([asked]), "output.messages": json.dumps([called])}
    )
    spans = [
        otlp("agent", "", 0, 9, **{"operation.name": "invoke_agent", "usage.input_tokens": 99, "conversation.id": "s"}),
        otlp("frame", "agent", 0, 1, **{"usage.input_tokens": 20, "usage.output_tokens": 5}),
        first,
        first,
        otlp(
            "next", "agent", 3, 4, **{"input.messages": json.dumps([asked, called, result]), "usage.prompt_tokens": 30}
        ),
        otlp(
            "cut", "agent", 6, 7, **{"input.messages": '[{"role": "us', "usage.input_tokens": 50, "request.model": "m"}
        ),
    ]
    trace, summary = imported([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
    assert trace.select("session", "parents", "think_ns", "input_tokens", "model").rows() == [
        ("s", [], None, 20, None),
        ("s", [0], 2 * SECOND, 30, None),
        ("s", [1], 2 * SECOND, 50, "m"),
    ]
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": '{"a":1}'}}
    assert added(trace, 1) == [
        ({"role": "assistant", "content": None, "tool_calls": [call]}, 0),
        ({"role": "tool", "tool_call_id": "c", "content": "noon"}, None),
    ]
    assert trace["options"][2] is None
    assert summary.counts["spans that repeat or wrap a call, left out"] == 2


def test_jaeger_counts_in_microseconds(imported):
    tags = [{"key": "gen_ai.usage.prompt_tokens", "value": 8}, {"key": "error", "value": True}]
    spans = [
        {"traceID": name, "spanID": "s", "startTime": at, "duration": 7, "tags": tags}
        for name, at in (("a", 10), ("b", 12))
    ]
    trace, _ = imported(json.dumps({"data": [{"spans": spans}]}))
    assert trace.select("arrival_ns", "duration_ns", "status").rows() == [(0, 7000, "failed"), (2000, 7000, "failed")]


def test_litellm_links_by_content_and_drops_the_gateways_secrets(imported):
    def spend(number, messages, call_type="acompletion", first_token="00.250000"):
        body = {"model": "m", "messages": messages, "metadata": {"user_api_key": "SECRET"}, "litellm_call_id": "SECRET"}
        return {
            "request_id": f"r{number}",
            "session_id": f"random-{number}",
            "call_type": call_type,
            "startTime": f"2025-01-24 09:2{number}:00",
            "completionStartTime": f"2025-01-24 09:2{number}:{first_token}",
            "endTime": f"2025-01-24 09:2{number}:01.000000",
            "model": "m",
            "prompt_tokens": 11 + number,
            "completion_tokens": 4,
            "status": "success",
            "messages": "{}",
            "response": json.dumps(REPLY),
            "proxy_server_request": json.dumps(body if messages else {}),
        }

    rows = [
        spend(0, [ASK]),
        spend(1, [ASK, ANSWER, AGAIN], first_token="01"),
        spend(2, [], "amoderation"),
        spend(3, []),
    ]
    trace, summary = imported(rows)
    assert summary.formats == ["litellm"]
    assert trace.select("parents", "think_ns", "ttft_ns", "input_tokens", "model").rows() == [
        ([], None, 250 * MS, 11, "m"),
        ([0], 59 * SECOND, None, 12, "m"),
        ([], None, 250 * MS, 14, "m"),
    ]
    assert trace["options"].to_list() == ['{"model":"m"}', '{"model":"m"}', None]


@pytest.mark.parametrize("spelled", [dict, json.dumps])
def test_a_prompt_that_litellm_cut_in_its_middle_is_generated_instead(imported, spelled):
    def spend(minute, middle):
        times = dict.fromkeys(("startTime", "completionStartTime", "endTime"), f"2025-01-24 09:2{minute}:00")
        body = {"messages": [{"role": "user", "content": "a " * 400 + middle + " z" * 400}]}
        return times | {"prompt_tokens": 800, "completion_tokens": 4, "proxy_server_request": spelled(body)}

    trace, _ = imported([spend(0, "... (litellm_truncated skipped 9 chars) ..."), spend(1, "whole")])
    assert trace["options"].is_not_null().to_list() == [False, True]


def test_a_log_of_prompts_and_bare_replies_is_linked(imported):
    rows = [{"ts": 0, "messages": [ASK], "response": "The Danube."}, {"ts": 4, "messages": [ASK, ANSWER, AGAIN]}]
    trace, _ = imported(rows)
    assert trace.select("arrival_ns", "parents", "tokens_source").rows() == [
        (0, [], "estimate"),
        (4 * SECOND, [0], "estimate"),
    ]


LONG = [{"role": "user", "content": "é" * 500 + middle + "é" * 500} for middle in ("first", "other")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \u00a0\n"])
def test_json_lines_keep_their_text_however_they_were_saved(imported, encoding, newline):
    lines = [json.dumps({"ts": at, "messages": [message]}, ensure_ascii=False) for at, message in enumerate(LONG)]
    trace, _ = imported(newline.join(lines).encode(encoding))
    assert [added(trace, row) for row in (0, 1)] == [[(message, None)] for message in LONG]


def test_a_later_line_that_is_not_utf8_is_refused_and_not_altered(imported):
    line = json.dumps({"ts": 0, "messages": [ASK]}) + "\n"
    with pytest.raises(InputError, match="is not UTF-8"):
        imported((line * 2000 + line.replace("river", "café")).encode("cp1252"))


def test_a_line_with_nan_or_half_a_surrogate_pair_is_read_like_the_rest(imported):
    torn = {"role": "user", "content": "cut \ud83d"}
    trace, _ = imported([{"ts": 0, "messages": [ASK], "cost": float("nan")}, {"ts": 1, "messages": [torn]}])
    assert [added(trace, row) for row in (0, 1)] == [[(ASK, None)], [(torn, None)]]


def test_where_sees_the_whole_of_a_long_text(imported):
    rows = [{"ts": at, "messages": [message]} for at, message in enumerate(LONG)]
    trace, _ = imported(rows, where="messages LIKE '%other%'")
    assert (trace.height, added(trace, 0)) == (1, [(LONG[1], None)])


def test_a_row_with_a_long_text_is_a_repeat_only_if_that_agrees_too(imported):
    one, other = ({"id": "r", "ts": 0, "messages": [message]} for message in LONG)
    assert imported([one, one])[0].height == 1
    with pytest.raises(InputError, match="repeats the id"):
        imported([one, other])


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_turns_are_linked_in_whatever_order_they_were_logged(imported, order):
    history = [message | {"content": f"{message['content']} {turn}"} for turn in range(4) for message in (ASK, ANSWER)]
    rows = [{"ts": turn, "messages": history[: 2 * turn + 1], "reply": history[2 * turn + 1]} for turn in order]
    trace, _ = imported(rows)
    assert trace["parents"].to_list() == [[], [0], [1], [2]]
    assert [message for row in range(4) for message, _ in added(trace, row)] == history[:-1]


def test_sharegpt_gives_a_request_for_each_reply_and_tools_in_the_apis_form(imported):
    turns = [
        ("human", "Time?"),
        ("function_call", '{"name": "now"}'),
        ("observation", "noon"),
        ("gpt", "Noon."),
        ("human", "Bye"),
    ]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "now"}]'}
    trace, summary = imported(json.dumps(record, indent=2))
    assert trace.select("parents", "think_ns", "duration_ns").rows() == [([], None, None), ([0], 0, None)]
    (call, echoed), (result, _) = added(trace, 1)
    assert (echoed, result) == (0, {"role": "tool", "content": "noon", "tool_call_id": call["tool_calls"][0]["id"]})
    assert json.loads(trace["tools"][0]) == [{"type": "function", "function": {"name": "now"}}]
    assert summary.counts["last messages that got no reply, left out"] == 1


def test_rate_counts_requests_and_one_seed_gives_one_trace(imported):
    records = [{"id": "same", "messages": [ASK, ANSWER, AGAIN, ANSWER]}] * 300
    trace, summary = imported(records, rate=2, think_time="3s")
    assert (summary.requests, summary.sessions) == (600, 300)
    assert trace.filter(trace["parents"].list.len() == 0)["arrival_ns"].max() == pytest.approx(300 * SECOND, rel=0.03)
    assert trace["think_ns"].mean() == pytest.approx(3 * SECOND, rel=0.2)
    assert imported(records, rate=2, think_time="3s")[0].equals(trace)


def test_user_turns_alone_get_replies_for_live_history_to_replace(imported):
    trace, _ = imported([{"question_id": 81, "category": "writing", "turns": ["One", "Two"]}], output_tokens=7)
    (stand_in, echoed), _ = added(trace, 1)
    assert (len(stand_in["content"].split()), echoed) == (7, 0)
    assert trace.select("session", "group", "output_tokens").rows() == [("81", "writing", 7)] * 2


def test_batch_lines_keep_their_bodies_and_have_no_output_length(imported):
    lines = [
        {"custom_id": "a", "url": "/v1/completions", "body": {"model": "m", "prompt": "Hi \ud800", "max_tokens": 9}},
        {"custom_id": "b", "url": "/v1/moderations", "body": {"model": "m", "input": "Hi"}},
    ]
    trace, summary = imported(lines)
    assert trace.select("api", "options", "output_tokens").rows() == [
        ("completions", '{"model":"m","max_tokens":9}', None)
    ]
    assert added(trace, 0) == [("Hi \ud800", None)]
    assert summary.output_tokens is None


def test_files_with_and_without_times_are_not_mixed_unasked(imported):
    with pytest.raises(InputError, match="1-log has no times"):
        imported("ts,input_tokens\n0,1", [{"messages": [ASK, ANSWER]}])


def test_a_killed_recorders_journal_is_recognised(imported, tmp_path):
    start_journal(path := tmp_path / "journal", {})
    writer = JournalWriter(path)
    writer.append(Linker(Scratch()).add(Call(body={"messages": [ASK]}, reply=[ANSWER], start_ns=5, input_tokens=9), 0))
    writer.close()
    trace, summary = imported(path.read_bytes() + b'{"id": 1, "torn')
    assert (summary.formats, summary.input_tokens, added(trace, 0)) == (["journal"], 9, [(ASK, None)])


def test_a_tokenizer_counts_text_that_came_without_counts(imported, tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    words = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (tmp_path / "words.json").write_text(json.dumps(words))
    records = [{"messages": [ASK, {"role": "assistant", "content": "a b c d e f g h"}]}]
    assert imported(records)[1].output_tokens == 4
    assert imported(records, tokenizer=tmp_path / "words.json")[1].output_tokens == 8


def test_a_long_conversation_stores_each_message_once(imported):
    trace, _ = imported([{"messages": [AGAIN, ANSWER] * 3000}])
    assert trace["added"].list.len().sum() == 5999
    # Two tokens asked and three answered, with four around each message.
    assert trace["input_tokens"].to_list() == [6 + 13 * turn for turn in range(3000)]
