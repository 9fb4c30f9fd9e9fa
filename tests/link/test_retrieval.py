import json

import pytest

from tests.link.linking import link_calls
from tracekit.link.linker import Call

MS = 10**6
RAIN, SNOW = "Why does it rain so much here?", "When does the first snow fall?"


def at(start_ms, api, body, reply=(), **more):
    return Call(api=api, body=body, reply=reply, start_ns=start_ms * MS, end_ns=(start_ms + 10) * MS, **more)


def embed(start_ms, text, **more):
    return at(start_ms, "embeddings", {"model": "e", "input": text}, **more)


def rerank(start_ms, query):
    return at(start_ms, "rerank", {"query": query, "texts": ["one passage", "another passage"]})


def asked(question):
    return {"role": "user", "content": f"Context: one passage\n\nQuestion: {question}"}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(start_ms, *messages, reply, **more):
    return at(start_ms, "chat", {"messages": list(messages)}, [reply], **more)


def parents(*calls):
    return link_calls(calls)["parents"].to_list()


def test_a_conversation_s_questions_are_each_embedded_and_reranked_in_their_place():
    first = said("Because the hills make the clouds rise and cool, day after day.")
    rows = link_calls(
        [
            embed(0, [f"passage number {number}" for number in range(20)]),
            *(embed(100, f"query: {RAIN}"), rerank(120, RAIN), chat(140, asked(RAIN), reply=first)),
            *(embed(900, SNOW), rerank(920, SNOW), chat(940, asked(RAIN), first, asked(SNOW), reply=said("Soon."))),
        ]
    )
    assert rows["parents"].to_list() == [[], [], [1], [2], [3], [4], [3, 5]]
    assert rows["think_ns"].to_list()[2:] == [10 * MS, 10 * MS, 750 * MS, 10 * MS, 10 * MS]
    assert rows["session"].n_unique() == 2 and rows["base"][6] == 3
    assert rows["added"].list.len().to_list()[:3] == [20, 1, 3]
    assert json.loads(rows["options"][2]) == {"texts": []}


def test_users_who_ask_the_same_at_once_each_keep_a_chain_of_their_own():
    chats = [chat(start, asked(RAIN), reply=said(f"Answer {start}")) for start in (40, 42)]
    assert parents(embed(0, RAIN), embed(2, RAIN), rerank(20, RAIN), rerank(22, RAIN), *chats) == [
        [],
        [],
        [0],
        [1],
        [2],
        [3],
    ]


def test_an_agent_s_search_comes_between_its_turns():
    call = {"id": "call_0123456789abcdef", "function": {"name": "search", "arguments": '{"query": "rainfall hills"}'}}
    searches, result = said(None, tool_calls=[call]), {"role": "tool", "tool_call_id": call["id"], "content": "Much."}
    turns = chat(0, asked(RAIN), reply=searches), chat(60, asked(RAIN), searches, result, reply=said("A lot."))
    assert parents(turns[0], embed(20, "rainfall hills"), turns[1]) == [[], [0], [0, 1]]


def test_a_session_s_name_places_a_query_of_token_ids():
    calls = embed(0, [[5, 6, 7]], session="s"), chat(20, asked(RAIN), reply=said("Hills."), session="s")
    rows = link_calls(calls)
    assert (rows["parents"].to_list(), rows["input_tokens"][0]) == ([[], [0]], 3)


@pytest.mark.parametrize(
    "earlier",
    [embed(0, SNOW), embed(0, "rain"), embed(69_995, RAIN), embed(0, RAIN), embed(69_000, RAIN, session="other")],
    ids=["another query", "one word", "not yet ended", "long before", "another session"],
)
def test_nothing_waits_for_an_embedding_that_it_did_not_use(earlier):
    assert parents(earlier, chat(70_000, asked(RAIN), reply=said("Hills."), session="s")) == [[], []]


def test_a_retry_takes_the_place_of_the_embedding_that_failed():
    rows = link_calls([embed(0, RAIN, status="failed"), embed(20, RAIN, retry=True), rerank(40, RAIN)])
    assert rows.select("status", "parents").rows() == [("retried", []), ("ok", []), ("ok", [1])]


def test_nothing_waits_for_a_small_batch_of_passages_that_it_quotes():
    passages = ["The harbour of Aberly opened in 1800.", "The railway of Aberly opened in 1831."]
    assert parents(embed(0, passages), chat(500, asked(passages[0]), reply=said("In 1800."))) == [[], []]


@pytest.mark.parametrize("query", ["退款政策", "환불 정책", "как ты"])
def test_a_short_query_in_another_script_is_long_enough(query):
    assert parents(embed(0, query), chat(20, asked(query), reply=said("Yes."))) == [[], [0]]


def test_any_string_of_a_reply_that_is_json_may_be_the_query():
    plan = said(json.dumps({"notes": ["x"] * 40, "query": SNOW}))
    assert parents(chat(0, asked(RAIN), reply=plan), embed(20, SNOW)) == [[], [0]]
