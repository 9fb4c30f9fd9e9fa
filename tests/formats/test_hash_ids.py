import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracekit import InputError
from tracekit.common.units import MS, SECOND
from tracekit.content.cache import IdealCache
from tracekit.trace.history import conversation


def mooncake(*rows):
    return [{"timestamp": at, "input_length": n, "output_length": 5, "hash_ids": ids} for at, n, ids in rows]


def prompts(trace):
    by_id = {row["id"]: row for row in trace.to_dicts()}
    return [[block for message in conversation(row, by_id) for block in message["blocks"]] for row in by_id.values()]


def test_mooncake_shares_the_traced_prefixes_and_invents_no_parents(imported):
    trace, _ = imported(mooncake((0, 600, [0, 1]), (1500, 1100, [0, 2, 3]), (1500, 1030, [0, 2, 4])))
    assert trace["arrival_ns"].to_list() == [0, 1500 * MS, 1500 * MS]
    assert IdealCache().hit_tokens(trace).to_list() == [0, 512, 1024]
    assert [block["tokens"] for block in prompts(trace)[1]] == [512, 512, 76]
    assert trace["parents"].to_list() == [[], [], []]


def test_two_files_that_number_from_zero_share_nothing(imported):
    trace, _ = imported(mooncake((0, 512, [0])), mooncake((0, 1024, [0, 1])))
    assert IdealCache().hit_tokens(trace).to_list() == [0, 0]


def test_line_ends_do_not_change_the_blocks(imported):
    rows = mooncake((0, 600, [0, 1]), (5, 512, [0]))
    assert imported(rows)[0].equals(imported("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))[0])


def test_another_block_size_is_found_and_an_impossible_one_refused(imported):
    trace, summary = imported(mooncake((0, 130, [0, 1, 2]), (1, 200, [0, 1, 3, 4])))
    assert IdealCache().hit_tokens(trace).to_list() == [0, 128]
    assert "blocks of 64 tokens" in str(summary)
    with pytest.raises(InputError, match="line 2 has 4 hash ids, too many for 600 tokens"):
        imported(mooncake((0, 600, [0, 1]), (1, 600, [0, 1, 2, 3])))


def test_bailian_ids_count_only_after_the_same_prefix_and_a_lost_parent_is_counted(imported):
    rows = mooncake((0.5, 32, [1, 2]), (1.5, 40, [1, 2, 3]), (2.5, 32, [9, 2]))
    chats = [{"chat_id": chat, "parent_chat_id": parent} for chat, parent in ((7, -1), (8, 7), (9, 3))]
    trace, summary = imported([row | chat for row, chat in zip(rows, chats, strict=True)])
    assert IdealCache().hit_tokens(trace).to_list() == [0, 32, 0]
    assert trace.select("arrival_ns", "session", "parents", "base").rows() == [
        (0, "7", [], None),
        (SECOND, "7", [0], 0),
        (2 * SECOND, "9", [], None),
    ]
    assert list(summary.counts.values()) == [1]


def test_a_weka_sub_agent_starts_before_its_stated_time_and_its_wait_is_counted_once(imported):
    def request(t, tokens, ids, took, think):
        return {"t": t, "in": tokens, "out": 1, "hash_ids": ids, "api_time": took, "think_time": think}

    nested = [request(0, 64, [5], 2, 0), request(3, 128, [5, 6], 4, 1)]
    agent = {"type": "subagent", "t": 18, "duration_ms": 7000, "requests": nested}
    requests = [request(0, 70, [1], 10, 0), agent, request(20, 130, [1, 2], 1, 10)]
    trace, _ = imported([{"id": "s", "block_size": 64, "requests": requests}])
    assert trace.select("arrival_ns", "parents", "think_ns").rows() == [
        (0, [], None),
        (11 * SECOND, [0], 1 * SECOND),
        (14 * SECOND, [1], 1 * SECOND),
        (20 * SECOND, [0, 2], 2 * SECOND),
    ]
    assert [block["tokens"] for block in prompts(trace)[3]] == [64, 64, 2]
    assert IdealCache().hit_tokens(trace).to_list() == [0, 0, 64, 64]


def test_dynamo_sub_agents_fork_and_join_and_hashes_may_be_unsigned(imported):
    def end(at, took, **context):
        replay = {"trace_block_size": 4, "input_sequence_hashes": [2**64 - 1]}
        request = {"request_received_ms": 1_779_000_000_000 + at, "total_time_ms": took, "input_tokens": 4}
        return {"event": {"agent_context": context, "request": request | {"replay": replay}}}

    tool = {"event": {"event_type": "tool_start", "agent_context": {"session_id": "root"}}}
    child = {"parent_session_id": "root"}
    trace, _ = imported(
        [
            tool,
            end(0, 10, session_id="root"),
            end(13, 5, session_id="b", **child),
            end(12, 20, session_id="a", **child),
            end(35, 1, session_id="root"),
        ]
    )
    assert trace.select("parents", "think_ns").rows() == [([], None), ([0], 2 * MS), ([0], 3 * MS), ([0, 1, 2], 3 * MS)]
    assert IdealCache().hit_tokens(trace).to_list() == [0, 4, 4, 4]


def test_a_long_conversation_stores_each_block_once(imported):
    rows = mooncake(*((turn, 16 * (turn + 1), list(range(turn + 1))) for turn in range(200)))
    trace, _ = imported([row | {"chat_id": at, "parent_chat_id": at - 1} for at, row in enumerate(rows)])
    assert sum(len(message["blocks"]) for added in trace["added"].to_list() for message in added) == 200


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=5), st.integers(0, 3), st.sampled_from("ab")),
        min_size=1,
        max_size=10,
    )
)
def test_prompts_share_exactly_the_leading_runs_of_their_ids(imported, drawn):
    rows = [
        {"ts": at, "input_tokens": 4 * len(ids) - short, "hash_ids": ids, "session": session}
        for at, (ids, short, session) in enumerate(drawn)
    ]
    whole = prompts(imported(rows, block_size=4)[0])
    assert [sum(block["tokens"] for block in blocks) for blocks in whole] == [row["input_tokens"] for row in rows]
    named = {
        (tuple(row["hash_ids"][: at + 1]), block["id"])
        for row, blocks in zip(rows, whole, strict=True)
        for at, block in enumerate(blocks)
    }
    assert len(named) == len(dict(named)) == len({block for _, block in named})
