"""Sub-agents as real agents run them, and logs that hold less than a proxy sees."""

import dataclasses
import json

import pytest

from tests.link.linking import link_calls
from tests.link.population import SECOND, Population, score
from tests.link.test_link import LONG, TASK, at, bot, calling, link, prompts, trace_of, user
from tracekit.common.scratch import Scratch
from tracekit.link.capture import Capture, to_call
from tracekit.link.linker import Linker

SPAWN, WAIT = calling(json.dumps({"task": TASK}), "call_spawn_0123"), calling("{}", "call_wait_01234")


def tool(text):
    return {"role": "tool", "content": text}


def names(headers):
    call = to_call(Capture("chat", 0, headers, [b'{"messages": []}']))
    return {"session": call.session, "agent": call.agent, "parent_agent": call.parent_agent}


def test_sub_agents_with_sessions_of_their_own_join_their_leads_at_any_depth():
    lead = names({"x-session-id": "top"})
    child = names({"x-session-id": "child", "x-parent-session-id": "top"})
    grandchild = names({"x-acme-parent-session-id": "child", "x-acme-session-id": "grandchild"})
    trace = link(
        at(0, [user("plan")], WAIT, **lead),
        at(2, [user("one")], calling("{}"), **child),
        at(4, [user("two")], bot("2"), **grandchild),
        at(6, [user("one"), calling("{}"), tool("two")], bot("1"), **child),
        at(8, [user("plan"), WAIT, tool("one")], **lead),
    )
    assert trace["parents"].to_list() == [[], [0], [1], [1, 2], [0, 3]]
    assert set(trace["session"]) == {"top"}


@pytest.mark.parametrize("named", [False, True])
def test_a_background_sub_agent_is_joined_by_the_turn_that_has_its_answer(named):
    lead, child = ({"session": "s"}, {"session": "s", "agent": "a"}) if named else ({}, {})
    spawned = [user("plan"), SPAWN, tool("started")]
    busy = [*spawned, calling("{}"), tool("other work")]
    trace = link(
        at(0, spawned[:1], SPAWN, **lead),
        at(1, spawned, calling("{}"), **lead),
        at(3, [user(TASK)], bot("Exactly 40"), **child),
        at(5, busy, WAIT, **lead),
        at(7, [*busy, WAIT, tool('{"completed": "Exactly 40"}')], **lead),
    )
    assert trace["parents"].to_list() == [[], [0], [0], [1], [3, 2]]


def test_a_sub_agent_that_inherits_the_history_is_joined_like_any_other():
    trace = link(
        at(0, [user("plan")], SPAWN, session="s"),
        at(2, [user("plan"), SPAWN, tool("aborted"), user("go")], bot("7"), session="s", agent="a"),
        at(4, [user("plan"), SPAWN, tool("it is done")], session="s"),
    )
    assert trace["parents"].to_list() == [[], [0], [0, 1]]


@pytest.mark.parametrize("order", ["start_ns", "end_ns"])
@pytest.mark.parametrize("task", [TASK, "in other words"])
def test_a_sub_agent_that_starts_while_its_leads_reply_is_still_coming_waits_for_it(order, task):
    calls = [
        at(0, [user("plan")], SPAWN, end_ns=5 * SECOND, session="s"),
        at(2, [user(task)], bot("7"), session="s", agent="a"),
        at(6, [user("plan"), SPAWN, tool("seven")], session="s"),
    ]
    linker, numbered = Linker(Scratch()), sorted(enumerate(calls), key=lambda pair: getattr(pair[1], order))
    trace = trace_of(linker.add(call, number) for number, call in numbered)
    assert trace.select("parents", "think_ns").rows() == [([], None), ([0], 0), ([0, 1], SECOND)]


def test_nothing_waits_for_a_title():
    asking = [{"role": "system", "content": "You are a title generator."}, user("plan")]
    trace = link(at(0, asking, bot("A plan"), session="s"), at(2, [user("plan")], session="s"))
    assert trace.select("session", "parents").rows() == [("s", []), ("s", [])]


def test_a_stored_conversation_gets_its_history_back():
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "1"}]}
    bodies = [{"input": text, "conversation": {"id": "c"}} for text in "ab"]
    trace = link(*(at(2 * n, [], item, api="responses", body=body) for n, body in enumerate(bodies)))
    assert prompts(trace)[1] == ["a", item, "b"]


@pytest.mark.parametrize("status", ["ok", None])
def test_turns_link_by_their_prompts_where_a_log_has_no_replies(status):
    first = [user("hi"), bot("Hello"), user("why")]
    trace = link(*(at(2 * n, sent, status=status) for n, sent in enumerate([first[:1], [user("yo")], first])))
    assert trace.select("parents", "base", "keep").rows()[2] == ([0], 0, 1)
    assert [sent["reply_to"] for sent in trace["added"][2]] == [0, None]


def test_prompts_of_one_string_link_without_replies_too():
    texts = [LONG, f"{LONG} An answer. And then?", "Mix"]
    trace = link(*(at(2 * n, [], api="completions", body={"prompt": text}) for n, text in enumerate(texts)))
    assert trace["parents"].to_list() == [[], [0], []]
    assert ["".join(pieces) for pieces in prompts(trace)] == texts


def test_a_population_links_without_its_replies():
    people = Population(5)
    for person in range(100):
        people.chat(person, [None, None, 5])
    for call in people.calls:
        call.twin = call.exchange.body["messages"][1:] == [user("hi")]  # only their replies told these apart
    found, wrong, _ = score(people.calls, link_calls(dataclasses.replace(c.exchange, reply=()) for c in people.calls))
    assert found["turn"] > 0.93
    assert wrong < 0.05 * len(people.calls)


def test_credentials_reach_no_row():
    tools = [{"type": "mcp", "authorization": "SECRET"}]
    image = user([{"type": "image_url", "image_url": {"url": "https://host.example/a.png?token=SECRET"}}])
    linker = Linker(Scratch())
    row = linker.add(at(0, [], bot("a"), body={"messages": [image], "tools": tools, "api_key": "SECRET"}), 0)
    assert "SECRET" not in json.dumps(row)
    assert linker.credentials == {"authorization", "url", "api_key"}
