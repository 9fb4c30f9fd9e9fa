import dataclasses
import io
import json
import os.path
import random

import polars as pl
import pyarrow.parquet as pq
import pytest

import tracekit
from tests.link.linking import link_calls
from tests.link.population import Population
from tracekit.content.blocks import BlockEncoder
from tracekit.content.cache import IdealCache
from tracekit.link.linker import Call
from tracekit.trace.history import blocks_of, conversation
from tracekit.trace.read import read_trace
from tracekit.trace.write import write_trace


def flat(body):
    """A prompt as a template might lay it out, worked out apart from tracekit."""
    text = json.dumps(body["tools"]) if "tools" in body else ""
    for message in body["messages"]:
        content = message["content"] or ""
        text += f"<|{message['role']:10}|>\n" + (content if isinstance(content, str) else content[0]["text"])
        text += "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    return text


def ratio_by_characters(exchanges):
    texts, hits = [flat(each.body) for each in sorted(exchanges, key=lambda each: each.start_ns)], 0
    for n, text in enumerate(texts):
        neighbours = sorted([*texts[:n], text])
        at = neighbours.index(text)
        near = neighbours[max(at - 1, 0) : at] + neighbours[at + 1 : at + 2]
        hits += max((len(os.path.commonprefix([text, other])) for other in near), default=0)
    return hits / sum(map(len, texts))


def counted(exchanges, noise=0.0):
    pick = random.Random(0)
    return [
        dataclasses.replace(each, input_tokens=round(len(flat(each.body)) / 3.5 * (1 + pick.uniform(-noise, noise))))
        for each in exchanges
    ]


def chats():
    people = Population(2)
    for person in range(60):
        people.chat(person, [None, None, 5])
    return [call.exchange for call in people.calls]


def documents():
    """Prompts that part ways inside a message, under one of two lists of tools."""
    people = Population(3)
    texts, tools = ([people.words(size) for size in sizes] for sizes in ((30, 300, 1500), (20, 40)))
    bodies = [
        {
            "messages": [{"role": "user", "content": people.random.choice(texts) + people.words(40)}],
            "tools": [{"description": people.random.choice(tools)}],
        }
        for _ in range(80)
    ]
    return [Call(body=body, start_ns=n) for n, body in enumerate(bodies)]


def blocked(exchanges, batch=50):
    encoder, trace = BlockEncoder(b"key"), read_trace(link_calls(exchanges))
    return read_trace(pl.concat(encoder.convert(rows) for rows in trace.iter_slices(batch)))


def ideal_ratio(rows):
    return IdealCache().hit_tokens(rows).sum() / rows["input_tokens"].sum()


@pytest.mark.parametrize("traffic", [chats, documents])
def test_the_ideal_hit_ratio_is_that_of_the_characters(traffic):
    exchanges = counted(traffic())
    assert ideal_ratio(blocked(exchanges)) == pytest.approx(ratio_by_characters(exchanges), abs=0.02)


def test_the_ideal_hit_ratio_of_tau_bench_is_that_of_the_characters(shared):
    lines = (shared / "data/conversations/messages_taubench_airline_head20.jsonl").read_text().splitlines()
    exchanges = counted(
        Call(body={"messages": messages[:n]}, reply=[message], start_ns=100 * n + person, end_ns=100 * n + 50)
        for person, messages in enumerate(json.loads(line)["messages"] for line in lines)
        for n, message in enumerate(messages)
        if message["role"] == "assistant"
    )
    assert ideal_ratio(blocked(exchanges)) == pytest.approx(ratio_by_characters(exchanges), abs=0.005)


@pytest.mark.parametrize("noise", [0, 0.1, 0.99])
def test_blocks_add_up_and_an_id_has_one_length_and_one_past_whatever_the_counts(noise):
    pick = random.Random(1)
    retooled = [
        dataclasses.replace(each, body=each.body | pick.choice([{}, {"tools": [1]}, {"tools": [1]}, {"tools": [2]}]))
        for each in chats()
    ]
    rows = {row["id"]: row for row in blocked(counted(retooled, noise)).iter_rows(named=True)}
    known = {}
    for row in rows.values():
        blocks = [block for message in conversation(row, rows) for block in message["blocks"]]
        assert sum(block["tokens"] for block in blocks) == row["input_tokens"]
        for before, block in zip([None, *blocks], blocks, strict=False):
            assert known.setdefault(block["id"], (before, block["tokens"])) == (before, block["tokens"])


def test_batches_make_no_difference():
    assert blocked(chats(), 7).equals(blocked(chats(), 10_000))


def test_roles_and_echoes_stay_tools_lead_and_a_reply_keeps_its_length():
    first, reply = [{"role": "developer", "content": "x" * 40}], {"role": "assistant", "content": "y" * 80}
    tools = {"tools": [{"name": "f"}]}
    second = {"messages": [*first, reply, {"role": "tool", "content": "z" * 80}], **tools}
    rows = blocked(
        [
            Call(body={"messages": first, **tools}, reply=[reply], start_ns=0, input_tokens=30, output_tokens=17),
            Call(body=second, start_ns=1, input_tokens=70),
        ]
    )
    messages = blocks_of(rows).group_by("row", "role", "reply_to", maintain_order=True).agg(pl.sum("tokens"))
    assert messages.rows() == [(0, "system", None, 30), (1, "assistant", 0, 17), (1, "tool", None, 23)]
    assert rows["keep"].to_list() == [None, 2]


def test_an_image_weighs_the_same_whatever_its_bytes():
    def tokens(data):
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data}}]}
        return blocks_of(blocked([Call(body={"messages": [message]}, start_ns=0)]))["tokens"].to_list()

    assert tokens("a") == tokens("a" * 100_000) == [804]


def test_block_ids_stay_apart_where_a_tool_reads_them_as_floats():
    ids = blocks_of(blocked([Call(body={"messages": [{"role": "user", "content": "word " * 900}]}, start_ns=0)]))[
        "block"
    ]
    assert ids.cast(pl.Float64).n_unique() == len(ids) > 50


def everything_in(path):
    plain = io.BytesIO()
    pq.write_table(pq.read_table(path), plain, compression="none", use_dictionary=False)
    return plain.getvalue() + path.read_bytes() + repr(pq.read_metadata(path).metadata).encode()


def test_no_marker_survives_and_the_rest_does(cli, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "MARKER"}}
    call = {"id": "MARKER", "function": {"name": "MARKER", "arguments": '{"MARKER": "MARKER"}'}}
    messages = [{"role": "MARKER", "name": "MARKER", "content": [{"type": "text", "text": "MARKER"}, image]}]
    reply = {"role": "assistant", "content": "MARKER", "tool_calls": [call]}
    body = {"model": "MARKER", "user": "MARKER", "MARKER": 1, "tools": [{"name": "MARKER"}]}
    named = {"reply": [reply], "session": "MARKER", "group": "MARKER", "tokens_source": "MARKER", "output_tokens": 3}
    rows = link_calls(
        [
            Call(body={**body, "messages": messages}, start_ns=0, end_ns=5, input_tokens=900, **named),
            Call(body={**body, "messages": [*messages, reply]}, start_ns=9, input_tokens=950, **named),
        ]
    )
    write_trace(rows, tmp_path / "t.parquet", {"upstream": "MARKER"})
    assert b"MARKER" in everything_in(tmp_path / "t.parquet")
    said = cli("anonymize", "t.parquet").stderr
    assert b"MARKER" not in everything_in(tmp_path / "anonymous.parquet")
    kept = ("arrival_ns", "parents", "think_ns", "input_tokens", "output_tokens", "status", "duration_ns")
    assert read_trace(tmp_path / "anonymous.parquet").select(kept).equals(rows.select(kept))
    assert said.count("1,850") == said.count(f"{950 / 1850:.3f}") == 2


def test_ids_of_every_kind_are_new_each_time(tmp_path):
    added = [[{"role": "MARKER", "json": None, "blocks": [{"id": 7, "tokens": 5}], "reply_to": None}]] * 2 + [None]
    rows = pl.DataFrame({"id": [31, 41, 59], "arrival_ns": [0, 1, 2], "input_tokens": 5, "added": added})
    rows = rows.with_columns(parents=pl.Series([[], [31], [41, 31]]))
    first, second = (pl.read_parquet(tracekit.anonymize(rows, tmp_path / name)) for name in "ab")
    assert first.select("id", "parents").rows() == [(0, []), (1, [0]), (2, [1, 0])]
    one, same = blocks_of(first)["block"]
    assert one == same not in (7, *blocks_of(second)["block"])
    assert first["added"][2] is None
    assert blocks_of(first)["role"].to_list() == ["user", "user"]


def test_the_input_is_never_replaced(tmp_path):
    path = tracekit.record(tmp_path / "t.parquet", sessions=1)
    with pytest.raises(tracekit.InputError, match="would replace the input"):
        tracekit.anonymize(path, path, force=True)
