import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracekit.wire.apis import APIS
from tracekit.wire.body import BodyReader
from tracekit.wire.reply import OUTPUT_KINDS


def read(api, *pieces, status=200):
    body = BodyReader(APIS[api], status)
    frames = [piece if isinstance(piece, bytes) else b"data: %b\n\n" % json.dumps(piece).encode() for piece in pieces]
    return body, [chunk for frame in frames for chunk in body.feed(frame)] + body.close()


def delta(finish=None, index=0, tokens=None, **fields):
    usage = tokens and {"prompt_tokens": 9, "completion_tokens": tokens}
    return {"choices": [{"index": index, "delta": fields, "finish_reason": finish}], "usage": usage, "error": None}


def test_recorded_streams_decode_to_their_right_values_however_they_are_cut(shared):
    expectations = json.loads((shared / "data/sse/expected.json").read_text())
    assert len(expectations) == 29
    expectations["llamacpp_timings"]["cached_tokens"] = 160  # it is in `timings`, which that file leaves aside
    draw = random.Random(0)
    for name, expected in expectations.items():
        stream = (shared / f"data/sse/{name}.sse").read_bytes()
        for longest in (len(stream), 1, 7, 300):
            pieces, at = [], 0
            while at < len(stream):
                pieces.append(stream[at : (at := at + draw.randint(1, longest))])
            body, chunks = read(expected["api"].partition("-")[2], *pieces)
            reply, events = body.reply, [chunk for chunk in chunks if chunk[0] != "comment"]
            assert expected == {
                "api": expected["api"],
                **{part: "".join(getattr(reply, part)) for part in ("text", "reasoning", "refusal")},
                "tool_calls": [{"name": c.name, "arguments": "".join(c.arguments)} for c in reply.tool_calls.values()],
                "prompt_tokens": reply.input_tokens,
                "completion_tokens": reply.output_tokens,
                "cached_tokens": reply.cached_tokens,
                "finish_reason": reply.finish_reason,
                "error": reply.error,
                "data_events": len(events),
                "first_output_event": next((at for at, event in enumerate(events) if event[0] in OUTPUT_KINDS), None),
                "done_sentinel": events[-1][3] == b"[DONE]",
                "comment_lines": len(chunks) - len(events),
            }, name
            assert (body.fault() is None) == (expected["error"] is None), name


def test_only_frames_with_output_have_an_output_kind():
    _, chunks = read(
        "chat",
        *(delta(role="assistant", content=""), b": ping\n\n", {"choices": []}, {"choices": [{}]}, delta(content=None)),
        *(
            delta(reasoning="a", reasoning_content="a"),
            delta(reasoning_content="b"),
            delta(content=" "),
            delta(refusal="no"),
        ),
        *(delta(tool_calls=[{"index": 0, "function": {"name": "f"}}]), delta(tool_calls=[]), delta(tokens=5)),
    )
    assert [chunk[:2] for chunk in chunks] == [
        *(("empty", ""), ("comment", ""), ("empty", ""), ("empty", ""), ("empty", "")),
        *(
            ("reasoning", "a"),
            ("reasoning", "b"),
            ("text", " "),
            ("text", "no"),
            ("tool", "f"),
            ("empty", ""),
            ("usage", ""),
        ),
    ]


def test_running_usage_gives_each_chunk_its_tokens():
    body, chunks = read("chat", delta(content="a", tokens=4), delta(content="b", tokens=12), delta("length", tokens=12))
    assert [chunk[2] for chunk in chunks] == [4, 8, None]
    assert (body.reply.output_tokens, body.reply.first_chunk_tokens(12)) == (12, 4)


def test_without_running_usage_the_first_chunk_gets_its_share_of_the_text():
    body, chunks = read("chat", delta(content=" abc" * 4), delta("stop", content=" abc" * 8, tokens=12))
    assert [chunk[2] for chunk in chunks] == [None, None]
    assert body.reply.first_chunk_tokens(12) == 4
    one_each, _ = read("chat", delta(content="extraordinarily"), delta(content="a"), delta(content="b"))
    assert one_each.reply.first_chunk_tokens(3) == 1


def test_placeholder_and_provisional_usage_is_unknown():
    zeros = {"choices": [{"text": "a"}], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    assert read("completions", zeros)[0].reply.output_tokens is None
    start = {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 96, "output_tokens": 1}},
    }
    reply = read("messages", start)[0].reply
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (100, 96, None)


@pytest.mark.parametrize(
    ("api", "pieces", "kind"),
    [
        ("chat", [delta(content="a"), {"error": {"message": "x"}}, b"data: [DONE]\n\n"], "error_frame"),
        ("chat", [delta("stop", content="a"), b'error: {"message": "x"}\n\n'], "error_frame"),
        ("chat", [b'{"object": "error", "message": "x"}'], "error_frame"),
        ("chat", [], "empty_reply"),
        ("chat", [b"data: [DONE]\n\n"], "empty_reply"),
        ("chat", [delta(content="a"), b"data: [DONE]\n\n"], "cut_stream"),
        ("chat", [delta("stop", content="a"), delta(index=1, content="b")], "cut_stream"),
        ("chat", [delta("abort", content="a")], "aborted"),
        ("chat", [delta("network_error")], "aborted"),
        ("chat", [delta("something_new")], "aborted"),
        ("chat", [delta(content="a", tokens=1), delta(content="b", tokens=2), b"data: [DONE]\n\n"], "cut_stream"),
        ("chat", [b'data: {"choices": [{"de: ping\n\n', delta("stop", content="a")], "broken_event"),
        ("chat", [b'data: : ping\n\n{"choices": []}\n\n', delta("stop", content="a")], "broken_event"),
        ("responses", [b'{"status": "queued", "output": []}'], "queued"),
        ("messages", [{"type": "message_stop"}], "cut_stream"),
        ("chat", [b"<html>Bad gateway</html>"], "bad_reply"),
        ("generate", [{"text": "", "meta_info": {"finish_reason": {"type": "abort"}}}], "aborted"),
        ("messages", [b'event: error\ndata: {"type": "error", "error": {"message": "x"}}\n\n'], "error_frame"),
        ("responses", [{"type": "error", "message": "x"}], "error_frame"),
        ("responses", [{"type": "response.failed", "response": {}}], "aborted"),
        ("responses", [{"type": "response.output_text.delta", "delta": "a"}], "cut_stream"),
    ],
)
def test_a_200_is_not_a_success(api, pieces, kind):
    assert read(api, *pieces)[0].fault()[0] == kind


@pytest.mark.parametrize(
    "pieces",
    [
        [
            delta(content="a"),
            {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}},
            b"data: [DONE]\n\n",
        ],
        [delta("something_new", content="a")],
        [delta("stop")],
        [b"data: ping\n\n", delta("stop", content="a")],
    ],
)
def test_an_unusual_ending_can_be_a_success(pieces):
    assert read("chat", *pieces)[0].fault() is None


def test_usage_is_found_inside_a_choice_and_a_zero_after_output_is_no_count():
    last = {"choices": [{"delta": {}, "finish_reason": "stop", "usage": {"prompt_tokens": 7, "completion_tokens": 0}}]}
    reply = read("chat", delta(content="a"), last)[0].reply
    assert (reply.input_tokens, reply.output_tokens) == (7, None)


def piece(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("{", "f", index=0, id="a"), piece("[", "g", index=1, id="b"), piece("}", index=0), piece("]", index=1)],
        [piece("{", "f", index=0, id="a"), piece("}", index=0), piece("[", "g", index=0, id="b"), piece("]", index=0)],
        [piece("{", "f", id="a"), piece("[", "g", id="b"), piece("}", id="a"), piece("]", id="b")],
        [piece("{", "f", index=0, id="a"), piece("}", index=0, id="x"), piece("[]", "g", index=1, id="b")],
        [piece("{}", "f", index=0), piece("[]", "g", index=0)],
    ],
)
def test_parallel_calls_are_told_apart_however_they_are_numbered(pieces):
    calls = read("chat", *pieces)[0].reply.tool_calls.values()
    assert [(call.name, "".join(call.arguments)) for call in calls] == [("f", "{}"), ("g", "[]")]


def test_a_custom_tool_call_goes_back_as_it_came():
    call = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "*** Begin"}}
    assert read("chat", delta(tool_calls=[call]))[0].reply.messages()[0]["tool_calls"] == [call]


def test_items_are_kept_where_the_last_event_has_none():
    item = {"type": "function_call", "call_id": "a", "name": "shell", "arguments": "{}"}
    done = {"type": "response.output_item.done", "output_index": 0, "item": item}
    body, chunks = read("responses", done, {"type": "response.completed", "response": {"output": []}})
    assert (body.reply.messages(), chunks[0][:2], body.reply.all_output()) == ([item], ("tool", "{}"), "shell{}")


def test_a_compaction_is_a_reply():
    summary = {"type": "compaction", "encrypted_content": "x"}
    whole = {"object": "response.compaction", "output": [{"role": "user"}, summary], "usage": {"output_tokens": 30}}
    body, _ = read("responses", json.dumps(whole).encode())
    assert (body.fault(), body.reply.messages(), body.reply.output_tokens) == (None, [summary], 30)


def block(**fields):
    return {"type": "content_block_delta", "index": 0, "delta": fields}


def thinking_reply(thoughts, counted):
    """300 tokens of thinking, of which `thoughts` are sent, and 40 of text."""
    usage = {"output_tokens": 340, "output_tokens_details": {"thinking_tokens": counted}}
    frames = [*[block(thinking=" hmm")] * thoughts, block(signature="s"), *[block(text=" word")] * 40]
    return read("messages", *frames, {"type": "message_delta", "usage": usage})[0].reply


@pytest.mark.parametrize(
    ("thoughts", "counted", "hidden", "first_chunk"),
    [
        (300, 300, 0, 1),
        (300, None, 0, 1),
        (0, 300, 300, 1),
        (10, 300, 300, 1),
        (0, None, None, None),
        (10, None, None, None),
    ],
)
def test_thinking_that_is_left_out_or_summed_up_is_hidden_or_unknown(thoughts, counted, hidden, first_chunk):
    reply = thinking_reply(thoughts, counted)
    assert (reply.hidden_tokens, reply.first_chunk_tokens(340)) == (hidden, first_chunk)
    assert reply.signed == [{"type": "thinking", "thinking": " hmm" * thoughts, "signature": "s"}]


def test_a_reasoning_summary_is_not_the_reasoning():
    usage = {"output_tokens": 12, "output_tokens_details": {"reasoning_tokens": 10}}
    summary = {"type": "response.reasoning_summary_text.delta", "delta": "a long summary of a little reasoning"}
    reply = read("responses", summary, {"type": "response.completed", "response": {"usage": usage}})[0].reply
    assert reply.hidden_tokens == 10


def test_an_http_error_gives_the_servers_words():
    assert read("chat", b'{"error": {"message": "slow down"}}', status=429)[0].fault() == ("http_429", "slow down")


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("cumulative", [True, False])
def test_generate_is_logged_as_deltas(cumulative, with_ids):
    words = [f" w{number}" for number in range(300)]
    frames = [
        {
            "text": "".join(words[0 if cumulative else at : at + 1]),
            "meta_info": {"prompt_tokens": 5, "completion_tokens": at + 1},
        }
        | ({"output_ids": list(range(0 if cumulative else at, at + 1))} if with_ids else {})
        for at in range(300)
    ]
    _, chunks = read("generate", *frames)
    assert [chunk[1:3] for chunk in chunks] == [(word, 1) for word in words]
    assert max(len(chunk[3]) for chunk in chunks) < 120


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (
            "chat",
            {
                "choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 9, "completion_tokens": 2},
            },
        ),
        (
            "completions",
            {
                "choices": [{"text": "hi", "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 9, "completion_tokens": 2},
            },
        ),
        (
            "messages",
            {
                "content": [{"type": "text", "text": "hi"}],
                "stop_reason": "end_turn",
                "usage": {"input_tokens": 9, "output_tokens": 2},
            },
        ),
        (
            "responses",
            {
                "status": "completed",
                "output": [{"content": [{"type": "output_text", "text": "hi"}]}],
                "usage": {"input_tokens": 9, "output_tokens": 2},
            },
        ),
        (
            "generate",
            {
                "text": "hi",
                "meta_info": {"prompt_tokens": 9, "completion_tokens": 2, "finish_reason": {"type": "stop"}},
            },
        ),
    ],
)
def test_a_reply_that_is_not_streamed_is_one_chunk_that_is_not_timed_as_output(api, body):
    reader, chunks = read(api, json.dumps(body).encode())
    assert [chunk[:2] for chunk in chunks] == [("body", "hi")]
    assert (reader.fault(), reader.reply.input_tokens, reader.reply.output_tokens) == (None, 9, 2)


def test_lone_surrogates_and_bad_bytes_are_still_output():
    _, chunks = read("chat", delta(content="a\ud83d"), b'data: {"choices": [{"delta": {"content": "b\xff"}}]}\n\n')
    assert [chunk[:2] for chunk in chunks] == [("text", "a?"), ("text", "b\ufffd")]


KEYS = """choices delta content text type index usage prompt_tokens completion_tokens
    tool_calls function message meta_info item response output finish_reason"""
WORDS = [
    "",
    "a",
    "content_block_delta",
    "message_start",
    "response.completed",
    "response.output_item.added",
    "function_call",
]
ODD_JSON = st.recursive(
    st.none() | st.integers() | st.booleans() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)


@given(st.sampled_from(list(APIS)), st.lists(ODD_JSON, max_size=4))
def test_frames_of_any_shape_are_each_logged(api, frames):
    body, chunks = read(api, *frames)
    assert [type(chunk[1]) for chunk in chunks] == [str] * len(frames)
    assert isinstance(body.reply.messages(), list)


PLAIN_AND_NOT = {
    "chat": [
        delta(content="a"),
        delta(content='é"\n'),
        delta(reasoning="r"),
        delta(reasoning_content="r", content=None),
        delta(content=""),
        delta("stop", content="a"),
        delta(index=1, content="b"),
        delta(content="a", refusal="no"),
        delta(content="a") | {"error": "x"},
    ],
    "completions": [
        {"choices": [{"text": "a"}]},
        {"choices": [{"text": ""}]},
        {"choices": [{"text": "a", "finish_reason": "stop"}]},
    ],
    "messages": [
        {"type": "content_block_delta", "delta": {"text": "a"}},
        {"type": "content_block_delta", "delta": {"thinking": "r"}},
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.refusal.delta", "delta": "no"},
    ],
}


@settings(max_examples=300)
@given(
    st.sampled_from(list(PLAIN_AND_NOT)),
    st.booleans(),
    st.sampled_from([b"", b"event: x\n", b"event: error\n"]),
    st.data(),
)
def test_the_quick_path_gives_what_the_ordinary_one_does_or_takes_nothing(api, counted, name, data):
    choices = PLAIN_AND_NOT[api]
    frames = [choices[0], *data.draw(st.lists(st.sampled_from(choices), min_size=1, max_size=3))]
    if counted and api in ("chat", "completions"):
        frames = [
            frame | {"usage": {"prompt_tokens": 9, "completion_tokens": 2 * at}} for at, frame in enumerate(frames, 1)
        ]
    first, *pieces = (
        b"%bdata: %b\n\n" % (name * bool(at), json.dumps(frame).encode()) for at, frame in enumerate(frames)
    )
    quick, ordinary = BodyReader(APIS[api]), BodyReader(APIS[api])
    assert quick.feed(first) == ordinary.feed(first)
    if taken := quick.feed_plain(pieces):
        kind, *columns = taken
        assert [(kind, *row, 0) for row in zip(*columns, strict=True)] == ordinary.feed(b"".join(pieces))
    for reply in (quick.reply, ordinary.reply):
        reply.text, reply.reasoning = "".join(reply.text), "".join(reply.reasoning)
        del reply._usage
    assert vars(quick.reply) == vars(ordinary.reply)
    assert taken or b"error" in name or len({json.dumps(frame) for frame in frames}) > 1


@pytest.mark.parametrize(
    ("api", "body", "tokens"),
    [
        ("embeddings", {"data": [{"index": 0, "embedding": [0.125]}], "usage": {"prompt_tokens": 7}}, 7),
        ("rerank", {"results": [{"index": 0, "document": {"text": "0.125"}}], "usage": {"total_tokens": 7}}, 7),
        ("rerank", [{"index": n, "document": "0.125", "meta_info": {"prompt_tokens": 3 + n}} for n in (0, 1)], 7),
        ("rerank", {"results": [{"index": 0}], "meta": {"tokens": {"input_tokens": 7}}}, 7),
        ("rerank", [{"index": 0, "score": 1}], None),
    ],
)
def test_a_batch_s_reply_gives_its_count_and_is_logged_without_vectors_or_documents(api, body, tokens):
    reader, chunks = read(api, json.dumps(body).encode())
    assert (reader.fault(), reader.reply.input_tokens) == (None, tokens)
    assert b'"index":0' in chunks[0][3] and b"0.125" not in chunks[0][3]


def test_a_batch_s_reply_without_results_is_no_success():
    assert read("embeddings", b'{"detail": "busy"}')[0].fault()[0] == "bad_reply"
    assert read("rerank", b'{"error": {"message": "x"}}')[0].fault() == ("error_frame", "x")
