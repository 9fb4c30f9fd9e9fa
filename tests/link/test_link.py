import json
import random

import pytest

from tests.link.linking import link_calls
from tests.link.population import SECOND, Population, score
from tracekit.common.scratch import Scratch
from tracekit.content.blocks import BlockEncoder
from tracekit.link.journal import Journal, JournalWriter, temporary_journal
from tracekit.link.linker import Call, Linker
from tracekit.trace.history import conversation
from tracekit.trace.read import read_trace
from tracekit.trace.write import write_trace

LONG = "Mix the flour with two eggs, rest the dough for an hour, and roll it out thinly."
TASK = "Find the three cheapest flights from Oslo to Lima"


def user(content):
    return {"role": "user", "content": content}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, call_id="call_0123456789ab"):
    return bot(None, tool_calls=[{"id": call_id, "function": {"name": "f", "arguments": arguments}}])


def at(second, messages, reply=None, **more):
    """An exchange that lasts one second."""
    more = {"body": {"messages": messages}, "start_ns": second * SECOND, "end_ns": (second + 1) * SECOND, **more}
    return Call(reply=[] if reply is None else [reply], **more)


def link(*exchanges):
    return read_trace(link_calls(exchanges))


def trace_of(rows):
    with temporary_journal() as file:
        writer = JournalWriter(file)
        for row in rows:
            writer.append(row)
        return Journal(file, "test").frame()


def prompts(trace):
    rows = {row["id"]: row for row in trace.iter_rows(named=True)}
    return [[json.loads(sent["json"]) for sent in conversation(row, rows)] for row in rows.values()]


def echoes(trace):
    return [[sent["reply_to"] for sent in added] for added in trace["added"].to_list()]


def test_a_turn_waits_for_the_reply_that_it_echoes_and_stores_only_what_is_new():
    trace = link(at(10, [user("hi")], bot("Hello")), at(14, [user("hi"), bot("Hello"), user("why")], bot("So")))
    assert trace.select("arrival_ns", "parents", "think_ns", "base", "keep").rows() == [
        (0, [], None, None, None),
        (4 * SECOND, [0], 3 * SECOND, 0, 1),
    ]
    assert echoes(trace) == [[None], [0, None]]
    assert trace["session"].n_unique() == 1


@pytest.mark.parametrize(
    ("reply", "sent_back"),
    [
        (bot(" Hello\n"), bot("Hello")),
        (bot("Hello there"), bot([{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}])),
        (bot("Hello"), bot("Hello", refusal=None, tool_calls=None, annotations=[], parsed=None)),
        (bot("Hello", reasoning_content="hm"), bot("Hello")),
        (bot("<think>hm</think>Hello"), bot("Hello")),
        (bot([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Hello"}]), bot("Hello")),
        (calling('{"b": 1.0, "a": "é"}'), calling('{"a":"\\u00e9","b":1}', "renamed")),
        (calling('{"a": 1}'), calling({"a": 1})),
        (calling('{"a": 1}'), calling('{"a": 1, "repaired": true}')),
    ],
)
def test_a_reply_is_known_however_it_is_sent_back_and_is_stored_as_sent(reply, sent_back):
    second = [user("hi"), sent_back, user("why")]
    trace = link(at(0, [user("hi")], reply), at(2, second))
    assert trace["parents"].to_list() == [[], [0]]
    assert prompts(trace)[1] == second
    assert echoes(trace)[1] == [0, None]


def test_a_reply_is_known_when_it_is_sent_back_on_another_api():
    sent_back = bot([{"type": "tool_use", "id": "x", "name": "f", "input": {"a": 1}}])
    trace = link(at(0, [user("hi")], calling('{"a": 1}')), at(2, [user("hi"), sent_back, user("why")], api="messages"))
    assert trace.select("parents", "base").rows() == [([], None), ([0], None)]


def test_a_moved_cache_marker_keeps_the_link_but_not_the_changed_message():
    def part(text, **marker):
        return user([{"type": "text", "text": text, **marker}])

    marked = {"cache_control": {"type": "ephemeral"}}
    sent = [
        [part("a", **marked)],
        [part("a"), bot("1"), part("b", **marked)],
        [part("a"), bot("1"), part("b"), bot("2"), part("c", **marked)],
    ]
    trace = link(*(at(2 * n, messages, bot(str(n + 1))) for n, messages in enumerate(sent)))
    assert trace.select("parents", "keep").rows() == [([], None), ([0], None), ([1], 2)]
    assert prompts(trace) == sent


def test_a_trimmed_history_keeps_its_parent_and_names_the_older_replies_too():
    turns = [user("a"), bot("1"), user("b"), bot("2"), user("c"), bot("3"), user("d")]
    trace = link(*(at(n, turns[: n + 1], turns[n + 1]) for n in (0, 2, 4)), at(6, turns[2:]))
    assert trace["parents"].to_list() == [[], [0], [1], [2]]
    assert echoes(trace)[3] == [None, 1, None, 2, None]


def test_retrieved_context_that_is_dropped_from_the_history_keeps_the_link():
    trace = link(at(0, [user("Context: x y z. How?")], bot(LONG)), at(2, [user("How?"), bot(LONG), user("And?")]))
    assert trace["parents"].to_list() == [[], [0]]


def test_a_stock_reply_does_not_join_a_conversation_whose_start_was_not_recorded():
    trace = link(
        at(0, [user("a"), bot("1"), user("thanks")], bot(LONG)),
        at(2, [user("b"), bot("2"), user("thanks"), bot(LONG), user("bye")]),
    )
    assert trace["session"].n_unique() == 2


def test_identical_openings_are_each_continued_once():
    opening = [user("hi"), bot("Hello")]
    trace = link(*(at(n, opening[:1], opening[1]) for n in (0, 1)), *(at(n, [*opening, user(str(n))]) for n in (5, 6)))
    assert trace["parents"].to_list() == [[], [], [0], [1]]
    assert trace["session"].n_unique() == 2


def test_the_caller_tells_identical_openings_apart():
    opening = [user("hi"), bot("Hello")]
    first = [at(n, opening[:1], opening[1], caller=name) for n, name in enumerate("ab")]
    assert link(*first, at(5, [*opening, user("x")], caller="b"))["parents"][2].to_list() == [1]


def test_a_regenerated_answer_branches():
    second = [user("hi"), bot("Hello"), user("why")]
    trace = link(
        at(0, second[:1], second[1]),
        at(2, second, bot("A")),
        at(4, second, bot("B")),
        at(6, [*second, bot("A"), user("ok")]),
    )
    assert trace["parents"].to_list() == [[], [0], [0], [1]]


DAY = 86_400


def test_a_turn_is_linked_a_day_later():
    trace = link(at(0, [user("a")], bot("1")), at(DAY, [user("a"), bot("1"), user("b")]))
    assert trace.select("parents", "think_ns").row(1) == ([0], (DAY - 1) * SECOND)


def test_the_same_words_a_day_before_do_not_hide_or_take_a_parent():
    opening, asked = [user("hi"), bot("Hello")], user(TASK)
    again = [at(day, opening[:1], opening[1]) for day in (0, DAY)]
    again += [at(day + 2, [*opening, asked], bot(str(day))) for day in (0, DAY)]
    assert link(*again)["parents"].to_list() == [[], [0], [], [2]]
    cut = [at(day, [asked], bot("Hello the"), status="cancelled") for day in (0, DAY)]
    assert link(*cut, at(DAY + 2, [asked, bot("Hel"), user("x")]))["parents"].to_list() == [[], [], [1]]
    trimmed = [at(day, [user(str(day)), bot("1"), asked], bot(LONG)) for day in (0, DAY)]
    assert link(*trimmed, at(DAY + 2, [asked, bot(LONG), user("x")]))["parents"].to_list() == [[], [], [1]]


def test_an_sdk_retry_replaces_its_attempt_and_a_strangers_failure_stays():
    trace = link(
        at(0, [user("hi")], status="rejected"),
        at(2, [user("hi")], status="failed", retry=True),
        at(4, [user("hi")], bot("Hello"), retry=True),
        at(6, [user("hi")], status="failed"),
        at(8, [user("hi")], bot("Hey")),
    )
    assert trace["status"].to_list() == ["retried", "retried", "ok", "failed", "ok"]
    assert trace["session"].to_list() == ["session-0"] * 3 + ["session-3", "session-4"]
    assert trace["base"].null_count() == 5


def test_a_reply_that_was_cut_short_is_continued_but_is_no_base():
    trace = link(at(0, [user("hi")], bot("Hello the"), status="cancelled"), at(2, [user("hi"), bot("Hel"), user("x")]))
    assert trace.select("parents", "base").rows() == [([], None), ([0], None)]


def test_sub_agents_fan_out_and_join():
    handing = calling(json.dumps({"tasks": [TASK, f"{TASK} and back"[::-1]]}))
    trace = link(
        at(0, [user("plan")], handing),
        at(2, [user(f"Task: {TASK}.")], bot("7")),
        at(3, [user(f"{TASK} and back"[::-1])], bot("8")),
        at(9, [user("plan"), handing, {"role": "tool", "content": "7 8"}]),
    )
    assert trace["parents"].to_list() == [[], [0], [0], [0, 1, 2]]
    assert trace["think_ns"].to_list() == [None, SECOND, 2 * SECOND, 5 * SECOND]
    assert trace["session"].n_unique() == 1


def test_a_sub_agent_is_found_by_its_answer_alone():
    trace = link(
        at(0, [user("plan")], calling("{}")),
        at(3, [user("cook")], bot(LONG)),
        at(5, [user("plan"), calling("{}"), {"role": "tool", "content": json.dumps({"said": LONG})}]),
    )
    assert trace.select("parents", "think_ns", "session").rows()[1:] == [
        ([0], 2 * SECOND, "session-0"),
        ([0, 1], SECOND, "session-0"),
    ]


def test_a_stranger_who_asks_what_a_tool_call_repeated_is_no_sub_agent():
    trace = link(at(0, [user(TASK)], calling(json.dumps({"query": TASK}))), at(2, [user(f"{TASK}, please")]))
    assert trace["session"].n_unique() == 2


def test_session_names_join_and_part():
    trace = link(
        at(0, [user("hi")], bot("Hello"), session="a"),
        at(2, [user("hi"), bot("Hello"), user("x")], session="b"),
        at(4, [user("something else")], bot("1"), session="a"),
    )
    assert trace.select("session", "parents").rows() == [("a", []), ("b", []), ("a", [0])]


def test_named_sub_agents_wait_for_their_lead_and_not_for_one_another():
    trace = link(
        at(0, [user("plan")], calling("{}"), session="s"),
        at(2, [user("one")], bot("1"), session="s", agent="x"),
        at(4, [user("two")], bot("2"), session="s", agent="y"),
        at(6, [user("plan"), calling("{}"), {"role": "tool", "content": "3"}], session="s"),
    )
    assert trace["parents"].to_list() == [[], [0], [0], [0, 1, 2]]


def test_previous_response_id_is_expanded_without_the_parents_instructions():
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "1"}]}
    bodies = [
        {"instructions": "be", "input": "a"},
        {"input": [user("b")], "previous_response_id": "r0"},
        {"input": "c", "previous_response_id": "r1"},
    ]
    trace = link(*(at(2 * n, [], item, api="responses", body=b, response_id=f"r{n}") for n, b in enumerate(bodies)))
    assert prompts(trace)[2] == ["a", item, user("b"), item, "c"]
    assert trace.select("parents", "base").rows() == [([], None), ([0], None), ([1], 1)]
    assert echoes(trace)[1:] == [[None, 0, None], [1, None]]
    assert json.loads(trace["options"][2]) == {"previous_response_id": "r1"}


def test_a_continued_completion_is_cut_at_the_echo():
    texts = [("Q: a\nA:", " one\n"), ("Q: a\nA: one\nQ: b\nA:", " two"), ("Q: a\nA: one\nQ: b\nA: two", " three")]
    trace = link(*(at(2 * n, [], reply, api="completions", body={"prompt": p}) for n, (p, reply) in enumerate(texts)))
    assert prompts(trace)[2] == ["Q: a\nA:", " one", "\nQ: b\nA:", " two"]
    assert echoes(trace) == [[None], [0, None], [1]]


def test_missing_counts_are_estimated_from_the_parents_and_marked():
    trace = link(
        at(0, [user("a" * 40)], bot("b" * 20), input_tokens=100, output_tokens=7),
        at(2, [user("a" * 40), bot("b" * 20), user("c" * 8)], bot("d" * 12)),
    )
    # 100, then 20 and 8 characters at 4 to a token, and 4 tokens around each message.
    assert trace.select("input_tokens", "output_tokens", "tokens_source").rows() == [
        (100, 7, "server"),
        (115, 3, "estimate"),
    ]


@pytest.mark.parametrize("start", ["", "x" * 250, "x" * 251, "x" * 252, "x" * 1000])
def test_a_completion_is_found_at_any_length_among_others_that_begin_alike(start):
    firsts = [(f"{start}Q: {'a' * n}:", f" answer {n}") for n in range(3)]
    texts = [*firsts, *((f"{prompt}{reply} and?", " no") for prompt, reply in reversed(firsts))]
    trace = link(*(at(2 * n, [], reply, api="completions", body={"prompt": p}) for n, (p, reply) in enumerate(texts)))
    assert trace["parents"].to_list() == [[], [], [], [2], [1], [0]]


def test_a_crowd_with_one_opening_is_continued_one_by_one():
    opening, crowd = [user("hi"), bot("Hello")], 600
    later = (at(crowd + n, [*opening, user(str(n))]) for n in range(crowd))
    trace = link(*(at(n, opening[:1], opening[1]) for n in range(crowd)), *later)
    assert sorted(trace["parents"][crowd:].list.first()) == list(range(crowd))


def test_a_long_conversation_takes_about_the_room_of_its_last_prompt(tmp_path):
    people, messages, exchanges = Population(0), [], []
    for turn in range(200):
        messages = [*messages, user(people.words(60))]
        exchanges.append(at(2 * turn, messages, bot(people.words(60))))
        messages = [*messages, exchanges[-1].reply[0]]
    write_trace(link_calls(exchanges), tmp_path / "t.parquet", {})
    assert (tmp_path / "t.parquet").stat().st_size < len(json.dumps(exchanges[-1].body))


@pytest.mark.parametrize(("windows", "least"), [([None, None, 5, 9], 0.99), ([3], 0.9)])
def test_a_thousand_interleaved_sessions(windows, least):
    """With one turn of history, a stock question and its stock answer do not say whose they are."""
    people = Population(1)
    for person in range(1000):
        people.chat(person, windows) if person % 10 else people.agent(person)
    numbered = enumerate(sorted((call.exchange for call in people.calls), key=lambda each: each.start_ns))
    linker, as_they_end = Linker(Scratch()), sorted(numbered, key=lambda pair: pair[1].end_ns)
    found, wrong, mixed = score(people.calls, trace_of(linker.add(each, n) for n, each in as_they_end))
    assert found["turn"] >= least
    assert (found["fan-out"], found["join"], wrong, mixed) == (1, 1, 0, 0)


@pytest.mark.parametrize("window", [0, 4])
def test_tau_bench_conversations(shared, window):
    people = Population(0)
    lines = (shared / "data/conversations/messages_taubench_airline_head20.jsonl").read_text().splitlines()
    for person, line in enumerate(lines):
        (system, *messages), parents = json.loads(line)["messages"], []
        for n, message in enumerate(messages):
            if message["role"] == "assistant":
                parents = [people.call(person, [system, *messages[:n][-window:]], message, parents)]
    assert score(people.calls, link_calls(call.exchange for call in people.calls)) == ({"turn": 1}, 0, 0)


def any_traffic(seed):
    """Exchanges with their numbers, in the order in which they end."""
    pick, sent = random.Random(seed), []
    replies = [bot("ok"), bot(LONG), bot(""), calling("{}"), calling(json.dumps({"task": TASK}), "c")]
    for n in range(150):
        past = pick.choice(sent) if sent and pick.random() < 0.8 else at(0, [])
        messages = [*past.body["messages"], *past.reply][pick.choice([0, 0, 0, 1, 2]) :]
        messages += [user(pick.choice(["a", LONG, TASK]))] * pick.choice([0, 1, 1, 1])
        more = {
            "body": pick.choice([past.body, *[{"messages": messages}] * 4]),
            "end_ns": pick.choice([None, *((n + late) * SECOND for late in range(4))]),
            "status": pick.choice(["ok", "ok", "ok", "failed", "cancelled", "rejected"]),
            "retry": pick.random() < 0.2,
            **{name: pick.choice([None, None, None, "x", "y"]) for name in ("session", "agent", "trace")},
        }
        sent.append(at(n, [], pick.choice([None, *replies]), **more))
    return sorted(enumerate(sent), key=lambda pair: pair[1].end_ns or pair[1].start_ns)


@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_makes_a_valid_trace_that_stores_what_was_sent(seed):
    linker, sent = Linker(Scratch()), any_traffic(seed)
    trace = read_trace(trace_of(linker.add(each, n) for n, each in sent))
    assert prompts(trace) == [each.body["messages"] for _, each in sorted(sent)]
    assert set(trace["status"].gather(trace["base"].drop_nulls())) <= {"ok"}
    assert read_trace(BlockEncoder(b"").convert(trace)).height == 150
